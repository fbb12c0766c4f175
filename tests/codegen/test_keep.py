"""What stays in the normalized document when Sume's document drops or reshapes it."""

import json

import pytest

from codegen import drift, layout
from codegen.errors import CodegenError
from codegen.normalized import DROPPED_NOTE, keep_published
from codegen.overlay import Overlay
from tests.codegen.awkward import JOB
from tests.codegen.documents import (
    INTEGER,
    STRING,
    array,
    document,
    enum,
    exported,
    named_api,
    obj,
    operation,
    parameter,
)

THING = obj(id=STRING)
PAGE = obj(data=array(THING), next_cursor=STRING)
CURSOR = [parameter("starting_after")]


class Published:
    """The lock and the normalized document, as one run leaves them for the next."""

    def __init__(self, routes):
        self.named_api = named_api(document(routes))
        self.document = exported(self.named_api)

    def update(self, routes, remove=(), overlay=None):
        """Take a new upstream document, and return the names of what was kept."""
        new = named_api(document(routes), self.named_api, overlay)
        normalized, old = exported(new), json.loads(json.dumps(self.document))
        kept = keep_published(normalized, old, overlay or Overlay(), remove)
        self.report = drift.report(self.named_api, new, kept)
        self.named_api, self.document = new, normalized
        return [each.place for each in kept]

    @property
    def methods(self):
        return {each["operationId"]: each for _, _, each in layout.operations(self.document)}

    @property
    def models(self):
        return layout.models(self.document)

    def arguments(self, method):
        return {each.name: each for each in layout.arguments(self.methods[method])}


def test_a_dropped_route_stays_with_its_models_until_it_returns():
    """It is deprecated and listed on every run, and is current again when upstream has it."""
    routes = {"GET /v1/a": operation(obj(thing=THING)), "GET /v1/b": operation()}
    api = Published(routes)
    original = api.document
    for _ in range(2):
        assert api.update({"GET /v1/b": operation()}) == ["a.get", "AGetReply", "AGetThing"]
        assert api.methods["a.get"]["deprecated"]
        assert api.models["AGetThing"]["description"] == DROPPED_NOTE
        assert "until you pass the name to `--remove` (3)\n\n- `a.get`: method" in api.report
    assert api.update(routes) == []
    assert api.document == original


@pytest.mark.parametrize("body", [obj(other=STRING), None], ids=["other fields", "no body"])
def test_a_dropped_argument_stays_and_becomes_optional(body):
    """In the body or the query, so that neither old nor new callers fail."""
    old = operation(
        body=obj({"fooBar": STRING}, "fooBar"), parameters=[parameter("q", required=True)]
    )
    api = Published({"PUT /v1/a": old})
    assert api.update({"PUT /v1/a": operation(body=body)}) == ["a.replace:q", "a.replace:foo_bar"]
    for name, wire_name in (("q", "q"), ("foo_bar", "fooBar")):
        kept = api.arguments("a.replace")[name]
        assert (kept.wire_name, kept.required, kept.description) == (wire_name, False, DROPPED_NOTE)


@pytest.mark.parametrize(("old", "new"), [(THING, {"type": "object"}), ({"type": "object"}, THING)])
def test_a_body_keeps_its_published_arguments(old, new):
    """Keyword arguments do not turn into one `body` argument, nor the reverse."""
    api = Published({"PUT /v1/a": operation(body=old)})
    published = api.arguments("a.replace")
    assert "a.replace:body" in api.update({"PUT /v1/a": operation(body=new)})
    assert api.arguments("a.replace") == published


def test_a_dropped_field_stays_beside_the_new_ones():
    """Also in a model that has become an alias of another."""
    api = Published({"GET /v1/a": operation(THING), "GET /v1/b": operation(obj(n=INTEGER))})
    same = obj(id=STRING, new=STRING)
    assert api.update({"GET /v1/a": operation(same), "GET /v1/b": operation(same)}) == [
        "AGetReply.n"
    ]
    assert list(api.models["AGetReply"]["properties"]) == ["id", "new", "n"]
    assert api.update({"GET /v1/a": operation(same)}) == ["b.get", "AGetReply.n", "BGetReply"]
    assert api.models["AGetReply"]["x-sume"]["aliases"] == ["BGetReply"]


def test_an_alias_keeps_its_fields_when_it_becomes_a_class_again():
    """A program may have used them under either name."""
    api = Published({"GET /v1/a": operation(THING), "GET /v1/b": operation(obj(n=INTEGER))})
    api.update({"GET /v1/a": operation(THING), "GET /v1/b": operation(THING)}, remove=["*"])
    routes = {"GET /v1/a": operation(THING), "GET /v1/b": operation(obj(other=STRING))}
    assert api.update(routes) == ["BGetReply.id"]


@pytest.mark.parametrize("plain", [{}, {"type": "object", "nullable": True}])
@pytest.mark.parametrize("wrap", [lambda schema: schema, array], ids=["alone", "in a list"])
@pytest.mark.parametrize("was_model", [True, False])
def test_a_field_does_not_change_between_a_model_and_a_dict(plain, wrap, was_model):
    """`reply.x.id` and `reply.x["id"]` each keep working."""
    old, new = (THING, plain) if was_model else (plain, THING)
    api = Published({"GET /v1/a": operation(obj(x=wrap(old)))})
    published = api.models["AGetReply"]
    assert "AGetReply.x" in api.update({"GET /v1/a": operation(obj(x=wrap(new)))})
    assert api.models["AGetReply"] == published


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (operation(THING), operation()),
        (operation(), operation(THING)),
        (operation(PAGE), operation(PAGE, parameters=CURSOR)),
        (operation(PAGE, parameters=CURSOR), operation(PAGE)),
        (
            operation(PAGE, parameters=CURSOR),
            operation(obj(data=array({}), next_cursor=STRING), parameters=CURSOR),
        ),
    ],
    ids=[
        "loses its model",
        "gains a model",
        "gains pages",
        "loses pages",
        "loses its items' model",
    ],
)
def test_a_method_keeps_its_return_type_until_the_change_is_accepted(old, new):
    """A model, plain JSON and an iterator are used in different ways."""

    def returns():
        method = api.methods["a.get"]
        return method["x-sume"]["pages"] or layout.reply_of(method)

    api = Published({"GET /v1/a": old})
    published = returns()
    assert "a.get:return" in api.update({"GET /v1/a": new})
    assert returns() == published
    assert "a.get:return" not in api.update({"GET /v1/a": new}, remove=["a.get:return"])
    assert returns() != published


def test_a_published_model_stays_one_class_where_upstream_has_several():
    """As a union on one route, and with other fields on another."""
    job = obj(id=STRING, status=STRING, usage=obj(usd=STRING))
    api = Published({"GET /v1/a": operation(obj(job=job)), "GET /v1/b": operation(obj(one=job))})
    done = obj({"id": STRING, "status": enum("done"), "usage": obj(usd=STRING)}, "id", "usage")
    failed = obj({"id": STRING, "status": enum("failed"), "usage": obj(refund=STRING)}, "id")
    routes = {
        "GET /v1/a": operation(obj(job={"oneOf": [done, failed]})),
        "GET /v1/b": operation(obj(one=obj({"id": STRING, "short": STRING}, "id"))),
    }
    assert api.update(routes) == []
    assert sorted(api.models) == ["AGetJob", "AGetJobUsage", "AGetReply", "BGetReply"]
    combined = api.models["AGetJob"]
    assert (list(combined["properties"]), combined["required"]) == (
        ["id", "status", "usage", "short"],
        ["id"],
    )
    assert STRING in combined["properties"]["status"]["anyOf"]
    assert list(api.models["AGetJobUsage"]["properties"]) == ["usd", "refund"]


def test_the_overlay_still_applies_to_a_kept_route():
    """The report does not call that rule unnecessary."""
    api = Published({"POST /v1/a": operation(JOB)})
    api.update({}, overlay=Overlay(rules={"POST /v1/a": {"resendable": True}}))
    assert [api.methods["a.create"]["x-sume"][flag] for flag in layout.FLAGS] == [1, 0, 1, 1, 0]
    assert "no longer needed" not in api.report
    api.update({}, overlay=Overlay(rules={"POST /v1/a": {"paid": False}}))
    assert not any(api.methods["a.create"]["x-sume"][flag] for flag in layout.FLAGS)


def test_a_kept_write_is_free_only_while_the_overlay_says_so():
    api = Published({"POST /v1/a": operation()})
    api.update({}, overlay=Overlay(rules={"POST /v1/a": {"paid": False}}))
    assert not api.methods["a.create"]["x-sume"]["paid"]
    api.update({})
    assert api.methods["a.create"]["x-sume"]["may_be_free"]


def test_what_is_removed_stays_removed():
    """A name or a pattern removes it once, and its name is never given to anything else."""
    api = Published({"GET /v1/a": operation(THING), "GET /v1/b": operation(parameters=CURSOR)})
    routes = {"GET /v1/b": operation(), "GET /v1/a/{id}": operation()}
    assert api.update(routes, remove=[" a.get ", "AGet*"]) == ["b.get:starting_after"]
    assert api.update(routes, remove=["*"]) == []
    assert api.update(routes) == []
    assert (list(api.methods), api.models, api.arguments("b.get")) == (["a.get_2", "b.get"], {}, {})


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.gte", "matches nothing"), ("b.get", "matches nothing"), ("AGetReply", "uses it")],
)
def test_a_removal_that_cannot_be_done_is_refused(name, message):
    """A misspelled name, something that upstream still has, or a model that is still used."""
    api = Published({"GET /v1/a": operation(THING), "GET /v1/b": operation()})
    with pytest.raises(CodegenError, match=message):
        api.update({"GET /v1/b": operation()}, remove=[name])
