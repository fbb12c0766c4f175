"""
Flows let us write logic once for the sync and the async client.

A flow is a generator that does no I/O. It yields an effect, such as `Send` or `Sleep`. A runner
performs the effect, then resumes the flow with the result or throws the error into it.
`runner.py` blocks, and `async_runner.py` awaits.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import httpx

from ..errors import SumeError

if TYPE_CHECKING:
    from concurrent.futures import Future

    from .exchange import Body, Deadline, SendMonitor

T = TypeVar("T")
#: The name of a queue. Paid calls have their own, so slow submits do not delay estimates and polls.
Line: TypeAlias = Literal["api", "paid", "files"]


class Send(NamedTuple):
    """Send a request. The result is the response, with its body not yet read."""

    request: httpx.Request
    monitor: SendMonitor
    deadline: Deadline


class Read(NamedTuple):
    """Read the next chunk, or `None` at the end."""

    body: Body


class Close(NamedTuple):
    """Close the response, unless it is closed."""

    body: Body


class Sleep(NamedTuple):
    seconds: float


class Block(NamedTuple):
    """Call `work`, which may block. The async runner uses a thread, and always waits for it."""

    work: Callable[[], Any]


class InThread(NamedTuple):
    """
    Call `work`. The async runner passes it to `submit`, which runs it in a thread.

    That runner stops waiting when the task is cancelled, or with a `TimeoutError` after `timeout`
    seconds. The work itself continues.
    """

    work: Callable[[], Any]
    submit: Callable[[Callable[[], Any]], Future[Any]]
    timeout: float | None


class Await(NamedTuple):
    """Await what a caller's async callback returned."""

    awaitable: Awaitable[Any]


class Queue(NamedTuple):
    """Run `flow`. The async runner limits how many flows of each `line` run at once."""

    flow: Flow[Any]
    line: Line = "api"


class Gather(NamedTuple):
    """Run flows concurrently. The result is the list of their results, in order."""

    flows: Sequence[Flow[Any]]


Effect: TypeAlias = Send | Read | Close | Sleep | Block | InThread | Await | Queue | Gather
Flow: TypeAlias = Generator[Effect, Any, T]


class Source(Protocol[T]):
    """A series of items, which a runner can turn into an iterator."""

    def more(self) -> Flow[list[T] | None]:
        """Return the next items, which may be an empty list, or `None` at the end."""


def block(work: Callable[[], T]) -> Flow[T]:
    result: T = yield Block(work)
    return result


def queue(flow: Flow[T], line: Line = "api") -> Flow[T]:
    result: T = yield Queue(flow, line)
    return result


def gather(flows: Sequence[Flow[T]]) -> Flow[list[T]]:
    results: list[T] = yield Gather(flows)
    return results


def caught(flow: Flow[T]) -> Flow[T | SumeError]:
    """Give the result of `flow`, or its error."""
    try:
        return (yield from flow)
    except SumeError as error:
        return error


def closing(flow: Flow[T], close: Effect) -> Flow[T]:
    """Run `flow`, and then `close`, however the flow ends."""
    try:
        result = yield from flow
    except GeneratorExit:  # the runner is gone, so nothing can be yielded
        if isinstance(close, Block):
            close.work()
        raise
    except BaseException:
        yield close
        raise
    yield close
    return result
