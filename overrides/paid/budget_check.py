"""When a budget is full: record the cost of finished jobs. If it is still full, refuse the call."""

from __future__ import annotations

import time
from dataclasses import dataclass
from datetime import UTC, datetime

from ..errors import BudgetExceededError
from ..ledger.store import BudgetFullError
from ..money import to_usd
from ..runtime.call import Operation
from ..session import Session
from ..transport.flow import Flow, Sleep
from .recovery import reconcile

#: How many of a budget's unsettled claims one check looks at, oldest first.
MAX_CLAIMS = 1000
#: A client stops checking a budget once it has wasted this many polls on it in one period. So a
#: stream of refused calls does not poll the same running jobs again and again.
MAX_WASTED_POLLS, PERIOD_SECONDS = 30, 60.0


@dataclass
class _Period:
    ends_at: float
    wasted_polls: int = 0
    #: Until when other calls should wait for the check that is running.
    checking_until: float = 0


class _Periods(dict[str, _Period]):
    """By the name of the account."""


def settle_finished_jobs(session: Session, account: str) -> Flow[None]:
    """A job that failed, or cost less than its estimate, gives money back to the budget."""
    periods, now = session.shared(_Periods), time.monotonic()
    for name, period in periods.copy().items():
        if max(period.ends_at, period.checking_until) <= now:
            periods.pop(name, None)
    period = periods.setdefault(account, _Period(now + PERIOD_SECONDS))
    if now < period.checking_until:  # another call is at it, and may free money for this one
        while time.monotonic() < period.checking_until:
            yield Sleep(0.02)
    elif period.wasted_polls < MAX_WASTED_POLLS:
        period.checking_until = now + session.api.timeout
        try:
            claims = yield from session.use_ledger(lambda it: it.unsettled(account, MAX_CLAIMS))
            # The caller is waiting, so search only the latest jobs for claims with no receipt.
            report = yield from reconcile(session, claims, max_pages=2)
        finally:
            period.checking_until = 0
        if not report.settled or len(claims) > MAX_WASTED_POLLS:
            period.wasted_polls += len(claims) - len(report.settled)


def over_budget_error(operation: Operation, full: BudgetFullError) -> BudgetExceededError:
    spend, needed = full.spend, to_usd(full.needed_micros)
    name, limit = spend.budget or spend.business_id, spend.budget_usd or 0
    remedy = "the Budget's limit" if spend.budget else "the budget with ledger.set_budget()"
    resets = f" It resets at {spend.resets_at.isoformat()}." if spend.resets_at else ""
    error = BudgetExceededError(
        f"{operation} needs ${needed}, and {name} has ${spend.remaining_usd} left of its budget of "
        f"${spend.budget_usd} (${spend.settled_usd} spent, ${spend.reserved_usd} reserved). "
        f"Nothing was sent. Wait for its jobs to end, or raise {remedy}.{resets}"
    )
    error.budget, error.needed_usd = name, needed
    error.remaining_usd, error.resets_at = spend.remaining_usd, spend.resets_at
    if spend.settled_usd + needed <= limit:  # a running job may give its money back
        error.retryable = True
    elif spend.resets_at and needed <= limit:
        error.retryable = True
        error.retry_after = max((spend.resets_at - datetime.now(UTC)).total_seconds(), 0)
    return error
