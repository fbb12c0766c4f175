"""The time limit of the ledger operation that this thread is running."""

from __future__ import annotations

import math
import time
from contextvars import ContextVar

_deadline: ContextVar[float] = ContextVar("ledger deadline", default=math.inf)


def start_deadline(seconds: float) -> None:
    _deadline.set(time.monotonic() + seconds)


def is_out_of_time() -> bool:
    return time.monotonic() >= _deadline.get()


def time_left() -> float:
    """Return the seconds that are left, or raise `TimeoutError` if there are none."""
    left = _deadline.get() - time.monotonic()
    if left <= 0:
        raise TimeoutError
    return min(left, 86_400)  # locks, sockets and PostgreSQL all refuse very long waits
