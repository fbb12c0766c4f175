"""The base of `Sume`: each member runs a flow that `AsyncSume` shares."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

import httpx

from ..jobs.handle import from_saved
from ..jobs.receipt import Receipt
from ..runtime.call import Call, Paging, PaidOptions, Usd
from ..transport.flow import T
from ..transport.sources import Pages
from .base import BaseClient
from .ledger import Ledger
from .routing import RequestOptions, read_reply, route

if TYPE_CHECKING:
    from ..jobs.download import Downloadable
    from ..jobs.upload import Uploadable
    from .batch import BatchItem


class SyncClient(BaseClient):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections to Sume and to the ledger."""
        self._session.runner.close()
        self._session.ledger.store.close()

    @property
    def ledger(self) -> Ledger:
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
        Call any route, under the same guard. A paid one gives a `Receipt`, a free one its JSON.

        A write to a route that the client does not know is paid, unless `paid=False`.
        """
        call, terms = route(method, path, generation_spend_cap_usd, options)
        return self._submit(call, terms) if terms else self._fetch(call, read_reply)

    def resume(self, receipt: str | Mapping[str, Any]) -> Receipt:
        """Return the receipt for what `to_dict` gave, or for a job's id. Nothing is sent."""
        return Receipt(self._session, from_saved(receipt))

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

        The same content gets the same URL, so that a rerun makes the same request. `refresh`
        uploads it anew, and then every call that uses it is bought again.
        """
        from ..jobs.upload import upload

        flow = upload(self._session, source, content_type, filename, refresh)
        return self._session.runner.run(flow)

    def download(
        self, artifact: Downloadable, folder: str | os.PathLike[str], *, name: str | None = None
    ) -> Path:
        """Save an artifact in `folder`, checked against its size and checksum."""
        from ..jobs.download import download

        return self._session.runner.run(download(self._session, artifact, folder, name))

    def batch(
        self,
        method: Callable[..., Receipt],
        entries: Iterable[Mapping[str, Any]],
        *,
        generation_spend_cap_usd: Usd,
        wait_timeout: float | None = 7200,
        progress: bool | None = None,
        **shared: Any,
    ) -> Iterator[BatchItem]:
        """
        Call a paid method for each entry, inside the workspace's limits, and yield each as it ends.

        The cap is for each entry. It and the `shared` arguments go to every entry that does not
        set its own. Identical entries are successive takes. `wait_timeout` bounds the wait for
        each job, and for room in the queue. The `progress` bar shows by default on a terminal.
        """
        from .batch import Batch

        shared["generation_spend_cap_usd"] = generation_spend_cap_usd
        batch = Batch(self._session, method, entries, shared, wait_timeout, progress)
        return self._session.runner.iterate(batch)

    # What generated methods call.

    def _submit(self, call: Call, terms: PaidOptions) -> Receipt:
        return Receipt(self._session, self._session.runner.run(self._buy(call, terms)))

    def _fetch(self, call: Call, parse: Callable[[httpx.Response], T]) -> T:
        return self._session.runner.run(self._session.api.fetch(call, parse))

    def _stream(self, call: Call) -> Iterator[bytes]:
        runner = self._session.runner
        return runner.iterate(runner.run(self._chunks(call)))

    def _pages(self, call: Call, paging: Paging, parse: Callable[[Any], T]) -> Iterator[T]:
        return self._session.runner.iterate(Pages(self._session.api, call, paging, parse))
