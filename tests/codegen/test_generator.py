"""openapi-python-client writes the package from the normalized document, and from nothing else."""

import json
import shutil

import openapi_spec_validator
import pytest

from codegen import layout
from codegen.cli import main
from codegen.emit import library
from codegen.emit.generator import Generator
from codegen.errors import CodegenError
from codegen.pipeline import LOCK, SNAPSHOT, Tree
from tests.codegen.documents import STRING, array, document, normalized, obj, operation, parameter


@pytest.fixture
def generate(tmp_path):
    def generate(content):
        (source := tmp_path / "normalized.json").write_text(json.dumps(content))
        shutil.rmtree(tmp_path / "sume_client", ignore_errors=True)
        Generator(source, tmp_path).write_package()
        return sorted(path.name for path in tmp_path.glob("sume_client/_api/*/[!_]*.py"))

    return generate


def test_the_committed_document_is_valid_openapi():
    """It has the real paths, bodies and error responses."""
    committed = json.loads(Tree().read(layout.FILE))
    openapi_spec_validator.validate(committed)
    agent = committed["paths"]["/v1/agent/completions"]["post"]
    body = agent["requestBody"]["content"]["application/json"]["schema"]
    assert {"instruction", "generation_spend_cap_usd"} <= body["properties"].keys()
    errors = [each for status, each in agent["responses"].items() if status == "default"]
    assert "ErrorReply" in layout.models_in(errors)


def test_removing_an_operation_from_the_document_removes_its_method(project):
    """The snapshot, overlay and lock are deleted first, so the step cannot be reading them."""
    content = json.loads(project.tree.read(layout.FILE))
    del content["paths"]["/v1/jobs/{id}/events"]
    (project.root / layout.FILE).write_text(json.dumps(content))
    for name in (SNAPSHOT, LOCK, "codegen/overlay.yaml"):
        (project.root / name).unlink()
    assert main(["--normalized"], project.tree) == 0
    with project.imported() as package:
        jobs = package.Sume(api_key="sume_live_x").jobs
        assert (hasattr(jobs, "events"), hasattr(jobs, "status")) == (False, True)


def test_a_warning_from_the_library_stops_the_run(generate):
    """Left alone, it would drop the operation and carry on."""
    content = normalized(document({"GET /v1/a": operation(obj(id=STRING))}))
    content["components"]["schemas"].clear()
    with pytest.raises(
        CodegenError, match=r"openapi-python-client cannot use.*Could not find reference"
    ):
        generate(content)


def test_a_document_that_the_library_rejects_stops_the_run(generate):
    """The message names the file."""
    content = normalized(document({"GET /v1/a": operation(parameters=[parameter("p")])}))
    content["paths"]["/v1/a"]["get"]["parameters"][0]["schema"]["type"] = "money"
    with pytest.raises(CodegenError, match=r"cannot use codegen/openapi\.normalized\.json"):
        generate(content)


def test_operations_that_want_one_module_name_get_two(generate, monkeypatch):
    """If they ever share one, the run stops, because the library overwrites without a warning."""
    content = normalized(document({"GET /a/b-c/d": operation(), "GET /a/b/c-d": operation()}))
    assert generate(content) == ["a_b_c_d.py", "a_b_c_d_2.py"]
    monkeypatch.setattr(library, "_module_name", lambda wanted, taken: "same")
    with pytest.raises(CodegenError, match="wrote 1 of 2 operations"):
        generate(content)


def test_what_the_library_would_drop_is_generated(generate):
    """Fields that differ only in punctuation, a list in a header, and the QUERY method."""
    fields = obj({"a-b": STRING, "a.b": STRING, "a b": STRING})
    header = parameter("X-Tags", "header", array(STRING))
    routes = {"QUERY /a": operation(fields, body=fields, parameters=[header])}
    routes["POST /a"] = operation()
    assert generate(normalized(document(routes))) == ["a_create.py", "a_query.py"]


def test_a_later_format_is_refused(generate):
    """Its metadata may mean something else."""
    with pytest.raises(CodegenError, match="has format 2"):
        generate({"x-sume": {"format": 2}})
