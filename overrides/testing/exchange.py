"""
Handles one request from arrival to reply, and applies its fault if it has one.

`Exchange.run` is a generator that yields a number of seconds whenever it must pause. The caller
does the sleeping, so the same code serves threads and asyncio. No lock is held during a pause.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

from .api import Api
from .faults import Fault, Faults, When
from .keys import StillInFlight
from .messages import NoReply, Reply, Request
from .refusals import HttpError

_NO_FAULT = Fault()
_IN_FLIGHT_PAUSE = 0.005


class Exchange:
    def __init__(self, api: Api, faults: Faults, request: Request, timeout: float | None) -> None:
        request.kind = api.kind_of(request)
        self._api = api
        self._request = request
        self._fault = faults.take_fault(request) or _NO_FAULT
        self._time_left = math.inf if timeout is None else timeout
        self.outcome: Reply | NoReply = "unreachable"

    @property
    def connects(self) -> bool:
        return self._fault.replacement != "unreachable"

    def run(self) -> Generator[float, None, None]:
        if not self.connects:
            return
        self._api.requests.append(self._request)
        try:
            outcome = yield from self._answer()
        finally:
            self._api.mark_answered(self._request)
        self.outcome = "timeout" if self._time_left < 0 else outcome
        if isinstance(self.outcome, Reply):
            self._request.status = self.outcome.status

    def run_blocking(self, sleep: Callable[[float], object]) -> Reply | NoReply:
        with closing(self.run()) as pauses:
            for seconds in pauses:
                sleep(seconds)
        return self.outcome

    def _answer(self) -> Generator[float, None, Reply | NoReply]:
        fault = self._fault
        yield from self._callback_and_delay("before")
        if fault.when == "before" and (replacement := self._replacement()):
            return replacement
        rate_headers, over_limit = self._api.count_request(self._request)
        while True:
            try:
                if over_limit is None:
                    reply = self._api.handle(self._request, fault.provider_failure)
                else:
                    reply = self._api.refuse(self._request, over_limit)
                break
            except StillInFlight:
                if self._time_left < 0:
                    return "timeout"
            yield self._pause(_IN_FLIGHT_PAUSE)
        reply.headers.update(rate_headers)
        yield from self._callback_and_delay("after")
        return self._replacement() or (fault.change_reply(reply) if fault.change_reply else reply)

    def _callback_and_delay(self, when: When) -> Iterator[float]:
        fault = self._fault
        if fault.when == when and (fault.callback or fault.delay):
            if fault.callback:
                fault.callback(self._request)
            # Pause even for zero seconds, so that a task that the callback cancelled stops here.
            yield self._pause(fault.delay)

    def _pause(self, seconds: float) -> float:
        """Return how long to sleep: `seconds`, or less if the caller's timeout comes first."""
        sleep_for = max(min(seconds, self._time_left), 0)
        self._time_left -= seconds
        return sleep_for

    def _replacement(self) -> Reply | NoReply | None:
        replacement = self._fault.replacement
        if isinstance(replacement, HttpError):
            return self._api.refuse(self._request, replacement)
        return replacement() if callable(replacement) else replacement
