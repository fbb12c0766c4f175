"""Finds the price of a call. If Sume does not enforce the cap, it checks the price against it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, Literal, NamedTuple, TypeAlias

from ..errors import APIConnectionError, APIError, AuthenticationError, SpendCapError
from ..jobs import routes
from ..money import MAX_USD, MICROS, to_micros, to_usd
from ..runtime.call import Call, dig
from ..session import Session
from ..transport.flow import Flow
from .catalog import read_catalog
from .prepare import Intent

Fetch: TypeAlias = Callable[[Call], Flow[Any]]


class Price(NamedTuple):
    #: What to reserve: the estimate, or else the cap.
    micros: int
    #: Where `micros` comes from: a cap that Sume enforces, or Sume's estimate. For `unpriced` it is
    #: a cap that nobody enforces, so the call can cost more.
    basis: Literal["cap", "estimate", "unpriced"]
    #: Why there is no price, if the basis is `unpriced`.
    reason: str = ""


class _NoPriceError(Exception):
    """Sume has no price for the call. The message says why."""


def check_price(session: Session, intent: Intent) -> Flow[Price]:
    """Give the price, or raise `SpendCapError` if the call may cost more than its cap."""
    price = yield from find_price(session, intent)
    if error := cap_error(intent, price):
        raise error
    return price


def find_price(session: Session, intent: Intent, *, fetch: Fetch | None = None) -> Flow[Price]:
    """
    Give the price, whatever the cap is. Raises if the estimate is temporarily unavailable.

    Pass `fetch` to send the estimate requests yourself, for example to limit their rate.
    """
    if intent.request.operation.cap_in_body:
        return Price(intent.cap_micros, "cap")
    fields = dict(intent.body) if isinstance(intent.body, Mapping) else {}
    model = fields.pop("model", None)
    try:
        if "Content-Type" in intent.request.headers and not intent.request.is_json:
            raise _NoPriceError("Sume estimates only JSON requests.")
        estimates = []
        for model_id in (yield from _model_ids(session, intent, model)):
            body = {"model": model_id, "input": fields}
            estimates.append((yield from _estimate(fetch or session.api.json, intent, body)))
    except _NoPriceError as reason:
        return Price(intent.cap_micros, "unpriced", str(reason))
    return Price(max(estimates), "estimate")


def cap_error(intent: Intent, price: Price) -> SpendCapError | None:
    """Return the error that stops a call at this price, if there is one."""
    operation = intent.request.operation
    if price.basis == "unpriced" and not intent.allow_unpriced:
        return SpendCapError(
            f"{operation} was not sent, because there is no price to check against the cap of "
            f"${to_usd(intent.cap_micros)}: {price.reason} allow_unpriced=True buys it at any "
            "price, even one above the cap.",
            idempotency_key=intent.key,
        )
    if price.micros <= intent.cap_micros:
        return None
    error = SpendCapError(
        f"{operation} was not sent, because its estimate of ${to_usd(price.micros)} is over the "
        f"cap of ${to_usd(intent.cap_micros)}. Ask for something cheaper, or raise the cap.",
        idempotency_key=intent.key,
    )
    error.estimate_usd = to_usd(price.micros)
    return error


def _model_ids(session: Session, intent: Intent, model: object) -> Flow[list[object]]:
    """Give the ids to estimate. The catalog maps a slug, or a route with no model, to an id."""
    if model and "/" not in str(model):
        return [model]
    try:
        catalog = yield from read_catalog(session)
    except (APIError, APIConnectionError) as error:
        if model:  # an id can have a slash too
            return [model]
        raise _NoPriceError(
            "It names no model, and the catalog that prices such routes cannot be read. Try again "
            f"later. The cause: {error}"
        ) from error
    if model:
        return [dig(catalog.find(str(model)), "id") or model]
    if rows := catalog.for_route(intent.request.operation):
        return [row["id"] for row in rows]
    raise _NoPriceError("It names no model, and Sume's catalog does not list its route.")


def _estimate(fetch: Fetch, intent: Intent, body: dict[str, object]) -> Flow[int]:
    try:
        reply = yield from fetch(Call(routes.ESTIMATE, body=body, timeout=intent.request.timeout))
    except APIError as error:
        # These two would stop the paid call too, and their messages say what to do.
        if isinstance(error, AuthenticationError) or error.code == "media_unreadable":
            raise
        if error.retryable:  # a price exists, so `allow_unpriced` does not apply
            raise SpendCapError(
                f"{intent.request.operation} was not sent, because its price cannot be checked "
                f"just now: {error}",
                idempotency_key=intent.key,
            ) from error
        raise _NoPriceError(error) from error
    data = dig(reply, "data")
    amounts = [_read_amount(dig(data, "usd_micros"), MICROS), _read_amount(dig(data, "usd"), 1)]
    micros = max((amount for amount in amounts if amount is not None), default=None)
    if micros is None or str(dig(data, "currency") or "USD").strip().upper() != "USD":
        raise _NoPriceError("Sume's estimate has no amount in dollars.")
    return micros


def _read_amount(amount: object, units_per_dollar: int) -> int | None:
    """Return micros for a number or its text. A huge amount must not look like a missing one."""
    try:
        return to_micros(min(Decimal(str(amount)) / units_per_dollar, Decimal(MAX_USD)))
    except ArithmeticError:
        return None
