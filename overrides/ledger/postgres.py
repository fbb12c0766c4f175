"""A store for many machines, on PostgreSQL."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ..errors import LedgerError
from . import postgres_schema as schema
from .deadline import time_left
from .sql import Query, SqlStore
from .store import NoRoomError, Stored, T, Totals, Transaction, missing_driver

if TYPE_CHECKING:
    from .postgres_pool import Connection, Connections

# These settings last for one transaction, so they also work behind a connection pooler. A stricter
# isolation level would read from a snapshot taken before we got the locks. A commit must reach the
# disk whatever the server's default is, and a frozen worker must lose its locks.
_SETTINGS = """
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SELECT set_config('lock_timeout', ?, true),
           set_config('idle_in_transaction_session_timeout', ?, true),
           set_config('synchronous_commit',
                      replace(current_setting('synchronous_commit'), 'off', 'on'), true);
"""
_READ = """
    SELECT extract(epoch FROM clock_timestamp()),
           array(SELECT ARRAY[name, record] FROM sume_ledger WHERE name = ANY (?::text[]))
"""


class PostgresStore(SqlStore):
    name_type = 'TEXT COLLATE "C"'
    remedy = (
        "Check that the server is up, that the URL is right, and that the role may write the "
        "sume_ledger tables. To upgrade them from an earlier release, it must own them."
    )
    _connections: Connections

    def __init__(self, url: str, label: str, secrets: Sequence[str], timeout: float) -> None:
        self._url = url
        super().__init__(label, timeout, secrets)

    def _run(self, work: Callable[[], T], *, set_up: bool = True, tries: int = 2) -> T:
        if "_connections" not in vars(self):
            # Importing psycopg reads many files, so it waits for the first use, which is never
            # on an event loop. It does not count against the timeout.
            try:
                from .postgres_pool import DRIVER_ERRORS, Connections
            except ImportError as error:
                raise missing_driver("postgres") from error
            self.driver_errors = DRIVER_ERRORS
            vars(self).setdefault("_connections", Connections(self._url))
        return super()._run(work, set_up=set_up, tries=tries)

    def _disconnect(self) -> None:
        if "_connections" in vars(self):
            self._connections.close()

    def _query(self, statement: str, /, *values: object) -> list[Any]:
        with self._connections.borrow() as connection:
            return _execute(connection, statement, *values)

    def _change_schema(self, work: Callable[[Query], T], *, keep: bool = True) -> T:
        with self._connections.borrow() as connection:
            query = partial(_execute, connection)
            lock = "SELECT pg_advisory_xact_lock(hashtextextended('schema', 0))"
            query(f"BEGIN; {_SETTINGS} {lock}", *_timeouts())
            result = work(query)  # after an error the connection is closed, which rolls back
            query("COMMIT" if keep else "ROLLBACK")
            return result

    def _tables(self, query: Query) -> set[str]:
        # Not `to_regclass`, whose cache may be older than the lock.
        rows = query(
            f"SELECT tablename FROM pg_tables WHERE schemaname = {schema.HOME_SCHEMA}"
            " AND starts_with(tablename, 'sume_ledger')"
        )
        return {name for (name,) in rows}

    def _create_tables(self, query: Query, *, is_upgrade: bool) -> None:
        if is_upgrade:  # beside the old tables, even if another schema comes first on the path
            query(f"SELECT set_config('search_path', quote_ident({schema.HOME_SCHEMA}), true)")
        else:
            self._refuse_second_ledger(query)
        super()._create_tables(query, is_upgrade=is_upgrade)
        query(schema.COMMIT_FUNCTION)
        if is_upgrade:
            query(schema.COPY_RIGHTS)

    def _refuse_second_ledger(self, query: Query) -> None:
        if others := query(schema.OTHER_ROLES_LEDGERS):
            [(other,), *_] = others
            raise LedgerError(
                f"The database of {self.label} has a ledger in the schema {other}, but this "
                "role's search path leads to another schema. With two ledgers a call can be "
                "bought twice. Name one schema in every worker's URL, as in "
                f"?options=-csearch_path%3D{other}, and grant each role the use of its tables."
            )

    def _has_wrong_totals(self, query: Query) -> bool:
        # With this encoding, format 1 never found the records that it had written.
        return query("SHOW server_encoding") == [("SQL_ASCII",)]

    def _read(self, names: Sequence[str]) -> tuple[float, dict[str, Stored]]:
        [(now, rows)] = self._query(_READ, [_to_ascii(name) for name in names])
        return float(now), {_from_ascii(name): text for name, text in rows}

    def _read_totals(self, accounts: Sequence[str]) -> dict[str, Totals]:
        found = super()._read_totals([_to_ascii(account) for account in accounts])
        return {_from_ascii(account): totals for account, totals in found.items()}

    def _read_page(
        self, index: int, size: int, after: str, before: str
    ) -> Sequence[tuple[str, Stored]]:
        rows = super()._read_page(index, size, _to_ascii(after), before)
        return [(_from_ascii(entry), text) for entry, text in rows]

    def _commit(self, transaction: Transaction) -> bool:
        def with_settings(statement: str, /, *values: object) -> list[Any]:
            # Statements that are sent in one message run as one transaction.
            return self._query(_SETTINGS + statement, *_timeouts(), *values)

        return self._write(with_settings, transaction)

    def _write(self, query: Query, transaction: Transaction) -> bool:
        removed, added = transaction.index_changes()
        by_name: dict[str, dict[str, Any]] = {
            "expected": transaction.expected,
            "written": transaction.records_as_json(),
            "additions": transaction.changed_totals(),
            "limits": transaction.limits_before_additions(),
        }
        change = {
            **{part: {_to_ascii(n): v for n, v in by_name[part].items()} for part in by_name},
            "removed": [(index, _to_ascii(entry)) for index, entry in removed],
            "added": [(index, _to_ascii(entry)) for index, entry in added],
            "expires_at": transaction.expires_at,
        }
        [(outcome,)] = query("SELECT sume_ledger_commit(?)", json.dumps(change))
        if isinstance(outcome, dict):
            raise NoRoomError({_from_ascii(name): Totals(*row) for name, row in outcome.items()})
        return bool(outcome == "done")

    def _describe_location(self) -> str:
        self._refuse_second_ledger(self._query)
        [(name,)] = self._query(f"SELECT {schema.HOME_SCHEMA}")
        return f"the table {name}.sume_ledger"

    def _find_weaknesses(self) -> list[str]:
        [(fsync,)] = self._query("SHOW fsync")
        return [] if fsync == "on" else ["fsync is off, so a power cut loses records. Turn it on."]


def _execute(connection: Connection, statement: str, /, *values: object) -> list[Any]:
    """Return the rows of the last statement."""
    cursor = connection.execute(statement.replace("?", "%s").encode(), values or None)
    while cursor.nextset():
        pass
    return cursor.fetchall() if cursor.description else []


def _timeouts() -> tuple[str, str]:
    milliseconds = str(int(time_left() * 1000) + 1)
    return milliseconds, milliseconds


def _to_ascii(name: str) -> str:
    """Escape what the database's encoding may not hold. Escaped names keep their order."""
    return re.sub(r"[^ -~]", lambda match: f"\x7f{ord(match[0]):06x}", name)


def _from_ascii(name: str) -> str:
    return re.sub(r"\x7f(.{6})", lambda match: chr(int(match[1], 16)), name)
