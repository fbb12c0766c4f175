"""When a budget is full: record the cost of finished jobs. If it is still full, refuse the call."""

from __future__ import annotations

import time
from collections import Counter
from datetime import UTC, datetime

from ..errors import BudgetExceededError
from ..ledger.store import BudgetFullError
from ..money import to_usd
from ..runtime.call import Operation
from ..session import Session
from ..transport.flow import Flow
from .recovery import reconcile

#: How many of a budget's unsettled claims one check looks at, oldest first.
MAX_CLAIMS = 1000
#: A client stops checking a budget once it has wasted this many polls on it in one period. So a
#: stream of refused calls does not poll the same running jobs again and again.
MAX_WASTED_POLLS, PERIOD_SECONDS = 30, 60.0


class _WastedPolls(Counter[str]):
    """One client's count for each account, in the current period."""

    ends_at = 0.0


def settle_finished_jobs(session: Session, account: str) -> Flow[None]:
    """A job that failed, or cost less than its estimate, gives money back to the budget."""
    wasted, now = session.shared(_WastedPolls), time.monotonic()
    if now >= wasted.ends_at:
        wasted.clear()
        wasted.ends_at = now + PERIOD_SECONDS

    def check() -> Flow[None]:
        claims = yield from session.use_ledger(lambda it: it.unsettled(account, MAX_CLAIMS))
        # The caller is waiting, so search only the latest jobs for claims with no receipt.
        report = yield from reconcile(session, claims, max_pages=2)
        if not report.settled or len(claims) > MAX_WASTED_POLLS:
            wasted[account] += len(claims) - len(report.settled)

    if wasted[account] < MAX_WASTED_POLLS:
        yield from session.run_or_wait(account, check())  # another call's check frees money too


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
