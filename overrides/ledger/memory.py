"""A store that lasts as long as its client."""

import threading
import time
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Sequence

from .store import TIME_DIGITS, Document, Store, Stored, T, Totals, Transaction, Weakness, listings


class MemoryStore(Store):
    blocks = False

    def __init__(self, timeout: float) -> None:
        self._lock = threading.RLock()
        self._records: dict[str, Document] = {}
        self._totals: dict[str, Totals] = {}
        self._indexes: dict[int, list[str]] = {}
        # Indexing waits until an index is read, which keeps a paid call cheap. This holds the
        # records that have changed, as they were when they were last indexed.
        self._unindexed: dict[str, Document | None] = {}
        super().__init__("memory://", timeout)

    def _run(self, work: Callable[[], T], *, set_up: bool = True) -> T:
        with self._lock:  # one operation at a time, so commits never conflict
            return work()

    def _decode(self, name: str, row: Stored) -> Document:
        record: Document = row
        return record

    def _read(self, names: Sequence[str]) -> tuple[float, dict[str, Stored]]:
        return time.time(), self._records

    def _commit(self, transaction: Transaction) -> bool:
        if transaction.limits:
            transaction.check_limits(self._totals)
        for account, added in transaction.additions.items():
            reserved, settled = self._totals.get(account, (0, 0))
            self._totals[account] = Totals(reserved + added.reserved, settled + added.settled)
        for name, record in transaction.written.items():
            self._unindexed.setdefault(name, self._records.pop(name, None))
            if record is not None:
                self._records[name] = record
        return True

    def _read_totals(self, accounts: Sequence[str]) -> dict[str, Totals]:
        return {account: self._totals[account] for account in accounts if account in self._totals}

    def _read_page(
        self, index: int, size: int, after: str, before: str, newest_first: bool
    ) -> Sequence[tuple[str, Stored]]:
        entries = self._entries(index)
        span = range(bisect_right(entries, after), bisect_left(entries, before))
        page = [entries[place] for place in (span[::-1] if newest_first else span)[:size]]
        return [(entry, self._records[entry[TIME_DIGITS:]]) for entry in page]

    def _count(self, index: int) -> int:
        return len(self._entries(index))

    def _entries(self, index: int) -> list[str]:
        for name, indexed in self._unindexed.items():
            old, new = listings(name, indexed), listings(name, self._records.get(name))
            for other, entry in old - new:
                del self._indexes[other][bisect_left(self._indexes[other], entry)]
                if not self._indexes[other]:
                    del self._indexes[other]
            for other, entry in new - old:
                insort(self._indexes.setdefault(other, []), entry)
        self._unindexed.clear()
        return self._indexes.get(index, [])

    def _describe_location(self) -> str:
        return "this process's memory"

    def _find_weaknesses(self) -> list[Weakness]:
        return [("failed", "It is in memory, so it is lost with the process. Use sqlite:///.")]

    def _before_fork(self) -> None:
        self._lock.acquire()

    def _after_fork(self, *, in_child: bool) -> None:
        self._lock.release()
