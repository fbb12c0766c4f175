"""What never left the machine holds no money. What may have left stays open."""

import asyncio
import socket
import sys
import threading
import time
from contextlib import suppress

import httpx
import pytest

from sume_client import APIConnectionError, InputError, OutcomeUnknownError, RateLimitError
from sume_client.overrides.runtime.call import Call, Operation
from sume_client.overrides.runtime.encoding import encode
from sume_client.overrides.transport.api import Api
from sume_client.overrides.transport.async_runner import AsyncRunner
from sume_client.overrides.transport.exchange import SendMonitor
from sume_client.overrides.transport.runner import Runner
from tests.support.orders import teaser
from tests.transport.raw_server import RATE_LIMITED, RECEIPT, drop, reply

RUN = Operation("POST", "/v1/agent/completions", paid=True)


class Resending(httpx.BaseTransport):
    """Sends once more after a network error. `between` may replace the request."""

    def __init__(self, between=lambda request: None):
        self._inner = httpx.HTTPTransport(verify=False)
        self._between = between

    def handle_request(self, request):
        with suppress(httpx.TransportError):
            return self._inner.handle_request(request)
        return self._inner.handle_request(self._between(request) or request)


class AsyncResending(httpx.AsyncBaseTransport):
    def __init__(self, between=lambda request: None):
        self._inner = httpx.AsyncHTTPTransport(verify=False)
        self._between = between

    async def handle_async_request(self, request):
        with suppress(httpx.TransportError):
            return await self._inner.handle_async_request(request)
        return await self._inner.handle_async_request(self._between(request) or request)


def held(sume):
    return sume.ledger.spend("order").reserved_usd


def order(sume):
    return teaser(sume, business_id="order")


@pytest.mark.parametrize("kind", [Resending, AsyncResending])
@pytest.mark.parametrize("resend", ["refused", "refused, untraced", "no connection"])
def test_a_transports_own_resend_does_not_free_the_claim(serve, reach, kind, resend):
    """The first send arrived, so what happens to the second proves nothing."""
    server = serve(drop, reply(RATE_LIMITED, 429))

    def between(request):
        if resend == "no connection":
            server.close()
        if resend == "refused, untraced":
            return httpx.Request("POST", request.url, content=request.content)
        return None

    sume = reach(server, transport=kind(between))
    with pytest.raises(OutcomeUnknownError):
        order(sume)
    assert held(sume) == 2


@pytest.mark.parametrize("kind", [Resending, AsyncResending])
def test_a_retrying_transport_that_bought_nothing_holds_nothing(serve, reach, kind):
    """Its only send was refused, or it never connected."""
    server = serve(reply(RATE_LIMITED, 429))
    sume = reach(server, transport=kind())
    with pytest.raises(RateLimitError):
        order(sume)
    server.close()
    with pytest.raises(APIConnectionError, match="could not connect"):
        order(sume)
    assert held(sume) == 0


def test_a_transports_own_exception_is_judged_by_what_was_sent(serve, reach, connect):
    """It is the cause of a SumeError, and is not retried."""
    mine = KeyError("mine")

    def fail(request):
        raise mine

    server = serve(drop)
    for transport in (Resending(fail), httpx.MockTransport(fail)):
        sume = reach(server, transport=transport, max_retries=3)
        with pytest.raises(OutcomeUnknownError, match="transport=") as caught:
            order(sume)
        assert (caught.value.__cause__.__cause__, held(sume)) == (mine, 2)
    assert len(server.requests) == 1

    server.close()
    sume = reach(server, transport=Resending(fail))
    with pytest.raises(APIConnectionError) as caught:
        order(sume)
    assert (caught.value.__cause__, held(sume)) == (mine, 0)


@pytest.mark.parametrize(
    ("variable", "value", "advice"),
    [
        ("all_proxy", "socks5://me:hunter2@127.0.0.1:1", r"httpx\[socks\]"),
        ("https_proxy", "ftp://me:hunter2@127.0.0.1:1", "starts with http://"),
        ("https_proxy", "http://me:hunter2@127.0.0.1:port", "starts with http://"),
        ("SSL_CERT_FILE", "no-such-file.pem", r"SSL_CERT_FILE \(no-such-file.pem\)"),
        ("SSL_CERT_FILE", __file__, "SSL_CERT_FILE"),
    ],
)
def test_a_bad_environment_holds_nothing(connect, only_loopback, variable, value, advice):
    """The error names the setting, and not the proxy's password."""
    only_loopback.setitem(sys.modules, "socksio", None)
    only_loopback.setenv(variable, value)
    sume = connect(base_url="https://sume.test", transport=None)
    with pytest.raises(InputError, match=advice) as caught:
        order(sume)
    assert held(sume) == 0 and "hunter2" not in str(caught.value)


def test_a_slow_dns_lookup_holds_nothing(serve, connect, only_loopback):
    """The total deadline has passed by the time that there is a connection."""
    server, resolve = serve(reply(RECEIPT)), socket.getaddrinfo
    only_loopback.setattr(
        socket, "getaddrinfo", lambda *a, **k: time.sleep(0.2) or resolve(*a, **k)
    )
    sume = connect(base_url=f"http://localhost:{server.port}", transport=None, max_retries=0)
    with pytest.raises(APIConnectionError, match="could not connect"):
        teaser(sume, business_id="order", timeout=0.05)
    assert (server.requests, held(sume)) == ([], 0)


def test_a_proxys_connect_is_not_a_send(serve, connect, only_loopback):
    """The tunnel was asked for and never opened."""
    proxy = serve(drop)
    only_loopback.setenv("https_proxy", proxy.url)
    sume = connect(base_url="https://sume.test", transport=None, max_retries=0)
    with pytest.raises(APIConnectionError, match="could not connect"):
        order(sume)
    assert proxy.requests[0].startswith("CONNECT") and held(sume) == 0


@pytest.mark.parametrize("kind", [lambda: None, httpx.HTTPTransport, AsyncResending])
async def test_cancelling_before_the_connection_holds_nothing(fake, kind):
    """The server accepts the socket and never answers the TLS handshake."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        async with fake.async_client(base_url=url, transport=kind()) as sume:
            task = asyncio.create_task(order(sume))
            with (await asyncio.to_thread(listener.accept))[0] as connection:
                await asyncio.to_thread(connection.recv, 1)
                task.cancel()
                await asyncio.wait([task])
            assert (await sume.ledger.spend("order")).reserved_usd == 0


async def test_cancelling_after_the_send_keeps_the_claim(fake, serve):
    """Sume may have accepted it."""
    arrived = threading.Event()
    server = serve(lambda connection: (arrived.set(), connection.recv(1)))
    async with fake.async_client(base_url=server.url, transport=None) as sume:
        task = asyncio.create_task(order(sume))
        await asyncio.to_thread(arrived.wait, 30)
        task.cancel()
        await asyncio.wait([task])
        assert (await sume.ledger.spend("order")).reserved_usd == 2


async def test_a_thread_cannot_send_after_the_call_is_cancelled(fake, serve):
    """A sync transport outlives the task. The claim is free by then, so its send is stopped."""
    gone, server = serve(drop), serve(reply(RECEIPT))
    gone.close()
    waiting, go_on, ended = (threading.Event() for _ in range(3))

    def move(request):
        waiting.set()
        go_on.wait(30)
        request.url = request.url.copy_with(port=server.port)

    class Watched(Resending):
        def handle_request(self, request):
            try:
                return super().handle_request(request)
            finally:
                ended.set()

    async with fake.async_client(base_url=gone.url, transport=Watched(move)) as sume:
        task = asyncio.create_task(order(sume))
        await asyncio.to_thread(waiting.wait, 30)
        task.cancel()
        await asyncio.wait([task])
        go_on.set()
        await asyncio.to_thread(ended.wait, 30)
        assert (await sume.ledger.spend("order")).reserved_usd == 0
    assert server.requests == []


@pytest.fixture
def attempt(flavour):
    """Makes one attempt through a resending transport."""

    def attempt(server, monitor, between=lambda request: None):
        api = Api("key", server.url, 30, 0)
        flow = api.attempt(RUN, api.request(encode(Call(RUN, body={}))), monitor=monitor)
        if flavour == "sync":
            return Runner(Resending(between)).run(flow)
        return asyncio.run(AsyncRunner(AsyncResending(between)).run(flow))

    return attempt


def test_no_send_starts_after_the_deadline(serve, attempt):
    """It is checked before the transport gets the request, and again after connecting."""
    gone, server = serve(drop), serve(reply(RECEIPT))
    gone.close()

    def move_late(request):
        time.sleep(0.3)
        request.url = request.url.copy_with(port=server.port)

    for first, seconds in ((server, -1), (gone, 0.3)):
        monitor = SendMonitor(time.monotonic() + seconds, 60)
        failure = attempt(first, monitor, move_late)
        assert (monitor.expired, failure.retryable, failure.had_no_effect) == (True, True, True)
    assert server.requests == []


@pytest.mark.parametrize(("window", "sends"), [(60, 2), (0.01, 1)])
def test_a_transport_resends_only_within_the_window(serve, attempt, window, sends):
    """After that, Sume may have forgotten the key."""
    server, monitor = serve(drop, reply(RECEIPT)), SendMonitor(time.monotonic() + 60, window)
    attempt(server, monitor, lambda request: time.sleep(0.02))
    assert (len(server.requests), monitor.expired, monitor.may_have_sent) == (
        sends,
        sends == 1,
        True,
    )
