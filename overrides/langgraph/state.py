"""Our channels in a graph's state, and the updates that fill them."""

import secrets
from typing import Annotated, Any, NotRequired, TypeVar

from langchain_core.messages import AnyMessage
from langchain_core.runnables import ensure_config
from langgraph.channels.delta import DeltaChannel
from langgraph.graph.message import add_messages
from typing_extensions import TypedDict

from ..errors import InputError
from ..jobs.handle import JobHandle
from ..jobs.receipt import AsyncReceipt, Receipt
from ..jobs.result import Result
from ..runtime.public import public
from ..tools.records import PENDING, SUBMITTED, Generation, make_record, merge
from ._compat import keeps_channel_history
from .request import Conversation, as_messages, state_fields, stored_turn

T = TypeVar("T")

#: Each snapshot copies every record. With LangGraph's default of 100, snapshots would soon take
#: more space than the records themselves.
GENERATIONS: DeltaChannel[list[Generation]] = DeltaChannel(merge, snapshot_frequency=500)


def latest(old: T, new: T) -> T:
    """A channel needs a reducer, or parallel subgraphs that write its value back would raise."""
    return new


def highest(old: int | None, new: int | None) -> int:
    return max(old or 0, new or 0)


class SumeInputs(TypedDict):
    #: Your id for the order, used in keys and budgets. The default is the thread id.
    business_id: NotRequired[Annotated[str | None, latest]]
    #: Your label. With a new one, the same request is bought again.
    sume_take: NotRequired[Annotated[str | int | None, latest]]


@public("sume_client.langgraph")
class SumeState(SumeInputs):
    """`MessagesState`, with records that trimming and summarising cannot erase."""

    messages: Annotated[list[AnyMessage], add_messages]
    #: The current turn's name, or a list of its name and what `sume_start_turn` found. They share a
    #: channel because each channel adds to every checkpoint.
    sume_turn: NotRequired[Annotated[str | list[Any] | None, latest]]
    #: Where older checkpoints have what `sume_start_turn` found.
    sume_turn_start: NotRequired[Annotated[dict[str, Any] | None, latest]]
    #: One more than the highest take so far. Only set if the checkpointer might lose records.
    sume_next_take: NotRequired[Annotated[int | None, highest]]
    #: One record for each generation.
    sume_generations: NotRequired[Annotated[list[Generation], GENERATIONS]]


@public("sume_client.langgraph")
def sume_start_turn(state: object) -> dict[str, Any]:
    """
    Start a new turn. Use it as the entry node of a graph whose state is `SumeState`.

    In a new turn, asking again for the same thing is a new purchase.
    """
    fields = state_fields(state)
    own = as_messages(fields.get("messages"))
    found = Conversation(own, ensure_config()).facts(fields)
    # A checkpointer that keeps only the latest checkpoint cannot restore a `DeltaChannel`.
    takes = [record.get("take", -1) for record in fields.get("sume_generations") or []]
    if (next_take := fields.get("sume_next_take") or 0) > max(takes, default=-1) + 1:
        found["first_take"] = next_take
    # Random, because a counter would restart whenever a history is passed in without its state.
    update = {"sume_turn": stored_turn(secrets.token_urlsafe(6), found)}
    return {**update, "sume_turn_start": None} if fields.get("sume_turn_start") else update


def record_update(record: Generation) -> dict[str, Any]:
    """Return the state update for a tool's record."""
    # `sume_next_take` adds bytes to every checkpoint, so set it only if records can get lost.
    uses_take = "take" in record and record["status"] != PENDING
    if uses_take and not keeps_channel_history(ensure_config()):
        return {"sume_generations": [record], "sume_next_take": record["take"] + 1}
    return {"sume_generations": [record]}


@public("sume_client.langgraph")
def sume_record(outcome: Receipt | AsyncReceipt | Result) -> dict[str, list[Generation]]:
    """Return the `SumeState` update for a receipt or a result, as a few fields of plain JSON."""
    if isinstance(outcome, JobHandle):
        return {"sume_generations": [make_record(outcome, SUBMITTED)]}
    if not isinstance(outcome, Result):
        raise InputError(
            f"sume_record takes a receipt or a result, not a {type(outcome).__name__}. With "
            "AsyncSume, await the call first."
        )
    handle = JobHandle(
        id=outcome.id, status_url=outcome.status_url, idempotency_key=outcome.idempotency_key
    )
    return {"sume_generations": [make_record(handle, outcome.status, outcome)]}
