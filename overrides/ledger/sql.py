"""What the SQLite and PostgreSQL stores share: the tables, the queries and the upgrade."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

from .store import TIME_DIGITS, VERSION, OldRecord, Store, Stored, T, Totals, Transaction
from .upgrade import BATCH, convert

#: While this table exists, it holds the format 1 records that have not been upgraded yet.
OLD_TABLE = "sume_ledger_format_1"

_PAGE = f"""
    SELECT entry, (SELECT record FROM sume_ledger WHERE name = substr(entry, {TIME_DIGITS + 1}))
    FROM sume_ledger_index WHERE index_id = ? AND entry > ? AND entry < ? ORDER BY entry LIMIT ?
"""


class Query(Protocol):
    def __call__(self, statement: str, /, *values: object) -> list[Any]:
        """Run a statement whose placeholders are `?`, and return its rows."""


class SqlStore(Store):
    #: The column type for names, which must sort by their bytes.
    name_type: ClassVar[str]
    #: What follows CREATE TABLE for a table that is little more than its primary key.
    key_table_options: ClassVar[str] = ""

    @abc.abstractmethod
    def _query(self, statement: str, /, *values: object) -> list[Any]:
        """Run one statement as its own transaction."""

    @abc.abstractmethod
    def _change_schema(self, work: Callable[[Query], T], *, keep: bool = True) -> T:
        """Run `work` in a transaction that excludes other workers' schema changes."""

    @abc.abstractmethod
    def _tables(self, query: Query) -> set[str]:
        """Name the ledger's tables that exist."""

    @abc.abstractmethod
    def _write(self, query: Query, transaction: Transaction) -> bool:
        """Do the work of `_commit` inside an open transaction."""

    def _read_totals(self, accounts: Sequence[str]) -> dict[str, Totals]:
        return read_totals(self._query, accounts)

    def _read_page(
        self, index: int, size: int, after: str, before: str
    ) -> Sequence[tuple[str, Stored]]:
        return self._query(_PAGE, index, after, before, size)

    def _count(self, index: int) -> int:
        [(count,)] = self._query("SELECT count(*) FROM sume_ledger_index WHERE index_id = ?", index)
        return int(count)

    def _read_version(self) -> int | None:
        return self._inspect(self._query)[0]

    def _inspect(self, query: Query) -> tuple[int | None, bool]:
        """Return the format, and whether an upgrade is unfinished."""
        if "sume_ledger_version" not in self._tables(query):
            return None, False
        [(version,)] = query("SELECT version FROM sume_ledger_version")
        self._refuse_newer(version)
        # Asked after the version, since another worker may start the upgrade at any moment.
        return version, OLD_TABLE in self._tables(query)

    def _set_up(self) -> Iterator[None]:
        # A ledger that is up to date is only read, so a worker needs no right to create tables.
        if self._inspect(self._query) != (VERSION, False):
            while self._change_schema(self._take_step):
                yield

    def _take_step(self, query: Query) -> bool:
        """Take the next step towards the current format. Return whether more may follow."""
        version, is_upgrading = self._inspect(query)
        if version is None:
            self._create_tables(query, is_upgrade=False)
            query("CREATE TABLE sume_ledger_version (version INTEGER NOT NULL)")
            query(f"INSERT INTO sume_ledger_version VALUES ({VERSION})")
            return False
        if version < VERSION:
            # The new table has other columns. So from this commit on, every statement of an old
            # worker fails, even on a connection that checked the version long ago.
            query(f"ALTER TABLE sume_ledger RENAME TO {OLD_TABLE}")
            self._create_tables(query, is_upgrade=True)
            query(f"UPDATE sume_ledger_version SET version = {VERSION}")
            return True
        return is_upgrading and self._move_old_records(query)

    def _create_tables(self, query: Query, *, is_upgrade: bool) -> None:
        name, options = self.name_type, self.key_table_options
        query(f"CREATE TABLE sume_ledger (name {name} PRIMARY KEY, record TEXT NOT NULL)")
        query(
            f"CREATE TABLE sume_ledger_totals (name {name} PRIMARY KEY,"
            f" reserved_micros BIGINT NOT NULL, settled_micros BIGINT NOT NULL) {options}"
        )
        query(
            f"CREATE TABLE sume_ledger_index (index_id BIGINT NOT NULL, entry {name} NOT NULL,"
            f" PRIMARY KEY (index_id, entry)) {options}"
        )

    def _move_old_records(self, query: Query) -> bool:
        rows = query(f"SELECT name, document FROM {OLD_TABLE} ORDER BY name LIMIT {BATCH}")
        if not rows:
            query(f"DROP TABLE {OLD_TABLE}")
            return False
        transaction = Transaction()
        convert(map(OldRecord._make, rows), transaction, recount=self._has_wrong_totals(query))
        self._write(query, transaction)
        query(f"DELETE FROM {OLD_TABLE} WHERE name <= ?", rows[-1][0])
        return True

    def _has_wrong_totals(self, query: Query) -> bool:
        return False

    def _read_old(self, scope: str) -> Iterator[list[OldRecord]]:
        statement = (
            "SELECT name, document FROM sume_ledger WHERE name > ? AND name < ?"
            f" ORDER BY name LIMIT {BATCH}"
        )
        after = f"{scope}/"
        while rows := self._query(statement, after, f"{scope}0"):  # "0" follows "/"
            yield list(map(OldRecord._make, rows))
            after = rows[-1][0]

    def _write_and_undo(self, name: str, text: str) -> str | None:
        def work(query: Query) -> str | None:
            self._take_step(query)
            query("INSERT INTO sume_ledger VALUES (?, ?)", name, text)
            return read_records(query, [name]).get(name)

        return self._change_schema(work, keep=False)


def read_records(query: Query, names: Sequence[str]) -> dict[str, str]:
    return dict(_select(query, "name, record FROM sume_ledger", names))


def read_totals(query: Query, accounts: Sequence[str]) -> dict[str, Totals]:
    rows = _select(query, "name, reserved_micros, settled_micros FROM sume_ledger_totals", accounts)
    return {name: Totals(reserved, settled) for name, reserved, settled in rows}


def _select(query: Query, what: str, names: Sequence[str]) -> list[Any]:
    rows = []
    for start in range(0, len(names), 900):  # some builds of SQLite take only 999 values
        some = names[start : start + 900]
        rows += query(f"SELECT {what} WHERE name IN ({', '.join('?' * len(some))})", *some)
    return rows
