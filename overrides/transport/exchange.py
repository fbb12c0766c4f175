"""One request and its reply, with limits on the time and the memory that they can use."""

from __future__ import annotations

import inspect
import math
import re
import sys
import threading
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any

import httpx

from .deadline import TIMEOUTS_PER_REQUEST, Deadline, enforce_on
from .flow import Body, Close, Flow, Read, Send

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


MIB = 2**20
#: Size limits for a reply that is read into memory, counted after decompression.
MAX_TEXT_BYTES = 32 * MIB
MAX_FILE_BYTES = 128 * MIB
#: The rest of a longer error page is ignored. Its status still says what went wrong.
MAX_ERROR_BYTES = MIB
#: If the reply is a file, its deadline restarts each time this many more bytes arrive.
_PROGRESS_BYTES = 2**16

_TEXT_TYPE = re.compile(r"^$|^text/|[/+](json|xml)", re.IGNORECASE)
#: How many compressed bytes the decoder gets at once, so that one step cannot fill the memory.
_DECODER_STEP = {"gzip": 4096, "deflate": 4096, "zstd": 64, "br": 8}


class ReplyTooLargeError(Exception):
    def __init__(self, response: httpx.Response, limit: int) -> None:
        super().__init__(f"the reply is larger than the limit of {limit // MIB} MiB")
        self.response = response


def send(
    request: httpx.Request,
    monitor: SendMonitor | None = None,
    *,
    stream: bool = False,
    is_upload: bool = False,
) -> Flow[httpx.Response]:
    """
    Send a request and read its reply. With `stream`, a success is left for `open_body` to read.

    The deadline of an upload starts when its body has been sent. This raises whatever the
    transport raises.
    """
    monitor = monitor or SendMonitor()
    deadline = Deadline(TIMEOUTS_PER_REQUEST * request.extensions["timeout"]["read"])
    if is_upload:
        deadline.suspend()
    request.extensions = {**request.extensions, "trace": Tracer(monitor, deadline, is_upload)}
    try:
        response: httpx.Response = yield Send(request, monitor, deadline)
        monitor.saw_reply()
    except Exception as error:
        monitor.saw_error(error)
        raise
    finally:
        monitor.finish()
    response.request = request
    if stream and response.is_success:
        return response
    if is_upload:
        deadline.restart()
    # This is what `response.read()` does, but that method has no size limit.
    response._content = yield from _read_all(response, deadline)
    return response


class Tracer:
    """The callback for httpcore's `trace` extension."""

    def __init__(self, monitor: SendMonitor, deadline: Deadline, is_upload: bool) -> None:
        self.monitor = monitor
        self.deadline = deadline
        self._is_upload = is_upload

    def __call__(self, event: str, info: dict[str, Any]) -> Coroutine[None, None, None] | None:
        # Async httpcore requires a coroutine, and sync httpcore forbids one. A caller's transport
        # may use either kind inside, so only the function that called us shows which it is.
        is_async = sys._getframe(1).f_code.co_flags & inspect.CO_COROUTINE
        match event.partition(".")[2]:  # the first part is "http11", "http2", "connection"...
            case "send_request_headers.started":
                self._before_send(event, info.get("request"))
            case "receive_response_headers.complete":
                self.monitor.saw_headers(info["return_value"])
            case "connect_tcp.started" | "connect_unix_socket.started":
                self.monitor.saw_trace()
            case "connect_tcp.complete" | "connect_unix_socket.complete" | "start_tls.complete":
                if not is_async:
                    enforce_on(info["return_value"])
            case "send_request_body.started" if self._is_upload:
                self.deadline.suspend()
            case "receive_response_headers.started" if self._is_upload:
                self.deadline.restart()
        return _do_nothing() if is_async else None

    def _before_send(self, event: str, request: Any) -> None:
        self.deadline.limit()  # a blocking DNS lookup may have used up the time
        if getattr(request, "method", None) == b"CONNECT":
            self.monitor.saw_proxy_tunnel()
            return
        self.monitor.saw_send()
        if self.monitor.is_plain_transport and event.startswith("http11.") and not self._is_upload:
            # No second send can follow, and the remaining events would only cost CPU.
            request.extensions.pop("trace", None)


async def _do_nothing() -> None:
    pass


def open_body(response: httpx.Response, deadline: Deadline | None = None) -> Body:
    """Prepare to read a reply in chunks that stay small, however well it is compressed."""
    if not response.is_closed and "content-encoding" not in response.headers:
        return Body(response, response.stream, deadline)  # faster than httpx's layers of decoders
    if not response.is_closed:  # a caller's transport may have read it already
        names = response.headers.get_list("content-encoding", split_commas=True)
        if steps := [step for name in names if (step := _DECODER_STEP.get(name.lower()))]:
            response.stream = _CompressedStream(response.stream, steps)
    return Body(response, _DecodedStream(response), deadline)


class _DecodedStream:
    def __init__(self, response: httpx.Response) -> None:
        self._response = response

    def __iter__(self) -> Iterator[bytes]:
        return self._response.iter_bytes()

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._response.aiter_bytes()


class _CompressedStream(httpx.SyncByteStream, httpx.AsyncByteStream):
    """Cuts a stream into small pieces, because httpx decompresses each piece in one step."""

    def __init__(self, stream: Any, steps: list[int]) -> None:
        self._stream = stream
        self._steps = steps

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._stream:
            yield from self._cut(chunk)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            for piece in self._cut(chunk):
                yield piece

    def close(self) -> None:
        self._stream.close()

    async def aclose(self) -> None:
        await self._stream.aclose()

    def _cut(self, chunk: bytes) -> Iterator[bytes]:
        step, *others = self._steps
        if others:
            raise httpx.DecodingError("the reply is compressed more than once")
        return (chunk[start : start + step] for start in range(0, len(chunk), step))


def _read_all(response: httpx.Response, deadline: Deadline) -> Flow[bytes]:
    body, content, restarted_at = open_body(response, deadline), bytearray(), 0
    while (chunk := (yield Read(body))) is not None:
        content += chunk
        if len(content) < _PROGRESS_BYTES:  # most replies end before any limit matters
            continue
        if len(content) > (limit := _size_limit(response)):
            yield Close(body)
            if not response.is_success:
                break
            content.clear()  # the traceback would keep it in memory
            raise ReplyTooLargeError(response, limit)
        if limit == MAX_FILE_BYTES and len(content) >= restarted_at + _PROGRESS_BYTES:
            restarted_at = len(content)
            deadline.restart()
    return bytes(content)


def _size_limit(response: httpx.Response) -> int:
    if not response.is_success:
        return MAX_ERROR_BYTES
    is_text = _TEXT_TYPE.search(response.headers.get("content-type", ""))
    return MAX_TEXT_BYTES if is_text else MAX_FILE_BYTES
