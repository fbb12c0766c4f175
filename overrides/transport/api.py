"""The one place where a request gets its origin and the API key, and the rules for retries."""

from __future__ import annotations

import copy
import functools
import hashlib
import logging
import random
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import httpx

from sume_client import __version__

from ..errors import InputError, SpendCapError, SumeError, TransferError
from ..runtime.call import Call, Operation
from ..runtime.encoding import Encoded, encode
from .exchange import MIB, TIMEOUTS_PER_REQUEST, SendMonitor, send
from .failures import SendFailure, error_reply, no_reply, unreadable
from .flow import Flow, Queue, Sleep, T
from .settings import (
    read_api_key,
    read_base_url,
    read_headers,
    read_max_retries,
    read_seconds,
    secure_url,
)

#: No retry starts later than this many seconds after the first failure.
WINDOW = 180.0
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 8.0

logger = logging.getLogger("sume_client")

USER_AGENT = f"sume-typed-client/{__version__}"
_READS = ("GET", "HEAD", "OPTIONS")
_Origin: TypeAlias = tuple[str, bytes, int | None]


def is_read(method: str) -> bool:
    return method in _READS


class Api:
    def __init__(
        self,
        api_key: str | None,
        base_url: str | None,
        timeout: float,
        max_retries: int,
        default_headers: Mapping[str, str] | None = None,
    ) -> None:
        self.max_retries = read_max_retries(max_retries)
        self._key = read_api_key(api_key)
        self.fingerprint = hashlib.sha256(self._key.encode()).hexdigest()[:32]
        self.base_url = read_base_url(base_url)
        self.timeout = read_seconds(timeout, "timeout")
        self._default_headers = read_headers(default_headers)
        self._origin = _origin(httpx.URL(self.base_url))

    def with_options(
        self,
        default_headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
        max_retries: int | None = None,
    ) -> Api:
        """Return a copy with other settings. The headers are added to the existing ones."""
        api = copy.copy(self)
        api._default_headers = self._default_headers | read_headers(default_headers)
        api.timeout = self._timeout(timeout)
        if max_retries is not None:
            api.max_retries = read_max_retries(max_retries)
        return api

    def total_timeout(self, timeout: float | None = None) -> float:
        """Return how many seconds one attempt may take in total, given a call's own `timeout`."""
        return TIMEOUTS_PER_REQUEST * self._timeout(timeout)

    def _timeout(self, timeout: float | None) -> float:
        return self.timeout if timeout is None else read_seconds(timeout, "timeout")

    def request(self, encoded: Encoded, *, url: httpx.URL | None = None) -> httpx.Request:
        """Build a request to the base URL, or to a `url` that Sume gave."""
        if url is None:
            query = encoded.query and f"?{encoded.query}"
            try:
                url, host, origin = _parse_url(self.base_url + encoded.path + query)
            except httpx.InvalidURL as error:
                raise InputError(f"{error}. Shorten the path or query.") from None
        else:
            host, origin = url.netloc.decode(), _origin(url)
        method, content = encoded.operation.method, encoded.content
        headers = {"Host": host, "User-Agent": USER_AGENT, "Accept-Encoding": "gzip"}
        headers |= encoded.headers
        if content or method in ("POST", "PUT", "PATCH"):
            headers["Content-Length"] = str(len(content))
        if origin == self._origin:
            headers["Authorization"] = f"Bearer {self._key}"
            if self._default_headers:
                headers = _lower(headers) | self._default_headers | _lower(encoded.headers)
        # With `content=`, httpx would work out Host and Content-Length, but much more slowly.
        request = httpx.Request(
            method,
            url,
            headers=headers,
            stream=httpx.ByteStream(content),
            extensions=self.timeout_extensions(encoded.timeout),
        )
        request.read()  # so that a caller's transport can use `request.content`
        return request

    def timeout_extensions(self, timeout: float | None = None) -> dict[str, Any]:
        """Return the httpx extensions that set a request's timeouts."""
        limit = self._timeout(timeout)
        return {"timeout": {"connect": limit, "read": limit, "write": limit, "pool": limit}}

    def resolve_link(self, link: str) -> httpx.URL | None:
        """Resolve a link from a reply. Return `None` if it is not safe to follow."""
        return secure_url(self.base_url + link if link.startswith("/") else link)

    def attempt(
        self,
        operation: Operation,
        request: httpx.Request,
        number: int = 1,
        *,
        stream: bool = False,
        monitor: SendMonitor | None = None,
    ) -> Flow[httpx.Response | SendFailure]:
        """Send a request once, and return the successful response or what went wrong."""
        monitor = monitor or SendMonitor()
        # A paid request must arrive while Sume remembers its key, so it never gets extra time.
        is_upload = not operation.paid and len(request.content) > MIB
        try:
            response = yield from send(request, monitor, stream=stream, is_upload=is_upload)
        except Exception as error:
            _log(operation, request, number, type(error).__name__, None)
            return no_reply(operation, error, may_have_sent=monitor.may_have_sent)
        _log(operation, request, number, response.status_code, response)
        if response.is_success:
            return response
        failure = error_reply(operation, response, self._key)
        if monitor.sent_only_once(response.status_code):
            return failure
        return failure._replace(had_no_effect=False)  # Sume may have accepted an earlier send

    def fetch(
        self,
        call: Call,
        parse: Callable[[httpx.Response], T],
        *,
        stream: bool = False,
        url: httpx.URL | None = None,
        retry: bool = True,
    ) -> Flow[T]:
        """Make a free call, with the retries that are safe for it."""
        operation = call.operation
        if operation.paid:
            raise SpendCapError(f"{operation} is paid, so it needs generation_spend_cap_usd=.")
        request = self.request(encode(call), url=url)
        resendable = operation.resendable or is_read(operation.method)
        retries = Retries(self.max_retries if retry else 0)
        while True:
            attempt = self.attempt(operation, request, retries.attempt, stream=stream)
            reply: httpx.Response | SendFailure = yield Queue(attempt)
            if isinstance(reply, httpx.Response):
                try:
                    return parse(reply)
                except SumeError:
                    raise
                except Exception as error:  # bad JSON, too deep, or a charset that is not text
                    reply = unreadable(operation, reply)
                    reply.error.__cause__ = error
            may_retry = reply.retryable and (resendable or reply.had_no_effect)
            pause = retries.pause(reply.retry_after) if may_retry else None
            if pause is None:
                raise reply.error
            yield Sleep(pause)

    def json(self, call: Call) -> Flow[Any]:
        return self.fetch(call, httpx.Response.json)

    def transfer(self, attempt: Callable[[], Flow[T]]) -> Flow[T]:
        """Upload or download a file, with retries."""
        retries = Retries(self.max_retries)
        while True:
            try:
                return (yield from attempt())
            except TransferError as error:
                if not error.retryable or (pause := retries.pause()) is None:
                    raise
            yield Sleep(pause)


class Retries:
    """The retries that one call has left. They are limited in number and in time."""

    def __init__(self, max_retries: int) -> None:
        self._max_retries = max_retries
        self._deadline: float | None = None
        self.attempt = 1

    def pause(self, retry_after: float | None = None) -> float | None:
        """Use one retry and return the seconds to wait before it, or `None` if none is left."""
        now = time.monotonic()
        self._deadline = self._deadline or now + WINDOW
        pause = backoff(self.attempt) if retry_after is None else retry_after
        if self.attempt > self._max_retries or now + pause > self._deadline:
            return None
        self.attempt += 1
        return pause


def backoff(failures: int) -> float:
    longest = min(FIRST_PAUSE * 2.0 ** min(failures - 1, 16), LONGEST_PAUSE)
    return random.uniform(longest / 2, longest)


def _lower(headers: dict[str, str]) -> dict[str, str]:
    return {name.lower(): value for name, value in headers.items()}


@functools.lru_cache(maxsize=256)  # parsing is slow, and a client's paid calls use only a few URLs
def _parse_url(text: str) -> tuple[httpx.URL, str, _Origin]:
    url = httpx.URL(text)
    return url, url.netloc.decode(), _origin(url)


def _origin(url: httpx.URL) -> _Origin:
    return url.scheme, url.raw_host, url.port


def _log(
    operation: Operation,
    request: httpx.Request,
    attempt: int,
    status: int | str,
    response: httpx.Response | None,
) -> None:
    level = logging.DEBUG if is_read(operation.method) else logging.INFO  # polls are frequent
    if logger.isEnabledFor(level):
        logger.log(
            level,
            "%s status=%s attempt=%d request_id=%s key=%s",
            operation,
            status,
            attempt,
            response and response.headers.get("x-sume-request-id"),
            request.headers.get("idempotency-key"),
        )
