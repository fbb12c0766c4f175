"""What the ledger remembers. The fields of `Claim` are a stored format."""

from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal, NamedTuple, TypeAlias

from ..errors import LedgerError
from ..money import to_usd
from ..runtime.public import public

ClaimState: TypeAlias = Literal["open", "accepted", "refused"]


@public()
@dataclass(kw_only=True)
class Claim:
    """
    The ledger's record of one paid call. Times are Unix seconds on the store's clock.

    It is `open` while a send is in flight or its outcome is unknown, `accepted` once Sume has
    given a receipt, and `refused` when it is certain that nothing was bought.
    """

    #: The call's first idempotency key, which names the record.
    key: str
    #: The key that was sent. It differs from `key` if Sume kept replaying a refusal for `key`.
    sent_key: str
    #: A hash of the request. It shows when a caller's own key is reused for another request.
    digest: str
    route: str
    business_id: str | None
    take: str
    #: The fingerprint of the API key that sent it.
    fingerprint: str
    state: ClaimState = "open"
    created_at: float = 0.0
    #: What it reserves until its cost is known: the estimate, or else the cap.
    hold_micros: int = 0
    cost_micros: int | None = None
    #: The start time of each send whose outcome has not been recorded yet.
    senders: dict[str, float] = field(default_factory=dict)
    #: The start time of the first send that ended with an unknown outcome.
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
    #: Stored fields that this release does not know. They are written back unchanged.
    unknown_fields: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def open_since(self) -> float | None:
        """The start time of the first send that may have reached Sume."""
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A claim that an earlier release pickled lacks the newer fields."""
        vars(self).update({"tags": {}, "budget_periods": [], "unknown_fields": {}, **state})


_STORED_FIELDS = Claim.__dataclass_fields__.keys() - {"unknown_fields"}


def claim_from(record: dict[str, Any]) -> Claim:
    unknown = {}
    if not record.keys() <= _STORED_FIELDS:
        unknown = {name: record[name] for name in record if name not in _STORED_FIELDS}
        record = {name: record[name] for name in record if name in _STORED_FIELDS}
    try:
        claim = Claim(**record, unknown_fields=unknown)
    except TypeError as error:
        raise LedgerError(f"A claim in the ledger is damaged ({error}). Restore it.") from None
    claim.tags = claim.tags.copy()  # the memory store would otherwise share it with the caller
    return claim


def record_of(claim: Claim) -> dict[str, Any]:
    record = vars(claim).copy()
    record.update(record.pop("unknown_fields"), tags=claim.tags.copy())
    return record


def changed(claim: Claim, **fields: Any) -> Claim:
    """Do what `dataclasses.replace` does, in a fraction of its time. Every paid call uses it."""
    copy = object.__new__(Claim)
    vars(copy).update(vars(claim), **fields)
    return copy


@public()
@dataclass(frozen=True, kw_only=True)
class Spend:
    """What one business id, or one period of a `Budget`, has spent and may still spend."""

    #: Empty for a `Budget`.
    business_id: str
    #: The limit. For a business id: its own budget, else the client's `budget_usd`, else `None`.
    budget_usd: Decimal | None
    #: What Sume has charged.
    settled_usd: Decimal
    #: What is held for calls whose cost is not known yet.
    reserved_usd: Decimal
    #: Settled and reserved together: what counts against the budget.
    total_usd: Decimal
    remaining_usd: Decimal | None
    #: The name of the `Budget`, or `None` for a business id.
    budget: str | None = None
    #: When the next period starts, or `None` if there are no periods.
    resets_at: datetime | None = None


class FullBudget(NamedTuple):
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
