"""The two ways to reach the fake: an httpx transport, and a server on loopback."""

import asyncio
import math
import socket
import socketserver
import threading
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler

import httpx

from .api import Api, StillInFlight
from .faults import Fault, When
from .messages import HttpError, NoReply, Reply, Request

_NO_FAULT = Fault()
_IN_FLIGHT_PAUSE = 0.005
_CHUNK_BYTES = 64 * 1024
_ERRORS: dict[NoReply, tuple[type[httpx.TransportError], str]] = {
    "unreachable": (httpx.ConnectError, "Connection refused"),
    "dropped": (httpx.RemoteProtocolError, "Server disconnected without sending a response."),
    "timeout": (httpx.ReadTimeout, "timed out"),
}

# The events of httpcore's `trace` extension from which a caller learns what was really sent.
_CONNECTING = "connection.connect_tcp.started"
_SENDING = "http11.send_request_headers.started"
_ANSWERED = "http11.receive_response_headers.complete"


class Exchange:
    """
    Handles one request from arrival to reply, and applies its fault if it has one.

    `run` is a generator that yields a number of seconds whenever it must pause. The caller does the
    sleeping, so the same code serves threads and asyncio. No lock is held during a pause.
    """

    def __init__(self, api: Api, request: Request, timeout: float | None) -> None:
        request.kind = api.kind_of(request)
        self._api = api
        self._request = request
        self._fault = api.faults.take_fault(request) or _NO_FAULT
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
            self._request.in_flight = False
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
                reply = self._api.handle(self._request, over_limit, fault.provider_failure)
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
            return self._api.handle(self._request, replacement)
        return replacement


class FakeTransport(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """Answers as the media host at `media_origin`, and as the API at every other origin."""

    def __init__(self, api: Api, media_origin: str) -> None:
        self._api = api
        self._media_origin = media_origin

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        assert isinstance(request.stream, httpx.SyncByteStream)
        received = self._without_body(request)
        for chunk in request.stream:
            received._receive(chunk)
        trace = request.extensions.get("trace", lambda event, info: None)
        trace(_CONNECTING, {})
        exchange = Exchange(self._api, received, request.extensions.get("timeout", {}).get("read"))
        if exchange.connects:
            trace(_SENDING, {})
        response = _response(request, exchange.run_blocking(time.sleep))
        trace(_ANSWERED, _status_line(response))
        return response

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        assert isinstance(request.stream, httpx.AsyncByteStream)
        received = self._without_body(request)
        async for chunk in request.stream:
            received._receive(chunk)
        trace = request.extensions.get("trace", _ignore_event)
        await trace(_CONNECTING, {})
        # A real request lets other tasks run. Do the same, so that tests can find races.
        await asyncio.sleep(0)
        exchange = Exchange(self._api, received, request.extensions.get("timeout", {}).get("read"))
        if exchange.connects:
            await trace(_SENDING, {})
        with closing(exchange.run()) as pauses:
            for seconds in pauses:
                await asyncio.sleep(seconds)
        response = _response(request, exchange.outcome)
        await trace(_ANSWERED, _status_line(response))
        return response

    def _without_body(self, request: httpx.Request) -> Request:
        return Request(
            method=request.method,
            origin=f"{request.url.scheme}://{request.url.netloc.decode()}",
            target=request.url.raw_path.decode(),
            headers=dict(request.headers.items()),
            media_origin=self._media_origin,
        )


class _Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    def __init__(self, reply: Reply) -> None:
        self._reply = reply

    def __iter__(self) -> Iterator[bytes]:
        yield from self._reply.chunks
        if self._reply.cut_short:
            raise httpx.RemoteProtocolError("peer closed connection without sending complete body")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk


async def _ignore_event(event: str, info: object) -> None:
    pass


def _status_line(response: httpx.Response) -> dict[str, object]:
    return {"return_value": (b"HTTP/1.1", response.status_code, b"", [])}


def _response(request: httpx.Request, outcome: Reply | NoReply) -> httpx.Response:
    if not isinstance(outcome, Reply):
        error, message = _ERRORS[outcome]
        raise error(message, request=request)
    headers = {**outcome.headers, "content-length": str(outcome.length)}
    return httpx.Response(outcome.status, headers=headers, stream=_Body(outcome))


@contextmanager
def serve(api: Api) -> Iterator[str]:
    """Listen on one port for the API, and on another for uploads and artifacts."""
    with _listening(api, None) as media, _listening(api, media) as base_url:
        yield base_url


@contextmanager
def _listening(api: Api, media_origin: str | None) -> Iterator[str]:
    with _Server(api, media_origin) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.origin
        finally:
            server.shutdown()
            server.stopping.set()
            for connection in server.connections.copy():
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


class _Server(socketserver.ThreadingTCPServer):
    """We avoid `HTTPServer`, because it only adds a reverse DNS lookup that can take seconds."""

    daemon_threads = True
    request_queue_size = 2048

    def __init__(self, api: Api, media_origin: str | None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.api = api
        self.origin = f"http://127.0.0.1:{self.server_address[1]}"
        self.media_origin = media_origin or self.origin
        self.stopping = threading.Event()
        self.connections: set[socket.socket] = set()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        try:
            with suppress(OSError):  # Tests kill and cancel callers on purpose.
                if not self.server.stopping.is_set():
                    super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        """Close the connection quietly. A malformed request means that its sender was killed."""
        self.close_connection = True

    def _answer(self) -> None:
        try:
            request = self._read_request()
        except ValueError:
            return self.send_error(400)
        exchange = Exchange(self.server.api, request, timeout=None)
        outcome = exchange.run_blocking(self._sleep)
        if isinstance(outcome, Reply):
            self._write_reply(outcome)
        elif outcome == "timeout":
            self.rfile.read(1)  # Returns when the caller closes the connection.
        if not isinstance(outcome, Reply) or outcome.cut_short:
            self.close_connection = True

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = _answer

    def _sleep(self, seconds: float) -> None:
        if self.server.stopping.wait(seconds):
            raise ConnectionAbortedError

    def _read_request(self) -> Request:
        headers = {name.lower(): ", ".join(self.headers.get_all(name, [])) for name in self.headers}
        request = Request(
            method=self.command,
            origin=self._origin(),
            # `self.path` has leading slashes merged, which would hide a client's badly joined URL.
            target=self.requestline.split()[1],
            headers=headers,
            media_origin=self.server.media_origin,
        )
        for chunk in self._read_body():
            request._receive(chunk)
        return request

    def _origin(self) -> str:
        # Reply with the host name that the caller used, such as `localhost`. A client does not
        # send its API key to a `status_url` on another origin.
        if self.server.origin == self.server.media_origin or "host" not in self.headers:
            return self.server.origin
        return f"http://{self.headers['host']}"

    def _read_body(self) -> Iterator[bytes]:
        """`http.server` leaves the body to us, in both of its encodings."""
        if self.headers.get("transfer-encoding", "").lower() != "chunked":
            yield from self._read_exactly(int(self.headers.get("content-length", 0)))
            return
        while size := int(self.rfile.readline(), 16):
            yield from self._read_exactly(size)
            self.rfile.readline()
        self.rfile.readline()

    def _read_exactly(self, size: int) -> Iterator[bytes]:
        while size > 0:
            chunk = self.rfile.read(min(size, _CHUNK_BYTES))
            if not chunk:
                raise ConnectionAbortedError
            size -= len(chunk)
            yield chunk

    def _write_reply(self, reply: Reply) -> None:
        self.send_response_only(reply.status)
        for name, value in {**reply.headers, "content-length": str(reply.length)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.writelines(reply.chunks)
