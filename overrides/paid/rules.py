"""
The money rules. `decide` is their one home: calls, quotes, batches and approvals all ask it.

    The ledger holds                          The call does
    another payer's claim, or other details   REFUSE
    another request under the same own key    REFUSE
    a receipt                                 RETURN it
    a claim that a live worker is sending     WAIT
    an open claim that must not be resent     LOOK for its job
    an open claim                             RESEND if the price allows it, else LOOK
    nothing, or a refused claim               BUY if the price allows it, else REFUSE

The last two rows give `PRICE` until they are told the price.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Literal, NamedTuple

from ..errors import (
    AmbiguousRepeatError,
    BudgetExceededError,
    IdempotencyConflictError,
    OutcomeUnknownError,
    ReplyLostError,
    SpendCapError,
    SumeError,
)
from ..jobs.handle import from_claim, is_receipt
from ..ledger.budgets import period_name
from ..ledger.records import (
    Claim,
    PrunedClaim,
    Records,
    budget_name,
    changed,
    has_own_key,
    later_key,
    tenant_of,
)
from ..money import round_up_to_cent, to_usd
from ..runtime.call import Operation
from .prepare import Form, Intent


class Price(NamedTuple):
    #: The estimate, rounded up to a cent as Sume bills it, or else the cap.
    micros: int
    #: Where `micros` comes from: a cap that Sume enforces, or Sume's estimate. For `unpriced` it is
    #: a cap that nobody enforces, so the call can cost more.
    basis: Literal["cap", "estimate", "unpriced"]
    #: Why there is no price, if the basis is `unpriced`.
    reason: str = ""


class Action(enum.Enum):
    RETURN = "it has been bought, so return its receipt"
    BUY = "claim its key and send it"
    RESEND = "it may have been bought, and sending its key again is safe"
    WAIT = "another worker is sending it"
    LOOK = "it may have been bought and must not be sent, so look for its job"
    REFUSE = "send nothing, and raise the error"
    PRICE = "find its price, and decide again"


class Decision(NamedTuple):
    action: Action
    #: The form of the call that the ledger holds, or else the current one.
    form: Form
    #: The claim that may have bought it. `None` if it is certain that there is none.
    found: Claim | None = None
    #: With `BUY` and `RESEND`: the claim to store before sending.
    to_store: Claim | None = None
    #: The price, if the decision needed one and it could be found.
    price: Price | None = None
    #: With `REFUSE`: why. With `LOOK`: why it is not resent, if its price is the reason.
    error: SumeError | None = None


def decide(
    intent: Intent, records: Records, price: Price | SumeError | None, key_step: int = 0
) -> Decision:
    """
    Say what a call must do. `price` is an error if Sume could not be asked for it. A new claim is
    sent with the call's key number `key_step`.
    """
    form, found = _find(intent, records)
    earlier = found or records.pruned.get(intent.key)
    if earlier and (error := _not_the_same(intent, form, earlier)):
        return Decision(Action.REFUSE, form, error=error)

    if found:
        operation = form.request.operation
        if found.state == "accepted":
            # Ledgers of format 1 recorded any 2xx reply as accepted.
            is_bought = found.job_id or is_receipt(operation, from_claim(found))
            return Decision(Action.RETURN if is_bought else Action.LOOK, form, found)
        if found.key in records.being_sent:
            return Decision(Action.WAIT, form, found)
        age = records.now - (found.open_since or records.now)
        # Sume may keep idempotency keys apart by API key, so a new API key must not resend.
        is_same_api_key = found.fingerprint == form.claim.fingerprint
        if not (operation.resendable and is_same_api_key and max(age, 0) < intent.resend_window):
            return Decision(Action.LOOK, form, found)

    if price is None:
        return Decision(Action.PRICE, form, found)
    if isinstance(price, SumeError):
        return Decision(Action.LOOK if found else Action.REFUSE, form, found, error=price)
    if error := cap_error(intent, price):
        return Decision(Action.LOOK if found else Action.REFUSE, form, found, None, price, error)
    if found:
        hold = max(found.hold_micros, round_up_to_cent(price.micros))
        return Decision(Action.RESEND, form, found, changed(found, hold_micros=hold), price)
    claim = new_claim(intent, records, price.micros, key_step)
    return Decision(Action.BUY, form, None, claim, price)


def new_claim(intent: Intent, records: Records, micros: int, key_step: int = 0) -> Claim:
    refused = records.claims.get(intent.key)
    dead_keys = refused.dead_keys if refused else 0
    return changed(
        intent.claim,
        sent_key=later_key(intent.key, max(key_step, dead_keys)),
        dead_keys=dead_keys,
        created_at=records.now,
        hold_micros=round_up_to_cent(micros),
        budget_periods=[period_name(budget, records.now) for budget in intent.budgets],
        unknown_fields=refused.unknown_fields if refused else {},
    )


def _find(intent: Intent, records: Records) -> tuple[Form, Claim | None]:
    """Return the form that has a claim, if there is one, and that claim."""
    claims = {key: claim for key, claim in records.claims.items() if claim.state != "refused"}
    for form in intent.forms if claims else ():
        claim = claims.get(form.claim.key)
        # A released form can have the key that a different entry of a batch has today.
        is_same_format = claim and (claim.details is None) == (form.claim.details is None)
        if claim and is_same_format and claim.digest == form.claim.digest:
            return form, claim
    return intent.forms.current, claims.get(intent.key)


def _not_the_same(intent: Intent, form: Form, earlier: Claim | PrunedClaim) -> SumeError | None:
    """Return the error if a call has the key of an earlier one, but may not be a repeat of it."""
    if fields := _other_payer(intent, earlier):
        return _ambiguous(
            fields,
            f"{form.request.operation} was not sent, because the same request was made for another "
            f"payer (its {' and '.join(fields)} differ). Put the tenant in the business id, as in "
            "business_id='acme/order-42'.",
        )
    ours, theirs = form.claim.details or {}, earlier.details or {}
    differing = [name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)]
    error = ambiguous_repeat_error(intent, differing)
    if isinstance(earlier, Claim) and (
        earlier.digest != form.claim.digest or (error and has_own_key(earlier))
    ):
        return IdempotencyConflictError(
            f"The key {earlier.key} was first used for another request to {earlier.route}, so "
            "nothing was sent. Repeat that request, or use a new key.",
            status_code=409,
            code="idempotency_conflict",
            job_id=earlier.job_id,
        )
    return error


def _other_payer(intent: Intent, earlier: Claim | PrunedClaim) -> list[str]:
    ours = {budget.name for budget in intent.budgets}
    theirs = set(map(budget_name, earlier.budget_periods))
    tenants = {tenant_of(intent.claim.tags), tenant_of(earlier.tags)} - {None}
    differs = {"budgets": ours - theirs and theirs - ours, "tags": len(tenants) > 1}
    return [name for name in differs if differs[name]]


def ambiguous_fields(intent: Intent, differing: Iterable[str]) -> list[str]:
    """Return the fields, of those that the key leaves out, in which a repeat must not differ."""
    # A business id or an own key says which order is meant, wherever its result is to be sent.
    names_its_order = intent.claim.business_id is not None or has_own_key(intent.claim)
    names = set(differing) - intent.ignored - {"mode", "wait_timeout_seconds"}
    return sorted(name for name in names if name == "metadata" or not names_its_order)


def ambiguous_repeat_error(intent: Intent, differing: Iterable[str]) -> AmbiguousRepeatError | None:
    """Return the error for a call that repeats another but for these fields, unless it may."""
    if not (fields := ambiguous_fields(intent, differing)):
        return None
    advice = f"or use a client with ignore_in_key={fields}"
    if set(fields) - {"metadata", "webhook_url"}:
        advice = (
            "and from now on pass a business_id, under which a URL may be signed again. With "
            "ignore_in_key, another file would get the same job too"
        )
    return _ambiguous(
        fields,
        f"{intent.request.operation} was not bought. The same request was made before with another "
        f"{' or '.join(fields)}, so this could be a retry or a new purchase. To buy it, pass a new "
        f"business_id= or take=. To get the first job, repeat the first call's values, {advice}.",
    )


def _ambiguous(fields: list[str], message: str) -> AmbiguousRepeatError:
    error = AmbiguousRepeatError(message)
    error.fields = tuple(fields)
    return error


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


class ConflictInDoubtError(IdempotencyConflictError, OutcomeUnknownError):
    """A 409 that an earlier send may have caused. That send may have been charged."""


class CapInDoubtError(SpendCapError, OutcomeUnknownError):
    """The cap stopped a resend. The earlier send may have been charged."""


class BudgetInDoubtError(BudgetExceededError, OutcomeUnknownError):
    """A budget stopped a resend. The earlier send may have been charged."""


def outcome_unknown_error(
    operation: Operation, claim: Claim, cause: SumeError, *, retryable: bool = False
) -> OutcomeUnknownError:
    """Return the error for a call that `cause` stopped while its claim is open."""
    message = (
        f"{operation} may have been bought, so its claim stays open and its budget stays reserved. "
        "Making the same call again is safe; a new take or key is not. If that does not help, "
        f"{how_to_resolve(claim)} The last error: "
    )
    # A conflict's own message advises a new key.
    message += f"409 {cause.code}." if isinstance(cause, IdempotencyConflictError) else str(cause)
    for kind in ConflictInDoubtError, CapInDoubtError, BudgetInDoubtError:
        if isinstance(cause, kind.__bases__[0]):
            error: OutcomeUnknownError = kind(message)
            vars(error).update(vars(cause), idempotency_key=claim.sent_key)
            return error
    return (ReplyLostError if retryable and operation.resendable else OutcomeUnknownError)(
        message,
        idempotency_key=claim.sent_key,
        job_id=cause.job_id,
        retryable=(retryable or cause.retryable) and operation.resendable,
        retry_after=cause.retry_after,
    )


def how_to_resolve(claim: Claim) -> str:
    import shlex

    command = f"sume-client ledger resolve {shlex.quote(claim.key)}"
    if claim.key.startswith("-"):  # it would be read as an option
        command = f"sume-client ledger resolve --key={shlex.quote(claim.key)}"
    return f"run `{command} --job JOB_ID` or `{command} --nothing-bought`."
