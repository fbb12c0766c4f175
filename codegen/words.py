"""Turns any text into a Python name, and resolves name collisions in a fixed way."""

from __future__ import annotations

import itertools
import keyword
import re
import unicodedata
from collections.abc import Container, Iterator

MAX_LENGTH = 60

#: The resources under this group are also on the client: `sume.remix` is `sume.sume.remix`.
SHORTCUT_GROUP = "sume"

KEYWORDS = frozenset(keyword.kwlist)
#: A member with one of these names would hide the type from the annotations after it.
TYPES = frozenset({"bool", "bytes", "dict", "float", "int", "list", "str"})

ARGUMENTS = (KEYWORDS | TYPES) | {
    "allow_unpriced",
    "business_id",
    "extra_body",
    "generation_spend_cap_usd",
    "idempotency_key",
    "paid",
    "self",
    "take",
    "timeout",
}
FIELDS = (KEYWORDS | TYPES) | {"additional_properties", "from_dict", "self", "to_dict"}
#: A method may be called `list`. Its class then writes the type as `builtins.list`.
MEMBERS = (KEYWORDS | TYPES | {"builtins", "cached_property", "overload"}) - {"list"}
CLIENT_MEMBERS = MEMBERS | {
    "aclose",
    "adopt",
    "base_url",
    "batch",
    "close",
    "download",
    "handle_webhook",
    "ledger",
    "quote",
    "quote_batch",
    "request",
    "resume",
    "upload",
    "with_options",
}

_WORD = re.compile(r"[A-Z]{2,}s(?![a-z])|[A-Z][A-Z0-9]*(?![a-z])|[A-Z]?[a-z0-9]+")


def words(text: str) -> list[str]:
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return [word.lower() for word in _WORD.findall(plain)]


def snake(text: str, prefix: str = "field_") -> str:
    """`fooBar` gives `foo_bar`. A name that is empty or starts with a digit gets `prefix`."""
    name = "_".join(words(text))
    return (name if name[:1].isalpha() else prefix + name)[:MAX_LENGTH].rstrip("_")


def pascal(text: str) -> str:
    return "".join(word.capitalize() for word in words(text))


def candidates(name: str, reserved: Container[str] = ()) -> Iterator[str]:
    """A reserved name gains `_`. A name that is taken gains `_2`, then `_3`."""
    yield f"{name}_" if name in reserved else name
    yield from (f"{name}_{number}" for number in itertools.count(2))


def claim_class(name: str, taken: set[str]) -> str:
    """A class name that is taken gains `2`, then `3`."""
    numbered = (f"{name}{number}" for number in itertools.count(2))
    free = next(each for each in itertools.chain([name], numbered) if each not in taken)
    taken.add(free)
    return free
