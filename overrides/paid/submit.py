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
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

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

#: How an attempt ends: with a receipt, with a failed send, or with what to do next.
_Outcome: TypeAlias = JobHandle | SendFailure | Decision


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
        # Start at the first key, so that a worker with an empty ledger finds the one that paid.
        self._key_step = 0
        #: The key that Sume last refused for lack of money.
        self._refused_key = ""
        #: The ledger's record, as last seen.
        self.claim = intent.claim
        #: The current send's name in the ledger, and the name of the last send that has ended.
        self._sender = self._last_ended = ""
        self._lock = threading.Lock()
        #: The monotonic start time of this call's first send that may have reached Sume.
        self._first_sent_at = math.inf
        #: Whether any send under this claim may have been bought. Updated after each failed send.
        self._may_be_bought = False

    def run(self) -> Flow[JobHandle]:
        """Make attempts until there is a receipt or a final error."""
        checked_budgets = set()
        try:
            yield from self._session.open_ledger()
            if self._intent.budgets:
                yield from load_time_zones(self._intent.budgets)
            while True:
                try:
                    # An async call waits for its turn here, before it holds a claim.
                    outcome: _Outcome = yield Queue(self.attempt(), "paid")
                except BudgetFullError as full:
                    if full.account not in checked_budgets:  # look for money to free, but once
                        checked_budgets.add(full.account)
                        yield from budget_check.settle_finished_jobs(self._session, full.account)
                        continue
                    action = Action.LOOK if self._has_other_sends() else Action.REFUSE
                    reason = budget_check.over_budget_error(self._operation, full)
                    outcome = Decision(action, self._intent.forms.current, error=reason)
                if isinstance(outcome, JobHandle):
                    return outcome
                if isinstance(outcome, SendFailure):
                    yield from self._prepare_retry(outcome)
                elif outcome.action is Action.WAIT:
                    yield Sleep(0.05)
                elif outcome.action is not Action.BUY:  # else try the next key at once
                    return (yield from self._without_sending(outcome))
        except SumeError as error:
            error.idempotency_key = error.idempotency_key or self.claim.sent_key
            if self._may_be_bought and isinstance(error, LedgerError):
                raise outcome_unknown_error(self._operation, self.claim, error) from error
            raise

    def attempt(self) -> Flow[_Outcome]:
        """The steps of a prepared call."""
        session, api, monitor = self._session, self._session.api, None
        self._sender = new_sender()
        try:
            # Look up. A call that is in the ledger already needs no price.
            asked_at, decision = time.monotonic(), (yield from session.in_thread(self._claim))
            if decision.action is Action.PRICE:
                # Price. Then claim the key, and reserve the price in every budget.
                self._price = yield from _price_or_error(self._session, self._intent)
                asked_at, decision = time.monotonic(), (yield from session.in_thread(self._claim))
            if decision.action not in (Action.BUY, Action.RESEND):
                return decision

            # Send, unless the claim has become too old since the ledger decided.
            window = self._intent.resend_window if self._operation.resendable else 0
            began, monitor = time.monotonic(), SendMonitor(self._send_deadline(asked_at), window)
            request, number = api.request(decision.form.request), self._retries.attempt
            request.headers["Idempotency-Key"] = self.claim.sent_key
            reply = yield from api.attempt(self._operation, request, number, monitor=monitor)
        except (GeneratorExit, BudgetFullError):
            raise
        except BaseException as error:
            yield from self._record_interruption(error, not (monitor and monitor.may_have_sent))
            raise

        # Record the receipt, or whether the failed send may have bought something.
        if isinstance(reply, httpx.Response):
            if receipt := read_receipt(self._operation, reply, self.claim.sent_key):
                return (yield from self._record_receipt(*receipt))
            reply = unreadable(self._operation, reply, "with a body that is not a receipt")
        elif isinstance(reply.error, IdempotencyConflictError) and not has_own_key(self.claim):
            return (yield from self._record_conflict(decision, reply, began))
        yield from self._record_failure(reply.had_no_effect, began)
        if self.claim.state == "accepted":  # by another worker or a webhook, meanwhile
            return decision._replace(action=Action.RETURN)
        if monitor.expired and self._may_be_bought:
            return decision._replace(action=Action.LOOK)
        if isinstance(reply.error, BadRequestError | InsufficientFundsError | SpendLimitError):
            yield from funds_check.remember_refusal(self._session, self.claim, reply.error)
        return reply

    def _claim(self, ledger: LedgerStateMachine) -> Decision:
        """After `BUY` or `RESEND` the claim is stored, so the caller must send and record."""
        intent = self._intent

        def decide_on(records: Records) -> tuple[Decision, Claim | None]:
            decision = decide(intent, records, self._price, self._key_step)
            self.records = records
            self.claim = decision.to_store or decision.found or intent.claim
            return decision, decision.to_store

        with self._lock:
            if self._last_ended == self._sender:
                raise LedgerError("The call ended before it had claimed its key.")
            business_id = self.claim.business_id
            return ledger.claim(intent.keys, business_id, intent.budgets, self._sender, decide_on)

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

    def _record_receipt(self, handle: JobHandle, reply: str) -> Flow[JobHandle]:
        session, claim = self._session, self.claim
        accepted = yield from session.try_record(
            lambda _: session.accept(claim, handle.id, reply),
            f"that {claim.key} bought {handle.id}; keep the receipt",
        )
        if accepted and not accepted.is_first and handle.idempotency_hit:
            session.note_event("repeated", accepted.claim)
        return handle

    def _record_conflict(
        self, decision: Decision, conflict: SendFailure, began: float
    ) -> Flow[_Outcome]:
        """
        The key is made from the request, so a 409 means that this call was sent before, with other
        values in the fields that the key leaves out.
        """
        session, job_id = self._session, conflict.error.job_id
        details = getattr(conflict.error, "details", {})
        if conflict.had_no_effect and not self._has_other_sends():
            may_be_refusal = not job_id or details.get("job_status") == "failed"
            was_refused = may_be_refusal and (
                yield from funds_check.was_refused(session, self.claim.sent_key)
            )
            ambiguous = None
            if not was_refused and self.claim.key not in self.records.pruned:
                # The ledger never saw the first call, so any of these fields may be what differs.
                fields = list(self.claim.details or ())
                if not (fields or self.claim.business_id):
                    fields = ["metadata", "webhook_url"]  # only the first call had one
                ambiguous = ambiguous_repeat_error(self._intent, fields)
            if was_refused or ambiguous:
                yield from self._record_failure(True, began)
                if self.claim.state != "refused":
                    return conflict
                # If a send that Sume refused has caused the 409, the next key is safe to try.
                self._key_step = key_step(self.claim) + 1
                if ambiguous or self._key_step >= KEYS:
                    raise ambiguous or conflict.error
                return decision._replace(action=Action.BUY)
        if job_id:
            data = {"id": job_id, "status_url": details.get("status_url"), "idempotency_hit": True}
            handle = from_reply({"data": data}, self.claim.sent_key)
            return (yield from self._record_receipt(handle, json.dumps(handle.raw)))
        yield from self._record_failure(False, began)
        return decision._replace(action=Action.LOOK, error=conflict.error)

    def _record_failure(self, had_no_effect: bool, began: float) -> Flow[None]:
        end = partial(self._end_send, self._sender, had_no_effect)
        updated = yield from self._session.try_record(end, f"the outcome of {self.claim.key}")
        if updated is None and had_no_effect:
            self._session.postpone(end)
        if not had_no_effect:
            self._first_sent_at = min(self._first_sent_at, began)
        self.claim = updated or self.claim
        self._may_be_bought = not had_no_effect or self._has_other_sends()

    def _record_interruption(self, error: BaseException, had_no_effect: bool) -> Flow[None]:
        """
        End the send after a cancellation, Ctrl-C or a failure of the store. The store may have
        written the claim even then, and lost only its answer.
        """
        end = partial(self._end_send, self._sender, had_no_effect)
        if not isinstance(error, LedgerError):
            with suppress(LedgerError):  # the cancellation is what the caller must see
                yield from self._session.in_thread(end, must_run=True, wait=WAIT_WHEN_CANCELLED)
                return
        if had_no_effect:
            self._session.postpone(end)

    def _end_send(self, sender: str, had_no_effect: bool, ledger: LedgerStateMachine) -> Claim:
        with self._lock:  # a `claim` call that we stopped waiting for may still be running
            self._last_ended = sender
            return ledger.end_send(self.claim, sender, had_no_effect=had_no_effect)

    def _has_other_sends(self) -> bool:
        """Whether a send other than the current one may have arrived under the claim."""
        claim = self.claim
        return claim.unknown_since is not None or bool(claim.senders.keys() - {self._sender})

    def _prepare_retry(self, failure: SendFailure) -> Flow[None]:
        """Pause or choose the key for the next attempt, or raise if there will be none."""
        error, claim = failure.error, self.claim
        error.idempotency_key = claim.sent_key
        may_retry = failure.retryable and (
            self._wait_for_room or not isinstance(error, QueueFullError)
        )
        if may_retry and (pause := self._retries.pause(failure.retry_after)) is not None:
            yield Sleep(pause)
            return
        if self._may_be_bought:
            raise outcome_unknown_error(
                self._operation, claim, error, retryable=failure.retryable
            ) from error
        if not isinstance(error, InsufficientFundsError | SpendLimitError):
            raise error
        # After one outdated refusal, resend with the same key. A second one shows that Sume has
        # stored the refusal, so move to the next key.
        self._key_step = key_step(claim) + (claim.sent_key == self._refused_key)
        self._refused_key = claim.sent_key
        has_key = self._key_step < (1 if has_own_key(claim) else KEYS)
        if not (has_key and (yield from funds_check.is_out_of_date(self._session, error))):
            raise error

    def _without_sending(self, decision: Decision) -> Flow[JobHandle]:
        """Give the receipt of a call that is not sent, or raise."""
        error = decision.error
        if decision.action is Action.REFUSE:
            assert error is not None
            raise error
        if decision.action is Action.RETURN:
            self._session.note_event("repeated", self.claim)
        else:
            try:
                self.claim = yield from recovery.recover(self._session, self.claim)
            except OutcomeUnknownError:
                if error is None:
                    raise
                raise outcome_unknown_error(self._operation, self.claim, error) from error
        age = time.time() - self.claim.created_at
        logger.info("%s key=%s was bought %.0f s ago", self._operation, self.claim.key, age)
        return from_claim(self.claim)
