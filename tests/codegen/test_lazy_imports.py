"""The public modules, and what using them loads."""

import importlib
import re
import subprocess
import sys
import textwrap

import pytest

from codegen.pipeline import Tree
from tests.support.orders import video

CALL = """
    import sys, httpx
    from sume_client import Sume

    reply = {"data": {"id": "run_1", "status_url": "https://sume.test/run", "job": {"id": "j"}}}
    transport = httpx.MockTransport(lambda request: httpx.Response(200, json=reply))
    sume = Sume(api_key="sume_live_x", base_url="https://sume.test", transport=transport)
"""


def run(*scripts):
    code = "\n".join(map(textwrap.dedent, scripts))
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=Tree().root, capture_output=True, text=True)


def loaded(*scripts):
    done = run(*scripts, "print(*sys.modules)")
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


@pytest.mark.parametrize("name", [*Tree().exports(), "sume_client.models"])
def test_every_public_name_loads(name):
    """`__all__` and `dir()` list them, and any other name is an `AttributeError`."""
    module = importlib.import_module(name)
    assert all(hasattr(module, each) for each in module.__all__)
    assert set(module.__all__) <= set(dir(module))
    assert not hasattr(module, "no_such_name")


def test_a_paid_call_loads_only_its_own_group():
    """It needs no model, and none of attrs, pydantic or asyncio."""
    call = "sume.agent.completions.create(instruction='A teaser', generation_spend_cap_usd=1)"
    modules = loaded(CALL, call, "sume.image_router, sume.jobs")
    assert not modules & {"attrs", "pydantic", "asyncio", "sume_client.models"}
    assert "sume_client._api.video_router" not in modules


def test_a_free_call_loads_only_the_models_that_it_needs():
    """Those of other routes stay on disk."""
    modules = loaded(CALL, "sume.jobs.get('j')")
    assert "sume_client.models.job" in modules
    assert "sume_client.models.open_catalog_reply" not in modules


@pytest.mark.parametrize("missing", ["langgraph", "langchain"])
def test_the_langgraph_module_names_its_extra(missing):
    """The import fails at once, not at the first use."""
    done = run(f"import sys; sys.modules[{missing!r}] = None", "import sume_client.langgraph")
    assert "ModuleNotFoundError" in done.stderr
    assert "sume-typed-client[langgraph]" in done.stderr


def test_a_warm_paid_call_enters_at_most_four_generated_or_runtime_files(fake):
    """Besides the client's own file, which is `_sync.py` or `aio.py`."""
    entered = set()
    with fake.client() as sume:
        video(sume, take=1)
        sys.setprofile(lambda frame, *_: entered.add(frame.f_globals.get("__name__", "")))
        try:
            video(sume, take=2)
        finally:
            sys.setprofile(None)
    ours = [n for n in entered if re.match(r"sume_client\.(?!_sync|overrides\.(?!runtime))", n)]
    assert "sume_client.overrides.runtime.encoding" in ours
    assert len(ours) <= 4, ours
