"""Stored formats: a generation's record in a graph's state, and a call's entry in the ledger."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired

from typing_extensions import TypedDict  # On Python 3.11, pydantic accepts only this TypedDict.

from ..errors import InputError
from ..jobs.handle import JobHandle
from ..jobs.result import Result
from ..ledger.records import first_key
from ..runtime.public import public

VERSION = 1

#: The wait ended before the job did, so the branch has not received it yet.
PENDING = "pending"
#: The caller asked only for the receipt.
SUBMITTED = "submitted"
#: Starts each name in `Request.payer` that is a budget's, and not a user's or a tenant's.
BUDGET = "$"


@public("sume_client.langgraph")
class GenerationFile(TypedDict):
    """A file in a `Generation`."""

    id: str | None
    url: str


@public("sume_client.langgraph")
class Generation(TypedDict):
    """The record of one job or run in a graph's state. It is plain JSON."""

    #: The version of this format. It also distinguishes a record from another tool's artifact.
    sume_version: int
    #: The idempotency key.
    key: str | None
    #: The id of the job or run.
    id: str
    #: `pending`, `submitted`, or how it ended.
    status: str
    #: Outputs first, then posters.
    artifacts: list[GenerationFile]
    #: Only a run has this. A job is found by its id.
    status_url: NotRequired[str]
    #: The take's number, if a tool bought it.
    take: NotRequired[int]
    #: The turn that received it, if a tool bought it.
    turn: NotRequired[str]
    #: `True` if the call got an earlier purchase instead of a new one.
    reused: NotRequired[bool]
    #: Only in older records: a digest of its request, and the name of its list in the ledger.
    request: NotRequired[str]
    purchase_list: NotRequired[str]
    #: How many turns have received it, if more than one.
    delivery: NotRequired[int]
    #: Present while a wait node has still to collect the job.
    wait: NotRequired[dict[str, Any]]


class Request(TypedDict):
    """What a person sent to the outermost graph. Ids and texts are digests."""

    #: The names of its message and of its unfinished earlier attempts.
    names: list[str]
    #: A later message, such as a planner's, that a replay from mid-turn would take for the request.
    aliases: list[str]
    #: Its `sume_request_id`, and its text if a person is known to have written it.
    id: str | None
    text: str | None
    #: The conversation before it, and the same with its text. The second identifies a resend.
    history: str
    words: str
    #: Its budgets, its tenant and its user.
    payer: list[str]
    thread: str | None
    #: The outermost graph's step when the entry was written.
    step: int


class Entry(TypedDict):
    """Says that one call got one purchase, or is about to buy it."""

    key: str
    take: int
    tool: str
    #: The purchase's cleaned arguments, without the fixed ones.
    arguments: dict[str, Any]
    #: The key of take 0 of the call as it was worded.
    wording: str
    #: Calls that race to make one purchase share a slot. Only the first to reserve it buys.
    slot: str
    request: Request
    #: A digest of the model's instructions and data. `None` unless the model wrote the call.
    input: str | None
    #: Names the call. It is the same when its task is retried or resumed.
    holder: str
    #: The checkpoints (which start with "@"), tasks and calls from the outermost graph to it.
    path: list[str]
    #: The tool calls that pass its result on, each as "message id/call id".
    callers: list[str]
    #: Whether the tool waits for the job, and whether another call had bought it.
    waits: bool
    reused: bool
    #: The keys that the model was shown and did not want.
    declined: list[str]


def digest(*parts: object) -> str:
    text = json.dumps(parts, sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def make_record(handle: JobHandle, status: str, result: Result | None = None) -> Generation:
    key, files = handle.idempotency_key, result.artifacts if result else []
    record = Generation(
        sume_version=VERSION,
        key=key and first_key(key),
        id=handle.id,
        status=status,
        artifacts=[GenerationFile(id=file.id, url=file.url) for file in files],
    )
    if handle.status_url and not handle.is_job:
        record["status_url"] = handle.status_url
    return record


def to_handle(record: Generation) -> JobHandle:
    return JobHandle(
        id=record["id"], status_url=record.get("status_url"), idempotency_key=record["key"]
    )


def read_record(value: Any) -> Generation | None:
    """
    Return `value` if it is a record, or else `None`.

    A record in an unknown format raises an error. Ignoring it could lose a take that was paid for.
    """
    if not isinstance(value, Mapping) or "sume_version" not in value:
        return None
    if value["sume_version"] not in range(1, VERSION + 1):
        raise InputError(
            f"The thread holds a generation of format {value['sume_version']!r}, and this release "
            f"reads up to {VERSION}. Upgrade sume-typed-client."
        )
    record: Generation = value  # type: ignore[assignment]
    return record


def merge(records: list[Generation], writes: Sequence[list[Generation]]) -> list[Generation]:
    """Keep one record for each generation, even when a subgraph writes back outdated copies."""
    merged: dict[str | None, Generation] = {}
    for batch in (records, *writes):
        for record in batch:
            # Prefer the id, because a receipt that was resumed from an id does not know its key.
            name = record["id"] or record["key"]
            merged[name] = _combine(merged[name], record) if name in merged else record
    return list(merged.values())


def _combine(old: Generation, new: Generation) -> Generation:
    """Keep the most advanced status, and the turn that received the generation last."""
    combined = old
    if _progress(new) > _progress(old):
        combined = {**old, **new, "key": old["key"] or new["key"]}
        if old["status"] != PENDING and "turn" in old:
            combined["turn"] = old["turn"]  # Fetching a result does not use its take again.
    if _progress(new) >= _progress(old):  # A wait can begin or end while the job stays pending.
        combined = combined.copy()
        combined.pop("wait", None)
        if "wait" in new:
            combined["wait"] = new["wait"]
    latest = max(old, new, key=lambda record: record.get("delivery", 1))
    if "delivery" in latest and old.get("delivery") != new.get("delivery"):
        combined = {**combined, "turn": latest["turn"], "delivery": latest["delivery"]}
        if latest.get("reused"):
            combined["reused"] = True
    return combined


def _progress(record: Generation) -> int:
    return {PENDING: 0, SUBMITTED: 1}.get(record["status"], 2)
