"""Programs that follow the last release's docs still run, and what releases stored still loads."""

import base64
import pickle
import re
from decimal import Decimal

import pytest

import sume_client
from sume_client.overrides.demo.model import ScriptedModel
from tests.support.orders import teaser, video
from tests.support.released import RELEASES, released_tree, run_released

#: The pages of release 0.2.0 that have examples.
PAGES = """README batches budgets errors files jobs langgraph ledger migrating network paid-calls
production regenerating replays testing""".split()  # noqa: SIM905
#: What its examples must change to run today, by page: the old text, the new text, and the reason
#: that the changelog gives.
UPGRADES = {
    "testing": [
        (
            'webhook_url="https://shop.example/hook",',
            'webhook_url="https://shop.example/hook", take=1,',
            "With no business id, a repeat with another webhook_url raises AmbiguousRepeatError.",
        )
    ],
}


def examples_by_page():
    tree = released_tree("0.2.0")
    texts = {
        page.stem: page.read_text(encoding="utf-8")
        for page in (tree / "README.md", *tree.glob("docs/*.md"))
    }
    found = {name: re.findall(r"(?ms)^```python\n(.*?)^```$", text) for name, text in texts.items()}
    return {name: "\n".join(examples) for name, examples in found.items() if examples}


def test_no_page_of_the_release_is_left_out():
    assert sorted(examples_by_page()) == PAGES


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_the_release_still_run(page, fake, monkeypatch, tmp_path, sqlite_ledger):
    """Top to bottom, against the fake, after only the steps that the changelog gives."""
    program = examples_by_page()[page]
    for old, new, _ in UPGRADES.get(page, ()):
        assert old in program
        program = program.replace(old, new)
    monkeypatch.chdir(tmp_path)
    with fake.serve() as url:
        monkeypatch.setenv("SUME_API_KEY", fake.api_key)
        monkeypatch.setenv("SUME_API_BASE_URL", url)
        monkeypatch.setenv("SUME_LEDGER_URL", sqlite_ledger)
        exec(compile(program, page, "exec"), {"model": ScriptedModel(), "__name__": "example"})


@pytest.mark.parametrize("release", RELEASES)
def test_a_result_that_a_release_pickled_still_loads(release):
    """Checkpoints and task queues hold them."""
    script = """
        import base64, pickle
        from sume_client.testing import FakeSume
        from tests.support.orders import video

        result = video(FakeSume().client(), business_id="order").wait()
        print(base64.b64encode(pickle.dumps((result, result.id, result.output.url))).decode())
    """
    result, job_id, url = pickle.loads(base64.b64decode(run_released(script, release=release)))
    assert type(result) is sume_client.Result and type(result.output) is sume_client.Artifact
    assert (result.id, result.output.url, result.cost_usd) == (job_id, url, Decimal("0.8"))
    assert sume_client.Result.from_dict(result.to_dict()) == result


@pytest.mark.parametrize("release", RELEASES)
def test_a_releases_purchases_are_repeats(fake, connect, socket_options, release):
    """From an empty ledger, so it is the keys that match. Its saved receipts resume too."""
    script = """
        import json, sys
        from sume_client import Sume
        from tests.support.orders import teaser, video
        sume = Sume(api_key=sys.argv[1], base_url=sys.argv[2], ledger="memory://")
        print(json.dumps(teaser(sume, business_id="주문 1", take="b").to_dict()))
        print(json.dumps(video(sume, model_params={"a": 1.0}).to_dict()))
    """
    saved = run_released(script, fake.api_key, socket_options["base_url"], release=release)
    sume, ids = connect(**socket_options), [charge.id for charge in fake.charges]
    assert [sume.resume(receipt).wait().id for receipt in saved.splitlines()] == ids
    assert [
        teaser(sume, business_id="주문 1", take="b").id,
        video(sume, model_params={"a": 1}).id,
    ] == ids
    assert len(fake.charges) == 2
