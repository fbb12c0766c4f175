"""Runs flows on asyncio, without ever blocking the loop."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from functools import cached_property
from typing import Any

import httpx

from .flow import (
    Await,
    Block,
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

#: How many flows each line lets in at once.
LINES = {"api": 64, "files": 16}


class _OnLoop:
    """What cannot be shared between event loops."""

    def __init__(self) -> None:
        self.pool = Pool(httpx.AsyncHTTPTransport)
        self.lines = {line: asyncio.Semaphore(room) for line, room in LINES.items()}

    @cached_property
    def warming(self) -> asyncio.Future[None]:
        return asyncio.get_running_loop().run_in_executor(None, self.pool.warm_up)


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
            except BaseException as error:  # cancellation too: a paid call must note it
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
            case Send(request, stream):
                return await self._send(request, stream)
            case Queue(flow, line):
                async with self._here().lines[line]:
                    return await self.run(flow)
            case Block(work):
                return await _in_thread(work)
            case InThread(work, submit, timeout):
                async with asyncio.timeout(timeout):
                    return await asyncio.shield(asyncio.wrap_future(submit(work)))
            case Sleep(seconds):
                return await asyncio.sleep(seconds)
            case Read(body):
                return await anext(body.async_chunks, None)
            case Close(body):
                return await body.response.aclose()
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

    async def _send(self, request: httpx.Request, stream: bool) -> httpx.Response:
        if self._transport:
            return await _exchange(self._transport, request, stream)
        here = self._here()
        await asyncio.shield(here.warming)
        pool = here.pool
        transport = pool.take(request.url)
        try:
            return await _exchange(transport, request, stream)
        finally:
            pool.give_back(request.url, transport)


async def _in_thread(work: Callable[[], T]) -> T:
    """A thread cannot be stopped, so a cancellation waits: the flow must not tidy up before it."""
    future = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.wait([future])
        raise


async def _exchange(
    transport: httpx.AsyncBaseTransport, request: httpx.Request, stream: bool
) -> httpx.Response:
    response = await transport.handle_async_request(request)
    response.request = request
    if not (stream and response.is_success):
        try:
            await response.aread()
        except BaseException:
            await response.aclose()
            raise
    return response
