"""What the SQLite and PostgreSQL stores share: the tables, the queries and the upgrade."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

from . import upgrade
from .store import TIME_DIGITS, VERSION, Store, Stored, T, Totals, Transaction

#: While this table exists, it holds the format 1 records that have not been upgraded yet.
OLD_TABLE = "sume_ledger_format_1"

# It jumps from scope to scope, so the ledger's size does not matter. "0" follows "/".
_ONE_NAME_OF_EACH_SCOPE = """
    WITH RECURSIVE found (one) AS (
        SELECT min(name) FROM sume_ledger UNION
        SELECT (SELECT min(name) FROM sume_ledger WHERE name > substr(one, 1, 24) || '0') FROM found
    ) SELECT one FROM found WHERE one IS NOT NULL
"""
_PAGE = f"""
    SELECT entry, (SELECT content FROM sume_ledger WHERE name = substr(entry, {TIME_DIGITS + 1}))
    FROM sume_ledger_index WHERE index_id = ? AND entry > ? AND entry < ? ORDER BY entry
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
    def _transact(self, work: Callable[[Query], T], *, keep: bool = True) -> T:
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
        self, index: int, size: int, after: str, before: str, newest_first: bool
    ) -> Sequence[tuple[str, Stored]]:
        order = "DESC" if newest_first else "ASC"
        return self._query(f"{_PAGE} {order} LIMIT ?", index, after, before, size)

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
            while self._transact(self._take_step):
                yield

    def _rehearse(self) -> None:
        self._transact(self._take_step, keep=False)

    def _take_step(self, query: Query) -> bool:
        """Take the next step towards the current format. Return whether more may follow."""
        version, is_upgrading = self._inspect(query)
        if version != VERSION:
            self._change_tables(query, version)
        elif is_upgrading:
            self._move_old_records(query)
        return is_upgrading or version == 1

    def _change_tables(self, query: Query, version: int | None) -> None:
        # Each format has another name for the records' column. So from this commit on, every read
        # and write of an old worker fails, even on a connection that checked the version long ago.
        if version is None:
            query("CREATE TABLE sume_ledger_version (version INTEGER NOT NULL)")
            query("INSERT INTO sume_ledger_version VALUES (0)")
        elif version == 1:
            query(f"ALTER TABLE sume_ledger RENAME TO {OLD_TABLE}")
        query(f"UPDATE sume_ledger_version SET version = {VERSION}")
        if version == 2:
            query("ALTER TABLE sume_ledger RENAME COLUMN record TO content")
            names = [name for (name,) in query(_ONE_NAME_OF_EACH_SCOPE)]
            self._write(query, upgrade.convert(names, {}))
            return
        name, options = self.name_type, self.key_table_options
        query(f"CREATE TABLE sume_ledger (name {name} PRIMARY KEY, content TEXT NOT NULL)")
        query(
            f"CREATE TABLE sume_ledger_totals (name {name} PRIMARY KEY,"
            f" reserved_micros BIGINT NOT NULL, settled_micros BIGINT NOT NULL) {options}"
        )
        query(
            f"CREATE TABLE sume_ledger_index (index_id BIGINT NOT NULL, entry {name} NOT NULL,"
            f" PRIMARY KEY (index_id, entry)) {options}"
        )

    def _move_old_records(self, query: Query) -> None:
        batch = f"FROM {OLD_TABLE} ORDER BY name LIMIT {upgrade.BATCH}"
        if old := dict(query(f"SELECT name, document {batch}")):
            self._write(query, upgrade.convert(old, old, self._has_wrong_totals(query)))
            query(f"DELETE FROM {OLD_TABLE} WHERE name IN (SELECT name {batch})")
        else:
            query(f"DROP TABLE {OLD_TABLE}")

    def _has_wrong_totals(self, query: Query) -> bool:
        return False


def read_records(query: Query, names: Sequence[str]) -> dict[str, str]:
    return dict(_select(query, "name, content", "sume_ledger", names))


def read_totals(query: Query, accounts: Sequence[str]) -> dict[str, Totals]:
    rows = _select(query, "name, reserved_micros, settled_micros", "sume_ledger_totals", accounts)
    return {name: Totals(reserved, settled) for name, reserved, settled in rows}


def _select(query: Query, columns: str, table: str, names: Sequence[str]) -> list[Any]:
    rows = []
    for start in range(0, len(names), 900):  # some builds of SQLite take only 999 values
        some = names[start : start + 900]
        # A join, because SQLite builds a temporary table for `IN`.
        wanted = f"(VALUES {', '.join(['(?)'] * len(some))}) AS wanted"
        rows += query(
            f"SELECT {columns} FROM {wanted} CROSS JOIN {table} WHERE name = column1", *some
        )
    return rows
