"""Runs flows for the sync client."""

from __future__ import annotations

import contextvars
import os
import time
from collections.abc import Coroutine, Iterator
from typing import Any

import httpx

from ..errors import InputError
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

THREADS = 16


class Runner:
    def __init__(self, transport: httpx.BaseTransport | None) -> None:
        self._transport = transport
        self._pools: dict[int, Pool[httpx.HTTPTransport]] = {}

    def run(self, flow: Flow[T]) -> T:
        resume: Any = flow.send
        outcome = None
        while True:
            try:
                effect = resume(outcome)
            except StopIteration as stop:
                result: T = stop.value
                return result
            try:
                resume, outcome = flow.send, self._perform(effect)
            except BaseException as error:  # also Ctrl-C, which a paid call must record
                resume, outcome = flow.throw, error

    def iterate(self, source: Source[T]) -> Iterator[T]:
        while (items := self.run(source.more())) is not None:
            yield from items

    def close(self) -> None:
        if self._transport:
            self._transport.close()
        if pool := self._pools.pop(os.getpid(), None):
            for transport in pool.transports:
                transport.close()

    def _perform(self, effect: Effect) -> Any:
        match effect:
            case Read(body):
                return _read(body)
            case Send():
                return self._send(effect)
            case Queue(flow):
                return self.run(flow)
            case Block(work) | InThread(work):
                return work()
            case Sleep(seconds):
                return time.sleep(seconds)
            case Close(body):
                return _close(body.response)
            case Await(awaitable):
                if isinstance(awaitable, Coroutine):
                    awaitable.close()  # or Python would warn that it was never awaited
                raise InputError(
                    "Sume cannot await an async callback or write(). Use a plain function, or "
                    "AsyncSume."
                )
            case Gather(flows):
                from concurrent.futures import ThreadPoolExecutor

                with ThreadPoolExecutor(THREADS) as threads:
                    contexts = [contextvars.copy_context() for _ in flows]
                    return list(threads.map(self._run_in, contexts, flows))

    def _run_in(self, context: contextvars.Context, flow: Flow[T]) -> T:
        return context.run(self.run, flow)

    def _send(self, send: Send) -> httpx.Response:
        if self._transport:
            return _send_with(self._transport, send)
        # Each process has its own pool. With shared sockets, a forked child could read the reply
        # to its parent's request.
        pid = os.getpid()
        pool = self._pools.get(pid) or self._pools.setdefault(pid, Pool(httpx.HTTPTransport))
        transport = pool.take(send.request.url)
        try:
            return _send_with(transport, send)
        finally:
            pool.give_back(send.request.url, transport)


def _send_with(transport: httpx.BaseTransport, send: Send) -> httpx.Response:
    send.monitor.hand_over(transport)
    return send.deadline.call(transport.handle_request, send.request)


def _read(body: Body) -> bytes | None:
    chunk: bytes | None = None
    try:
        body.chunks = body.chunks or iter(body.stream)
        if body.deadline:
            chunk = body.deadline.call(next, body.chunks, None)
        else:
            chunk = next(body.chunks, None)
        return chunk
    finally:
        if chunk is None:
            _close(body.response)


def _close(response: httpx.Response) -> None:
    if not response.is_closed:
        response.close()
