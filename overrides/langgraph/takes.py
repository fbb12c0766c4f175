"""
Which take a call gets: a replay is free, and a deliberate repeat is bought.

The number depends only on what the branch has been handed. A replay rolls that back with the rest
of the state, so it comes to the same number, and so to the same key.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from .records import PENDING, Generation


def number_takes(
    wants_another: Sequence[bool],
    key_of: Callable[[int], str],
    records: Sequence[Generation],
    turn: str,
) -> list[int]:
    """Number the identical calls of one message, given whether each sets `another_take`."""
    this_turn = {(r["take"], r["key"]) for r in records if "take" in r and r.get("turn") == turn}
    ours = sorted(take for take, key in this_turn if key_of(take) == key)
    plain = wants_another.count(False)
    repeats = ours[-plain:] if plain else []

    used = used_up(records)
    fresh = (n for n in itertools.count() if n not in repeats and key_of(n) not in used)
    latest = itertools.chain(repeats, fresh)
    return [next(fresh if another else latest) for another in wants_another]


def used_up(records: Sequence[Generation]) -> set[str | None]:
    """Return the keys whose outcome the branch has been handed."""
    return {record["key"] for record in records if record["status"] != PENDING}


def name_take(number: int, label: str | None) -> int | str:
    """Return the `take=` of the call. It is hashed into the key, so it is a stored format."""
    return number if label is None else f"{label}#{number}"
