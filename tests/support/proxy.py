"""A TCP proxy on loopback that delays, counts or holds what a client sends to a ledger's server."""

import re
import socket
import threading
import time
from contextlib import suppress


class Proxy:
    """Runs inside a `with` block. `url` is the ledger's URL through the proxy."""

    def __init__(self, url, delay=0.0):
        self.direct_url = url
        self.delay = delay
        #: How many times a client has sent something and then had an answer to wait for.
        self.round_trips = 0
        #: Set once it holds something that a client sent.
        self.is_holding = threading.Event()
        self._freeze_at = None
        self._flowing = threading.Event()
        self._flowing.set()
        self._port = int(re.search(r"127\.0\.0\.1:(\d+)", url)[1])
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self._sockets = [self._listener]
        self.url = url.replace(f":{self._port}", f":{self._listener.getsockname()[1]}")

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.thaw()
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def freeze(self, *, after=0):
        """After this many more round trips, hold what clients send, as a stopped server would."""
        self._flowing.clear()
        self._freeze_at = self.round_trips + after

    def thaw(self):
        """Deliver what was held."""
        self._flowing.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [client, server]
                answered = threading.Event()
                answered.set()
                for ends in (client, server, True), (server, client, False):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=(*ends, answered), daemon=True).start()

    def _pump(self, source, target, is_request, answered):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                if not is_request:
                    answered.set()
                elif answered.is_set():
                    answered.clear()
                    self.round_trips += 1
                    time.sleep(self.delay)
                    if self._freeze_at is not None and self.round_trips > self._freeze_at:
                        self.is_holding.set()
                        self._flowing.wait()
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
