"""
Which threads wait for which jobs, recorded in the ledger so that any process can resume them.

There is one document for each job, which holds every wait that includes the job. So a webhook
finds its threads in one lookup, and a sweep reads only the jobs that somebody waits for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from ..ledger.documents import DocumentUpdate, check_version
from ..ledger.state_machine import LedgerStateMachine

KIND = "waiting"
VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Wait:
    """One run of a wait node that found unfinished jobs."""

    #: Distinguishes this wait from all others, even those in parallel branches of the same thread.
    id: str
    thread_id: str
    #: The checkpoint of the outermost graph. Checkpoint ids sort from oldest to newest.
    checkpoint_id: str
    #: By id, each job's `status_url`, `idempotency_key` and `deadline` (Unix time).
    jobs: dict[str, dict[str, Any]]
    #: Whether the run was given a `context=`, which no checkpoint stores.
    had_context: bool
    #: When it was saved, by the ledger's clock.
    parked_at: float = 0


def save_wait(ledger: LedgerStateMachine, wait: Wait) -> None:
    """Record the wait, in place of the thread's earlier waits for the same jobs."""
    _update(ledger, wait, lambda now: {wait.id: asdict(replace(wait, parked_at=now))})


def remove_wait(ledger: LedgerStateMachine, wait: Wait) -> None:
    """Remove the wait, and the thread's earlier waits for the same jobs."""
    _update(ledger, wait, lambda now: {})


def find_waits(ledger: LedgerStateMachine, job_ids: Iterable[str]) -> list[Wait]:
    return _read_waits(ledger.get_documents(KIND, job_ids).values())


def list_waits(ledger: LedgerStateMachine) -> list[Wait]:
    return _read_waits(document for _, document in ledger.iter_documents(KIND))


def read_fields(kind: type[Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored values of a dataclass's fields. A later release may have added others."""
    return {field.name: stored[field.name] for field in fields(kind)}


def _update(
    ledger: LedgerStateMachine, wait: Wait, added: Callable[[float], dict[str, Any]]
) -> None:
    def is_replaced(other: Wait) -> bool:
        is_earlier = other.thread_id == wait.thread_id and other.checkpoint_id < wait.checkpoint_id
        return is_earlier or other.id == wait.id

    def change(update: DocumentUpdate) -> None:
        for job_id in wait.jobs:
            before = _read_waits([update.found[job_id]] if job_id in update.found else [])
            after = {other.id: asdict(other) for other in before if not is_replaced(other)}
            after |= added(update.now)
            if before or after:
                update.written[job_id] = {"version": VERSION, "waits": after} if after else None

    ledger.update_documents(KIND, wait.jobs, change)


def _read_waits(documents: Iterable[Mapping[str, Any]]) -> list[Wait]:
    stored = {}
    for document in documents:
        check_version(document, VERSION, "a waiting thread")
        stored.update(document["waits"])
    return [Wait(**read_fields(Wait, values)) for values in stored.values()]
