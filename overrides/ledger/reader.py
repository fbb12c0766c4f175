"""Finding claims and totals. What each method reads is bounded, whatever the ledger's size."""

import math
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Generic, NamedTuple, TypeVar

from .accounts import budget_account, business_account
from .budgets import Budget
from .keys import first_key
from .layout import END, Document, accounts_of, index_id, scope_of, time_prefix
from .records import Claim, ClaimState, FullBudget, Spend, claim_from
from .store import Store

#: How many records one page holds.
PAGE_SIZE = 500

T = TypeVar("T")


class Page(NamedTuple, Generic[T]):
    items: list[T]
    #: Where the next page starts, or `None` after the last one.
    cursor: str | None


class ClaimFilter(NamedTuple):
    state: ClaimState | None = None
    business_id: str | None = None
    tags: Mapping[str, str] = MappingProxyType({})
    since: float = 0
    until: float = math.inf
    only_unsettled: bool = False

    def matches(self, claim: Claim) -> bool:
        return (
            self.state in (None, claim.state)
            and self.business_id in (None, claim.business_id)
            and self.tags.items() <= claim.tags.items()
            and self.since <= claim.created_at < self.until
            and not (self.only_unsettled and claim.is_settled)
        )

    def indexes(self) -> list[tuple[str, ...]]:
        """
        Name the indexes that can be used. Each one lists every matching claim, and maybe others.
        """
        indexes: list[tuple[str, ...]] = [("tag", *tag) for tag in self.tags.items()]
        if self.business_id is not None:
            indexes.append(("business id", self.business_id))
        if self.state is not None and self.state != "accepted":
            indexes.append(("state", self.state))
        if self.only_unsettled:
            indexes.append(("unsettled",))
        return indexes or [("claims",)]


class LedgerReader:
    """Reads the records of one base URL and one namespace."""

    def __init__(
        self, store: Store, *, base_url: str, namespace: str, budget_micros: int | None
    ) -> None:
        self.store = store
        self.scope = scope_of(base_url, namespace)
        #: The budget of each business id that has none of its own.
        self.budget_micros = budget_micros

    def now(self) -> float:
        return self.store.update([], lambda transaction: transaction.now)

    def find(self, key: str) -> Claim | None:
        """Return the claim that was sent under this key, which may be one of its later keys."""
        return self.find_many([key]).get(key)

    def find_many(self, keys: Iterable[str]) -> dict[str, Claim]:
        keys = list(keys)
        return self._pick_claims(keys, self.store.get(self._claim_names(keys)))

    def find_by_job(self, job_id: str) -> Claim | None:
        """Return the oldest claim that names this job."""
        return next((c for c in self._listed(10, "job", job_id) if c.job_id == job_id), None)

    def unsettled(self, budget: FullBudget, limit: int = 200) -> list[Claim]:
        """Return the oldest claims that still hold money in a budget."""
        name = budget.account
        return [
            claim
            for claim in self._listed(limit, "unsettled", name)
            if name in accounts_of(self.scope, claim.business_id, claim.budget_periods)
        ]

    def page_of_claims(
        self, wanted: ClaimFilter, cursor: str, size: int = PAGE_SIZE
    ) -> Page[Claim]:
        """Return the next matching claims, oldest first. The first cursor is empty."""
        after = cursor or time_prefix(wanted.since - 1e-6)
        before = END if wanted.until == math.inf else time_prefix(wanted.until + 2e-6)
        # With several filters, use the index whose page ends latest. It has the fewest non-matches.
        furthest, rows = "", []
        for words in wanted.indexes():
            page = self.store.page(index_id(self.scope, *words), size, after, before)
            reach = page[-1].entry if len(page) == size else END
            if reach > furthest:
                furthest, rows = reach, page
            if reach == END:
                break
        claims = (claim_from(row.record) for row in rows if self._is_own(row.name, "claim"))
        return Page(list(filter(wanted.matches, claims)), None if furthest == END else furthest)

    def count_claims(self) -> tuple[int, int]:
        """Return how many claims are open, and how many there are in all."""
        count, scope = self.store.count, self.scope
        return count(index_id(scope, "state", "open")), count(index_id(scope, "claims"))

    def spend(self, of: str | Budget, at: float | None = None) -> Spend:
        """Return the totals of a business id, or of the period of a `Budget` that holds `at`."""
        if isinstance(of, Budget):
            account = budget_account(self.scope, of, self.now() if at is None else at)
        else:
            name = f"{self.scope}/account/{of}"
            record = self.store.get([name]).get(name)
            account = business_account(self.scope, of, record, self.budget_micros)
        return account.spend(self.store.totals([account.name])[account.name])

    def page_of_spends(self, cursor: str) -> Page[Spend]:
        """Return the totals of the next business ids, in the order of their ids."""
        rows = self.store.page(index_id(self.scope, "accounts"), PAGE_SIZE, cursor)
        accounts = [
            business_account(self.scope, row.record["business_id"], row.record, self.budget_micros)
            for row in rows
            if self._is_own(row.name, "account")
        ]
        totals = self.store.totals([account.name for account in accounts])
        spends = [account.spend(totals[account.name]) for account in accounts]
        return Page(spends, rows[-1].entry if len(rows) == PAGE_SIZE else None)

    def get_upload(self, digest: str) -> Document | None:
        """Return the record of the uploads of the content that has this SHA-256 digest."""
        name = f"{self.scope}/upload/{digest}"
        return self.store.get([name]).get(name)

    def _listed(self, size: int, *words: str) -> list[Claim]:
        rows = self.store.page(index_id(self.scope, *words), size)
        return [claim_from(row.record) for row in rows if self._is_own(row.name, "claim")]

    def _is_own(self, name: str, kind: str) -> bool:
        return name.startswith(f"{self.scope}/{kind}/")

    def _claim_name(self, key: str) -> str:
        return f"{self.scope}/claim/{key}"

    def _claim_names(self, keys: list[str]) -> list[str]:
        # A caller's own key may look like a later key, so both names are tried. Keys are ASCII.
        names = {name for key in keys if key.isascii() for name in (key, first_key(key))}
        return [self._claim_name(name) for name in names]

    def _pick_claims(self, keys: list[str], records: Mapping[str, Document]) -> dict[str, Claim]:
        name = self._claim_name
        found = {key: records.get(name(key)) or records.get(name(first_key(key))) for key in keys}
        return {key: claim_from(record) for key, record in found.items() if record}
