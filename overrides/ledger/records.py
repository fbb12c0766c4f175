"""What the ledger remembers. The fields of `Claim` and `Account` are a stored format."""

from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Literal, TypeAlias

from ..money import to_usd
from ..public import public

State: TypeAlias = Literal["open", "accepted", "refused"]


@public()
@dataclass(kw_only=True)
class Claim:
    """
    One intent to buy, and what came of it. Times are Unix seconds on the store's clock.

    It is `open` while a send is in flight or its outcome is unknown, `accepted` once Sume has
    given a receipt, and `refused` when it is certain that nothing was bought.
    """

    #: The intent's first key, which names the record.
    key: str
    #: The key on the wire: a later one in the sequence if Sume held a refusal against `key`.
    sent_key: str
    #: The digest of the request, which tells whether a caller's own key is being reused.
    digest: str
    route: str
    business_id: str | None
    take: str
    #: The fingerprint of the API key that sent it.
    fingerprint: str
    state: State = "open"
    created_at: float = 0.0
    #: What it reserves until its cost is known: the estimate, else the cap.
    hold_micros: int = 0
    cost_micros: int | None = None
    #: When each send that has not reported back began.
    senders: dict[str, float] = field(default_factory=dict)
    #: When the first send that reported an unknown outcome began.
    unknown_since: float | None = None
    job_id: str | None = None
    #: How the job ended, once the client has seen it end.
    job_status: str | None = None
    #: Sume's receipt, as JSON text.
    reply: str | None = field(default=None, repr=False)
    #: The model that the request named, if any.
    model: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    #: When its cost was recorded.
    settled_at: float | None = None
    #: The period of each `Budget` that it counts in, fixed when it was claimed.
    budget_periods: list[str] = field(default_factory=list, repr=False)

    @property
    def open_since(self) -> float | None:
        """When the first send that may have arrived began."""
        unknown = [] if self.unknown_since is None else [self.unknown_since]
        return min([*unknown, *self.senders.values()], default=None)

    @property
    def is_nameless(self) -> bool:
        """Whether Sume accepted it with a reply that named no job."""
        return self.state == "accepted" and not self.job_id

    @property
    def is_settled(self) -> bool:
        return self.state == "refused" or self.cost_micros is not None

    @property
    def reserved_micros(self) -> int:
        return 0 if self.is_settled else self.hold_micros

    @property
    def reserved_usd(self) -> Decimal:
        return to_usd(self.reserved_micros)

    @property
    def cost_usd(self) -> Decimal | None:
        return None if self.cost_micros is None else to_usd(self.cost_micros)


@dataclass(kw_only=True)
class Account:
    """Running totals for one business id, so that a claim need not add up its fellows."""

    business_id: str
    budget_micros: int | None = None
    reserved_micros: int = 0
    settled_micros: int = 0


@public()
@dataclass(frozen=True, kw_only=True)
class Spend:
    """What one business id has spent, and may still spend."""

    business_id: str
    #: Its own budget, else the client's `budget_usd`, else `None`.
    budget_usd: Decimal | None
    #: What Sume has captured.
    settled_usd: Decimal
    #: What is held for calls whose cost is not known yet.
    reserved_usd: Decimal
    #: Settled and reserved together: what counts against the budget.
    total_usd: Decimal
    remaining_usd: Decimal | None


@dataclass(frozen=True, kw_only=True)
class FullBudget:
    """The budget that had no room for a claim."""

    #: The name of the `Budget`, or the business id.
    name: str
    is_business_id: bool
    limit_usd: Decimal
    settled_usd: Decimal
    reserved_usd: Decimal
    remaining_usd: Decimal
    resets_at: datetime | None
    #: The name under which the store keeps its totals.
    account: str
