"""Reads the values of options, in the forms that people type."""

from __future__ import annotations

import re
from argparse import ArgumentTypeError
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from ..money import MAX_USD, read_micros, to_usd
from ..transport.settings import tidy

_NUMBER = r"([0-9]+\.?[0-9]*|\.[0-9]+)"
# No `m`: someone who meant six months would prune all but the last six minutes.
_UNITS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], "seconds"),
    **dict.fromkeys(["min", "mins", "minute", "minutes"], "minutes"),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], "hours"),
    **dict.fromkeys(["d", "day", "days"], "days"),
    **dict.fromkeys(["w", "wk", "wks", "week", "weeks"], "weeks"),
}


def word(text: str) -> str:
    return tidy(text).lower()


def duration(text: str) -> timedelta:
    match = re.fullmatch(rf"{_NUMBER}\s*([a-z]*)", word(text))
    if match is None:
        raise ArgumentTypeError(f"{text!r} is not a length of time. Write one such as 30d")
    if match[2] == "m":
        raise ArgumentTypeError(f"{text!r} could be minutes or months: write min, or count days")
    if match[2] not in _UNITS:
        raise ArgumentTypeError(f"{text!r} needs one of the units s, min, h, d or w, as in 30d")
    try:
        return timedelta(**{_UNITS[match[2]]: float(match[1])})
    except OverflowError:
        raise ArgumentTypeError(f"{text!r} is too long") from None


def moment(text: str) -> datetime:
    try:
        given = datetime.fromisoformat(tidy(text).upper())
    except ValueError:
        raise ArgumentTypeError(
            f"{text!r} is not a date or time such as 2026-11-01 or 2026-11-01T09:30+09:00"
        ) from None
    return given.replace(tzinfo=given.tzinfo or UTC)


def tag(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"{text!r} is not NAME=VALUE, such as tenant=acme")
    return tidy(name), tidy(value)


def dollars(text: str) -> Decimal:
    # A comma is refused: it separates thousands in some countries, and cents in others.
    match = re.fullmatch(rf"\$?\s*{_NUMBER}\s*(?:usd)?", word(text))
    micros = read_micros(match[1]) if match else None
    if micros is None:
        raise ArgumentTypeError(
            f"{text!r} is not an amount of dollars from 0 to {MAX_USD}, with no comma, such as 2.50"
        )
    return to_usd(micros)


def dollars_or_none(text: str) -> Decimal | None:
    return None if word(text) == "none" else dollars(text)
