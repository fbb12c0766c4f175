"""What one client holds. Flows are given a session, and either of its runners can run them."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING

import httpx

from .errors import InputError, LedgerError, LedgerWarning
from .ledger.state_machine import LedgerStateMachine
from .ledger.urls import open_store
from .money import read_budget
from .runtime.call import Usd
from .transport.api import Api, logger
from .transport.flow import Flow, T, block
from .transport.runner import Runner
from .transport.settings import read_name, read_seconds, setting

if TYPE_CHECKING:
    from .transport.async_runner import AsyncRunner


class Session:
    def __init__(
        self,
        api: Api,
        *,
        ledger: str | None,
        namespace: str | None,
        budget_usd: Usd | None,
        key_retention: timedelta,
        transport: httpx.BaseTransport | httpx.AsyncBaseTransport | None,
    ) -> None:
        if not isinstance(transport, httpx.BaseTransport | httpx.AsyncBaseTransport | None):
            raise InputError(f"transport must be an httpx transport, not {type(transport)}.")
        self.api = api
        self.ledger = LedgerStateMachine(
            open_store(setting(ledger, "ledger", "SUME_LEDGER_URL")),
            base_url=api.base_url,
            namespace=api.fingerprint if namespace is None else read_name(namespace, "namespace"),
            key_retention=read_seconds(key_retention, "key_retention", zero=True),
            budget_micros=None if budget_usd is None else read_budget(budget_usd),
        )
        self._transport = transport

    @cached_property
    def runner(self) -> Runner:
        if self._transport is None or isinstance(self._transport, httpx.BaseTransport):
            return Runner(self._transport)
        from .transport.bridges import Blocking

        return Runner(Blocking(self._transport))

    @cached_property
    def async_runner(self) -> AsyncRunner:
        from .transport.async_runner import AsyncRunner  # a sync program never imports asyncio
        from .transport.bridges import Awaited

        if self._transport is None or isinstance(self._transport, httpx.AsyncBaseTransport):
            return AsyncRunner(self._transport)
        return AsyncRunner(Awaited(self._transport))

    def use_ledger(self, work: Callable[[LedgerStateMachine], T]) -> Flow[T]:
        if not self.ledger.store.blocks:
            return work(self.ledger)
        return (yield from block(lambda: work(self.ledger)))

    def try_record(self, work: Callable[[LedgerStateMachine], T], what: str) -> Flow[T | None]:
        """Like `ledger`, for what has already happened: a failure must not hide the outcome."""
        try:
            return (yield from self.use_ledger(work))
        except LedgerError as error:
            message = f"Could not record {what}. {error}"
        logger.warning("%s", message)
        with suppress(LedgerWarning):  # not even where warnings are errors
            warnings.warn(message, LedgerWarning, stacklevel=2)
        return None
