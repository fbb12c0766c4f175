"""Derives the sync client from the async one, so that the two cannot disagree."""

from __future__ import annotations

import re
from importlib.util import resolve_name
from pathlib import Path

import unasync  # type: ignore[import-untyped]

_HEADER = "# Generated from overrides/client/aio.py by `nox -s regenerate`. Do not edit.\n"
#: unasync drops `async` and `await`, and renames any other `AsyncThing` to `SyncThing`.
_NAMES = {
    "AsyncLedger": "Ledger",
    "AsyncReceipt": "Receipt",
    "async_runner": "runner",
    "aclose": "close",
}
#: What renaming alone gets wrong.
_CORRECTIONS = {
    r"(?m)^.*# async only\n": "",
    r"Awaitable\[(\w+)\]": r"\1",
    # Where the async client names both kinds of receipt, so does the sync one.
    r"\bReceipt( \| |, )Receipt\b": r"Receipt\1AsyncReceipt",
}


def derive(overrides: Path) -> str:
    """
    Write `client/sync.py` in a copy of `overrides/`, where the reference reads it. Return the same
    code with absolute imports, for `sume_client/_sync.py`. It still needs formatting.
    """
    source, target = str(overrides / "client" / "aio.py"), overrides / "client" / "sync.py"
    unasync.unasync_files([source], [unasync.Rule(source, str(target), _NAMES)])
    code = target.read_text(encoding="utf-8-sig")
    for pattern, replacement in _CORRECTIONS.items():
        code = re.sub(pattern, replacement, code)
    target.write_text(code, encoding="utf-8")

    def absolute(line: re.Match[str]) -> str:
        return line[1] + resolve_name(line[2], "sume_client.overrides.client")

    return _HEADER + re.sub(r"(?m)^( *from )(\.[\w.]*)", absolute, code)
