"""
The only way that a paid call reaches Sume. Read `_Purchase.attempt` first.

Every send, and every resend, claims its key in the ledger first and reports back afterwards. So
wherever a worker is killed, the ledger shows whether something may have been bought.
"""

from __future__ import annotations

import json
import time
from dataclasses import replace
from typing import TYPE_CHECKING

import httpx

from ..errors import (
    IdempotencyConflictError,
    InsufficientFundsError,
    LedgerError,
    QueueFullError,
    SpendLimitError,
    SumeError,
)
from ..jobs.handle import JobHandle, from_claim, from_reply, is_receipt, read_receipt
from ..ledger.keys import has_own_key, later_key
from ..ledger.records import Claim
from ..ledger.state_machine import ClaimDecision, ClaimResult
from ..runtime.lazy import LazyModule
from ..session import Session
from ..transport.api import Retries, logger
from ..transport.failures import SendFailure, unreadable
from ..transport.flow import Flow, Sleep, queue
from .prepare import Intent
from .sender import Sender

if TYPE_CHECKING:
    from . import budget_check, funds_check, pricing, recovery, send_errors
else:  # Not every call needs these, and a program starts faster without them.
    budget_check = LazyModule(f"{__package__}.budget_check")
    funds_check = LazyModule(f"{__package__}.funds_check")
    pricing = LazyModule(f"{__package__}.pricing")
    recovery = LazyModule(f"{__package__}.recovery")
    send_errors = LazyModule(f"{__package__}.send_errors")

#: How many idempotency keys one call may try. When Sume stores a refusal under a key, that key
#: cannot be used again.
KEYS = 8


class _KeyHoldsRefusalError(Exception):
    """
    The 409 was caused by an earlier send that Sume refused, so it is safe to try the next key.
    """

    def __init__(self, conflict: SumeError) -> None:
        self.conflict = conflict


def buy(
    session: Session, intent: Intent, *, hold_micros: int | None = None, wait_for_room: bool = True
) -> Flow[JobHandle]:
    """
    Buy a prepared call, unless it has been bought already.

    Pass `hold_micros` if you have checked the price yourself. With `wait_for_room=False`, a full
    queue at Sume raises at once.
    """
    if earlier := intent.claim_with_all_fields:
        found = yield from recovery.find_claim(session, intent)
        if found and found.digest == earlier.digest:  # claimed before `ignore_in_key` was on
            as_before = intent._replace(claim=earlier, claim_with_all_fields=None)
            handle = yield from buy(session, as_before, wait_for_room=wait_for_room)
            yield from recovery.adopt_earlier_key(session, intent, handle)
            return handle

    purchase = _Purchase(session, intent, hold_micros, wait_for_room)
    # Always start at the first key, so that a worker with an empty ledger finds the key that paid.
    step, refusals = 0, 0
    while True:
        try:
            return (yield from purchase.run(later_key(intent.claim.sent_key, step)))
        except _KeyHoldsRefusalError as stored:
            step, refusals = step + 1, 0
            if step == KEYS:
                raise stored.conflict from None
        except (InsufficientFundsError, SpendLimitError) as refusal:
            if session.ignore_in_key:
                yield from funds_check.remember_refusal(session, purchase.claim)
            # After one outdated refusal, resend with the same key. A second one shows that Sume has
            # stored the refusal, so move to the next key.
            step, refusals = (step + 1, 0) if refusals else (step, 1)
            has_key = step < (1 if has_own_key(intent.claim) else KEYS)
            if not (has_key and (yield from funds_check.is_out_of_date(session, refusal))):
                raise


class _Purchase:
    def __init__(
        self, session: Session, intent: Intent, hold_micros: int | None, wait_for_room: bool
    ) -> None:
        self._session = session
        self._intent = intent
        self._operation = intent.request.operation
        self._hold = intent.cap_micros if self._operation.cap_in_body else hold_micros
        self._wait_for_room = wait_for_room
        self._retries = Retries(session.api.max_retries)
        self._checked_budgets: set[str] = set()
        self._sender = Sender(session, intent.request)

    @property
    def claim(self) -> Claim:
        return self._sender.claim

    def run(self, key: str) -> Flow[JobHandle]:
        """Make attempts under one key until there is a receipt or a final error."""
        wanted = self._intent.claim
        if key != wanted.sent_key:
            wanted = replace(wanted, sent_key=key)
        self._sender.claim = wanted
        try:
            while True:
                # An async call waits for its turn here, before it holds a claim.
                outcome = yield from queue(self.attempt(wanted), "paid")
                if isinstance(outcome, JobHandle):
                    return outcome
                if isinstance(outcome, SendFailure):
                    yield Sleep(self._pause_before_retry(outcome))
                elif handle := (yield from self._when_not_sent(outcome)):
                    return handle
        except SumeError as error:
            claim = self._sender.claim
            error.idempotency_key = error.idempotency_key or claim.sent_key
            if self._sender.may_be_bought and isinstance(error, LedgerError):
                raise send_errors.outcome_unknown_error(self._operation, claim, error) from error
            raise

    def attempt(self, wanted: Claim) -> Flow[JobHandle | SendFailure | ClaimResult]:
        """The steps of a prepared call. It gives a receipt, or the reason why there is none."""
        session, sender = self._session, self._sender

        if self._hold is None:
            # Look up. A call that is in the ledger already needs no price.
            result = yield from sender.try_claim(wanted, hold_micros=None)
            if result.decision is ClaimDecision.UNPRICED:
                # Price, and compare the price with the cap.
                self._hold = (yield from pricing.check_price(session, self._intent)).micros
        if self._hold is not None:
            # Claim the key, and reserve the price in every budget.
            result = yield from sender.try_claim(wanted, hold_micros=self._hold)
        if result.decision is not ClaimDecision.SEND:
            return result

        # Send, unless the claim has become too old since the ledger decided.
        reply = yield from sender.send(self._retries.attempt)

        # Record the receipt, or whether the failed send may have bought something.
        if isinstance(reply, httpx.Response):
            if receipt := read_receipt(self._operation, reply, sender.claim.sent_key):
                return (yield from sender.record_receipt(*receipt))
            reply = unreadable(self._operation, reply, "with a body that is not a receipt")
        elif self._is_our_own_conflict(reply):
            return (yield from self._record_own_conflict(reply))
        yield from sender.record_failure(had_no_effect=reply.had_no_effect)
        if sender.claim.state == "accepted":  # by another worker or a webhook, meanwhile
            return result._replace(decision=ClaimDecision.RECORDED, claim=sender.claim)
        if sender.was_too_late and sender.may_be_bought:
            return result._replace(decision=ClaimDecision.UNKNOWN, claim=sender.claim)
        return reply

    def _is_our_own_conflict(self, failure: SendFailure) -> bool:
        """
        With `ignore_in_key`, a 409 means that this call was sent before, with other values in the
        ignored fields.
        """
        is_conflict = isinstance(failure.error, IdempotencyConflictError)
        return (
            is_conflict
            and bool(self._session.ignore_in_key)
            and not has_own_key(self._intent.claim)
        )

    def _record_own_conflict(self, conflict: SendFailure) -> Flow[JobHandle | SendFailure]:
        """Record the earlier call with this key as bought, unless we saw Sume refuse it."""
        sender, job_id = self._sender, conflict.error.job_id
        details = getattr(conflict.error, "details", {})
        may_be_refusal = not job_id or details.get("job_status") == "failed"
        is_only_send = conflict.had_no_effect and not sender.has_other_sends()
        if (
            may_be_refusal
            and is_only_send
            and (yield from funds_check.was_refused(self._session, self.claim.sent_key))
        ):
            yield from sender.record_failure(had_no_effect=True)
            if self.claim.state == "refused":
                raise _KeyHoldsRefusalError(conflict.error)
        elif job_id:
            data = {"id": job_id, "status_url": details.get("status_url"), "idempotency_hit": True}
            handle = from_reply({"data": data}, self.claim.sent_key)
            return (yield from sender.record_receipt(handle, json.dumps(handle.raw)))
        else:
            yield from sender.record_failure(had_no_effect=False)
        return conflict

    def _pause_before_retry(self, failure: SendFailure) -> float:
        """Return the seconds until the next attempt, or raise if there will be none."""
        error, claim = failure.error, self._sender.claim
        error.idempotency_key = claim.sent_key
        if failure.retryable and (self._wait_for_room or not isinstance(error, QueueFullError)):
            pause = self._retries.pause(failure.retry_after)
            if pause is not None:
                return pause
        if self._sender.may_be_bought:
            raise send_errors.outcome_unknown_error(
                self._operation, claim, error, retryable=failure.retryable
            ) from error
        raise error

    def _when_not_sent(self, result: ClaimResult) -> Flow[JobHandle | None]:
        """Act on the ledger's decision. Gives the receipt, or `None` to try again, or raises."""
        session, claim = self._session, result.claim
        match result.decision:
            case ClaimDecision.RECORDED:
                handle = from_claim(claim)
                if not is_receipt(self._operation, handle):
                    # Release 0.1.0 recorded any 2xx reply as accepted.
                    return from_claim((yield from recovery.recover(session, claim)))
                age = time.time() - claim.created_at
                logger.info("%s key=%s was bought %.0f s ago", self._operation, claim.key, age)
                return handle
            case ClaimDecision.UNKNOWN:
                return from_claim((yield from recovery.recover(session, claim)))
            case ClaimDecision.CONFLICT:
                raise send_errors.key_conflict_error(claim)
            case ClaimDecision.BUSY:
                yield Sleep(0.05)
            case ClaimDecision.OVER_BUDGET:
                assert result.full is not None
                if result.full.account in self._checked_budgets:
                    raise budget_check.over_budget_error(
                        self._operation, self._hold or 0, result.full
                    )
                self._checked_budgets.add(result.full.account)
                yield from budget_check.settle_finished_jobs(session, result.full)
        return None
