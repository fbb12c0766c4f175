"""Serves the fake on loopback: one port for the API, and one for uploads and artifacts."""

from __future__ import annotations

import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

from .api import Api
from .exchange import Exchange
from .faults import Faults
from .messages import BodyCollector, Reply, Request

_CHUNK_BYTES = 64 * 1024


@contextmanager
def serve(api: Api, faults: Faults) -> Iterator[str]:
    with _listening(api, faults, None) as media, _listening(api, faults, media) as base_url:
        yield base_url


@contextmanager
def _listening(api: Api, faults: Faults, media_origin: str | None) -> Iterator[str]:
    with _Server(api, faults, media_origin) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.origin
        finally:
            server.stop()


class _Server(socketserver.ThreadingTCPServer):
    """We avoid `HTTPServer`, because it only adds a reverse DNS lookup that can take seconds."""

    daemon_threads = True
    request_queue_size = 2048

    def __init__(self, api: Api, faults: Faults, media_origin: str | None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.api = api
        self.faults = faults
        self.origin = f"http://127.0.0.1:{self.server_address[1]}"
        self.media_origin = media_origin or self.origin
        self.stopping = threading.Event()
        self.connections: set[socket.socket] = set()

    def stop(self) -> None:
        self.shutdown()
        self.stopping.set()
        for connection in self.connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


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
        exchange = Exchange(self.server.api, self.server.faults, request, timeout=None)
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
        # `self.path` has leading slashes merged, which would hide a client's badly joined URL.
        path, _, query_string = self.requestline.split()[1].partition("?")
        collector = BodyCollector(
            Request(
                method=self.command,
                origin=self._origin(),
                path=path,
                query_string=query_string,
                headers=headers,
                media_origin=self.server.media_origin,
            )
        )
        for chunk in self._read_body():
            collector.feed(chunk)
        return collector.finish()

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
