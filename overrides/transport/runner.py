"""Runs flows by blocking."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from typing import Any

import httpx

from ..errors import InputError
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
            except BaseException as error:  # Ctrl-C too: a paid call must note it in the ledger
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
            case Send(request, stream):
                return self._send(request, stream)
            case Queue(flow):
                return self.run(flow)
            case Block(work) | InThread(work):
                return work()
            case Sleep(seconds):
                return time.sleep(seconds)
            case Read(body):
                return next(body.chunks, None)
            case Close(body):
                return body.response.close()
            case Await():
                raise InputError(
                    "Sume cannot await a callback. Use a plain function, or AsyncSume."
                )
            case Gather(flows):
                from concurrent.futures import ThreadPoolExecutor

                with ThreadPoolExecutor(THREADS) as threads:
                    return list(threads.map(self.run, flows))

    def _send(self, request: httpx.Request, stream: bool) -> httpx.Response:
        if self._transport:
            return _exchange(self._transport, request, stream)
        # A forked child that shared its parent's sockets could read its parent's receipt.
        pid = os.getpid()
        pool = self._pools.get(pid) or self._pools.setdefault(pid, Pool(httpx.HTTPTransport))
        transport = pool.take(request.url)
        try:
            return _exchange(transport, request, stream)
        finally:
            pool.give_back(request.url, transport)


def _exchange(
    transport: httpx.BaseTransport, request: httpx.Request, stream: bool
) -> httpx.Response:
    response = transport.handle_request(request)
    response.request = request
    if not (stream and response.is_success):
        try:
            response.read()
        except BaseException:
            response.close()
            raise
    return response
