"""
A lease lets one process at a time resume a thread. It expires unless its holder renews it.

The lease also notes that a resume has started. That note stays if the resume fails or its process
dies, which is how a later sweep knows that there is a run to finish.
"""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..errors import LedgerError
from ..ledger.documents import DocumentUpdate, check_version
from ..ledger.state_machine import LedgerStateMachine
from ..transport.api import logger
from .waiting import VERSION, read_fields

KIND = "lease"
LONGEST_RETRY_DELAY = 3600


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


def list_unfinished(ledger: LedgerStateMachine) -> list[str]:
    """Return the threads whose lease was left behind, by a failure or by a dead process."""
    now = ledger.now()
    records = {thread_id: _read(stored) for thread_id, stored in ledger.iter_documents(KIND)}
    return [name for name, r in records.items() if max(r.expires_at, r.retry_at) <= now]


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

        def change(update: DocumentUpdate) -> bool:
            self.previous, self.taken_at = self._found(update), update.now
            if self.previous.holder != self._holder and self.previous.expires_at > update.now:
                return False
            expires_at = update.now + self._seconds
            self._write(update, replace(self.previous, holder=self._holder, expires_at=expires_at))
            return True

        return self._ledger.update_documents(KIND, [self.thread_id], change)

    def note_resume(self, checkpoint_id: str) -> bool:
        """Note that a resume starts. Return whether the lease is still ours."""
        failures = self.previous.attempts if self.previous.resumed_from == checkpoint_id else 0
        # The first retry is immediate. Later ones wait, since each may pay for a model call.
        delay = failures and min(self._seconds * 2 ** min(failures - 1, 30), LONGEST_RETRY_DELAY)
        return self._change_if_held(
            lambda record, now: replace(
                record, resumed_from=checkpoint_id, attempts=failures + 1, retry_at=now + delay
            )
        )

    def release(self, *, finished: bool) -> bool:
        """Give the lease up. Unless the work is `finished`, the note of a resume stays."""
        return self._change_if_held(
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
                    if not self._renew():
                        return
                except LedgerError as error:
                    logger.warning("Could not renew the lease on %r. %s", self.thread_id, error)

        threading.Thread(target=keep_renewing, name="sume-lease", daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def _renew(self) -> bool:
        return self._change_if_held(
            lambda record, now: replace(record, expires_at=now + self._seconds)
        )

    def _change_if_held(self, edit: Callable[[LeaseRecord, float], LeaseRecord | None]) -> bool:
        def change(update: DocumentUpdate) -> bool:
            record = self._found(update)
            if record.holder == self._holder:
                self._write(update, edit(record, update.now))
            return record.holder == self._holder

        return self._ledger.update_documents(KIND, [self.thread_id], change)

    def _found(self, update: DocumentUpdate) -> LeaseRecord:
        stored = update.found.get(self.thread_id)
        return _read(stored) if stored else LeaseRecord()

    def _write(self, update: DocumentUpdate, record: LeaseRecord | None) -> None:
        update.written[self.thread_id] = {"version": VERSION, **asdict(record)} if record else None


def _read(stored: Mapping[str, Any]) -> LeaseRecord:
    check_version(stored, VERSION, "a lease on a thread")
    return LeaseRecord(**read_fields(LeaseRecord, stored))
