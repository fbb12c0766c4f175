"""What the sync and async clients have in common."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import httpx

from ..errors import InputError
from ..jobs.handle import JobHandle
from ..paid.prepare import prepare
from ..paid.submit import buy
from ..runtime.call import Call, PaidOptions, Usd
from ..session import Session
from ..transport.api import Api
from ..transport.flow import Flow
from ..transport.sources import Chunks


class BaseClient:
    def __init__(
        self,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        ledger: str | None = None,
        namespace: str | None = None,
        budget_usd: Usd | None = None,
        key_retention: timedelta = timedelta(hours=1),
        timeout: float = 60,
        max_retries: int = 3,
        transport: httpx.BaseTransport | httpx.AsyncBaseTransport | None = None,
    ) -> None:
        """
        Nothing is sent or opened until the first call.

        Args:
            api_key: Else `SUME_API_KEY`.
            base_url: Else `SUME_API_BASE_URL`, else Sume's own.
            ledger: A `sqlite:///`, `postgresql://`, `redis://` or `memory://` URL. Else
                `SUME_LEDGER_URL`, else a SQLite file in the user's state directory.
            namespace: Whose records these are. Else a fingerprint of the API key, so set it if
                the records are to outlive the key.
            budget_usd: The limit for each business id. A paid call then needs one.
            key_retention: How long Sume is trusted to remember an idempotency key.
            timeout: Seconds to wait to connect, and for each read or write.
            max_retries: How many times a call is sent again, where that is safe.
            transport: An httpx transport that carries every request, and is closed with the client.
        """
        self._session = Session(
            Api(api_key, base_url, timeout, max_retries),
            ledger=ledger,
            namespace=namespace,
            budget_usd=budget_usd,
            key_retention=key_retention,
            transport=transport,
        )

    @property
    def base_url(self) -> str:
        return self._session.api.base_url

    def __repr__(self) -> str:
        ledger = self._session.ledger.store.label
        return f"{type(self).__name__}(base_url={self.base_url!r}, ledger={ledger!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise InputError("A client holds the API key, so it is not pickled. Make one per process.")

    def _buy(self, call: Call, terms: PaidOptions) -> Flow[JobHandle]:
        return buy(self._session, prepare(self._session, call, terms))

    def _chunks(self, call: Call) -> Flow[Chunks]:
        return self._session.api.fetch(
            call, lambda response: Chunks(call.operation, response), stream=True
        )
