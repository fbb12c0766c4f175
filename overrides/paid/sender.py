"""
One send under a claim: take the claim, send in time, and report back to the ledger.

Sume is trusted to remember a key for `key_retention` after the first send that may have arrived. A
later send could be bought again. Time can pass between the ledger's decision and the send, in a
slow store, a queue or a connection attempt, so the decision is turned into a deadline on the
monotonic clock. The transport checks that deadline just before it writes the request.
"""

from __future__ import annotations

import math
import threading
import time

import httpx

from ..errors import LedgerError
from ..jobs.handle import JobHandle
from ..ledger import senders
from ..ledger.budgets import load_time_zones
from ..ledger.records import Claim
from ..ledger.state_machine import ClaimDecision, ClaimResult, LedgerStateMachine
from ..runtime.encoding import Encoded
from ..session import Session
from ..transport.exchange import SendMonitor
from ..transport.failures import SendFailure
from ..transport.flow import Flow

#: The smallest safety margin, in seconds, that is left for a request to reach Sume.
MIN_MARGIN = 300.0
#: How long a cancelled call waits for the ledger, in seconds. The ledger's work goes on.
WAIT_WHEN_CANCELLED = 1.0


def resend_window(key_retention: float, request_timeout: float) -> float:
    """Return how long after the first send a resend may start: the retention minus a margin."""
    return key_retention - min(max(request_timeout, MIN_MARGIN), key_retention / 2)


class Sender:
    """Makes the sends of one call, one after another."""

    #: The ledger's record, as last seen.
    claim: Claim

    def __init__(self, session: Session, request: Encoded) -> None:
        self._session = session
        self._encoded = request
        #: The current send's name in the ledger, and the name of the last send that has ended.
        self._name = self._last_ended = ""
        self._lock = threading.Lock()
        self._deadline = self._began = math.inf
        #: The monotonic start time of this call's first send that may have reached Sume.
        self._first_sent_at = math.inf
        #: Whether any send under this claim may have been bought. Updated after each failed send.
        self.may_be_bought = False
        #: The last send was stopped by its deadline.
        self.was_too_late = False

    def try_claim(self, wanted: Claim, *, hold_micros: int | None) -> Flow[ClaimResult]:
        """Ask the ledger whether to send. After `SEND`, the caller must send and record."""
        session, name = self._session, senders.new_sender()
        if session.budgets:
            yield from load_time_zones(session.budgets)
        self._name, self.claim, asked_at = name, wanted, time.monotonic()

        def claim(ledger: LedgerStateMachine) -> ClaimResult:
            with self._lock:
                if self._last_ended == name:
                    raise LedgerError("The call ended before it had claimed its key.")
                return ledger.claim(
                    wanted,
                    name,
                    hold_micros=hold_micros,
                    resendable=self._encoded.operation.resendable,
                    budgets=session.budgets,
                )

        try:
            result = yield from session.use_ledger(claim)
        except GeneratorExit:
            raise
        except LedgerError:  # the store may have written the claim, and only its answer was lost
            self._end_send_later(name)
            raise
        except BaseException:  # cancelled, or Ctrl-C
            yield from self._end_cancelled_send(had_no_effect=True)
            raise
        self.claim = result.claim
        if result.decision is ClaimDecision.SEND:
            self._deadline = self._send_deadline(result, asked_at)
        return result

    def send(self, attempt: int) -> Flow[httpx.Response | SendFailure]:
        api, operation = self._session.api, self._encoded.operation
        monitor = SendMonitor(self._deadline, self._window() if operation.resendable else 0)
        self._began = time.monotonic()
        try:
            request = api.request(self._encoded)
            request.headers["Idempotency-Key"] = self.claim.sent_key
            reply = yield from api.attempt(operation, request, attempt, monitor=monitor)
        except GeneratorExit:
            raise
        except BaseException:
            yield from self._end_cancelled_send(had_no_effect=not monitor.may_have_sent)
            raise
        self.was_too_late = monitor.expired
        return reply

    def record_receipt(self, handle: JobHandle, reply: str) -> Flow[JobHandle]:
        claim = self.claim
        yield from self._session.try_record(
            lambda ledger: ledger.accept(claim, handle.id, reply),
            f"that {claim.key} bought {handle.id}; keep the receipt",
        )
        return handle

    def record_failure(self, *, had_no_effect: bool) -> Flow[None]:
        name = self._name
        updated = yield from self._session.try_record(
            lambda ledger: self._end_send(ledger, name, had_no_effect),
            f"the outcome of {self.claim.key}",
        )
        if updated is None and had_no_effect:
            self._end_send_later(name)
        if not had_no_effect:
            self._first_sent_at = min(self._first_sent_at, self._began)
        self.claim = updated or self.claim
        self.may_be_bought = not had_no_effect or self.has_other_sends()

    def _end_cancelled_send(self, *, had_no_effect: bool) -> Flow[None]:
        name = self._name
        try:
            yield from self._session.ledger_access.use(
                lambda ledger: self._end_send(ledger, name, had_no_effect),
                must_run=True,
                wait=WAIT_WHEN_CANCELLED,
            )
        except LedgerError:  # the cancellation is what the caller must see
            if had_no_effect:
                self._end_send_later(name)

    def _end_send_later(self, name: str) -> None:
        self._session.ledger_access.postpone(lambda ledger: self._end_send(ledger, name, True))

    def _end_send(self, ledger: LedgerStateMachine, name: str, had_no_effect: bool) -> Claim:
        with self._lock:  # a `claim` call that we stopped waiting for may still be running
            self._last_ended = name
            return ledger.end_send(self.claim, name, had_no_effect=had_no_effect)

    def has_other_sends(self) -> bool:
        """Whether a send other than the current one may have arrived under the claim."""
        claim = self.claim
        return claim.unknown_since is not None or bool(claim.senders.keys() - {self._name})

    def _window(self) -> float:
        timeout = self._session.api.total_timeout(self._encoded.timeout)
        return resend_window(self._session.ledger.key_retention, timeout)

    def _send_deadline(self, result: ClaimResult, asked_at: float) -> float:
        if not self.has_other_sends():
            # This is the first send. It is unsafe only if another worker sent the same key long
            # before it. Other workers first wait for a sender that is alive.
            return asked_at + max(self._window(), senders.MAX_WAIT_FOR_SENDER)
        # The store read its clock after `asked_at`, so this deadline can be early but not late.
        age = max(result.now - (result.claim.open_since or result.now), 0)
        return min(asked_at - age, self._first_sent_at) + self._window()
