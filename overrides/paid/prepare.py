"""Turns a call's arguments into request bytes and an idempotency key. It does no I/O."""

from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

from ..errors import InputError, SpendCapError
from ..ledger.keys import make_key, read_own_key, request_digest
from ..ledger.records import Claim
from ..money import MAX_USD, to_micros
from ..runtime.call import CAP_FIELD, UNSET, Call, PaidOptions
from ..runtime.encoding import Encoded, canonical, encode, plain, whole_body
from ..session import Session
from ..transport.settings import read_name, read_seconds


class Intent(NamedTuple):
    """A paid call that is checked, encoded and has its key. It is bought at most once."""

    request: Encoded
    #: The body as it was given, for the estimate.
    body: object
    cap_micros: int
    allow_unpriced: bool
    #: The record that the ledger will hold for it.
    claim: Claim
    #: If `ignore_in_key` left fields out of the key: the claim that a client without that option
    #: makes for the same call.
    claim_with_all_fields: Claim | None = None

    @property
    def key(self) -> str:
        return self.claim.key


def prepare(session: Session, call: Call, options: PaidOptions) -> Intent:
    """Check everything that can be checked without I/O, and make the key."""
    cap_micros = read_cap(options.cap)
    business_id, take = _read_options(session, call, options)
    body = whole_body(call)
    if isinstance(body, Mapping) and body.get(CAP_FIELD, UNSET) is not UNSET:
        raise SpendCapError(f"Pass the cap as the argument {CAP_FIELD}=, and not inside the body.")
    cap = float(options.cap) if isinstance(options.cap, Decimal) else options.cap
    cap_field = {CAP_FIELD: cap} if call.operation.cap_in_body else None
    call = call._replace(body=body, extra_body=cap_field)
    request = encode(call)

    def identify(hashed: Encoded) -> tuple[str, str]:
        digest = request_digest(hashed, business_id, take)
        if options.idempotency_key is None:
            return make_key(business_id, digest), digest
        return read_own_key(options.idempotency_key), digest

    key, digest = identify(request)
    model = body.get("model") if isinstance(body, Mapping) else None
    claim = Claim(
        key=key,
        sent_key=key,
        digest=digest,
        route=f"{request.operation.method} {request.path}",
        business_id=business_id,
        take=take,
        fingerprint=session.api.fingerprint,
        model=plain(model) if isinstance(model, str) else None,
        tags=dict(session.tags),
    )
    if session.ignore_in_key and (content := _without_ignored_fields(session, call, request)):
        key, digest = identify(request._replace(content=content))
        shorter = replace(claim, key=key, sent_key=key, digest=digest)
        return Intent(request, body, cap_micros, options.allow_unpriced, shorter, claim)
    return Intent(request, body, cap_micros, options.allow_unpriced, claim)


def read_cap(cap: object) -> int:
    """Return the cap in micros, which are millionths of a dollar."""
    micros = to_micros(cap)
    if not micros or float(cap) == 0:  # type: ignore[arg-type]
        raise SpendCapError(
            f"A paid call needs {CAP_FIELD}=, the most it may cost: an int, float or Decimal "
            f"above 0 and up to {MAX_USD:,}, not {cap!r}. Nothing was sent."
        )
    return micros


def _read_options(session: Session, call: Call, options: PaidOptions) -> tuple[str | None, str]:
    """Return the business id and the take, a label that makes an identical call a new purchase."""
    business_id = options.business_id
    if business_id is not None:
        business_id = read_name(business_id, "business_id")
    elif session.ledger.budget_micros is not None:
        raise InputError("The client has a budget_usd, so a paid call needs a business_id=.")
    if not isinstance(options.allow_unpriced, bool):
        raise InputError(f"allow_unpriced must be True or False, not {options.allow_unpriced!r}.")
    if call.timeout is not None:
        read_seconds(call.timeout, "timeout")
    take = read_name(options.take, "take")
    if options.idempotency_key is not None and take != "0":
        raise InputError("A take cannot change your own idempotency_key. Pass one or the other.")
    return business_id, take


def _without_ignored_fields(session: Session, call: Call, request: Encoded) -> bytes | None:
    """Return the bytes to hash instead of the request's, if its JSON body has a field to ignore."""
    if not request.is_json:
        return None
    fields = plain(whole_body(call))
    if not isinstance(fields, dict) or session.ignore_in_key.isdisjoint(fields):
        return None
    return canonical({k: v for k, v in fields.items() if k not in session.ignore_in_key})
