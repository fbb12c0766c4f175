"""The node that parks (pauses) a graph until the jobs of its `wait="interrupt"` tools end."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from langchain.agents.middleware.types import AgentMiddleware
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.runtime import Runtime, get_runtime
from langgraph.types import interrupt

from ..client.base import BaseClient
from ..errors import InputError
from ..runtime.public import public
from ..session import Session
from ..tools.messages import AWAITED, AWAITED_VERSION, ToolReply
from ..tools.records import PENDING
from ..tools.waiting import Wait, describe_job, poll_once, remove_wait, save_wait
from ..transport.flow import Flow, gather
from .context import GraphContext, state_fields
from .marks import is_intact, mark_result, read_mark
from .state import record_update

if TYPE_CHECKING:
    from sume_client import AsyncSume, Sume

INTERRUPT_TYPE = "sume_wait"
VERSION = 1


@public("sume_client.langgraph")
def sume_wait(sume: "Sume | AsyncSume", *, messages_key: str = "messages") -> Runnable[Any, Any]:
    """
    Return the node that goes between tools with `wait="interrupt"` and the model.

    It checks their jobs once. If any still runs, it interrupts the graph, and `SumeResumer` resumes
    it later. When all have ended, their results replace the tools' messages.
    """
    if not isinstance(sume, BaseClient):
        raise InputError(f"Pass a Sume or an AsyncSume, not a {type(sume).__name__}.")
    session = sume._session

    def run(state: object) -> dict[str, Any] | None:
        return session.runner.run(wait_for_jobs(session, state, messages_key))

    async def arun(state: object) -> dict[str, Any] | None:
        return await session.async_runner.run(wait_for_jobs(session, state, messages_key))

    return RunnableLambda(run, arun, name="sume_wait")


def wait_for_jobs(session: Session, state: object, key: str) -> Flow[dict[str, Any] | None]:
    config, runtime, fields = get_config(), get_runtime(), state_fields(state)
    if config["configurable"].get("thread_id") is None:
        raise InputError(
            'wait="interrupt" saves the graph and resumes it later. Compile the graph with a '
            "checkpointer, and run it with a thread_id."
        )
    awaited = _find_awaited(fields, key)
    if not awaited:
        return None
    # The polls run on other threads, where LangGraph's stream writer does not work.
    events: list[dict[str, Any]] = []
    replies = yield from gather([_look(session, message, events) for message in awaited])
    for event in events:
        runtime.stream_writer(event)
    pairs = list(zip(awaited, replies, strict=True))
    running = dict.fromkeys(message.artifact["id"] for message, reply in pairs if reply is None)
    value = {"type": INTERRUPT_TYPE, "version": VERSION, "jobs": list(running)}
    wait = _describe_wait(awaited, config, runtime)

    if running:
        yield from session.use_ledger(lambda ledger: save_wait(ledger, wait))
        _interrupt_ignoring_answers(value)
    # Use up any resume value here too. In a subgraph, the next interrupt would receive it.
    with suppress(GraphInterrupt):
        _interrupt_ignoring_answers(value)
    yield from session.try_record(lambda ledger: remove_wait(ledger, wait), "the end of a wait")
    return _state_update([(message, reply) for message, reply in pairs if reply], fields, key)


def _interrupt_ignoring_answers(value: dict[str, Any]) -> None:
    """`interrupt` returns each value that the node has been resumed with, and then raises."""
    while True:
        interrupt(value)


def _find_awaited(fields: Mapping[str, Any], key: str) -> list[ToolMessage]:
    if key not in fields:
        raise InputError(f"The state has no {key!r}. Pass its name to sume_wait as messages_key=.")
    found = [
        m for m in fields[key] if isinstance(m, ToolMessage) and AWAITED in m.response_metadata
    ]
    ids = Counter(getattr(message, "id", None) for message in fields[key])
    for message in found:
        if message.response_metadata[AWAITED]["version"] != AWAITED_VERSION:
            raise InputError("A newer release parked this thread. Upgrade sume-typed-client.")
        if message.id is None or ids[message.id] > 1:
            raise InputError(
                f"sume_wait replaces messages by id, so {key!r} needs the add_messages reducer. "
                "SumeState and MessagesState have it."
            )
    return found


def _look(
    session: Session, message: ToolMessage, events: list[dict[str, Any]]
) -> Flow[ToolReply | None]:
    def announce(kind: str, fields: Mapping[str, Any]) -> None:
        events.append({"type": kind, "tool_call_id": message.tool_call_id, **fields})

    return poll_once(session, message.artifact, message.response_metadata[AWAITED], announce)


def _describe_wait(
    awaited: list[ToolMessage], config: RunnableConfig, runtime: Runtime[Any]
) -> Wait:
    configurable = config["configurable"]
    thread_id = str(configurable["thread_id"])
    return Wait(
        id=f"{thread_id} {configurable['checkpoint_ns']}",
        thread_id=thread_id,
        checkpoint_id=configurable["checkpoint_map"][""],
        jobs={
            m.artifact["id"]: describe_job(m.artifact, m.response_metadata[AWAITED]["deadline"])
            for m in awaited
        },
        had_context=runtime.context is not None,
    )


def _state_update(
    results: list[tuple[ToolMessage, ToolReply]], fields: Mapping[str, Any], key: str
) -> dict[str, Any]:
    # Find the turn of the model's next message. It is a new turn if the user wrote during the wait.
    upcoming = {**fields, key: [*fields[key], AIMessage("")]}
    turn = GraphContext(upcoming, get_config(), messages_key=key).history.turn
    records = [reply.record for _, reply in results if reply.record]
    # A request that is delivered again must still be able to reuse what it bought the first time.
    if not _is_redelivery(fields, key):
        for record in records:
            if "turn" in record:
                record["turn"] = turn
    update = {key: [_replacement(message, reply) for message, reply in results]}
    if "sume_generations" not in fields:
        return update
    # Take `sume_next_take` from the finished record with the highest take.
    highest = max(records, key=lambda record: (record["status"] != PENDING, record.get("take", -1)))
    return {**update, **record_update(highest), "sume_generations": records}


def _is_redelivery(fields: Mapping[str, Any], key: str) -> bool:
    request = (fields.get("sume_turn_start") or {}).get("request")
    marks = [read_mark(m) or {} for m in fields[key] if isinstance(m, AIMessage)]
    return bool(request and marks and marks[-1].get("request") == request)


def _replacement(old: ToolMessage, reply: ToolReply) -> ToolMessage:
    new = old.model_copy(
        update={
            "content": reply.content,
            "artifact": reply.record,
            "status": "error" if reply.is_error else "success",
            "response_metadata": {k: v for k, v in old.response_metadata.items() if k != AWAITED},
        }
    )
    if is_intact(old):
        mark_result(new)
    return new


class WaitHooks(AgentMiddleware[Any, Any]):
    _wait_session: Session

    def before_model(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any] | None:
        """Park the agent until its jobs have ended."""
        session = self._wait_session
        return session.runner.run(wait_for_jobs(session, state, "messages"))

    async def abefore_model(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any] | None:
        """Park the agent until its jobs have ended."""
        session = self._wait_session
        return await session.async_runner.run(wait_for_jobs(session, state, "messages"))


def add_wait_node(middleware: AgentMiddleware[Any, Any], session: Session) -> None:
    """
    Give this one middleware the `WaitHooks`, by changing its class to a subclass that has them.

    `create_agent` adds a node for each hook that a middleware's class defines. If `SumeMiddleware`
    defined these, agents that never park would get an extra node and an extra step too.
    """
    kind: type = type(middleware)
    middleware.__class__ = _with_wait_hooks(kind)
    vars(middleware)["_wait_session"] = session


@cache
def _with_wait_hooks(kind: type[Any]) -> type[Any]:
    if issubclass(kind, WaitHooks):
        return kind
    for hook in ("before_model", "abefore_model"):
        if getattr(kind, hook) is not getattr(AgentMiddleware, hook):
            raise InputError(
                f'wait="interrupt" needs the {hook} hook, which {kind.__name__} overrides. '
                "Move that hook to a middleware of its own."
            )
    return type(kind.__name__, (kind, WaitHooks), {"__module__": kind.__module__})
