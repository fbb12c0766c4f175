"""Claims whose outcome is unknown, and workers that meet on one claim."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import httpx
import pytest

from sume_client import (
    IdempotencyConflictError,
    InputError,
    NotFoundError,
    OutcomeUnknownError,
    ReplyLostError,
    SumeError,
)
from tests.support.orders import teaser, video


def lose(fake, sume, order, when="after", **arguments):
    fake.faults.drop(when=when)
    with pytest.raises(OutcomeUnknownError) as caught:
        order(sume, **arguments)
    return caught.value.idempotency_key


@pytest.fixture
def hasty(connect):
    """A client that does not retry, and for which every open claim is old."""
    return connect(max_retries=0, key_retention=timedelta(0))


def test_retention_bounds_a_calls_own_retries(fake, connect):
    """A resend that comes too late is not made."""
    fake.faults.drop()
    with pytest.raises(OutcomeUnknownError):
        teaser(connect(key_retention=timedelta(milliseconds=1)))
    assert len(fake.submits) == 1


def test_retention_runs_from_the_first_doubtful_send(fake, connect):
    """Later sends do not renew it."""
    sume = connect(max_retries=0)
    key = lose(fake, sume, teaser)
    since = sume.ledger.find(key).open_since
    lose(fake, sume, teaser)
    assert sume.ledger.find(key).open_since == since is not None


@pytest.mark.parametrize(
    "strike",
    [
        lambda faults: faults.html(403),
        lambda faults: faults.html(503),
        lambda faults: faults.error("internal_error"),
        lambda faults: faults.error("novel", status=503),
        lambda faults: faults.error("idempotency_in_progress", status=409),
        lambda faults: faults.redirect("https://elsewhere.test/"),
        lambda faults: faults.timeout(),
    ],
)
def test_only_sumes_own_refusal_frees_a_claim(fake, hasty, strike):
    """Anything else may have come after the purchase."""
    strike(fake.faults)
    with pytest.raises(OutcomeUnknownError):
        teaser(hasty)
    assert [claim.state for claim in hasty.ledger.claims()] == ["open"]


@pytest.mark.parametrize(
    "answer", ["wait", "idempotency_in_progress", "rate_limited", "idempotency_conflict"]
)
def test_workers_wait_for_a_live_owner(fake, connect, sqlite_ledger, answer):
    """So it does not matter what Sume says to a duplicate in flight."""
    fake.duplicate_in_flight = answer
    fake.faults.delay(0.3)
    workers = [connect(ledger=sqlite_ledger) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        receipts = list(threads.map(teaser, workers))
    assert sorted(receipt.idempotency_hit for receipt in receipts) == [False, True, True, True]
    assert len(fake.submits) == 1


def test_a_stalled_owner_is_not_waited_for_long(fake, connect, sqlite_ledger, monkeypatch):
    """Its key is resent, and when it wakes to a fault it is given the receipt."""
    monkeypatch.setattr("sume_client.overrides.ledger.state_machine.MAX_WAIT_FOR_SENDER", 0.1)
    sending, overtaken = threading.Event(), threading.Event()

    def stall(request):
        sending.set()
        overtaken.wait(30)
        raise httpx.ReadTimeout("stalled")

    owner = connect(ledger=sqlite_ledger, max_retries=0, transport=httpx.MockTransport(stall))
    with ThreadPoolExecutor(1) as thread:
        stalled = thread.submit(teaser, owner)
        sending.wait(30)
        receipt = teaser(fake.client(ledger=sqlite_ledger))
        overtaken.set()
        assert stalled.result().id == receipt.id == fake.charges[0].id


def test_a_conflict_after_a_lost_reply_keeps_the_claim(fake, sume):
    """It is never retried. It may be with the lost send, so it is an unknown outcome too."""
    fake.faults.drop().error("idempotency_conflict", retryable=True)
    with pytest.raises(IdempotencyConflictError, match="a new take or key is not") as caught:
        teaser(sume)
    assert isinstance(caught.value, OutcomeUnknownError) and caught.value.status_code == 409
    assert (len(fake.submits), sume.ledger.claims()[0].state) == (2, "open")


def test_a_namespace_outlives_a_rotated_key(fake, connect, sqlite_ledger):
    """Receipts are kept, and an open claim is looked up, since keys may be per API key."""
    fake.key_scope = "api_key"
    options = {"ledger": sqlite_ledger, "namespace": "shop", "max_retries": 0}
    old = connect(**options)
    teaser(old)
    lose(fake, old, video)
    new = connect(api_key=fake.add_key(), **options)
    assert [teaser(new).id, video(new).id] == [charge.id for charge in fake.charges]
    assert len(fake.submits) == 2


def test_a_job_under_an_own_key_is_not_adopted(fake, connect, hasty):
    """It may be another request's. The error names it, for an operator to judge."""
    other = video(connect(), idempotency_key="-mine", prompt="Something else")
    lose(fake, hasty, video, idempotency_key="-mine")
    with pytest.raises(OutcomeUnknownError, match="resolve --key=-mine") as caught:
        video(hasty, idempotency_key="-mine")
    assert caught.value.job_id == other.id


def test_a_bought_job_is_preferred_to_a_refused_one(fake, hasty):
    """Both are listed under one key, in whichever order."""
    fake.faults.error("provider_submission_failed", retryable=True)
    with pytest.raises(SumeError):
        video(hasty)
    lose(fake, hasty, video)
    fake.faults.rewrite(lambda page: page["data"]["jobs"].reverse(), on="GET /v1/jobs")
    assert video(hasty).id == fake.charges[0].id


def test_an_unreadable_job_list_proves_nothing(fake, hasty):
    """Nothing is sent."""
    lose(fake, hasty, video)
    fake.faults.rewrite(lambda _: {"data": None}, on="GET /v1/jobs")
    with pytest.raises(OutcomeUnknownError, match="could not be read"):
        video(hasty)
    assert len(fake.submits) == 1


def test_an_operator_adopts_a_job(fake, connect, hasty):
    """Its id is checked first."""
    other = video(connect(), take=1)
    key = lose(fake, hasty, video)
    with pytest.raises(NotFoundError):
        hasty.ledger.resolve(key, job_id="job_typo")
    with pytest.raises(InputError, match="another key"):
        hasty.ledger.resolve(key, job_id=other.id)
    assert hasty.ledger.resolve(key, job_id=fake.charges[1].id).state == "accepted"
    assert video(hasty).wait().id == fake.charges[1].id


def test_an_operator_adopts_a_run(fake, hasty):
    """With its status_url, it can be waited for."""
    key = lose(fake, hasty, teaser)
    run = fake.charges[0].id
    with pytest.raises(InputError, match="https"):
        hasty.ledger.resolve(key, job_id=run, status_url="ftp://x.test")
    hasty.ledger.resolve(key, job_id=run, status_url=f"/v1/agent/runs/{run}")
    assert teaser(hasty).wait().id == run


def test_an_operator_declares_that_nothing_was_bought(fake, hasty):
    """The hold goes, and the call is sent anew."""
    key = lose(fake, hasty, teaser, "before", business_id="order")
    for wrong in ({}, {"job_id": "a", "nothing_bought": True}):
        with pytest.raises(InputError, match="either"):
            hasty.ledger.resolve(key, **wrong)
    with pytest.raises(InputError, match="no claim"):
        hasty.ledger.resolve("typo", nothing_bought=True)
    hasty.ledger.resolve(key, nothing_bought=True)
    assert hasty.ledger.spend("order").total_usd == 0
    teaser(hasty, business_id="order")
    with pytest.raises(InputError, match="already accepted"):
        hasty.ledger.resolve(key, nothing_bought=True)


def test_a_claim_in_flight_cannot_be_declared_unbought(fake, sqlite_ledger):
    """Its sender will know in a moment."""
    sume, operator = fake.client(ledger=sqlite_ledger), fake.client(ledger=sqlite_ledger)
    errors = []

    def meddle(request):
        with pytest.raises(InputError) as caught:
            operator.ledger.resolve(request.idempotency_key, nothing_bought=True)
        errors.append(str(caught.value))

    fake.faults.call(meddle)
    teaser(sume)
    assert "is sending" in errors[0]


def test_reconcile_adopts_and_settles(fake, hasty):
    """With no paid request."""
    lose(fake, hasty, video)
    hasty.ledger.reconcile()
    [claim] = hasty.ledger.claims(state="accepted")
    assert (claim.job_id, claim.cost_usd) == (fake.charges[0].id, fake.charges[0].usd)
    assert len(fake.submits) == 1


@pytest.mark.parametrize(
    ("reply", "job_id"),
    [
        ({"data": {"request_id": "job_1"}}, "job_1"),
        ({"data": {"job": None, "job_id": "job_1"}}, "job_1"),
        ({"id": 7}, "7"),
    ],
)
def test_a_job_id_is_found_in_any_known_place(fake, sume, reply, job_id):
    """The reply is recorded whole."""
    fake.faults.rewrite(lambda _: reply)
    assert teaser(sume).id == teaser(sume).id == job_id
    assert json.loads(sume.ledger.claims()[0].reply) == reply
    assert len(fake.submits) == 1


def test_a_lost_reply_is_for_retry_policies_to_retry(fake, connect):
    """It is a ConnectionError that carries the key."""
    fake.faults.drop()
    with pytest.raises(ConnectionError) as caught:
        teaser(connect(max_retries=0))
    assert isinstance(caught.value, ReplyLostError)
    assert caught.value.idempotency_key == fake.charges[0].idempotency_key


def test_a_refusals_failed_job_does_not_close_a_later_send(fake, hasty):
    """That send may still arrive, so its claim stays open with its budget."""
    fake.faults.error("provider_submission_failed", retryable=True)
    with pytest.raises(SumeError) as refused:
        video(hasty, business_id="order")
    lose(fake, hasty, video, "before", business_id="order")
    hasty.ledger.reconcile()
    with pytest.raises(OutcomeUnknownError) as caught:
        video(hasty, business_id="order")
    assert caught.value.job_id == refused.value.job_id
    assert hasty.ledger.spend("order").reserved_usd > 0


def test_a_success_that_is_a_file_is_kept(connect):
    """It is in the receipt, and in a repeat's."""
    replies = [httpx.Response(200, content=b"\xff\xfb", headers={"content-type": "audio/mpeg"})]
    sume = connect(transport=httpx.MockTransport(lambda _: replies.pop()))
    assert teaser(sume).raw == teaser(sume).raw == {"content_type": "audio/mpeg", "base64": "//s="}


def test_reconcile_reads_no_list_for_an_own_key(fake, hasty):
    """Nothing in it could be adopted, and a full budget reconciles on every call."""
    lose(fake, hasty, video, idempotency_key="mine")
    before = len(fake.requests)
    hasty.ledger.reconcile()
    assert (len(fake.requests), hasty.ledger.find("mine").state) == (before, "open")
