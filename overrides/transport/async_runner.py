"""Runs flows by awaiting. Blocking work goes to threads."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import os
import threading
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

import anyio
import httpx
from anyio.from_thread import BlockingPortal

from .exchange import Deadline, DeadlineError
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
from .runner import AnyTransport, Pool, Runner

#: For each named queue (a "line"), how many of its flows run at once.
LINES = {"api": 64, "paid": 64, "files": 16}
#: How long `close` waits for another thread's event loop, which may itself be waiting for us.
CLOSE_SECONDS = 5


class _OnLoop:
    """The objects that belong to one event loop."""

    def __init__(self) -> None:
        self.pool = Pool(httpx.AsyncHTTPTransport)
        self.lines = {line: asyncio.Semaphore(room) for line, room in LINES.items()}
        self.lifetime = _lifetime(self.pool)


async def _lifetime(pool: Pool[httpx.AsyncHTTPTransport]) -> AsyncGenerator[None, None]:
    """Only its own loop can close a connection. asyncio closes this generator before that ends."""
    try:
        yield
    finally:
        for transport in pool.transports:
            await transport.aclose()


class AsyncRunner:
    def __init__(self, transport: AnyTransport | None) -> None:
        is_async = isinstance(transport, httpx.AsyncBaseTransport | None)
        self._transport: Any = transport if is_async else None
        #: Uses a caller's sync transport, in threads.
        self._blocking = None if is_async else Runner(transport)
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
                resume, outcome = flow.send, await self.perform(effect)
            except GeneratorExit:
                raise
            except BaseException as error:  # also cancellation, which a paid call must record
                resume, outcome = flow.throw, error

    async def iterate(self, source: Source[T]) -> AsyncIterator[T]:
        while (items := await self.run(source.more())) is not None:
            for item in items:
                yield item

    async def close(self) -> None:
        here = await self._here()
        del self._loops[os.getpid(), asyncio.get_running_loop()]
        await self._close_on_loop(here)
        if elsewhere := [asyncio.wrap_future(future) for future in self._start_closing().values()]:
            await asyncio.wait(elsewhere, timeout=CLOSE_SECONDS)

    def close_by_blocking(self, portal: Callable[[], Portal]) -> None:
        closings = self._start_closing()
        if self._transport and not closings:
            portal().close_transport()
        with suppress(RuntimeError):  # this thread's own loop goes on only after we return
            closings.pop(asyncio.get_running_loop(), None)
        concurrent.futures.wait(closings.values(), CLOSE_SECONDS)

    def _start_closing(self) -> dict[asyncio.AbstractEventLoop, concurrent.futures.Future[None]]:
        loops, self._loops = self._loops, {}
        return {
            loop: asyncio.run_coroutine_threadsafe(self._close_on_loop(here), loop)
            for (pid, loop), here in loops.items()
            if pid == os.getpid() and loop.is_running()
        }

    async def _close_on_loop(self, here: _OnLoop) -> None:
        await here.lifetime.aclose()
        if self._transport:
            with suppress(RuntimeError):  # its connections were made on a loop that has ended
                await self._transport.aclose()

    async def perform(self, effect: Effect) -> Any:
        match effect:
            case Send(deadline=deadline):
                return await _within(deadline, self._send(effect))
            case Read(body) if self._blocking:
                return await _within(
                    body.deadline, asyncio.to_thread(self._blocking.perform, effect)
                )
            case Close() if self._blocking:
                return await asyncio.to_thread(self._blocking.perform, effect)
            case Read(body):
                body.deadline.limit()  # a stream that never waits would never be cancelled
                body.chunks = body.chunks or aiter(body.stream)
                return await _within(body.deadline, anext(body.chunks, None))
            case Close(body):
                return None if body.response.is_closed else await body.response.aclose()
            case Queue(flow, line):
                async with (await self._here()).lines[line]:
                    return await self.run(flow)
            case Block(work):
                future = _in_thread(work)
                try:
                    return await _without_cancelling(future)
                except asyncio.CancelledError:
                    await asyncio.wait([future])  # so that no clean-up runs beside it
                    raise
            case InThread(work, submit, timeout):
                async with asyncio.timeout(timeout):
                    return await _without_cancelling(asyncio.wrap_future(submit(work)))
            case Sleep(seconds):
                return await asyncio.sleep(seconds)
            case Await(awaitable):
                return await awaitable
            case Gather(flows):
                return await asyncio.gather(*map(self.run, flows))

    async def _here(self) -> _OnLoop:
        place = os.getpid(), asyncio.get_running_loop()
        if (here := self._loops.get(place)) is None:
            for other in list(self._loops):
                if other[1].is_closed():
                    self._loops.pop(other, None)
            here = self._loops[place] = _OnLoop()
            await anext(here.lifetime)
        return here

    async def _send(self, send: Send) -> Any:
        if self._blocking:
            future = _in_thread(self._blocking.perform, send)
            try:
                return await _without_cancelling(future)
            except asyncio.CancelledError:  # nobody will read the reply
                future.add_done_callback(lambda done: done.exception() or done.result().close())
                raise
        pool, url = (await self._here()).pool, send.request.url
        if not (self._transport or pool.is_prepared(url)):
            await asyncio.to_thread(_prepare, pool, url)
        with pool.lend(url, self._transport) as transport:
            send.monitor.hand_over(transport)
            return await transport.handle_async_request(send.request)


def _prepare(pool: Pool[httpx.AsyncHTTPTransport], url: httpx.URL) -> None:
    pool.prepare(url)
    asyncio.run(anyio.sleep(0))  # or anyio would import its backend on the caller's loop


def _in_thread(work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    context = contextvars.copy_context()
    return asyncio.get_running_loop().run_in_executor(None, context.run, work, *arguments)


async def _without_cancelling(future: asyncio.Future[T]) -> T:
    """Await `future`. If this task is cancelled, leave it running and ignore how it ends."""
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    await asyncio.wait([future])
    return future.result()


async def _within(deadline: Deadline, work: Awaitable[T]) -> T:
    """Await `work`, and cancel it at the deadline, which may move in the meantime."""
    timer: asyncio.TimerHandle

    def check() -> None:
        nonlocal timer
        if (left := deadline.ends_at - time.monotonic()) > 0:
            timer = loop.call_later(min(left, deadline.seconds), check)
        else:
            timeout.reschedule(loop.time())

    loop = asyncio.get_running_loop()
    timer = loop.call_later(min(deadline.ends_at - time.monotonic(), deadline.seconds), check)
    try:
        async with asyncio.timeout(None) as timeout:
            return await work
    except TimeoutError:
        if timeout.expired():
            raise DeadlineError(deadline.seconds) from None
        raise
    finally:
        timer.cancel()


class Portal:
    """Lets the sync runner use a caller's async transport, on an event loop in its own thread."""

    def __init__(self, transport: httpx.AsyncBaseTransport) -> None:
        started = concurrent.futures.Future[BlockingPortal]()
        stopped = concurrent.futures.Future[None]()

        async def serve() -> None:
            async with BlockingPortal() as portal:
                started.set_result(portal)
                await asyncio.wrap_future(stopped)
                await portal.stop(cancel_remaining=True)

        # Not `start_blocking_portal`, which waits for its thread, also in a forked child.
        self._thread = threading.Thread(
            target=asyncio.run, args=[serve()], name="sume-transport", daemon=True
        )
        self._thread.start()
        self._portal, self._runner = started.result(), AsyncRunner(transport)
        #: It also runs if the client is dropped without `close`.
        self._stop = weakref.finalize(self, stopped.set_result, None)
        self._stop.atexit = False

    def perform(self, effect: Effect) -> Any:
        if isinstance(effect, Send):  # the caller's own loop must not be given this connection
            effect.request.headers["Connection"] = "close"
        return self._portal.call(self._runner.perform, effect)

    def close_transport(self) -> None:
        self._portal.call(self._runner.close)

    def close(self) -> None:
        self._stop()
        self._thread.join()
