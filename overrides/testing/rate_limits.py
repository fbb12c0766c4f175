"""How many reads and writes each API key may make in a window of time."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .clock import Clock
from .messages import Request
from .refusals import HttpError
from .settings import Settings


@dataclass(slots=True)
class _Window:
    ends_at: float
    count: int = 0


class RateLimits:
    """A window starts with the first request after the previous window has ended."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._settings = settings
        self._clock = clock
        self._windows: dict[tuple[str, bool], _Window] = {}
        self.refused: list[Request] = []

    def count(self, request: Request) -> tuple[dict[str, str], HttpError | None]:
        """Count a request. Returns its `ratelimit-*` headers, and a 429 if it is over the limit."""
        settings, is_read = self._settings, request.method in ("GET", "HEAD")
        limit = settings.read_limit if is_read else settings.write_limit
        if limit is None or request.is_for_media_host:
            return {}, None

        # All requests without a key share one allowance, as they do from one IP address.
        has_key = settings.estimates_use_write_limit or request.path != "/v1/open/estimate"
        owner = (request.api_key or "") if has_key else ""
        now = self._clock.now()
        window = self._windows.get((owner, is_read))
        if window is None or now >= window.ends_at:
            window = self._windows[owner, is_read] = _Window(now + settings.rate_window_seconds)
        window.count += 1

        # Rounded first, so that a floating-point error does not turn 60 seconds into 61.
        reset = math.ceil(round(window.ends_at - now, 3))
        headers = {
            "ratelimit-limit": str(limit),
            "ratelimit-remaining": str(max(limit - window.count, 0)),
            "ratelimit-reset": str(reset),
        }
        if window.count <= limit:
            return headers, None
        self.refused.append(request)
        return headers, HttpError("rate_limited", "Too many requests.", retry_after=reset)
