"""From a document's schemas to what a tool shows a model, and accepts from it."""

import json

import pytest

from codegen.emit.tables import argument_schemas
from sume_client.overrides.client.checks import method_schemas
from sume_client.overrides.tools.messages import Refusal
from sume_client.overrides.tools.schema import tool_schema
from sume_client.overrides.tools.validation import Validator
from tests.codegen.documents import (
    BINARY,
    INTEGER,
    STRING,
    array,
    document,
    normalized,
    obj,
    operation,
)


def nullable(schema):
    return {**schema, "nullable": True}


@pytest.fixture
def tool(monkeypatch):
    def make(body, **other_routes):
        spec = document({"POST /v1/a/generate": operation(body=body), **other_routes})
        generated = json.loads(argument_schemas(normalized(spec)))["a.generate"]
        monkeypatch.setitem(method_schemas(), "a.generate", generated)
        return Validator(tool_schema("a.generate", ()))

    return make


def test_a_nullable_field_is_tidied_like_any_other(tool):
    """Otherwise `"5"` and `5` would be two purchases."""
    assert tool(obj(seconds=nullable(INTEGER))).read({"seconds": "5"}) == {"seconds": 5}


@pytest.mark.parametrize("value", [11, "long", {"a": 1}])
def test_a_nullable_field_is_checked_like_any_other(tool, value):
    """It takes its own type within its limits, and not all of JSON."""
    with pytest.raises(Refusal, match="seconds"):
        tool(obj(seconds=nullable({**INTEGER, "maximum": 10}))).read({"seconds": value})


def test_a_required_field_can_be_null(tool):
    """An optional null is dropped, but this one has to be sent."""
    validator = tool(obj({"voice": nullable(STRING), "style": nullable(STRING)}, "voice"))
    assert validator.read({"voice": None, "style": None}) == {"voice": None}


def test_a_model_is_shown_no_field_of_files(tool):
    """Neither a list of them nor a nullable one, unless text will do instead."""
    body = obj(refs=array(BINARY), mask=nullable(BINARY), image={"anyOf": [BINARY, STRING]})
    assert list(tool(body).schema["properties"]) == ["image", "another_take"]


def test_a_shared_object_has_the_limits_of_every_route(tool):
    """Two routes share one model, and the tighter limit of one must not block the other."""
    small, large = (obj(size=obj(width={**INTEGER, "maximum": limit})) for limit in (10, 99))
    validator = tool(large, **{"POST /v1/a/first": operation(body=small)})
    assert validator.read({"size": {"width": 99}}) == {"size": {"width": 99}}
