"""A loopback server whose replies are written byte by byte by the test."""

import json
import re
import socket
import threading
import time
from contextlib import suppress

RECEIPT = {"data": {"id": "run_1", "status_url": "/v1/runs/run_1"}}
RATE_LIMITED = {"error": {"code": "rate_limited", "message": "Slow down", "retryable": True}}


class RawServer:
    """Passes each request's socket to the next handler. The last handler takes all the rest."""

    def __init__(self, *handlers, tls=None, keep_alive=False):
        self.requests = []
        self.connections = set()
        self._ended = threading.Condition()
        self._handlers = list(handlers)
        self._tls = tls
        self._keep_alive = keep_alive
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def becomes_idle(self):
        """Whether its clients close every connection."""
        with self._ended:
            return self._ended.wait_for(lambda: not self.connections, 30)

    def _accept(self):
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                self.connections.add(connection)
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, plain):
        with suppress(OSError), plain:
            connection = self._tls.wrap_socket(plain, server_side=True) if self._tls else plain
            with connection, connection.makefile("rb") as file:
                while head := b"".join(
                    iter(lambda: file.readline().rstrip(b"\r\n") + b"\n", b"\n")
                ):
                    length = re.search(rb"(?i)content-length: (\d+)", head)
                    file.read(int(length[1]) if length else 0)
                    self.requests.append(head.decode())
                    handlers = self._handlers
                    (handlers.pop(0) if len(handlers) > 1 else handlers[0])(connection)
                    if not self._keep_alive:
                        break
        with self._ended:
            self.connections.discard(plain)
            self._ended.notify_all()


def head(status=200, content_type="application/json", connection="close", **headers):
    headers = {"content_type": content_type, "connection": connection, **headers}
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items()]
    return f"HTTP/1.1 {status} Reply\r\n{''.join(lines)}\r\n".encode()


def reply(body, status=200, **headers):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return lambda to: to.sendall(head(status, content_length=len(content), **headers) + content)


def drop(connection):
    pass


def drip(start, piece, times=1000, pause=0.02, meanwhile=lambda: None):
    """Send `start`, and then `piece` again and again. `meanwhile` runs after the first."""

    def handler(connection):
        connection.sendall(start)
        for number in range(times):
            time.sleep(pause)
            connection.sendall(piece)
            if number == 0:
                meanwhile()

    return handler
