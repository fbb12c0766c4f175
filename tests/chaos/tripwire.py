"""Kills a worker at a chosen step of a paid call, from the client's public `transport=`."""

import os
import signal

import httpx

from tests.chaos.plan import ACCEPTED, AFTER_CLAIM, BEFORE_CLAIM, BEFORE_RECORD, MID_SEND


class Tripwire(httpx.HTTPTransport):
    def __init__(self, last_words):
        super().__init__(verify=False)  # loopback has no TLS, and certificates are slow to load
        self._last_words = last_words
        self.doom = None
        #: Whether Sume has accepted a submit since this was last cleared.
        self.was_accepted = False

    def reach(self, step):
        if step == self.doom:
            self._last_words(step)
            os.kill(os.getpid(), signal.SIGKILL)

    def handle_request(self, request):
        if request.method == "GET":
            return super().handle_request(request)
        if request.url.path == "/v1/open/estimate":
            response = super().handle_request(request)
            self.reach(BEFORE_CLAIM)  # the price is the last thing that a claim waits for
            return response
        self.reach(AFTER_CLAIM)
        request.stream = _Halves(request.content, lambda: self.reach(MID_SEND))
        response = super().handle_request(request)
        if response.is_success:
            self.was_accepted = True
            self.reach(ACCEPTED)
            response.read()
            self.reach(BEFORE_RECORD)
        return response


class _Halves(httpx.SyncByteStream):
    def __init__(self, content, between):
        self._content = content
        self._between = between

    def __iter__(self):
        middle = len(self._content) // 2
        yield self._content[:middle]
        self._between()
        yield self._content[middle:]
