"""A send that would come after Sume has forgotten the key, and sends that never happened."""

import asyncio
import socket
import sqlite3
import threading
import time
from contextlib import closing, contextmanager
from datetime import timedelta

import httpx
import pytest

from sume_client import LedgerError, OutcomeUnknownError, ReplyLostError, SumeError
from sume_client.overrides.paid.prepare import resend_window
from tests.support.orders import teaser, video

SHORT = {"key_retention": timedelta(seconds=2), "max_retries": 0}


class Relay(httpx.BaseTransport):
    """A caller's transport over real sockets, which runs `send(inner, request)` for a submit."""

    def __init__(self, send):
        self._send, self._inner = send, httpx.HTTPTransport()

    def handle_request(self, request):
        if "idempotency-key" not in request.headers:
            return self._inner.handle_request(request)
        return self._send(self._inner, request)

    def close(self):
        self._inner.close()


def lose_reply(fake, sume, order=video):
    fake.key_lifetime_seconds = 2
    fake.faults.drop()
    with pytest.raises(ReplyLostError):
        order(sume)


@contextmanager
def locked(url, seconds):
    """Another process holds SQLite's write lock for a while."""
    path = url.removeprefix("sqlite:///")
    with closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        timer = threading.Timer(seconds, other.rollback)
        timer.start()
        yield
        timer.join()


def test_c19_a_resend_that_the_network_delays(fake, connect, socket_options):
    """It would start at 1.5 s of 2 and arrive at 2.5 s, so the job is looked up instead."""
    sume = connect(**SHORT, **socket_options)
    lose_reply(fake, sume)
    time.sleep(1.5)
    fake.faults.delay(1, when="before")
    assert [video(sume).id] == [charge.id for charge in fake.charges]
    assert len(fake.submits) == 1


def test_c19_a_resend_that_the_store_delays(fake, connect, sqlite_ledger, socket_options):
    """The store reads its clock, and its commit then takes until Sume has forgotten the key."""
    sume = connect(**SHORT, **socket_options, ledger=sqlite_ledger)
    lose_reply(fake, sume)
    ledger = sume._session.ledger
    claim = ledger.claim

    def slow_claim(*args, **kwargs):
        result = claim(*args, **kwargs)
        time.sleep(2.1)
        return result

    ledger.claim = slow_claim
    assert [video(sume).id] == [charge.id for charge in fake.charges]


def test_a_resend_that_a_callers_transport_delays(fake, connect, sqlite_ledger, socket_options):
    """It is stopped after connecting. A run cannot be looked up, so its claim stays open."""
    lose_reply(fake, connect(**SHORT, **socket_options, ledger=sqlite_ledger), teaser)

    def slowly(inner, request):
        time.sleep(2.1)
        return inner.handle_request(request)

    options = {**SHORT, **socket_options, "transport": Relay(slowly), "ledger": sqlite_ledger}
    sume = connect(**options)
    with pytest.raises(OutcomeUnknownError):
        teaser(sume)
    assert (len(fake.submits), sume.ledger.claims()[0].state) == (1, "open")


def test_a_transports_own_late_resend_is_stopped(fake, connect, socket_options):
    """The ledger never hears of that resend, so only the trace can stop it."""

    def retry_later(inner, request):
        try:
            return inner.handle_request(request)
        except httpx.TransportError:
            time.sleep(2.1)
            return inner.handle_request(request)

    fake.key_lifetime_seconds = 2
    fake.faults.drop()
    sume = connect(**SHORT, **{**socket_options, "transport": Relay(retry_later)})
    assert [video(sume).id] == [charge.id for charge in fake.charges]


def test_a_short_retention_still_allows_a_prompt_resend(fake, connect):
    """The margin is half of it at most."""
    fake.faults.drop()
    assert teaser(connect(key_retention=timedelta(seconds=4))).idempotency_hit
    assert (len(fake.submits), len(fake.charges)) == (2, 1)


@pytest.mark.parametrize(
    ("retention", "timeout", "window"),
    [(3600, 120, 3300), (3600, 900, 2700), (2, 120, 1), (0, 1, 0)],
)
def test_the_margin_is_the_documented_one(retention, timeout, window):
    """Five minutes, or the request's total timeout if that is longer, up to half the retention."""
    assert resend_window(retention, timeout) == window


@pytest.mark.parametrize("second", ["rate_limited", "no connection"])
def test_c22_a_transport_that_retries_by_itself(fake, connect, socket_options, second):
    """Its first send arrived, so the refusal of its second does not free the claim."""

    def retry(inner, request):
        try:
            return inner.handle_request(request)
        except httpx.TransportError:
            if second == "no connection":
                raise httpx.ConnectError("refused") from None
            return inner.handle_request(request)

    fake.faults.drop().error("rate_limited")
    sume = connect(max_retries=0, **{**socket_options, "transport": Relay(retry)})
    with pytest.raises(OutcomeUnknownError):
        teaser(sume, business_id="order")
    assert (sume.ledger.claims()[0].state, sume.ledger.spend("order").reserved_usd) == ("open", 2)


async def test_c24_cancelled_before_it_has_connected(fake, any_ledger):
    """The server never finishes the TLS handshake, so no request left and nothing is held."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"https://127.0.0.1:{server.getsockname()[1]}"
        async with fake.async_client(base_url=url, transport=None, ledger=any_ledger) as sume:
            call = asyncio.ensure_future(teaser(sume, business_id="order"))
            connection, _ = await asyncio.to_thread(server.accept)
            with connection:
                assert (await sume.ledger.spend("order")).reserved_usd == 2
                call.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await call
            assert (await sume.ledger.spend("order")).reserved_usd == 0


async def test_cancelled_while_the_store_is_busy(fake, sqlite_ledger):
    """The task ends without waiting for the store, and the claim that lands later is released."""
    async with fake.async_client(ledger=sqlite_ledger) as sume:
        await sume.ledger.set_budget("order", 5)
        with locked(sqlite_ledger, 3):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(teaser(sume, business_id="order"), 0.2)
            ended_while_locked = any(isinstance(t, threading.Timer) for t in threading.enumerate())
        for _ in range(200):
            if [claim.state for claim in await sume.ledger.claims()] == ["refused"]:
                break
            await asyncio.sleep(0.05)
        assert ended_while_locked and (await sume.ledger.spend("order")).reserved_usd == 0
    assert fake.submits == []


def test_a_claim_whose_answer_was_lost_holds_no_money(fake, connect, sqlite_ledger):
    """The store wrote it and then failed. It is released as soon as the store answers again."""
    sume = connect(ledger=sqlite_ledger)
    ledger = sume._session.ledger
    claim = ledger.claim

    def claim_then_fail(*args, **kwargs):
        claim(*args, **kwargs)
        raise LedgerError("The connection was lost.")

    ledger.claim = claim_then_fail
    with pytest.raises(SumeError):
        teaser(sume, business_id="order")
    assert (sume.ledger.spend("order").reserved_usd, fake.submits) == (0, [])


def test_a_damaged_claim_stops_only_its_own_call(fake, connect, sqlite_ledger):
    """The attempt to free it later must not fail other calls."""
    sume = connect(ledger=sqlite_ledger)
    key = teaser(sume).idempotency_key
    with closing(sqlite3.connect(sqlite_ledger.removeprefix("sqlite:///"))) as database, database:
        database.execute("UPDATE sume_ledger SET content = '{' WHERE name LIKE ?", [f"%{key}"])
    with pytest.raises(LedgerError):
        teaser(sume)
    assert len({teaser(sume, take=take).id for take in (1, 2)}) == 2


async def test_cancelled_before_connecting_while_the_store_is_down(fake, sqlite_ledger):
    """The money is freed when the store answers again."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"https://127.0.0.1:{server.getsockname()[1]}"
        options = {"transport": None, "ledger": sqlite_ledger, "ledger_timeout": 0.5}
        async with fake.async_client(base_url=url, **options) as sume:
            with fake.client(ledger=sqlite_ledger) as other:  # creating the tables can be slow
                other.ledger.set_budget("other", 1)
            call = asyncio.ensure_future(teaser(sume, business_id="order"))
            connection, _ = await asyncio.to_thread(server.accept)
            with connection, locked(sqlite_ledger, 1.5):
                call.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await call
            assert (await sume.ledger.spend("order")).reserved_usd == 0
