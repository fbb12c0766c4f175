"""
Every change to a claim. Each method is one atomic step that is safe to repeat.

    (none), refused --claim--> open --accept--> accepted --settle--> accepted, with its cost
                               open --leave---> refused, if no send had an effect
"""

import enum
import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .accounts import Account, budget_account, business_account, period_name, recount
from .budgets import Budget
from .documents import LedgerDocuments
from .layout import Document
from .records import Claim, FullBudget, changed, claim_from, record_of
from .senders import is_working
from .store import Store, T
from .transaction import NoRoomError, Transaction


class ClaimDecision(enum.Enum):
    SEND = "the caller may send it, and must record the outcome"
    RECORDED = "it has been bought"
    CONFLICT = "the key belongs to another request"
    BUSY = "another worker is sending it"
    UNKNOWN = "it may have been bought, and a resend could buy it again"
    UNPRICED = "it is new, so it needs a price"
    OVER_BUDGET = "it is new, and a budget has no room for it"


class ClaimResult(NamedTuple):
    decision: ClaimDecision
    claim: Claim
    #: The store's clock, read at some moment during the call to `claim`.
    now: float
    #: With `OVER_BUDGET`, the budget that has no room.
    full: FullBudget | None = None


class LedgerStateMachine(LedgerDocuments):
    """Reads and changes the records of one base URL and one namespace."""

    def __init__(
        self,
        store: Store,
        *,
        base_url: str,
        namespace: str,
        key_retention: float,
        budget_micros: int | None,
    ) -> None:
        super().__init__(store, base_url=base_url, namespace=namespace, budget_micros=budget_micros)
        self.key_retention = key_retention

    def claim(
        self,
        wanted: Claim,
        sender: str,
        *,
        hold_micros: int | None,
        resendable: bool,
        budgets: Sequence[Budget] = (),
    ) -> ClaimResult:
        """
        Decide whether one send may go out. If the call is new, reserve `hold_micros` in all its
        budgets, or in none. Without `hold_micros`, a new call is only looked up.
        """
        accounts: list[Account] = []
        now = 0.0

        def change(transaction: Transaction, found: Claim | None) -> tuple[ClaimDecision, Claim]:
            nonlocal now, accounts
            now = transaction.now
            if found is None or found.state == "refused":
                if hold_micros is None:
                    return ClaimDecision.UNPRICED, wanted
                accounts = self._accounts(transaction, wanted, budgets)
                for account in accounts:
                    if account.limit_micros is not None:
                        transaction.limits[account.name] = account.limit_micros
                new = _new_claim(wanted, found, now, hold_micros, budgets)
                new.senders = {sender: now}
                return ClaimDecision.SEND, self._save(transaction, found, new)
            if found.digest != wanted.digest:
                return ClaimDecision.CONFLICT, found
            if found.state == "accepted":
                return ClaimDecision.RECORDED, found
            if sender in found.senders:
                return ClaimDecision.SEND, found
            if is_being_sent(found, now):
                return ClaimDecision.BUSY, found
            # Sume may keep idempotency keys apart by API key, so a new API key must not resend.
            if not resendable or self.is_old(found, now) or found.fingerprint != wanted.fingerprint:
                return ClaimDecision.UNKNOWN, found
            resent = changed(found, senders={**found.senders, sender: now})
            return ClaimDecision.SEND, self._save(transaction, found, resent)

        try:
            return ClaimResult(*self._change(wanted, change, expires=True), now)
        except NoRoomError as error:
            totals = error.totals
        full = next(
            account.as_full(totals[account.name])
            for account in accounts
            if account.name in totals
            and not totals[account.name].has_room(hold_micros or 0, account.limit_micros)
        )
        return ClaimResult(ClaimDecision.OVER_BUDGET, wanted, now, full)

    def end_send(self, claim: Claim, sender: str, *, had_no_effect: bool) -> Claim:
        """Record a send that brought no receipt."""

        def change(transaction: Transaction, found: Claim | None) -> Claim:
            if found is None or sender not in found.senders:
                return found or claim
            senders = dict(found.senders)
            began = senders.pop(sender)
            since = found.unknown_since
            if not had_no_effect:
                since = min(began, since or began)
            left = changed(found, senders=senders, unknown_since=since)
            if left.open_since is None:
                left.state = "refused"
            return self._save(transaction, found, left)

        return self._change(claim, change)

    def accept(self, claim: Claim, job_id: str, reply: str) -> Claim:
        """Record a receipt, even if the claim was closed or pruned. The first job id is kept."""

        def change(transaction: Transaction, found: Claim | None) -> Claim:
            if found is None:
                return self._save(transaction, None, _accepted(claim, job_id, reply))
            if found.job_id or found.digest != claim.digest or (found.is_nameless and not job_id):
                return found
            accepted = changed(_accepted(found, job_id, reply), sent_key=claim.sent_key)
            return self._save(transaction, found, accepted)

        return self._change(claim, change)

    def adopt(
        self,
        wanted: Claim,
        job_id: str,
        reply: str,
        *,
        hold_micros: int,
        budgets: Sequence[Budget] = (),
    ) -> Claim:
        """
        Record an earlier purchase, and count it in its budgets even past their limits. A claim
        that names a job, or is another request's, is returned unchanged.
        """
        is_known_job = self.find_by_job(job_id) is not None
        # The index cannot stop two workers that adopt one job at once. This record can.
        digest = hashlib.sha256(job_id.encode(errors="surrogatepass")).hexdigest()
        marker = f"{self.scope}/adopted/{digest}"

        def change(transaction: Transaction, found: Claim | None) -> Claim:
            if found is None or found.state == "refused":
                claim = _new_claim(wanted, found, transaction.now, hold_micros, budgets)
            elif found.job_id or found.digest != wanted.digest:
                return found
            else:
                claim = found
            if is_known_job or marker in transaction.found:  # its cost is counted already
                claim = changed(claim, hold_micros=0, cost_micros=0, settled_at=transaction.now)
            else:
                transaction.written[marker] = {"key": claim.key}
            return self._save(transaction, found, _accepted(claim, job_id, reply))

        return self._change(wanted, change, marker)

    def abandon(self, claim: Claim) -> Claim:
        """Record that an operator says nothing was bought, unless the claim has changed since."""

        def change(transaction: Transaction, found: Claim | None) -> Claim:
            if found != claim or is_being_sent(claim, transaction.now):
                return found or claim
            refused = changed(claim, state="refused", senders={}, unknown_since=None, reply=None)
            refused.job_id = refused.cost_micros = refused.settled_at = None
            return self._save(transaction, found, refused)

        return self._change(claim, change)

    def settle(self, key: str, job_id: str, status: str, cost_micros: int | None) -> None:
        """Record how a job ended and, once Sume knows it, what it cost."""

        def change(transaction: Transaction) -> Claim | None:
            found = self._claims(transaction, [key]).get(key)
            if found is None or found.job_id != job_id:
                return None
            ended = changed(found, job_status=(found.is_settled and found.job_status) or status)
            if not found.is_settled and cost_micros is not None:
                ended.cost_micros, ended.settled_at = cost_micros, transaction.now
            return self._save(transaction, found, ended) if ended != found else found

        found = self.store.update(self._claim_names([key]), change)
        if found and found.hold_micros == found.cost_micros == 0:
            # `adopt` recorded the job under a second key. Its first key holds the money.
            first = self.find_by_job(job_id)
            if first and not first.is_settled:
                self.settle(first.key, job_id, status, cost_micros)

    def forget(self, claims: Sequence[Claim]) -> list[Claim]:
        """Delete the claims that have not changed, and return them. Their money stays counted."""
        named = {self._claim_name(claim.key): claim for claim in claims}

        def change(transaction: Transaction) -> list[Claim]:
            for name, record in transaction.found.items():
                claim = named[name]
                if claim_from(record) == claim:
                    transaction.written[name] = None
                    if not claim.is_settled:  # the cost will never be known; count the reservation
                        spent = changed(claim, cost_micros=claim.hold_micros)
                        recount(transaction, self.scope, claim, spent)
            return [named[name] for name in transaction.written]

        return self.store.update(list(named), change) if named else []

    def is_old(self, claim: Claim, now: float) -> bool:
        """Whether Sume may have forgotten the key of an open claim."""
        since = claim.open_since
        return since is not None and now - since >= self.key_retention

    def set_budget(self, business_id: str, micros: int | None) -> None:
        name = f"{self.scope}/account/{business_id}"

        def change(transaction: Transaction) -> None:
            record = transaction.found.get(name, {"business_id": business_id})
            transaction.written[name] = {**record, "budget_micros": micros}

        self.store.update([name], change)

    def update_upload(self, digest: str, change: Callable[[Document | None], Document]) -> Document:
        """Atomically merge the result of `change` into an upload's record. It may run again."""
        name = f"{self.scope}/upload/{digest}"

        def run(transaction: Transaction) -> Document:
            old = transaction.found.get(name)
            record = {"created_at": transaction.now, **(old or {}), **change(old)}
            transaction.written[name] = record
            return record

        return self.store.update([name], run)

    def _change(
        self,
        claim: Claim,
        change: Callable[[Transaction, Claim | None], T],
        *other_names: str,
        expires: bool = False,
    ) -> T:
        name = self._claim_name(claim.key)
        account = [f"{self.scope}/account/{claim.business_id}"] if claim.business_id else []

        def run(transaction: Transaction) -> T:
            record = transaction.found.get(name)
            result = change(transaction, claim_from(record) if record else None)
            if transaction.written and account and account[0] not in transaction.found:
                transaction.written[account[0]] = {"business_id": claim.business_id}
            return result

        return self.store.update([name, *account, *other_names], run, expires=expires)

    def _save(self, transaction: Transaction, old: Claim | None, new: Claim) -> Claim:
        recount(transaction, self.scope, old, new)
        transaction.written[self._claim_name(new.key)] = record_of(new)
        return new

    def _accounts(
        self, transaction: Transaction, claim: Claim, budgets: Sequence[Budget]
    ) -> list[Account]:
        accounts = [budget_account(self.scope, budget, transaction.now) for budget in budgets]
        if not claim.business_id:
            return accounts
        record = transaction.found.get(f"{self.scope}/account/{claim.business_id}")
        own = business_account(self.scope, claim.business_id, record, self.budget_micros)
        return [own, *accounts]


def _new_claim(
    wanted: Claim, refused: Claim | None, now: float, hold_micros: int, budgets: Sequence[Budget]
) -> Claim:
    return changed(
        wanted,
        created_at=now,
        hold_micros=hold_micros,
        budget_periods=[period_name(budget, now) for budget in budgets],
        unknown_fields=refused.unknown_fields if refused else {},
    )


def _accepted(claim: Claim, job_id: str, reply: str) -> Claim:
    return changed(
        claim, state="accepted", senders={}, unknown_since=None, job_id=job_id, reply=reply
    )


def is_being_sent(claim: Claim, now: float) -> bool:
    return any(is_working(sender, now - began) for sender, began in claim.senders.items())
