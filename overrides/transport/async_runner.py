"""Runs flows for the async client. Blocking work goes to threads."""

from __future__ import annotations

import asyncio
import contextvars
import os
from collections.abc import AsyncIterator, Callable
from typing import Any

import httpx

from .flow import (
    Await,
    Block,
    Body,
    Close,
    Effect,
    Flow,
    Gather,
    InThread,
    Queue,
    Read,
    Send,
    Sleep,
    Source,
    T,
)
from .pool import Pool

#: For each named queue (a "line"), how many of its flows run at once.
LINES = {"api": 64, "paid": 64, "files": 16}


class _OnLoop:
    """The objects that belong to one event loop."""

    def __init__(self) -> None:
        self.pool = Pool(httpx.AsyncHTTPTransport)
        self.lines = {line: asyncio.Semaphore(room) for line, room in LINES.items()}


class AsyncRunner:
    def __init__(self, transport: httpx.AsyncBaseTransport | None) -> None:
        self._transport = transport
        self._loops: dict[tuple[int, asyncio.AbstractEventLoop], _OnLoop] = {}

    async def run(self, flow: Flow[T]) -> T:
        resume: Any = flow.send
        outcome = None
        while True:
            try:
                effect = resume(outcome)
            except StopIteration as stop:
                result: T = stop.value
                return result
            try:
                resume, outcome = flow.send, await self._perform(effect)
            except GeneratorExit:
                raise
            except BaseException as error:  # also cancellation, which a paid call must record
                resume, outcome = flow.throw, error

    async def iterate(self, source: Source[T]) -> AsyncIterator[T]:
        while (items := await self.run(source.more())) is not None:
            for item in items:
                yield item

    async def close(self) -> None:
        if self._transport:
            await self._transport.aclose()
        if here := self._loops.pop((os.getpid(), asyncio.get_running_loop()), None):
            for transport in here.pool.transports:
                await transport.aclose()

    async def _perform(self, effect: Effect) -> Any:
        match effect:
            case Read(body):
                return await _read(body)
            case Send():
                return await self._send(effect)
            case Queue(flow, line):
                async with self._here().lines[line]:
                    return await self.run(flow)
            case Block(work):
                return await _in_thread(work)
            case InThread(work, submit, timeout):
                async with asyncio.timeout(timeout):
                    return await _without_cancelling(asyncio.wrap_future(submit(work)))
            case Sleep(seconds):
                return await asyncio.sleep(seconds)
            case Close(body):
                return await _close(body.response)
            case Await(awaitable):
                return await awaitable
            case Gather(flows):
                return await asyncio.gather(*map(self.run, flows))

    def _here(self) -> _OnLoop:
        place = os.getpid(), asyncio.get_running_loop()
        if place not in self._loops:
            for other in list(self._loops):
                if other[1].is_closed():
                    self._loops.pop(other, None)
            self._loops[place] = _OnLoop()
        return self._loops[place]

    async def _send(self, send: Send) -> httpx.Response:
        if self._transport:
            return await _send_with(self._transport, send)
        pool, url = self._here().pool, send.request.url
        if not pool.is_prepared(url):
            await asyncio.to_thread(pool.prepare, url)
        transport = pool.take(url)
        try:
            return await _send_with(transport, send)
        finally:
            pool.give_back(url, transport)


async def _send_with(transport: httpx.AsyncBaseTransport, send: Send) -> httpx.Response:
    send.monitor.hand_over(transport)
    return await send.deadline.wait_for(transport.handle_async_request(send.request))


async def _read(body: Body) -> bytes | None:
    chunk: bytes | None
    try:
        body.chunks = body.chunks or aiter(body.stream)
        if body.deadline:
            body.deadline.limit()  # a stream that never waits would never be cancelled
            chunk = await body.deadline.wait_for(anext(body.chunks, None))
        else:
            chunk = await anext(body.chunks, None)
    except GeneratorExit:  # the loop is gone, so nothing can be awaited
        raise
    except BaseException:
        await _close(body.response)
        raise
    if chunk is None:
        await _close(body.response)
    return chunk


async def _close(response: httpx.Response) -> None:
    if not response.is_closed:
        await response.aclose()


async def _in_thread(work: Callable[[], T]) -> T:
    """Run `work` in a thread. If cancelled, wait for it, so that no clean-up runs beside it."""
    future = asyncio.get_running_loop().run_in_executor(None, contextvars.copy_context().run, work)
    try:
        return await _without_cancelling(future)
    except asyncio.CancelledError:
        await asyncio.wait([future])
        raise


async def _without_cancelling(future: asyncio.Future[T]) -> T:
    """Await `future`. If this task is cancelled, leave it running and ignore how it ends."""
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    await asyncio.wait([future])
    return future.result()
