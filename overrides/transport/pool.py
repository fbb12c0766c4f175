"""
Connections, held as httpx transports.

There is no `httpx.Client` above them, for it would log presigned URLs and carry cookies. And each
request in flight has a transport to itself, because the work of httpcore's own pool grows with the
square of its size.
"""

from __future__ import annotations

import functools
import ipaddress
import ssl
import urllib.request
from collections import defaultdict
from typing import Generic, TypeVar

import httpx

Transport = TypeVar("Transport", httpx.HTTPTransport, httpx.AsyncHTTPTransport)

_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=4)


class Pool(Generic[Transport]):
    def __init__(self, kind: type[Transport]) -> None:
        self._kind: type[Transport] = kind
        self._idle: dict[tuple[str, bytes], list[Transport]] = defaultdict(list)
        self.transports: list[Transport] = []

    def warm_up(self) -> None:
        """Do the slow part of making the first transport: importing, and loading certificates."""
        self._kind(verify=_tls())

    def take(self, url: httpx.URL) -> Transport:
        try:
            return self._idle[url.scheme, url.netloc].pop()
        except IndexError:
            transport = self._kind(verify=_tls(), proxy=_proxy(url), limits=_LIMITS)
            self.transports.append(transport)
            return transport

    def give_back(self, url: httpx.URL, transport: Transport) -> None:
        self._idle[url.scheme, url.netloc].append(transport)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@functools.cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _proxy(url: httpx.URL) -> str | None:
    """Return the proxy that the environment names. Loopback traffic is plain text, so has none."""
    if is_loopback(url.host) or urllib.request.proxy_bypass(url.host):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"
