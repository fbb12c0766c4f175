"""A store that lasts as long as its client."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

from .store import VERSION, Document, Row, Rows, Store, T

Table: TypeAlias = dict[str, Row]


class MemoryStore(Store[Table]):
    blocks = False

    def __init__(self) -> None:
        super().__init__("memory://")
        self._table: Table = {}

    def _connect(self) -> Table:
        return self._table

    def _prepare(self, table: Table) -> int:
        return VERSION

    def _disconnect(self, table: Table) -> None:
        """The records stay."""

    def _update(self, table: Table, names: Sequence[str], change: Callable[[Rows], T]) -> T:
        rows = Rows(time.time(), {name: table[name].document for name in names if name in table})
        result = change(rows)
        for name, row in rows.written.items():
            if row is None:
                del table[name]
            else:
                table[name] = row
        return result

    def _get(self, table: Table, name: str) -> Document | None:
        return table[name].document if name in table else None

    def _tagged(self, table: Table, tag: str) -> list[Document]:
        return [row.document for row in table.values() if row.tag == tag]

    def _scan(self, table: Table, prefix: str) -> list[Document]:
        return [row.document for name, row in table.items() if name.startswith(prefix)]

    def _weaknesses(self, table: Table) -> list[str]:
        return ["It is in memory, so it is lost with the process. Use a sqlite:/// ledger."]
