import pytest

from codegen import drift
from codegen.overlay import Overlay
from tests.codegen.awkward import CAP, JOB
from tests.codegen.documents import (
    BINARY,
    INTEGER,
    STRING,
    array,
    content,
    document,
    enum,
    named_api,
    obj,
    operation,
    ref,
)


def sections(old, new, overlay=None):
    before = named_api(old, overlay=overlay)
    _, *parts = drift.report(before, named_api(new, before, overlay)).split("\n## ")
    return {part.partition(" (")[0]: part.split("\n- ")[1:] for part in map(str.strip, parts)}


def test_changes_about_money_head_the_report():
    """Routes that become paid, free or capped, and paid ones that come or go, head the report."""
    old = {"POST /a": operation(), "POST /b": operation(JOB), "POST /c": operation(JOB)}
    new = {"POST /a": operation(JOB), "POST /b": operation(JOB, body=obj(CAP))}
    new["POST /d"] = {"responses": {"402": {}}}
    heading, entries = next(iter(sections(document(old), document(new)).items()))
    assert heading == "Changes in what is paid or capped"
    a, b, d, c = entries
    assert "was paid unless `paid=False`, and is now paid (cap checked locally" in a
    assert "is now paid (cap sent to Sume" in b
    assert "is new and paid" in d and "declares a 402" in d and "names no job" in d
    assert c == "`POST /c` (`c.create`) was paid, and is no longer in the document."


@pytest.mark.parametrize("path", ["/v1/speech/speak", "/v1/voices/{id}", "/v1/a: b #c"])
def test_unsettled_writes_head_the_report_with_the_lines_that_settle_them(path):
    """In every report until then. Each line works when it is pasted under `rules`."""
    old = document({f"POST {path}": operation()})
    new = document({f"POST {path}": operation(), "POST /v1/runs": operation()})
    heading, (entry,) = next(iter(sections(old, new).items()))
    assert heading.startswith("Writes that need a cap or `paid=False`")
    _, paid, free = entry.split("`")[1::2]
    for line, expected in ((paid, True), (free, False)):
        overlay = Overlay.load(f"rules:\n  {line}".encode())
        (route,) = named_api(old, overlay=overlay).routes
        assert (route.metadata["paid"], route.metadata["may_be_free"]) == (expected, False)


def test_added_removed_and_retyped_routes_and_fields_are_listed():
    """Each is listed as added, removed or retyped, however deep it lies."""
    old = {
        "GET /gone": operation(),
        "QUERY /a": operation(
            obj(rows=array(obj(old=STRING, n=INTEGER))), body=obj(size=enum("s", "m"), p=STRING)
        ),
    }
    new = {
        "GET /come": operation(),
        "QUERY /a": operation(
            obj(rows=array(obj(n={"anyOf": [INTEGER, STRING]}))),
            body=obj({"size": enum("m", "l"), "p": STRING, "q": STRING}, "p", "q"),
        ),
    }
    assert sections(document(old), document(new)) == {
        "Routes removed": ["`GET /gone` (`gone.get`)"],
        "Routes added": ["`GET /come` (`come.get`)"],
        "Fields removed": ["`QUERY /a reply.rows.old`"],
        "Fields retyped": [
            "`QUERY /a body.size`: loses `s`; gains `l`",
            "`QUERY /a body.p`: now required",
            "`QUERY /a reply.rows.n`: integer, now integer or string",
        ],
        "Fields added": ["`QUERY /a body.q` (required)"],
    }


def test_a_change_to_a_shared_model_is_listed_once():
    """Also where the document writes the model out for each route."""
    old, new = (
        document({"GET /a": operation(obj(fields)), "GET /b": operation(obj(fields))})
        for fields in ({"id": STRING}, {"id": STRING, "size": INTEGER})
    )
    assert sections(old, new) == {"Fields added": ["`GET /a reply.size`"]}


def test_a_new_layout_is_not_drift():
    """Renaming a placeholder or inlining a recursive schema changes nothing for a caller."""
    node = obj(next=ref("Node"))
    old = document({"GET /a/{id}": operation(ref("Node"))}, Node=node)
    assert sections(old, document({"GET /a/{key}": operation(obj(next=node))}, Node=node)) == {}


def test_an_overlay_rule_that_the_document_agrees_with_is_listed():
    """A rule that the document agrees with is listed. One for an absent route still waits."""
    rules = {"POST /a": {"paid": True}, "POST /b": {"paid": True}, "POST /c": {"paid": True}}
    spec = document({"POST /a": operation(JOB), "POST /b": operation()})
    assert sections(spec, spec, Overlay(rules=rules)) == {
        "Overlay entries that are no longer needed": [
            "`POST /a`: the document says the same as the rule",
        ]
    }


def test_a_paid_route_that_answers_with_bytes_is_pointed_out():
    """There is no job to wait for, so the reviewer must know before anyone pays."""
    old = named_api(document({}))
    speech = {"responses": {"200": content(BINARY, "audio/mpeg"), "402": {}}}
    new = named_api(document({"POST /v1/speech": speech}), after=old)
    assert "Its reply is not JSON" in drift.report(old, new)
