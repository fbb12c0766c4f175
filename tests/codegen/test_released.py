"""A program that was written for the released commit keeps working, also after regenerating."""

import base64
import json
import pickle
from pathlib import Path

import httpx
import pytest

import sume_client
from codegen.cli import main
from codegen.normalized.keep import DROPPED_NOTE
from tests.codegen.documents import enum, sume_routes
from tests.codegen.projects import Project
from tests.support.released import run_released

PUBLIC_API = Path(__file__).with_name("public_api.py").read_text(encoding="utf-8")
DROPPED_PATHS = ("/v1/sume/remix/restyle/v1.0", "/v1/sume/remix/object-swap/v1.0", "/v1/me")
#: Users get these objects from the client, and never call their constructors.
CREATED_BY_THE_CLIENT = tuple(f"{name}.__init__" for name in ("Receipt", "Ledger"))


@pytest.fixture(scope="module")
def released():
    return json.loads(run_released(PUBLIC_API))


@pytest.fixture(scope="module")
def regenerated(tmp_path_factory):
    """A copy of the project, regenerated from a document that lacks or reshapes released parts."""
    spec = sume_routes()
    for path in DROPPED_PATHS:
        del spec["paths"][path]
    listing = spec["paths"]["/v1/jobs"]["get"]
    listing["parameters"] = [each for each in listing["parameters"] if each["name"] != "type"]
    job = spec["components"]["schemas"]["Job"]
    del job["properties"]["usage_summary"]
    spec["components"]["schemas"]["Job"] = {
        "oneOf": [
            {**job, "properties": {**job["properties"], "status": enum(status)}}
            for status in job["properties"]["status"]["enum"]
        ]
    }
    project = Project(tmp_path_factory.mktemp("regenerated"))
    project.report = project.regenerate(spec)
    return project


@pytest.fixture(scope="module", params=["committed", "regenerated"])
def current(request, regenerated, tmp_path_factory):
    project = (
        regenerated if request.param == "regenerated" else Project(tmp_path_factory.mktemp("c"))
    )
    return json.loads(project.passes("-c", PUBLIC_API))


def test_every_released_name_exists(released, current):
    """In each public module, and on each exported class."""
    assert len(released["names"]) > 100
    assert set(released["names"]) - set(current["names"]) == set()


def test_every_generated_signature_is_unchanged(released, current):
    """Each released argument has its name, kind, default and type, and so has the result."""
    assert len(released["generated"]) == 2 * 19
    assert broken(released["generated"], current["generated"]) == []


def test_every_hand_written_signature_takes_the_released_arguments(released, current):
    """It may have gained optional ones."""
    old = {
        name: each
        for name, each in released["hand_written"].items()
        if not name.endswith(CREATED_BY_THE_CLIENT)
    }
    assert "sume_client.Sume.__init__" in old
    assert broken(old, current["hand_written"]) == []


def test_every_model_field_keeps_its_type(released, current):
    """The types are those that `typing.get_type_hints` gives."""
    assert "Job.usage_summary" in released["fields"]
    assert {name: current["fields"].get(name) for name in released["fields"]} == released["fields"]


def broken(released, current):
    """Return the released functions and arguments that a released program could no longer use."""

    def positional(function):
        return [name for name, each in function["parameters"].items() if "POSITION" in each["kind"]]

    found = [name for name in released if name not in current]
    for name in released.keys() & current.keys():
        old, new = released[name], current[name]
        same_order = positional(new)[: len(positional(old))] == positional(old)
        if not same_order or (old["async"], old["returns"]) != (new["async"], new["returns"]):
            found.append(name)
        for argument in old["parameters"] | new["parameters"]:
            was, now = (each["parameters"].get(argument) for each in (old, new))
            if was is None:
                is_fine = now["default"] != "required" or now["kind"].startswith("VAR")
            else:
                # A hand-written argument may become optional.
                is_fine = now == was or (now and {**now, "default": "required"} == was)
            if not is_fine:
                found.append(f"{name}({argument})")
    return found


def test_what_upstream_dropped_still_works(regenerated):
    """It is sent as before, its docstring says that it is deprecated, and the report lists it."""
    job = {"id": "job_1", "status": "completed", "usage_summary": {"final": True}}
    requests = []

    def answer(request):
        requests.append(request)
        return httpx.Response(200, json={"data": {"jobs": [job], "account": {"workspace_id": "w"}}})

    with regenerated.imported() as package:
        sume = package.Sume(api_key="sume_live_x", transport=httpx.MockTransport(answer))
        (listed,) = sume.jobs.list(type="video")
        assert requests[0].url.params["type"] == "video"
        assert type(listed) is package.models.Job
        assert listed.usage_summary.final is True
        assert sume.me.get().data.account.workspace_id == "w"
        assert DROPPED_NOTE in " ".join(sume.remix.restyle.v1_0.__doc__.split())
    for name in ("sume.remix.restyle.v1_0", "jobs.list:type", "Job.usage_summary", "MeGetReply"):
        assert f"\n- `{name}`: " in regenerated.report


def test_the_maintainer_can_remove_it(regenerated, tmp_path):
    """`--remove` takes the names in the report, and leaves everything else that is kept."""
    project = Project(tmp_path, source=regenerated.root)
    assert main(["--offline", "--remove", "me.get", "MeGet*"], project.tree) == 0
    with project.imported() as package:
        sume = package.Sume(api_key="sume_live_x")
        assert not hasattr(sume, "me") and not hasattr(package.models, "MeGetReply")
        assert sume.remix.restyle.v1_0


def test_models_that_the_release_pickled_still_load():
    """Every model does, including one that has gained a field since."""
    script = """
        import base64, pickle
        from sume_client import models

        classes = [getattr(models, name) for name in models.__all__ if not name.endswith("Param")]
        data = {"id": "job_1", "result": {"artifacts": []}, "routes": ["POST /v1/a"]}
        saved = {cls.__name__: cls.from_dict(data) for cls in classes}
        print(base64.b64encode(pickle.dumps((data, saved))).decode())
    """
    data, saved = pickle.loads(base64.b64decode(run_released(script)))
    assert len(saved) == 46
    for name, loaded in saved.items():
        assert loaded == getattr(sume_client.models, name).from_dict(data)
    assert saved["OpenCatalogModelsItemCapabilities"].routes == ["POST /v1/a"]
