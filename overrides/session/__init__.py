"""What one client holds. Flows are given a session, and either of its runners can run them."""

from __future__ import annotations

import copy
import os
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import httpx

from ..errors import InputError, LedgerError, LedgerWarning
from ..ledger.budgets import Budget, read_budgets, read_tags
from ..ledger.state_machine import LedgerStateMachine
from ..runtime.call import CAP_FIELD
from ..transport.api import Api, logger
from ..transport.flow import Flow, InThread, T
from ..transport.poll_allowance import PollAllowance
from ..transport.runner import Runner
from ..transport.settings import read_name

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

    from ..transport.async_runner import AsyncRunner

#: How many ledger operations an async client runs at once.
THREADS = 64
#: Extra seconds to wait, so that the store's own timeout comes first. Its message is clearer.
_GRACE = 0.1

Work: TypeAlias = Callable[[LedgerStateMachine], T]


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
        from ..transport.bridges import Blocking

        return Runner(Blocking(self._transport))

    @cached_property
    def async_runner(self) -> AsyncRunner:
        if self.parent:
            return self.parent.async_runner
        from ..transport.async_runner import AsyncRunner  # a sync program never imports asyncio
        from ..transport.bridges import Awaited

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


class LedgerAccess:
    """
    Runs ledger work in its own threads, so a store that hangs does not fill asyncio's executor.
    """

    def __init__(self, ledger: LedgerStateMachine) -> None:
        self._ledger = ledger
        self._threads: dict[int, ThreadPoolExecutor] = {}
        self._postponed: deque[Work[object]] = deque(maxlen=10_000)

    def use(self, work: Work[T], *, must_run: bool = False, wait: float | None = None) -> Flow[T]:
        """
        Give what `work` returns. An async caller waits for at most `wait` seconds, which is
        `ledger_timeout` by default. Work that has not started then is dropped, unless `must_run`.
        """
        store = self._ledger.store
        if not store.blocks:
            return work(self._ledger)
        is_wanted = True

        def run() -> T | None:
            if not (is_wanted or must_run):
                return None
            failed = self._run_postponed()
            result = work(self._ledger)
            if failed:  # the store works, so that work is at fault, e.g. its record is damaged
                with suppress(ValueError):
                    self._postponed.remove(failed)
            return result

        try:
            result: T = yield InThread(run, self._submit, wait or store.timeout + _GRACE)
        except TimeoutError:
            raise LedgerError(
                f"The ledger {store.label} did not answer in {wait or store.timeout:g} s. Check "
                "its server, or raise ledger_timeout."
            ) from None
        finally:
            is_wanted = False
        return result

    def try_record(self, work: Work[T], what: str) -> Flow[T | None]:
        """Record what has already happened. A failure only warns, so the outcome is not hidden."""
        try:
            return (yield from self.use(work, must_run=True))
        except LedgerError as error:
            message = f"Could not record {what}. {error}"
        logger.warning("%s", message)
        with suppress(LedgerWarning):  # even where warnings are errors
            warnings.warn(message, LedgerWarning, stacklevel=2)
        return None

    def postpone(self, work: Work[object]) -> None:
        """Keep `work` for later, because the ledger is unreachable. It runs before the next use."""
        self._postponed.append(work)

    def close(self) -> Flow[None]:
        """Try the postponed work one last time, and close the store's connections."""

        def run() -> None:
            with suppress(LedgerError):
                self._run_postponed()
            self._ledger.store.close()

        yield InThread(run, self._submit, None)

    def _run_postponed(self) -> Work[object] | None:
        """Run the postponed work. Stop at the first that fails, keep it, and return it."""
        while self._postponed:
            try:
                work = self._postponed.popleft()
            except IndexError:  # another thread took it
                break
            began = time.monotonic()
            try:
                work(self._ledger)
            except LedgerError:
                self._postponed.append(work)
                if time.monotonic() - began > self._ledger.store.timeout / 2:
                    raise  # the store hangs, and the caller must not wait for it twice
                return work
        return None

    def _submit(self, work: Callable[[], Any]) -> Future[Any]:
        from concurrent.futures import ThreadPoolExecutor

        pid = os.getpid()  # threads do not survive a fork
        if pid not in self._threads:
            self._threads.setdefault(pid, ThreadPoolExecutor(THREADS, "sume-ledger"))
        return self._threads[pid].submit(work)
