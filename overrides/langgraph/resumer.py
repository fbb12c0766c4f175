"""
Resumes the threads that `sume_wait` has parked (paused), from a webhook or from a timer.

`SumeResumer` finds the waits in the ledger, and decides for each thread, under a lease, whether to
resume it. `_LocalGraph` then runs it here, or `_ServedGraph` asks Agent Server to run it.
"""

from __future__ import annotations

import asyncio
import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, TypeAlias

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.constants import CONFIG_KEY_CHECKPOINTER
from langgraph.pregel import Pregel
from langgraph.pregel.remote import RemoteGraph
from langgraph.types import Command, PregelTask, StateSnapshot
from langgraph_sdk.errors import ConflictError, NotFoundError

from ..errors import InputError
from ..jobs.webhooks import WebhookEvent
from ..runtime.call import dig
from ..runtime.public import public
from ..tools.waiting import (
    Lease,
    Wait,
    all_jobs_ended,
    find_waits,
    list_unfinished,
    list_waits,
    store_wait,
)
from ..transport.api import logger
from ..transport.flow import Await, Flow, block, gather
from ..transport.settings import read_seconds
from .tools import session_of
from .wait import INTERRUPT_TYPE

if TYPE_CHECKING:
    from sume_client import AsyncSume, Sume

Graph: TypeAlias = Pregel[Any, Any, Any, Any] | RemoteGraph

#: How many threads one call checks and resumes at a time.
WORKERS = 8
#: In a resumed run's checkpoints: the checkpoint that it started from.
RESUMED_FROM = "sume_resumed_from"
#: What LangGraph adds to a checkpoint's metadata. The rest came from the run's config.
_LANGGRAPH_METADATA = {"source", "step", "parents", "run_id"}
#: How the names begin that Agent Server adds to a run's `configurable` and metadata.
_SERVERS_NAMES = (
    "__",
    "assistant_id",
    "checkpoint",
    "cron_id",
    "langgraph_",
    "run_id",
    "thread_id",
)


class _NotNow(Exception):
    """The thread must be left as it is, for the reason given. A later sweep looks again."""


@public("sume_client.langgraph")
class SumeResumer:
    """
    Resumes a graph's parked threads once their jobs have ended.

    It works in any process that has the same checkpointer and ledger as the one that parked them.

    Args:
        graph: The outermost graph, compiled with its checkpointer. On Agent Server, a
            `RemoteGraph`: the server then runs the graph, with the context that it had.
        invoke: Called as `invoke(input, config)` in place of a local graph's own method, to add a
            `context=` or callbacks, or to pass the answer on. It must run the graph with that
            config before it returns. It may be async if you use `ahandle` and `asweep`.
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
        self._session = session_of(sume)
        if isinstance(graph, RemoteGraph):
            if invoke is not None:
                raise InputError("Agent Server runs a RemoteGraph itself. Leave out invoke=.")
        elif not isinstance(getattr(graph, "checkpointer", None), BaseCheckpointSaver):
            raise InputError(
                "SumeResumer needs the outermost graph, compiled with a checkpointer. On Agent "
                "Server, which has its own checkpointer, pass a RemoteGraph."
            )
        for name, value in {"invoke": invoke, "on_error": on_error, "threads": threads}.items():
            if value is not None and not callable(value):
                raise InputError(f"{name} must be a function, not a {type(value).__name__}.")
        kind = _ServedGraph if isinstance(graph, RemoteGraph) else _LocalGraph
        self._sync_graph = kind(graph, invoke, is_async=False)
        self._async_graph = kind(graph, invoke, is_async=True)
        self._on_error = on_error
        self._threads = threads
        self._lease_seconds = read_seconds(lease_seconds, "lease_seconds")
        self._forget_after = read_seconds(forget_after, "forget_after", zero=True)

    def handle(self, event: WebhookEvent) -> list[str]:
        """Resume the threads waiting for this job, if all their jobs ended. Return their ids."""
        return self._session.runner.run(self._handle(self._sync_graph, event))

    async def ahandle(self, event: WebhookEvent) -> list[str]:
        """Resume the threads waiting for this job, if all their jobs ended. Return their ids."""
        return await self._session.async_runner.run(self._handle(self._async_graph, event))

    def sweep(self) -> list[str]:
        """Resume threads whose jobs have ended, and retry unfinished resumes. Return their ids."""
        return self._session.runner.run(self._sweep(self._sync_graph))

    async def asweep(self) -> list[str]:
        """Resume threads whose jobs have ended, and retry unfinished resumes. Return their ids."""
        return await self._session.async_runner.run(self._sweep(self._async_graph))

    def _handle(self, graph: _LocalGraph, event: WebhookEvent) -> Flow[list[str]]:
        if not isinstance(event, WebhookEvent):
            raise InputError(
                f"Pass a verified WebhookEvent, not a {type(event).__name__}: "
                "sume.handle_webhook(body, headers, secret).event"
            )
        job_ids = [event.job_id] if event.job_id else []
        waits = yield from self._session.use_ledger(lambda ledger: find_waits(ledger, job_ids))
        return (yield from self._visit_all(graph, waits, unfinished=set()))

    def _sweep(self, graph: _LocalGraph) -> Flow[list[str]]:
        waits = yield from self._session.use_ledger(list_waits)
        unfinished = yield from self._session.use_ledger(list_unfinished)
        return (yield from self._visit_all(graph, waits, unfinished))

    def _visit_all(
        self, graph: _LocalGraph, waits: list[Wait], unfinished: set[str]
    ) -> Flow[list[str]]:
        by_thread: dict[str, list[Wait]] = defaultdict(list, {name: [] for name in unfinished})
        for wait in waits:
            by_thread[wait.thread_id].append(wait)
        names, resumed = iter(by_thread), []

        def work() -> Flow[None]:
            for name in names:  # The workers share the iterator, so each name goes to one of them.
                try:
                    if (yield from self._visit(graph, name, by_thread[name], name in unfinished)):
                        resumed.append(name)
                except _NotNow as reason:
                    logger.info("The thread %r was not resumed, because %s.", name, reason)
                except Exception as error:
                    yield from self._report(graph, name, error)

        yield from gather([work() for _ in range(min(WORKERS, len(by_thread)))])
        return sorted(resumed)

    def _visit(
        self, graph: _LocalGraph, thread_id: str, waits: list[Wait], is_unfinished: bool
    ) -> Flow[bool]:
        """Give whether the thread was resumed."""
        if self._threads and not self._threads(thread_id):
            return False
        over = []
        for wait in waits:
            if (yield from all_jobs_ended(self._session, wait)):
                over.append(wait)
        if not over and not is_unfinished:
            return False
        lease = Lease(self._session.ledger, thread_id, self._lease_seconds)
        if not (yield from self._session.use_ledger(lambda _: lease.take())):
            return False
        # After a cancellation or Ctrl-C the graph may still be saving a checkpoint. In that case we
        # do not release the lease, and let it expire.
        try:
            with lease.renewing():
                was_resumed = yield from self._resume_if_due(graph, lease, over)
        except Exception:
            yield from self._release(lease, finished=False)
            raise
        yield from self._release(lease, finished=True)
        return was_resumed

    def _resume_if_due(self, graph: _LocalGraph, lease: Lease, over: list[Wait]) -> Flow[bool]:
        # Read them again, since another process may have held the lease in the meantime.
        ids, jobs = {wait.id for wait in over}, {job for wait in over for job in wait.jobs}
        found = yield from self._session.use_ledger(lambda ledger: find_waits(ledger, jobs))
        over = [wait for wait in found if wait.id in ids]
        state = yield from graph.read({"configurable": {"thread_id": lease.thread_id}})
        current, interrupts = _checkpoint_id(state), _find_interrupts(state, over)
        for wait in over:
            if wait.checkpoint_id != current or not interrupts:
                yield from self._remove_if_abandoned(wait, current, lease.taken_at)

        origin, answers = lease.previous.resumed_from, None
        if interrupts and current != origin:
            graph.check_context(over)
            origin, answers = current, dict.fromkeys(interrupts, True)
        elif not origin or origin not in (current, dig(state.metadata, RESUMED_FROM)):
            return False  # No resume is unfinished, or somebody has used the thread since.
        elif lease.previous.retry_at > lease.taken_at:
            raise _NotNow("its retry is not due")
        elif (yield from graph.was_stopped(state)):
            return False
        if not (yield from self._session.use_ledger(lambda _: lease.note_resume(origin))):
            raise _NotNow("another process has its lease")
        yield from graph.run(lease, state, origin, answers)
        return True

    def _release(self, lease: Lease, *, finished: bool) -> Flow[None]:
        yield from self._session.try_record(
            lambda _: lease.release(finished=finished), "the end of a thread's lease"
        )

    def _remove_if_abandoned(self, wait: Wait, current: str, now: float) -> Flow[None]:
        if current <= wait.checkpoint_id:
            # A checkpoint that is still to be saved looks the same as a deleted thread.
            if now - wait.parked_at < self._forget_after:
                return
            logger.warning(
                "The thread %r is not parked where it waited for %s, so it will not be resumed. "
                "It was deleted, its run stopped early, or it belongs to another graph.",
                wait.thread_id,
                ", ".join(wait.jobs),
            )
        yield from self._session.use_ledger(lambda ledger: store_wait(ledger, wait, is_over=True))

    def _report(self, graph: _LocalGraph, thread_id: str, error: Exception) -> Flow[None]:
        if self._on_error:
            try:
                yield from graph.call(self._on_error, thread_id, error)
                return
            except Exception:
                logger.exception("The on_error function of SumeResumer failed.")
        logger.error(
            "Could not resume the thread %r. A later sweep tries again.", thread_id, exc_info=error
        )


@dataclass
class _LocalGraph:
    """A graph that runs in this process."""

    graph: Any
    invoke: Callable[[Any, RunnableConfig], object] | None
    is_async: bool

    def read(self, config: RunnableConfig) -> Flow[StateSnapshot]:
        method = self.graph.aget_state if self.is_async else self.graph.get_state
        state: StateSnapshot = yield from self.call(method, config, subgraphs=True)
        return state

    def check_context(self, waits: list[Wait]) -> None:
        if self.invoke is None and any(wait.had_context for wait in waits):
            raise InputError(
                "The thread was run with a context=, which checkpoints do not keep. Give "
                "SumeResumer an invoke= function that passes the context to the graph."
            )

    def was_stopped(self, state: StateSnapshot, graph: Any = None) -> Flow[bool]:
        """Whether the thread is at a breakpoint. A crash between two steps looks the same."""
        graph = graph or self.graph
        subgraphs = dict(graph.get_subgraphs())
        for task in state.tasks:
            subgraph = subgraphs.get(task.name)
            if isinstance(subgraph, Pregel) and isinstance(task.state, StateSnapshot):  # noqa: SIM102
                if (yield from self.was_stopped(task.state, subgraph)):
                    return True
        if not state.tasks or any(map(_has_run, state.tasks)):
            return False
        if _includes(graph.interrupt_before_nodes, state.tasks):
            return True
        if not graph.interrupt_after_nodes or not state.parent_config:
            return False
        parent = yield from self.read(state.parent_config)
        if _step(parent) != _step(state) - 1:
            return True  # with durability="exit", a run saves only the place where it stopped
        return _includes(graph.interrupt_after_nodes, parent.tasks)

    def run(
        self, lease: Lease, state: StateSnapshot, origin: str, answers: dict[str, bool] | None
    ) -> Flow[None]:
        """Answer the waits' interrupts. With no `answers`, continue from the last checkpoint."""
        # A checkpointer keeps the text, numbers and booleans of a run's config.
        configurable = {
            name: value
            for name, value in (state.metadata or {}).items()
            if name not in _LANGGRAPH_METADATA and isinstance(value, str | int | float)
        } | {
            "thread_id": lease.thread_id,
            RESUMED_FROM: origin,
            CONFIG_KEY_CHECKPOINTER: _fenced(self.graph.checkpointer, lease, _checkpoint_id(state)),
        }
        method = self.graph.ainvoke if self.is_async else self.graph.invoke
        # With "sync", a process that dies loses at most the step that it was in.
        invoke = self.invoke or partial(method, durability="sync")
        command: Command[Any] | None = Command(resume=answers) if answers else None
        yield from self.call(invoke, command, {"configurable": configurable})

    def call(self, function: Callable[..., Any], *args: object, **kwargs: object) -> Flow[Any]:
        """Call a sync or an async function."""
        work = partial(function, *args, **kwargs)
        result = work() if inspect.iscoroutinefunction(function) else (yield from block(work))
        if not inspect.isawaitable(result):
            return result
        if not self.is_async:
            if inspect.iscoroutine(result):
                result.close()
            raise InputError("SumeResumer was given an async function. Use ahandle and asweep.")
        return (yield Await(result))


class _ServedGraph(_LocalGraph):
    """A graph on Agent Server, which runs it to its end, and one run of a thread at a time."""

    @property
    def _client(self) -> Any:
        client = self.graph.client if self.is_async else self.graph.sync_client
        if client is None:
            wanted = "client=" if self.is_async else "sync_client= (or use ahandle and asweep)"
            raise InputError(f"Give the RemoteGraph a url=, or a {wanted}.")
        return client

    def read(self, config: RunnableConfig) -> Flow[StateSnapshot]:
        with suppress(NotFoundError):
            found = yield from self.call(self._client.threads.get, **config["configurable"])
            if found["status"] == "busy":
                raise _NotNow("it has a run in progress")
            if found["values"]:  # `RemoteGraph` cannot read a thread that has no checkpoint
                return (yield from super().read(config))
        return StateSnapshot({}, (), config, None, None, None, (), ())

    def check_context(self, waits: list[Wait]) -> None:
        """The server keeps each run's context."""

    def was_stopped(self, state: StateSnapshot, graph: Any = None) -> Flow[bool]:
        """Whether our last resume reached the server, and ended with no error."""
        if any(_is_wait(interrupt.value) for interrupt in state.interrupts):
            return False
        return bool((yield from self._last_run(state))["status"] not in ("error", "timeout"))

    def run(
        self, lease: Lease, state: StateSnapshot, origin: str, answers: dict[str, bool] | None
    ) -> Flow[None]:
        last = yield from self._last_run(state)
        config, context = last["kwargs"]["config"], last["kwargs"].get("context") or {}
        # The server takes a context or a `configurable`, and makes the other one from it.
        configurable = context | _callers_own(config["configurable"])
        try:
            yield from self.call(
                self._client.runs.wait,
                lease.thread_id,
                last["assistant_id"],
                command=answers and {"resume": answers},
                config={**config, "configurable": configurable, "metadata": {}},
                metadata=_callers_own(last["metadata"]) | {RESUMED_FROM: origin},
                multitask_strategy="reject",
                on_disconnect="continue",
                durability="sync",
            )
        except ConflictError:
            raise _NotNow("it has a run in progress") from None

    def _last_run(self, state: StateSnapshot) -> Flow[Any]:
        """Give the run that saved this state."""
        thread_id, run_id = state.config["configurable"]["thread_id"], dig(state.metadata, "run_id")
        return self.call(self._client.runs.get, thread_id, run_id)


def _callers_own(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if not name.startswith(_SERVERS_NAMES)}


def _fenced(saver: BaseCheckpointSaver[Any], lease: Lease, start: str) -> BaseCheckpointSaver[Any]:
    """
    Return a copy of `saver` that stops our run once another one has the lease, or has saved.

    Without it, a process that thaws after a freeze would save its answer over the later turns. A
    freeze just after the check is harmless: the checkpoint already has its id, and so sorts before
    any that others save later.
    """
    thread: RunnableConfig = {"configurable": {"thread_id": lease.thread_id, "checkpoint_ns": ""}}
    ours = {start}

    def check(latest: CheckpointTuple | None, name: str, args: tuple[Any, ...]) -> None:
        if not (latest and latest.checkpoint["id"] in ours and lease.renew()):
            raise _NotNow("another run has taken it over")
        if name == "put":
            ours.add(args[1]["id"])

    def fence(name: str) -> None:
        method, async_method = getattr(saver, name), getattr(saver, f"a{name}")

        def call(*args: Any, **kwargs: Any) -> Any:
            check(saver.get_tuple(thread), name, args)
            return method(*args, **kwargs)

        async def acall(*args: Any, **kwargs: Any) -> Any:
            await asyncio.to_thread(check, await saver.aget_tuple(thread), name, args)
            return await async_method(*args, **kwargs)

        setattr(fenced, name, wraps(method)(call))
        setattr(fenced, f"a{name}", wraps(async_method)(acall))

    fenced = copy.copy(saver)
    for name in ("get_tuple", "put", "put_writes"):
        fence(name)
    return fenced


def _find_interrupts(state: StateSnapshot, waits: Sequence[Wait]) -> list[str]:
    """Return the ids of the interrupts that the waits raised, if it is safe to resume them."""
    tasks = list(_unfinished_tasks(state))
    if not all(task.interrupts for task in tasks):
        return []  # another branch is still running, has failed, or stands at a breakpoint
    awaited = {job for w in waits if w.checkpoint_id == _checkpoint_id(state) for job in w.jobs}
    return [
        interrupt.id
        for task in tasks
        for interrupt in task.interrupts
        if _is_wait(interrupt.value) and awaited.issuperset(interrupt.value["jobs"])
    ]


def _unfinished_tasks(state: StateSnapshot) -> Iterator[PregelTask]:
    """Look inside subgraphs, because a parent still shows an interrupt that they have passed."""
    for task in state.tasks:
        if task.result is not None:
            continue
        if isinstance(task.state, StateSnapshot) and task.state.tasks:
            yield from _unfinished_tasks(task.state)
        else:
            yield task


def _is_wait(question: object) -> bool:
    return bool(dig(question, "type") == INTERRUPT_TYPE)


def _has_run(task: PregelTask) -> bool:
    return bool(task.interrupts) or task.error is not None or task.result is not None


def _includes(breakpoints: str | Sequence[str], tasks: Sequence[PregelTask]) -> bool:
    return breakpoints == "*" or any(task.name in breakpoints for task in tasks)


def _checkpoint_id(state: StateSnapshot) -> str:
    """Return "" if the thread has no checkpoint."""
    return str(state.config["configurable"].get("checkpoint_id", ""))


def _step(state: StateSnapshot) -> int:
    return (state.metadata or {}).get("step", 0)
