"""arguments → canonical bytes → key. All that can be refused without any I/O is refused here."""

from __future__ import annotations

from collections.abc import Mapping
from decimal import Decimal
from typing import NamedTuple

from ..errors import InputError, SpendCapError
from ..ledger.keys import make_key, read_own_key, request_digest
from ..ledger.records import Claim
from ..money import MAX_USD, to_micros
from ..runtime.call import CAP_FIELD, UNSET, Call, PaidOptions
from ..runtime.encoding import Encoded, encode, whole_body
from ..session import Session
from ..transport.settings import read_name, read_seconds


class Intent(NamedTuple):
    """One thing to buy, at most once."""

    request: Encoded
    #: The body as it was given, for the estimate.
    body: object
    cap_micros: int
    allow_unpriced: bool
    #: What the ledger will hold for it.
    claim: Claim

    @property
    def key(self) -> str:
        return self.claim.key


def prepare(session: Session, call: Call, terms: PaidOptions) -> Intent:
    cap_micros = read_cap(terms.cap)
    business_id = None if terms.business_id is None else read_name(terms.business_id, "business_id")
    if business_id is None and session.ledger.budget_micros is not None:
        raise InputError("The client has a budget_usd, so a paid call needs a business_id=.")
    if not isinstance(terms.allow_unpriced, bool):
        raise InputError(f"allow_unpriced must be True or False, not {terms.allow_unpriced!r}.")
    if call.timeout is not None:
        read_seconds(call.timeout, "timeout")
    take = read_name(terms.take, "take")

    body = whole_body(call)
    if isinstance(body, Mapping) and body.get(CAP_FIELD, UNSET) is not UNSET:
        raise SpendCapError(f"Pass the cap as the argument {CAP_FIELD}=, and not inside the body.")
    cap = float(terms.cap) if isinstance(terms.cap, Decimal) else terms.cap
    cap_field = {CAP_FIELD: cap} if call.operation.cap_in_body else None
    request = encode(call._replace(body=body, extra_body=cap_field))

    digest = request_digest(request, business_id, take)
    if terms.idempotency_key is None:
        key = make_key(business_id, digest)
    elif take == "0":
        key = read_own_key(terms.idempotency_key)
    else:
        raise InputError("A take cannot change your own idempotency_key. Pass one or the other.")
    claim = Claim(
        key=key,
        sent_key=key,
        digest=digest,
        route=f"{request.operation.method} {request.path}",
        business_id=business_id,
        take=take,
        fingerprint=session.api.fingerprint,
    )
    return Intent(request, body, cap_micros, terms.allow_unpriced, claim)


def read_cap(cap: object) -> int:
    """Return the cap in micros."""
    micros = to_micros(cap)
    if not micros or float(cap) == 0:  # type: ignore[arg-type]
        raise SpendCapError(
            f"A paid call needs {CAP_FIELD}=, the most it may cost: an int, float or Decimal "
            f"above 0 and up to {MAX_USD:,}, not {cap!r}. Nothing was sent."
        )
    return micros
