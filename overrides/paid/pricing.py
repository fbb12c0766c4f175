"""price ≤ cap, for routes where Sume does not enforce the cap."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from ..errors import APIError, AuthenticationError, SpendCapError
from ..jobs import routes
from ..money import read_micros, to_usd
from ..runtime.call import Call, dig
from ..session import Session
from ..transport.flow import Flow
from .prepare import Intent


class _NoPrice(Exception):
    """Says why."""


class Price(NamedTuple):
    #: What to reserve.
    micros: int
    #: The cap that Sume enforces, Sume's estimate, or neither: an unpriced call can cost more.
    basis: Literal["cap", "estimate", "unpriced"]


def check_price(session: Session, intent: Intent) -> Flow[Price]:
    """Give what to reserve, which is the estimate or else the cap, or refuse the call."""
    operation, cap = intent.request.operation, intent.cap_micros
    if operation.cap_in_body:
        return Price(cap, "cap")
    try:
        estimate = yield from _estimate(session, intent)
    except _NoPrice as why:
        if intent.allow_unpriced:
            return Price(cap, "unpriced")
        raise SpendCapError(
            f"{operation} was not sent, because there is no price to check against the cap of "
            f"${to_usd(cap)}: {why} To buy it at any price, pass allow_unpriced=True.",
            idempotency_key=intent.key,
        ) from why.__cause__
    if estimate > cap:
        refusal = SpendCapError(
            f"{operation} was not sent, because its estimate of ${to_usd(estimate)} is over the "
            f"cap of ${to_usd(cap)}. Ask for something cheaper, or raise the cap.",
            idempotency_key=intent.key,
        )
        refusal.estimate_usd = to_usd(estimate)
        raise refusal
    return Price(estimate, "estimate")


def _estimate(session: Session, intent: Intent) -> Flow[int]:
    fields = dict(intent.body) if isinstance(intent.body, Mapping) else {}
    model = fields.pop("model", None)
    if not model or "json" not in intent.request.headers["Content-Type"]:
        raise _NoPrice("Sume estimates only a JSON request that names a model.")
    call = Call(
        routes.ESTIMATE, body={"model": model, "input": fields}, timeout=intent.request.timeout
    )
    try:
        data = dig((yield from session.api.json(call)), "data")
    except APIError as error:
        # These two would stop the call itself, and have remedies of their own.
        if isinstance(error, AuthenticationError) or error.code == "media_unreadable":
            raise
        if error.retryable:  # there is a price, so not even `allow_unpriced` may pass it by
            raise SpendCapError(
                f"{intent.request.operation} was not sent, because its price cannot be checked "
                f"just now: {error}",
                idempotency_key=intent.key,
            ) from error
        raise _NoPrice(error) from error
    micros: int | None = dig(data, "usd_micros")
    if type(micros) is not int or micros < 0:
        micros = read_micros(dig(data, "usd"))
    if micros is None or dig(data, "currency") not in (None, "USD", "usd"):
        raise _NoPrice("Sume's estimate names no amount in dollars.")
    return micros
