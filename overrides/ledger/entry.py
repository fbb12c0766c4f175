"""One claim and its accounts inside one transaction, which keeps them in step."""

from __future__ import annotations

from dataclasses import replace

from .records import Account, Claim
from .store import Row, Rows


class Entry:
    def __init__(self, rows: Rows, scope: str, key: str) -> None:
        self._rows = rows
        self._scope = scope
        self._name = f"{scope}/claim/{key}"
        self.now = rows.now
        found = rows.found.get(self._name)
        self.claim = Claim(**found) if found else None

    def account(self, name: str) -> Account:
        written = self._rows.written.get(name)
        found = written.document if written else self._rows.found.get(name)
        return Account(**found or {"business_id": name.split("/", 2)[2]})

    def save(self, claim: Claim) -> Claim:
        self._count(claim)
        self._rows.written[self._name] = Row(vars(claim).copy())
        return claim

    def delete(self, claim: Claim) -> None:
        """Delete the claim and keep its money: a hold that was never settled counts as spent."""
        if not claim.is_settled:
            self._count(replace(claim, cost_micros=claim.hold_micros))
        self._rows.written[self._name] = None

    def _count(self, new: Claim) -> None:
        for sign, claim in (-1, self.claim), (1, new):
            if claim is None:
                continue
            for name in accounts_of(self._scope, claim):
                account = self.account(name)
                account.reserved_micros += sign * claim.reserved_micros
                account.settled_micros += sign * (claim.cost_micros or 0)
                self._rows.written[name] = Row(vars(account))


def accounts_of(scope: str, claim: Claim) -> list[str]:
    own = [f"{scope}/account/{claim.business_id}"] if claim.business_id else []
    return own + [f"{scope}/budget/{period}" for period in claim.budget_periods]
