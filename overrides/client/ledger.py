"""`sume.ledger`: budgets, reports, and the repairs that an operator may need."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Mapping
from datetime import date, timedelta
from typing import NoReturn, Self

from ..errors import InputError
from ..ledger.budgets import Budget
from ..ledger.records import Claim, ClaimState, Spend
from ..paid import ledger_operations as operations
from ..paid.recovery import ReconcileReport
from ..runtime.call import Usd
from ..runtime.public import public
from ..session import Session


class _SharedNotCopied:
    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "sume.ledger cannot be pickled, because it holds connections and the API key. Make a "
            "client with the same ledger URL in the other process."
        )


@public()
class Ledger(_SharedNotCopied):
    """The record of paid calls for this client's base URL and namespace."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._runner = session.runner

    def set_budget(self, business_id: str, usd: Usd | None) -> None:
        """Give one business id its own budget, for every worker. `None` removes it."""
        self._runner.run(operations.set_budget(self._session, business_id, usd))

    def spend(self, business_id: str | Budget, *, at: date | float | None = None) -> Spend:
        """
        Return the totals of a business id or of a `Budget`. Nothing is sent to Sume.

        For a `Budget` they cover the current period, or the period that holds the time `at`. A
        time with no zone is read in the budget's zone.
        """
        return self._runner.run(operations.spend(self._session, business_id, at))

    def spends(self) -> list[Spend]:
        """Return `spend` for every business id."""
        return self._runner.run(operations.collect(operations.spends(self._session)))

    def claims(
        self,
        *,
        state: ClaimState | None = None,
        business_id: str | None = None,
        tags: Mapping[str, str] | None = None,
        since: date | float | None = None,
        until: date | float | None = None,
    ) -> list[Claim]:
        """Return what `iter_claims` yields, as a list."""
        wanted = operations.read_filter(state, business_id, tags, since, until)
        return self._runner.run(operations.collect(operations.claims(self._session, wanted)))

    def iter_claims(
        self,
        *,
        state: ClaimState | None = None,
        business_id: str | None = None,
        tags: Mapping[str, str] | None = None,
        since: date | float | None = None,
        until: date | float | None = None,
    ) -> Iterator[Claim]:
        """
        Yield the claims that match every filter, oldest first, reading one page at a time.

        A claim must have all of `tags`. It must have been made at `since` or later, and before
        `until`. A date, or a datetime with no zone, is read as UTC.
        """
        wanted = operations.read_filter(state, business_id, tags, since, until)
        return self._runner.iterate(operations.claims(self._session, wanted))

    def find(self, key: str) -> Claim | None:
        """Return the claim with this idempotency key or job id."""
        return self._runner.run(operations.find(self._session, key))

    def reconcile(self, business_id: str | None = None) -> ReconcileReport:
        """Ask Sume about open claims and unsettled jobs, and record the answers. It is free."""
        return self._runner.run(operations.reconcile_all(self._session, business_id))

    def resolve(
        self,
        key: str,
        *,
        job_id: str | None = None,
        status_url: str | None = None,
        nothing_bought: bool = False,
    ) -> Claim:
        """
        Close a claim whose outcome is unknown: say that it bought `job_id`, or nothing.

        A run needs its `status_url` too. After `nothing_bought` the same call is sent as a new
        one, so a wrong answer pays twice.
        """
        return self._runner.run(
            operations.resolve(self._session, key, job_id, status_url, nothing_bought)
        )

    def prune(self, older_than: timedelta, *, dry_run: bool = False) -> list[Claim]:
        """
        Delete old claims and return them. A pruned call is bought again if it is made again.

        Open claims, uploads, budgets and totals stay. To prune very many claims without holding
        them all in memory, use `sume-client ledger prune`.
        """
        return self._runner.run(
            operations.collect(operations.Pruning(self._session, older_than, dry_run))
        )


@public()
class AsyncLedger(_SharedNotCopied):
    """The record of paid calls for this client's base URL and namespace."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._runner = session.async_runner

    async def set_budget(self, business_id: str, usd: Usd | None) -> None:
        """Give one business id its own budget, for every worker. `None` removes it."""
        await self._runner.run(operations.set_budget(self._session, business_id, usd))

    async def spend(self, business_id: str | Budget, *, at: date | float | None = None) -> Spend:
        """
        Return the totals of a business id or of a `Budget`. Nothing is sent to Sume.

        For a `Budget` they cover the current period, or the period that holds the time `at`. A
        time with no zone is read in the budget's zone.
        """
        return await self._runner.run(operations.spend(self._session, business_id, at))

    async def spends(self) -> list[Spend]:
        """Return `spend` for every business id."""
        return await self._runner.run(operations.collect(operations.spends(self._session)))

    async def claims(
        self,
        *,
        state: ClaimState | None = None,
        business_id: str | None = None,
        tags: Mapping[str, str] | None = None,
        since: date | float | None = None,
        until: date | float | None = None,
    ) -> list[Claim]:
        """Return what `iter_claims` yields, as a list."""
        wanted = operations.read_filter(state, business_id, tags, since, until)
        return await self._runner.run(operations.collect(operations.claims(self._session, wanted)))

    def iter_claims(
        self,
        *,
        state: ClaimState | None = None,
        business_id: str | None = None,
        tags: Mapping[str, str] | None = None,
        since: date | float | None = None,
        until: date | float | None = None,
    ) -> AsyncIterator[Claim]:
        """
        Yield the claims that match every filter, oldest first, reading one page at a time.

        A claim must have all of `tags`. It must have been made at `since` or later, and before
        `until`. A date, or a datetime with no zone, is read as UTC.
        """
        wanted = operations.read_filter(state, business_id, tags, since, until)
        return self._runner.iterate(operations.claims(self._session, wanted))

    async def find(self, key: str) -> Claim | None:
        """Return the claim with this idempotency key or job id."""
        return await self._runner.run(operations.find(self._session, key))

    async def reconcile(self, business_id: str | None = None) -> ReconcileReport:
        """Ask Sume about open claims and unsettled jobs, and record the answers. It is free."""
        return await self._runner.run(operations.reconcile_all(self._session, business_id))

    async def resolve(
        self,
        key: str,
        *,
        job_id: str | None = None,
        status_url: str | None = None,
        nothing_bought: bool = False,
    ) -> Claim:
        """
        Close a claim whose outcome is unknown: say that it bought `job_id`, or nothing.

        A run needs its `status_url` too. After `nothing_bought` the same call is sent as a new
        one, so a wrong answer pays twice.
        """
        return await self._runner.run(
            operations.resolve(self._session, key, job_id, status_url, nothing_bought)
        )

    async def prune(self, older_than: timedelta, *, dry_run: bool = False) -> list[Claim]:
        """
        Delete old claims and return them. A pruned call is bought again if it is made again.

        Open claims, uploads, budgets and totals stay. To prune very many claims without holding
        them all in memory, use `sume-client ledger prune`.
        """
        return await self._runner.run(
            operations.collect(operations.Pruning(self._session, older_than, dry_run))
        )
