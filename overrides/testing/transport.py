"""The two ways to reach the fake: an httpx transport, and a server on loopback."""

import asyncio
import math
import socket
import socketserver
import threading
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler

import httpx

from .api import Api, StillInFlight
from .faults import Fault, When
from .messages import HttpError, Request

_IN_FLIGHT_PAUSE = 0.005
_CHUNK_BYTES = 64 * 1024

Step = float | tuple[str, dict[str, object]]
"""Seconds to sleep, or an event of httpcore's `trace` extension, which shows what was sent."""


@dataclass(eq=False)
class FakeTransport(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """Answers as the media host at `media_origin`, and as the API at every other origin."""

    _api: Api
    _media_origin: str
    _sleep: Callable[[float], object] | None = None  # Or `time.sleep`, which a test may patch.

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        assert isinstance(request.stream, httpx.SyncByteStream)
        exchange = _Exchange(self._api, request, self._media_origin)
        for chunk in request.stream:
            exchange.request._receive(chunk)
        with closing(exchange.run()) as steps:
            for step in steps:
                if isinstance(step, tuple):
                    request.extensions["trace"](*step)
                elif step:
                    (self._sleep or time.sleep)(step)
        return exchange.response

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        assert isinstance(request.stream, httpx.AsyncByteStream)
        exchange = _Exchange(self._api, request, self._media_origin)
        async for chunk in request.stream:
            exchange.request._receive(chunk)
        with closing(exchange.run()) as steps:
            for step in steps:
                if isinstance(step, tuple):
                    await request.extensions["trace"](*step)
                else:
                    await asyncio.sleep(step)
        return exchange.response


class _Exchange:
    """
    Handles one request from arrival to reply, and applies its fault if it has one.

    `run` is a generator that yields a `Step` whenever it must sleep or call the caller. The
    transport does that, so the same code serves threads and asyncio. No lock is held meanwhile.
    """

    def __init__(self, api: Api, sent: httpx.Request, media_origin: str) -> None:
        self._api = api
        self._sent = sent
        timeout = sent.extensions.get("timeout", {}).get("read")
        self._time_left: float = math.inf if timeout is None else timeout
        self.request = Request(
            method=sent.method,
            origin=f"{sent.url.scheme}://{sent.url.netloc.decode()}",
            target=sent.url.raw_path.decode(),
            headers=dict(sent.headers.items()),
            media_origin=media_origin,
        )

    def run(self) -> Generator[Step, None, None]:
        """Set `response`, or raise the error of httpx that says why there is none."""
        yield from self._trace("connection.connect_tcp.started")
        yield 0  # A real request lets other tasks run. Do the same, so that tests can find races.
        self.request.kind = self._api.kind_of(self.request)
        fault = self._api.faults.take_fault(self.request)
        if isinstance(fault.replacement, httpx.ConnectError):
            self._replacement(fault)  # It raises, and the request has never arrived.
        yield from self._trace("http11.send_request_headers.started")
        self._api.requests.append(self.request)
        try:
            reply = yield from self._answer(fault)
        finally:
            self.request.in_flight = False
        self._check_time_left()
        self.request.status = status = reply.status_code
        headers = {"content-length": "0", **reply.headers}
        headers.pop("transfer-encoding", None)  # httpx adds it to a changed reply that was empty.
        self.response = httpx.Response(status, headers=headers, stream=_Body(reply.iter_bytes()))
        status_line = b"HTTP/1.1", status, b"", ()
        yield from self._trace("http11.receive_response_headers.complete", return_value=status_line)

    def _answer(self, fault: Fault) -> Generator[Step, None, httpx.Response]:
        yield from self._callback_and_delay(fault, "before")
        if fault.when == "before" and (replacement := self._replacement(fault)):
            return replacement
        rate_headers, over_limit = self._api.count_request(self.request)
        while True:
            try:
                reply = self._api.handle(self.request, over_limit, fault.provider_failure)
                break
            except StillInFlight:
                self._check_time_left()
            yield self._pause(_IN_FLIGHT_PAUSE)
        reply.headers.update(rate_headers)
        yield from self._callback_and_delay(fault, "after")
        return self._replacement(fault) or fault.change_reply(reply)

    def _trace(self, event: str, **info: object) -> Iterator[Step]:
        if "trace" in self._sent.extensions:
            yield event, info

    def _callback_and_delay(self, fault: Fault, when: When) -> Iterator[Step]:
        if fault.when == when and (fault.callback or fault.delay):
            if fault.callback:
                fault.callback(self.request)
            # Pause even for zero seconds, so that a task that the callback cancelled stops here.
            yield self._pause(fault.delay)

    def _pause(self, seconds: float) -> float:
        """Return how long to sleep: `seconds`, or less if the caller's timeout comes first."""
        sleep_for = max(min(seconds, self._time_left), 0)
        self._time_left -= seconds
        return sleep_for

    def _check_time_left(self) -> None:
        if self._time_left < 0:
            raise httpx.ReadTimeout("timed out", request=self._sent) from None

    def _replacement(self, fault: Fault) -> httpx.Response | None:
        if isinstance(fault.replacement, httpx.TransportError):
            # A new one, because many requests can get the same fault.
            raise type(fault.replacement)(str(fault.replacement), request=self._sent)
        if isinstance(fault.replacement, HttpError):
            return self._api.handle(self.request, fault.replacement)
        return fault.replacement


@dataclass
class _Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    chunks: Iterable[bytes]

    def __iter__(self) -> Iterator[bytes]:
        yield from self.chunks

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self.chunks:
            yield chunk


@contextmanager
def serve(api: Api) -> Iterator[str]:
    """Listen on one port for the API, and on another for uploads and artifacts."""
    with _Server(api, None) as media, _Server(api, media.origin) as server:
        yield server.origin


class _Server(socketserver.ThreadingTCPServer):
    """We avoid `HTTPServer`, because it only adds a reverse DNS lookup that can take seconds."""

    daemon_threads = True
    request_queue_size = 2048

    def __init__(self, api: Api, media_origin: str | None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.origin = f"http://127.0.0.1:{self.server_address[1]}"
        self.is_media_host = media_origin is None
        self.transport = FakeTransport(api, media_origin or self.origin, self._sleep)
        self.stopping = threading.Event()
        self.connections: set[socket.socket] = set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error: object) -> None:
        self.shutdown()
        self.stopping.set()
        for connection in self.connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def _sleep(self, seconds: float) -> None:
        if self.stopping.wait(seconds):
            raise ConnectionAbortedError


class _Handler(BaseHTTPRequestHandler):
    """Passes each request to the transport. An error of httpx from it closes the connection."""

    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        # Tests kill and cancel callers on purpose.
        with suppress(OSError, httpx.TransportError, httpx.InvalidURL):
            if not self.server.stopping.is_set():
                super().handle()
        self.server.connections.discard(self.connection)

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        """Close the connection quietly. A malformed request means that its sender was killed."""
        self.close_connection = True

    def _answer(self) -> None:
        # `self.path` has leading slashes merged, which would hide a client's badly joined URL.
        url = self._origin() + self.requestline.split()[1]
        headers = httpx.Headers(self.headers.items(), encoding="latin-1")
        request = httpx.Request(self.command, url, headers=headers, stream=_Body(self._read_body()))
        try:
            response = self.server.transport.handle_request(request)
        except httpx.ReadTimeout:
            self.rfile.read(1)  # Returns when the caller closes the connection.
            raise
        self.send_response_only(response.status_code)
        for name, value in response.headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.writelines(response.iter_raw())

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = _answer

    def _origin(self) -> str:
        # Reply with the host name that the caller used, such as `localhost`. A client does not
        # send its API key to a `status_url` on another origin.
        if self.server.is_media_host or "host" not in self.headers:
            return self.server.origin
        return f"http://{self.headers['host']}"

    def _read_body(self) -> Iterator[bytes]:
        """`http.server` leaves the body to us, in both of its encodings."""
        try:
            yield from self._read_exactly(int(self.headers.get("content-length", 0)))
            if self.headers.get("transfer-encoding", "").lower() == "chunked":
                while size := int(self.rfile.readline(), 16):
                    yield from self._read_exactly(size)
                    self.rfile.readline()
                self.rfile.readline()
        except ValueError:
            raise ConnectionAbortedError from None

    def _read_exactly(self, size: int) -> Iterator[bytes]:
        while size > 0:
            chunk = self.rfile.read(min(size, _CHUNK_BYTES))
            if not chunk:
                raise ConnectionAbortedError
            size -= len(chunk)
            yield chunk
