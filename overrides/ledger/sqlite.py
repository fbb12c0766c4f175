"""The default store: one file, shared by the processes of one machine."""

from __future__ import annotations

import json
import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from .sql import SqlStore
from .store import TIMEOUT

# Closing any descriptor of a file drops the process's locks on it, so no thread may open the
# database while another is still creating it.
_creating = threading.Lock()


class SqliteStore(SqlStore[sqlite3.Connection]):
    name_type = "TEXT"
    faults = (sqlite3.Error, OSError, json.JSONDecodeError)
    remedy = (
        "Check that the disk has room and that the file and its folder can be written. Restore a "
        "damaged ledger and do not delete it: an empty one lets old calls be bought again."
    )

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(os.path.expanduser(path))
        super().__init__(f"sqlite:///{self._path}")

    def _connect(self) -> sqlite3.Connection:
        with _creating:
            os.makedirs(os.path.dirname(self._path), mode=0o700, exist_ok=True)
            with suppress(FileExistsError):
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
        return sqlite3.connect(
            self._path, timeout=TIMEOUT, isolation_level=None, check_same_thread=False
        )

    def _prepare(self, connection: sqlite3.Connection) -> int:
        deadline = time.monotonic() + TIMEOUT
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:
                # Unlike other statements, this one may fail at once where it should wait.
                busy = error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
                if not busy or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA fullfsync = ON")
        return super()._prepare(connection)

    def _disconnect(self, connection: sqlite3.Connection) -> None:
        connection.close()

    def _run(self, connection: sqlite3.Connection, statement: str, *values: object) -> list[Any]:
        return connection.execute(statement, values).fetchall()

    @contextmanager
    def _locked(self, connection: sqlite3.Connection, names: Sequence[str]) -> Iterator[float]:
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            yield time.time()

    def _has_schema(self, connection: sqlite3.Connection) -> bool:
        return bool(self._run(connection, "PRAGMA table_info(sume_ledger_version)"))

    def _weaknesses(self, connection: sqlite3.Connection) -> list[str]:
        [(decision,)] = self._run(connection, "PRAGMA quick_check(1)")
        return [] if decision == "ok" else [f"The file is damaged ({decision}). Restore it."]
