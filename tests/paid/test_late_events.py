"""Events that are noted while their call cannot deliver them."""

import asyncio
import threading
from contextlib import suppress

import pytest

from sume_client import Budget, BudgetExceededError, InputError
from sume_client.overrides.ledger.state_machine import LedgerStateMachine
from tests.support.orders import video


async def test_a_call_that_is_cancelled_as_it_records_still_reports(
    fake, sqlite_ledger, monkeypatch
):
    """At the latest when the client is closed."""
    events, accept = [], LedgerStateMachine.accept
    recording, cancelled = threading.Event(), threading.Event()

    def slow_accept(*arguments):
        recording.set()
        cancelled.wait(60)
        return accept(*arguments)

    monkeypatch.setattr(LedgerStateMachine, "accept", slow_accept)
    async with fake.async_client(ledger=sqlite_ledger, on_event=events.append) as sume:
        task = asyncio.create_task(video(sume))
        await asyncio.to_thread(recording.wait, 60)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        cancelled.set()
    assert [(event.type, event.job_id) for event in events] == [("bought", fake.charges[0].id)]


def test_a_listener_may_buy_under_the_budget_that_is_being_checked(fake):
    """It runs after the check, so it does not wait for itself until the timeout."""
    seen = []

    def listener(event):
        seen.append(event.type)
        if event.type == "settled" and seen.count("settled") == 1:
            with suppress(BudgetExceededError):
                video(sume, take=2)

    sume = fake.client(budgets=[Budget("small", 1)], on_event=listener, timeout=10**6)
    fake.fail_next_job()
    video(sume)
    fake.hold()
    video(sume, take=1)
    assert (seen, len(fake.charges)) == (["bought", "settled", "bought", "refused"], 2)


def test_a_full_queue_that_a_batch_waits_out_is_no_refusal(fake):
    events = []
    sume = fake.client(on_event=events.append)
    fake.faults.error("queue_full", times=2)
    list(sume.batch(sume.video_router.generate, [{}], model="kling-4", generation_spend_cap_usd=1))
    assert [event.type for event in events] == ["bought", "settled"]
    with pytest.raises(InputError, match="list of dicts"):
        sume.batch(sume.video_router.generate, None, generation_spend_cap_usd=1)
