"""Decoding replies, on models written as the templates write them."""

from __future__ import annotations

import copy
import pickle
from typing import Any, ClassVar, Literal

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sume_client import UNSET, Unset
from sume_client.overrides.runtime import resource as replies
from sume_client.overrides.runtime.models import Model, model
from sume_client.overrides.runtime.resource import Parser


@model
class Still(Model):
    kind: Literal["still"]
    width: int | Unset = UNSET


@model
class Clip(Model):
    kind: Literal["clip"]
    width: int | Unset = UNSET


@model
class Size(Model):
    width: int
    height: int | Unset = UNSET


@model
class Preset(Model):
    width: Literal["narrow", "wide"] | str


@model
class Thing(Model):
    _wire_names: ClassVar[dict[str, str]] = {"from_": "from"}

    status: Literal["done", "queued"] | str
    from_: str | Unset = UNSET
    parent: Thing | Unset | None = UNSET
    media: list[Still | Clip] | Unset = UNSET
    size: Size | Preset | dict[str, Size] | Unset = UNSET


KEYS = st.sampled_from(["status", "from", "from_", "parent", "media", "size", "kind", "width", ""])
SCALARS = st.none() | st.booleans() | st.integers() | st.sampled_from(["still", "clip", "x"])
JSON = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=8
)


@given(st.dictionaries(KEYS, JSON))
def test_any_object_decodes_and_loses_nothing(data):
    """Whatever is missing, unknown or of another type, `to_dict` gives the reply back."""
    original = copy.deepcopy(data)
    assert Thing.from_dict(data).to_dict() == original
    assert data == original


def test_drift_is_kept_as_it_came():
    """A new enum value, a null, a missing field, a new field and a changed type all pass."""
    thing = Thing.from_dict({"status": "paused", "from": None, "media": "none", "new": {"a": 1}})
    assert (thing.status, thing.from_, thing.media) == ("paused", None, "none")
    assert thing.new == thing.additional_properties["new"] == {"a": 1}
    assert Thing.from_dict({}).status is UNSET
    with pytest.raises(AttributeError, match="statsu"):
        _ = thing.statsu


def test_tags_tell_variants_apart():
    """An unknown tag gives a bare model, which still has its fields."""
    media = Thing.from_dict({"media": [{"kind": kind} for kind in ("clip", "still", "mesh")]}).media
    assert [type(each) for each in media] == [Clip, Still, Model]
    assert media[2].kind == "mesh"


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"width": 3}, Size(width=3)),
        ({"width": "wide"}, Preset(width="wide")),
        ({"poster": {"width": 3}}, {"poster": Size(width=3)}),
    ],
)
def test_untagged_variants_go_by_their_fields(data, expected):
    """The required fields and the types of the values decide."""
    assert Thing.from_dict({"size": data}).size == expected


def test_a_model_pickles_and_copies():
    """A reply can cross to another process."""
    thing = Thing.from_dict({"parent": {"status": "done"}, "new": 1})
    assert pickle.loads(pickle.dumps(thing)) == copy.deepcopy(thing) == thing
    assert thing != thing.parent


def test_a_repr_holds_no_secret():
    """Upload URLs, the query of any URL and API keys are left out, in any field."""
    data = {
        "status": "https://media.test/a.png",
        "upload_url": "https://store.test/SECRET",
        "upload_headers": {"x-signature": "SECRET"},
        "new": [{"link": "https://store.test/a?signature=SECRET", "key": "sume_live_SECRET"}],
    }
    shown = repr(Thing.from_dict(data))
    assert "SECRET" not in shown
    assert "status='https://media.test/a.png'" in shown


@pytest.mark.parametrize("content", [b"<html>", b"", b"[]", b'"ok"', b"[" * 100_000])
def test_a_reply_that_is_not_the_declared_object_is_a_value_error(content):
    """The client turns that into `UnexpectedReplyError`, instead of returning a wrong type."""
    with pytest.raises(ValueError):
        Parser[Thing]().reply(httpx.Response(200, content=content))


def test_a_parser_reads_any_declared_type():
    """Lists, unions, plain values and an empty reply where that is allowed."""
    listed = httpx.Response(200, json=[{"width": 1}])
    assert Parser[list[Size]]().reply(listed) == [Size(width=1)]
    assert Parser[Any]().reply(listed) == [{"width": 1}]
    assert Parser[float]().reply(httpx.Response(200, json=2)) == 2
    assert Parser[Size | None]().reply(httpx.Response(204)) is None


def test_an_object_with_no_fields_promises_nothing():
    """A write that succeeded does not raise because its reply is empty."""
    assert Parser[dict[str, Any]]().reply(httpx.Response(200)) is None


def test_an_undeclared_reply_goes_by_its_media_type():
    """JSON is parsed, anything else is bytes, and nothing is `None`."""
    assert replies.undeclared(httpx.Response(200, json={"a": 1})) == {"a": 1}
    assert replies.undeclared(httpx.Response(200, text="{}")) == b"{}"
    assert replies.undeclared(httpx.Response(200)) is None
