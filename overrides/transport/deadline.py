"""
The total time limit of one request.

httpx limits each read and each write, but not their number. So a server that sends one byte at a
time can keep a request open for ever.
"""

from __future__ import annotations

import math
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import httpx

T = TypeVar("T")

#: The total deadline is this many times `timeout`: one to connect, and one to get the reply.
TIMEOUTS_PER_REQUEST = 2
_WRITE_SIZE = 2**16

_current: ContextVar[Deadline | None] = ContextVar("sume_deadline", default=None)


class DeadlineError(httpx.TimeoutException):
    """The request passed its total deadline."""


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.restart()

    def restart(self) -> None:
        self._end = time.monotonic() + self._seconds

    def suspend(self) -> None:
        """Set no limit until the next `restart`."""
        self._end = math.inf

    def limit(self, timeout: float | None = None) -> float:
        """Return `timeout`, shortened to the time that is left. Raise if no time is left."""
        left = self._end - time.monotonic()
        if left <= 0:
            raise self._error()
        return min(left, timeout or self._seconds)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a blocking function. Connections patched by `enforce_on` stop it at the deadline."""
        self.limit()
        token = _current.set(self)
        try:
            return function(*arguments)
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            self.limit()  # if the deadline shortened that timeout, report the deadline
            raise
        finally:
            _current.reset(token)

    async def wait_for(self, work: Awaitable[T]) -> T:
        """Await `work`, and cancel it at the deadline, which may move in the meantime."""
        import asyncio  # a sync program never imports it

        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if (left := self._end - time.monotonic()) > 0:
                timer = loop.call_later(min(left, self._seconds), check)
            else:
                timeout.reschedule(loop.time())

        loop = asyncio.get_running_loop()
        timer = loop.call_later(min(self._end - time.monotonic(), self._seconds), check)
        try:
            async with asyncio.timeout(None) as timeout:
                try:
                    return await work
                finally:
                    timer.cancel()
        except TimeoutError:
            if timeout.expired():
                raise self._error() from None
            raise

    def _error(self) -> DeadlineError:
        return DeadlineError(f"the request took more than {self._seconds:g} s in total")


def current_deadline() -> Deadline | None:
    """Return the deadline whose `call` is running."""
    return _current.get()


def enforce_on(stream: Any) -> None:
    """
    Make a new blocking httpcore connection obey the deadline of whichever request is using it.

    httpcore reads all the headers in one call, which nothing can interrupt. The connection's
    `read` and `write` are the only places where the time can be checked.
    """
    read, write = stream.read, stream.write

    def limit(timeout: float | None) -> float | None:
        deadline = _current.get()
        return deadline.limit(timeout) if deadline else timeout

    def read_in_time(max_bytes: int, timeout: float | None = None) -> Any:
        return read(max_bytes, limit(timeout))

    def write_in_time(buffer: bytes, timeout: float | None = None) -> None:
        for start in range(0, len(buffer), _WRITE_SIZE):
            write(buffer[start : start + _WRITE_SIZE], limit(timeout))

    stream.read, stream.write = read_in_time, write_in_time
