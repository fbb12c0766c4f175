"""What a graph remembers of a generation. Checkpoints hold these, so they are a stored format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired

from typing_extensions import TypedDict  # the only kind that pydantic reads on Python 3.11

from ..errors import InputError
from ..jobs.handle import JobHandle
from ..jobs.result import Result
from ..ledger.keys import first_key

VERSION = 1

#: A wait gave up on it. Its take is not used up, so the same request waits for the same job.
PENDING = "pending"
#: Its receipt was all that was asked for.
SUBMITTED = "submitted"


class File(TypedDict):
    id: str | None
    url: str


class Generation(TypedDict):
    #: The format's version, which also tells a record from another tool's artifact.
    sume_version: int
    key: str | None
    id: str
    #: `pending`, `submitted`, or how it ended.
    status: str
    #: Outputs first, then posters.
    artifacts: list[File]
    #: Only a run needs one: a job is found by its id.
    status_url: NotRequired[str]
    #: The take's number and the turn that used it, where a tool bought it.
    take: NotRequired[int]
    turn: NotRequired[str]


def make_record(handle: JobHandle, status: str, result: Result | None = None) -> Generation:
    key = handle.idempotency_key
    record = Generation(
        sume_version=VERSION,
        key=key and first_key(key),
        id=handle.id,
        status=status,
        artifacts=[File(id=file.id, url=file.url) for file in result.artifacts] if result else [],
    )
    if handle.status_url and not handle.is_job:
        record["status_url"] = handle.status_url
    return record


def to_handle(record: Generation) -> JobHandle:
    return JobHandle(
        id=record["id"], status_url=record.get("status_url"), idempotency_key=record["key"]
    )


def read_record(value: Any) -> Generation | None:
    """Return `value` if it is a record. One that cannot be read may stand for a paid take."""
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
    """Keep one record a generation. A subgraph hands back all it was given, stale or not."""
    merged: dict[str | None, Generation] = {}
    for batch in (records, *writes):
        for record in batch:
            # The id first, because a receipt that was resumed from one does not know its key.
            name = record["id"] or record["key"]
            merged[name] = _later(merged[name], record) if name in merged else record
    return list(merged.values())


def _later(old: Generation, new: Generation) -> Generation:
    if _stage(new) <= _stage(old):
        return old
    later: Generation = {**old, **new, "key": old["key"] or new["key"]}
    if old["status"] != PENDING and "turn" in old:
        later["turn"] = old["turn"]  # fetching a result does not use its take up a second time
    return later


def _stage(record: Generation) -> int:
    return {PENDING: 0, SUBMITTED: 1}.get(record["status"], 2)
