"""When a budget is full: record the cost of finished jobs. If it is still full, refuse the call."""

from __future__ import annotations

import time
from weakref import WeakKeyDictionary

from ..errors import BudgetExceededError
from ..ledger.records import Claim, FullBudget
from ..money import to_usd
from ..runtime.call import Operation
from ..session import Session
from ..transport.flow import Flow, Sleep
from .recovery import reconcile

#: How many of a budget's unsettled claims are looked at, oldest first.
MAX_CLAIMS = 1000
#: A claim that was checked less than this many seconds ago counts as recently checked.
RECENT_SECONDS = 60.0
#: The most repeat checks of such claims that one client makes in `RECENT_SECONDS`.
MAX_RECHECKS = 30


class _RecentChecks:
    """Keeps a stream of refused calls from polling the same running jobs again and again."""

    def __init__(self) -> None:
        #: For each check that is running, the budget that it is for.
        self.running: dict[object, str] = {}
        self._checked_at: dict[str, float] = {}
        self._rechecks_left = float(MAX_RECHECKS)
        self._updated_at = time.monotonic()

    def choose(self, claims: list[Claim]) -> list[Claim]:
        now = time.monotonic()
        earned = (now - self._updated_at) * MAX_RECHECKS / RECENT_SECONDS
        allowed, self._updated_at = min(self._rechecks_left + earned, MAX_RECHECKS), now
        recent = {k: at for k, at in self._checked_at.copy().items() if now - at < RECENT_SECONDS}
        again = sorted((c for c in claims if c.key in recent), key=lambda c: recent[c.key])
        again = again[: int(allowed)]
        chosen = [claim for claim in claims if claim.key not in recent] + again
        self._rechecks_left = allowed - len(again)
        self._checked_at = recent | {claim.key: now for claim in chosen}
        return chosen


#: One for each client. The key is its ledger, which its `with_options` views share.
_recent_checks: WeakKeyDictionary[object, _RecentChecks] = WeakKeyDictionary()


def settle_finished_jobs(session: Session, budget: FullBudget) -> Flow[None]:
    """A job that failed, or cost less than its estimate, gives money back to the budget."""
    claims = yield from session.use_ledger(lambda ledger: ledger.unsettled(budget, MAX_CLAIMS))
    checks, this_check = _recent_checks.setdefault(session.ledger, _RecentChecks()), object()
    checks.running[this_check] = budget.account
    try:
        # The caller is waiting, so search only the latest jobs for claims that have no receipt.
        yield from reconcile(session, checks.choose(claims), max_pages=2)
    finally:
        del checks.running[this_check]
    # Other calls may be polling the jobs that this one skipped. Wait, because they may free money.
    others = {check for check, name in checks.running.copy().items() if name == budget.account}
    deadline = time.monotonic() + session.api.timeout
    while others & checks.running.copy().keys() and time.monotonic() < deadline:
        yield Sleep(0.02)


def over_budget_error(operation: Operation, micros: int, budget: FullBudget) -> BudgetExceededError:
    remedy = "raise the budget with ledger.set_budget()"
    if not budget.is_business_id:
        remedy = "raise the Budget's limit"
    resets = f" It resets at {budget.resets_at.isoformat()}." if budget.resets_at else ""
    error = BudgetExceededError(
        f"{operation} needs ${to_usd(micros)}, and {budget.name} has ${budget.remaining_usd} left "
        f"of its budget of ${budget.limit_usd} (${budget.settled_usd} spent, "
        f"${budget.reserved_usd} reserved). Nothing was sent. Wait for its jobs to end, or "
        f"{remedy}.{resets}"
    )
    error.budget, error.needed_usd = budget.name, to_usd(micros)
    error.remaining_usd, error.resets_at = budget.remaining_usd, budget.resets_at
    return error
