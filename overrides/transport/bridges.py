"""
Adapters that let async code use a caller's sync transport, and sync code an async one.

A graph can be run with `invoke` or `ainvoke`, whichever client its tools were given. The client
that owns a transport closes it. A bridge does not.
"""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

import httpx

from .deadline import current_deadline
from .exchange import Tracer
from .flow import T


class Awaited(httpx.AsyncBaseTransport):
    """Runs a sync transport in threads."""

    def __init__(self, transport: httpx.BaseTransport) -> None:
        self.bridged_transport = transport

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        tracer: Tracer = request.extensions["trace"]
        responses: list[httpx.Response] = []
        abandoned = threading.Event()

        def send() -> httpx.Response:
            tracer.monitor.check()  # the wait for a free thread may have been long
            response = tracer.deadline.call(self.bridged_transport.handle_request, request)
            responses.append(response)
            if abandoned.is_set():
                response.close()
            return response

        try:
            response = await asyncio.to_thread(send)
        except asyncio.CancelledError:
            abandoned.set()
            for unread in responses:
                unread.close()
            raise
        if not response.is_closed:  # the transport may have read the reply, to log it
            response.stream = _ThreadStream(response.stream)
        return response


class _ThreadStream(httpx.AsyncByteStream):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = iter(self._stream)
        while (chunk := await asyncio.to_thread(next, chunks, None)) is not None:
            yield chunk

    async def aclose(self) -> None:
        await asyncio.to_thread(self._stream.close)


class Blocking(httpx.BaseTransport):
    """Runs an async transport, on a new event loop for each request."""

    def __init__(self, transport: httpx.AsyncBaseTransport) -> None:
        self.bridged_transport = transport

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        request.headers["Connection"] = "close"  # a connection must not outlive its event loop
        loop = _LoopThread()
        try:
            response = loop.run(self.bridged_transport.handle_async_request(request))
        except BaseException:
            loop.stop()
            raise
        if response.is_closed:  # the transport has read the reply, perhaps to log it
            loop.stop()
        else:
            response.stream = _LoopStream(response.stream, loop)
        return response


class _LoopThread:
    """An event loop in its own thread, because the calling thread may already be running one."""

    def __init__(self) -> None:
        loop = self._loop = asyncio.new_event_loop()

        def serve() -> None:
            with asyncio.Runner(loop_factory=lambda: loop):  # cancels what is left, then closes
                loop.run_forever()

        threading.Thread(target=serve, name="sume-transport", daemon=True).start()
        #: Stops the loop. It also runs if a reply is dropped before it is read to its end.
        self.stop: Callable[[], Any] = weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)

    def run(self, work: Awaitable[T]) -> T:
        deadline = current_deadline()

        async def wait() -> T:
            return await (deadline.wait_for(work) if deadline else work)

        return asyncio.run_coroutine_threadsafe(wait(), self._loop).result()


class _LoopStream(httpx.SyncByteStream):
    def __init__(self, stream: Any, loop: _LoopThread) -> None:
        self._stream = stream
        self._loop = loop

    def __iter__(self) -> Iterator[bytes]:
        chunks = aiter(self._stream)
        while (chunk := self._loop.run(anext(chunks, None))) is not None:
            yield chunk

    def close(self) -> None:
        try:
            self._loop.run(self._stream.aclose())
        finally:
            self._loop.stop()
