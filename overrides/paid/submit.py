"""
The one way to the wire for a paid call:

    recorded? → price ≤ cap → claim + reserve → send, resend → record

Every send, a resend too, asks the ledger first and reports back afterwards. So whoever is killed
at whatever point, the ledger shows whether something may have been bought.
"""

from __future__ import annotations

import time
from dataclasses import replace

import httpx

from ..errors import (
    BudgetExceededError,
    IdempotencyConflictError,
    InsufficientFundsError,
    LedgerError,
    OutcomeUnknownError,
    QueueFullError,
    ReplyLostError,
    SpendLimitError,
    SumeError,
)
from ..jobs.handle import JobHandle, from_reply, read_success
from ..ledger.keys import has_own_key, later_key
from ..ledger.records import Claim
from ..ledger.senders import new_sender
from ..ledger.state_machine import ClaimDecision
from ..money import to_usd
from ..session import Session
from ..transport.api import logger
from ..transport.failures import SendFailure, unreadable
from ..transport.flow import Flow, Sleep, queue
from ..transport.retries import Retries
from .funds_check import is_stale
from .prepare import Intent
from .pricing import check_price
from .recovery import how_to_resolve, reconcile, recorded, recover

#: How many keys an intent has. Each refusal that Sume holds against one uses it up.
KEYS = 8


class _ConflictInDoubtError(IdempotencyConflictError, OutcomeUnknownError):
    """A conflict after a send that may have arrived, which may be the very send it is with."""


def buy(
    session: Session, intent: Intent, *, hold_micros: int | None = None, wait_for_room: bool = True
) -> Flow[JobHandle]:
    """
    Buy `intent`, unless it has been bought.

    `hold_micros` is what `quote` gave, if the caller has asked already. Without `wait_for_room`,
    a full queue is raised at once.
    """
    purchase = _Purchase(session, intent, hold_micros, wait_for_room)
    # Always from the first key: only so does a worker with an empty ledger find the one that paid.
    step, refusals = 0, 0
    while True:
        try:
            return (yield from purchase.under(later_key(intent.claim.sent_key, step)))
        except (InsufficientFundsError, SpendLimitError) as refusal:
            # The first stale refusal earns a resend. Only a second shows that the key is stuck.
            step, refusals = (step + 1, 0) if refusals else (step, 1)
            has_key = step < (1 if has_own_key(intent.claim) else KEYS)
            if not (has_key and (yield from is_stale(session, refusal))):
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
        self._has_settled = False
        #: The ledger's record, as last seen.
        self._claim = intent.claim
        #: When this call's last send reported back, one under its claim may have been bought.
        self._in_doubt = False

    def under(self, key: str) -> Flow[JobHandle]:
        wanted = self._intent.claim
        if key != wanted.sent_key:
            wanted = replace(wanted, sent_key=key)
        try:
            while True:
                # Queued as one, so that a call that waits its turn holds no claim meanwhile.
                outcome = yield from queue(self._attempt(wanted))
                if isinstance(outcome, SendFailure):
                    yield Sleep(self._pause_after(outcome))
                elif isinstance(outcome, JobHandle):
                    return outcome
                elif handle := (yield from self._act_on(outcome)):
                    return handle
        except SumeError as error:
            error.idempotency_key = error.idempotency_key or self._claim.sent_key
            if self._in_doubt and isinstance(error, LedgerError):
                raise self._unknown(error) from error
            raise

    def _attempt(self, wanted: Claim) -> Flow[ClaimDecision | JobHandle | SendFailure]:
        session, sender = self._session, new_sender()
        request = session.api.request(self._intent.request)
        is_sent = False
        try:
            decision, self._claim, _ = yield from session.use_ledger(
                lambda ledger: ledger.claim(
                    wanted, sender, hold_micros=self._hold, resendable=self._operation.resendable
                )
            )
            if decision is not ClaimDecision.SEND:
                return decision
            request.headers["Idempotency-Key"], is_sent = self._claim.sent_key, True
            reply = yield from session.api.attempt(self._operation, request, self._retries.attempt)
        except (GeneratorExit, LedgerError):
            raise
        except BaseException:  # cancelled, or Ctrl-C
            yield from self._leave(sender, had_no_effect=not is_sent)
            raise
        if isinstance(reply, httpx.Response):
            if accepted := read_success(reply):
                return (yield from self._accept(*accepted))
            reply = unreadable(self._operation, reply)
        yield from self._leave(sender, had_no_effect=reply.had_no_effect)
        return ClaimDecision.RECORDED if self._claim.state == "accepted" else reply

    def _accept(self, body: object, reply: str) -> Flow[JobHandle]:
        claim = self._claim
        handle = from_reply(body, claim.sent_key)
        yield from self._session.try_record(
            lambda ledger: ledger.accept(claim, handle.id, reply),
            f"that {claim.key} bought {handle.id}; keep the receipt",
        )
        return handle

    def _leave(self, sender: str, *, had_no_effect: bool) -> Flow[None]:
        claim = self._claim
        left = yield from self._session.try_record(
            lambda ledger: ledger.leave(claim, sender, had_no_effect=had_no_effect),
            f"the outcome of {claim.key}",
        )
        self._claim = left or claim
        self._in_doubt = not had_no_effect or self._claim.unknown_since is not None
        self._in_doubt |= bool(self._claim.senders.keys() - {sender})

    def _pause_after(self, fault: SendFailure) -> float:
        """Return the seconds until the next attempt, or raise if there is to be none."""
        error = fault.error
        error.idempotency_key = self._claim.sent_key
        if fault.retryable and (self._wait_for_room or not isinstance(error, QueueFullError)):
            pause = self._retries.pause(fault.retry_after)
            if pause is not None:
                return pause
        if self._in_doubt:
            raise self._unknown(error, retryable=fault.retryable) from error
        raise error

    def _act_on(self, decision: ClaimDecision) -> Flow[JobHandle | None]:
        """Give the receipt, raise, or make ready for another attempt."""
        session, claim = self._session, self._claim
        match decision:
            case ClaimDecision.RECORDED:
                age = time.time() - claim.created_at
                logger.info("%s key=%s was bought %.0f s ago", self._operation, claim.key, age)
                return recorded(claim)
            case ClaimDecision.UNKNOWN:
                return recorded((yield from recover(session, claim)))
            case ClaimDecision.CONFLICT:
                raise IdempotencyConflictError(
                    f"The key {claim.key} was first used for another request to {claim.route}, so "
                    "nothing was sent. Repeat that request, or use a new key.",
                    status_code=409,
                    code="idempotency_conflict",
                    job_id=claim.job_id,
                )
            case ClaimDecision.BUSY:
                yield Sleep(0.05)
            case ClaimDecision.UNPRICED:
                self._hold = (yield from check_price(session, self._intent)).micros
            case ClaimDecision.OVER_BUDGET:
                yield from self._make_room(claim.business_id or "")
        return None

    def _make_room(self, business_id: str) -> Flow[None]:
        session = self._session
        if not self._has_settled:
            self._has_settled = True
            claims = yield from session.use_ledger(lambda ledger: ledger.unsettled(business_id))
            return (yield from reconcile(session, claims))
        spend = yield from session.use_ledger(lambda ledger: ledger.spend(business_id))
        raise BudgetExceededError(
            f"{self._operation} needs ${to_usd(self._hold or 0)}, and {business_id} has "
            f"${spend.remaining_usd} left of its budget of ${spend.budget_usd} "
            f"(${spend.settled_usd} spent, ${spend.reserved_usd} reserved). Nothing was sent. Wait "
            "for its jobs to end, or raise the budget with ledger.set_budget()."
        )

    def _unknown(self, cause: SumeError, *, retryable: bool = False) -> OutcomeUnknownError:
        message = (
            f"{self._operation} may have been bought, so its claim stays open and keeps its "
            "budget. Making the same call again is safe; a new take or key is not. If that does "
            f"not settle it, {how_to_resolve(self._claim)} The last fault: "
        )
        if isinstance(cause, IdempotencyConflictError):  # less its advice to choose a new key
            return _ConflictInDoubtError(f"{message}409 {cause.code}.", **vars(cause))
        kind = ReplyLostError if retryable and self._operation.resendable else OutcomeUnknownError
        return kind(f"{message}{cause}", idempotency_key=self._claim.sent_key, job_id=cause.job_id)
