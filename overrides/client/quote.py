"""What a call or a batch would cost. Nothing here buys or claims anything."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import httpx

from ..errors import (
    APIConnectionError,
    APIError,
    AuthenticationError,
    BadRequestError,
    IdempotencyConflictError,
    InputError,
    LedgerError,
    SpendCapError,
)
from ..ledger.records import Claim
from ..money import to_usd
from ..paid.catalog import read_catalog
from ..paid.prepare import Intent
from ..paid.pricing import find_price
from ..paid.recovery import is_claims_job, search
from ..paid.rules import Action, Decision, Price, decide, how_to_resolve
from ..runtime.call import CAP_FIELD, Call
from ..runtime.encoding import canonical, plain
from ..runtime.public import public
from ..session import Session
from ..transport.flow import Flow, Sleep, block
from ..transport.poll_allowance import read_rate_limit
from .batch_entries import Attempt, Entries

if TYPE_CHECKING:
    from .checks import ValueChecker

Basis = Literal["estimate", "cap", "unpriced"]
_NO_PRICE = Price(0, "unpriced")


@public()
@dataclass(frozen=True, kw_only=True)
class Quote:
    """What one call would cost if you made it now."""

    #: 0 if it is already paid for. `None` if there is no price.
    usd: Decimal | None
    #: Whether `usd` is Sume's estimate, or the cap that Sume enforces, or there is no price.
    basis: Basis
    #: It was bought before, so making it again is free.
    already_paid: bool
    #: What looks wrong. A problem with one argument starts with that argument's name.
    problems: list[str]
    #: The entry's position in a batch, from 0.
    index: int
    #: The entry as you gave it, or the arguments of a single call.
    entry: Mapping[str, Any] = field(repr=False)


@public()
@dataclass(frozen=True, kw_only=True)
class BatchQuote:
    """What a batch would cost if you ran it now."""

    #: What the batch would buy. An entry that is allowed to have no price counts as its cap.
    total_usd: Decimal
    #: The problems of all items. Each starts with its entry's index.
    problems: list[str]
    #: One quote for each entry, in order.
    items: list[Quote] = field(repr=False)


@dataclass
class _Draft:
    """A quote while it is being worked out."""

    index: int
    given: Any
    #: What is wrong, by field. The field is "" for the call as a whole.
    problems: dict[str, str] = field(default_factory=dict)
    price: Price = _NO_PRICE
    is_paid: bool = False
    would_be_sent: bool = False

    def note(self, intent: Intent, decision: Decision) -> None:
        """Take over the decision about a call that is not known to be paid for."""
        action, claim, error = decision.action, decision.found, decision.error
        self.would_be_sent = action in (Action.BUY, Action.RESEND, Action.WAIT)
        if price := decision.price or (claim and Price(claim.hold_micros, _basis(intent))):
            self.price = price
        if error and decision.price:
            self.problems |= _price_problem(intent, decision.price, self.problems)
        elif isinstance(error, IdempotencyConflictError):
            self.problems["idempotency_key"] = "It was first used for another request."
        elif error:
            self.problems[""] = str(error)
        elif claim and action is Action.LOOK:
            self.problems[""] = (
                "An earlier send may have been bought, so it will not be sent again. Check "
                f"Sume's dashboard, then {how_to_resolve(claim)}"
            )

    def to_quote(self) -> Quote:
        # Sume has already accepted a call that is paid for, so today's rules do not matter.
        problems = {} if self.is_paid else self.problems
        return Quote(
            usd=None if self.price.basis == "unpriced" else to_usd(self.price.micros),
            basis=self.price.basis,
            already_paid=self.is_paid,
            problems=[f"{name}: {text}" if name else text for name, text in problems.items()],
            index=self.index,
            entry=self.given,
        )


def quote_batch(entries: Entries, *, follow_retries: bool = True) -> Flow[BatchQuote]:
    """A single call is a batch of one, but a batch's retries are not its own."""

    def load_checker() -> "ValueChecker":
        from .checks import ValueChecker  # this blocks, to import pydantic and read the schemas

        return ValueChecker(entries.method.name)

    checker = yield from block(load_checker)
    drafts = [_Draft(index, given) for index, given in enumerate(entries.given)]
    read = list(map(entries.read, entries.given))
    found = yield from entries.find_attempts(read, follow_retries=follow_retries)
    attempts = []
    for draft, attempt in zip(drafts, found, strict=True):
        if isinstance(attempt, LedgerError | AuthenticationError):
            raise attempt  # without the ledger or Sume, the total would be a guess
        if isinstance(draft.given, Mapping):
            draft.problems = checker.check_arguments({**entries.shared, **draft.given})
        if isinstance(attempt, Attempt):
            attempts.append((draft, attempt))
        elif isinstance(attempt, InputError | SpendCapError):  # the checker may have said why
            draft.problems = draft.problems or {"": str(attempt)}
        else:
            draft.problems[""] = str(attempt)
    yield from _price(entries.session, checker, attempts)
    items = [draft.to_quote() for draft in drafts]
    return BatchQuote(
        total_usd=to_usd(sum(draft.price.micros for draft in drafts if draft.would_be_sent)),
        problems=[f"entry {item.index}: {text}" for item in items for text in item.problems],
        items=items,
    )


def _price(
    session: Session, checker: "ValueChecker", attempts: list[tuple[_Draft, Attempt]]
) -> Flow[None]:
    """Ask the money rules what each call would do, as the call itself does."""
    decided = {draft.index: at.decision for draft, at in attempts}
    claims = [each.found for each in decided.values() if each.found and not each.found.job_id]
    jobs = {}
    with suppress(APIError, APIConnectionError):  # the job list may show a lost reply's job
        jobs = yield from search(session, claims)

    to_price = []
    for draft, attempt in attempts:
        decision = decided[draft.index]
        claim, job = decision.found, jobs.get(decision.form.claim.key)
        if decision.action is Action.RETURN or (claim and job and is_claims_job(claim, job)):
            draft.is_paid, draft.price = True, Price(0, _basis(attempt.intent))
        elif decision.action is Action.PRICE:
            to_price.append((draft, attempt))
        else:
            draft.note(attempt.intent, decision)
    if not to_price:
        return

    intents, catalog = [attempt.intent for _, attempt in to_price], None
    if not intents[0].request.operation.cap_in_body:
        with suppress(APIError, APIConnectionError):  # the estimate does not need it
            catalog = yield from read_catalog(session)
    prices = yield from _find_prices(session, intents)
    bought: dict[str, Claim] = {}
    for (draft, (intent, records)), price in zip(to_price, prices, strict=True):
        for name, text in checker.check_model(catalog, intent).items() if catalog else ():
            draft.problems.setdefault(name, text)
        if intent.key in bought:  # by an earlier entry, from which this one must differ
            records = records._replace(claims={**records.claims, intent.key: bought[intent.key]})
        decision = decide(intent, records, price)
        if decision.to_store:
            bought[intent.key] = decision.to_store
        draft.note(intent, decision)


def _basis(intent: Intent) -> Basis:
    return "cap" if intent.request.operation.cap_in_body else "estimate"


def _price_problem(intent: Intent, price: Price, others: Mapping[str, str]) -> dict[str, str]:
    if price.basis == "estimate":
        return {
            CAP_FIELD: f"The estimate of ${to_usd(price.micros)} is over the cap of "
            f"${to_usd(intent.cap_micros)}. Ask for something cheaper, or raise the cap."
        }
    if "model" in others:  # which is why there is no price
        return {}
    return {
        "": f"There is no price to check against the cap. {price.reason} allow_unpriced=True buys "
        "it at any price."
    }


#: Sume's lowest known limit is 120 writes a minute, and an estimate is a write.
DEFAULT_LIMIT, WINDOW_SECONDS = 120, 60.0
#: The part of the limit that quotes leave unused, for the application's paid calls.
RESERVE = 0.1


class Pacer:
    """Counts estimates against the default limit, or against the latest `ratelimit-*` headers."""

    def __init__(self) -> None:
        self._limit: float = DEFAULT_LIMIT
        self._remaining = self._resets_at = 0.0

    def fetch(self, session: Session, call: Call) -> Flow[Any]:
        """Wait for room and send. `Api.fetch` retries a 429 after its `Retry-After`."""
        while (now := time.monotonic()) < self._resets_at and self._is_used_up():
            yield Sleep(self._resets_at - now)  # other quotes may take the room meanwhile
        if now >= self._resets_at:
            self._remaining, self._resets_at = self._limit, now + WINDOW_SECONDS
        self._remaining -= 1  # an error reply uses the limit too, and its headers are not seen
        return (yield from session.api.fetch(call, self._read_reply))

    def _is_used_up(self) -> bool:
        return self._remaining <= int(self._limit * RESERVE)

    def _read_reply(self, response: httpx.Response) -> Any:
        limit, remaining, reset = read_rate_limit(response.headers)
        if limit and remaining is not None and reset is not None:
            self._limit, self._remaining = limit, remaining
            self._resets_at = time.monotonic() + min(reset, WINDOW_SECONDS)
        return response.json()


def _find_prices(
    session: Session, intents: Sequence[Intent]
) -> Flow[list[Price | BadRequestError]]:
    """
    Give the price of each intent, or the error if Sume cannot read its media.

    Requests that differ only in their prompt form a group. If the shortest and the longest prompt
    have the same price, the prompt does not affect it, and the rest of the group is not asked.
    """
    fetch = partial(session.shared(Pacer).fetch, session)
    answers: dict[object, Price | BadRequestError] = {}

    def ask(intent: Intent) -> Flow[Price | BadRequestError]:
        if _request(intent) not in answers:
            try:
                answers[_request(intent)] = yield from find_price(session, intent, fetch=fetch)
            except BadRequestError as error:
                answers[_request(intent)] = error
        return answers[_request(intent)]

    groups: defaultdict[object, list[Intent]] = defaultdict(list)
    for intent in intents:
        groups[_without_prompt(intent)].append(intent)
    for group in groups.values():
        group.sort(key=lambda intent: len(intent.request.content))
        shortest, longest = (yield from ask(group[0])), (yield from ask(group[-1]))
        for intent in group:
            if _estimate_of(shortest) == _estimate_of(longest):
                answers[_request(intent)] = shortest
            else:
                yield from ask(intent)
    return [_at_own_cap(answers[_request(intent)], intent) for intent in intents]


def _request(intent: Intent) -> object:
    return intent.request.path, intent.request.content


def _without_prompt(intent: Intent) -> object:
    if not (intent.request.is_json and isinstance(intent.body, Mapping)):
        return _request(intent)
    fields = plain(intent.body)
    return intent.request.path, canonical(fields | {"prompt": "prompt" in fields})


def _estimate_of(answer: Price | BadRequestError) -> object:
    if isinstance(answer, BadRequestError):
        return answer.code
    return answer.micros if answer.basis == "estimate" else answer.basis


def _at_own_cap(answer: Price | BadRequestError, intent: Intent) -> Price | BadRequestError:
    """A price that is not an estimate is the cap, and entries can have different caps."""
    if isinstance(answer, Price) and answer.basis != "estimate":
        return answer._replace(micros=intent.cap_micros)
    return answer
