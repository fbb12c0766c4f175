"""Successes that name no job, and receipts in odd encodings."""

import json

import httpx
import pytest

from sume_client import OutcomeUnknownError, SumeError
from tests.support.orders import teaser, video
from tests.support.released import run_released

NO_RECEIPT = {
    "empty": {"json": {}},
    "list": {"json": [1]},
    "request id": {"json": {"data": {"request_id": "req_1"}}},
    "error": {"json": {"error": {"code": "upstream", "message": "No"}, "id": "gateway-7"}},
    "xml": {"content": b"<Error/>", "headers": {"content-type": "application/xml"}},
    "600 deep": {"content": b'{"id": "a", "b": ' + b"[" * 600 + b"]" * 600 + b"}"},
}


def answering(fake, reply):
    """A transport on which Sume accepts a submit, and the client gets `reply(real_bytes)`."""

    def handle(request):
        response = fake.transport.handle_request(request)
        if "idempotency-key" not in request.headers:
            return response
        return httpx.Response(200, **reply(response.read()))

    return httpx.MockTransport(handle)


@pytest.mark.parametrize("reply", NO_RECEIPT.values(), ids=NO_RECEIPT)
@pytest.mark.parametrize("remedy", ["reconcile", "resolve", "call again"])
def test_c25_a_success_that_names_no_job(fake, connect, sqlite_ledger, reply, remedy):
    """It is an unknown outcome that keeps its hold, and each remedy closes it with one charge."""
    odd = connect(ledger=sqlite_ledger, max_retries=0, transport=answering(fake, lambda _: reply))
    with pytest.raises(OutcomeUnknownError) as caught:
        video(odd, business_id="order")
    sume, key = connect(ledger=sqlite_ledger), caught.value.idempotency_key
    assert sume.ledger.find(key).state == "open" and sume.ledger.spend("order").reserved_usd > 0
    if remedy == "reconcile":
        sume.ledger.reconcile()
    elif remedy == "resolve":
        sume.ledger.resolve(key, job_id=fake.charges[0].id)
    assert [video(sume, business_id="order").id] == [charge.id for charge in fake.charges]
    assert len(fake.submits) == 1 + (remedy == "call again")


def test_a_retry_gets_the_real_receipt(fake, sume):
    """Sume replays it for the same key."""
    fake.faults.rewrite(lambda _: {})
    assert [teaser(sume).id] == [charge.id for charge in fake.charges]


def test_claims_that_the_release_stored_without_a_job(fake, connect, sqlite_ledger, socket_options):
    """The same call, `reconcile` and both kinds of `resolve` can each close one."""
    fake.faults.rewrite(lambda _: {}, times=5)
    script = """
        import sys
        from sume_client import Sume
        from tests.support.orders import teaser, video
        sume = Sume(api_key=sys.argv[1], base_url=sys.argv[2], ledger=sys.argv[3])
        for take in range(3):
            print(video(sume, take=take).idempotency_key)
        for take in range(2):
            print(teaser(sume, take=take, business_id="runs").idempotency_key)
    """
    keys = run_released(script, fake.api_key, socket_options["base_url"], sqlite_ledger).split()
    sume, ids = connect(ledger=sqlite_ledger, **socket_options), [c.id for c in fake.charges]
    assert video(sume, take=0).id == ids[0]
    assert sume.ledger.resolve(keys[1], job_id=ids[1]).job_id == ids[1]
    sume.ledger.reconcile()
    assert sume.ledger.find(keys[2]).job_id == ids[2]
    with pytest.raises(OutcomeUnknownError):
        teaser(sume, business_id="runs")
    sume.ledger.resolve(keys[4], nothing_bought=True)
    assert (sume.ledger.spend("runs").reserved_usd, len(fake.submits)) == (2, 5)


@pytest.mark.parametrize(
    "reply",
    [
        lambda real: {"content": b"\xef\xbb\xbf" + real},
        lambda real: {"content": real, "headers": {"content-type": "text/json; charset=utf-16"}},
        lambda real: {"content": real.decode().encode("utf-16")},
    ],
    ids=["BOM", "labelled utf-16", "really utf-16"],
)
def test_c26_a_receipt_in_an_odd_encoding(fake, connect, any_ledger, reply):
    """The call and its repeat give the same id and the same reply."""
    sume = connect(ledger=any_ledger, transport=answering(fake, reply))
    first, repeat = teaser(sume), teaser(sume)
    assert [first.id] == [repeat.id] == [charge.id for charge in fake.charges]
    assert first.raw == repeat.raw == json.loads(sume.ledger.claims()[0].reply)


def test_a_route_that_answers_with_its_result(fake, connect):
    """Nothing says that it makes a job, so its reply is the receipt, and a repeat is free."""
    fake.add_route("/v1/translate")
    sume = connect(transport=answering(fake, lambda _: {"json": {"data": {"text": "Hola"}}}))
    order = {"json": {"text": "Hi"}, "generation_spend_cap_usd": 1, "allow_unpriced": True}
    first, repeat = (sume.request("POST", "/v1/translate", **order) for _ in range(2))
    assert first.raw == repeat.raw == {"data": {"text": "Hola"}} and len(fake.submits) == 1
    with pytest.raises(SumeError, match=r"receipt\.raw"):
        first.wait()


def test_an_error_body_is_no_result_on_any_route(fake, connect):
    """A gateway sent it with status 200."""
    fake.add_route("/v1/translate")
    sume = connect(max_retries=0, transport=answering(fake, lambda _: NO_RECEIPT["error"]))
    with pytest.raises(OutcomeUnknownError):
        sume.request("POST", "/v1/translate", generation_spend_cap_usd=1, allow_unpriced=True)
