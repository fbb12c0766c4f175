"""`handle_webhook`: from a signed event to a settled claim."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from sume_client import ReplyLostError, ServerError, WebhookVerificationError
from sume_client.testing import sign_webhook
from tests.support.orders import video

ORDER = {"business_id": "order", "webhook_url": "https://shop.test/hook"}
JOB = "GET /v1/jobs/*"


def deliver(fake, sume, job_id, /, **changes):
    body = json.dumps({**json.loads(fake.webhook_body(job_id)), **changes}).encode()
    return sume.handle_webhook(body, sign_webhook(body, "s3cret"), "s3cret")


def finished_job(fake, sume):
    fake.bill_next_job(0.5)
    job_id = video(sume, **ORDER).id
    fake.advance(60)
    return job_id


def lost_job(fake, sume):
    fake.faults.drop()
    with pytest.raises(ReplyLostError):
        video(sume.with_options(max_retries=0), **ORDER)
    fake.advance(60)
    return fake.charges[-1].id


def totals(sume):
    spend = sume.ledger.spend("order")
    return float(spend.reserved_usd), float(spend.settled_usd)


def test_an_event_settles_the_real_cost(fake, sume):
    """A repeat then needs no request."""
    job_id = finished_job(fake, sume)
    delivery = deliver(fake, sume, job_id)
    assert (delivery.event.job_id, delivery.claim.cost_usd, totals(sume)) == (job_id, 0.5, (0, 0.5))
    requests = len(fake.requests)
    assert deliver(fake, sume, job_id).claim == delivery.claim and len(fake.requests) == requests


def test_a_failed_job_frees_its_budget(fake, sume):
    """Sume refunds it."""
    fake.fail_next_job()
    delivery = deliver(fake, sume, finished_job(fake, sume))
    assert (delivery.claim.job_status, totals(sume)) == ("failed", (0, 0))


def test_ten_at_once_in_any_order_after_a_lost_reply(fake, connect, any_ledger):
    """The job is adopted by its key and counted once, whatever each event claims."""
    sume = connect(ledger=any_ledger)
    job_id = lost_job(fake, sume)
    events = ["job.failed", "job.completed"] * 5
    with ThreadPoolExecutor(10) as threads:
        deliveries = list(threads.map(lambda e: deliver(fake, sume, job_id, event=e), events))
    assert {(each.claim.job_id, each.claim.job_status) for each in deliveries} == {
        (job_id, "completed")
    }
    assert (totals(sume), video(sume, **ORDER).id, len(fake.submits)) == ((0, 0.8), job_id, 1)


def test_before_the_submit_has_returned(fake, connect, durable_ledger):
    """The receipt that comes later does not undo the settlement."""
    receiver, claims = fake.client(ledger=durable_ledger), []

    def webhook_first(request):
        fake.advance(60)
        claims.append(deliver(fake, receiver, fake.charges[0].id).claim)

    fake.faults.call(webhook_first)
    sume = connect(ledger=durable_ledger)
    assert video(sume, **ORDER).id == claims[0].job_id
    assert totals(sume) == (0, 0.8)
    receiver.close()


@pytest.mark.parametrize("changes", [{}, {"job_id": "job_unknown"}, {"job_id": None}])
def test_a_job_that_is_not_ours(fake, connect, sume, changes):
    """Our own open claim is left alone."""
    other = video(connect(), prompt="Another program's", **ORDER).id
    lost_job(fake, sume)
    assert deliver(fake, sume, other, **changes).claim is None
    assert [claim.state for claim in sume.ledger.claims()] == ["open"]


def test_sume_is_down_for_the_cost(fake, sume):
    """It still returns, and the budget stays reserved until a later delivery."""
    job_id = finished_job(fake, sume)
    fake.faults.error("overloaded", on=JOB)
    assert (deliver(fake, sume, job_id).claim.job_id, totals(sume)) == (job_id, (0.8, 0))
    deliver(fake, sume, job_id)
    assert totals(sume) == (0, 0.5)


def test_sume_is_down_and_the_job_may_be_ours(fake, connect, sume):
    """`claim=None` could be wrong, so it raises. With no open claim, it cannot be wrong."""
    job_id = lost_job(fake, sume)
    fake.faults.error("overloaded", on=JOB, times=2)
    with pytest.raises(ServerError):
        deliver(fake, sume, job_id)
    assert deliver(fake, connect(), job_id).claim is None


def test_a_forged_event_changes_nothing(fake, sume):
    """Nothing is read either."""
    body = fake.webhook_body(finished_job(fake, sume))
    requests = len(fake.requests)
    with pytest.raises(WebhookVerificationError):
        sume.handle_webhook(body, sign_webhook(body, "guess"), "s3cret")
    assert (totals(sume), len(fake.requests)) == ((0.8, 0), requests)
