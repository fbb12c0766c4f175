"""An httpx transport, sync and async, that calls the fake without a socket."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import closing

import httpx

from .api import Api
from .exchange import Exchange
from .faults import Faults
from .messages import BodyCollector, NoReply, Reply, Request

_ERRORS: dict[NoReply, tuple[type[httpx.TransportError], str]] = {
    "unreachable": (httpx.ConnectError, "Connection refused"),
    "dropped": (httpx.RemoteProtocolError, "Server disconnected without sending a response."),
    "timeout": (httpx.ReadTimeout, "timed out"),
}

# The events of httpcore's `trace` extension from which a caller learns what was really sent.
_CONNECTING = "connection.connect_tcp.started"
_SENDING = "http11.send_request_headers.started"
_ANSWERED = "http11.receive_response_headers.complete"


class FakeTransport(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """Answers as the media host at `media_origin`, and as the API at every other origin."""

    def __init__(self, api: Api, faults: Faults, media_origin: str) -> None:
        self._api = api
        self._faults = faults
        self._media_origin = media_origin

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        assert isinstance(request.stream, httpx.SyncByteStream)
        collector = self._collector(request)
        for chunk in request.stream:
            collector.feed(chunk)
        trace = request.extensions.get("trace", _ignore_event)
        trace(_CONNECTING, {})
        exchange = self._exchange(request, collector)
        if exchange.connects:
            trace(_SENDING, {})
        response = _response(request, exchange.run_blocking(time.sleep))
        trace(_ANSWERED, _status_line(response))
        return response

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        assert isinstance(request.stream, httpx.AsyncByteStream)
        collector = self._collector(request)
        async for chunk in request.stream:
            collector.feed(chunk)
        trace = request.extensions.get("trace", _ignore_event_async)
        await trace(_CONNECTING, {})
        # A real request lets other tasks run. Do the same, so that tests can find races.
        await asyncio.sleep(0)
        exchange = self._exchange(request, collector)
        if exchange.connects:
            await trace(_SENDING, {})
        with closing(exchange.run()) as pauses:
            for seconds in pauses:
                await asyncio.sleep(seconds)
        response = _response(request, exchange.outcome)
        await trace(_ANSWERED, _status_line(response))
        return response

    def _collector(self, request: httpx.Request) -> BodyCollector:
        url = request.url
        path, _, query_string = url.raw_path.decode().partition("?")
        return BodyCollector(
            Request(
                method=request.method,
                origin=f"{url.scheme}://{url.netloc.decode()}",
                path=path,
                query_string=query_string,
                headers=dict(request.headers.items()),
                media_origin=self._media_origin,
            )
        )

    def _exchange(self, request: httpx.Request, collector: BodyCollector) -> Exchange:
        timeout = request.extensions.get("timeout", {}).get("read")
        return Exchange(self._api, self._faults, collector.finish(), timeout)


class _Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    def __init__(self, reply: Reply) -> None:
        self._reply = reply

    def __iter__(self) -> Iterator[bytes]:
        yield from self._reply.chunks
        if self._reply.cut_short:
            raise httpx.RemoteProtocolError("peer closed connection without sending complete body")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk


def _ignore_event(event: str, info: object) -> None:
    pass


async def _ignore_event_async(event: str, info: object) -> None:
    pass


def _status_line(response: httpx.Response) -> dict[str, object]:
    return {"return_value": (b"HTTP/1.1", response.status_code, b"", [])}


def _response(request: httpx.Request, outcome: Reply | NoReply) -> httpx.Response:
    if not isinstance(outcome, Reply):
        error, message = _ERRORS[outcome]
        raise error(message, request=request)
    headers = {**outcome.headers, "content-length": str(outcome.length)}
    return httpx.Response(outcome.status, headers=headers, stream=_Body(outcome))
