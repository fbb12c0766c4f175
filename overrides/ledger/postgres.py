"""A store for many machines, on PostgreSQL."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from .sql import SqlStore
from .store import TIMEOUT

Connection: TypeAlias = psycopg.Connection[Any]

# For this transaction only, so that it holds behind a pooler too. A frozen worker loses its
# locks, and a commit reaches the disk even where the server's default says otherwise.
_SETTINGS = f"""
    SELECT set_config('lock_timeout', '{TIMEOUT}s', true),
           set_config('idle_in_transaction_session_timeout', '{TIMEOUT}s', true),
           set_config('synchronous_commit',
                      replace(current_setting('synchronous_commit'), 'off', 'on'), true)
"""
# An advisory lock also covers a row that does not exist yet.
_LOCK = """
    SELECT pg_advisory_xact_lock(hashtextextended(?, 0)), extract(epoch FROM clock_timestamp())
"""


class PostgresStore(SqlStore[Connection]):
    name_type = 'TEXT COLLATE "C"'
    faults = (psycopg.Error, json.JSONDecodeError)

    def __init__(self, url: str, label: str, secrets: Sequence[str]) -> None:
        super().__init__(label, secrets)
        self._url = url

    def _connect(self) -> Connection:
        defaults = {
            "connect_timeout": 10,
            "tcp_user_timeout": TIMEOUT * 1000,
            "keepalives_idle": 10,
        }
        settings = make_conninfo(**{**defaults, **conninfo_to_dict(self._url)})  # type: ignore[arg-type]
        connection = psycopg.connect(settings, autocommit=True, prepare_threshold=None)
        # A stricter level would read from a snapshot taken before the lock was won.
        connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        return connection

    def _disconnect(self, connection: Connection) -> None:
        connection.close()

    def _run(self, connection: Connection, statement: str, *values: object) -> list[Any]:
        cursor = connection.execute(statement.replace("?", "%s").encode(), values or None)
        return cursor.fetchall() if cursor.description else []

    @contextmanager
    def _locked(self, connection: Connection, names: Sequence[str]) -> Iterator[float]:
        with connection.transaction():
            self._run(connection, _SETTINGS)
            clocks = [self._run(connection, _LOCK, name)[0][1] for name in names]
            yield float(clocks[-1])

    def _has_schema(self, connection: Connection) -> bool:
        # Not `to_regclass`, whose cache may predate the lock.
        return bool(
            self._run(
                connection,
                "SELECT 1 FROM pg_tables WHERE tablename = 'sume_ledger_version'"
                " AND schemaname = ANY (current_schemas(false))",
            )
        )

    def _weaknesses(self, connection: Connection) -> list[str]:
        [(fsync,)] = self._run(connection, "SHOW fsync")
        return [] if fsync == "on" else ["fsync is off, so a power cut loses records. Turn it on."]
