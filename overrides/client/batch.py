"""
Buys many entries, without going over the workspace's job limits.

A batch stores nothing of its own. When it is started again it makes the same calls, and the ledger
answers those that were already bought.
"""

import sys
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from ..errors import RateLimitError, SumeError
from ..jobs.handle import JobHandle
from ..jobs.polling import SHORTEST_PAUSE, USUAL_PAUSE, JobPoller
from ..jobs.result import Result
from ..paid.submit import buy
from ..runtime.call import dig
from ..runtime.public import public
from ..transport.flow import Flow, Sleep, caught, gather
from ..transport.settings import read_seconds
from .batch_entries import PARALLEL, Attempt, Entries

BAR_WIDTH = 24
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
    """An entry is read, is looked up, waits for room, runs, and ends."""

    def __init__(self, entries: Entries, wait_timeout: float | None, progress: bool | None) -> None:
        self._entries, self._session = entries, entries.session
        self._timeout = None if wait_timeout is None else read_seconds(wait_timeout, "wait_timeout")
        self._has_bar = bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress
        self._unread = enumerate(map(entries.read, entries.given))
        self._read = dict(islice(self._unread, READ_AHEAD))
        for index, entry in self._read.items():
            if isinstance(entry, SumeError):  # probably a mistake in the program, so stop early
                raise type(entry)(f"Nothing was bought, because of entry {index}: {entry}")
        self._waiting: deque[tuple[BatchItem, Attempt]] = deque()
        self._running: dict[JobPoller, BatchItem] = {}
        self._done = self._failed = 0
        self._max_running = 1  # until a receipt states the limits
        self._refused_since: float | None = None
        self._submit_at = 0.0

    def more(self) -> Flow[list[BatchItem] | None]:
        done, total = self._done, len(self._entries.given)
        bar = f"[{'#' * (BAR_WIDTH * done // max(total, 1)):-<{BAR_WIDTH}}] {done}/{total} done"
        line = f"{bar}, {self._failed} failed, {len(self._running)} running"
        if done == total:
            self._draw(f"{line}\n")
            return None
        self._draw(line)
        if not self._read and len(self._waiting) < PARALLEL:
            self._read = dict(islice(self._unread, READ_AHEAD))
        items = yield from (self._look_up_entries() if self._read else self._advance())
        self._done += len(items)
        self._failed += sum(item.error is not None for item in items)
        if items:
            self._draw("")  # so that the caller can print on a clean line
        return items

    def _draw(self, line: str) -> None:
        if self._has_bar:
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)

    def _look_up_entries(self) -> Flow[list[BatchItem]]:
        """Decide which entries to retry. A job that fails later is not retried in this run."""
        failed = []
        found = yield from self._entries.find_attempts(list(self._read.values()))
        for index, attempt in zip(self._read, found, strict=True):
            item = BatchItem(index, entry=self._entries.given[index])
            if isinstance(attempt, SumeError):
                failed.append(replace(item, error=attempt))
            else:
                self._waiting.append((item, attempt))
        self._read.clear()
        return failed

    def _advance(self) -> Flow[list[BatchItem]]:
        moments = [poller.due for poller in self._running]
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
        submits = [buy(self._session, each.intent, wait_for_room=False) for _, each in group]
        outcomes = yield from gather(list(map(caught, submits)))
        failed, postponed, handles = [], [], []
        for (item, attempt), outcome in zip(group, outcomes, strict=True):
            if isinstance(outcome, JobHandle):
                handles.append(outcome)
                self._refused_since = None
                # `idempotency_hit` is also true if this run lost a reply and resent the call.
                is_paid = bool(attempt.decision.found and outcome.idempotency_hit)
                poller = JobPoller(self._session, outcome, self._timeout)
                self._running[poller] = replace(item, already_paid=is_paid)
            elif self._postpone(outcome):
                postponed.append((item, attempt))
            else:
                failed.append(replace(item, error=outcome))
        self._waiting.extendleft(reversed(postponed))
        if postponed:
            self._max_running = len(self._running) + 1
        elif handles:
            self._max_running = min(_max_running(each, len(self._running)) for each in handles)
        return failed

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
        due, ended = [poller for poller in self._running if poller.due <= now], []
        outcomes = yield from gather([caught(poller.poll()) for poller in due])
        for poller, outcome in zip(due, outcomes, strict=True):
            if isinstance(outcome, SumeError):
                ended.append(replace(self._running.pop(poller), error=outcome))
            elif outcome:
                ended.append(replace(self._running.pop(poller), result=outcome))
        return ended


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
