"""What one client holds. Flows are given a session, and either of its runners can run them."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Self

import httpx

from .errors import InputError
from .ledger.budgets import Budget, read_budgets, read_tags
from .ledger.state_machine import LedgerStateMachine
from .ledger_access import LedgerAccess, Work
from .poll_allowance import PollAllowance
from .runtime.call import CAP_FIELD
from .transport.api import Api
from .transport.flow import Flow, T
from .transport.runner import Runner
from .transport.settings import read_name

if TYPE_CHECKING:
    from .transport.async_runner import AsyncRunner


class Session:
    def __init__(
        self,
        api: Api,
        ledger: LedgerStateMachine,
        *,
        transport: httpx.BaseTransport | httpx.AsyncBaseTransport | None,
        budgets: Iterable[Budget],
        tags: Mapping[str, str],
        ignore_in_key: Iterable[str],
    ) -> None:
        if not isinstance(transport, httpx.BaseTransport | httpx.AsyncBaseTransport | None):
            raise InputError(f"transport must be an httpx transport, not {type(transport)}.")
        self.api = api
        self.budgets = read_budgets(budgets)
        self.tags = read_tags(tags)
        self.ignore_in_key = _read_field_names(ignore_in_key)
        #: The session that `with_options` was called on to make this one.
        self.parent: Session | None = None
        # The rest is shared with every session that `with_options` makes.
        self.ledger = ledger
        self.ledger_access = LedgerAccess(ledger)
        self.poll_allowance = PollAllowance()
        self._transport = transport

    def with_options(
        self,
        *,
        budgets: Iterable[Budget] | None = None,
        tags: Mapping[str, str] | None = None,
        default_headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
        max_retries: int | None = None,
    ) -> Self:
        view = copy.copy(self)
        view.parent = self
        view.api = self.api.with_options(
            default_headers=default_headers, timeout=timeout, max_retries=max_retries
        )
        if budgets is not None:
            view.budgets = read_budgets([*self.budgets, *read_budgets(budgets)])
        if tags is not None:
            view.tags = read_tags({**self.tags, **read_tags(tags)})
        return view

    def shared_with(self, other: Session) -> Session:
        """
        Return whichever session was made from the other by `with_options`, because it has the
        options of both. Calls such as `client.batch(other.method)` need this.
        """
        for view, base in (self, other), (other, self):
            ancestor: Session | None = view
            while ancestor and ancestor is not base:
                ancestor = ancestor.parent
            if ancestor:
                return view
        raise InputError(
            "The method belongs to another client, or to another view of this one. Pass a method "
            "of the client that you are calling."
        )

    def __deepcopy__(self, memo: object) -> Self:
        return self  # copies of a tool or a receipt share the connections and the ledger

    @cached_property
    def runner(self) -> Runner:
        if self.parent:
            return self.parent.runner
        if self._transport is None or isinstance(self._transport, httpx.BaseTransport):
            return Runner(self._transport)
        from .transport.bridges import Blocking

        return Runner(Blocking(self._transport))

    @cached_property
    def async_runner(self) -> AsyncRunner:
        if self.parent:
            return self.parent.async_runner
        from .transport.async_runner import AsyncRunner  # a sync program never imports asyncio
        from .transport.bridges import Awaited

        if self._transport is None or isinstance(self._transport, httpx.AsyncBaseTransport):
            return AsyncRunner(self._transport)
        return AsyncRunner(Awaited(self._transport))

    def use_ledger(self, work: Work[T]) -> Flow[T]:
        """Give what `work` returns, or raise `LedgerError`."""
        return self.ledger_access.use(work)

    def try_record(self, work: Work[T], what: str) -> Flow[T | None]:
        """Like `use_ledger`, but a failure gives a `LedgerWarning` and `None`."""
        return self.ledger_access.try_record(work, what)


def _read_field_names(given: Iterable[str]) -> frozenset[str]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise InputError(
            f"ignore_in_key must be a set of field names, such as {{'webhook_url'}}, not {given!r}."
        )
    names = frozenset(read_name(name, "Each name in ignore_in_key") for name in given)
    if CAP_FIELD in names:
        raise InputError(
            f"ignore_in_key cannot have {CAP_FIELD}: a retry with a higher cap could then spend "
            "more than its budget has reserved. Leave it out."
        )
    return names
