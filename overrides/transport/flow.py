"""
Logic is written once, as a flow: a generator that yields what it needs done and is sent the
outcome, or thrown the error. `runner.py` does it by blocking and `async_runner.py` by awaiting.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import httpx

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")


class Send(NamedTuple):
    """Gives the response, already read unless `stream` is set and it is a success."""

    request: httpx.Request
    stream: bool = False


class Body:
    """A streamed response, and how far it has been read."""

    def __init__(self, response: httpx.Response) -> None:
        self.response = response
        self.chunks: Iterator[bytes] = response.iter_bytes()
        self.async_chunks: AsyncIterator[bytes] = response.aiter_bytes()


class Read(NamedTuple):
    """Gives the next chunk, or `None` at the end."""

    body: Body


class Close(NamedTuple):
    body: Body


class Sleep(NamedTuple):
    seconds: float


class Block(NamedTuple):
    """Gives what `work` returns. It may block, so it is kept off the event loop."""

    work: Callable[[], Any]


class InThread(NamedTuple):
    """
    Gives what `work` returns. The async runner hands it to `submit` and does not wait for it once
    the task is cancelled or `timeout` has passed, when it raises `TimeoutError`. The work goes on.
    """

    work: Callable[[], Any]
    submit: Callable[[Callable[[], Any]], Future[Any]]
    timeout: float


class Await(NamedTuple):
    """What a caller's async callback returned."""

    awaitable: Awaitable[Any]


class Queue(NamedTuple):
    """Runs `flow` when its line has room. Only async callers can crowd a line."""

    flow: Flow[Any]
    line: Literal["api", "files"] = "api"


class Gather(NamedTuple):
    """Runs flows side by side, and gives their results in order."""

    flows: Sequence[Flow[Any]]


Effect: TypeAlias = Send | Read | Close | Sleep | Block | InThread | Await | Queue | Gather
Flow: TypeAlias = Generator[Effect, Any, T]


class Source(Protocol[T]):
    """What a runner turns into an iterator."""

    def more(self) -> Flow[list[T] | None]:
        """Give the next items, perhaps none yet, or `None` at the end."""


def block(work: Callable[[], T]) -> Flow[T]:
    result: T = yield Block(work)
    return result


def queue(flow: Flow[T], line: Literal["api", "files"] = "api") -> Flow[T]:
    result: T = yield Queue(flow, line)
    return result


def gather(flows: Sequence[Flow[T]]) -> Flow[list[T]]:
    results: list[T] = yield Gather(flows)
    return results


def send(request: httpx.Request, *, stream: bool = False) -> Flow[httpx.Response]:
    response: httpx.Response = yield Send(request, stream)
    return response
