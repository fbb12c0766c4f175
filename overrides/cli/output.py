"""All printing. It escapes control characters in stored text, and removes secrets from errors."""

from __future__ import annotations

import csv
import io
import json
import os
import pickle
import re
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple, TextIO

from ..errors import SumeError
from ..transport.settings import tidy

# An error may quote what was typed, and a secret may have been typed in the wrong place.
_SECRETS = re.compile(r"(?<=://)[^\s/@]*:\S*(?=@)|(?<=password=)[^\s&]+|sume_live_\w+", re.I)
# A spreadsheet runs a cell that starts with one of these. The last four are full-width forms.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


class Spool:
    """A list that moves to a temporary file when it grows, to save memory."""

    def __init__(self, items: Iterable[object] = ()) -> None:
        self._file = tempfile.SpooledTemporaryFile(2**20)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._length = 0
        self.extend(items)

    def extend(self, items: Iterable[object]) -> None:
        for item in items:
            pickle.dump(item, self._file)
            self._length += 1

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._length))


class Report(NamedTuple):
    """What a command found: `data` for programs, and `lines` for people. Values may be spools."""

    data: dict[str, Any]
    lines: Iterable[str]
    ok: bool = True


def show(report: Report, *, as_json: bool) -> None:
    if as_json:
        sys.stdout.writelines(_json_pieces(report.data))
    else:
        say(report.lines, sys.stdout)


def show_json_lines(records: Iterable[dict[str, Any]]) -> None:
    for record in records:
        print(json.dumps(record, default=_money))


def show_csv(columns: Sequence[str], records: Iterable[dict[str, Any]]) -> None:
    """Print CSV in UTF-8, whatever the terminal's encoding."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_csv_cell(record[column]) for column in columns] for record in records)


def show_error(error: SumeError, *, as_json: bool) -> None:
    if as_json:
        found = {"type": type(error).__name__, "message": explain(error)}
        print(json.dumps({"error": found}, indent=2))
    else:
        say([f"sume-client: {explain(error)}"], sys.stderr)


def explain(error: BaseException) -> str:
    message, key = str(error), tidy(os.environ.get("SUME_API_KEY", ""))
    if len(key) >= 8:  # a shorter value is a placeholder, and would match ordinary words
        message = message.replace(key, "***")
    return _SECRETS.sub("***", message)


def say(lines: Iterable[str], stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    for line in lines:
        print(_printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def table(rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Line up the columns of any number of rows."""
    spool, widths = Spool(), list[int]()
    for row in rows:
        cells = [_cell(value) for value in row]
        widths = list(map(max, map(len, cells), widths or [0] * len(cells)))
        spool.extend([cells])
    for cells in spool:
        yield "  ".join(map(str.ljust, cells, widths)).rstrip()


def timestamp(seconds: float | None) -> str | None:
    return None if seconds is None else f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _json_pieces(data: dict[str, Any]) -> Iterator[str]:
    """Yield the text of `json.dumps(data, indent=2)`, one item of a spool at a time."""

    def dump(value: object, indent: str) -> str:
        return json.dumps(value, indent=2, default=_money).replace("\n", "\n" + indent)

    for position, (name, value) in enumerate(data.items()):
        yield f"{',' if position else '{'}\n  {json.dumps(name)}: "
        if not isinstance(value, Spool):
            yield dump(value, "  ")
            continue
        for number, item in enumerate(value):
            yield f"{',' if number else '['}\n    {dump(item, '    ')}"
        yield "\n  ]" if value else "[]"
    yield "\n}\n"


def _csv_cell(value: object) -> str:
    if isinstance(value, Decimal):
        return _money(value)
    if isinstance(value, dict):
        value = json.dumps(value, ensure_ascii=False)
    text = "" if value is None else _printable(str(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _cell(value: object) -> str:
    if isinstance(value, Decimal):
        return f"${_money(value)}"
    return "-" if value is None else _printable(str(value))


def _money(usd: Decimal) -> str:
    return f"{usd:f}"


def _printable(text: str) -> str:
    """Escape whatever could move the cursor, recolour the terminal or reorder the line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
