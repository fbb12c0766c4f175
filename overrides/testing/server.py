"""
The fake on loopback.

It reads HTTP/1.1 by hand: `http.server` spends longer on the headers than the fake does on the
whole request, and a benchmark would measure that.
"""

from __future__ import annotations

import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import responses

from .api import Api
from .exchange import Exchange
from .faults import Faults
from .messages import Intake, Reply, Request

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
    daemon_threads = True
    request_queue_size = 2048

    def __init__(self, api: Api, faults: Faults, media_origin: str | None) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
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


class _Malformed(Exception):
    """The caller died mid-request, or does not speak HTTP."""


class _Connection(socketserver.StreamRequestHandler):
    server: _Server
    disable_nagle_algorithm = True

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        try:
            with suppress(OSError, _Malformed):
                while not self.server.stopping.is_set() and self._serve_one():
                    pass
        finally:
            self.server.connections.discard(self.connection)

    def _serve_one(self) -> bool:
        """Answer one request, and say whether the connection can take another."""
        request = self._receive()
        exchange = Exchange(self.server.api, self.server.faults, request, timeout=None)
        outcome = exchange.run_blocking(self._sleep)
        if outcome == "timeout":
            self.rfile.read(1)  # Returns when the caller hangs up.
        if not isinstance(outcome, Reply):
            return False
        self._send(outcome, with_body=request.method != "HEAD")
        return not outcome.cut_short and request.headers.get("connection", "").lower() != "close"

    def _sleep(self, seconds: float) -> None:
        if self.server.stopping.wait(seconds):
            raise ConnectionAbortedError

    def _receive(self) -> Request:
        try:
            method, target, _ = self._line().split(" ")
            headers: dict[str, str] = {}
            while line := self._line():
                name, value = line.split(":", 1)
                name, value = name.lower(), value.strip(" \t")
                headers[name] = f"{headers[name]}, {value}" if name in headers else value
            path, _, query_string = target.partition("?")
            intake = Intake(
                Request(
                    method=method,
                    origin=self._origin(headers),
                    path=path,
                    query_string=query_string,
                    headers=headers,
                    media_origin=self.server.media_origin,
                )
            )
            for chunk in self._body(headers):
                intake.feed(chunk)
        except ValueError as error:
            raise _Malformed from error
        return intake.finish()

    def _origin(self, headers: dict[str, str]) -> str:
        # A caller who said `localhost` must get `status_url`s there, or they would be foreign.
        if self.server.origin == self.server.media_origin or "host" not in headers:
            return self.server.origin
        return f"http://{headers['host']}"

    def _line(self) -> str:
        line = self.rfile.readline(_CHUNK_BYTES)
        if not line.endswith(b"\n"):
            raise _Malformed
        return line.decode("latin-1").rstrip("\r\n")

    def _body(self, headers: dict[str, str]) -> Iterator[bytes]:
        if headers.get("transfer-encoding", "").lower() != "chunked":
            yield from self._exactly(int(headers.get("content-length", 0)))
            return
        while size := int(self._line(), 16):
            yield from self._exactly(size)
            self._line()
        self._line()

    def _exactly(self, size: int) -> Iterator[bytes]:
        while size > 0:
            chunk = self.rfile.read(min(size, _CHUNK_BYTES))
            if not chunk:
                raise _Malformed
            size -= len(chunk)
            yield chunk

    def _send(self, reply: Reply, *, with_body: bool) -> None:
        lines = [
            f"HTTP/1.1 {reply.status} {responses.get(reply.status, 'Error')}",
            *(f"{name}: {value}" for name, value in reply.headers.items()),
            f"content-length: {reply.length}",
        ]
        chunks = iter(reply.chunks if with_body else ())
        self.connection.sendall("\r\n".join([*lines, "", ""]).encode() + next(chunks, b""))
        for chunk in chunks:
            self.connection.sendall(chunk)
