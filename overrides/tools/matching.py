"""Matches a message's tool calls to earlier purchases for the same model input. No I/O."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict

from .paid_tool import Order

#: Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]+")
#: The user's own words usually name the subject. The words that a model adds are mostly style.
_USER_WORD_WEIGHT = 4
_FILLER_WORDS = {"a", "an", "and", "at", "for", "in", "it", "of", "on", "the", "to", "with"}


class Purchase(TypedDict):
    """An entry in a purchase list. The ledger stores it, so this is a stored format."""

    key: str
    take: int
    arguments: dict[str, Any]
    request_id: str | None
    #: Digests of the keys of the reworded calls that were matched to it.
    aliases: list[str]
    #: `False` for a placeholder: its call has not yet passed approval, and may never run. A call
    #: that is matched to a placeholder takes its place and buys its own wording.
    reserved: bool


def digest(*parts: object) -> str:
    """Marks, records and purchase lists store these, so this is a stored format."""
    text = json.dumps(parts, sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def match(
    orders: Mapping[int, Order],
    purchases: Sequence[Purchase],
    *,
    received: Collection[str | None],
    claimed: Collection[str],
    user_text: str,
) -> dict[int, Purchase | None]:
    """
    Return the purchase for each call that needs no new one, by the call's position.

    `received` has the keys that the branch got in this turn, and `claimed` the keys that are or
    may be paid for. The value `None` means that the call's own key is one of those.
    """
    unused = {purchase["key"]: purchase for purchase in purchases}
    matches: dict[int, Purchase | None] = {
        position: unused.pop(order.key) for position, order in orders.items() if order.key in unused
    }

    for position, order in orders.items():
        if position in matches:
            continue
        if key := _matched_before(order, unused.values(), received):
            matches[position] = unused.pop(key)
        elif order.key in claimed or order.key in received:
            matches[position] = None

    user_words = _words(user_text) - _FILLER_WORDS
    calls = {p: _words(order.arguments) for p, order in orders.items() if p not in matches}
    choices = {key: _words(p["arguments"]) for key, p in unused.items() if key not in received}
    pairs = [(position, key) for position in calls for key in choices]
    # The sort is stable, so equally similar calls get the purchases in their original order.
    pairs.sort(key=lambda pair: -_similarity(calls[pair[0]], choices[pair[1]], user_words))
    for position, key in pairs:
        if position not in matches and key in unused:
            matches[position] = unused.pop(key)
    return matches


def _matched_before(
    order: Order, purchases: Collection[Purchase], received: Collection[str | None]
) -> str | None:
    """
    Return the key of the purchase that this wording was matched to before, if any.

    Like any repeat in one turn, the call gets its latest result again unless it sets
    `another_take`.
    """
    alias = digest(order.key)
    keys = [purchase["key"] for purchase in purchases if alias in purchase["aliases"]]
    seen = [key for key in keys if key in received]
    if seen and not order.wants_another:
        return seen[-1]
    return next((key for key in keys if key not in received), None)


def _similarity(first: set[str], second: set[str], user_words: set[str]) -> float:
    def weight(words: set[str]) -> int:
        return len(words - user_words) + _USER_WORD_WEIGHT * len(words & user_words)

    return weight(first & second) / max(weight(first | second), 1)


def _words(value: object) -> set[str]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        return set().union(*map(_words, value))
    return set(_WORD.findall(str(value).casefold()))
