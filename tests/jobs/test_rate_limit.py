"""Many waits share one allowance, and a full budget does not poll its jobs on every call."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sume_client import Budget, BudgetExceededError, WaitTimeoutError
from tests.support.orders import video


def polls(fake):
    return sum(request.path.endswith("/status") for request in fake.requests)


@pytest.mark.slow
async def test_a_thousand_waits_get_no_429(fake):
    """Polling as often as Sume hints would need 5,000 reads, and the application reads too."""
    fake.hold()
    async with fake.async_client() as sume:
        receipts = await asyncio.gather(*(video(sume, take=take) for take in range(1000)))
        fake.read_limit, fake.poll_after_seconds = 4800, 2
        waits = asyncio.gather(*(receipt.wait() for receipt in receipts))
        for _ in range(60):
            await sume.jobs.get(receipts[0].id)
            await asyncio.sleep(0.1)
        fake.release()
        results = await waits
    assert ({result.status for result in results}, fake.rate_limited) == ({"completed"}, [])


def test_waits_leave_room_in_every_window(fake, sume):
    """Forty waits want 800 reads a second, and get less than the 200 that are allowed."""
    fake.hold()
    receipts = [video(sume, take=take) for take in range(40)]
    fake.read_limit, fake.rate_window_seconds = 200, 1
    threading.Timer(2.5, fake.release).start()
    with ThreadPoolExecutor(40) as threads:
        results = list(threads.map(lambda receipt: receipt.wait(), receipts))
    assert (len(results), fake.rate_limited) == (40, [])


def test_a_429_pauses_every_wait(fake, sume):
    """A wait that cannot get a turn still polls once, and then times out."""
    fake.hold()
    first, second = video(sume), video(sume, take=1)
    fake.faults.error("rate_limited", retry_after=30, on="poll")
    with pytest.raises(WaitTimeoutError):
        first.wait(0)
    fake.read_limit = 4800
    with pytest.raises(WaitTimeoutError):
        second.wait(0.5)
    assert polls(fake) == 2


def test_refused_calls_do_not_poll_every_job_again(fake, connect):
    """The first polls all 50, and twenty more share a small number of further polls."""
    fake.hold()
    sume = connect(budgets=[Budget("all", 40)])
    for take in range(50):
        video(sume, take=take)
    for take in range(50, 71):
        with pytest.raises(BudgetExceededError):
            video(sume, take=take)
    assert 50 <= polls(fake) < 150


async def test_calls_that_arrive_together_share_the_room_that_one_of_them_finds(fake):
    """Ten failed jobs hold the budget. A call that polls none of them waits for those that do."""
    async with fake.async_client(budgets=[Budget("all", 8)]) as sume:
        fake.fail_next_job(times=10)
        for take in range(10):
            await video(sume, take=take)
        fake.faults.delay(0.05, on="poll", times=100)
        await asyncio.gather(*(video(sume, take=take) for take in range(10, 20)))
    assert len(fake.charges) == 20


def test_reconcile_reports_what_it_did(fake, connect):
    """A rate limit is reported, and not mistaken for a job that is still running."""
    sume = connect(max_retries=0)
    fake.fail_next_job()
    failed = video(sume).idempotency_key
    fake.faults.drop()
    with pytest.raises(ConnectionError) as lost:
        video(sume, take=1)
    lost = lost.value.idempotency_key

    fake.faults.error("rate_limited", retry_after=0, on="any", times=2)
    report = sume.ledger.reconcile()
    assert (report.settled, report.adopted, set(report.unreachable)) == ([], [], {failed, lost})
    assert "rate_limited" in report.unreachable[failed]

    report = sume.ledger.reconcile()
    assert (set(report.settled), report.adopted, report.unreachable) == ({failed, lost}, [lost], {})
