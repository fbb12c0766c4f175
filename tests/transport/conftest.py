import os
import socket
import time
from contextlib import ExitStack, closing

import httpx
import pytest

from tests.transport.raw_server import RawServer


@pytest.fixture
def serve():
    """Starts raw servers, and stops them after the test."""
    with ExitStack() as servers:
        yield lambda *handlers, **how: servers.enter_context(closing(RawServer(*handlers, **how)))


@pytest.fixture
def reach(connect):
    """Makes a client of a raw server. It does not retry unless it is told to."""
    defaults = {"transport": None, "max_retries": 0}
    return lambda server, **options: connect(base_url=server.url, **defaults | options)


@pytest.fixture(params=["own", "bridged"])
def transport(request, flavour):
    """No transport, or a real one of the kind that the client does not use."""
    if request.param == "own":
        yield None
    elif flavour == "sync":
        yield httpx.AsyncHTTPTransport(verify=False)
    else:
        with httpx.HTTPTransport(verify=False) as blocking:
            yield blocking


@pytest.fixture
def only_loopback(monkeypatch):
    """A `monkeypatch` under which no proxy is set and every host name means this machine."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: resolve("127.0.0.1", *a, **k))
    return monkeypatch


@pytest.fixture
def skip_time(monkeypatch):
    """
    Moves the clock forward, so that no test waits for a deadline or races against one.

    A request's total deadline is 30 s here, which is before any of httpx's own timeouts of 60 s.
    """
    skipped, monotonic = [], time.monotonic
    monkeypatch.setattr("time.monotonic", lambda: monotonic() + sum(skipped))
    monkeypatch.setattr("sume_client.overrides.transport.exchange.TIMEOUTS_PER_REQUEST", 0.5)
    return skipped.append
