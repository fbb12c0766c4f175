"""
Which purchase each entry of a batch stands for. A batch and its quote both decide it here.

Identical entries are takes `0`, `1`, `2` and so on. An entry that differs from an earlier one only
in what the key leaves out, such as `metadata`, is take `0+1`. The retries of take `1` are
`1.retry1`, `1.retry2` and so on. Takes are hashed into keys, so these names must never change.
"""

from __future__ import annotations

import functools
import itertools
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import InputError, JobFailedError, SumeError, shown
from ..jobs.handle import from_claim
from ..jobs.polling import JobPoller
from ..ledger.budgets import load_time_zones
from ..ledger.records import Records
from ..paid.prepare import Form, Forms, Intent, prepare
from ..paid.rules import Action, Decision, decide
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
    records: Records

    @property
    def decision(self) -> Decision:
        return decide(self.intent, self.records, None)

    @property
    def is_new(self) -> bool:
        """Whether it has never been bought, not even by a claim that was pruned since."""
        return not (self.decision.found or self.records.pruned)


class EntryReader:
    """Turns the arguments of each entry into a request with its own key. It does no I/O."""

    def __init__(self, caller: Session, method: Callable[..., Any]) -> None:
        self.method = PaidMethod(method)
        self.session = caller.shared_with(self.method.session)
        self._takes = [_Takes(position) for position in range(len(Forms._fields))]

    def read(self, arguments: Mapping[str, Any]) -> Entry:
        call, options = self.method.build(arguments)
        first = prepare(self.session, call, options)

        @functools.cache
        def with_take(take: str) -> Forms:
            if take == first.claim.take:
                return first.forms
            return prepare(self.session, call, options._replace(take=take)).forms

        released = [
            takes.first_unused(with_take, first.claim.take, _repeat_take)
            for takes in self._takes[:2]
        ]
        # Today's keys leave more out, so entries that used to differ can now have the same key.
        current = [
            takes.first_unused(with_take, released[0].claim.take, "{}+{}".format)
            for takes in self._takes[2:]
        ]
        if first.forms.released == first.forms.released_ignoring:
            released[0] = released[1]  # it has no ignored field, so it had only this form
        return Entry(call, options, first._replace(forms=Forms(*released, *current)))


class _Takes:
    """Numbers entries, so that no two have the same key in one of their forms."""

    def __init__(self, position: int) -> None:
        self._position = position
        self._used: set[str] = set()
        self._repeats: Counter[str] = Counter()

    def first_unused(
        self, with_take: Callable[[str], Forms], take: str, name: Callable[[str, int], str]
    ) -> Form:
        form: Form = with_take(take)[self._position]
        key = form.claim.key
        while form.claim.key in self._used:
            self._repeats[key] += 1
            form = with_take(name(take, self._repeats[key]))[self._position]
        self._used.add(form.claim.key)
        return form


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
        raise InputError(f"retry_failed must be True or False, not {shown(value)}.")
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
    yield from load_time_zones(intent.budgets)
    records = yield from session.use_ledger(lambda ledger: ledger.look_up(intent.keys))
    return Attempt(intent, records)


def _latest_attempt(session: Session, entry: Entry, retry_failed: bool) -> Flow[Attempt]:
    attempt = yield from find_attempt(session, entry.intent)
    for number in itertools.count(1):
        if not (yield from _has_failed(session, attempt, ask_sume=retry_failed)):
            break
        retry = yield from find_attempt(session, _retry_intent(session, entry, number))
        if retry.is_new and not retry_failed:
            break
        attempt = retry
    return attempt


def _has_failed(session: Session, attempt: Attempt, *, ask_sume: bool) -> Flow[bool]:
    """Whether the job is known to have failed. False for a running job or an unknown outcome."""
    action, claim = attempt.decision.action, attempt.decision.found
    if claim is None:
        statuses = {pruned.job_status for pruned in attempt.records.pruned.values()}
        return action is Action.PRICE and bool(statuses - {None, "completed"})
    if action is not Action.RETURN or not claim.job_id:
        return False
    if claim.job_status is not None:
        return claim.job_status != "completed"
    # A retry is bought only after a poll has recorded the status. No status means no retry exists.
    if not ask_sume:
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
        retryable=True,
    )


def _retry_intent(session: Session, entry: Entry, number: int) -> Intent:
    @functools.cache
    def retry_of(take: str) -> Forms:
        if entry.options.idempotency_key is None:
            options = entry.options._replace(take=f"{take}.retry{number}")
        else:
            options = entry.options._replace(idempotency_key=f"{entry.intent.key}.retry{number}")
        return prepare(session, entry.call, options).forms

    forms = (retry_of(form.claim.take)[at] for at, form in enumerate(entry.intent.forms))
    return entry.intent._replace(forms=Forms(*forms))


def _repeat_take(take: str, repeat: int) -> str:
    if take == "0":
        return str(repeat)
    if take.isdigit():
        raise InputError(
            f"Identical entries are takes 0, 1, 2 and so on, so take={take} may be one of theirs. "
            "To buy them all again, pass a label such as take='b'."
        )
    return f"{take}.{repeat}"
