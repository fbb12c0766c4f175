"""
A caller's transport, made to serve the other runner.

A graph may be run with `invoke` or `ainvoke` whichever client its tools were given. The client
that owns the transport closes it; a bridge does not.
"""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing

import httpx


class Awaited(httpx.AsyncBaseTransport):
    def __init__(self, transport: httpx.BaseTransport) -> None:
        self._transport = transport

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        return await asyncio.to_thread(self._exchange, request)

    def _exchange(self, request: httpx.Request) -> httpx.Response:
        response = self._transport.handle_request(request)
        with closing(response):
            assert isinstance(response.stream, httpx.SyncByteStream)
            return _whole(response, b"".join(response.stream))


class Blocking(httpx.BaseTransport):
    def __init__(self, transport: httpx.AsyncBaseTransport) -> None:
        self._transport = transport

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        request.headers["Connection"] = "close"  # a connection must not outlive its event loop
        with ThreadPoolExecutor(1) as thread:  # this thread may have a running loop of its own
            return thread.submit(asyncio.run, self._exchange(request)).result()

    async def _exchange(self, request: httpx.Request) -> httpx.Response:
        response = await self._transport.handle_async_request(request)
        async with aclosing(response):
            assert isinstance(response.stream, httpx.AsyncByteStream)
            return _whole(response, b"".join([chunk async for chunk in response.stream]))


def _whole(response: httpx.Response, raw: bytes) -> httpx.Response:
    """The same response, on a stream that either runner can read."""
    stream = httpx.ByteStream(raw)
    return httpx.Response(response.status_code, headers=response.headers, stream=stream)
