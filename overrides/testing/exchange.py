"""
One request, from its arrival to its reply, with whatever fault it meets.

`Exchange.run` is a generator that yields the seconds to pause for. The transport and the server
drive it, each sleeping in its own way, and no lock is held while they do.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

from .api import Api
from .faults import Fault, Faults, When
from .keys import StillInFlight
from .messages import Reply, Request, Silence
from .refusals import Refusal

_NO_FAULT = Fault()
_IN_FLIGHT_PAUSE = 0.005


class Exchange:
    def __init__(self, api: Api, faults: Faults, request: Request, timeout: float | None) -> None:
        request.kind = api.kind_of(request)
        self._api = api
        self._request = request
        self._fault = faults.draw(request) or _NO_FAULT
        self._patience = math.inf if timeout is None else timeout
        self.outcome: Reply | Silence = "unreachable"

    def run(self) -> Generator[float, None, None]:
        if self._fault.instead == "unreachable":
            return
        self._api.requests.append(self._request)
        try:
            outcome = yield from self._answer()
        finally:
            self._api.answered(self._request)
        self.outcome = "timeout" if self._patience < 0 else outcome
        if isinstance(self.outcome, Reply):
            self._request.status = self.outcome.status

    def run_blocking(self, sleep: Callable[[float], object] = time.sleep) -> Reply | Silence:
        with closing(self.run()) as pauses:
            for seconds in pauses:
                sleep(seconds)
        return self.outcome

    def _answer(self) -> Generator[float, None, Reply | Silence]:
        fault = self._fault
        yield from self._interlude("before")
        if fault.when == "before" and (substitute := self._substitute()):
            return substitute
        rate_headers, over_limit = self._api.count_request(self._request)
        while True:
            try:
                if over_limit is None:
                    reply = self._api.handle(self._request, fault.provider_failure)
                else:
                    reply = self._api.refuse(self._request, over_limit)
                break
            except StillInFlight:
                if self._patience < 0:
                    return "timeout"
            yield self._pause(_IN_FLIGHT_PAUSE)
        reply.headers.update(rate_headers)
        yield from self._interlude("after")
        return self._substitute() or (fault.spoil(reply) if fault.spoil else reply)

    def _interlude(self, when: When) -> Iterator[float]:
        fault = self._fault
        if fault.when == when and (fault.callback or fault.delay):
            if fault.callback:
                fault.callback(self._request)
            # Even a pause of nothing lets a task that the callback cancelled find out here.
            yield self._pause(fault.delay)

    def _pause(self, seconds: float) -> float:
        """As much of a pause as the caller's timeout lets it sit through."""
        endured = max(min(seconds, self._patience), 0)
        self._patience -= seconds
        return endured

    def _substitute(self) -> Reply | Silence | None:
        instead = self._fault.instead
        if isinstance(instead, Refusal):
            return self._api.refuse(self._request, instead)
        return instead() if callable(instead) else instead
