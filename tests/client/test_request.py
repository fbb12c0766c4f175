"""`sume.request` is under the same guard as the generated methods."""

import httpx
import pytest

from sume_client import InputError, OutcomeUnknownError, SpendCapError
from tests.support.orders import teaser, video

CAP = {"generation_spend_cap_usd": 2}
SPELLINGS = [
    "/v1/agent/completions",
    "v1/agent/completions/",
    " //V1/Agent//completions ",
    "/v1/agent/%63ompletions",
    "/v1/agent%2Fcompletions",
]


@pytest.mark.parametrize("path", SPELLINGS)
def test_a_known_route_makes_the_methods_key(fake, sume, path):
    """However the path is spelled."""
    first = teaser(sume)
    assert sume.request("post", path, json={"instruction": "A teaser"}, **CAP).id == first.id
    assert len(fake.submits) == 1


@pytest.mark.parametrize("path", SPELLINGS)
def test_a_paid_route_cannot_be_called_free(fake, sume, path):
    """paid=False is only for routes that the client does not know."""
    with pytest.raises(SpendCapError, match="paid=False cannot change"):
        sume.request("POST", path, json={"instruction": "A", **CAP}, paid=False)
    assert fake.requests == []


@pytest.mark.parametrize(
    "path",
    [
        "/v1/x/../agent/completions",
        "/v1/%2e%2e/x",
        "/v1/a?b",
        "/v1/a;b",
        "https://x.test/v1",
        "/v1/{id}",
        "/a\nb",
    ],
)
def test_a_path_is_only_a_path(fake, sume, path):
    """Nothing in it can lead elsewhere."""
    with pytest.raises(InputError, match="plain path"):
        sume.request("POST", path, paid=False)
    assert fake.requests == []


def test_an_unknown_write_is_paid(fake, sume):
    """It needs a price or allow_unpriced, gets a key, and is not sent the cap."""
    fake.add_route("/v1/brand-new")
    with pytest.raises(SpendCapError, match="allow_unpriced"):
        sume.request("POST", "/v1/brand-new", json={"a": 1}, **CAP)
    for _ in range(2):
        receipt = sume.request("POST", "/v1/brand-new", json={"a": 1}, allow_unpriced=True, **CAP)
    [charge] = fake.charges
    assert (charge.body, charge.idempotency_key) == ({"a": 1}, receipt.idempotency_key)


def test_an_unknown_route_can_be_sent_the_cap(fake, sume):
    """The same cap in the body says that the route has the field. Another is refused."""
    fake.add_route("/v1/brand-new", takes_cap=True)
    with pytest.raises(SpendCapError, match="not inside the body"):
        sume.request("POST", "/v1/brand-new", json={"generation_spend_cap_usd": 9}, **CAP)
    sume.request("POST", "/v1/brand-new", json=CAP, **CAP)
    assert [charge.body for charge in fake.charges] == [CAP]


def test_an_unknown_route_is_not_resent(fake, sume):
    """Nobody vouches that it honours keys, so a send that may have arrived is the last."""
    fake.add_route("/v1/brand-new", honours_keys=False)
    fake.faults.drop(when="before")
    for _ in range(2):
        with pytest.raises(OutcomeUnknownError):
            sume.request("POST", "/v1/brand-new", json={}, allow_unpriced=True, **CAP)
    assert len(fake.submits) == 1


def test_an_unknown_route_is_resent_after_a_refusal(fake, sume):
    """A refusal cost nothing."""
    fake.add_route("/v1/brand-new", honours_keys=False)
    fake.faults.error("rate_limited")
    sume.request("POST", "/v1/brand-new", json={}, allow_unpriced=True, **CAP)
    assert (len(fake.submits), len(fake.charges)) == (2, 1)


def test_a_free_route_gives_its_json(fake, sume):
    """It has a query, and no key."""
    receipt = video(sume)
    page = sume.request("GET", "/v1/jobs", params={"limit": 1, "status": None})
    assert page["data"]["jobs"][0]["id"] == receipt.id
    assert sume.request("GET", f"/v1/jobs/{receipt.id}")["data"]["job"]["id"] == receipt.id
    assert fake.requests[-1].idempotency_key is None


@pytest.mark.parametrize("media_type", ["text/csv", "application/x-ndjson", "application/jsonl"])
@pytest.mark.parametrize(("content", "expected"), [(b"1\n2", b"1\n2"), (b"", None)])
def test_a_free_route_need_not_answer_json(connect, media_type, content, expected):
    """Other content comes back as bytes, and none as None."""
    reply = httpx.Response(200, content=content, headers={"content-type": media_type})
    sume = connect(transport=httpx.MockTransport(lambda _: reply))
    assert sume.request("DELETE", "/v1/brand-new", paid=False) == expected


def test_arguments_that_would_be_ignored_are_refused(fake, sume):
    """A key on a free route, or a misspelt argument, must not pass for protection."""
    with pytest.raises(InputError, match="paid=True"):
        sume.request("GET", "/v1/jobs", idempotency_key="mine")
    with pytest.raises(TypeError, match="bussiness_id"):
        sume.request("POST", "/v1/brand-new", bussiness_id="a", **CAP)
    with pytest.raises(InputError, match="HTTP method"):
        sume.request("GET /", "/v1/jobs")
    assert fake.requests == []
