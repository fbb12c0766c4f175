"""
The state machine. Each method is one atomic step that is harmless to repeat.

    (none), refused --claim--> open --accept--> accepted --settle--> accepted, with its cost
                               open --leave---> refused, if no send had an effect
"""

from __future__ import annotations

import enum
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..money import read_budget, to_usd
from .budgets import Budget, period_of
from .documents import DocumentUpdate
from .entry import Entry, accounts_of
from .keys import first_key
from .records import Account, Claim, FullBudget, Spend
from .senders import is_working
from .store import Document, Row, Rows, Store, T


class ClaimDecision(enum.Enum):
    SEND = "the claim is the caller's, and so is the duty to report back"
    RECORDED = "it has been bought"
    CONFLICT = "the key belongs to another request"
    BUSY = "another worker is sending it"
    UNKNOWN = "it may have been bought, and a resend could buy it again"
    UNPRICED = "it is new, so it needs a price"
    OVER_BUDGET = "it is new, and does not fit"


@dataclass
class ClaimResult:
    decision: ClaimDecision
    claim: Claim
    #: The store's clock, read at some moment during the call to `claim`.
    now: float
    #: With `OVER_BUDGET`, the budget that has no room.
    full: FullBudget | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.decision, self.claim, self.now))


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
        self._scope = scope
        self._claims = f"{scope}/claim/"
        self._accounts = f"{scope}/account/"
        self._uploads = f"{scope}/upload/"

    def claim(
        self,
        wanted: Claim,
        sender: str,
        *,
        hold_micros: int | None,
        resendable: bool,
        budgets: Sequence[Budget] = (),
    ) -> ClaimResult:
        """Decide whether one send may go out, and reserve its money if so."""
        wanted = self._with_periods(wanted, budgets)
        full: FullBudget | None = None

        def change(entry: Entry) -> tuple[ClaimDecision, Claim]:
            nonlocal full
            found, now = entry.claim, entry.now
            if found is None or found.state == "refused":
                if hold_micros is None:
                    return ClaimDecision.UNPRICED, wanted
                if full := self._find_full(entry, wanted, budgets, hold_micros):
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

        return self._change(wanted, lambda entry: ClaimResult(*change(entry), entry.now, full))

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
                at = None if cost_micros is None else entry.now
                entry.save(
                    replace(found, job_status=status, cost_micros=cost_micros, settled_at=at)
                )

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

    def unsettled(self, budget: FullBudget | str, limit: int = 200) -> list[Claim]:
        """Return the oldest claims that still hold money in a budget, or of a business id."""
        name = self._accounts + budget if isinstance(budget, str) else budget.account
        held = [claim for claim in self.claims() if not claim.is_settled]
        return [claim for claim in held if name in accounts_of(self._scope, claim)][:limit]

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

    def adopt(
        self,
        wanted: Claim,
        job_id: str,
        reply: str,
        *,
        hold_micros: int,
        budgets: Sequence[Budget] = (),
    ) -> Claim:
        """Record an earlier purchase, and count it in its budgets even past their limits."""
        wanted = self._with_periods(wanted, budgets)
        is_counted = self.find_by_job(job_id) is not None

        def change(entry: Entry) -> Claim:
            found = entry.claim
            if found is None or found.state == "refused":
                found = replace(wanted, created_at=entry.now, hold_micros=hold_micros)
            elif found.job_id or found.digest != wanted.digest:
                return found
            if is_counted:
                found = replace(found, hold_micros=0, cost_micros=0, settled_at=entry.now)
            facts: dict[str, Any] = {"job_id": job_id, "reply": reply, "unknown_since": None}
            return entry.save(replace(found, state="accepted", senders={}, **facts))

        return self._change(wanted, change)

    def find_by_job(self, job_id: str) -> Claim | None:
        return next((claim for claim in self.claims() if claim.job_id == job_id), None)

    def find_many(self, keys: Iterable[str]) -> dict[str, Claim]:
        return {key: claim for key in keys if (claim := self.find(key))}

    def update_documents(
        self, kind: str, names: Iterable[str], change: Callable[[DocumentUpdate], T]
    ) -> T:
        prefix, wanted = f"{self._scope}/document/{kind}/", sorted(set(names))

        def run(rows: Rows) -> T:
            found = {d["name"]: json.loads(d["value"]) for d in rows.found.values()}
            update = DocumentUpdate(rows.now, found, self.find_many)
            result = change(update)
            for name, value in update.written.items():
                if value is not None:
                    rows.written[prefix + name] = Row({"name": name, "value": json.dumps(value)})
                elif prefix + name in rows.found:
                    rows.written[prefix + name] = None
            return result

        return self.store.update([prefix + name for name in wanted] or [prefix], run)

    def get_documents(self, kind: str, names: Iterable[str]) -> dict[str, Document]:
        return self.update_documents(kind, names, lambda update: update.found)

    def iter_documents(self, kind: str) -> Iterator[tuple[str, Document]]:
        for found in self.store.scan(f"{self._scope}/document/{kind}/"):
            yield found["name"], json.loads(found["value"])

    def _with_periods(self, claim: Claim, budgets: Sequence[Budget]) -> Claim:
        if not budgets:
            return claim
        now = self.now()
        return replace(claim, budget_periods=[_period_name(budget, now) for budget in budgets])

    def _change(self, claim: Claim, change: Callable[[Entry], T]) -> T:
        names = [self._claims + claim.key, *sorted(accounts_of(self._scope, claim))]
        return self.store.update(names, lambda rows: change(Entry(rows, self._scope, claim.key)))

    def _budget(self, account: Account) -> int | None:
        return self.budget_micros if account.budget_micros is None else account.budget_micros

    def _find_full(
        self, entry: Entry, claim: Claim, budgets: Sequence[Budget], micros: int
    ) -> FullBudget | None:
        own: list[Budget | None] = [None] if claim.business_id else []
        for name, budget in zip(accounts_of(self._scope, claim), [*own, *budgets], strict=False):
            account = entry.account(name)
            limit = read_budget(budget.limit_usd) if budget else self._budget(account)
            total = account.settled_micros + account.reserved_micros
            if limit is not None and total + micros > limit:
                period = period_of(budget, entry.now) if budget else None
                return FullBudget(
                    name=budget.name if budget else account.business_id,
                    is_business_id=budget is None,
                    limit_usd=to_usd(limit),
                    settled_usd=to_usd(account.settled_micros),
                    reserved_usd=to_usd(account.reserved_micros),
                    remaining_usd=to_usd(max(limit - total, 0)),
                    resets_at=period[1] if period else None,
                    account=name,
                )
        return None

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


def _period_name(budget: Budget, now: float) -> str:
    period = period_of(budget, now)
    return (
        f"{budget.per}/{period[0].isoformat()}/{budget.name}" if period else f"ever/{budget.name}"
    )
