"""
Which purchase each entry of a batch stands for. A batch and its quote both decide it here.

Entries that are the same purchase are takes `0`, `1`, `2` and so on. The retries of take `1` are
`1.retry1`, `1.retry2` and so on. Takes are hashed into keys, so these names must never change.
"""

from __future__ import annotations

import functools
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import InputError, JobFailedError, SpendCapError, SumeError, shown
from ..jobs.handle import from_claim
from ..jobs.polling import JobPoller
from ..ledger.records import Records
from ..paid.prepare import Form, Forms, Intent, prepare
from ..paid.recovery import look_up
from ..paid.rules import Action, Decision, ambiguous_fields, decide
from ..runtime.call import Call, PaidOptions
from ..session import Session
from ..transport.flow import Flow, Sleep, caught, gather
from .paid_method import PaidMethod

#: How many entries are submitted, or looked up, at the same time.
PARALLEL = 16
_FAILED = ("failed", "canceled")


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


class Entries:
    """The entries of one batch. Read each of them once, in order, so that it gets its own key."""

    def __init__(
        self,
        caller: Session,
        method: Callable[..., Any],
        given: Any,
        shared: Mapping[str, Any],
        retry_failed: object = False,
    ) -> None:
        self.method = PaidMethod(method)
        self.session = caller.shared_with(self.method.session)
        if not isinstance(given, Iterable) or (isinstance(given, str | bytes | Mapping) and given):
            raise InputError(f"entries must be a list of dicts, not {shown(given)}.")
        if not isinstance(retry_failed, bool):  # the text "false" would buy the retries
            raise InputError(f"retry_failed must be True or False, not {shown(retry_failed)}.")
        self.given: list[Any] = list(given)
        self.shared, self._retry_failed = shared, retry_failed
        self._used: set[tuple[object, ...]] = set()
        self._repeats: Counter[tuple[object, ...]] = Counter()

    def read(self, given: object) -> Entry | SumeError:
        """Return an entry's request, or why it cannot be built. This does no I/O."""
        if not isinstance(given, Mapping):
            return InputError("It must be a dict of the method's arguments.")
        try:
            return self._build({**self.shared, **given})
        except (InputError, SpendCapError) as error:
            return error

    def find_attempts(
        self, entries: Sequence[Entry | SumeError], *, follow_retries: bool = True
    ) -> Flow[list[Attempt | SumeError]]:
        """Give each entry's latest attempt, or with `retry_failed` a new one if that has failed."""

        def find(entry: Entry | SumeError) -> Flow[Attempt | SumeError]:
            if isinstance(entry, SumeError):
                return entry
            attempt = Attempt(entry.intent, (yield from look_up(session, entry.intent)))
            for number in itertools.count(1) if follow_retries else ():
                if not (yield from _has_failed(session, attempt, ask_sume=self._retry_failed)):
                    break
                intent = _retry_intent(session, entry, number)
                retry = Attempt(intent, (yield from look_up(session, intent)))
                if retry.is_new and not self._retry_failed:
                    break
                attempt = retry
            return attempt

        session, found = self.session, []
        for start in range(0, len(entries), PARALLEL):
            group = entries[start : start + PARALLEL]
            found += yield from gather([caught(find(entry)) for entry in group])
        return found

    def _build(self, arguments: Mapping[str, Any]) -> Entry:
        call, options = self.method.build(arguments)
        first = prepare(self.session, call, options)

        @functools.cache
        def with_take(take: str) -> Forms:
            if take == first.claim.take:
                return first.forms
            return prepare(self.session, call, options._replace(take=take)).forms

        # Each form is numbered as it was when entries were bought in that form.
        forms = Forms(*(self._number(name, first, with_take) for name in Forms._fields))
        if first.forms.released == first.forms.released_ignoring:  # it has no ignored field
            forms = forms._replace(released=forms.released_ignoring)
        if first.forms.not_ignoring == first.forms.current:
            forms = forms._replace(not_ignoring=forms.current)
        return Entry(call, options, first._replace(forms=forms))

    def _number(self, name: str, first: Intent, with_take: Callable[[str], Forms]) -> Form:
        """
        Return the form with the first take that no earlier entry has. Entries that differ in a
        field such as `metadata` are not numbered, so the second is refused as a single call is.
        Their takes would otherwise depend on their order, and a reordered list would pay twice.
        """
        form: Form = getattr(first.forms, name)
        details = form.claim.details or {}
        group = (name, *((field, details[field]) for field in ambiguous_fields(first, details)))
        start = (*group, form.claim.key)
        while (*group, form.claim.key) in self._used:
            self._repeats[start] += 1
            form = getattr(with_take(_repeat_take(first.claim.take, self._repeats[start])), name)
        self._used.add((*group, form.claim.key))
        return form


def _has_failed(session: Session, attempt: Attempt, *, ask_sume: bool) -> Flow[bool]:
    """Whether the job is known to have failed. False for a running job or an unknown outcome."""
    action, claim = attempt.decision.action, attempt.decision.found
    if claim is None:
        statuses = {pruned.job_status for pruned in attempt.records.pruned.values()}
        return action is Action.PRICE and not statuses.isdisjoint(_FAILED)
    if action is not Action.RETURN or not claim.job_id:
        return False
    if claim.job_status in (*_FAILED, "completed"):
        return claim.job_status in _FAILED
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
