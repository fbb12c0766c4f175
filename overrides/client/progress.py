"""Shows the progress of a batch on a terminal."""

from __future__ import annotations

import sys

WIDTH = 24


class ProgressBar:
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
        """Erase the bar, so that the caller can print on a clean line."""
        self._write("")

    def _write(self, line: str) -> None:
        if self._shown:
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
