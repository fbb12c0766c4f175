"""
The node that parks (pauses) a graph until the jobs of its `wait="interrupt"` tools end.

`sume_wait` is the node for a hand-built graph, and `Parking` gives it to an agent.
"""

import time
from collections import Counter
from collections.abc import Mapping
from contextvars import copy_context
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from langchain.agents.middleware.types import AgentMiddleware
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import Runnable, RunnableLambda
from langgraph.config import get_config
from langgraph.constants import CONFIG_KEY_CHECKPOINTER
from langgraph.errors import GraphInterrupt
from langgraph.runtime import Runtime, get_runtime
from langgraph.types import interrupt

from ..errors import InputError, SumeError
from ..runtime.public import public
from ..session import Session
from ..tools.messages import ToolReply, describe
from ..tools.records import PENDING, Generation, read_record, to_handle
from ..tools.waiting import Wait, store_wait
from ..transport.flow import Flow, gather
from .context import GraphContext
from .execute import AWAITED, AWAITED_VERSION, follow, paid_tools
from .request import state_fields
from .state import record_update
from .tools import session_of

if TYPE_CHECKING:
    from sume_client import AsyncSume, Sume

INTERRUPT_TYPE = "sume_wait"
VERSION = 1


@public("sume_client.langgraph")
def sume_wait(sume: "Sume | AsyncSume", *, messages_key: str = "messages") -> Runnable[Any, Any]:
    """
    Return the node that goes between tools with `wait="interrupt"` and the model.

    It checks their jobs once. If any still runs, it interrupts the graph, and `SumeResumer` resumes
    it later. When all have ended, their results replace the tools' messages. A graph that has no
    checkpointer cannot be resumed, so there the node waits in place.
    """
    session = session_of(sume)

    def run(state: object) -> dict[str, Any] | None:
        return session.runner.run(wait_for_jobs(session, state, messages_key))

    async def arun(state: object) -> dict[str, Any] | None:
        return await session.async_runner.run(wait_for_jobs(session, state, messages_key))

    return RunnableLambda(run, arun, name="sume_wait")


class _Job(NamedTuple):
    """A job that a tool has left for the node to wait for."""

    record: Generation
    note: Mapping[str, Any]
    #: `None` if it is gone, as when a supervisor keeps only a subagent's last message.
    message: ToolMessage | None


def wait_for_jobs(session: Session, state: object, key: str) -> Flow[dict[str, Any] | None]:
    fields = state_fields(state)
    jobs = _find_jobs(fields, key)
    if not jobs:
        return None
    can_park = bool(get_config()["configurable"].get(CONFIG_KEY_CHECKPOINTER))
    # The polls run on other threads, and the stream writer works only in the node's context.
    context, write = copy_context(), get_runtime().stream_writer

    def collect(job: _Job) -> Flow[ToolReply | None]:
        """Give the reply that replaces the tool's first one, or `None` to park."""
        call_id = job.message.tool_call_id if job.message else job.note["call"]

        def announce(kind: str, event: Mapping[str, Any]) -> None:
            context.copy().run(write, {"type": kind, "tool_call_id": call_id, **event})

        seconds_left = max(job.note["deadline"] - time.time(), 0)
        timeout = 0 if can_park else seconds_left
        try:
            reply = yield from follow(session, to_handle(job.record), timeout, announce, job.note)
        except SumeError:
            if seconds_left:
                raise
            # After the deadline, ignore the error. Otherwise a job that cannot be polled would make
            # every later turn of the thread fail.
            reply = describe(job.record, job.note)
        assert reply.record
        record: Generation = {**job.record, **reply.record}
        record.pop("wait", None)
        must_park = record["status"] == PENDING and can_park and seconds_left
        return None if must_park else reply._replace(record=record)

    pairs = list(zip(jobs, (yield from gather([*map(collect, jobs)])), strict=True))
    if can_park:
        running = dict.fromkeys(job.record["id"] for job, reply in pairs if reply is None)
        yield from _park_if_running(session, jobs, list(running))
    return _state_update([(job.message, reply) for job, reply in pairs if reply], fields, key)


def _find_jobs(fields: Mapping[str, Any], key: str) -> list[_Job]:
    """Look in each place where a tool leaves a note, since a wrapper may drop the others."""
    if key not in fields:
        raise InputError(f"The state has no {key!r}. Pass its name to sume_wait as messages_key=.")
    results = [message for message in fields[key] if isinstance(message, ToolMessage)]
    jobs = []
    for message in results:
        note, record = message.response_metadata.get(AWAITED), read_record(message.artifact)
        if note := note or (record and record.get("wait")):
            if note["version"] != AWAITED_VERSION:
                raise InputError("A newer release parked this thread. Upgrade sume-typed-client.")
            jobs.append(_Job(record or note["record"], note, message))
    found = {job.record["id"] for job in jobs}
    for record in fields.get("sume_generations") or []:
        if (note := record.get("wait")) and record["id"] not in found:
            own = [m for m in results if m.tool_call_id == note["call"] and record["id"] in m.text]
            jobs.append(_Job(record, note, own[-1] if own else None))

    ids = Counter(getattr(message, "id", None) for message in fields[key])
    if any(m and (m.id is None or ids[m.id] > 1) for _, _, m in jobs):
        raise InputError(
            f"sume_wait replaces messages by id, so {key!r} needs the add_messages reducer. "
            "SumeState and MessagesState have it."
        )
    return jobs


def _park_if_running(session: Session, jobs: list[_Job], running: list[str]) -> Flow[None]:
    configurable = get_config()["configurable"]
    wait = Wait(
        id=f"{configurable['thread_id']} {configurable['checkpoint_ns']}",
        thread_id=str(configurable["thread_id"]),
        checkpoint_id=configurable["checkpoint_map"][""],
        jobs={
            record["id"]: {
                "status_url": record.get("status_url"),
                "idempotency_key": record["key"],
                "deadline": note["deadline"],
            }
            for record, note, _ in jobs
        },
        had_context=get_runtime().context is not None,
    )
    if running:
        yield from session.use_ledger(lambda ledger: store_wait(ledger, wait, is_over=False))
    # `interrupt` returns each value that the node has been resumed with, and then raises. Use them
    # up even if nothing runs: in a subgraph, the next interrupt would receive one.
    try:
        while True:
            interrupt({"type": INTERRUPT_TYPE, "version": VERSION, "jobs": running})
    except GraphInterrupt:
        if running:
            raise
    yield from session.try_record(partial(store_wait, wait=wait, is_over=True), "the end of a wait")


def _state_update(
    results: list[tuple[ToolMessage | None, ToolReply]], fields: Mapping[str, Any], key: str
) -> dict[str, Any]:
    # Find the turn of the model's next message. It is a new turn if the user wrote during the wait.
    upcoming = {**fields, key: [*fields[key], AIMessage("")]}
    context = GraphContext(upcoming, get_config(), {}, key)
    attempts, messages = context.conversation.attempts, context.conversation.messages
    of_this_request = {message.id for message in messages[min(attempts, default=0) :]}
    records = [reply.record for _, reply in results if reply.record]
    for (message, _), record in zip(results, records, strict=True):
        # If the request has come again, the old turn keeps it, as the model may ask for it again.
        if "turn" in record and not (message.id in of_this_request if message else attempts[1:]):
            record["turn"] = context.branch.turn
    update = {key: [_replacement(message, reply) for message, reply in results if message]}
    if "sume_generations" not in fields:
        return update
    # Take `sume_next_take` from the finished record with the highest take.
    highest = max(records, key=lambda record: (record["status"] != PENDING, record.get("take", -1)))
    return {**update, **record_update(highest), "sume_generations": records}


def _replacement(old: ToolMessage, reply: ToolReply) -> ToolMessage:
    return old.model_copy(
        update={
            "content": reply.content,
            "artifact": reply.record,
            "status": "error" if reply.is_error else "success",
            "response_metadata": {k: v for k, v in old.response_metadata.items() if k != AWAITED},
        }
    )


class Parking(AgentMiddleware[Any, Any]):
    """
    Gives a middleware the wait node, but only if it may park.

    `create_agent` adds a node for each hook that a middleware's class defines. If `SumeMiddleware`
    defined these, agents that never park would get extra steps and checkpoints too.
    """

    _wait_session: Session | None = None

    def __new__(cls, *args: Any, **options: Any) -> Self:
        extra = paid_tools(options.get("extra_tools", ())).values()
        may_park = not isinstance(options.get("wait", True), bool)
        may_park |= any(tool.options.parks for tool in extra)
        # A subclass with an `__init__` of its own may pass on other options than these.
        may_park |= sum("__init__" in vars(base) for base in cls.__mro__[:-1]) > 1
        kind: type = cls
        return super().__new__(_with_wait_hooks(kind) if may_park else cls)

    def _park_with(self, session: Session) -> None:
        if not isinstance(self, _WaitHooks):
            raise InputError(
                'wait="interrupt" needs the before_model and after_agent hooks, and '
                f"{self.name} overrides one. Move that hook to a middleware of its own."
            )
        self._wait_session = session


class _WaitHooks(Parking):
    def before_model(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any] | None:
        """Park the agent until its jobs have ended."""
        if (session := self._wait_session) is None:
            return None
        return session.runner.run(wait_for_jobs(session, state, "messages"))

    async def abefore_model(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any] | None:
        """Park the agent until its jobs have ended."""
        if (session := self._wait_session) is None:
            return None
        return await session.async_runner.run(wait_for_jobs(session, state, "messages"))

    # A structured answer or a `return_direct` tool ends the agent with no further model call.
    after_agent, aafter_agent = before_model, abefore_model


@cache
def _with_wait_hooks(kind: type[Any]) -> Any:
    """Return a subclass that has the hooks, or `kind` itself if it already defines one of them."""
    hooks = ("before_model", "abefore_model", "after_agent", "aafter_agent")
    if any(getattr(kind, hook) is not getattr(AgentMiddleware, hook) for hook in hooks):
        return kind
    return type(kind.__name__, (kind, _WaitHooks), {"__module__": kind.__module__})
