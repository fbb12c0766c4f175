"""Resumes the threads that `sume_wait` has parked (paused), from a webhook or from a timer."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver

from ..client.base import BaseClient
from ..errors import InputError
from ..jobs.webhooks import WebhookEvent
from ..public import public
from ..tools.waiting import Wait, find_waits, list_waits
from ..tools.waiting_leases import list_unfinished
from ..transport.api import logger
from ..transport.flow import Flow, gather
from ..transport.settings import read_seconds
from .resumer_state import Graph
from .resumer_thread import GraphCaller, ThreadResumer

if TYPE_CHECKING:
    from sume_client import AsyncSume, Sume

#: How many threads one call checks and resumes at a time.
WORKERS = 8


@public("sume_client.langgraph")
class SumeResumer:
    """
    Resumes a graph's parked threads once their jobs have ended.

    It works in any process that has the same checkpointer and ledger as the one that parked them.

    Args:
        graph: The outermost graph, compiled with its checkpointer.
        invoke: Called as `invoke(input, config)` in place of the graph's own method, to add a
            `context=` or callbacks, or to pass the answer on. It must run the graph before it
            returns. It may be async if you use `ahandle` and `asweep`.
        on_error: Called with a thread's id and its error. By default the error is logged. Either
            way the other threads go on, and a later sweep tries this one again.
        threads: Says whether a thread id is this graph's, where several graphs share a ledger.
        lease_seconds: How long a thread stays locked after the process that resumes it has died.
        forget_after: Stop looking for a missing thread this many seconds after it was parked.
    """

    def __init__(
        self,
        sume: Sume | AsyncSume,
        graph: Graph,
        *,
        invoke: Callable[[Any, RunnableConfig], object] | None = None,
        on_error: Callable[[str, Exception], object] | None = None,
        threads: Callable[[str], bool] | None = None,
        lease_seconds: float = 60,
        forget_after: float = 3600,
    ) -> None:
        if not isinstance(sume, BaseClient):
            raise InputError(f"Pass a Sume or an AsyncSume, not a {type(sume).__name__}.")
        if not isinstance(getattr(graph, "checkpointer", None), BaseCheckpointSaver):
            raise InputError(
                "SumeResumer needs the outermost graph, compiled with a checkpointer. "
                "Without one, a parked thread is not saved."
            )
        for name, value in {"invoke": invoke, "on_error": on_error, "threads": threads}.items():
            if value is not None and not callable(value):
                raise InputError(f"{name} must be a function, not a {type(value).__name__}.")
        self._session = sume._session
        self._graph = graph
        self._invoke = invoke
        self._on_error = on_error
        self._threads = threads
        self._lease_seconds = read_seconds(lease_seconds, "lease_seconds")
        self._forget_after = read_seconds(forget_after, "forget_after", zero=True)

    def handle(self, event: WebhookEvent) -> list[str]:
        """Resume the threads waiting for this job, if all their jobs ended. Return their ids."""
        return self._session.runner.run(self._handle(event, is_async=False))

    async def ahandle(self, event: WebhookEvent) -> list[str]:
        """Resume the threads waiting for this job, if all their jobs ended. Return their ids."""
        return await self._session.async_runner.run(self._handle(event, is_async=True))

    def sweep(self) -> list[str]:
        """Resume threads whose jobs have ended, and retry unfinished resumes. Return their ids."""
        return self._session.runner.run(self._sweep(is_async=False))

    async def asweep(self) -> list[str]:
        """Resume threads whose jobs have ended, and retry unfinished resumes. Return their ids."""
        return await self._session.async_runner.run(self._sweep(is_async=True))

    def _handle(self, event: WebhookEvent, *, is_async: bool) -> Flow[list[str]]:
        if not isinstance(event, WebhookEvent):
            raise InputError(
                f"Pass a verified WebhookEvent, not a {type(event).__name__}: "
                "sume.handle_webhook(body, headers, secret).event"
            )
        job_ids = [event.job_id] if event.job_id else []
        waits = yield from self._session.use_ledger(lambda ledger: find_waits(ledger, job_ids))
        return (yield from self._resume_all(waits, [], is_async=is_async))

    def _sweep(self, *, is_async: bool) -> Flow[list[str]]:
        waits = yield from self._session.use_ledger(list_waits)
        unfinished = yield from self._session.use_ledger(list_unfinished)
        return (yield from self._resume_all(waits, unfinished, is_async=is_async))

    def _resume_all(
        self, waits: list[Wait], unfinished: list[str], *, is_async: bool
    ) -> Flow[list[str]]:
        resumer = ThreadResumer(
            self._session,
            GraphCaller(self._graph, self._invoke, is_async=is_async),
            lease_seconds=self._lease_seconds,
            forget_after=self._forget_after,
        )
        by_thread: dict[str, list[Wait]] = defaultdict(list, {name: [] for name in unfinished})
        for wait in waits:
            by_thread[wait.thread_id].append(wait)
        left_behind, resumed = set(unfinished), []
        # Each worker stops at a `None` of its own.
        workers = min(WORKERS, len(by_thread))
        queue: deque[str | None] = deque([*by_thread, *[None] * workers])

        def work() -> Flow[None]:
            while (thread_id := queue.popleft()) is not None:
                try:
                    if self._threads and not self._threads(thread_id):
                        continue
                    flow = resumer.run(thread_id, by_thread[thread_id], thread_id in left_behind)
                    if (yield from flow):
                        resumed.append(thread_id)
                except Exception as error:
                    yield from self._report(thread_id, error, resumer.caller)

        yield from gather([work() for _ in range(workers)])
        return sorted(resumed)

    def _report(self, thread_id: str, error: Exception, caller: GraphCaller) -> Flow[None]:
        if self._on_error:
            try:
                yield from caller.call(self._on_error, thread_id, error)
                return
            except Exception:
                logger.exception("The on_error function of SumeResumer failed.")
        logger.error(
            "Could not resume the thread %r. A later sweep tries again.", thread_id, exc_info=error
        )
