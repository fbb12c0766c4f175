"""
The client's connections, kept as httpx transports.

There is no `httpx.Client`, because it would log presigned URLs and store cookies. Each request
that is waiting for its reply has its own transport, because the work of httpcore's pool grows
with the square of its size.
"""

from __future__ import annotations

import functools
import importlib
import ipaddress
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

import httpx
from httpx._utils import URLPattern, get_environment_proxies

from ..errors import InputError
from .tls import tls_context

Transport = TypeVar("Transport", httpx.HTTPTransport, httpx.AsyncHTTPTransport)

_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=4)


class Pool(Generic[Transport]):
    def __init__(self, kind: type[Transport]) -> None:
        self._kind: type[Transport] = kind
        self._factories: dict[tuple[str, bytes], Callable[[], Transport]] = {}
        self._idle: dict[tuple[str, bytes], list[Transport]] = defaultdict(list)
        self._preparing = threading.Lock()
        self.transports: list[Transport] = []

    def is_prepared(self, url: httpx.URL) -> bool:
        return (url.scheme, url.netloc) in self._factories

    def prepare(self, url: httpx.URL) -> None:
        """Do the blocking work for a new origin: imports, certificates and the choice of proxy."""
        with self._preparing:  # so that concurrent first calls load the certificates only once
            tls = tls_context()
        factory = functools.partial(self._kind, verify=tls, proxy=_proxy(url), limits=_LIMITS)
        try:
            factory()
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            # The error is not shown or chained, because it may contain the proxy's password.
            remedy = (
                "A SOCKS proxy needs `pip install 'httpx[socks]'`."
                if isinstance(error, ImportError)
                else "It must be a URL that starts with http://, https:// or socks5://."
            )
            raise InputError(
                f"The proxy in HTTPS_PROXY or ALL_PROXY cannot be used, so nothing was sent. "
                f"{remedy} To connect without the proxy, add {url.host} to NO_PROXY."
            ) from None
        if self._kind is httpx.AsyncHTTPTransport:
            with suppress(ImportError):  # otherwise anyio imports it on the event loop
                importlib.import_module("anyio._backends._asyncio")
        self._factories[url.scheme, url.netloc] = factory

    def take(self, url: httpx.URL) -> Transport:
        try:
            return self._idle[url.scheme, url.netloc].pop()
        except IndexError:
            pass
        if not self.is_prepared(url):
            self.prepare(url)
        transport = self._factories[url.scheme, url.netloc]()
        self.transports.append(transport)
        return transport

    def give_back(self, url: httpx.URL, transport: Transport) -> None:
        self._idle[url.scheme, url.netloc].append(transport)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _proxy(url: httpx.URL) -> str | None:
    """Return the proxy that httpx would use. Loopback never uses one, as it may be plain http."""
    if is_loopback(url.host):
        return None
    rules = {}
    for pattern, proxy in get_environment_proxies().items():
        with suppress(httpx.InvalidURL, ValueError):  # a NO_PROXY entry that httpx cannot read
            rules[URLPattern(pattern)] = proxy
    return next((rules[rule] for rule in sorted(rules) if rule.matches(url)), None)
