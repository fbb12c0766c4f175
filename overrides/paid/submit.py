"""
The only way that a paid call reaches Sume. Read `_Purchase.attempt` first.

Every send, and every resend, claims its key in the ledger first and reports back afterwards. So
wherever a worker is killed, the ledger shows whether something may have been bought.

Sume is trusted to remember a key for `key_retention` after the first send that may have arrived. A
later send could be bought again. Time can pass between the ledger's decision and the send, in a
slow store, a queue or a connection attempt, so the decision is turned into a deadline on the
monotonic clock. The transport checks that deadline just before it writes the request.
"""

from __future__ import annotations

import json
import math
import threading
import time
from typing import TYPE_CHECKING

import httpx

from ..errors import (
    BadRequestError,
    IdempotencyConflictError,
    InsufficientFundsError,
    LedgerError,
    OutcomeUnknownError,
    QueueFullError,
    RateLimitError,
    SpendLimitError,
    SumeError,
)
from ..jobs.handle import JobHandle, from_claim, from_reply, read_receipt
from ..ledger.budgets import load_time_zones
from ..ledger.records import Claim, Records, has_own_key, key_step
from ..ledger.state_machine import MAX_WAIT_FOR_SENDER, LedgerStateMachine, new_sender
from ..ledger.store import BudgetFullError
from ..runtime.lazy import LazyModule
from ..session import Session
from ..transport.api import Retries, logger
from ..transport.exchange import SendMonitor
from ..transport.failures import SendFailure, unreadable
from ..transport.flow import Flow, Queue, Sleep
from .prepare import Intent
from .pricing import find_price
from .rules import Action, Decision, Price, ambiguous_repeat_error, decide, outcome_unknown_error

if TYPE_CHECKING:
    from . import budget_check, funds_check, recovery
else:  # Not every call needs these, and a program starts faster without them.
    budget_check = LazyModule(f"{__package__}.budget_check")
    funds_check = LazyModule(f"{__package__}.funds_check")
    recovery = LazyModule(f"{__package__}.recovery")

#: How many idempotency keys one call may try. When Sume stores a refusal under a key, that key
#: cannot be used again.
KEYS = 8
#: How long a cancelled call waits for the ledger, in seconds. The ledger's work goes on.
WAIT_WHEN_CANCELLED = 1.0


class _KeyHoldsRefusalError(Exception):
    """The 409 was caused by an earlier send that Sume refused, so the next key is safe to try."""

    def __init__(self, conflict: SumeError) -> None:
        self.conflict = conflict


def buy(
    session: Session, intent: Intent, *, price: Price | None = None, wait_for_room: bool = True
) -> Flow[JobHandle]:
    """
    Buy a prepared call, unless it has been bought already.

    Pass `price` if you have it from `preview`. With `wait_for_room=False`, a full queue at Sume
    raises at once, for the caller to try again.
    """
    # The listener runs afterwards, so that it holds up no other call and can make one itself.
    purchase = _Purchase(session.holding_events(), intent, price, wait_for_room)
    try:
        handle = yield from purchase.run()
    except SumeError as error:
        is_postponed = isinstance(error, RateLimitError) and not wait_for_room
        if not (is_postponed or isinstance(error, OutcomeUnknownError)):
            session.note_event("refused", intent.claim, error)
        yield from session.deliver_events()
        raise
    if purchase.is_repeat:
        session.note_event("repeated", purchase.claim)
    if handle.id and purchase.claim.key != intent.key and intent.key not in purchase.records.claims:
        yield from recovery.add_current_key(session, intent, handle)
    yield from session.deliver_events()
    return handle


def preview(session: Session, intent: Intent) -> Flow[Decision]:
    """Give what `buy` would do now, with the price if it needs one. Nothing is claimed."""
    records = yield from recovery.look_up(session, intent)
    decision = decide(intent, records, None)
    if decision.action is Action.PRICE:
        return decide(intent, records, (yield from _price_or_error(session, intent)))
    return decision


def _price_or_error(session: Session, intent: Intent) -> Flow[Price | SumeError]:
    try:
        return (yield from find_price(session, intent))
    except SumeError as error:
        return error


class _Purchase:
    """The sends of one call, one after another."""

    #: What the ledger held at the last decision.
    records: Records

    def __init__(
        self, session: Session, intent: Intent, price: Price | None, wait_for_room: bool
    ) -> None:
        self._session = session
        self._intent = intent
        self._operation = intent.request.operation
        self._price: Price | SumeError | None = price
        if self._operation.cap_in_body:
            self._price = Price(intent.cap_micros, "cap")
        self._wait_for_room = wait_for_room
        self._retries = Retries(session.api.max_retries)
        self._checked_budgets: set[str] = set()
        # Start at the first key, so that a worker with an empty ledger finds the one that paid.
        self._key_step = 0
        #: The ledger's record, as last seen.
        self.claim = intent.claim
        #: Whether the receipt is one that the ledger had recorded before.
        self.is_repeat = False
        #: The current send's name in the ledger, and the name of the last send that has ended.
        self._sender = self._last_ended = ""
        self._lock = threading.Lock()
        #: The monotonic start time of this call's first send that may have reached Sume.
        self._first_sent_at = math.inf
        #: Whether any send under this claim may have been bought. Updated after each failed send.
        self._may_be_bought = False

    def run(self) -> Flow[JobHandle]:
        """Go through the call's keys, for as long as Sume repeats refusals that are out of date."""
        is_first_refusal = True
        while True:
            try:
                return (yield from self._retry())
            except _KeyHoldsRefusalError as stored:
                self._key_step, is_first_refusal = key_step(self.claim) + 1, True
                if self._key_step >= KEYS:
                    raise stored.conflict from None
            except (InsufficientFundsError, SpendLimitError) as refusal:
                # After one outdated refusal, resend with the same key. A second one shows that Sume
                # has stored the refusal, so move to the next key.
                self._key_step = key_step(self.claim) + (not is_first_refusal)
                is_first_refusal = not is_first_refusal
                has_key = self._key_step < (1 if has_own_key(self.claim) else KEYS)
                if not (
                    has_key and (yield from funds_check.is_out_of_date(self._session, refusal))
                ):
                    raise

    def _retry(self) -> Flow[JobHandle]:
        """Make attempts under one key until there is a receipt or a final error."""
        try:
            yield from self._session.open_ledger()
            while True:
                try:
                    # An async call waits for its turn here, before it holds a claim.
                    outcome: JobHandle | SendFailure | Decision = yield Queue(
                        self.attempt(), "paid"
                    )
                except BudgetFullError as full:
                    if handle := (yield from self._when_budget_is_full(full)):
                        return handle
                    continue
                if isinstance(outcome, JobHandle):
                    return outcome
                if isinstance(outcome, SendFailure):
                    yield Sleep(self._pause_before_retry(outcome))
                elif outcome.action is Action.WAIT:
                    yield Sleep(0.05)
                else:
                    return (yield from self._without_sending(outcome.action, outcome.error))
        except SumeError as error:
            error.idempotency_key = error.idempotency_key or self.claim.sent_key
            if self._may_be_bought and isinstance(error, LedgerError):
                raise outcome_unknown_error(self._operation, self.claim, error) from error
            raise

    def attempt(self) -> Flow[JobHandle | SendFailure | Decision]:
        """The steps of a prepared call. It gives a receipt, or the reason why there is none."""
        # Look up. A call that is in the ledger already needs no price.
        asked_at, decision = time.monotonic(), (yield from self._decide_and_claim())
        if decision.action is Action.PRICE:
            # Price. Then claim the key, and reserve the price in every budget.
            self._price = yield from _price_or_error(self._session, self._intent)
            asked_at, decision = time.monotonic(), (yield from self._decide_and_claim())
        if decision.action not in (Action.BUY, Action.RESEND):
            return decision

        # Send, unless the claim has become too old since the ledger decided.
        window = self._intent.resend_window if self._operation.resendable else 0
        began, monitor = time.monotonic(), SendMonitor(self._send_deadline(asked_at), window)
        reply = yield from self._send(decision, monitor)

        # Record the receipt, or whether the failed send may have bought something.
        if isinstance(reply, httpx.Response):
            if receipt := read_receipt(self._operation, reply, self.claim.sent_key):
                return (yield from self._record_receipt(*receipt))
            reply = unreadable(self._operation, reply, "with a body that is not a receipt")
        elif isinstance(reply.error, IdempotencyConflictError) and not has_own_key(self.claim):
            return (yield from self._record_conflict(reply, began))
        yield from self._record_failure(reply.had_no_effect, began)
        if self.claim.state == "accepted":  # by another worker or a webhook, meanwhile
            return decision._replace(action=Action.RETURN)
        if monitor.expired and self._may_be_bought:
            return decision._replace(action=Action.LOOK)
        if isinstance(reply.error, BadRequestError | InsufficientFundsError | SpendLimitError):
            yield from funds_check.remember_refusal(self._session, self.claim, reply.error)
        return reply

    def _decide_and_claim(self) -> Flow[Decision]:
        """After `BUY` or `RESEND` the claim is stored, so the caller must send and record."""
        session, intent = self._session, self._intent
        if intent.budgets:
            yield from load_time_zones(intent.budgets)
        sender = self._sender = new_sender()

        def decide_on(records: Records) -> tuple[Decision, Claim | None]:
            decision = decide(intent, records, self._price, self._key_step)
            self.records = records
            self.claim = decision.to_store or decision.found or intent.claim
            return decision, decision.to_store

        def claim(ledger: LedgerStateMachine) -> Decision:
            with self._lock:
                if self._last_ended == sender:
                    raise LedgerError("The call ended before it had claimed its key.")
                business_id = self.claim.business_id
                return ledger.claim(intent.keys, business_id, intent.budgets, sender, decide_on)

        try:
            return (yield from session.in_thread(claim))
        except (GeneratorExit, BudgetFullError):
            raise
        except LedgerError:  # the store may have written the claim, and only its answer was lost
            self._end_send_later()
            raise
        except BaseException:  # cancelled, or Ctrl-C
            yield from self._end_cancelled_send(had_no_effect=True)
            raise

    def _send_deadline(self, asked_at: float) -> float:
        window = self._intent.resend_window
        if not self._has_other_sends():
            # This is the first send. It is unsafe only if another worker sent the same key long
            # before it. Other workers first wait for a sender that is alive.
            return asked_at + max(window, MAX_WAIT_FOR_SENDER)
        # The store read its clock after `asked_at`, so this deadline can be early but not late.
        now = self.records.now
        age = max(now - (self.claim.open_since or now), 0)
        return min(asked_at - age, self._first_sent_at) + window

    def _send(self, decision: Decision, monitor: SendMonitor) -> Flow[httpx.Response | SendFailure]:
        api, number = self._session.api, self._retries.attempt
        try:
            request = api.request(decision.form.request)
            request.headers["Idempotency-Key"] = self.claim.sent_key
            return (yield from api.attempt(self._operation, request, number, monitor=monitor))
        except GeneratorExit:
            raise
        except BaseException:
            yield from self._end_cancelled_send(had_no_effect=not monitor.may_have_sent)
            raise

    def _record_receipt(self, handle: JobHandle, reply: str) -> Flow[JobHandle]:
        session, claim = self._session, self.claim
        accepted = yield from session.try_record(
            lambda _: session.accept(claim, handle.id, reply),
            f"that {claim.key} bought {handle.id}; keep the receipt",
        )
        self.is_repeat = bool(accepted and not accepted.is_first and handle.idempotency_hit)
        return handle

    def _record_conflict(
        self, conflict: SendFailure, began: float
    ) -> Flow[JobHandle | SendFailure]:
        """
        The key is made from the request, so a 409 means that this call was sent before, with other
        values in the fields that the key leaves out.
        """
        session, job_id = self._session, conflict.error.job_id
        details = getattr(conflict.error, "details", {})
        if conflict.had_no_effect and not self._has_other_sends():
            may_be_refusal = not job_id or details.get("job_status") == "failed"
            reason: Exception | None = None
            if may_be_refusal and (
                yield from funds_check.was_refused(session, self.claim.sent_key)
            ):
                reason = _KeyHoldsRefusalError(conflict.error)
            elif self.claim.key not in self.records.pruned:
                # The ledger never saw the first call, so any of these fields may be what differs.
                fields = list(self.claim.details or ())
                if not (fields or self.claim.business_id):
                    fields = ["metadata", "webhook_url"]  # only the first call had one
                reason = ambiguous_repeat_error(self._intent, fields)
            if reason:
                yield from self._record_failure(True, began)
                if self.claim.state == "refused":
                    raise reason
                return conflict
        if job_id:
            data = {"id": job_id, "status_url": details.get("status_url"), "idempotency_hit": True}
            handle = from_reply({"data": data}, self.claim.sent_key)
            return (yield from self._record_receipt(handle, json.dumps(handle.raw)))
        yield from self._record_failure(False, began)
        return (yield from self._without_sending(Action.LOOK, conflict.error))

    def _record_failure(self, had_no_effect: bool, began: float) -> Flow[None]:
        sender = self._sender
        updated = yield from self._session.try_record(
            lambda ledger: self._end_send(ledger, sender, had_no_effect),
            f"the outcome of {self.claim.key}",
        )
        if updated is None and had_no_effect:
            self._end_send_later()
        if not had_no_effect:
            self._first_sent_at = min(self._first_sent_at, began)
        self.claim = updated or self.claim
        self._may_be_bought = not had_no_effect or self._has_other_sends()

    def _end_cancelled_send(self, *, had_no_effect: bool) -> Flow[None]:
        sender = self._sender
        try:
            yield from self._session.in_thread(
                lambda ledger: self._end_send(ledger, sender, had_no_effect),
                must_run=True,
                wait=WAIT_WHEN_CANCELLED,
            )
        except LedgerError:  # the cancellation is what the caller must see
            if had_no_effect:
                self._end_send_later()

    def _end_send_later(self) -> None:
        sender = self._sender
        self._session.postpone(lambda ledger: self._end_send(ledger, sender, True))

    def _end_send(self, ledger: LedgerStateMachine, sender: str, had_no_effect: bool) -> Claim:
        with self._lock:  # a `claim` call that we stopped waiting for may still be running
            self._last_ended = sender
            return ledger.end_send(self.claim, sender, had_no_effect=had_no_effect)

    def _has_other_sends(self) -> bool:
        """Whether a send other than the current one may have arrived under the claim."""
        claim = self.claim
        return claim.unknown_since is not None or bool(claim.senders.keys() - {self._sender})

    def _pause_before_retry(self, failure: SendFailure) -> float:
        """Return the seconds until the next attempt, or raise if there will be none."""
        error = failure.error
        error.idempotency_key = self.claim.sent_key
        if failure.retryable and (self._wait_for_room or not isinstance(error, QueueFullError)):
            pause = self._retries.pause(failure.retry_after)
            if pause is not None:
                return pause
        if self._may_be_bought:
            raise outcome_unknown_error(
                self._operation, self.claim, error, retryable=failure.retryable
            ) from error
        raise error

    def _when_budget_is_full(self, full: BudgetFullError) -> Flow[JobHandle | None]:
        """Give `None` to try again, once for each budget, after looking for money to free."""
        if full.account not in self._checked_budgets:
            self._checked_budgets.add(full.account)
            yield from budget_check.settle_finished_jobs(self._session, full.account)
            return None
        action = Action.LOOK if self._has_other_sends() else Action.REFUSE
        error = budget_check.over_budget_error(self._operation, full)
        return (yield from self._without_sending(action, error))

    def _without_sending(self, action: Action, error: SumeError | None) -> Flow[JobHandle]:
        """Give the receipt of a call that is not sent, or raise."""
        if action is Action.REFUSE:
            assert error is not None
            raise error
        if action is Action.LOOK:
            try:
                self.claim = yield from recovery.recover(self._session, self.claim)
            except OutcomeUnknownError:
                if error is None:
                    raise
                raise outcome_unknown_error(self._operation, self.claim, error) from error
        self.is_repeat = action is Action.RETURN
        age = time.time() - self.claim.created_at
        logger.info("%s key=%s was bought %.0f s ago", self._operation, self.claim.key, age)
        return from_claim(self.claim)
