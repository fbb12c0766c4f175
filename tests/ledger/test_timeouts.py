"""A store that has stopped answering."""

import asyncio
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from sume_client import LedgerError
from tests.ledger.test_processes import in_children, succeed
from tests.support.orders import teaser
from tests.support.proxy import Proxy

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def store(durable_ledger):
    """A ledger that can be frozen. For SQLite, another program takes the write lock."""
    if not durable_ledger.startswith("sqlite"):
        with Proxy(durable_ledger) as proxy:
            yield proxy
        return
    with closing(sqlite3.connect(durable_ledger.removeprefix("sqlite:///"))) as other:
        yield SimpleNamespace(
            url=durable_ledger, freeze=lambda: other.execute("BEGIN IMMEDIATE"), thaw=other.rollback
        )


def set_timeout(sume, seconds):
    """The timeout is short only while the store is frozen, so a busy machine does not matter."""
    sume._session.ledger.store.timeout = seconds


@pytest.mark.parametrize("is_connected", [True, False])
def test_every_caller_gets_an_error_and_nothing_is_sent(fake, store, is_connected):
    """There are more callers than connections. Once the store is back, the call goes through."""
    with fake.client(ledger=store.url) as sume, ThreadPoolExecutor(30) as threads:
        if is_connected:
            sume.ledger.claims()
        store.freeze()
        set_timeout(sume, 0.2)
        calls = [threads.submit(teaser, sume, take=take) for take in range(30)]
        errors = [call.exception(timeout=5) for call in calls]
        assert all(isinstance(e, LedgerError) and "ledger_timeout" in str(e) for e in errors)
        assert all(error.retryable for error in errors) and fake.requests == []
        store.thaw()
        set_timeout(sume, 30)
        assert teaser(sume).id == fake.charges[0].id


async def test_an_async_call_can_be_cancelled(fake, store):
    """It ends long before the timeout, and leaves the event loop's executor free."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    async with fake.async_client(ledger=store.url, ledger_timeout=600) as sume:
        await sume.ledger.claims()
        store.freeze()
        call = asyncio.create_task(teaser(sume))
        await asyncio.sleep(0.05)
        assert await asyncio.wait_for(asyncio.to_thread(int), 20) == 0
        call.cancel()
        assert await asyncio.wait([call], timeout=20) == ({call}, set())
        store.thaw()
    assert fake.requests == []


def test_a_fork_does_not_wait_for_the_store(fake, store):
    """The call that was waiting goes on afterwards."""
    with fake.client(ledger=store.url) as sume, ThreadPoolExecutor(1) as threads:
        sume.ledger.claims()
        store.freeze()
        call = threads.submit(teaser, sume)
        time.sleep(0.05)
        assert succeed(in_children(1, lambda _: None)) and not call.done()
        store.thaw()
        assert call.result().id == fake.charges[0].id


def test_a_claim_that_arrives_after_its_timeout_is_dropped(fake, proxy):
    """Nobody would send it, so it must not hold money."""
    with fake.client(ledger=proxy.url) as sume, fake.client(ledger=proxy.url) as operator:
        teaser(sume, business_id="a")
        before = proxy.round_trips
        teaser(sume, business_id="a", take=1)
        proxy.freeze(after=proxy.round_trips - before - 3)  # all but the claim and the receipt
        set_timeout(sume, 0.3)
        with pytest.raises(LedgerError):
            teaser(sume, business_id="a", take=2)
        proxy.thaw()
        time.sleep(0.1)
        assert operator.ledger.spend("a").total_usd == 4
