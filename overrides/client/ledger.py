"""`sume.ledger`: budgets, and what an operator needs."""

from __future__ import annotations

from datetime import timedelta

from ..ledger.records import Claim, Spend, State
from ..paid import ledger_operations
from ..public import public
from ..runtime.call import Usd
from ..session import Session


@public()
class Ledger:
    """The records of this client's base URL and namespace."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._run = session.runner.run

    def set_budget(self, business_id: str, usd: Usd | None) -> None:
        """Give one business id a budget of its own, for every worker. `None` takes it away."""
        self._run(ledger_operations.set_budget(self._session, business_id, usd))

    def spend(self, business_id: str) -> Spend:
        """Return what the ledger holds for one business id. Nothing is sent."""
        return self._run(ledger_operations.spend(self._session, business_id))

    def spends(self) -> list[Spend]:
        """Return `spend` for every business id."""
        return self._run(self._session.use_ledger(lambda ledger: ledger.spends()))

    def claims(self, *, state: State | None = None, business_id: str | None = None) -> list[Claim]:
        """Return the claims, oldest first."""
        return self._run(ledger_operations.claims(self._session, state, business_id))

    def find(self, key: str) -> Claim | None:
        """Return the claim with this idempotency key or job id."""
        return self._run(ledger_operations.find(self._session, key))

    def reconcile(self, business_id: str | None = None) -> None:
        """Ask Sume about old open claims and unsettled jobs, and record the answers. It is free."""
        self._run(ledger_operations.refresh(self._session, business_id))

    def resolve(
        self,
        key: str,
        *,
        job_id: str | None = None,
        status_url: str | None = None,
        nothing_bought: bool = False,
    ) -> Claim:
        """
        Close an open claim: it bought `job_id`, or nothing. A run needs its `status_url` too.

        After `nothing_bought` the same call is sent as a new one, so be sure.
        """
        return self._run(
            ledger_operations.resolve(self._session, key, job_id, status_url, nothing_bought)
        )

    def prune(self, older_than: timedelta, *, dry_run: bool = False) -> list[Claim]:
        """
        Delete old claims and return them. A pruned call is bought again if it is made again.

        Open claims, uploads, budgets and what was spent all stay.
        """
        return self._run(ledger_operations.prune(self._session, older_than, dry_run))


@public()
class AsyncLedger:
    """The methods of `Ledger`, awaited."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._run = session.async_runner.run

    async def set_budget(self, business_id: str, usd: Usd | None) -> None:
        await self._run(ledger_operations.set_budget(self._session, business_id, usd))

    async def spend(self, business_id: str) -> Spend:
        return await self._run(ledger_operations.spend(self._session, business_id))

    async def spends(self) -> list[Spend]:
        return await self._run(self._session.use_ledger(lambda ledger: ledger.spends()))

    async def claims(
        self, *, state: State | None = None, business_id: str | None = None
    ) -> list[Claim]:
        return await self._run(ledger_operations.claims(self._session, state, business_id))

    async def find(self, key: str) -> Claim | None:
        return await self._run(ledger_operations.find(self._session, key))

    async def reconcile(self, business_id: str | None = None) -> None:
        await self._run(ledger_operations.refresh(self._session, business_id))

    async def resolve(
        self,
        key: str,
        *,
        job_id: str | None = None,
        status_url: str | None = None,
        nothing_bought: bool = False,
    ) -> Claim:
        flow = ledger_operations.resolve(self._session, key, job_id, status_url, nothing_bought)
        return await self._run(flow)

    async def prune(self, older_than: timedelta, *, dry_run: bool = False) -> list[Claim]:
        return await self._run(ledger_operations.prune(self._session, older_than, dry_run))
