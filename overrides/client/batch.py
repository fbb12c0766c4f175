"""
Many purchases, inside the workspace's limits.

A batch keeps nothing of its own. Started again, it makes the same calls, and the ledger answers
those that were bought.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import InputError, RateLimitError, SpendCapError, SumeError
from ..jobs.handle import JobHandle
from ..jobs.polling import SHORTEST_PAUSE, USUAL_PAUSE, JobPoller
from ..jobs.result import Result
from ..paid.prepare import Intent, prepare
from ..paid.submit import buy
from ..public import public
from ..runtime.call import dig
from ..session import Session
from ..transport.flow import Flow, Sleep, gather
from ..transport.settings import read_seconds
from .paid_method import PaidMethod
from .progress import Bar

#: How many run at once where Sume's receipts name no limit.
USUAL_WINDOW = 10
#: How many are submitted side by side.
WAVE = 16


@public()
@dataclass(frozen=True)
class BatchItem:
    """How one entry ended: with a `result` or with an `error`."""

    #: Its place among the entries.
    index: int
    result: Result | None = None
    error: SumeError | None = None


class Batch:
    def __init__(
        self,
        session: Session,
        method: Callable[..., Any],
        entries: Iterable[Mapping[str, Any]],
        shared: Mapping[str, Any],
        wait_timeout: float | None,
        progress: bool | None,
    ) -> None:
        paid_method = PaidMethod(method)
        if paid_method.session is not session:
            raise InputError("The method is another client's. Call batch on that client.")
        self._session = session
        self._intents = _intents(paid_method, entries, shared)
        self._timeout = None if wait_timeout is None else read_seconds(wait_timeout, "wait_timeout")
        self._bar = Bar(len(self._intents), progress)
        self._waiting = deque(range(len(self._intents)))
        self._running: dict[int, JobPoller] = {}
        self._done = self._failed = 0
        self._window = 1  # until a receipt has told the limits
        self._full_since: float | None = None
        self._submit_at = 0.0

    def more(self) -> Flow[list[BatchItem] | None]:
        self._bar.draw(self._done, self._failed, len(self._running))
        if not self._waiting and not self._running:
            return None
        moments = [watch.due for watch in self._running.values()]
        if self._room():
            moments.append(self._submit_at)
        yield Sleep(max(min(moments) - time.monotonic(), 0))
        items = (yield from self._submit_wave()) + (yield from self._poll_due())
        self._done += len(items)
        self._failed += sum(item.error is not None for item in items)
        if items:
            self._bar.clear()
        return items

    def _room(self) -> int:
        return max(min(self._window - len(self._running), len(self._waiting), WAVE), 0)

    def _submit_wave(self) -> Flow[list[BatchItem]]:
        if time.monotonic() < self._submit_at:
            return []
        wave = [self._waiting.popleft() for _ in range(self._room())]
        outcomes = yield from gather([self._submit(index) for index in wave])
        failed, put_back, handles = [], [], []
        for index, outcome in zip(wave, outcomes, strict=True):
            if isinstance(outcome, JobHandle):
                handles.append(outcome)
                self._running[index] = JobPoller(self._session, outcome, self._timeout)
                self._full_since = None
            elif self._waits_out(outcome):
                put_back.append(index)
            else:
                failed.append(BatchItem(index, error=outcome))
        self._waiting.extendleft(reversed(put_back))
        if put_back:
            self._window = len(self._running) + 1
        elif handles:
            self._window = min(_window(handle, len(self._running)) for handle in handles)
        return failed

    def _submit(self, index: int) -> Flow[JobHandle | SumeError]:
        try:
            return (yield from buy(self._session, self._intents[index], wait_for_room=False))
        except SumeError as error:
            return error

    def _waits_out(self, error: SumeError) -> bool:
        """If Sume had no room, and `wait_timeout` has, put off the next wave."""
        refusal = error if isinstance(error, RateLimitError) else error.__cause__
        if not isinstance(refusal, RateLimitError) or not refusal.retryable:
            return False
        now = time.monotonic()
        self._full_since = self._full_since or now
        pause = USUAL_PAUSE if refusal.retry_after is None else refusal.retry_after
        if self._timeout is not None and now + pause - self._full_since > self._timeout:
            return False
        self._submit_at = now + max(pause, SHORTEST_PAUSE)
        return True

    def _poll_due(self) -> Flow[list[BatchItem]]:
        now = time.monotonic()
        due = [index for index, watch in self._running.items() if watch.due <= now]
        items = [item for item in (yield from gather([self._poll(index) for index in due])) if item]
        for item in items:
            del self._running[item.index]
        return items

    def _poll(self, index: int) -> Flow[BatchItem | None]:
        try:
            result = yield from self._running[index].poll()
        except SumeError as error:
            return BatchItem(index, error=error)
        return BatchItem(index, result=result) if result else None


def _intents(
    method: PaidMethod, entries: Iterable[Mapping[str, Any]], shared: Mapping[str, Any]
) -> list[Intent]:
    """Check every entry before any is bought, and number the identical ones."""
    intents: dict[str, Intent] = {}
    repeats: Counter[str] = Counter()
    for index, entry in enumerate(entries):
        try:
            if not isinstance(entry, Mapping):
                raise InputError("It must be a dict of the method's arguments.")
            call, terms = method.build({**shared, **entry})
            intent = first = prepare(method.session, call, terms)
            while intent.key in intents:
                repeats[first.key] += 1
                take = _later_take(first.claim.take, repeats[first.key])
                intent = prepare(method.session, call, terms._replace(take=take))
        except (InputError, SpendCapError) as error:
            raise type(error)(f"Nothing was bought, because of entry {index}: {error}") from None
        intents[intent.key] = intent
    return list(intents.values())


def _later_take(take: str, repeat: int) -> str:
    if take == "0":
        return str(repeat)
    if take.isdigit():
        raise InputError(
            f"Identical entries are takes 0, 1, 2 and so on, so take={take} may be one of theirs. "
            "To buy them all again, pass a label such as take='b'."
        )
    return f"{take}.{repeat}"


def _window(handle: JobHandle, running: int) -> int:
    """How many of the batch's jobs the workspace has room for, going by one receipt."""
    limits = dig(handle.raw, "data", "generation_limits")
    sizes = [dig(limits, "concurrency_limit"), dig(limits, "queued_jobs_limit")]
    if not all(type(size) is int for size in sizes):
        return USUAL_WINDOW
    window: int = sum(sizes)
    left = dig(limits, "queue_capacity_remaining")
    # Other programs share the queue. A repeat's count of what is left is out of date.
    if type(left) is int and not handle.idempotency_hit:
        window = min(window, running + left)
    return max(window, 1)
