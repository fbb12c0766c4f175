"""How flows use the ledger: without blocking an event loop, and without waiting for ever."""

from __future__ import annotations

import os
import time
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias

from .errors import LedgerError, LedgerWarning
from .ledger.state_machine import LedgerStateMachine
from .transport.api import logger
from .transport.flow import Flow, InThread, T

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

#: How many ledger operations an async client runs at once.
THREADS = 64
#: Extra seconds to wait, so that the store's own timeout comes first. Its message is clearer.
_GRACE = 0.1

Work: TypeAlias = Callable[[LedgerStateMachine], T]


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
