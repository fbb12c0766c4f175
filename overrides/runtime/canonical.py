"""Converts arguments to RFC 8785 JSON, in which equal values always have equal bytes."""

from __future__ import annotations

import datetime
import enum
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import rfc8785

from ..errors import InputError
from .call import UNSET

MAX_DEPTH = 64
MAX_BYTES = 16 * 2**20


def plain(value: Any, where: str = "body", depth: int = 0) -> Any:
    """Return `value` as plain JSON, without the fields that are `UNSET`."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if depth >= MAX_DEPTH:
        raise InputError(
            f"The request is nested more than {MAX_DEPTH} levels deep, or contains itself. "
            "Flatten it."
        )
    if isinstance(value, Mapping):
        return {
            name: plain(item, f"{where}.{name}", depth + 1)
            for name, item in value.items()
            if item is not UNSET
        }
    if isinstance(value, list | tuple):
        return [plain(item, f"{where}[{index}]", depth + 1) for index, item in enumerate(value)]
    if isinstance(value, enum.Enum) and value is not UNSET:
        return plain(value.value, where, depth + 1)
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Decimal) and value.is_finite():
        # A whole number becomes an int, so that a very large one is refused instead of rounded.
        whole = value == value.to_integral_value() and value.adjusted() < 30
        return int(value) if whole else float(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    if hasattr(value, "to_dict"):
        return plain(value.to_dict(), where, depth + 1)
    if is_uuid(value):
        return str(value)
    raise InputError(
        f"{where} holds a {type(value).__name__} that JSON cannot hold. Pass text, a finite "
        "number, a list or a dict. For a file, pass the URL that `upload` returns."
    )


def is_uuid(value: object) -> bool:
    import uuid  # slow to import, and seldom needed

    return isinstance(value, uuid.UUID)


def canonical(value: Any) -> bytes:
    """Return the canonical bytes of plain JSON."""
    try:
        content = rfc8785.dumps(value)
    except ValueError as error:
        raise InputError(
            f"The request has no exact JSON form: {error}. Remove NaN, infinities and lone "
            "surrogates, and pass integers of 2**53 or more as text."
        ) from None
    if len(content) > MAX_BYTES:
        raise InputError(
            f"The request is larger than {MAX_BYTES >> 20} MiB. Send media with `upload`, and pass "
            "its URL."
        )
    return content
