"""Derives the sync client from the async one, so that the two cannot disagree."""

from __future__ import annotations

import re
from pathlib import Path

import unasync  # type: ignore[import-untyped]

#: Both are under `overrides/`.
SOURCE, TARGET = "client/aio.py", "client/sync.py"

_HEADER = "# Generated from aio.py by `nox -s regenerate`. Do not edit.\n"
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


def write_sync_client(overrides: Path) -> None:
    """Write it in a copy of `overrides/`. It still needs formatting."""
    source, target = overrides / SOURCE, overrides / TARGET
    unasync.unasync_files([str(source)], [unasync.Rule(str(source), str(target), _NAMES)])
    code = target.read_text(encoding="utf-8-sig")
    for pattern, replacement in _CORRECTIONS.items():
        code = re.sub(pattern, replacement, code)
    target.write_bytes((_HEADER + code).encode())
