"""One claim and its account inside one transaction, which keeps the two in step."""

from __future__ import annotations

from dataclasses import replace

from .records import Account, Claim
from .store import Row, Rows


class Entry:
    def __init__(
        self, rows: Rows, claim_name: str, account_name: str | None, business_id: str | None
    ) -> None:
        self._rows = rows
        self._claim_name = claim_name
        self._account_name = account_name
        self.now = rows.now
        found = rows.found.get(claim_name)
        self.claim = Claim(**found) if found else None
        self.account = None
        if account_name and business_id:
            self.account = Account(**rows.found.get(account_name, {"business_id": business_id}))

    def save(self, claim: Claim) -> Claim:
        self._count(claim)
        # Tagged while it holds money, so that a full budget can find what to settle.
        tag = None if claim.is_settled else self._account_name
        self._rows.written[self._claim_name] = Row(vars(claim).copy(), tag)
        return claim

    def delete(self, claim: Claim) -> None:
        """Forget the claim and not its money: a hold that was never settled counts as spent."""
        if not claim.is_settled:
            self._count(replace(claim, cost_micros=claim.hold_micros))
        self._rows.written[self._claim_name] = None

    def _count(self, new: Claim) -> None:
        if self.account is None or self._account_name is None:
            return
        before = vars(self.account).copy()
        for sign, claim in (-1, self.claim), (1, new):
            if claim:
                self.account.reserved_micros += sign * claim.reserved_micros
                self.account.settled_micros += sign * (claim.cost_micros or 0)
        if vars(self.account) != before:
            self._rows.written[self._account_name] = Row(vars(self.account).copy())
