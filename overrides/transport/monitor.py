"""
Finds out whether a request really left this machine, and stops a send that would be too late.

One attempt can contain several sends, because a caller's transport may retry by itself. httpcore
reports each of them through its `trace` extension.
"""

from __future__ import annotations

import math
import threading
import time
from typing import Any

import httpx

#: A transport raises these before it writes the first byte of a request.
NEVER_CONNECTED = (
    httpx.ConnectError,
    httpx.ConnectTimeout,
    httpx.PoolTimeout,
    httpx.ProxyError,
    httpx.UnsupportedProtocol,
)
_WAS_CONNECTED = (
    httpx.ReadError,
    httpx.ReadTimeout,
    httpx.RemoteProtocolError,
    httpx.WriteError,
    httpx.WriteTimeout,
)


class SendStoppedError(Exception):
    """Stops a send. It is not an httpx error, so that a retrying transport does not retry it."""


class SendMonitor:
    """
    Watches one attempt.

    No send starts after `deadline`, which is a `time.monotonic()` value. No resend by the
    transport starts more than `resend_window` seconds after the first send of the attempt.
    """

    def __init__(self, deadline: float = math.inf, resend_window: float = math.inf) -> None:
        #: A send was stopped because it would have been too late.
        self.expired = False
        #: The transport is httpx's own, which reports every send and does not resend.
        self.is_plain_transport = False
        self._deadline = deadline
        self._resend_window = resend_window
        self._sends = 0
        self._maybe_sent_unseen = False
        self._used_proxy_tunnel = False
        self._last_reply: tuple[Any, ...] = ()
        self._is_finished = False
        self._lock = threading.Lock()  # a transport may be running in another thread

    @property
    def may_have_sent(self) -> bool:
        """Whether any byte of the request may have left this machine."""
        return self._sends > 0 or self._maybe_sent_unseen

    def sent_only_once(self, status: int) -> bool:
        """Whether the reply with this status answers the only send of the attempt."""
        if self._sends == 1:  # the reply could also answer a resend that we did not see
            return self.is_plain_transport or status in self._last_reply
        return self._sends == 0

    def check(self) -> None:
        """Raise `SendStoppedError` if no send may start now."""
        if self._is_finished:
            raise SendStoppedError("the call was cancelled or timed out")
        if time.monotonic() >= self._deadline:
            self.expired = True
            raise SendStoppedError("it was too late to send the request safely")

    def hand_over(self, transport: object) -> None:
        """Call this just before `transport` gets the request."""
        self.check()
        kind = type(getattr(transport, "bridged_transport", transport))
        self.is_plain_transport = kind in (httpx.HTTPTransport, httpx.AsyncHTTPTransport)
        # Until another kind of transport emits a trace event, assume that it can send unseen.
        self._maybe_sent_unseen = not self.is_plain_transport

    def saw_trace(self) -> None:
        """The transport reports what it does, so we will see any send."""
        if not self._is_finished:
            self._maybe_sent_unseen = False

    def saw_proxy_tunnel(self) -> None:
        """A connection is asking a proxy for a tunnel. That is not a send of our request."""
        self.saw_trace()
        self._used_proxy_tunnel = True

    def saw_send(self) -> None:
        """A connection is about to write a request. Raise `SendStoppedError` to prevent it."""
        self.saw_trace()
        with self._lock:
            self.check()
            self._sends += 1
            self._last_reply = ()
            self._deadline = min(self._deadline, time.monotonic() + self._resend_window)

    def saw_headers(self, reply: tuple[Any, ...]) -> None:
        """The last send got a reply. The place of the status in it depends on the HTTP version."""
        self._last_reply = reply

    def saw_reply(self) -> None:
        """The transport returned a response, so it sent something, even if we saw no send."""
        self._maybe_sent_unseen = True

    def saw_error(self, error: Exception) -> None:
        """Use the type of the transport's error to judge sends that produced no trace event."""
        if isinstance(error, (*NEVER_CONNECTED, SendStoppedError)):
            self._maybe_sent_unseen = False
        elif isinstance(error, _WAS_CONNECTED) and not self._used_proxy_tunnel:
            self._maybe_sent_unseen = True

    def finish(self) -> None:
        """Stop every later send, so that `may_have_sent` stays right if a thread keeps running."""
        with self._lock:
            self._is_finished = True
