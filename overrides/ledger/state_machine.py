"""
The state machine. Each method is one atomic step that is harmless to repeat.

    (none), refused --claim--> open --accept--> accepted --settle--> accepted, with its cost
                               open --leave---> refused, if no send had an effect
"""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ..money import to_usd
from .entry import Entry
from .keys import first_key
from .records import Account, Claim, Spend
from .senders import is_working
from .store import Row, Rows, Store, T


class ClaimDecision(enum.Enum):
    SEND = "the claim is the caller's, and so is the duty to report back"
    RECORDED = "it has been bought"
    CONFLICT = "the key belongs to another request"
    BUSY = "another worker is sending it"
    UNKNOWN = "it may have been bought, and a resend could buy it again"
    UNPRICED = "it is new, so it needs a price"
    OVER_BUDGET = "it is new, and does not fit"


class ClaimResult(NamedTuple):
    decision: ClaimDecision
    claim: Claim
    #: The store's clock, read at some moment during the call to `claim`.
    now: float


class LedgerStateMachine:
    """The records of one base URL and one namespace."""

    def __init__(
        self,
        store: Store[Any],
        *,
        base_url: str,
        namespace: str,
        key_retention: float,
        budget_micros: int | None,
    ) -> None:
        self.store = store
        self.key_retention = key_retention
        self.budget_micros = budget_micros
        scope = hashlib.sha256(f"{base_url}\n{namespace}".encode()).hexdigest()[:24]
        self._claims = f"{scope}/claim/"
        self._accounts = f"{scope}/account/"
        self._uploads = f"{scope}/upload/"

    def claim(
        self, wanted: Claim, sender: str, *, hold_micros: int | None, resendable: bool
    ) -> ClaimResult:
        """Decide whether one send may go out, and reserve its money if so."""

        def change(entry: Entry) -> tuple[ClaimDecision, Claim]:
            found, now = entry.claim, entry.now
            if found is None or found.state == "refused":
                if hold_micros is None:
                    return ClaimDecision.UNPRICED, wanted
                if not self._fits(entry.account, hold_micros):
                    return ClaimDecision.OVER_BUDGET, wanted
                new = replace(
                    wanted, created_at=now, hold_micros=hold_micros, senders={sender: now}
                )
                return ClaimDecision.SEND, entry.save(new)
            if found.digest != wanted.digest:
                return ClaimDecision.CONFLICT, found
            if found.state == "accepted":
                return ClaimDecision.RECORDED, found
            if sender in found.senders:
                return ClaimDecision.SEND, found
            if _is_busy(found, now):
                return ClaimDecision.BUSY, found
            # Sume may keep keys apart by API key, so a rotated key cannot count on a replay.
            if not resendable or self.is_old(found, now) or found.fingerprint != wanted.fingerprint:
                return ClaimDecision.UNKNOWN, found
            return ClaimDecision.SEND, entry.save(
                replace(found, senders={**found.senders, sender: now})
            )

        return self._change(wanted, lambda entry: ClaimResult(*change(entry), entry.now))

    def leave(self, claim: Claim, sender: str, *, had_no_effect: bool) -> Claim:
        """Report a send that brought no receipt."""

        def change(entry: Entry) -> Claim:
            found = entry.claim or claim
            if entry.claim is None or sender not in found.senders:
                return found
            senders = dict(found.senders)
            began = senders.pop(sender)
            since = found.unknown_since
            if not had_no_effect:
                since = min(began, since or began)
            left = replace(found, senders=senders, unknown_since=since)
            if left.open_since is None:
                left.state = "refused"
            return entry.save(left)

        return self._change(claim, change)

    def accept(self, claim: Claim, job_id: str, reply: str) -> Claim:
        """Record a receipt, whatever had become of its claim. The first that names a job stands."""

        def change(entry: Entry) -> Claim:
            found = entry.claim
            if found and (found.job_id or found.digest != claim.digest):
                return found
            facts: dict[str, Any] = {"job_id": job_id, "reply": reply, "unknown_since": None}
            return entry.save(replace(claim, state="accepted", senders={}, **facts))

        return self._change(claim, change)

    def abandon(self, claim: Claim) -> Claim:
        """Take an operator's word that nothing was bought, unless the claim has moved on."""

        def change(entry: Entry) -> Claim:
            if entry.claim != claim or _is_busy(claim, entry.now):
                return entry.claim or claim
            return entry.save(replace(claim, state="refused", senders={}, unknown_since=None))

        return self._change(claim, change)

    def settle(self, key: str, job_id: str, status: str, cost_micros: int | None) -> None:
        """Record how a job ended and, once Sume knows it, what it cost."""

        def change(entry: Entry) -> None:
            found = entry.claim
            if found and found.job_id == job_id and not found.is_settled:
                entry.save(replace(found, job_status=status, cost_micros=cost_micros))

        claim = self.find(key)
        if claim and (claim.job_status, claim.cost_micros) != (status, cost_micros):
            self._change(claim, change)

    def forget(self, claim: Claim) -> bool:
        """Delete a claim, unless it has moved on."""

        def change(entry: Entry) -> bool:
            if entry.claim == claim:
                entry.delete(claim)
            return entry.claim == claim

        return self._change(claim, change)

    def is_old(self, claim: Claim, now: float) -> bool:
        since = claim.open_since
        return since is not None and now - since >= self.key_retention

    def now(self) -> float:
        return self.store.update([self._claims], lambda rows: rows.now)

    def find(self, key: str) -> Claim | None:
        """Return the claim that any key of its sequence names. A caller's own may look like one."""
        found = self.store.get(self._claims + key)
        if not found and first_key(key) != key:
            found = self.store.get(self._claims + first_key(key))
        return Claim(**found) if found else None

    def claims(self) -> list[Claim]:
        found = (Claim(**document) for document in self.store.scan(self._claims))
        return sorted(found, key=lambda claim: claim.created_at)

    def unsettled(self, business_id: str) -> list[Claim]:
        return [Claim(**document) for document in self.store.tagged(self._accounts + business_id)]

    def set_budget(self, business_id: str, micros: int | None) -> None:
        name = self._accounts + business_id

        def change(rows: Rows) -> None:
            account = Account(**rows.found.get(name, {"business_id": business_id}))
            rows.written[name] = Row(vars(replace(account, budget_micros=micros)))

        self.store.update([name], change)

    def spend(self, business_id: str) -> Spend:
        found = self.store.get(self._accounts + business_id)
        return self._spend(Account(**found or {"business_id": business_id}))

    def spends(self) -> list[Spend]:
        found = (self._spend(Account(**document)) for document in self.store.scan(self._accounts))
        return sorted(found, key=lambda spend: spend.business_id)

    def uploaded(self, digest: str) -> str | None:
        found = self.store.get(self._uploads + digest)
        return found["url"] if found else None

    def remember_upload(self, digest: str, url: str, *, instead_of: str | None) -> str:
        """Return the content's URL: this one, unless another worker's came first."""
        name = self._uploads + digest

        def change(rows: Rows) -> str:
            current: str | None = rows.found.get(name, {}).get("url")
            if current and current != instead_of:
                return current
            rows.written[name] = Row({"url": url, "created_at": rows.now})
            return url

        return self.store.update([name], change)

    def _change(self, claim: Claim, change: Callable[[Entry], T]) -> T:
        name = self._claims + claim.key
        account = claim.business_id and self._accounts + claim.business_id
        return self.store.update(
            [name, account] if account else [name],
            lambda rows: change(Entry(rows, name, account, claim.business_id)),
        )

    def _budget(self, account: Account) -> int | None:
        return self.budget_micros if account.budget_micros is None else account.budget_micros

    def _fits(self, account: Account | None, micros: int) -> bool:
        if account is None or (budget := self._budget(account)) is None:
            return True
        return account.settled_micros + account.reserved_micros + micros <= budget

    def _spend(self, account: Account) -> Spend:
        budget = self._budget(account)
        total = account.settled_micros + account.reserved_micros
        return Spend(
            business_id=account.business_id,
            budget_usd=None if budget is None else to_usd(budget),
            settled_usd=to_usd(account.settled_micros),
            reserved_usd=to_usd(account.reserved_micros),
            total_usd=to_usd(total),
            remaining_usd=None if budget is None else to_usd(max(budget - total, 0)),
        )


def _is_busy(claim: Claim, now: float) -> bool:
    return any(is_working(sender, now - began) for sender, began in claim.senders.items())
