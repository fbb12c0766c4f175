"""
How fast one client may poll. All its waits share this, so that together they stay inside Sume's
rate limit for reads and leave room for the application's other reads.

Polls wait in a queue. Each takes a numbered ticket, and starts when its number is called. Numbers
are called in order, at a rate that follows Sume's `ratelimit-*` headers.
"""

from __future__ import annotations

import math
import random
import time
from collections.abc import Mapping

from .flow import Flow, Sleep
from .settings import as_seconds

#: The share of the rate limit that polls never use.
RESERVED_SHARE = 0.2
#: How many polls may start at once after a quiet time.
BURST = 200
#: Polls per second until a reply gives the real limit. The lowest known limit is 80 per second.
DEFAULT_RATE = 60.0
#: Sume counts reads by the minute.
WINDOW_SECONDS = 60.0


def read_rate_limit(headers: Mapping[str, str]) -> list[float | None]:
    """Return the limit, how much of it is left, and the seconds until it resets."""
    return [as_seconds(headers.get(f"ratelimit-{n}")) for n in ("limit", "remaining", "reset")]


class PollAllowance:
    """
    Uses no lock, because a `fork` could leave it locked. A race between threads costs one poll.
    """

    def __init__(self) -> None:
        self._last_ticket = 0
        self._called_up_to = float(BURST)
        self._updated_at = time.monotonic()
        #: Polls per second: one rate until Sume's rate limit resets, and one for after that.
        self._rate = self._rate_after_reset = DEFAULT_RATE
        self._resets_at = 0.0

    def take_ticket(self) -> int:
        """Count one read against the allowance."""
        self._advance()
        self._last_ticket += 1
        return self._last_ticket

    def wait_for_turn(self, deadline: float = math.inf) -> Flow[bool]:
        """Wait until one more poll is allowed. Gives `False` if the `deadline` comes first."""
        ticket = self.take_ticket()
        while (ahead := ticket - self._called_up_to) > 0:
            if (left := deadline - time.monotonic()) <= 0:
                return False
            # About a second at most, because the rate may change. The jitter spreads the polls.
            pause = ahead / max(self._rate, ahead) * random.uniform(1, 1.25)
            yield Sleep(min(pause + 0.005, left))
            self._advance()
        return True

    def follow(self, headers: Mapping[str, str]) -> None:
        """Spread what is left of the rate limit over the time until it resets."""
        limit, remaining, reset = read_rate_limit(headers)
        if not limit or remaining is None or reset is None:
            self._called_up_to = self._last_ticket + BURST  # no limit is stated
            return
        reset = min(max(reset, 1), WINDOW_SECONDS)
        self._rate_after_reset = limit * (1 - RESERVED_SHARE) / WINDOW_SECONDS
        self._spread(max(remaining - limit * RESERVED_SHARE, 0), reset)

    def pause(self, seconds: float) -> None:
        """Stop all polls for a while, after a 429."""
        self._spread(0, min(seconds, WINDOW_SECONDS))

    def _spread(self, polls: float, seconds: float) -> None:
        now = self._advance()
        self._called_up_to = min(self._called_up_to, self._last_ticket + polls / 2)
        self._rate = polls / seconds if polls else 0
        self._resets_at = now + seconds

    def _advance(self) -> float:
        now, before = time.monotonic(), self._updated_at
        self._updated_at = now
        until_reset = max(min(now, self._resets_at) - before, 0)
        after_reset = max(now - before - until_reset, 0)
        called = until_reset * self._rate + after_reset * self._rate_after_reset
        self._called_up_to = min(self._called_up_to + called, self._last_ticket + BURST)
        if now >= self._resets_at:
            self._rate = self._rate_after_reset
        return now
