"""The base of `AsyncSume`. Its members are described in `sync.py`."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

import httpx

from ..jobs.handle import from_saved
from ..jobs.receipt import AsyncReceipt
from ..runtime.call import Call, Paging, PaidOptions, Usd
from ..transport.flow import T
from ..transport.sources import Pages
from .base import BaseClient
from .ledger import AsyncLedger
from .routing import RequestOptions, read_reply, route

if TYPE_CHECKING:
    from ..jobs.download import Downloadable
    from ..jobs.upload import Uploadable
    from .batch import BatchItem


class AsyncClient(BaseClient):
    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections to Sume and to the ledger."""
        runner = self._session.async_runner
        await runner.close()
        await runner.run(self._session.use_ledger(lambda ledger: ledger.store.close()))

    aclose = close

    @property
    def ledger(self) -> AsyncLedger:
        return AsyncLedger(self._session)

    @overload
    async def request(
        self,
        method: str,
        path: str,
        *,
        generation_spend_cap_usd: Usd,
        **options: Unpack[RequestOptions],
    ) -> AsyncReceipt: ...

    @overload
    async def request(self, method: str, path: str, **options: Unpack[RequestOptions]) -> Any: ...

    async def request(
        self,
        method: str,
        path: str,
        *,
        generation_spend_cap_usd: Usd | None = None,
        **options: Unpack[RequestOptions],
    ) -> Any:
        """See `Sume.request`."""
        call, terms = route(method, path, generation_spend_cap_usd, options)
        return await (self._submit(call, terms) if terms else self._fetch(call, read_reply))

    def resume(self, receipt: str | Mapping[str, Any]) -> AsyncReceipt:
        """See `Sume.resume`. Nothing is sent, so it is not awaited."""
        return AsyncReceipt(self._session, from_saved(receipt))

    async def upload(
        self,
        source: Uploadable,
        *,
        content_type: str | None = None,
        filename: str | None = None,
        refresh: bool = False,
    ) -> str:
        """See `Sume.upload`."""
        from ..jobs.upload import upload

        flow = upload(self._session, source, content_type, filename, refresh)
        return await self._session.async_runner.run(flow)

    async def download(
        self, artifact: Downloadable, folder: str | os.PathLike[str], *, name: str | None = None
    ) -> Path:
        """See `Sume.download`."""
        from ..jobs.download import download

        return await self._session.async_runner.run(download(self._session, artifact, folder, name))

    def batch(
        self,
        method: Callable[..., Awaitable[AsyncReceipt]],
        entries: Iterable[Mapping[str, Any]],
        *,
        generation_spend_cap_usd: Usd,
        wait_timeout: float | None = 7200,
        progress: bool | None = None,
        **shared: Any,
    ) -> AsyncIterator[BatchItem]:
        """See `Sume.batch`. Use it with `async for`."""
        from .batch import Batch

        shared["generation_spend_cap_usd"] = generation_spend_cap_usd
        batch = Batch(self._session, method, entries, shared, wait_timeout, progress)
        return self._session.async_runner.iterate(batch)

    # What generated methods call.

    async def _submit(self, call: Call, terms: PaidOptions) -> AsyncReceipt:
        handle = await self._session.async_runner.run(self._buy(call, terms))
        return AsyncReceipt(self._session, handle)

    async def _fetch(self, call: Call, parse: Callable[[httpx.Response], T]) -> T:
        return await self._session.async_runner.run(self._session.api.fetch(call, parse))

    async def _stream(self, call: Call) -> AsyncIterator[bytes]:
        runner = self._session.async_runner
        return runner.iterate(await runner.run(self._chunks(call)))

    def _pages(self, call: Call, paging: Paging, parse: Callable[[Any], T]) -> AsyncIterator[T]:
        return self._session.async_runner.iterate(Pages(self._session.api, call, paging, parse))
