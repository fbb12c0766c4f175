"""Finds the price of a call, from Sume's free estimate."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, TypeAlias

from ..errors import APIConnectionError, APIError, AuthenticationError, SpendCapError
from ..money import MAX_USD, MICROS, round_up_to_cent, to_micros
from ..runtime.call import Call, dig
from ..session import Session
from ..transport import routes
from ..transport.flow import Flow
from .catalog import read_catalog
from .prepare import Intent
from .rules import Price

Fetch: TypeAlias = Callable[[Call], Flow[Any]]


class _NoPriceError(Exception):
    """Sume has no price for the call. The message says why."""


def find_price(session: Session, intent: Intent, *, fetch: Fetch | None = None) -> Flow[Price]:
    """
    Give the price, whatever the cap is. Raises if the estimate is temporarily unavailable.

    Pass `fetch` to send the estimate requests yourself, for example to limit their rate.
    """
    if intent.request.operation.cap_in_body:
        return Price(intent.cap_micros, "cap")
    fields = dict(intent.body) if isinstance(intent.body, Mapping) else {}
    model = fields.pop("model", None)
    if "Content-Type" in intent.request.headers and not intent.request.is_json:
        return Price(intent.cap_micros, "unpriced", "Sume estimates only JSON requests.")
    # The catalog maps a slug, or a route with no model, to an id. But an id can have a slash too.
    catalog, catalog_error = None, None
    if not model or "/" in str(model):
        try:
            catalog = yield from read_catalog(session)
        except (APIError, APIConnectionError) as error:
            catalog_error = error
    if model:
        model_ids = [dig(catalog and catalog.find(str(model)), "id") or model]
    else:
        rows = catalog.for_route(intent.request.operation) if catalog else []
        model_ids = [row["id"] for row in rows]
    try:
        if not model_ids:
            raise _NoPriceError("It names no model, and Sume's catalog does not list its route.")
        estimates = []
        for model_id in model_ids:
            body = {"model": model_id, "input": fields}
            estimates.append((yield from _estimate(fetch or session.api.json, intent, body)))
    except _NoPriceError as reason:
        if catalog_error is None:
            return Price(intent.cap_micros, "unpriced", str(reason))
        _raise_if_temporary(intent, catalog_error)
        return Price(intent.cap_micros, "unpriced", f"The catalog cannot be read: {catalog_error}")
    return Price(round_up_to_cent(max(estimates)), "estimate")


def _estimate(fetch: Fetch, intent: Intent, body: dict[str, object]) -> Flow[int]:
    try:
        reply = yield from fetch(Call(routes.ESTIMATE, body=body, timeout=intent.request.timeout))
    except APIError as error:
        # These two would stop the paid call too, and their messages say what to do.
        if isinstance(error, AuthenticationError) or error.code == "media_unreadable":
            raise
        _raise_if_temporary(intent, error)
        raise _NoPriceError(error) from error
    data = dig(reply, "data")
    amounts = [_read_amount(dig(data, "usd_micros"), MICROS), _read_amount(dig(data, "usd"), 1)]
    micros = max((amount for amount in amounts if amount is not None), default=None)
    if micros is None or str(dig(data, "currency") or "USD").strip().upper() != "USD":
        raise _NoPriceError("Sume's estimate has no amount in dollars.")
    asked = _read_amount(dig(body, "input", "duration"), 1)
    priced = _read_amount(dig(data, "billing", "duration_seconds"), 1)
    if asked and priced and priced <= asked - MICROS:  # both are in millionths of a second
        raise _NoPriceError(
            f"Sume priced {priced / MICROS:g} s, and not the {asked / MICROS:g} s that were asked "
            "for. Ask for a duration that the model supports."
        )
    return micros


def _raise_if_temporary(intent: Intent, error: APIError | APIConnectionError) -> None:
    """A price may well exist, so `allow_unpriced` does not apply."""
    if error.retryable or (isinstance(error, APIError) and (error.status_code or 0) >= 500):
        raise SpendCapError(
            f"{intent.request.operation} was not sent, because its price cannot be checked just "
            f"now. Try again later. The cause: {error}",
            idempotency_key=intent.key,
            retryable=True,
            retry_after=error.retry_after,
        ) from error


def _read_amount(amount: object, units_per_dollar: int) -> int | None:
    """Return micros for a number or its text. A huge amount must not look like a missing one."""
    try:
        return to_micros(min(Decimal(str(amount)) / units_per_dollar, Decimal(MAX_USD)))
    except ArithmeticError:
        return None
