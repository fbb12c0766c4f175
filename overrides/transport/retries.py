"""When to try again."""

from __future__ import annotations

import random
import time

#: No retry starts later than this many seconds after the first failure.
WINDOW = 180.0
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 8.0


class Retries:
    """The retries that one call has left. They are limited in number and in time."""

    def __init__(self, max_retries: int) -> None:
        self._max_retries = max_retries
        self._deadline: float | None = None
        self.attempt = 1

    def pause(self, retry_after: float | None = None) -> float | None:
        """Use one retry and return the seconds to wait before it, or `None` if none is left."""
        now = time.monotonic()
        self._deadline = self._deadline or now + WINDOW
        pause = backoff(self.attempt) if retry_after is None else retry_after
        if self.attempt > self._max_retries or now + pause > self._deadline:
            return None
        self.attempt += 1
        return pause


def backoff(failures: int) -> float:
    longest = min(FIRST_PAUSE * 2.0 ** min(failures - 1, 16), LONGEST_PAUSE)
    return random.uniform(longest / 2, longest)
