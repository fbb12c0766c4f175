"""A worker's `transport=`. It retries as callers' transports do, and causes the planned faults."""

import os
import signal
import time
from contextlib import suppress

import httpx

from tests.chaos import plan

#: A header with the time at which a submit was handed to the network.
SENT_AT = "x-sent-at"


class WorkerTransport(httpx.BaseTransport):
    def __init__(self, report, long_delay):
        # Loopback has no TLS, and certificates are slow to load.
        self._http = httpx.HTTPTransport(verify=False)
        self._report = report
        self._long_delay = long_delay
        self._kill_at = self._resend_fault = self._due_delay = None
        self._retries = 0
        #: Whether Sume has accepted a submit during this task.
        self.was_accepted = False

    def start(self, task):
        """A planned kill or fault that earlier tasks never reached stays planned."""
        self._kill_at = self._kill_at or task.kill_at
        self._resend_fault = self._resend_fault or task.resend_fault
        self._retries, self._due_delay, self.was_accepted = task.transport_retries, None, False

    def reach(self, step):
        if step == self._kill_at and not (self._resend_fault or self._due_delay):
            self._report(step)
            os.kill(os.getpid(), signal.SIGKILL)

    def delay_if_due(self, fault):
        if fault == self._due_delay:
            self._due_delay = None
            time.sleep(self._long_delay)

    def handle_request(self, request):
        if request.method == "GET":
            return self._http.handle_request(request)
        if request.url.path == "/v1/open/estimate":
            response = self._http.handle_request(request)
            self.reach(plan.BEFORE_CLAIM)  # The price is the last thing that a claim waits for.
            return response
        self.reach(plan.AFTER_CLAIM)
        self.delay_if_due(plan.SLOW_CONNECTION)
        response = self._send_with_retries(request)
        if response.is_success and self._resend_fault:
            response.close()
            return self._lose_reply(request)
        return response

    def _send_with_retries(self, request):
        for _ in range(self._retries):
            with suppress(httpx.TransportError):
                response = self._send(request)
                if response.status_code < 429:
                    return response
                response.close()
        return self._send(request)

    def _send(self, request):
        request.headers[SENT_AT] = repr(time.time())
        request.stream = _InTwoHalves(request.content, lambda: self.reach(plan.MID_SEND))
        response = self._http.handle_request(request)
        if response.is_success:
            self.was_accepted = True
            self.reach(plan.ACCEPTED)
            response.read()
            self.reach(plan.BEFORE_RECORD)
        return response

    def _lose_reply(self, request):
        fault, self._resend_fault = self._resend_fault, None
        self._report(fault)
        if fault == plan.SLOW_TRANSPORT_RETRY:
            time.sleep(self._long_delay)
            return self._send(request)
        if fault == plan.FAILED_TRANSPORT_RETRY:
            raise httpx.ConnectError("Connection refused", request=request)
        self._due_delay = fault
        raise httpx.ReadError("Connection reset", request=request)


class _InTwoHalves(httpx.SyncByteStream):
    def __init__(self, content, between):
        self._content = content
        self._between = between

    def __iter__(self):
        middle = len(self._content) // 2
        yield self._content[:middle]
        self._between()
        yield self._content[middle:]
