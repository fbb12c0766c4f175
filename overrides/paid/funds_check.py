"""Checks whether a refusal for lack of money is still true, or is only stored under the key."""

from __future__ import annotations

from datetime import UTC, datetime

from ..errors import APIConnectionError, APIError, SpendLimitError
from ..jobs import routes
from ..money import read_micros
from ..runtime.call import Call, dig
from ..session import Session
from ..transport.flow import Flow


def is_out_of_date(session: Session, refusal: APIError) -> Flow[bool]:
    """It needs evidence, because moving on from a key that still works could buy the call twice."""
    if isinstance(refusal, SpendLimitError):
        try:
            return datetime.fromisoformat(refusal.details["resets_at"]) <= datetime.now(UTC)
        except (KeyError, TypeError, ValueError):
            return False
    required = read_micros(refusal.details.get("required_usd"))
    if not required:
        return False
    try:
        reply = yield from session.api.json(Call(routes.BALANCE))
    except (APIError, APIConnectionError):
        return False
    balance = dig(reply, "data", "balance_usd_micros")
    return type(balance) is int and balance >= required
