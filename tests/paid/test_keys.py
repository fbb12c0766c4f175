"""Keys are stored data, made from the request alone."""

import hashlib
import json
import math
import re
import uuid
from datetime import date
from decimal import Decimal
from http import HTTPStatus

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sume_client import UNSET, InputError, Sume
from tests.support.orders import teaser

TEXT = st.text(st.characters(codec="utf-8"), max_size=8)
SCALARS = st.none() | st.booleans() | st.integers(1 - 2**53, 2**53 - 1) | TEXT
JSON = st.recursive(
    SCALARS | st.floats(-1e15, 1e15),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)
NAMES = st.text(st.characters(codec="utf-8", min_codepoint=0x21), min_size=1, max_size=255).filter(
    lambda name: name.strip().strip("\ufeff") == name
)


def sent(body, path="/v1/golden", **terms):
    """Return the request that a paid call puts on the wire."""
    requests = []

    def accept(request):
        requests.append(request)
        return httpx.Response(202, json={"data": {"id": "run_1"}})

    sume = Sume(api_key="key", ledger="memory://", transport=httpx.MockTransport(accept))
    sume.request("POST", path, json=body, generation_spend_cap_usd=2, allow_unpriced=True, **terms)
    return requests[-1]


def key(body, **terms):
    return sent({"value": body}, **terms).headers["idempotency-key"]


def respelled(value):
    """The same JSON, as another program might hold it."""
    if isinstance(value, dict):
        return {name: respelled(value[name]) for name in reversed(value)}
    if isinstance(value, list):
        return tuple(map(respelled, value))
    return float(value) if type(value) is int else value


def same(one, other):
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[name], other[name]) for name in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    return one == other and isinstance(one, bool) == isinstance(other, bool)


@pytest.mark.parametrize(
    ("path", "body", "terms", "golden"),
    [
        (
            "/v1/agent/completions",
            {"instruction": "A teaser"},
            {},
            "sume:f9ad163ad3e06d2dd01a5b3f4dd52c7baabf28c38eb71e90e96641c2ec0ebce7",
        ),
        (
            "/v1/agent/completions",
            {"instruction": "A teaser"},
            {"business_id": "order-42", "take": 1},
            "order-42:9a9c6d8ef8d478b0534c5423cf8951532ca1b1bc582dd7ae3e18d8f008b47b2e",
        ),
        (
            "/v1/video-router/generate",
            {"prompt": "Café ☕", "model": "kling-4"},
            {"business_id": "Zoë / 7", "take": "again"},
            "Zo____7:303aaa19e407a9164075fcd73de65a21d8ec308dbcbc16c1dc2eef793b92b1dd",
        ),
        (
            "/v1/golden",
            {"b": [1.0, 1e-7, None], "a": {}},
            {"params": {"z": "a b", "y": [True, 2]}},
            "sume:8838c92fab2f6c31ce75b5a904959ab463fe2256cfbf3763f50617a9ff3a76dc",
        ),
    ],
)
def test_keys_never_change_between_releases(path, body, terms, golden):
    """These never change: another key would buy every stored call again."""
    assert sent(body, path, **terms).headers["idempotency-key"] == golden


def test_the_key_is_as_documented():
    """It can be worked out from the bytes that are sent."""
    request = sent({"instruction": "A"}, "/v1/agent/completions", business_id="order-42")
    head = b'[1,"POST","/v1/agent/completions","","order-42","0"]\n'
    digest = hashlib.sha256(head + request.content).hexdigest()
    assert request.headers["idempotency-key"] == f"order-42:{digest}"


@pytest.mark.parametrize("name", ["arrays", "french", "structures", "unicode", "values", "weird"])
def test_rfc_8785_vectors(shared_data, name):
    """The bytes on the wire are the published ones."""
    body = json.loads((shared_data / f"rfc8785/input/{name}.json").read_bytes())
    assert sent(body).content == (shared_data / f"rfc8785/output/{name}.json").read_bytes()


@given(JSON, NAMES, NAMES | st.integers())
def test_equal_bodies_give_one_valid_key(body, business_id, take):
    """Order and the spelling of numbers do not matter, and Sume takes the key."""
    terms = {"business_id": business_id, "take": take}
    assert key(body, **terms) == key(respelled(body), **terms)
    assert re.fullmatch(r"[!-~]{1,250}", key(body, **terms))


@given(JSON, JSON)
def test_only_equal_bodies_share_a_key(one, other):
    """Anything that Sume could tell apart, the key does."""
    assert (key(one) == key(other)) == same(one, other)


@given(st.lists(st.tuples(NAMES, NAMES), min_size=2, max_size=2, unique=True))
def test_business_ids_and_takes_never_run_together(pairs):
    """Not even where their readable prefixes are the same."""
    one, other = (key(1, business_id=business_id, take=take) for business_id, take in pairs)
    assert one != other


def test_python_values_are_their_json():
    """A Decimal, a date, a UUID, an enum and UNSET mean what they look like."""
    rich = [
        Decimal("0.10"),
        Decimal("3.0"),
        date(2026, 1, 2),
        uuid.UUID(int=0),
        HTTPStatus.OK,
        {"a": UNSET},
    ]
    assert key(rich) == key([0.1, 3, "2026-01-02", str(uuid.UUID(int=0)), 200, {}])


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: math.nan, "NaN"),
        (lambda: -math.inf, "infinities"),
        (lambda: "\ud800", "surrogates"),
        (lambda: {"\ud800": 1}, "surrogates"),
        (lambda: 2**53, r"2\*\*53"),
        (lambda: Decimal(2**53 + 1), r"2\*\*53"),
        (lambda: {1: 2}, "keys must be strings"),
        (lambda: [{"a", "b"}], r"body.metadata.value\[0\] holds a set"),
        (lambda: b"png", "upload"),
        (lambda: nested(100_000), "64 levels"),
        (lambda: "x" * 2**24, "16 MiB"),
    ],
)
def test_what_has_no_exact_form_is_refused(fake, sume, make, cause):
    """Before anything is sent or recorded."""
    with pytest.raises(InputError, match=cause):
        sume.video_router.generate(
            model="kling-4", metadata={"value": make()}, generation_spend_cap_usd=1
        )
    assert (fake.requests, sume.ledger.claims()) == ([], [])


def test_own_keys_that_look_like_ours_stay_apart(fake, sume):
    """A hash with an attempt number is a likely scheme."""
    for attempt in (1, 2):
        teaser(sume, idempotency_key=f"order-42:{'0' * 64}.{attempt}").wait()
    assert [claim.cost_usd for claim in sume.ledger.claims()] == [2, 2]
