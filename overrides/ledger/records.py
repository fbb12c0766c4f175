"""
What the ledger remembers. The fields of `Claim` and `PrunedClaim`, and the shape of a key, are
stored formats.

A key is a prefix, a colon and the request's digest. If Sume keeps replaying a refusal for it, the
call's later keys end in `.1`, `.2` and so on.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal, NamedTuple, TypeAlias

from ..errors import LedgerError
from ..money import to_usd
from ..runtime.call import dig
from ..runtime.public import public
from .store import Document, Totals

ClaimState: TypeAlias = Literal["open", "accepted", "refused"]

_NOT_IN_PREFIX = re.compile(r"[^A-Za-z0-9._-]")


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
    #: A short hash of each field that its key leaves out, wholly or in part, by the field's name.
    #: `None` if an earlier release made the claim.
    details: dict[str, str] | None = field(default=None, repr=False)
    #: How many of the call's keys lead to jobs that Sume has lost, and must not be sent again.
    dead_keys: int = field(default=0, repr=False)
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


class PrunedClaim(NamedTuple):
    """What stays of a pruned purchase, because Sume may still answer its key with its job."""

    job_status: str | None
    details: dict[str, str] | None
    budget_periods: list[str]
    tags: dict[str, str]
    version: int = 1


class Records(NamedTuple):
    """What the ledger holds for some keys, at one moment."""

    #: The store's clock.
    now: float
    claims: Mapping[str, Claim]
    pruned: Mapping[str, PrunedClaim]
    #: The keys that a live worker is sending.
    being_sent: frozenset[str]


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


class Account(NamedTuple):
    """The running totals of a business id, or of one period of a `Budget`."""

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


def business_account(
    scope: str, business_id: str, found: Mapping[str, Document], default_micros: int | None
) -> Account:
    """Its limit is the budget in its record, if that was `found`, or else the default."""
    name = f"{scope}/account/{business_id}"
    own = found.get(name, {}).get("budget_micros")
    return Account(name, default_micros if own is None else own, business_id)


def witness_of(claim: Claim) -> dict[str, Any]:
    """Return what a new API key needs to try to read a claim's job, and to join its scope."""
    reply = json.loads((claim.reply or "{}").lstrip("\ufeff") or "{}")
    return {
        "job_id": claim.job_id,
        "status_url": dig(reply, "data", "status_url") or dig(reply, "status_url"),
        "fingerprint": claim.fingerprint,
        "created_at": claim.created_at,
    }


def budget_name(period: str) -> str:
    """Return the `Budget`'s name in one of a claim's `budget_periods`."""
    return period.split("/", 1 if period.startswith("all/") else 2)[-1]


def tenant_of(tags: Mapping[str, str]) -> str | None:
    return next((value for name, value in tags.items() if name.lower() == "tenant"), None)


def make_key(business_id: str | None, digest: str) -> str:
    prefix = _NOT_IN_PREFIX.sub("_", business_id[:64]) if business_id else "sume"
    return f"{prefix}:{digest}"


def has_own_key(claim: Claim) -> bool:
    """Whether the caller chose the key. Such a key does not identify the request."""
    return claim.key != make_key(claim.business_id, claim.digest)


def later_key(key: str, step: int) -> str:
    return f"{key}.{step}" if step else key


def key_step(claim: Claim) -> int:
    """Return which of its keys the claim was sent with, from 0."""
    return int(claim.sent_key[len(claim.key) + 1 :] or 0)


def first_key(key: str) -> str:
    later = re.fullmatch(r"([\w.-]+:[0-9a-f]{64})\.\d+", key)
    return later[1] if later else key
