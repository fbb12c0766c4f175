"""One atomic change to a store: what it read, and what it wants to write."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from .layout import Document, index_changes

#: A record as its store keeps it: JSON text, or the document itself in memory.
Stored: TypeAlias = Any


class Totals(NamedTuple):
    """The money in one account, in millionths of a dollar."""

    reserved: int = 0
    settled: int = 0

    def has_room(self, micros: int, limit: int | None) -> bool:
        return limit is None or self.reserved + self.settled + micros <= limit


class NoRoomError(Exception):
    """A commit would have passed a limit, so it wrote nothing."""

    def __init__(self, totals: Mapping[str, Totals]) -> None:
        #: The totals of the accounts that have limits, as the commit found them.
        self.totals = totals


class Transaction:
    """
    A change that commits only if every record that it read is unchanged.

    Totals are never read and written back. The store adds to them and checks their limits inside
    the commit, so calls that share a budget do not make each other retry.
    """

    def __init__(self, fetch: Callable[[Transaction, Sequence[str]], object] | None = None) -> None:
        #: The store's clock, at the first read.
        self.now = 0.0
        #: Each record that was read, as it was stored, or `None` if there was none.
        self.expected: dict[str, Stored | None] = {}
        self.found: dict[str, Document] = {}
        #: Records to write. `None` deletes one. Each must have been read first.
        self.written: dict[str, Document | None] = {}
        self.additions: dict[str, Totals] = {}
        #: For some accounts, the most that they may hold after the additions.
        self.limits: dict[str, int] = {}
        #: A time on the store's clock after which it must not commit.
        self.expires_at: float | None = None
        self._fetch = fetch

    def read(self, names: Iterable[str]) -> None:
        """Read more records into `found`. It costs a round trip."""
        unread = [name for name in names if name not in self.expected]
        if unread and self._fetch:
            self._fetch(self, unread)

    def add(self, account: str, reserved: int, settled: int) -> None:
        so_far = self.additions.get(account, (0, 0))
        self.additions[account] = Totals(so_far[0] + reserved, so_far[1] + settled)

    def limits_before_additions(self) -> dict[str, int]:
        """Return the most that each limited account may hold now, if the additions are to fit."""
        return {name: limit - sum(self.additions[name]) for name, limit in self.limits.items()}

    def check_limits(self, stored: Mapping[str, Totals]) -> None:
        totals = {account: stored.get(account, Totals()) for account in self.limits}
        if any(sum(totals[name]) > most for name, most in self.limits_before_additions().items()):
            raise NoRoomError(totals)

    def records_as_json(self) -> dict[str, str | None]:
        """Return `written` as ASCII text, which every database encoding can hold."""
        return {
            name: None if new is None else json.dumps(new) for name, new in self.written.items()
        }

    def index_changes(self) -> tuple[list[tuple[int, str]], list[tuple[int, str]]]:
        """Return the index entries to remove and to add."""
        removed, added = [], []
        for name, new in self.written.items():
            changes = index_changes(name, self.found.get(name), new)
            removed += changes[0]
            added += changes[1]
        return removed, added

    def changed_totals(self) -> dict[str, Totals]:
        return {account: added for account, added in self.additions.items() if any(added)}
