"""What Sume's document drops stays in the client, until the maintainer removes it."""

import httpx
import pytest

from codegen.cli import main
from codegen.normalized import DROPPED_NOTE
from tests.codegen.documents import enum, sume_routes
from tests.codegen.projects import Project

DROPPED_PATHS = ("/v1/sume/remix/restyle/v1.0", "/v1/sume/remix/object-swap/v1.0", "/v1/me")


@pytest.fixture(scope="module")
def regenerated(tmp_path_factory):
    """A copy of the project, regenerated from a document that lacks or reshapes published parts."""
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
