"""Formats a parameter in the OpenAPI styles that a `Call` does not apply by default."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from .call import UNSET


def joined(value: object, separator: str) -> object:
    """Write a list or an object as one value: `a,b` or `name,a`."""
    if isinstance(value, Mapping):
        value = [part for pair in value.items() for part in pair]
    if isinstance(value, list | tuple):
        return separator.join(map(_text, value))
    return value


def spread(name: str, value: object) -> Mapping[str, Any]:
    """Write each field of an object as a parameter of its own."""
    return value if isinstance(value, Mapping) else {name: value}


def as_json(value: object) -> object:
    """Write a parameter whose value is a JSON text."""
    return value if value is UNSET else json.dumps(value, separators=(",", ":"), sort_keys=True)


def cookies(values: Mapping[str, object]) -> object:
    """Write the `Cookie` header."""
    pairs = [
        f"{name}={quote(_text(value), safe=',')}"
        for name, value in values.items()
        if value is not UNSET and value is not None
    ]
    return "; ".join(pairs) or UNSET


def _text(value: object) -> str:
    return json.dumps(value) if isinstance(value, bool) else str(value)
