"""A batch's progress, on a terminal."""

from __future__ import annotations

import sys

WIDTH = 24


class Bar:
    def __init__(self, total: int, shown: bool | None) -> None:
        self._total = total
        self._shown = bool(sys.stderr and sys.stderr.isatty()) if shown is None else shown

    def draw(self, done: int, failed: int, running: int) -> None:
        filled = WIDTH * done // max(self._total, 1)
        self._write(
            f"[{'#' * filled:-<{WIDTH}}] {done}/{self._total} done, {failed} failed, "
            f"{running} running" + ("\n" if done == self._total else "")
        )

    def clear(self) -> None:
        """Make way for what the caller prints."""
        self._write("")

    def _write(self, line: str) -> None:
        if self._shown:
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
