"""Finding claims and totals. What each method reads is bounded, whatever the ledger's size."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

from .budgets import Budget, budget_account
from .records import (
    Account,
    Claim,
    ClaimState,
    Spend,
    budget_name,
    business_account,
    claim_from,
    first_key,
)
from .store import END, Document, Listed, Store, Transaction, accounts_of, index_id, time_prefix

#: How many records one page holds.
PAGE_SIZE = 500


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
    """Reads the records of one scope: one base URL, and one workspace or namespace."""

    def __init__(self, store: Store, scope: str, budget_micros: int | None) -> None:
        self.store = store
        self.scope = scope
        #: The budget of each business id that has none of its own.
        self.budget_micros = budget_micros

    def now(self) -> float:
        return self.store.update([], lambda transaction: transaction.now)

    def find(self, key: str) -> Claim | None:
        """Return the claim that was sent under this key, which may be one of its later keys."""
        return self.find_many([key]).get(key)

    def find_many(self, keys: Iterable[str]) -> dict[str, Claim]:
        keys = list(keys)
        return self.store.update(self._claim_names(keys), partial(self._claims, keys=keys))

    def find_by_job(self, job_id: str) -> Claim | None:
        """Return the oldest claim that names this job."""
        return next(iter(self.claims_of_job(job_id)), None)

    def claims_of_job(self, job_id: str) -> list[Claim]:
        """A job has several claims if it was adopted under other keys. One of them counts it."""
        return [claim for claim in self._oldest(10, "job", job_id) if claim.job_id == job_id]

    def unsettled(self, account: str, limit: int) -> list[Claim]:
        """Return the oldest claims that still hold money in an account."""
        return [
            claim
            for claim in self._oldest(limit, "unsettled", account)
            if account in accounts_of(self.scope, claim.business_id, claim.budget_periods)
        ]

    def latest_claims(self) -> Iterator[Claim]:
        """Yield the claims, newest first, reading a few at a time."""
        for rows in self.store.pages(index_id(self.scope, "claims"), 50, newest_first=True):
            yield from self._own_claims(rows)

    def pages_of_claims(self, wanted: ClaimFilter, size: int = PAGE_SIZE) -> Iterator[list[Claim]]:
        """Yield the matching claims, oldest first."""
        after = time_prefix(wanted.since - 1e-6)
        before = END if wanted.until == math.inf else time_prefix(wanted.until + 2e-6)
        while after != END:
            # Use the index whose page ends latest. It has the fewest non-matches.
            furthest, rows = "", []
            for words in wanted.indexes():
                page = self.store.page(index_id(self.scope, *words), size, after, before)
                reach = page[-1].entry if len(page) == size else END
                if reach > furthest:
                    furthest, rows = reach, page
                if reach == END:
                    break
            yield list(filter(wanted.matches, self._own_claims(rows)))
            after = furthest

    def count_claims(self) -> tuple[int, int]:
        """Return how many claims are open, and how many there are in all."""
        count, scope = self.store.count, self.scope
        return count(index_id(scope, "state", "open")), count(index_id(scope, "claims"))

    def spend(self, of: str | Budget, at: float | None = None) -> Spend:
        """Return the totals of a business id, or of the period of a `Budget` that holds `at`."""
        if isinstance(of, Budget):
            account = budget_account(self.scope, of, self.now() if at is None else at)
        else:
            account = self._business_account(of)
        return self._spends([account])[0]

    def spends_of(self, claim: Claim, budgets: Sequence[Budget]) -> list[Spend]:
        """Return the totals that a claim counts in. Only `budgets` have a known limit."""
        known = [budget_account(self.scope, budget, claim.created_at) for budget in budgets]
        limits = {account.name: account.limit_micros for account in known}
        accounts = [self._business_account(claim.business_id)] if claim.business_id else []
        if not claim.created_at:  # it was refused, so it has no periods
            now = self.now()
            accounts += [budget_account(self.scope, budget, now) for budget in budgets]
        for period in claim.budget_periods:
            name = f"{self.scope}/budget/{period}"
            accounts.append(Account(name, limits.get(name), budget=budget_name(period)))
        return self._spends(accounts)

    def pages_of_spends(self) -> Iterator[list[Spend]]:
        """Yield the totals of the business ids, in the order of their ids."""
        for rows in self.store.pages(index_id(self.scope, "accounts"), PAGE_SIZE):
            found = self._own("account", rows)
            yield self._spends(
                [
                    business_account(self.scope, record["business_id"], found, self.budget_micros)
                    for record in found.values()
                ]
            )

    def get_upload(self, digest: str) -> Document | None:
        """Return the record of the uploads of the content that has this SHA-256 digest."""
        name = f"{self.scope}/upload/{digest}"
        return self.store.get([name]).get(name)

    def _business_account(self, business_id: str) -> Account:
        found = self.store.get([f"{self.scope}/account/{business_id}"])
        return business_account(self.scope, business_id, found, self.budget_micros)

    def _spends(self, accounts: list[Account]) -> list[Spend]:
        totals = self.store.totals([account.name for account in accounts])
        return [account.spend(totals[account.name]) for account in accounts]

    def _oldest(self, size: int, *words: str) -> list[Claim]:
        return self._own_claims(self.store.page(index_id(self.scope, *words), size))

    def _own(self, kind: str, rows: list[Listed]) -> dict[str, Document]:
        """Return the records by name, without those of another index that has the same id."""
        start = f"{self.scope}/{kind}/"
        return {row.name: row.record for row in rows if row.name.startswith(start)}

    def _own_claims(self, rows: list[Listed]) -> list[Claim]:
        return list(map(claim_from, self._own("claim", rows).values()))

    def _claim_name(self, key: str) -> str:
        return f"{self.scope}/claim/{key}"

    def _claim_names(self, keys: list[str]) -> list[str]:
        # A caller's own key may look like a later key, so both names are tried. Keys are ASCII.
        names = {name for key in keys if key.isascii() for name in (key, first_key(key))}
        return [self._claim_name(name) for name in names]

    def _claims(self, transaction: Transaction, keys: Iterable[str]) -> dict[str, Claim]:
        keys, name, records = list(keys), self._claim_name, transaction.found
        transaction.read(self._claim_names(keys))
        found = {key: records.get(name(key)) or records.get(name(first_key(key))) for key in keys}
        return {key: claim_from(record) for key, record in found.items() if record}
