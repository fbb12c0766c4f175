"""What a call or a batch would cost. Nothing here buys or claims anything."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from ..errors import APIConnectionError, APIError, InputError, LedgerError, SpendCapError, SumeError
from ..ledger.records import Claim
from ..money import to_usd
from ..paid.catalog import read_catalog
from ..paid.prepare import Intent
from ..paid.pricing import Price, cap_error
from ..paid.recovery import is_claims_job, search
from ..paid.send_errors import how_to_resolve
from ..paid.sender import resend_window
from ..runtime.call import CAP_FIELD
from ..runtime.public import public
from ..session import Session
from ..transport.flow import Flow, block
from .batch_entries import (
    Attempt,
    Entry,
    EntryReader,
    find_attempt,
    find_attempts,
    list_entries,
    merge_arguments,
    read_retry_failed,
)
from .quote_prices import find_prices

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
    entry: Mapping[str, Any]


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


def quote(
    session: Session, method: Callable[..., Any], arguments: Mapping[str, Any]
) -> Flow[Quote]:
    quoter = yield from block(lambda: _Quoter(session, method))
    draft = _Draft(0, arguments)
    if entry := quoter.read(draft, {}):
        attempt = yield from find_attempt(quoter.session, entry.intent)
        yield from quoter.price([(draft, attempt)])
    return draft.to_quote()


def quote_batch(
    session: Session,
    method: Callable[..., Any],
    entries: Iterable[Mapping[str, Any]],
    shared: Mapping[str, Any],
    retry_failed: bool,
) -> Flow[BatchQuote]:
    read_retry_failed(retry_failed)
    quoter = yield from block(lambda: _Quoter(session, method))
    drafts = [_Draft(index, given) for index, given in enumerate(list_entries(entries))]
    readable = [(draft, entry) for draft in drafts if (entry := quoter.read(draft, shared))]
    found = yield from find_attempts(
        quoter.session, [entry for _, entry in readable], retry_failed=retry_failed
    )
    attempts = []
    for (draft, _), attempt in zip(readable, found, strict=True):
        if isinstance(attempt, LedgerError):
            raise attempt  # without the ledger, the total would be a guess
        if isinstance(attempt, SumeError):
            draft.problems[""] = str(attempt)
        else:
            attempts.append((draft, attempt))
    yield from quoter.price(attempts)
    items = [draft.to_quote() for draft in drafts]
    return BatchQuote(
        total_usd=to_usd(sum(draft.price.micros for draft in drafts if draft.would_be_sent)),
        problems=[f"entry {item.index}: {text}" for item in items for text in item.problems],
        items=items,
    )


class _Quoter:
    """Builds quotes. Creating the first one blocks, to import pydantic and read the schemas."""

    def __init__(self, session: Session, method: Callable[..., Any]) -> None:
        from .checks import ValueChecker

        self._reader = EntryReader(session, method)
        self._checker = ValueChecker(self._reader.method.name)
        self.session = self._reader.session

    def read(self, draft: _Draft, shared: Mapping[str, Any]) -> Entry | None:
        """Check an entry's arguments. Return `None` if no request can be built from them."""
        try:
            arguments = merge_arguments(shared, draft.given)
            draft.problems = self._checker.check_arguments(arguments)
            return self._reader.read(arguments)
        except (InputError, SpendCapError) as error:
            draft.problems = draft.problems or {"": str(error)}
            return None

    def price(self, attempts: list[tuple[_Draft, Attempt]]) -> Flow[None]:
        new, in_doubt = [], []
        for draft, attempt in attempts:
            intent, claim = attempt
            if claim is None:
                new.append((draft, intent))
            elif attempt.is_conflict:
                draft.problems["idempotency_key"] = "It was first used for another request."
            elif attempt.is_paid:
                draft.is_paid, draft.price = True, Price(0, _basis(intent))
            else:
                in_doubt.append((draft, intent, claim))
        if new:
            yield from self._price_new(new)
        if in_doubt:
            yield from self._price_in_doubt(in_doubt)

    def _price_new(self, new: list[tuple[_Draft, Intent]]) -> Flow[None]:
        intents = [intent for _, intent in new]
        catalog = None
        if not intents[0].request.operation.cap_in_body:
            with suppress(APIError, APIConnectionError):  # the estimate does not need it
                catalog = yield from read_catalog(self.session)
        prices = yield from find_prices(self.session, intents)
        for (draft, intent), price in zip(new, prices, strict=True):
            for name, text in self._checker.check_model(catalog, intent).items() if catalog else ():
                draft.problems.setdefault(name, text)
            if isinstance(price, SumeError):
                draft.problems[""] = str(price)
                continue
            draft.price, draft.would_be_sent = price, not cap_error(intent, price)
            if not draft.would_be_sent:
                draft.problems |= _price_problem(intent, price, draft.problems)

    def _price_in_doubt(self, in_doubt: list[tuple[_Draft, Intent, Claim]]) -> Flow[None]:
        """Price calls that were sent with an unknown outcome. The job list may show their jobs."""
        session, jobs = self.session, {}
        with suppress(APIError, APIConnectionError):
            jobs = yield from search(session, [claim for _, _, claim in in_doubt])
        now = yield from session.use_ledger(lambda ledger: ledger.now())
        for draft, intent, claim in in_doubt:
            if claim.key in jobs and is_claims_job(claim, jobs[claim.key]):
                draft.is_paid, draft.price = True, Price(0, _basis(intent))
                continue
            draft.price = Price(claim.hold_micros, _basis(intent))
            draft.would_be_sent = _is_safe_to_resend(session, intent, claim, now)
            if not draft.would_be_sent:
                draft.problems[""] = (
                    "An earlier send may have been bought, so it will not be sent again. Check "
                    f"Sume's dashboard, then {how_to_resolve(claim)}"
                )


def _is_safe_to_resend(session: Session, intent: Intent, claim: Claim, now: float) -> bool:
    timeout = session.api.total_timeout(intent.request.timeout)
    return (
        intent.request.operation.resendable
        and claim.fingerprint == intent.claim.fingerprint
        and now - (claim.open_since or now) < resend_window(session.ledger.key_retention, timeout)
    )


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
