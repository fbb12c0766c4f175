"""
Why a thread has stopped, read from a snapshot that was taken with `subgraphs=True`.

Resuming a thread also continues past any breakpoint where it has stopped, so we check first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from langchain_core.runnables import RunnableConfig
from langgraph.pregel import Pregel
from langgraph.types import PregelTask, StateSnapshot

from ..tools.waiting import Wait
from ..transport.flow import Flow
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
