"""What the SQLite and PostgreSQL stores share: one table, and the statements on it."""

from __future__ import annotations

import abc
import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from .store import VERSION, Connection, Document, Rows, Store, T


class SqlStore(Store[Connection]):
    #: The column type for names, which must sort by their bytes.
    name_type: ClassVar[str]

    @abc.abstractmethod
    def _run(self, connection: Connection, statement: str, *values: object) -> list[Any]:
        """Run a statement whose placeholders are `?`, and return its rows."""

    @abc.abstractmethod
    def _locked(
        self, connection: Connection, names: Sequence[str]
    ) -> AbstractContextManager[float]:
        """Hold a transaction in which nobody else changes `names`. Gives the store's clock."""

    @abc.abstractmethod
    def _has_schema(self, connection: Connection) -> bool: ...

    def _prepare(self, connection: Connection) -> int:
        with self._locked(connection, ["schema"]):
            # Asked first, so that a worker needs no right to create tables once they exist.
            if not self._has_schema(connection):
                for statement in (
                    f"CREATE TABLE sume_ledger (name {self.name_type} PRIMARY KEY, tag TEXT,"
                    " document TEXT NOT NULL)",
                    "CREATE INDEX sume_ledger_tag ON sume_ledger (tag) WHERE tag IS NOT NULL",
                    "CREATE TABLE sume_ledger_version (version INTEGER NOT NULL)",
                    f"INSERT INTO sume_ledger_version VALUES ({VERSION})",
                ):
                    self._run(connection, statement)
            [(version,)] = self._run(connection, "SELECT version FROM sume_ledger_version")
            return int(version)

    def _update(
        self, connection: Connection, names: Sequence[str], change: Callable[[Rows], T]
    ) -> T:
        with self._locked(connection, names) as now:
            marks = ", ".join("?" * len(names))
            query = f"SELECT name, tag, document FROM sume_ledger WHERE name IN ({marks})"
            stored = self._run(connection, query, *names)
            tags = {name: tag for name, tag, _ in stored}
            rows = Rows(now, {name: json.loads(document) for name, _, document in stored})
            result = change(rows)
            for name, row in rows.written.items():
                if row is None:
                    self._run(connection, "DELETE FROM sume_ledger WHERE name = ?", name)
                    continue
                # Setting a tag that has not changed would still write a page of its index.
                retag = "" if tags.get(name) == row.tag else ", tag = excluded.tag"
                self._run(
                    connection,
                    "INSERT INTO sume_ledger VALUES (?, ?, ?) ON CONFLICT (name)"
                    f" DO UPDATE SET document = excluded.document{retag}",
                    name,
                    row.tag,
                    json.dumps(row.document),
                )
            return result

    def _get(self, connection: Connection, name: str) -> Document | None:
        return next(iter(self._select(connection, "name = ?", name)), None)

    def _tagged(self, connection: Connection, tag: str) -> list[Document]:
        return self._select(connection, "tag = ?", tag)

    def _scan(self, connection: Connection, prefix: str) -> list[Document]:
        past = prefix[:-1] + chr(ord(prefix[-1]) + 1)
        return self._select(connection, "name >= ? AND name < ?", prefix, past)

    def _select(self, connection: Connection, where: str, *values: str) -> list[Document]:
        found = self._run(connection, f"SELECT document FROM sume_ledger WHERE {where}", *values)
        return [json.loads(document) for (document,) in found]
