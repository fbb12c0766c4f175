"""The state channels that keep records outside the messages, and the updates that fill them."""

import secrets
from typing import Annotated, Any, NotRequired, TypeVar

from langchain_core.messages import AIMessage, AnyMessage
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
from .context import state_fields
from .marks import is_final_reply, read_mark, request_digest

T = TypeVar("T")

#: The version of the value in `sume_turn_start`.
VERSION = 1
#: Each snapshot copies every record. With LangGraph's default of 100, snapshots would soon take
#: more space than the records themselves.
_WRITES_BETWEEN_SNAPSHOTS = 500


def _latest(old: T, new: T) -> T:
    """A channel needs a reducer, or parallel subgraphs that write its value back would raise."""
    return new


def _highest(old: int | None, new: int | None) -> int:
    return max(old or 0, new or 0)


class SumeChannels(TypedDict):
    #: Your id for the order, used in keys and budgets. The default is the thread id.
    business_id: NotRequired[Annotated[str | None, _latest]]
    #: Your label. With a new one, the same request is bought again.
    sume_take: NotRequired[Annotated[str | int | None, _latest]]
    #: Identifies the current turn. It is never part of a key.
    sume_turn: NotRequired[Annotated[str | None, _latest]]
    #: What `sume_start_turn` found when the turn began. Only the tools read it.
    sume_turn_start: NotRequired[Annotated[dict[str, Any] | None, _latest]]
    #: One more than the highest take so far. Only set if the checkpointer might lose records.
    sume_next_take: NotRequired[Annotated[int | None, _highest]]
    #: One record for each generation.
    sume_generations: NotRequired[
        Annotated[
            list[Generation], DeltaChannel(merge, snapshot_frequency=_WRITES_BETWEEN_SNAPSHOTS)
        ]
    ]


@public("sume_client.langgraph")
class SumeState(SumeChannels):
    """`MessagesState`, with records that trimming and summarising cannot erase."""

    messages: Annotated[list[AnyMessage], add_messages]


@public("sume_client.langgraph")
def sume_start_turn(state: object) -> dict[str, Any]:
    """
    Start a new turn. Use it as the entry node of a graph whose state is `SumeState`.

    In a new turn, asking again for the same thing is a new purchase.
    """
    # Random, because a counter would restart whenever a history is passed in without its state.
    update: dict[str, Any] = {"sume_turn": secrets.token_hex(6)}
    fields = state_fields(state)
    found = {
        # A resume or a replay usually comes without the config of the first run.
        "request": request_digest(ensure_config()),
        "follows": _finished_context(fields.get("messages")),
        "first_take": _first_safe_take(
            fields.get("sume_generations"), fields.get("sume_next_take")
        ),
    }
    found = {name: value for name, value in found.items() if value}
    if found or fields.get("sume_turn_start"):
        update["sume_turn_start"] = {"version": VERSION, **found} if found else None
    return update


def _finished_context(messages: object) -> str | None:
    """If no message follows the model's final reply, return the context of that reply."""
    last = messages[-1] if isinstance(messages, list) and messages else None
    mark = read_mark(last) if isinstance(last, AIMessage) and is_final_reply(last) else None
    return mark["context"] if mark else None


def _first_safe_take(records: list[Generation] | None, next_take: int | None) -> int | None:
    """
    Return the first take that is sure to be unused if records were lost, or else `None`.

    A checkpointer that keeps only the latest checkpoint loses records, because it cannot restore a
    `DeltaChannel`.
    """
    highest = max((record.get("take", -1) for record in records or []), default=-1)
    return next_take if next_take and highest + 1 < next_take else None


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
