"""
Buys many entries, without going over the workspace's job limits.

A batch stores nothing of its own. When it is started again it makes the same calls, and the ledger
answers those that were already bought.
"""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import InputError, RateLimitError, SpendCapError, SumeError
from ..jobs.handle import JobHandle
from ..jobs.polling import SHORTEST_PAUSE, USUAL_PAUSE, JobPoller
from ..jobs.result import Result
from ..paid.submit import buy
from ..runtime.call import dig
from ..runtime.public import public
from ..session import Session
from ..transport.flow import Flow, Sleep, gather
from ..transport.settings import read_seconds
from .batch_entries import (
    PARALLEL,
    Attempt,
    Entry,
    EntryReader,
    find_attempts,
    list_entries,
    merge_arguments,
    read_retry_failed,
)

WIDTH = 24


class ProgressBar:
    def __init__(self, total: int, shown: bool | None) -> None:
        self._total = total
        self._shown = bool(sys.stderr and sys.stderr.isatty()) if shown is None else shown

    def draw(self, done: int, failed: int, running: int) -> None:
        filled = WIDTH * done // max(self._total, 1)
        self._write(
            f"[{'#' * filled:-<{WIDTH}}] {done}/{self._total} done, {failed} failed, "
            f"{running} running" + ("\n" if done == self._total else "")
        )

    def clear(self) -> None:
        """Erase the bar, so that the caller can print on a clean line."""
        self._write("")

    def _write(self, line: str) -> None:
        if self._shown:
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)


#: How many jobs run at the same time if Sume's receipts state no limit.
DEFAULT_MAX_RUNNING = 10
#: How many entries are read at a time, so that a long batch starts as soon as a short one.
READ_AHEAD = 100


@public()
@dataclass(frozen=True)
class BatchItem:
    """How one entry ended: with a `result` or with an `error`."""

    #: The entry's position in the list, from 0.
    index: int
    result: Result | None = None
    error: SumeError | None = None
    #: The entry as you gave it, without the shared arguments.
    entry: Mapping[str, Any] = field(default_factory=dict, compare=False)
    #: An earlier run bought it, so this run was not charged for it.
    already_paid: bool = field(default=False, compare=False)


class Batch:
    def __init__(
        self,
        session: Session,
        method: Callable[..., Any],
        entries: Iterable[Mapping[str, Any]],
        shared: Mapping[str, Any],
        wait_timeout: float | None,
        progress: bool | None,
        retry_failed: bool = False,
    ) -> None:
        self._reader = EntryReader(session, method)
        self._session = self._reader.session
        self._given, self._shared = list_entries(entries), shared
        self._retry_failed = read_retry_failed(retry_failed)
        self._timeout = None if wait_timeout is None else read_seconds(wait_timeout, "wait_timeout")
        #: The entries that are read and not yet looked up, by index, and the next one to read.
        self._entries: dict[int, Entry | SumeError] = {}
        self._next_index = 0
        self._read_ahead()
        for index, entry in self._entries.items():
            if isinstance(entry, SumeError):  # probably a mistake in the program, so stop early
                raise type(entry)(f"Nothing was bought, because of entry {index}: {entry}")
        self._bar = ProgressBar(len(self._given), progress)
        self._waiting: deque[tuple[int, Attempt]] = deque()
        self._running: dict[int, JobPoller] = {}
        self._already_paid: set[int] = set()
        self._done = self._failed = 0
        self._max_running = 1  # until a receipt states the limits
        self._refused_since: float | None = None
        self._submit_at = 0.0

    def more(self) -> Flow[list[BatchItem] | None]:
        self._bar.draw(self._done, self._failed, len(self._running))
        if self._done == len(self._given):
            return None
        needs_entries = len(self._waiting) < PARALLEL and (
            self._entries or self._next_index < len(self._given)
        )
        items = yield from (self._look_up_entries() if needs_entries else self._advance())
        self._done += len(items)
        self._failed += sum(item.error is not None for item in items)
        if items:
            self._bar.clear()
        return items

    def _read_ahead(self) -> None:
        start, self._next_index = (
            self._next_index,
            min(self._next_index + READ_AHEAD, len(self._given)),
        )
        for index in range(start, self._next_index):
            try:
                arguments = merge_arguments(self._shared, self._given[index])
                self._entries[index] = self._reader.read(arguments)
            except (InputError, SpendCapError) as error:
                self._entries[index] = error

    def _look_up_entries(self) -> Flow[list[BatchItem]]:
        """Decide which entries to retry. A job that fails later is not retried in this run."""
        if not self._entries:
            self._read_ahead()
        outcomes: dict[int, Entry | Attempt | SumeError] = {**self._entries}
        entries = {index: each for index, each in outcomes.items() if isinstance(each, Entry)}
        self._entries = {}
        found = yield from find_attempts(
            self._session, list(entries.values()), retry_failed=self._retry_failed
        )
        outcomes |= zip(entries, found, strict=True)
        self._waiting += [(i, each) for i, each in outcomes.items() if isinstance(each, Attempt)]
        return [self._item(i, error=e) for i, e in outcomes.items() if isinstance(e, SumeError)]

    def _advance(self) -> Flow[list[BatchItem]]:
        moments = [poller.due for poller in self._running.values()]
        if self._free_slots():
            moments.append(self._submit_at)
        yield Sleep(max(min(moments) - time.monotonic(), 0))
        return (yield from self._submit_next()) + (yield from self._poll_due())

    def _free_slots(self) -> int:
        return max(min(self._max_running - len(self._running), len(self._waiting), PARALLEL), 0)

    def _submit_next(self) -> Flow[list[BatchItem]]:
        if time.monotonic() < self._submit_at:
            return []
        group = [self._waiting.popleft() for _ in range(self._free_slots())]
        outcomes = yield from gather([self._submit(attempt) for _, attempt in group])
        failed, postponed, handles = [], [], []
        for (index, attempt), outcome in zip(group, outcomes, strict=True):
            if isinstance(outcome, JobHandle):
                handles.append(outcome)
                self._running[index] = JobPoller(self._session, outcome, self._timeout)
                self._refused_since = None
                # `idempotency_hit` is also true if this run lost a reply and resent the call.
                if attempt.decision.found and outcome.idempotency_hit:
                    self._already_paid.add(index)
            elif self._postpone(outcome):
                postponed.append((index, attempt))
            else:
                failed.append(self._item(index, error=outcome))
        self._waiting.extendleft(reversed(postponed))
        if postponed:
            self._max_running = len(self._running) + 1
        elif handles:
            self._max_running = min(_max_running(each, len(self._running)) for each in handles)
        return failed

    def _submit(self, attempt: Attempt) -> Flow[JobHandle | SumeError]:
        try:
            return (yield from buy(self._session, attempt.intent, wait_for_room=False))
        except SumeError as error:
            return error

    def _postpone(self, error: SumeError) -> bool:
        """Delay the next submits after a 429, unless that would pass `wait_timeout`."""
        refusal = error if isinstance(error, RateLimitError) else error.__cause__
        if not isinstance(refusal, RateLimitError) or not refusal.retryable:
            return False
        now = time.monotonic()
        self._refused_since = self._refused_since or now
        pause = USUAL_PAUSE if refusal.retry_after is None else refusal.retry_after
        if self._timeout is not None and now + pause - self._refused_since > self._timeout:
            return False
        self._submit_at = now + max(pause, SHORTEST_PAUSE)
        return True

    def _poll_due(self) -> Flow[list[BatchItem]]:
        now = time.monotonic()
        due = [index for index, poller in self._running.items() if poller.due <= now]
        items = [item for item in (yield from gather([self._poll(index) for index in due])) if item]
        for item in items:
            del self._running[item.index]
        return items

    def _poll(self, index: int) -> Flow[BatchItem | None]:
        try:
            result = yield from self._running[index].poll()
        except SumeError as error:
            return self._item(index, error=error)
        return self._item(index, result=result) if result else None

    def _item(
        self, index: int, *, result: Result | None = None, error: SumeError | None = None
    ) -> BatchItem:
        return BatchItem(index, result, error, self._given[index], index in self._already_paid)


def _max_running(handle: JobHandle, running: int) -> int:
    """Return how many of the batch's jobs the workspace has room for, according to one receipt."""
    limits = dig(handle.raw, "data", "generation_limits")
    sizes = [dig(limits, "concurrency_limit"), dig(limits, "queued_jobs_limit")]
    if not all(type(size) is int for size in sizes):
        return DEFAULT_MAX_RUNNING
    most: int = sum(sizes)
    left = dig(limits, "queue_capacity_remaining")
    # Other programs share the queue. In a repeated receipt, the room that is left is out of date.
    if type(left) is int and not handle.idempotency_hit:
        most = min(most, running + left)
    return max(most, 1)
