"""The durable stores, between processes."""

import asyncio
import multiprocessing
import sqlite3
from contextlib import closing

import pytest

from tests.support.orders import teaser

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


def in_children(count, work):
    together = FORK.Barrier(count)
    children = [
        FORK.Process(target=lambda number=number: (together.wait(), work(number)))
        for number in range(count)
    ]
    for child in children:
        child.start()
    return children


def succeed(children):
    for child in children:
        child.join(60)
    return all(child.exitcode == 0 for child in children)


def test_many_workers_start_on_an_empty_store(fake, socket_options, durable_ledger):
    """All race to create the schema, and then to claim one key."""
    options = {"ledger": durable_ledger, **socket_options}
    assert succeed(in_children(8, lambda _: teaser(fake.client(**options))))
    assert len(fake.submits) == 1


def test_a_client_is_used_on_both_sides_of_a_fork(fake, socket_options, durable_ledger):
    """Each process gets its own receipts, and no record is lost when the parent closes."""
    sume = fake.client(ledger=durable_ledger, **socket_options)

    def work(number):
        for take in range(10):
            receipt = teaser(sume, business_id=number, take=take)
            assert receipt.id == sume.ledger.find(receipt.idempotency_key).job_id

    work("before")
    children = in_children(4, work)
    work("meanwhile")
    sume.close()
    assert succeed(children)
    recorded = {claim.key: claim.job_id for claim in sume.ledger.claims()}
    assert recorded == {charge.idempotency_key: charge.id for charge in fake.charges}
    assert len(recorded) == 60


def test_base_urls_are_kept_apart(fake, connect, durable_ledger):
    """A receipt from staging is no answer in production."""
    for base_url in ("https://one.test", "https://two.test"):
        teaser(connect(ledger=durable_ledger, base_url=base_url))
    assert len(fake.submits) == 2


async def test_a_locked_ledger_does_not_block_the_loop(fake, sqlite_ledger, tmp_path):
    """If it did, this test could never release the lock."""
    async with fake.async_client(ledger=sqlite_ledger) as sume:
        await sume.ledger.claims()
        with closing(sqlite3.connect(tmp_path / "ledger.db")) as other:
            other.execute("BEGIN IMMEDIATE")
            call = asyncio.create_task(teaser(sume))
            await asyncio.sleep(0.1)
            assert not call.done() and not fake.requests
        assert (await call).id == fake.charges[0].id


async def test_a_call_cancelled_while_it_claims_holds_nothing(fake, sqlite_ledger, tmp_path):
    """The claim is made all the same, and given up, since nothing was sent."""
    async with fake.async_client(ledger=sqlite_ledger) as sume:
        await sume.ledger.claims()
        with closing(sqlite3.connect(tmp_path / "ledger.db")) as other:
            other.execute("BEGIN IMMEDIATE")
            call = asyncio.create_task(teaser(sume))
            await asyncio.sleep(0.1)
            call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        assert [claim.state for claim in await sume.ledger.claims()] == ["refused"]
    assert fake.requests == []
