"""The default store: one file, shared by the processes of one machine."""

import json
import os
import random
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from .sql import Query, SqlStore, read_records, read_totals
from .store import DAMAGE, Listing, Stored, T, Transaction, Weakness, listings, time_left

# Closing any descriptor of a file drops the process's locks on it. So no thread may open the
# database while another is still creating it.
_creating = threading.Lock()

# Listing a claim in its indexes writes a page of each, which is most of a paid call's cost. So a
# new claim is only noted, under the index id 0, and readers work out its entries. Once this many
# are noted, they are listed together, and share those pages.
_MAX_UNLISTED = 16
_UNLISTED = "FROM sume_ledger_index WHERE index_id = 0"

_LIST = "INSERT OR IGNORE INTO sume_ledger_index VALUES (?, ?)"
_SAVE = """
    INSERT INTO sume_ledger VALUES (?, ?)
    ON CONFLICT (name) DO UPDATE SET content = excluded.content
"""
_ADD = """
    INSERT INTO sume_ledger_totals VALUES (?, ?, ?) ON CONFLICT (name)
    DO UPDATE SET reserved_micros = reserved_micros + excluded.reserved_micros,
                  settled_micros = settled_micros + excluded.settled_micros
"""


class SqliteStore(SqlStore):
    name_type = "TEXT"
    key_table_options = "WITHOUT ROWID"
    driver_errors = (sqlite3.Error, OSError)
    remedy = (
        "Check that the disk has room, that the file and its folder can be written and that no "
        "program keeps the file locked. To use another ledger, set SUME_LEDGER_URL or pass "
        "ledger=. Restore a damaged ledger and do not delete it: an empty one lets old calls be "
        "bought again."
    )

    def __init__(self, path: str, timeout: float) -> None:
        path = os.path.expanduser(path)
        if not os.path.isabs(path):
            # Make the path absolute now, or a later chdir would open a second ledger. `getcwdb` is
            # used because blocking-call detectors report `abspath` and `getcwd`, which read no
            # disk.
            path = os.path.join(os.fsdecode(os.getcwdb()), path)
        self.path = os.path.normpath(path)
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        super().__init__(f"sqlite:///{self.path}", timeout)

    def _use(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """
        Run `work`, and retry while another process has the database locked. The wait does not hold
        `_lock`, so a `fork` never waits for another process.
        """
        pause = 0.001
        while True:
            if not self._lock.acquire(timeout=time_left()):
                raise TimeoutError
            try:
                self._connection = self._connection or self._connect()
                return work(self._connection)
            except sqlite3.Error as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY:
                    self._disconnect()
                    raise
            finally:
                self._lock.release()
            time.sleep(min(random.uniform(0, pause), time_left()))
            pause = min(pause * 1.3, 0.02)

    def _connect(self) -> sqlite3.Connection:
        with _creating:
            os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
            with suppress(FileExistsError):
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        connection = sqlite3.connect(
            self.path, timeout=0, isolation_level=None, check_same_thread=False
        )
        try:
            connection.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
        except BaseException:
            connection.close()
            raise
        return connection

    def _disconnect(self) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
            if connection is not None:
                with suppress(sqlite3.Error):
                    connection.close()

    def _before_fork(self) -> None:
        # With an inherited connection, the child would believe that it holds the parent's file
        # locks, even on a new connection.
        self._lock.acquire()
        self._disconnect()

    def _after_fork(self, *, in_child: bool) -> None:
        super()._after_fork(in_child=in_child)
        self._lock.release()

    def _query(self, statement: str, /, *values: object) -> list[Any]:
        return self._use(lambda connection: _execute(connection, statement, *values))

    def _transact(self, work: Callable[[Query], T], *, keep: bool = True) -> T:
        def transact(connection: sqlite3.Connection) -> T:
            connection.execute("BEGIN IMMEDIATE")
            with connection:
                result = work(partial(_execute, connection))
                if not keep:
                    connection.rollback()
                return result

        return self._use(transact)

    def _set_up(self) -> Iterator[None]:
        self._query("PRAGMA journal_mode = WAL")
        return super()._set_up()

    def _read_version(self) -> int | None:
        return super()._read_version() if os.path.exists(self.path) else None

    def _tables(self, query: Query) -> set[str]:
        return {name for (name,) in query("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def _read(self, names: Sequence[str]) -> tuple[float, dict[str, Stored]]:
        return time.time(), read_records(self._query, names)

    def _commit(self, transaction: Transaction) -> bool:
        return self._transact(lambda query: self._write(query, transaction))

    def _write(self, query: Query, transaction: Transaction) -> bool:
        stored = read_records(query, list(transaction.expected))
        if any(stored.get(name) != text for name, text in transaction.expected.items()):
            return False
        if transaction.limits:
            transaction.check_limits(read_totals(query, list(transaction.limits)))
        for account, added in transaction.changed_totals().items():
            query(_ADD, account, *added)
        for name, text in transaction.records_as_json().items():
            if text is None:
                query("DELETE FROM sume_ledger WHERE name = ?", name)
            else:
                query(_SAVE, name, text)
        self._write_indexes(query, transaction)
        return True

    def _write_indexes(self, query: Query, transaction: Transaction) -> None:
        unlisted = [name for (name,) in query(f"SELECT entry {_UNLISTED}")]
        created = transaction.written.keys() - transaction.found.keys()
        new_claims = [name for name in created if name.split("/")[1] == "claim"]
        removed, added = transaction.index_changes(but_for={*unlisted, *new_claims})
        for entry in removed:
            query("DELETE FROM sume_ledger_index WHERE index_id = ? AND entry = ?", *entry)
        for entry in *added, *((0, name) for name in new_claims):
            query(_LIST, *entry)
        if len(unlisted) >= _MAX_UNLISTED or len(new_claims) > 1:
            for entry in _unlisted_entries(query):
                query(_LIST, *entry)
            query(f"DELETE {_UNLISTED}")

    def _read_page(
        self, index: int, size: int, after: str, before: str, newest_first: bool
    ) -> Sequence[tuple[str, Stored]]:
        unlisted = _unlisted_entries(self._query).items()  # first, as they may be listed meanwhile
        rows = {
            entry: text for (of, entry), text in unlisted if of == index and after < entry < before
        }
        rows.update(super()._read_page(index, size, after, before, newest_first))
        return sorted(rows.items(), reverse=newest_first)[:size]

    def _count(self, index: int) -> int:
        return super()._count(index) + sum(of == index for of, _ in _unlisted_entries(self._query))

    def _describe_location(self) -> str:
        return "the table sume_ledger"

    def _find_weaknesses(self) -> list[Weakness]:
        [(result,)] = self._query("PRAGMA quick_check(1)")
        return (
            [] if result == "ok" else [("failed", f"The file is damaged ({result}). Restore it.")]
        )


def _unlisted_entries(query: Query) -> dict[Listing, str]:
    """Return the index entries that the noted claims will get, each with its record."""
    entries: dict[Listing, str] = {}
    statement = f"SELECT name, content FROM sume_ledger WHERE name IN (SELECT entry {_UNLISTED})"
    for name, text in query(statement):
        with suppress(*DAMAGE):  # only the calls that need a damaged record fail
            entries.update(dict.fromkeys(listings(name, json.loads(text)), text))
    return entries


def _execute(connection: sqlite3.Connection, statement: str, /, *values: object) -> list[Any]:
    return connection.execute(statement, values).fetchall()
