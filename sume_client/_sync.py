# Generated from overrides/client/aio.py by `nox -s regenerate`. Do not edit.
"""The hand-written members of the client and of its ledger. Each one runs a flow."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self, Unpack, overload

import httpx

from sume_client.overrides.client.base import BaseClient
from sume_client.overrides.errors import InputError
from sume_client.overrides.jobs.receipt import AsyncReceipt, Receipt
from sume_client.overrides.paid.prepare import prepare
from sume_client.overrides.paid.submit import buy
from sume_client.overrides.runtime.call import Call, Paging, PaidOptions, Usd
from sume_client.overrides.runtime.lazy import LazyModule
from sume_client.overrides.runtime.public import public
from sume_client.overrides.transport.flow import T

if TYPE_CHECKING:
    from sume_client.overrides.client.batch import BatchItem
    from sume_client.overrides.client.quote import BatchQuote, Quote
    from sume_client.overrides.client.routing import RequestOptions
    from sume_client.overrides.jobs.download import Downloadable, Writable
    from sume_client.overrides.jobs.result import Result
    from sume_client.overrides.jobs.upload import Uploadable
    from sume_client.overrides.jobs.webhooks import WebhookHeaders
    from sume_client.overrides.ledger.budgets import Budget
    from sume_client.overrides.ledger.records import Claim, ClaimState, Spend
    from sume_client.overrides.paid import ledger_operations as operations
    from sume_client.overrides.paid.recovery import ReconcileReport
    from sume_client.overrides.paid.webhook_delivery import WebhookDelivery
    from sume_client.overrides.session import Session
else:
    operations = LazyModule("sume_client.overrides.paid.ledger_operations")


class SyncClient(BaseClient):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections to Sume and to the ledger. On a view, this does nothing."""
        if self._session.parent:
            return
        self._session.runner.run(self._session.close_ledger())
        self._session.runner.close()

    @property
    def ledger(self) -> Ledger:
        """Budgets, spending reports and the record of each paid call."""
        return Ledger(self._session)

    @overload
    def request(
        self,
        method: str,
        path: str,
        *,
        generation_spend_cap_usd: Usd,
        **options: Unpack[RequestOptions],
    ) -> Receipt: ...

    @overload
    def request(self, method: str, path: str, **options: Unpack[RequestOptions]) -> Any: ...

    def request(
        self,
        method: str,
        path: str,
        *,
        generation_spend_cap_usd: Usd | None = None,
        **options: Unpack[RequestOptions],
    ) -> Any:
        """
        Call any route, with the same spend cap and idempotency checks as a generated method. A paid
        route returns a `Receipt`, and a free route returns its JSON.

        A write to a route that the client does not know is paid, unless `paid=False`.
        """
        from sume_client.overrides.client.routing import read_reply, route

        call, paid = route(method, path, generation_spend_cap_usd, options)
        return self._submit(call, paid) if paid else self._fetch(call, read_reply)

    def resume(self, receipt: str | Mapping[str, Any] | Receipt | AsyncReceipt | Result) -> Receipt:
        """
        Return the receipt for a job's id, a receipt, a result, what `receipt.to_dict()` gave, or a
        dict with a run's `run_id` and `status_url`. Nothing is sent, so it is never awaited.
        """
        from sume_client.overrides.jobs.result import from_saved

        return Receipt(self._session, from_saved(receipt))

    def adopt(
        self,
        method: Callable[..., Receipt],
        bought: str | Mapping[str, Any] | Receipt | AsyncReceipt | Result | None = None,
        /,
        **request: Any,
    ) -> Receipt:
        """
        Record a job or run that was bought without this client, and return its receipt.

        Name it with `id=`, and for a run `status_url=`. If `method` has arguments of those names,
        pass it as `bought` instead, in any form that `resume` takes.

        `request` holds the arguments of the paid `method`, with its cap and business id. That call
        then returns this receipt for free, and the purchase counts in its budgets. Adopting again
        changes nothing; adopting another id raises `InputError`.
        """
        from sume_client.overrides.client.paid_method import adopt

        flow = adopt(self._session, method, bought, request)
        return Receipt(self._session, self._session.runner.run(flow))

    def handle_webhook(
        self,
        body: bytes | str,
        headers: WebhookHeaders,
        secret: str | Sequence[str],
        *,
        tolerance: float = 300,
    ) -> WebhookDelivery:
        """
        Verify an event as `verify_webhook` does, find its claim, and record what the job cost.

        It is safe to call repeatedly, concurrently, and before the submit has returned. If the cost
        cannot be read from Sume, it still returns, and the budget stays reserved. It raises if Sume
        is unreachable and only Sume can tell whether the job is yours. Answer with an error then,
        so that Sume delivers the event again.
        """
        from sume_client.overrides.jobs.webhooks import verify_webhook
        from sume_client.overrides.paid.webhook_delivery import apply_event

        event = verify_webhook(body, headers, secret, tolerance=tolerance)
        return self._session.runner.run(apply_event(self._session, event))

    def upload(
        self,
        source: Uploadable,
        *,
        content_type: str | None = None,
        filename: str | None = None,
        refresh: bool = False,
    ) -> str:
        """
        Upload a path, bytes or a whole file, and return its URL.

        The same content and type always get the same URL, so a rerun makes the same request.
        `refresh=True` uploads it again; every call that uses the file is then bought again.
        """
        from sume_client.overrides.jobs.upload import upload

        flow = upload(self._session, source, content_type, filename, refresh)
        return self._session.runner.run(flow)

    @overload
    def download(
        self, artifact: Downloadable, folder: str | os.PathLike[str], *, name: str | None = None
    ) -> Path: ...

    @overload
    def download(self, artifact: Downloadable, folder: Writable) -> None: ...

    def download(
        self,
        artifact: Downloadable,
        folder: str | os.PathLike[str] | Writable,
        *,
        name: str | None = None,
    ) -> Path | None:
        """
        Save an artifact in `folder` and return its path. Its size and checksum are checked.

        A file that is already there with the right checksum is not downloaded again. `folder` can
        also be a binary file, or any object with `write()`. Then nothing is returned.
        """
        from sume_client.overrides.jobs.download import download

        return self._session.runner.run(download(self._session, artifact, folder, name))

    def quote(
        self,
        method: Callable[..., Receipt],
        /,
        *,
        generation_spend_cap_usd: Usd,
        **arguments: Any,
    ) -> Quote:
        """
        Return what a call of a paid method would cost, and what looks wrong with its arguments.

        Nothing is bought or reserved. A price over the cap is listed in `problems`, not raised.
        """
        from sume_client.overrides.client.batch_entries import Entries
        from sume_client.overrides.client.quote import quote_batch

        arguments["generation_spend_cap_usd"] = generation_spend_cap_usd
        flow = quote_batch(Entries(self._session, method, [arguments], {}), follow_retries=False)
        return (self._session.runner.run(flow)).items[0]

    def quote_batch(
        self,
        method: Callable[..., Receipt],
        entries: Iterable[Mapping[str, Any]],
        *,
        generation_spend_cap_usd: Usd,
        retry_failed: bool = False,
        wait_timeout: float | None = None,
        progress: bool | None = None,
        **shared: Any,
    ) -> BatchQuote:
        """
        Return what `batch` would cost with the same arguments, and the problems of each entry.

        Entries that are already paid for count as 0. Nothing is bought or reserved. `wait_timeout`
        and `progress` have no effect; they are accepted so that one set of arguments fits both.
        """
        from sume_client.overrides.client.batch_entries import Entries
        from sume_client.overrides.client.quote import quote_batch

        shared["generation_spend_cap_usd"] = generation_spend_cap_usd
        flow = quote_batch(Entries(self._session, method, entries, shared, retry_failed))
        return self._session.runner.run(flow)

    def batch(
        self,
        method: Callable[..., Receipt],
        entries: Iterable[Mapping[str, Any]],
        *,
        generation_spend_cap_usd: Usd,
        retry_failed: bool = False,
        wait_timeout: float | None = 7200,
        progress: bool | None = None,
        **shared: Any,
    ) -> Iterator[BatchItem]:
        """
        Call a paid method for each entry, inside the workspace's limits, and yield each as it ends.

        The cap is for each entry. It and the `shared` arguments go to every entry that does not
        set its own. Identical entries are successive takes. `wait_timeout` bounds the wait for
        each job, and for room in the queue. The `progress` bar shows by default on a terminal.

        `retry_failed` buys one more attempt for each entry whose job failed in an earlier run.
        """
        from sume_client.overrides.client.batch import Batch
        from sume_client.overrides.client.batch_entries import Entries

        shared["generation_spend_cap_usd"] = generation_spend_cap_usd
        listed = Entries(self._session, method, entries, shared, retry_failed)
        return self._session.runner.iterate(Batch(listed, wait_timeout, progress))

    # What generated methods call.

    def _submit(self, call: Call, options: PaidOptions) -> Receipt:
        intent = prepare(self._session, call, options)
        handle = self._session.runner.run(buy(self._session, intent))
        return Receipt(self._session, handle)

    def _fetch(self, call: Call, parse: Callable[[httpx.Response], T]) -> T:
        return self._session.runner.run(self._session.api.fetch(call, parse))

    def _stream(self, call: Call) -> Iterator[bytes]:
        from sume_client.overrides.transport.sources import Chunks

        flow = self._session.api.fetch(call, partial(Chunks, call.operation), stream=True)
        return self._session.runner.iterate(self._session.runner.run(flow))

    def _pages(self, call: Call, paging: Paging, parse: Callable[[Any], T]) -> Iterator[T]:
        from sume_client.overrides.transport.sources import Pages

        return self._session.runner.iterate(Pages(self._session.api, call, paging, parse))


@public()
class Ledger:
    """The record of paid calls for this client's base URL and namespace."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._runner = session.runner

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "sume.ledger cannot be pickled, because it holds connections and the API key. Make a "
            "client with the same ledger URL in the other process."
        )

    def set_budget(self, business_id: str, usd: Usd | None) -> None:
        """Give one business id its own budget, for every worker. `None` removes it."""
        self._runner.run(operations.set_budget(self._session, business_id, usd))

    def spend(self, business_id: str | Budget, *, at: date | float | None = None) -> Spend:
        """
        Return the totals of a business id or of a `Budget`.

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
        pages = operations.claims(self._session, state, business_id, tags, since, until)
        return self._runner.run(operations.collect(pages))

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
        pages = operations.claims(self._session, state, business_id, tags, since, until)
        return self._runner.iterate(pages)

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
        Close a claim whose outcome is unknown: say that it bought `job_id`, or nothing. A claim
        whose job Sume no longer knows can be closed with `nothing_bought` too.

        A run needs its `status_url` too. After `nothing_bought` the same call is sent as a new
        one, so a wrong answer pays twice.
        """
        return self._runner.run(
            operations.resolve(self._session, key, job_id, status_url, nothing_bought)
        )

    def prune(self, older_than: timedelta, *, dry_run: bool = False) -> list[Claim]:
        """
        Delete old claims and return them. A pruned call is bought again if it is made again.

        Open claims, jobs that may still run, uploads, budgets and totals stay. To prune very many
        claims without holding them all in memory, use `sume-client ledger prune`.
        """
        return self._runner.run(
            operations.collect(operations.prune(self._session, older_than, dry_run))
        )
