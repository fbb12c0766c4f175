"""What one client holds. Flows are given a session, and either of its runners can run them."""

from __future__ import annotations

import copy
import os
import time
import warnings
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import httpx

from ..errors import InputError, LedgerError, LedgerWarning, SumeError, shown
from ..ledger.budgets import Budget, read_budgets, read_tags
from ..ledger.records import Claim
from ..ledger.state_machine import Changed, LedgerStateMachine
from ..runtime.call import CAP_FIELD
from ..transport.api import Api, logger
from ..transport.flow import Await, Flow, InThread, Sleep, T, block
from ..transport.poll_allowance import PollAllowance
from ..transport.runner import Runner
from ..transport.settings import read_name

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

    from ..transport.async_runner import AsyncRunner
    from .events import EventType, Listener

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
        key_retention: float,
        has_namespace: bool,
        transport: httpx.BaseTransport | httpx.AsyncBaseTransport | None,
        ignore_in_key: Iterable[str] | None,
        on_event: Listener | None,
    ) -> None:
        if on_event is not None and not callable(on_event):
            raise InputError(f"on_event must be a function of one event, not {shown(on_event)}.")
        # `with_options` changes these.
        self.api = api
        self.business_id: str | None = None
        self.budgets: tuple[Budget, ...] = ()
        self.tags: dict[str, str] = {}
        #: The session that `with_options` was called on to make this one.
        self.parent: Session | None = None

        # The rest is shared with every session that `with_options` makes.
        self.ledger = ledger
        self.key_retention = key_retention
        self.ignore_in_key = _read_field_names(ignore_in_key)
        self.poll_allowance = PollAllowance()
        self.runner = Runner(transport)
        self._on_event = on_event
        self._events: deque[tuple[EventType, Claim, SumeError | None, tuple[Budget, ...]]] = deque()
        self._delivers_events = True
        self._shared: dict[type, Any] = {}
        self._running: dict[tuple[int, str], list[SumeError]] = {}
        self._postponed: deque[Work[object]] = deque(maxlen=10_000)
        #: By process id, because threads do not survive a fork.
        self._threads: dict[int, ThreadPoolExecutor] = {}
        # Only this client can have written to a ledger in memory.
        ledger.is_scope_known = has_namespace or not ledger.store.blocks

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
        view = copy.copy(self)
        view.parent = self
        view.api = self.api.with_options(
            default_headers=default_headers, timeout=timeout, max_retries=max_retries
        )
        if business_id is not None:
            view.business_id = read_name(business_id, "business_id")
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

    def shared(self, kind: type[T]) -> T:
        """Return the client's one object of this class, such as a cache. Its views share it."""
        found: T = self._shared[kind] if kind in self._shared else kind()
        return self._shared.setdefault(kind, found)  # type: ignore[no-any-return]

    def run_or_wait(self, name: str, flow: Flow[None]) -> Flow[bool]:
        """
        Run `flow` and give `True`. But if another call is running a flow of this name, wait for
        that one, up to the client's timeout, and raise its error if it has one.
        """
        place = os.getpid(), name  # a fork must not wait for its parent
        errors: list[SumeError] = []
        if (running := self._running.setdefault(place, errors)) is errors:
            try:
                yield from flow
                return True
            except SumeError as error:
                errors.append(copy.copy(error))  # before this call writes its own key into it
                raise
            finally:
                del self._running[place]
        deadline = time.monotonic() + self.api.timeout
        while self._running.get(place) is running and time.monotonic() < deadline:
            yield Sleep(0.02)
        if running:
            raise copy.copy(running[0])
        return False

    def __deepcopy__(self, memo: object) -> Self:
        return self  # copies of a tool or a receipt share the connections and the ledger

    @property
    def async_runner(self) -> AsyncRunner:
        return self.runner.aio

    def is_old(self, claim: Claim, now: float) -> bool:
        """Whether Sume may have forgotten the key of an open claim."""
        since = claim.open_since
        return since is not None and now - since >= self.key_retention

    def accept(self, claim: Claim, job_id: str, reply: str) -> Changed:
        """Record a receipt. This is ledger work, so that a cancelled call still notes its event."""
        accepted = self.ledger.accept(claim, job_id, reply)
        if accepted.is_first:
            self.note_event("bought", accepted.claim)
        return accepted

    def settle(self, key: str | None, job_id: str, status: str, cost: int | None) -> Flow[bool]:
        """Record how a job ended and what it cost. Gives whether the ledger was reached."""

        def record(ledger: LedgerStateMachine) -> bool:
            claim_key = key or getattr(ledger.find_by_job(job_id), "key", None)
            if claim_key and (settled := ledger.settle(claim_key, job_id, status, cost)):
                self.note_event("settled", settled)
            return True

        is_recorded = yield from self.try_record(record, f"the end of {job_id}")
        yield from self.deliver_events()
        return bool(is_recorded)

    def note_event(self, kind: EventType, claim: Claim, error: SumeError | None = None) -> None:
        if self._on_event is not None:
            self._events.append((kind, claim, error, self.budgets))

    def report(self, kind: EventType, claim: Claim, error: SumeError | None = None) -> Flow[None]:
        self.note_event(kind, claim, error)
        return self.deliver_events()

    def holding_events(self) -> Self:
        """Return a session whose events wait until another one delivers them."""
        if self._on_event is None:
            return self
        view = copy.copy(self)
        view._delivers_events = False
        return view

    def deliver_events(self) -> Flow[None]:
        """Call the listener for each noted event. Nothing that goes wrong here changes a call."""
        while self._on_event is not None and self._delivers_events:
            from .events import read_event

            try:
                noted = self._events.popleft()
            except IndexError:
                return
            try:
                event = yield from read_event(self, *noted)
            except BaseException:  # cancelled, so leave it for the next call
                self._events.appendleft(noted)
                raise
            try:
                if isinstance(outcome := self._on_event(event), Awaitable):
                    yield Await(outcome)
            except Exception:
                logger.exception("The on_event listener failed on a %r event.", event.type)

    def open_ledger(self) -> Flow[None]:
        """Find which records are this API key's. For a new key, that may take a few free reads."""
        if not self.ledger.is_scope_known:
            from .workspace import find_scope

            yield from find_scope(self)

    def use_ledger(self, work: Work[T], *, must_run: bool = False) -> Flow[T]:
        """Give what `work` returns, or raise `LedgerError`."""
        if not self.ledger.is_scope_known:
            yield from self.open_ledger()
        return (yield from self.in_thread(work, must_run=must_run))

    def try_record(self, work: Work[T], what: str) -> Flow[T | None]:
        """Record what has already happened. A failure only warns, so the outcome is not hidden."""
        try:
            return (yield from self.use_ledger(work, must_run=True))
        except LedgerError as error:
            message = f"Could not record {what}. {error}"
        logger.warning("%s", message)
        with suppress(LedgerWarning):  # even where warnings are errors
            warnings.warn(message, LedgerWarning, stacklevel=2)
        return None

    def postpone(self, work: Work[object]) -> None:
        """Keep `work` for later, because the ledger is unreachable. It runs before the next use."""
        self._postponed.append(work)

    def in_thread(
        self, work: Work[T], *, must_run: bool = False, wait: float | None = None
    ) -> Flow[T]:
        """
        Run `work` in the scope as it is now. An async client has its own threads for this, so a
        store that hangs does not fill asyncio's executor. It waits `wait` seconds at most, or else
        `ledger_timeout`. Work that has not started then is dropped, unless `must_run`.
        """
        store = self.ledger.store
        if not store.blocks:
            return work(self.ledger)
        is_wanted = True

        def run() -> T | None:
            if not (is_wanted or must_run):
                return None
            failed = self._run_postponed()
            result = work(self.ledger)
            if failed:  # the store works, so that work is at fault, e.g. its record is damaged
                with suppress(ValueError):
                    self._postponed.remove(failed)
            return result

        try:
            result: T = yield InThread(run, self._submit, wait or store.timeout + _GRACE)
        except TimeoutError:
            raise LedgerError(
                f"The ledger {store.label} did not answer in {wait or store.timeout:g} s. Check "
                "its server, or raise ledger_timeout.",
                retryable=True,
            ) from None
        finally:
            is_wanted = False
        return result

    def close_ledger(self) -> Flow[None]:
        """Finish the ledger's work and deliver its events. Then close its threads and sockets."""

        def finish() -> None:
            if threads := self._threads.pop(os.getpid(), None):
                threads.shutdown()
            with suppress(LedgerError):
                self._run_postponed()

        yield from block(finish)
        if self._events:
            yield from self.deliver_events()
            yield from block(finish)
        yield from block(self.ledger.store.close)

    def _run_postponed(self) -> Work[object] | None:
        """Run the postponed work. Stop at the first that fails, keep it, and return it."""
        while self._postponed:
            try:
                work = self._postponed.popleft()
            except IndexError:  # another thread took it
                break
            began = time.monotonic()
            try:
                work(self.ledger)
            except LedgerError:
                self._postponed.append(work)
                if time.monotonic() - began > self.ledger.store.timeout / 2:
                    raise  # the store hangs, and the caller must not wait for it twice
                return work
        return None

    def _submit(self, work: Callable[[], Any]) -> Future[Any]:
        from concurrent.futures import ThreadPoolExecutor

        pid = os.getpid()
        if pid not in self._threads:
            self._threads.setdefault(pid, ThreadPoolExecutor(THREADS, "sume-ledger"))
        return self._threads[pid].submit(work)


def _read_field_names(given: Iterable[str] | None) -> frozenset[str]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable | None):
        raise InputError(
            f"ignore_in_key must be a set of field names, such as {{'metadata'}}, not "
            f"{shown(given)}."
        )
    names = frozenset(read_name(name, "Each name in ignore_in_key") for name in given or ())
    if CAP_FIELD in names:
        raise InputError(
            f"ignore_in_key cannot have {CAP_FIELD}: a retry with a higher cap could then spend "
            "more than its budget has reserved. Leave it out."
        )
    return names
