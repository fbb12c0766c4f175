"""How many times is the user charged? The scenarios that need a durable ledger."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from sume_client import (
    APIConnectionError,
    BudgetExceededError,
    InsufficientFundsError,
    OutcomeUnknownError,
    ReplyLostError,
)
from tests.support.orders import start, teaser, video
from tests.support.servers import free_port

AT_ONCE = timedelta(0)


@pytest.mark.parametrize("refusal_keeps_key", [True, False])
def test_c7_a_top_up(fake, connect, durable_ledger, refusal_keeps_key):
    """The same call works afterwards, and a worker with an empty ledger finds what it bought."""
    fake.refusal_keeps_key = refusal_keeps_key
    fake.top_up(-fake.balance())
    sume = connect(ledger=durable_ledger)
    for _ in range(2):
        with pytest.raises(InsufficientFundsError, match="Top up"):
            teaser(sume)
    fake.top_up(10)
    receipt = teaser(sume)
    assert teaser(sume).id == teaser(connect()).id == receipt.id
    assert len(fake.charges) == 1


def test_c11_an_old_claim_whose_job_is_listed(fake, connect, durable_ledger):
    """The job is adopted, from whichever page it is on, and nothing is resent."""
    fake.faults.drop()
    with pytest.raises(ReplyLostError):
        video(connect(ledger=durable_ledger, max_retries=0))
    other = fake.client()
    for take in range(1, 120):
        video(other, take=take)
    fake.forget_keys()
    receipt = video(connect(ledger=durable_ledger, key_retention=AT_ONCE))
    assert (receipt.wait().id, receipt.idempotency_hit) == (fake.charges[0].id, True)
    assert len(fake.submits) == len(fake.charges) == 120


def test_c11_an_old_claim_whose_run_is_not_listed(fake, connect, durable_ledger):
    """The outcome is unknown, and the error names the command to run."""
    fake.faults.drop()
    with pytest.raises(ReplyLostError) as lost:
        teaser(connect(ledger=durable_ledger, max_retries=0))
    fake.forget_keys()
    with pytest.raises(OutcomeUnknownError) as caught:
        teaser(connect(ledger=durable_ledger, key_retention=AT_ONCE))
    assert f"sume-client ledger resolve {lost.value.idempotency_key} --job" in str(caught.value)
    assert not isinstance(caught.value, ConnectionError)
    assert len(fake.submits) == len(fake.charges) == 1


async def test_c14_the_task_is_cancelled(fake, durable_ledger):
    """The claim stays open, and the next call resends its key."""
    async with fake.async_client(ledger=durable_ledger) as sume:
        fake.faults.delay(60)
        task = asyncio.create_task(teaser(sume))
        while not fake.charges:
            await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        [claim] = await sume.ledger.claims()
        assert (claim.state, claim.senders) == ("open", {})
        assert [(await teaser(sume)).id] == [charge.id for charge in fake.charges]


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_c14_the_process_is_stopped(fake, connect, flavour, socket_options, durable_ledger, blow):
    """After Ctrl-C or kill -9 in mid-submit, the same call needs no operator."""
    options = {"api_key": fake.api_key, "ledger": durable_ledger, **socket_options}
    fake.faults.call(lambda _: (worker.send_signal(blow), worker.wait()))
    worker = start("teaser(sume)", flavour, **options)
    assert worker.communicate(timeout=60) and worker.returncode != 0
    sume = connect(**options)
    assert [claim.state for claim in sume.ledger.claims()] == ["open"]
    assert [teaser(sume).id] == [charge.id for charge in fake.charges]


def test_c15_many_workers_and_one_budget(fake, connect, durable_ledger):
    """32 workers want $2 each of $5."""
    workers = [connect(ledger=durable_ledger, budget_usd=5) for _ in range(32)]
    together = threading.Barrier(32)

    def work(number):
        together.wait()
        try:
            return teaser(workers[number], business_id="order", take=number)
        except BudgetExceededError:
            return None

    with ThreadPoolExecutor(32) as threads:
        receipts = [receipt for receipt in threads.map(work, range(32)) if receipt]
    assert len(receipts) == len(fake.charges) == 2
    assert workers[0].ledger.spend("order").total_usd == 4


def test_c16_two_workspaces_share_a_ledger(fake, connect, durable_ledger):
    """Neither sees the other's job or spend."""
    ours = connect(ledger=durable_ledger)
    theirs = connect(ledger=durable_ledger, api_key=fake.add_key("theirs"))
    ids = [teaser(sume, business_id="order").id for sume in (ours, theirs)]
    assert ids == [charge.id for charge in fake.charges]
    assert [claim.job_id for claim in theirs.ledger.claims()] == ids[1:]
    assert ours.ledger.spend("order").total_usd == 2


@pytest.mark.parametrize("code", ["unauthorized", "rate_limited", "insufficient_funds"])
def test_c17_a_lost_reply_and_a_refused_resend(fake, connect, durable_ledger, code):
    """The refusal says nothing of the first send, so the claim stays open with its budget."""
    sume = connect(ledger=durable_ledger, max_retries=1)
    fake.faults.drop().error(code, times=2)
    with pytest.raises(OutcomeUnknownError) as caught:
        teaser(sume, business_id="order")
    assert caught.value.__cause__.code == code
    with pytest.raises(OutcomeUnknownError):  # nor does a later call's refusal
        teaser(connect(ledger=durable_ledger, max_retries=0), business_id="order")
    assert sume.ledger.find(caught.value.idempotency_key).state == "open"
    assert sume.ledger.spend("order").reserved_usd == 2
    assert [teaser(sume, business_id="order").id] == [charge.id for charge in fake.charges]


def test_c18_sume_cannot_be_reached(fake, connect, durable_ledger):
    """A send that never connected leaves no doubt behind."""
    options = {"ledger": durable_ledger, "base_url": f"http://127.0.0.1:{free_port()}"}
    unconnected = connect(transport=None, max_retries=1, **options)
    with pytest.raises(APIConnectionError) as caught:
        teaser(unconnected, business_id="order")
    assert not isinstance(caught.value, OutcomeUnknownError)
    assert unconnected.ledger.spend("order").total_usd == 0
    receipt = teaser(connect(key_retention=AT_ONCE, **options), business_id="order")
    assert [receipt.id] == [charge.id for charge in fake.charges]
