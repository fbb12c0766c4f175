"""What `on_event` is told."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Literal, TypeAlias

from ..errors import BudgetExceededError, LedgerError, SpendCapError, SumeError
from ..ledger.budgets import Budget, load_time_zones
from ..ledger.records import Claim
from ..money import to_usd
from ..runtime.public import public
from ..transport.flow import Flow

if TYPE_CHECKING:
    from . import Session

EventType: TypeAlias = Literal["bought", "repeated", "refused", "settled"]


@public()
@dataclass(frozen=True)
class BudgetTotal:
    """One budget of a call, just after an event."""

    #: The name of the `Budget`, or the business id.
    name: str
    #: `None` if there is no limit, or if this client was not given that `Budget`.
    limit_usd: Decimal | None
    #: What is spent and reserved.
    total_usd: Decimal


@public()
@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that happened to a paid call."""

    type: EventType
    #: `bought`: what was reserved. `settled`: the final cost. `repeated`: 0. `refused`: the price,
    #: if a cap or a budget refused it, and else 0.
    usd: Decimal
    model: str | None
    business_id: str | None
    tags: Mapping[str, str]
    #: It is empty if the ledger could not be read.
    budgets: tuple[BudgetTotal, ...]
    idempotency_key: str
    job_id: str | None
    #: Why the call was refused.
    error: SumeError | None = None


Listener: TypeAlias = Callable[[Event], Awaitable[object] | object]


def read_event(
    session: "Session",
    kind: EventType,
    claim: Claim,
    error: SumeError | None,
    budgets: tuple[Budget, ...],
) -> Flow[Event]:
    spends = []
    if not isinstance(error, LedgerError):  # else it would fail again
        with suppress(SumeError):
            yield from load_time_zones(budgets)
            spends = yield from session.in_thread(lambda ledger: ledger.spends_of(claim, budgets))
    if kind == "bought" and claim.cost_micros == claim.hold_micros == 0:
        kind = "repeated"  # Sume answered with a job that was counted before
    usd = {"bought": to_usd(claim.hold_micros), "settled": claim.cost_usd}.get(kind)
    if isinstance(error, BudgetExceededError):
        usd = error.needed_usd
    elif isinstance(error, SpendCapError):
        usd = error.estimate_usd
    return Event(
        type=kind,
        usd=usd or to_usd(0),
        model=claim.model,
        business_id=claim.business_id,
        tags=dict(claim.tags),
        budgets=tuple(
            BudgetTotal(spend.budget or spend.business_id, spend.budget_usd, spend.total_usd)
            for spend in spends
        ),
        idempotency_key=claim.sent_key,
        job_id=claim.job_id,
        error=error,
    )
