"""All printing. Stored text and Sume's text are made harmless here, and secrets are taken out."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple, TextIO

from ..errors import SumeError
from ..transport.settings import tidy

# An error may quote what was typed, and a secret may have been typed in the wrong place.
_SECRETS = re.compile(r"(?<=://)[^\s/@]*:\S*(?=@)|(?<=password=)[^\s&]+|sume_live_\w+", re.I)


class Report(NamedTuple):
    """What a command found, for programs and for people."""

    data: dict[str, Any]
    lines: Sequence[str]
    ok: bool = True


def show(report: Report, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report.data, indent=2, default=_money))
    else:
        say(report.lines, sys.stdout)


def show_error(error: SumeError, *, as_json: bool) -> None:
    if as_json:
        found = {"type": type(error).__name__, "message": explain(error)}
        print(json.dumps({"error": found}, indent=2))
    else:
        say([f"sume-client: {explain(error)}"], sys.stderr)


def explain(error: BaseException) -> str:
    message, key = str(error), tidy(os.environ.get("SUME_API_KEY", ""))
    if len(key) >= 8:  # a shorter stand-in is no secret, and would match ordinary words
        message = message.replace(key, "***")
    return _SECRETS.sub("***", message)


def say(lines: Iterable[str], stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    for line in lines:
        print(_printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def table(rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def timestamp(seconds: float | None) -> str | None:
    return None if seconds is None else f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _cell(value: object) -> str:
    if isinstance(value, Decimal):
        return f"${_money(value)}"
    return "-" if value is None else _printable(str(value))


def _money(usd: Decimal) -> str:
    return f"{usd:f}"


def _printable(text: str) -> str:
    """Spell out whatever could move the cursor, recolour the terminal or reorder the line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
