"""
Which purchase each entry of a batch stands for. A batch and its quote both decide it here.

Identical entries are takes `0`, `1`, `2` and so on. The retries of take `1` are `1.retry1`,
`1.retry2` and so on. Takes are hashed into idempotency keys, so these names must never change.
"""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import InputError, JobFailedError, SumeError
from ..jobs.handle import from_claim
from ..jobs.polling import JobPoller
from ..ledger.records import Claim
from ..paid.prepare import Intent, prepare
from ..paid.recovery import find_claim
from ..runtime.call import Call, PaidOptions
from ..session import Session
from ..transport.flow import Flow, Sleep, gather
from .paid_method import PaidMethod

#: How many entries are submitted, or looked up, at the same time.
PARALLEL = 16


class Entry(NamedTuple):
    call: Call
    options: PaidOptions
    #: Its first attempt.
    intent: Intent


class Attempt(NamedTuple):
    """An entry's first purchase or one of its retries, and what the ledger knows about it."""

    intent: Intent
    #: `None` if it is certain that it has not been bought.
    claim: Claim | None

    @property
    def is_conflict(self) -> bool:
        """Whether the caller's own idempotency key was first used for another request."""
        own = (self.intent.claim, self.intent.claim_with_all_fields)
        return bool(self.claim and self.claim.digest not in [each.digest for each in own if each])

    @property
    def is_paid(self) -> bool:
        return bool(self.claim and self.claim.state == "accepted") and not self.is_conflict


class EntryReader:
    """Turns the arguments of each entry into a request with its own key. It does no I/O."""

    def __init__(self, caller: Session, method: Callable[..., Any]) -> None:
        self.method = PaidMethod(method)
        self.session = caller.shared_with(self.method.session)
        self._takes = _Takes(lambda intent: intent.key)
        self._takes_with_all_fields = _Takes(
            lambda intent: (intent.claim_with_all_fields or intent.claim).key
        )

    def read(self, arguments: Mapping[str, Any]) -> Entry:
        call, options = self.method.build(arguments)

        def with_take(take: str) -> Intent:
            return prepare(self.session, call, options._replace(take=take))

        first = prepare(self.session, call, options)
        intent = self._takes.first_unused(first, with_take)
        if intent.claim_with_all_fields:
            # `ignore_in_key` makes more entries identical. A run without it gave them other takes.
            earlier = self._takes_with_all_fields.first_unused(first, with_take)
            intent = intent._replace(claim_with_all_fields=earlier.claim_with_all_fields)
        return Entry(call, options, intent)


class _Takes:
    """Numbers identical entries, so that no two have the same key."""

    def __init__(self, key_of: Callable[[Intent], str]) -> None:
        self._key_of = key_of
        self._used: set[str] = set()
        self._repeats: Counter[str] = Counter()

    def first_unused(self, first: Intent, with_take: Callable[[str], Intent]) -> Intent:
        intent, key = first, self._key_of(first)
        while self._key_of(intent) in self._used:
            self._repeats[key] += 1
            intent = with_take(_repeat_take(first.claim.take, self._repeats[key]))
        self._used.add(self._key_of(intent))
        return intent


def list_entries(entries: Any) -> list[Any]:
    if isinstance(entries, str | bytes | Mapping) and entries:
        raise InputError(f"entries must be a list of dicts, not one {type(entries).__name__}.")
    return list(entries)


def merge_arguments(shared: Mapping[str, Any], entry: object) -> dict[str, Any]:
    if not isinstance(entry, Mapping):
        raise InputError("It must be a dict of the method's arguments.")
    return {**shared, **entry}


def read_retry_failed(value: object) -> bool:
    if not isinstance(value, bool):  # the text "false" would buy the retries
        raise InputError(f"retry_failed must be True or False, not {value!r:.80}.")
    return value


def find_attempts(
    session: Session, entries: Sequence[Entry], *, retry_failed: bool
) -> Flow[list[Attempt | SumeError]]:
    """Give each entry's latest attempt. With `retry_failed`, give a new one if that has failed."""

    def find(entry: Entry) -> Flow[Attempt | SumeError]:
        try:
            return (yield from _latest_attempt(session, entry, retry_failed))
        except SumeError as error:
            return error

    found = []
    for start in range(0, len(entries), PARALLEL):
        found += yield from gather([find(entry) for entry in entries[start : start + PARALLEL]])
    return found


def find_attempt(session: Session, intent: Intent) -> Flow[Attempt]:
    claim = yield from find_claim(session, intent)
    return Attempt(intent, claim if claim and claim.state != "refused" else None)


def _latest_attempt(session: Session, entry: Entry, retry_failed: bool) -> Flow[Attempt]:
    attempt = yield from find_attempt(session, entry.intent)
    for number in itertools.count(1):
        if not (yield from _has_failed(session, attempt, ask_sume=retry_failed)):
            break
        retry = yield from find_attempt(session, _retry_intent(session, entry, number))
        if retry.claim is None and not retry_failed:
            break
        attempt = retry
    return attempt


def _has_failed(session: Session, attempt: Attempt, *, ask_sume: bool) -> Flow[bool]:
    """Whether the job is known to have failed. False for a running job or an unknown outcome."""
    claim = attempt.claim
    if not (claim and claim.job_id and attempt.is_paid) or claim.job_status == "completed":
        return False
    if claim.job_status in ("failed", "canceled"):
        return True
    # A retry is bought only after a poll has recorded the status. No status means no retry exists.
    if claim.job_status is None and not ask_sume:
        return False
    poller = JobPoller(session, from_claim(claim), None)
    for _ in range(1 + session.api.max_retries):
        yield Sleep(max(poller.due - time.monotonic(), 0))
        try:
            yield from poller.poll()
        except JobFailedError:
            return True
        if poller.progress:
            return False
    raise SumeError(
        f"The status of {claim.job_id} cannot be read now, so it was not retried. Try again later.",
        idempotency_key=claim.sent_key,
        job_id=claim.job_id,
    )


def _retry_intent(session: Session, entry: Entry, number: int) -> Intent:
    def retry_of(claim: Claim) -> Intent:
        if entry.options.idempotency_key is None:
            options = entry.options._replace(take=f"{claim.take}.retry{number}")
        else:
            options = entry.options._replace(idempotency_key=f"{claim.key}.retry{number}")
        return prepare(session, entry.call, options)

    intent = retry_of(entry.intent.claim)
    if earlier := entry.intent.claim_with_all_fields:
        return intent._replace(claim_with_all_fields=retry_of(earlier).claim_with_all_fields)
    return intent


def _repeat_take(take: str, repeat: int) -> str:
    if take == "0":
        return str(repeat)
    if take.isdigit():
        raise InputError(
            f"Identical entries are takes 0, 1, 2 and so on, so take={take} may be one of theirs. "
            "To buy them all again, pass a label such as take='b'."
        )
    return f"{take}.{repeat}"
