"""Resumes the threads that `sume_wait` has parked (paused), from a webhook or from a timer."""

from __future__ import annotations

import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.pregel import Pregel
from langgraph.types import Command, PregelTask, StateSnapshot

from ..client.base import BaseClient
from ..errors import InputError
from ..jobs.webhooks import WebhookEvent
from ..runtime.public import public
from ..session import Session
from ..tools.waiting import (
    Lease,
    Wait,
    all_jobs_ended,
    find_waits,
    list_unfinished,
    list_waits,
    remove_wait,
)
from ..transport.api import logger
from ..transport.flow import Await, Flow, block, gather
from ..transport.settings import read_seconds
from .wait import INTERRUPT_TYPE

Graph: TypeAlias = Pregel[Any, Any, Any, Any]
GetState: TypeAlias = Callable[[RunnableConfig], Flow[StateSnapshot]]

#: What LangGraph adds to a checkpoint's metadata. The rest came from the run's config.
_LANGGRAPH_METADATA = {"source", "step", "parents", "run_id"}


def checkpoint_id(snapshot: StateSnapshot) -> str:
    """Return the id of the snapshot's checkpoint, or "" if the thread has none."""
    return str(snapshot.config["configurable"].get("checkpoint_id", ""))


def saved_config(snapshot: StateSnapshot) -> dict[str, Any]:
    """Return the text, numbers and booleans that a checkpointer keeps from a run's config."""
    return {
        name: value
        for name, value in (snapshot.metadata or {}).items()
        if name not in _LANGGRAPH_METADATA and isinstance(value, str | int | float)
    }


def find_interrupts(snapshot: StateSnapshot, waits: Sequence[Wait]) -> list[str]:
    """Return the ids of the interrupts that the waits raised, if it is safe to resume them."""
    tasks = list(_unfinished_tasks(snapshot))
    if not all(task.interrupts for task in tasks):
        return []  # another branch is still running, has failed, or stands at a breakpoint
    awaited = {job for w in waits if w.checkpoint_id == checkpoint_id(snapshot) for job in w.jobs}
    return [
        interrupt.id
        for task in tasks
        for interrupt in task.interrupts
        if isinstance(interrupt.value, dict)
        and interrupt.value.get("type") == INTERRUPT_TYPE
        and awaited.issuperset(interrupt.value["jobs"])
    ]


def is_at_breakpoint(graph: Graph, snapshot: StateSnapshot, get_state: GetState) -> Flow[bool]:
    """Whether the thread stopped at a breakpoint. A crash between two steps looks the same."""
    subgraphs = dict(graph.get_subgraphs())
    for task in snapshot.tasks:
        subgraph = subgraphs.get(task.name)
        if isinstance(subgraph, Pregel) and isinstance(task.state, StateSnapshot):  # noqa: SIM102
            if (yield from is_at_breakpoint(subgraph, task.state, get_state)):
                return True
    if not snapshot.tasks or any(map(_has_run, snapshot.tasks)):
        return False
    if _includes(graph.interrupt_before_nodes, snapshot.tasks):
        return True
    if not graph.interrupt_after_nodes or not snapshot.parent_config:
        return False
    parent = yield from get_state(snapshot.parent_config)
    if _step(parent) != _step(snapshot) - 1:
        return True  # with durability="exit", a run saves only the place where it stopped
    return _includes(graph.interrupt_after_nodes, parent.tasks)


def _unfinished_tasks(snapshot: StateSnapshot) -> Iterator[PregelTask]:
    """Look inside subgraphs, because a parent still shows an interrupt that they have passed."""
    for task in snapshot.tasks:
        if task.result is not None:
            continue
        if isinstance(task.state, StateSnapshot) and task.state.tasks:
            yield from _unfinished_tasks(task.state)
        else:
            yield task


def _has_run(task: PregelTask) -> bool:
    return bool(task.interrupts) or task.error is not None or task.result is not None


def _includes(breakpoints: str | Sequence[str], tasks: Sequence[PregelTask]) -> bool:
    return breakpoints == "*" or any(task.name in breakpoints for task in tasks)


def _step(snapshot: StateSnapshot) -> int:
    return (snapshot.metadata or {}).get("step", 0)


#: In a resumed run's config, and so in its checkpoints: the checkpoint that it started from.
RESUMED_FROM = "sume_resumed_from"


@dataclass
class GraphCaller:
    """Calls the graph's sync or async methods, and the application's functions, from a flow."""

    graph: Graph
    custom_invoke: Callable[[Any, RunnableConfig], object] | None
    is_async: bool

    def get_state(self, config: RunnableConfig) -> Flow[StateSnapshot]:
        method = self.graph.aget_state if self.is_async else self.graph.get_state
        snapshot: StateSnapshot = yield from self.call(partial(method, subgraphs=True), config)
        return snapshot

    def invoke(self, command: Command[Any] | None, config: RunnableConfig) -> Flow[None]:
        method = self.graph.ainvoke if self.is_async else self.graph.invoke
        # With "sync", a process that dies loses at most the step that it was in.
        invoke = self.custom_invoke or partial(method, durability="sync")
        yield from self.call(invoke, command, config)

    def call(self, function: Callable[..., Any], *arguments: object) -> Flow[Any]:
        work = partial(function, *arguments)
        result = work() if inspect.iscoroutinefunction(function) else (yield from block(work))
        if not inspect.isawaitable(result):
            return result
        if not self.is_async:
            if inspect.iscoroutine(result):
                result.close()
            raise InputError("SumeResumer was given an async function. Use ahandle and asweep.")
        return (yield Await(result))


@dataclass
class ThreadResumer:
    session: Session
    caller: GraphCaller
    lease_seconds: float
    forget_after: float

    def run(self, thread_id: str, waits: list[Wait], has_old_lease: bool) -> Flow[bool]:
        """Return whether the graph was run."""
        over = []
        for wait in waits:
            if (yield from all_jobs_ended(self.session, wait)):
                over.append(wait)
        if not over and not has_old_lease:
            return False
        lease = Lease(self.session.ledger, thread_id, self.lease_seconds)
        if not (yield from self.session.use_ledger(lambda _: lease.take())):
            return False
        # After a cancellation or Ctrl-C the graph may still be saving a checkpoint. In that case we
        # do not release the lease, and let it expire.
        try:
            with lease.renewing():
                return (yield from self._run_with_lease(lease, over))
        except Exception:
            yield from self._release(lease, finished=False)
            raise

    def _run_with_lease(self, lease: Lease, over: list[Wait]) -> Flow[bool]:
        # Read them again, since another process may have held the lease in the meantime.
        ids, jobs = {wait.id for wait in over}, {job for wait in over for job in wait.jobs}
        found = yield from self.session.use_ledger(lambda ledger: find_waits(ledger, jobs))
        over = [wait for wait in found if wait.id in ids]
        thread: RunnableConfig = {"configurable": {"thread_id": lease.thread_id}}
        snapshot = yield from self.caller.get_state(thread)
        current, interrupts = checkpoint_id(snapshot), find_interrupts(snapshot, over)
        for wait in over:
            if wait.checkpoint_id != current or not interrupts:
                yield from self._remove_if_abandoned(wait, current, lease.taken_at)

        earlier = lease.previous.resumed_from
        if interrupts and current != earlier:
            self._check_context(over)
            command: Command[Any] = Command(resume=dict.fromkeys(interrupts, True))
            return (yield from self._invoke(lease, snapshot, current, command))
        if earlier and earlier in (current, saved_config(snapshot).get(RESUMED_FROM)):
            # An earlier resume did not finish, and nobody has used the thread since.
            if lease.previous.retry_at > lease.taken_at:
                yield from self._release(lease, finished=False)
                return False
            if not (
                yield from is_at_breakpoint(self.caller.graph, snapshot, self.caller.get_state)
            ):
                return (yield from self._invoke(lease, snapshot, earlier, None))
        yield from self._release(lease, finished=True)
        return False

    def _invoke(
        self, lease: Lease, snapshot: StateSnapshot, resumed_from: str, command: Command[Any] | None
    ) -> Flow[bool]:
        if not (yield from self.session.use_ledger(lambda _: lease.note_resume(resumed_from))):
            return False  # The lease expired, and another process has it now.
        ours = {"thread_id": lease.thread_id, RESUMED_FROM: resumed_from}
        yield from self.caller.invoke(command, {"configurable": saved_config(snapshot) | ours})
        yield from self._release(lease, finished=True)
        return True

    def _release(self, lease: Lease, *, finished: bool) -> Flow[None]:
        yield from self.session.try_record(
            lambda _: lease.release(finished=finished), "the end of a thread's lease"
        )

    def _remove_if_abandoned(self, wait: Wait, current: str, now: float) -> Flow[None]:
        if current <= wait.checkpoint_id:
            # A checkpoint that is still to be saved looks the same as a deleted thread.
            if now - wait.parked_at < self.forget_after:
                return
            logger.warning(
                "The thread %r is not parked where it waited for %s, so it will not be resumed. "
                "It was deleted, its run stopped early, or it belongs to another graph.",
                wait.thread_id,
                ", ".join(wait.jobs),
            )
        yield from self.session.use_ledger(lambda ledger: remove_wait(ledger, wait))

    def _check_context(self, waits: list[Wait]) -> None:
        if self.caller.custom_invoke is None and any(wait.had_context for wait in waits):
            raise InputError(
                "The thread was run with a context=, which checkpoints do not keep. Give "
                "SumeResumer an invoke= function that passes the context to the graph."
            )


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
