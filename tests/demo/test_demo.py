import io
import re
from contextlib import redirect_stdout
from functools import partial
from itertools import groupby
from xml.etree import ElementTree

import pytest

from sume_client.langgraph import SumeMiddleware
from sume_client.overrides.demo import main, show
from tests.demo.picture import COMMAND, PICTURE


@pytest.fixture(scope="module")
def state_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def output(state_folder):
    """What the demo prints when every `SUME_*` setting is unusable."""
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as printed:
        for name in ("SUME_API_KEY", "SUME_API_BASE_URL", "SUME_LEDGER_URL"):
            patch.setenv(name, "not usable")
        patch.setenv("XDG_STATE_HOME", str(state_folder))
        patch.delenv("FORCE_COLOR", raising=False)
        assert main() == 0
    return printed.getvalue()


def test_the_demo_shows_each_cost_next_to_the_recipes(output):
    """The recipe pays again for the replays, the redelivery and the crash. We do not."""
    rows = re.findall(r"^(.+?) +\$(\d+)\.00 +\$(\d+)\.00 +\$(\d+)\.00$", output, re.MULTILINE)
    assert {title: list(map(int, dollars)) for title, *dollars in rows} == {
        "A customer orders a teaser": [2, 2, 2],
        "The graph is replayed": [0, 0, 2],
        "A queue delivers the order again": [0, 0, 2],
        "A person edits the prompt": [2, 2, 2],
        "A new order crashes and runs again": [2, 2, 4],
        "A subagent makes a teaser": [2, 2, 2],
        "Its parent is replayed": [0, 0, 2],
        "The customer wants one more": [2, 2, 2],
        "Total": [10, 10, 18],
    }


def test_the_demos_model_rewords(output):
    """It shows two different prompts for the same teaser."""
    first, replayed = re.findall(r'"(.+)"', output)
    assert first != replayed and show.TEASER in first and show.TEASER in replayed


def test_the_demo_leaves_nothing_behind(output, state_folder):
    """It says that Sume is simulated, and does not create the user's ledger."""
    assert "simulated" in output and list(state_folder.iterdir()) == []


def test_the_picture_shows_the_demos_output(output):
    """If this fails, run `nox -s picture`."""
    texts = ElementTree.parse(PICTURE).iterfind(".//{*}text")
    rows = groupby(texts, key=lambda text: text.get("y"))
    drawn = [" ".join(text.text or "" for text in row).split() for _, row in rows]
    printed = [line.split() for line in (COMMAND, *output.splitlines())]
    assert [words for words in drawn if words] == [words for words in printed if words]


def test_the_picture_loads_nothing():
    """Its only URL is the name of the SVG standard."""
    urls = re.findall(r"\w+://[^\s\"')]+", PICTURE.read_text(encoding="utf-8"))
    assert urls == ["http://www.w3.org/2000/svg"]


def test_a_wrong_cost_fails_the_demo(capsys, monkeypatch):
    """With reuse turned off, it names the step that was paid twice and returns 1."""
    monkeypatch.setattr(show, "SumeMiddleware", partial(SumeMiddleware, on_reword="buy"))
    monkeypatch.setattr(show, "STEPS", show.STEPS[:2])
    assert main() == 1
    assert "wrong for: The graph is replayed." in capsys.readouterr().err
