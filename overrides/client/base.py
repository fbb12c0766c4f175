"""What the sync and async clients have in common."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

import httpx

from ..errors import InputError
from ..ledger.budgets import Budget, read_budgets, read_tags
from ..ledger.state_machine import LedgerStateMachine
from ..ledger.store import scope_of
from ..ledger.urls import open_store
from ..money import read_budget
from ..runtime.call import Usd
from ..session import Session
from ..transport.api import Api
from ..transport.settings import read_name, read_seconds, setting

if TYPE_CHECKING:
    from ..session.events import Event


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
        budgets: Iterable[Budget] | None = None,
        tags: Mapping[str, str] | None = None,
        default_headers: Mapping[str, str] | None = None,
        ignore_in_key: Iterable[str] | None = None,
        ledger_timeout: float = 30,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        """
        Nothing is sent or opened until the first call.

        Args:
            api_key: Defaults to `SUME_API_KEY`.
            base_url: Defaults to `SUME_API_BASE_URL`, or else to Sume's own URL.
            ledger: A `sqlite:///`, `postgresql://`, `redis://` or `memory://` URL. Defaults to
                `SUME_LEDGER_URL`, or else to a SQLite file in the user's state directory.
            namespace: Keeps this client's records apart from others in the same store. Defaults to
                `SUME_NAMESPACE`. With neither, the API keys of one workspace share their records.
            budget_usd: The limit for each business id. Every paid call then needs a business id.
            key_retention: How long Sume is trusted to remember an idempotency key.
            timeout: Seconds to wait to connect, and for each read or write. One attempt may take
                twice as long in total, except for uploads, downloads and streams.
            max_retries: How many times a call is sent again, where that is safe.
            transport: An httpx transport that carries every request. The client closes it.
            budgets: Limits that every paid call counts against.
            tags: Stored with each paid call, for reports. They are not sent to Sume.
            default_headers: Added to every request to the API, and never to the media host.
            ignore_in_key: Top-level fields of a JSON body, such as `metadata`, that are sent
                but do not make a call a new purchase.
            ledger_timeout: Seconds that one ledger operation may take.
            on_event: Gets an `Event` when a paid call is bought, repeated, refused or settled.
        """
        if inspect.iscoroutinefunction(on_event) and not hasattr(self, "aclose"):
            raise InputError("Sume cannot await on_event. Use a plain function, or AsyncSume.")
        api = Api(api_key, base_url, timeout, max_retries, default_headers)
        store = open_store(
            setting(ledger, "ledger", "SUME_LEDGER_URL"),
            read_seconds(ledger_timeout, "ledger_timeout"),
        )
        if namespace is None:
            namespace = setting(None, "namespace", "SUME_NAMESPACE")
        owner = api.fingerprint if namespace is None else read_name(namespace, "namespace")
        budget_micros = None if budget_usd is None else read_budget(budget_usd)
        self._session = Session(
            api,
            LedgerStateMachine(store, scope_of(api.base_url, owner), budget_micros),
            key_retention=read_seconds(key_retention, "key_retention", zero=True),
            has_namespace=namespace is not None,
            transport=transport,
            ignore_in_key=ignore_in_key,
            on_event=on_event,
        )
        self._session.budgets, self._session.tags = read_budgets(budgets), read_tags(tags)

    @property
    def base_url(self) -> str:
        """The URL of the API, without `/v1`."""
        return self._session.api.base_url

    def with_options(
        self,
        *,
        business_id: str | None = None,
        budgets: Iterable[Budget] | None = None,
        tags: Mapping[str, str] | None = None,
        default_headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
        max_retries: int | None = None,
    ) -> Self:
        """
        Return a view of this client with other options. It shares the connections and the ledger.

        `business_id` is the default for its paid calls. Budgets are added to the client's. Tags and
        headers are merged with the client's. A view is cheap enough to make for each request, and
        closing it does nothing.
        """
        view = object.__new__(type(self))
        # Do not copy cached groups of methods, such as `video_router`: they point to this client.
        vars(view).update({k: v for k, v in vars(self).items() if not hasattr(type(self), k)})
        view._session = self._session.with_options(
            business_id=business_id,
            budgets=budgets,
            tags=tags,
            default_headers=default_headers,
            timeout=timeout,
            max_retries=max_retries,
        )
        return view

    def __repr__(self) -> str:
        ledger = self._session.ledger.store.label
        return f"{type(self).__name__}(base_url={self.base_url!r}, ledger={ledger!r})"

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a copy with its own memory ledger could buy everything again

    def __reduce__(self) -> tuple[Any, ...]:
        raise InputError(
            "A client holds the API key, so it cannot be pickled. Make one in each process."
        )
