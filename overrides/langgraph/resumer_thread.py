"""Resuming one thread: check its jobs, take its lease, check why it stopped, and run the graph."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.types import Command, StateSnapshot

from ..errors import InputError
from ..session import Session
from ..tools.waiting import Wait, find_waits, remove_wait
from ..tools.waiting_jobs import all_jobs_ended
from ..tools.waiting_leases import Lease
from ..transport.api import logger
from ..transport.flow import Await, Flow, block
from .resumer_state import Graph, checkpoint_id, find_interrupts, is_at_breakpoint, saved_config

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
