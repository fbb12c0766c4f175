"""Many callers and clients on one server, which has only so many connections."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg
import pytest

from sume_client import LedgerError
from sume_client.overrides.ledger import pool
from sume_client.overrides.ledger.urls import open_store
from tests.ledger.raw import redis_settings, run_redis, run_sql
from tests.ledger.test_settings import new_role
from tests.support.orders import teaser
from tests.support.proxy import Proxy


@pytest.fixture(autouse=True)
def _patient_pool(monkeypatch):
    """No connection is given back by itself, and a refused one is soon tried again."""
    monkeypatch.setattr(pool, "MAX_IDLE", 600)
    monkeypatch.setattr(pool, "PAUSE", 0.05)


@pytest.fixture(params=["postgres", "redis"])
def url(request):
    """An empty ledger whose connections are named, so that they can be counted."""
    url = request.getfixturevalue(request.param).url()
    return url + (
        "?client_name=counted" if url.startswith("redis") else "&application_name=counted"
    )


def connections(url):
    url = url.replace("counted", "counter")
    if url.startswith("redis"):
        return str(run_redis(url, "CLIENT LIST")).count("counted")
    return len(run_sql(url, "SELECT 1 FROM pg_stat_activity WHERE application_name = 'counted'"))


def wait_until(is_true):
    deadline = time.monotonic() + 60
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def keep_busy(store, until):
    """Read from 30 threads until a condition holds. Any failure is raised."""
    done = threading.Event()

    def read():
        while not done.is_set():
            store.get(["a/b/c"])

    with ThreadPoolExecutor(30) as threads:
        readers = [threads.submit(read) for _ in range(30)]
        try:
            wait_until(until)
        finally:
            done.set()
    for reader in readers:
        reader.result()


def test_twelve_busy_clients_leave_room_for_other_programs(postgres):
    """Each would like 20 of the server's 100 connections, and is busy until it gets no more."""
    url = postgres.url() + "&application_name=counted"
    with ExitStack() as stack:
        proxy = stack.enter_context(Proxy(url, delay=0.005))
        for _ in range(12):
            store = stack.enter_context(closing(open_store(proxy.url)))
            keep_busy(store, lambda s=store: s._size == pool.MAX_CONNECTIONS or s._last_refusal)
        assert connections(url) > pool.MAX_CONNECTIONS
        others = [stack.enter_context(psycopg.connect(postgres.url())) for _ in range(8)]
        assert others[-1].execute("SHOW max_connections").fetchone() == ("100",)


@pytest.mark.parametrize("room", [29, 3])
def test_150_threads_take_turns_on_a_small_redis(fake, connect, redis, room):
    """The server may have room for all the client's connections, or refuse some."""
    url = redis.url()
    with Proxy(url, delay=0.002) as proxy, redis_settings(url, maxclients=10_000) as server:
        server.client_kill_filter(_type="normal", skipme=True)  # what earlier tests left
        server.config_set("maxclients", room + 1)
        sume = connect(ledger=proxy.url)
        with ThreadPoolExecutor(150) as threads:
            ids = set(threads.map(lambda take: teaser(sume, take=take).id, range(150)))
    assert len(ids) == len(fake.submits) == 150


@pytest.fixture(params=["postgres", "redis"])
def room_for_one(request):
    """The URL of a ledger whose server allows one connection."""
    url = request.getfixturevalue(request.param).url()
    if request.param == "postgres":
        role, role_url = new_role(url)
        run_sql(url, f"ALTER ROLE {role} CONNECTION LIMIT 1")
        yield role_url.partition("?")[0] + f"?options=-csearch_path%3D{role}"
        return
    with redis_settings(url, maxclients=2) as server:
        server.client_kill_filter(_type="normal", skipme=True)
        yield url


def test_a_client_that_is_refused_more_connections_shares_its_one(fake, connect, room_for_one):
    """No call fails."""
    sume = connect(ledger=room_for_one)
    with ThreadPoolExecutor(20) as threads:
        ids = set(threads.map(lambda take: teaser(sume, take=take).id, range(20)))
    assert len(ids) == len(fake.submits) == 20


def test_a_client_with_no_connection_waits_for_the_server(fake, connect, room_for_one):
    """If none comes free in time, the error is retryable. Otherwise the call goes through."""
    first, second = connect(ledger=room_for_one), connect(ledger=room_for_one)
    teaser(first)
    with pytest.raises(LedgerError, match="ledger_timeout") as caught:
        teaser(connect(ledger=room_for_one, ledger_timeout=0.2), take=1)
    assert caught.value.retryable
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(teaser, second, take=1)
        wait_until(lambda: second._session.ledger.store._last_refusal or call.done())
        first.close()
        assert call.result().id == fake.charges[1].id


def test_idle_connections_are_given_back(url, monkeypatch):
    """The thread that kept them ends too, and the next use connects again."""
    before = set(threading.enumerate())
    with closing(open_store(url)) as store:
        keep_busy(store, lambda: connections(url) > 2)
        monkeypatch.setattr(pool, "MAX_IDLE", 0)
        wait_until(lambda: connections(url) == 0 and set(threading.enumerate()) <= before)
        assert store.get(["a/b/c"]) == {}


def test_closing_leaves_no_thread_or_connection(url, monkeypatch):
    """After a burst that opened several."""
    monkeypatch.setattr(pool, "PAUSE", 30)  # `close` waits twice this long for the thread
    before = set(threading.enumerate())
    with closing(open_store(url)) as store:
        keep_busy(store, lambda: connections(url) > 2)
    assert set(threading.enumerate()) <= before
    wait_until(lambda: connections(url) == 0)
