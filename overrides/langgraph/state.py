"""The channels that keep takes outside the messages, and the updates that fill them."""

import secrets
from typing import Annotated, NotRequired, TypeVar

from langchain_core.messages import AnyMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.graph.message import add_messages
from typing_extensions import TypedDict

from ..errors import InputError
from ..jobs.handle import JobHandle
from ..jobs.result import Result
from ..public import public
from .records import SUBMITTED, Generation, make_record, merge

T = TypeVar("T")

#: Each snapshot copies every record, so LangGraph's usual 100 would soon outweigh the records.
_WRITES_BETWEEN_SNAPSHOTS = 500


def _latest(old: T, new: T) -> T:
    """Without a reducer, parallel subgraphs that hand the value back would raise."""
    return new


class SumeChannels(TypedDict):
    #: Whose order this is, for keys and budgets. Else the thread id.
    business_id: NotRequired[Annotated[str | None, _latest]]
    #: The host's label. A new one buys the same request again.
    sume_take: NotRequired[Annotated[str | int | None, _latest]]
    #: Tells this turn from earlier ones. It is never part of a key.
    sume_turn: NotRequired[Annotated[str | None, _latest]]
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
def sume_start_turn(state: object) -> dict[str, str]:
    """The entry node of a graph on `SumeState`: from here on, an old request is a new wish."""
    # Not a count, which would start again wherever a history is passed in without its state.
    return {"sume_turn": secrets.token_hex(6)}


@public("sume_client.langgraph")
def sume_record(outcome: JobHandle | Result) -> dict[str, list[Generation]]:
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
