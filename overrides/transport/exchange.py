"""
One request and its reply.

A `Deadline` limits its time and `send` its size. A `SendMonitor` follows httpcore's trace events,
so it knows whether the request left this machine, and can stop it just before it is written.
"""

from __future__ import annotations

import inspect
import math
import re
import threading
import time
import zlib
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from functools import partial
from typing import Any, cast

import httpx

from .flow import Close, Flow, Read, Send, T

MIB = 2**20
#: Size limits for a reply that is read into memory, counted after decompression.
MAX_TEXT_BYTES = 32 * MIB
MAX_FILE_BYTES = 128 * MIB
#: The rest of a longer error page is ignored. Its status still says what went wrong.
MAX_ERROR_BYTES = MIB
#: The total deadline is this many times `timeout`: one to connect, and one to get the reply.
TIMEOUTS_PER_REQUEST = 2

#: A large body is written, and its progress is counted, in steps of this many bytes.
_STEP = 2**16
#: Servers also put other words in `Content-Encoding`, such as a charset. Those mean nothing.
_COMPRESSIONS = ("gzip", "deflate", "br", "zstd")
_TEXT_TYPE = re.compile(r"^$|^text/|[/+](json|xml)", re.IGNORECASE)
_PLAIN = (httpx.HTTPTransport, httpx.AsyncHTTPTransport)
#: A transport raises these before it writes the first byte of a request.
_NEVER_CONNECTED = (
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


class DeadlineError(httpx.TimeoutException):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"the request took more than {seconds:g} s in total")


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
    Send a request and read its reply. With `stream`, a success is left for a `Body` to read.

    The deadline of an upload starts when its body has been sent. This raises whatever the
    transport raises.
    """
    deadline = Deadline(TIMEOUTS_PER_REQUEST * request.extensions["timeout"]["read"], is_upload)
    response = yield from (monitor or SendMonitor()).watch(request, deadline)
    response.request = request
    if stream and response.is_success:
        return response
    if is_upload:
        deadline.restart()
    return _WholeResponse(response, (yield from Body(response, deadline).read_all()))


class _WholeResponse(httpx.Response):
    """A reply with the content that we have read, because `Response.read` has no size limit."""

    content = b""

    def __init__(self, response: httpx.Response, content: bytes) -> None:
        super().__init__(response.status_code, stream=response.stream, request=response.request)
        self.headers, self.content = response.headers, content


class Deadline:
    """
    The total time limit of one request. httpx limits each read and each write, but not their
    number, so a server that sends one byte at a time could keep a request open for ever.
    """

    def __init__(self, seconds: float, is_upload: bool = False) -> None:
        self.seconds = seconds
        self.is_upload = is_upload
        self.ends_at = math.inf if is_upload else time.monotonic() + seconds

    def restart(self) -> None:
        self.ends_at = time.monotonic() + self.seconds

    def limit(self, timeout: float | None = None) -> float:
        """Return `timeout`, shortened to the time that is left. Raise if no time is left."""
        left = self.ends_at - time.monotonic()
        if left <= 0:
            raise DeadlineError(self.seconds)
        return min(left, timeout or self.seconds)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a blocking function. The connections that it uses stop at the deadline."""
        self.limit()
        token = _calling.set(self)
        try:
            return function(*arguments)
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            self.limit()  # if the deadline shortened that timeout, report the deadline
            raise
        finally:
            _calling.reset(token)


_calling: ContextVar[Deadline | None] = ContextVar("sume_deadline", default=None)


def _obey_deadlines(connection: Any) -> None:
    """
    Make a new blocking httpcore connection obey the deadline of whichever request is using it.

    httpcore reads all the headers in one call, which nothing can interrupt. The connection's
    `read` and `write` are the only places where the time can be checked.
    """
    read, write = connection.read, connection.write

    def limit(timeout: float | None) -> float | None:
        deadline = _calling.get()
        return deadline.limit(timeout) if deadline and deadline.seconds < math.inf else timeout

    def write_in_time(buffer: bytes, timeout: float | None = None) -> None:
        for start in range(0, len(buffer), _STEP):
            write(buffer[start : start + _STEP], limit(timeout))

    connection.read = lambda max_bytes, timeout=None: read(max_bytes, limit(timeout))
    connection.write = write_in_time


class SendMonitor:
    """
    Watches one attempt.

    No send starts after `send_by`, which is a `time.monotonic()` value. No resend by the
    transport starts more than `resend_window` seconds after the first send of the attempt.
    """

    def __init__(self, send_by: float = math.inf, resend_window: float = math.inf) -> None:
        #: A send was stopped because it would have been too late.
        self.expired = False
        self._send_by = send_by
        self._resend_window = resend_window
        self._sends = 0
        self._last_reply: tuple[Any, ...] = ()
        #: The transport is httpx's own, which reports every send and does not resend.
        self._is_plain_transport = False
        self._maybe_sent_unseen = self._used_proxy_tunnel = self._is_finished = False
        self._lock = threading.Lock()  # a transport may be running in another thread

    @property
    def may_have_sent(self) -> bool:
        """Whether any byte of the request may have left this machine."""
        return self._sends > 0 or self._maybe_sent_unseen

    def sent_only_once(self, status: int) -> bool:
        """Whether the reply with this status answers the only send of the attempt."""
        if self._sends == 1:  # the reply could also answer a resend that we did not see
            return self._is_plain_transport or status in self._last_reply
        return self._sends == 0

    def watch(self, request: httpx.Request, deadline: Deadline) -> Flow[httpx.Response]:
        """Send the request. Gives the response, with its body not yet read."""
        request.extensions = {**request.extensions, "trace": partial(self._trace, deadline)}
        try:
            response: httpx.Response = yield Send(request, self, deadline)
        except (*_NEVER_CONNECTED, SendStoppedError):
            self._maybe_sent_unseen = False
            raise
        except _WAS_CONNECTED:  # it may be from a send that produced no trace event
            self._maybe_sent_unseen |= not self._used_proxy_tunnel
            raise
        finally:
            with self._lock:  # `may_have_sent` must stay right if a thread keeps running
                self._is_finished = True
        self._maybe_sent_unseen = True  # there is a reply, even if we saw no send
        return response

    def check(self) -> None:
        """Raise `SendStoppedError` if no send may start now."""
        if self._is_finished:
            raise SendStoppedError("the call was cancelled or timed out")
        if time.monotonic() >= self._send_by:
            self.expired = True
            raise SendStoppedError("it was too late to send the request safely")

    def hand_over(self, transport: object) -> None:
        """Call this just before `transport` gets the request."""
        with self._lock:
            self.check()
            self._is_plain_transport = type(transport) in _PLAIN
            # Until another kind of transport emits a trace event, assume that it can send unseen.
            self._maybe_sent_unseen = not self._is_plain_transport

    def _trace(self, deadline: Deadline, event: str, info: Any) -> Coroutine[Any, Any, None] | None:
        # Async httpcore requires a coroutine, and sync httpcore forbids one. A caller's transport
        # may use either kind inside, so only the function that called us shows which it is.
        is_async = cast(Any, inspect.currentframe()).f_back.f_code.co_flags & inspect.CO_COROUTINE
        match event.partition(".")[2]:  # the first part is "http11", "http2", "connection"...
            case "connect_tcp.started" | "connect_unix_socket.started":
                self._saw_trace()
            case "connect_tcp.complete" | "connect_unix_socket.complete" | "start_tls.complete":
                if not is_async:
                    _obey_deadlines(info["return_value"])
            case "send_request_headers.started":
                self._before_writing(deadline, event, info.get("request"))
            case "send_request_body.started" if deadline.is_upload:
                deadline.ends_at = math.inf
            case "receive_response_headers.started" if deadline.is_upload:
                deadline.restart()
            case "receive_response_headers.complete":
                # The place of the status in this tuple depends on the HTTP version.
                self._last_reply = info["return_value"]
        return _do_nothing() if is_async else None

    def _saw_trace(self) -> None:
        """The transport reports what it does, so we will see any send."""
        if not self._is_finished:
            self._maybe_sent_unseen = False

    def _before_writing(self, deadline: Deadline, event: str, request: Any) -> None:
        """A connection is about to write a request. This is the last chance to stop it."""
        deadline.limit()  # a blocking DNS lookup may have used up the time
        self._saw_trace()
        if getattr(request, "method", None) == b"CONNECT":
            self._used_proxy_tunnel = True  # that is not a send of our request
            return
        with self._lock:
            self.check()
            self._sends += 1
            self._last_reply = ()
            self._send_by = min(self._send_by, time.monotonic() + self._resend_window)
        if self._is_plain_transport and event.startswith("http11.") and not deadline.is_upload:
            # No second send can follow, and the remaining events would only cost CPU.
            request.extensions.pop("trace", None)


async def _do_nothing() -> None:
    pass


class Body:
    """The body of a reply, in chunks that stay small however well it is compressed."""

    def __init__(self, response: httpx.Response, deadline: Deadline | None = None) -> None:
        self.response = response
        self.deadline = deadline or Deadline(math.inf)
        self.stream: Any = response.stream
        #: The runner's sync or async iterator over the stream, once it has started to read.
        self.chunks: Any = None
        names = response.headers.get("content-encoding", "").lower().replace(",", " ").split()
        self._compressions = [name for name in names if name in _COMPRESSIONS]
        if response.is_closed:  # a caller's transport has read and decompressed it already
            self.stream, self._compressions = httpx.ByteStream(response.content), []
        if self._compressions:
            self._decoder = zlib.decompressobj(zlib.MAX_WBITS | 32)  # gzip or deflate

    def read(self) -> Flow[bytes | None]:
        """Give the next chunk, or `None` at the end. The end, or an error, closes the response."""
        chunk: bytes | None
        try:
            chunk = (yield from self._decompress()) if self._compressions else (yield Read(self))
        except GeneratorExit:  # the runner is gone, so nothing can be yielded
            raise
        except BaseException:
            yield Close(self)
            raise
        if chunk is None:
            yield Close(self)
        return chunk

    def _decompress(self) -> Flow[bytes | None]:
        """httpx's decoders have no limit, so one chunk could fill the memory."""
        if self._compressions not in (["gzip"], ["deflate"]):
            raise httpx.DecodingError(f"the reply is compressed with {self._compressions}")
        if self._decoder.eof:
            yield Read(self)  # a connection is reused only if its reply was read to the end
            return None
        chunk = self._decoder.unconsumed_tail or (yield Read(self))
        try:
            return chunk and self._decoder.decompress(chunk, MIB)
        except zlib.error as error:
            raise httpx.DecodingError(str(error)) from error

    def read_all(self) -> Flow[bytes]:
        content, restarted_at = bytearray(), 0
        while (chunk := (yield from self.read())) is not None:
            content += chunk
            if len(content) < _STEP:  # most replies end before any limit matters
                continue
            if len(content) > (limit := self._size_limit()):
                yield Close(self)
                if not self.response.is_success:
                    break
                content.clear()  # the traceback would keep it in memory
                raise ReplyTooLargeError(self.response, limit)
            if limit == MAX_FILE_BYTES and len(content) >= restarted_at + _STEP:
                restarted_at = len(content)
                self.deadline.restart()  # a file may take as long as it keeps arriving
        return bytes(content)

    def _size_limit(self) -> int:
        if not self.response.is_success:
            return MAX_ERROR_BYTES
        is_text = _TEXT_TYPE.search(self.response.headers.get("content-type", ""))
        return MAX_TEXT_BYTES if is_text else MAX_FILE_BYTES
