"""
What the ledger holds for parked (paused) threads, so that any process can resume them.

A `Wait` says which jobs a thread waits for. There is one document for each job, which holds every
wait that includes the job. So a webhook finds its threads in one lookup, and a sweep reads only the
jobs that somebody waits for. A `Lease` lets one process at a time resume a thread, and notes a
resume until it has finished.
"""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from ..errors import JobFailedError, LedgerError
from ..jobs.polling import JobPoller
from ..jobs.result import from_saved
from ..ledger.documents import DocumentUpdate, check_version
from ..ledger.state_machine import LedgerStateMachine
from ..session import Session
from ..transport.api import logger
from ..transport.flow import Flow

KIND, LEASE_KIND = "waiting", "lease"
VERSION = 1
LONGEST_RETRY_DELAY = 3600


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


def store_wait(ledger: LedgerStateMachine, wait: Wait, *, is_over: bool) -> None:
    """Save the wait, or remove it if it `is_over`. The thread's earlier waits for its jobs go."""

    def is_replaced(other: Wait) -> bool:
        is_earlier = other.thread_id == wait.thread_id and other.checkpoint_id < wait.checkpoint_id
        return is_earlier or other.id == wait.id

    def change(update: DocumentUpdate) -> None:
        added = [] if is_over else [replace(wait, parked_at=update.now)]
        for job_id in wait.jobs:
            before = _read_waits([update.found[job_id]] if job_id in update.found else [])
            kept = [other for other in before if not is_replaced(other)]
            after = {each.id: asdict(each) for each in (*kept, *added)}
            update.written[job_id] = {"version": VERSION, "waits": after} if after else None

    ledger.update_documents(KIND, wait.jobs, change)


def find_waits(ledger: LedgerStateMachine, job_ids: Iterable[str]) -> list[Wait]:
    return _read_waits(ledger.get_documents(KIND, job_ids).values())


def list_waits(ledger: LedgerStateMachine) -> list[Wait]:
    return _read_waits(document for _, document in ledger.iter_documents(KIND))


def _read_waits(documents: Iterable[Mapping[str, Any]]) -> list[Wait]:
    stored = {}
    for document in documents:
        check_version(document, VERSION, "a waiting thread")
        stored.update(document["waits"])
    return [_read(Wait, values) for values in stored.values()]


def _read(kind: type[Any], stored: Mapping[str, Any]) -> Any:
    """Make a dataclass from its stored fields. A later release may have added others."""
    return kind(**{field.name: stored[field.name] for field in fields(kind)})


def all_jobs_ended(session: Session, wait: Wait) -> Flow[bool]:
    """Say whether each job has ended or passed its deadline. It stops at the first that has not."""
    for job_id, job in wait.jobs.items():
        if time.time() >= job["deadline"]:
            continue
        # With no timeout, the poll waits for its turn under Sume's rate limit.
        poller = JobPoller(session, from_saved({"id": job_id, **job}), timeout=None)
        with suppress(JobFailedError):
            if not (yield from poller.poll()):  # It still runs, or Sume cannot be reached.
                return False
    return True


@dataclass(frozen=True)
class LeaseRecord:
    """The stored form. Its times are by the ledger's clock."""

    holder: str | None = None
    expires_at: float = 0
    #: The checkpoint from which a resume started, until that resume has ended.
    resumed_from: str | None = None
    #: How many times that resume has started, and when it may start again.
    attempts: int = 0
    retry_at: float = 0


def list_unfinished(ledger: LedgerStateMachine) -> set[str]:
    """Return the threads whose lease was left behind, by a failure or by a dead process."""
    now = ledger.now()
    records = {name: _read_lease(stored) for name, stored in ledger.iter_documents(LEASE_KIND)}
    return {name for name, r in records.items() if max(r.expires_at, r.retry_at) <= now}


class Lease:
    """One attempt to hold a thread. Its methods use the ledger, so they block."""

    def __init__(self, ledger: LedgerStateMachine, thread_id: str, seconds: float) -> None:
        self._ledger = ledger
        self.thread_id = thread_id
        self._seconds = seconds
        self._holder = secrets.token_hex(8)
        #: What `take` found, and the ledger's time at that moment.
        self.previous = LeaseRecord()
        self.taken_at = 0.0

    def take(self) -> bool:
        """Take the lease, unless somebody else holds it."""

        def edit(record: LeaseRecord, now: float) -> LeaseRecord:
            self.previous, self.taken_at = record, now
            return replace(record, holder=self._holder, expires_at=now + self._seconds)

        return self._change(edit, if_expired=True)

    def note_resume(self, checkpoint_id: str) -> bool:
        """Note that a resume starts. Return whether the lease is still ours."""
        failures = self.previous.attempts if self.previous.resumed_from == checkpoint_id else 0
        # The first retry is immediate. Later ones wait, since each may pay for a model call.
        delay = failures and min(self._seconds * 2 ** min(failures - 1, 30), LONGEST_RETRY_DELAY)
        return self._change(
            lambda record, now: replace(
                record, resumed_from=checkpoint_id, attempts=failures + 1, retry_at=now + delay
            )
        )

    def release(self, *, finished: bool) -> bool:
        """Give the lease up. Unless the work is `finished`, the note of a resume stays."""
        return self._change(
            lambda record, now: (
                replace(record, holder=None, expires_at=0)
                if record.resumed_from and not finished
                else None
            )
        )

    @contextmanager
    def renewing(self) -> Iterator[None]:
        """Renew the lease from a thread, which keeps working if a node blocks the event loop."""
        stopped = threading.Event()

        def keep_renewing() -> None:
            while not stopped.wait(self._seconds / 4):
                try:
                    if not self.renew():
                        return
                except LedgerError as error:
                    logger.warning("Could not renew the lease on %r. %s", self.thread_id, error)

        threading.Thread(target=keep_renewing, name="sume-lease", daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def renew(self) -> bool:
        """Return whether the lease is still ours."""
        return self._change(lambda record, now: replace(record, expires_at=now + self._seconds))

    def _change(
        self, edit: Callable[[LeaseRecord, float], LeaseRecord | None], *, if_expired: bool = False
    ) -> bool:
        """Edit the lease if it is ours, and say whether it was. `None` deletes it."""

        def change(update: DocumentUpdate) -> bool:
            old = _read_lease(update.found.get(self.thread_id))
            if old.holder != self._holder and not (if_expired and old.expires_at <= update.now):
                return False
            new = edit(old, update.now)
            update.written[self.thread_id] = {"version": VERSION, **asdict(new)} if new else None
            return True

        return self._ledger.update_documents(LEASE_KIND, [self.thread_id], change)


def _read_lease(stored: Mapping[str, Any] | None) -> LeaseRecord:
    if stored:
        check_version(stored, VERSION, "a lease on a thread")
    return _read(LeaseRecord, stored) if stored else LeaseRecord()
