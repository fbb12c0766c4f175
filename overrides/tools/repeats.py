"""
Chooses a call's take, so that a replay is free and a deliberate repeat is bought.

A take is one purchase of a request: take 0 is the first, take 1 the second, and so on. Its number
depends only on the results that the branch has received. A replay rolls those back with the rest
of the state, so it gets the same number and therefore the same key.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

from .host import History
from .records import PENDING


def number_takes(
    wants_another: Sequence[bool],
    key_of: Callable[[int], str],
    history: History,
    skip: Collection[str],
) -> list[int]:
    """Return a take for each identical call in a message, given which ones set `another_take`."""
    this_turn = [r for r in history.records if "take" in r and r.get("turn") == history.turn]
    received = sorted({r["take"] for r in this_turn if key_of(r["take"]) == r["key"]})
    plain_calls = wants_another.count(False)
    repeated = received[-plain_calls:] if plain_calls else []

    new = (take for take in unused_takes(key_of, history, skip) if take not in repeated)
    repeated_or_new = itertools.chain(repeated, new)
    return [next(new if another else repeated_or_new) for another in wants_another]


def unused_takes(
    key_of: Callable[[int], str], history: History, skip: Collection[str]
) -> Iterator[int]:
    """Yield the takes whose outcome the branch has not received, except the keys in `skip`."""
    unusable = {*finished_keys(history), *skip}
    pending = [r for r in history.records if r["status"] == PENDING and "take" in r]
    running = {r["take"] for r in pending if key_of(r["take"]) == r["key"]}
    earlier = sorted(take for take in running if take < history.first_take)
    takes = itertools.chain(earlier, itertools.count(history.first_take))
    return (take for take in takes if key_of(take) not in unusable)


def finished_keys(history: History) -> set[str | None]:
    """Return the keys whose outcome the branch has received."""
    return {record["key"] for record in history.records if record["status"] != PENDING}


def take_name(number: int, label: str | None) -> int | str:
    """Return the call's `take=`. It is hashed into the key, so this is a stored format."""
    return number if label is None else f"{label}#{number}"
