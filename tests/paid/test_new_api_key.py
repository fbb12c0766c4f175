"""Rotating an API key loses nothing, and two workspaces share nothing."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import httpx
import pytest

from sume_client import (
    AuthenticationError,
    Budget,
    BudgetExceededError,
    LedgerError,
    OutcomeUnknownError,
)
from sume_client.overrides.session import workspace
from tests.support.orders import teaser, video

ORDER = {"business_id": "order-42"}


@pytest.fixture(autouse=True)
def _keys_are_kept_apart(fake):
    fake.key_scope = "api_key"


def reads(fake, since):
    return [request for request in fake.requests[since:] if request.method == "GET"]


@pytest.mark.parametrize("order", [video, teaser])
def test_d1_orders_and_budgets_carry_on(fake, connect, durable_ledger, order):
    """A job is found in the job list, and a run is read. A third key finds them too."""
    options = {"ledger": durable_ledger, "budgets": [Budget("all", 2 if order is video else 5)]}
    old = connect(**options)
    first = order(old, **ORDER).wait()
    fake.revoke_key(fake.api_key)
    second = order(connect(api_key=fake.add_key(), **options), take=1, **ORDER).wait()
    newest = connect(api_key=fake.add_key(), **options)
    assert [order(newest, take=take, **ORDER).id for take in (0, 1)] == [first.id, second.id]
    with pytest.raises(BudgetExceededError):
        order(newest, take=2, **ORDER)
    assert len(fake.charges) == 2


@pytest.mark.parametrize("order", [video, teaser])
def test_d2_two_workspaces_share_nothing(fake, connect, durable_ledger, order):
    """Each then rotates its key, and finds only its own order."""
    keys = [fake.api_key, fake.add_key("other"), fake.add_key(), fake.add_key("other")]
    clients = [connect(api_key=key, ledger=durable_ledger) for key in keys]
    ids = [order(sume, **ORDER).id for sume in clients]
    assert ids == [charge.id for charge in fake.charges] * 2
    assert [[claim.job_id for claim in sume.ledger.claims()] for sume in clients] == [
        [each] for each in ids
    ]


def test_a_key_that_cannot_see_the_job_stays_apart(fake, connect, sqlite_ledger, caplog):
    """A 404 proves nothing. The old key's fingerprint, as the namespace, reaches its records."""
    fake.jobs_visible_to = "api_key"
    old, new_key = connect(ledger=sqlite_ledger), fake.add_key()
    first = video(old, **ORDER)
    assert connect(api_key=new_key, ledger=sqlite_ledger).ledger.claims() == []
    namespace = old.ledger.claims()[0].fingerprint
    assert f"namespace={namespace!r}" in caplog.text
    new = connect(api_key=new_key, ledger=sqlite_ledger, namespace=namespace)
    assert video(new, **ORDER).id == first.id


@pytest.mark.parametrize("order", [video, teaser])
def test_the_budgets_carry_on_when_every_claim_was_pruned(fake, connect, durable_ledger, order):
    old = connect(ledger=durable_ledger)
    cost = order(old, **ORDER).wait().cost_usd
    assert old.ledger.prune(timedelta(0))
    new = connect(api_key=fake.add_key(), ledger=durable_ledger)
    assert new.ledger.spend("order-42").total_usd == cost


def test_neither_refused_calls_nor_a_lost_run_hide_the_workspace(fake, connect, sqlite_ledger):
    """Workers went on calling with the revoked key."""
    old = connect(ledger=sqlite_ledger)
    first = teaser(old, **ORDER)
    fake.forget_job(teaser(old, take=1).id)
    fake.revoke_key(fake.api_key)
    for take in range(2, 60):
        with pytest.raises(AuthenticationError):
            teaser(old, take=take)
    assert teaser(connect(api_key=fake.add_key(), ledger=sqlite_ledger), **ORDER).id == first.id


def test_a_key_that_looked_before_anything_was_bought_joins_later(fake, connect, durable_ledger):
    """The budget that it has set goes with it."""
    early = connect(api_key=fake.add_key(), ledger=durable_ledger)
    early.ledger.set_budget("order-42", 1)
    worker = connect(ledger=durable_ledger)
    assert video(worker, **ORDER).id == video(early, **ORDER).id
    with pytest.raises(BudgetExceededError):
        video(worker, take=1, **ORDER)


def test_the_only_order_had_lost_its_reply(fake, connect, sqlite_ledger):
    fake.faults.drop()
    with pytest.raises(OutcomeUnknownError):
        video(connect(ledger=sqlite_ledger, max_retries=0), **ORDER)
    new = connect(api_key=fake.add_key(), ledger=sqlite_ledger)
    assert [video(new, **ORDER).id] == [charge.id for charge in fake.charges]


def test_the_same_key_in_another_workspace_is_no_proof(fake, connect, sqlite_ledger):
    """The other workspace bought the same order with another ledger."""
    ours, other_key = connect(ledger=sqlite_ledger, max_retries=0), fake.add_key("other")
    teaser(ours)
    fake.faults.drop()
    with pytest.raises(OutcomeUnknownError):
        video(ours, **ORDER)
    video(connect(api_key=other_key), **ORDER)
    assert connect(api_key=other_key, ledger=sqlite_ledger).ledger.claims() == []


def test_a_run_that_anyone_can_read_is_no_proof(fake, connect, sqlite_ledger):
    teaser(connect(ledger=sqlite_ledger))
    public = httpx.MockTransport(lambda _: httpx.Response(200, json={"data": {"jobs": []}}))
    other = connect(api_key=fake.add_key("other"), ledger=sqlite_ledger, transport=public)
    assert other.ledger.claims() == []


@pytest.mark.parametrize("on", ["GET /v1/jobs", "poll"])
def test_nothing_is_bought_until_sume_answers(fake, connect, sqlite_ledger, on):
    first = teaser(connect(ledger=sqlite_ledger), **ORDER)
    new = connect(api_key=fake.add_key(), ledger=sqlite_ledger, max_retries=0)
    fake.faults.error("overloaded", on=on)
    with pytest.raises(LedgerError, match="new to the ledger") as caught:
        teaser(new, **ORDER)
    assert (caught.value.retryable, len(fake.submits)) == (True, 1)
    assert teaser(new, **ORDER).id == first.id


async def test_calls_that_wait_for_one_answer_each_fail_with_their_own_key(fake, sqlite_ledger):
    """An operator who is given another call's key may resolve the wrong claim."""
    with fake.client(ledger=sqlite_ledger) as old:
        teaser(old)
    options = {"api_key": fake.add_key(), "ledger": sqlite_ledger, "max_retries": 0}
    fake.faults.delay(0.2, on="GET /v1/jobs").error("overloaded", on="poll", times=3)
    async with fake.async_client(**options) as new:
        calls = [teaser(new, idempotency_key=key) for key in "abc"]
        errors = await asyncio.gather(*calls, return_exceptions=True)
    assert [error.idempotency_key for error in errors] == ["a", "b", "c"]


def test_a_mistyped_key_gets_sumes_own_error(fake, connect, sqlite_ledger):
    video(connect(ledger=sqlite_ledger))
    with pytest.raises(AuthenticationError):
        video(connect(api_key="sume_live_typo", ledger=sqlite_ledger))


@pytest.mark.parametrize("name", ["default", "other"])
def test_sume_is_asked_once(fake, connect, sqlite_ledger, name):
    """Not by the first key, not by each of a burst of calls, and not by the next process."""
    video(connect(ledger=sqlite_ledger))
    assert reads(fake, 0) == []
    key = fake.add_key() if name == "default" else fake.add_key(name)
    new, since = connect(api_key=key, ledger=sqlite_ledger), len(fake.requests)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda take: video(new, take=take), range(8)))
    video(connect(api_key=key, ledger=sqlite_ledger), take=9)
    assert len(reads(fake, since)) == (1 if name == "default" else 2)


def test_the_reads_are_bounded(fake, connect, sqlite_ledger, monkeypatch):
    monkeypatch.setattr(workspace, "MAX_READS", 2)
    for name in "abcde":
        since = len(fake.requests)
        video(connect(api_key=fake.add_key(name), ledger=sqlite_ledger))
    assert len(reads(fake, since)) == 3


def test_a_namespace_is_never_joined(fake, connect, sqlite_ledger, monkeypatch):
    """It can come from the environment."""
    first = video(connect(ledger=sqlite_ledger, namespace="staging"))
    assert connect(ledger=sqlite_ledger).ledger.claims() == reads(fake, 0) == []
    monkeypatch.setenv("SUME_NAMESPACE", " staging\r\n")
    assert video(connect(api_key=fake.add_key(), ledger=sqlite_ledger)).id == first.id
