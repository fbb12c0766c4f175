"""Clocks that move only when somebody sleeps, so that hours of retries take no real time."""

import asyncio
import selectors
import time
from contextlib import contextmanager
from unittest import mock

#: Ten minutes before a midnight in UTC, so that a daily budget soon starts a new period.
START = 1_800_057_000.0


class SimulatedTime:
    def __init__(self):
        self._elapsed = 0.0
        #: How far the system clock has been set away from the true time.
        self.clock_error = 0.0

    def sleep(self, seconds):
        self._elapsed += seconds

    @contextmanager
    def installed(self):
        # Stay near the real value, which threads that outlive the test may have stored.
        origin = time.monotonic()
        with mock.patch.multiple(
            time,
            sleep=self.sleep,
            monotonic=lambda: origin + self._elapsed,
            time=lambda: START + self._elapsed + self.clock_error,
        ):
            yield self

    def new_event_loop(self, wait_for_threads):
        """A loop that skips to its next timer once it has been idle for `wait_for_threads`."""
        sleep = self.sleep

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                if not timeout:
                    return super().select(timeout)
                events = super().select(wait_for_threads)
                if not events:
                    sleep(timeout + 1e-6)
                return events

        return asyncio.SelectorEventLoop(Selector())
