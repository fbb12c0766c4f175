"""Runs flows by blocking, and holds a client's connections."""

from __future__ import annotations

import contextvars
import functools
import os
import ssl
import threading
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

import httpx

from ..errors import InputError
from .flow import (
    Await,
    Block,
    Close,
    Effect,
    Flow,
    Gather,
    InThread,
    Queue,
    Read,
    Send,
    Sleep,
    Source,
    T,
)
from .settings import is_loopback

if TYPE_CHECKING:
    from .async_runner import AsyncRunner, Portal

THREADS = 16

AnyTransport: TypeAlias = httpx.BaseTransport | httpx.AsyncBaseTransport
Transport = TypeVar("Transport", httpx.HTTPTransport, httpx.AsyncHTTPTransport)


class Runner:
    """
    A graph can be run with `invoke` or `ainvoke`, whichever client its tools were given. So every
    client has this runner and its twin, `aio`, and both can use a transport of either kind.
    """

    def __init__(self, transport: AnyTransport | None) -> None:
        if not isinstance(transport, AnyTransport | None):
            raise InputError(
                f"transport must be one of httpx's, such as httpx.HTTPTransport(), not "
                f"{type(transport)}. Those of httpx2 and other libraries do not work."
            )
        self._transport: Any = transport
        self._needs_portal = not isinstance(transport, httpx.BaseTransport | None)
        # Each process has its own. With shared sockets, a forked child could read the reply to its
        # parent's request, and threads do not survive a fork.
        self._pools = defaultdict[int, Pool[httpx.HTTPTransport]](lambda: Pool(httpx.HTTPTransport))
        self._portals: dict[int, Portal] = {}

    @functools.cached_property
    def aio(self) -> AsyncRunner:
        from .async_runner import AsyncRunner  # a sync program never imports asyncio

        return AsyncRunner(self._transport)

    def run(self, flow: Flow[T]) -> T:
        resume: Any = flow.send
        outcome = None
        while True:
            try:
                effect = resume(outcome)
            except StopIteration as stop:
                result: T = stop.value
                return result
            try:
                resume, outcome = flow.send, self.perform(effect)
            except BaseException as error:  # also Ctrl-C, which a paid call must record
                resume, outcome = flow.throw, error

    def iterate(self, source: Source[T]) -> Iterator[T]:
        while (items := self.run(source.more())) is not None:
            yield from items

    def close(self) -> None:
        if "aio" in vars(self) or self._needs_portal:
            self.aio.close_by_blocking(self.portal)
        self._close_own()

    async def aclose(self) -> None:
        await self.aio.close()
        self._close_own()

    def _close_own(self) -> None:
        if portal := self._portals.pop(os.getpid(), None):
            portal.close()
        if pool := self._pools.pop(os.getpid(), None):
            for transport in pool.transports:
                transport.close()
        if isinstance(self._transport, httpx.BaseTransport):
            self._transport.close()

    def portal(self) -> Portal:
        from .async_runner import Portal

        pid = os.getpid()
        return self._portals.get(pid) or self._portals.setdefault(pid, Portal(self._transport))

    def perform(self, effect: Effect) -> Any:
        match effect:
            case Send() | Read() | Close() if self._needs_portal:
                return self.portal().perform(effect)
            case Send(request, monitor, deadline):
                with self._pools[os.getpid()].lend(request.url, self._transport) as transport:
                    monitor.hand_over(transport)
                    return deadline.call(transport.handle_request, request)
            case Read(body):
                body.chunks = body.chunks or iter(body.stream)
                return body.deadline.call(next, body.chunks, None)
            case Close(body):
                return None if body.response.is_closed else body.response.close()
            case Queue(flow):
                return self.run(flow)
            case Block(work) | InThread(work):
                return work()
            case Sleep(seconds):
                return time.sleep(seconds)
            case Await(awaitable):
                if isinstance(awaitable, Coroutine):
                    awaitable.close()  # or Python would warn that it was never awaited
                raise InputError(
                    "Sume cannot await an async callback or write(). Use a plain function, or "
                    "AsyncSume."
                )
            case Gather(flows):
                from concurrent.futures import ThreadPoolExecutor

                calls = [(contextvars.copy_context(), flow) for flow in flows]
                with ThreadPoolExecutor(THREADS) as threads:
                    return list(threads.map(lambda call: call[0].run(self.run, call[1]), calls))


class Pool(Generic[Transport]):
    """
    Each request that is waiting for its reply has its own transport, because the work of
    httpcore's pool grows with the square of its size.

    There is no `httpx.Client`, because it logs presigned URLs, stores cookies, and cannot be made
    if `NO_PROXY` has an entry such as `[::1]`.
    """

    def __init__(self, kind: type[Transport]) -> None:
        self._kind: type[Transport] = kind
        #: For each origin, how to make a transport, and those that are idle.
        self._origins: dict[tuple[str, bytes], tuple[Callable[[], Transport], list[Transport]]] = {}
        self._preparing = threading.Lock()
        self.transports: list[Transport] = []

    def is_prepared(self, url: httpx.URL) -> bool:
        return (url.scheme, url.netloc) in self._origins

    def prepare(self, url: httpx.URL) -> None:
        """Do the blocking work for a new origin: imports, certificates and the choice of proxy."""
        with self._preparing:  # so that concurrent first calls load the certificates only once
            tls = _tls(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=4)
        make = functools.partial(self._kind, verify=tls, proxy=_proxy(url), limits=limits)
        try:
            make()
        except (ImportError, ValueError, httpx.InvalidURL):
            # The error is not shown or chained, because it may contain the proxy's password.
            raise InputError(
                "The proxy in HTTPS_PROXY or ALL_PROXY cannot be used, so nothing was sent. It "
                "must be a URL that starts with http://, https:// or socks5://, and SOCKS needs "
                f"`pip install 'httpx[socks]'`. To do without it, add {url.host} to NO_PROXY."
            ) from None
        self._origins.setdefault((url.scheme, url.netloc), (make, []))

    @contextmanager
    def lend(self, url: httpx.URL, callers: Transport | None) -> Iterator[Transport]:
        """Give the caller's own transport if there is one, or else an idle one."""
        if callers:
            yield callers
            return
        if not self.is_prepared(url):
            self.prepare(url)
        make, idle = self._origins[url.scheme, url.netloc]
        try:
            transport = idle.pop()
        except IndexError:
            transport = make()
            self.transports.append(transport)
        try:
            yield transport
        finally:
            idle.append(transport)


def _proxy(url: httpx.URL) -> str | None:
    """Return the environment's proxy. Loopback never uses one, as it may be plain http."""
    proxies = {} if is_loopback(url.host) else urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    # One entry at a time, because httpx also allows a scheme, and `*` among others.
    entries = (entry.split("://")[-1].strip() for entry in proxies.get("no", "").split(","))
    bypasses: Callable[..., bool] = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
    if not proxy or any(bypasses(url.netloc.decode(), {"no": entry}) for entry in entries):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


@functools.cache
def _tls(file: str | None, folder: str | None) -> ssl.SSLContext:
    """Load the certificates. httpx reads the two variables itself; here they are the cache key."""
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise InputError(
            f"The TLS settings cannot be loaded ({error}), so nothing was sent. Correct or unset "
            f"SSL_CERT_FILE ({file or 'not set'}), SSL_CERT_DIR ({folder or 'not set'}) and "
            "SSLKEYLOGFILE."
        ) from error
