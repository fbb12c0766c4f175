"""Large public documents, merged with our routes in disguise. `SUME_CORPUS=all` runs them all."""

import json
import os
import re

import pytest

from codegen.pipeline import Tree
from tests.codegen import corpus
from tests.codegen.projects import ROOT, Project

# One worker runs them all, so that each document is regenerated once.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("corpus")]

# Vercel's is the nearest to what is known of Sume's: OpenAPI 3.0.3, 4 MB, large inline schemas.
NAMES = corpus.NAMES if os.environ.get("SUME_CORPUS", "").strip().lower() == "all" else ["vercel"]
GRAPH = "tests/scenarios/graph/test_graph.py::test_each_scenario_is_charged_rightly"
METHODS = {"get", "put", "post", "delete", "options", "head", "patch", "trace"}


@pytest.fixture(scope="module", params=NAMES)
def document(request, shared_data):
    return corpus.merged(request.param, shared_data)


@pytest.fixture(scope="module")
def spec(document, tmp_path_factory):
    path = tmp_path_factory.mktemp("document") / "openapi.json"
    path.write_text(json.dumps(document))
    return path


@pytest.fixture(scope="module")
def regenerated(spec, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("corpus"), "tests")
    project.passes("-m", "codegen", "--spec", spec, PYTHONHASHSEED="1")
    return project


def test_no_operation_is_lost(regenerated, document):
    """Each is in the table, and has a `build` that one sync and one async method call."""

    def generic(route):
        return re.sub(r"\{.*?\}", "{}", route)

    paths = regenerated.tree.overlay().apply(document)["paths"]
    wanted = [f"{m.upper()} {path}" for path, item in paths.items() for m in METHODS & set(item)]
    script = "from sume_client._routes import ROUTES; print(*ROUTES, sep='\\n')"
    table = regenerated.passes("-c", script).splitlines()
    assert sorted(map(generic, table)) == sorted(map(generic, wanted))
    modules = (regenerated.root / "sume_client" / "_api").glob("*/*.py")
    source = "".join(path.read_text(encoding="utf-8") for path in modules)
    calls = re.findall(r'Operation\(\s*"(\w+)",\s*"([^"]+)"', source)
    assert sorted(map(" ".join, calls)) == sorted(table)
    assert source.count("build as _build") == 2 * len(table)


def test_every_published_name_is_kept(regenerated):
    """No method, argument or model of the committed client is renamed or dropped."""
    old, new = Tree().lock(), regenerated.tree.lock()
    for key, entry in old.methods.items():
        assert new.methods[key].name == entry.name
        assert entry.arguments.items() <= new.methods[key].arguments.items()
    script = "from sume_client.models import Job, ErrorReply, SubmitReply as S; S.from_dict({})"
    regenerated.passes(
        "-c", f"{script}; Job.from_dict({{}}).status; ErrorReply.from_dict({{}}).error"
    )


def test_the_output_is_clean(regenerated):
    """It passes mypy --strict, ruff's rules and ruff's formatter."""
    regenerated.passes("-m", "ruff", "check", "sume_client")
    regenerated.passes("-m", "ruff", "format", "--check", "sume_client")
    regenerated.passes("-m", "mypy", "--strict", "-p", "sume_client")


def test_another_hash_seed_gives_identical_bytes(regenerated, spec, tmp_path):
    """So does a run from the new snapshot and lock."""
    other = Project(tmp_path)
    other.passes("-m", "codegen", "--spec", spec, PYTHONHASHSEED="2")
    assert other.outputs() == regenerated.outputs()
    other.passes("-m", "codegen", "--offline", "--check", PYTHONHASHSEED="3")


@pytest.mark.parametrize(
    "selection",
    [("tests/client", "tests/scenarios/client", GRAPH, "-m", "not slow"), ("tests/typing",)],
    ids=["client and scenarios", "typing"],
)
def test_the_hand_written_tests_pass_unchanged(regenerated, selection):
    """They run against the regenerated package, and not the one that is installed."""
    script = (
        "import sys, pathlib, pytest, sume_client;"
        "assert pathlib.Path(sume_client.__file__).parents[1] == pathlib.Path.cwd();"
        "sys.exit(pytest.main())"
    )
    # The copy has no outside data beside it, so the few tests that want some are skipped there.
    # The tests that run the released commit find it through GIT_DIR.
    variables = {"PYTHONPATH": str(regenerated.root), "GIT_DIR": str(ROOT / ".git")}
    regenerated.passes("-c", script, "-q", *selection, **variables)
