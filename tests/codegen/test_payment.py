import pytest

from codegen.errors import CodegenError
from codegen.overlay import Overlay
from codegen.pipeline import Tree
from tests.codegen.awkward import CAP, JOB
from tests.codegen.documents import (
    STRING,
    array,
    document,
    named_api,
    obj,
    operation,
    parameter,
    sume_routes,
)

KEY = parameter("idempotency-KEY", "header")
EITHER = "a cap, or paid=False"
EVERY_SIGN = {**operation(body=obj(CAP), parameters=[KEY]), "responses": {"202": {}, "402": {}}}


def route(name, spec, overlay=None):
    found = named_api(document({name: spec}), overlay=overlay).routes
    return next(each for each in found if str(each) == name)


def flags(*arguments):
    found = route(*arguments).metadata
    paid = EITHER if found["may_be_free"] else found["paid"]
    return paid, found["cap_in_body"], found["resendable"]


@pytest.mark.parametrize(
    ("name", "spec", "expected"),
    [
        ("POST /v1/a", operation(body=obj(CAP)), (True, True, False)),
        ("POST /v1/a", operation(body={"allOf": [obj(a=STRING), obj(CAP)]}), (True, True, False)),
        ("POST /v1/a", operation(body={"oneOf": [obj(a=STRING), obj(CAP)]}), (True, True, False)),
        ("PUT /v1/a", operation(parameters=[KEY]), (True, False, True)),
        ("POST /v1/a", operation(parameters=[KEY]), (True, False, True)),
        ("PUT /v1/a", operation(body=obj(CAP)), (True, True, False)),
        ("POST /v1/a", {"responses": {"402": {}}}, (True, False, False)),
        ("DELETE /v1/a", {"responses": {"402": {}}}, (True, False, False)),
        ("POST /v1/a", operation(JOB), (True, False, False)),
        ("POST /v1/a", {"responses": {"202": {}}}, (True, False, False)),
        ("POST /v1/a/runs", operation(), (True, False, False)),
        ("POST /v1/a/{id}/cancel", operation(JOB), (EITHER, False, False)),
        ("PATCH /v1/a", operation(JOB), (EITHER, False, False)),
        ("POST /v1/a", operation(obj(id=STRING)), (EITHER, False, False)),
        ("GET /v1/a", EVERY_SIGN, (False, False, False)),
    ],
)
def test_one_sign_makes_a_write_paid_and_none_is_free(name, spec, expected):
    """One sign makes a write paid, none is taken for free, and a declared key allows a resend."""
    assert flags(name, spec) == expected


@pytest.mark.parametrize(
    ("spec", "rule", "expected"),
    [
        (operation(JOB), {}, True),
        (operation(obj(status_url=STRING)), {}, True),
        (operation(obj(text=STRING), parameters=[KEY]), {}, False),
        (operation(parameters=[KEY]), {"makes_job": True}, True),
        (operation(JOB), {"makes_job": False}, False),
        (operation(JOB), {"paid": False}, False),
    ],
)
def test_a_paid_route_makes_a_job_if_its_reply_names_one(spec, rule, expected):
    """Those whose reply has a job or a status URL, unless the overlay says otherwise."""
    overlay = Overlay(rules={"POST /v1/a": rule})
    assert route("POST /v1/a", spec, overlay).metadata["makes_job"] is expected


def test_the_key_and_the_cap_are_never_ordinary_arguments():
    """The client sets them."""
    assert route("POST /v1/a", EVERY_SIGN).arguments == {}


@pytest.mark.parametrize(
    "path", ["/v1/open/estimate", "/v1/files/generate-upload-url", "/v1/jobs/{jobId}/cancel"]
)
def test_the_free_writes_stay_free(path):
    """Whatever upstream declares for them, and whatever it calls the placeholder."""
    assert flags(f"POST {path}", EVERY_SIGN, Tree().overlay()) == (False, False, True)


def test_the_overlay_overrides_in_both_directions():
    """A route that it makes free gets no key, so its declared header no longer allows a resend."""
    overlay = Overlay.load(b"rules:\n  POST /v1/a: {paid: true}\n  post  /v1/b: {paid: false}")
    assert flags("POST /v1/a", operation(), overlay) == (True, False, False)
    assert flags("POST /v1/b", EVERY_SIGN, overlay) == (False, False, False)


def test_an_addition_is_used_only_until_the_document_has_it():
    """The document's own operation wins, and the report says that ours can go."""
    spec = sume_routes()
    spec["paths"]["/v1/open/balance"] = {"get": operation(summary="Theirs")}
    api = named_api(spec, overlay=Tree().overlay())
    (balance,) = (each for each in api.routes if each.path == "/v1/open/balance")
    assert balance.operation["summary"] == "Theirs"
    assert ("GET /v1/open/balance", "the document has it now") in api.unneeded_entries


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rules: {POST /v1/a: {payed: true}}", "POST /v1/a > payed"),
        ("rules: {/v1/a: {paid: true}}", "write a route as"),
        ("rules: [", "The overlay is not valid YAML at line"),
    ],
)
def test_a_mistake_in_the_overlay_is_named(text, message):
    """A rule that is silently ignored could leave a route unguarded."""
    with pytest.raises(CodegenError, match=message):
        Overlay.load(text.encode())


@pytest.mark.parametrize(
    ("reply", "items"),
    [
        (obj(data=obj(rows=array(STRING), next_cursor=STRING)), ("data", "rows")),
        (obj(data=array(STRING), next_cursor=STRING), ("data",)),
        (obj(warnings=array(STRING), voices=array(STRING), next_cursor=STRING), ("voices",)),
        (obj(these=array(STRING), those=array(STRING), next_cursor=STRING), None),
        (obj(data=array(STRING)), None),
    ],
)
def test_pages_are_recognised_only_when_unambiguous(reply, items):
    """If it is unclear which list the cursor belongs to, the method returns the whole reply."""
    listing = route("GET /v1/voices", operation(reply, parameters=[parameter("starting_after")]))
    pages = listing.metadata["pages"]
    assert (pages and tuple(pages["items"])) == items


@pytest.mark.parametrize("path", ["/v1/video-trim", "/v1/images", "/v1/rmbg-1.0/remove"])
def test_a_route_known_to_be_paid_is_paid_once_the_document_has_it(path):
    """With no sign of it there. Until then its rule adds no route."""
    overlay = Tree().overlay()
    assert flags(f"POST {path}", operation(), overlay) == (True, False, False)
    assert path not in overlay.apply(document({}))["paths"]


def test_every_write_of_the_snapshot_is_settled():
    routes = named_api(sume_routes(), overlay=Tree().overlay()).routes
    assert [str(each) for each in routes if each.metadata["may_be_free"]] == []


@pytest.mark.parametrize("everywhere", [True, False])
def test_a_sign_that_free_writes_have_too_leaves_an_edit_to_the_caller(everywhere):
    """A POST and a body with the cap stay paid, and so does an edit if the sign is its own."""
    spec = sume_routes()
    signed = {**operation(parameters=[KEY]), "responses": {"402": {}}}
    spec["paths"]["/v1/a"] = {"post": signed, "put": EVERY_SIGN, "patch": signed, "delete": signed}
    spec["paths"]["/v1/jobs/{id}/cancel"] = {"post": signed}
    spec["paths"]["/v1/files/generate-upload-url"] = {"post": signed if everywhere else operation()}
    routes = named_api(spec, overlay=Tree().overlay()).routes
    unsettled = {each.method for each in routes if each.metadata["may_be_free"]}
    assert unsettled == ({"PATCH", "DELETE"} if everywhere else set())
