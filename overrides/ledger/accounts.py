"""Accounts: the running totals of each business id and of each period of a `Budget`."""

from datetime import datetime
from typing import NamedTuple

from ..money import read_budget, to_usd
from .budgets import Budget, period_of
from .layout import Document, accounts_of
from .records import Claim, FullBudget, Spend
from .transaction import Totals, Transaction


class Account(NamedTuple):
    #: The name under which the store keeps its totals.
    name: str
    limit_micros: int | None
    business_id: str = ""
    budget: str | None = None
    resets_at: datetime | None = None

    def spend(self, totals: Totals) -> Spend:
        limit = self.limit_micros
        return Spend(
            business_id=self.business_id,
            budget_usd=None if limit is None else to_usd(limit),
            settled_usd=to_usd(totals.settled),
            reserved_usd=to_usd(totals.reserved),
            total_usd=to_usd(sum(totals)),
            remaining_usd=None if limit is None else to_usd(max(limit - sum(totals), 0)),
            budget=self.budget,
            resets_at=self.resets_at,
        )

    def as_full(self, totals: Totals) -> FullBudget:
        limit = self.limit_micros or 0
        return FullBudget(
            name=self.budget or self.business_id,
            is_business_id=self.budget is None,
            limit_usd=to_usd(limit),
            settled_usd=to_usd(totals.settled),
            reserved_usd=to_usd(totals.reserved),
            remaining_usd=to_usd(max(limit - sum(totals), 0)),
            resets_at=self.resets_at,
            account=self.name,
        )


def business_account(
    scope: str, business_id: str, record: Document | None, default_micros: int | None
) -> Account:
    """Return a business id's account. Its limit is the budget in `record`, or else the default."""
    own = record.get("budget_micros") if record else None
    limit = default_micros if own is None else own
    return Account(f"{scope}/account/{business_id}", limit, business_id)


def period_name(budget: Budget, now: float) -> str:
    """Name the period that holds `now`. The name is a stored format."""
    period = period_of(budget, now)
    return f"{budget.per}/{period[0].isoformat()}/{budget.name}" if period else f"all/{budget.name}"


def budget_account(scope: str, budget: Budget, now: float) -> Account:
    period = period_of(budget, now)
    name = f"{scope}/budget/{period_name(budget, now)}"
    resets_at = period[1] if period else None
    return Account(name, read_budget(budget.limit_usd), budget=budget.name, resets_at=resets_at)


def recount(transaction: Transaction, scope: str, old: Claim | None, new: Claim) -> None:
    """Take the old state of a claim out of its totals, and put the new state in."""
    for sign, claim in (-1, old), (1, new):
        if claim is not None:
            for account in accounts_of(scope, claim.business_id, claim.budget_periods):
                cost = claim.cost_micros or 0
                transaction.add(account, sign * claim.reserved_micros, sign * cost)
