"""The one place where a request gets its origin and the API key."""

from __future__ import annotations

import functools
import hashlib
import logging
from collections.abc import Callable
from typing import Any

import httpx

from ..errors import InputError, SpendCapError
from ..runtime.call import Call, Operation
from ..runtime.encoding import Encoded, encode
from .failures import SendFailure, error_reply, no_reply, unreadable
from .flow import Flow, Sleep, T, queue, send
from .retries import Retries
from .settings import read_api_key, read_base_url, read_seconds, secure_url

logger = logging.getLogger("sume_client")

USER_AGENT = "sume-typed-client"
_READS = ("GET", "HEAD", "OPTIONS")
# Parsing a URL is slow, and a client's paid calls go to a few.
_parse_url = functools.lru_cache(maxsize=256)(httpx.URL)


def is_read(method: str) -> bool:
    return method in _READS


class Api:
    def __init__(
        self, api_key: str | None, base_url: str | None, timeout: float, max_retries: int
    ) -> None:
        if type(max_retries) is not int or max_retries < 0:
            raise InputError(f"max_retries must be a whole number from 0, not {max_retries!r}.")
        self._key = read_api_key(api_key)
        self.fingerprint = hashlib.sha256(self._key.encode()).hexdigest()[:32]
        self.base_url = read_base_url(base_url)
        self.timeout = read_seconds(timeout, "timeout")
        self.max_retries = max_retries
        self._origin = _origin(httpx.URL(self.base_url))

    def request(self, encoded: Encoded, *, url: httpx.URL | None = None) -> httpx.Request:
        """Build a request to the base URL, or to a `url` that Sume gave."""
        if url is None:
            query = encoded.query and f"?{encoded.query}"
            try:
                url = _parse_url(self.base_url + encoded.path + query)
            except httpx.InvalidURL as error:
                raise InputError(f"{error}. Shorten the path or query.") from None
        headers = {"User-Agent": USER_AGENT, "Accept-Encoding": "gzip", **encoded.headers}
        if _origin(url) == self._origin:
            headers["Authorization"] = f"Bearer {self._key}"
        return httpx.Request(
            encoded.operation.method,
            url,
            headers=headers,
            content=encoded.content or None,
            extensions=self.limits(encoded.timeout),
        )

    def limits(self, timeout: float | None = None) -> dict[str, Any]:
        limit = self.timeout if timeout is None else read_seconds(timeout, "timeout")
        return {"timeout": {"connect": limit, "read": limit, "write": limit, "pool": limit}}

    def locate(self, link: str) -> httpx.URL | None:
        """Resolve a link from a reply, unless it is one that cannot be followed safely."""
        return secure_url(self.base_url + link if link.startswith("/") else link)

    def attempt(
        self, operation: Operation, request: httpx.Request, number: int = 1, *, stream: bool = False
    ) -> Flow[httpx.Response | SendFailure]:
        """Send once."""
        try:
            response = yield from send(request, stream=stream)
        except httpx.RequestError as error:
            _log(operation, request, number, type(error).__name__, None)
            return no_reply(operation, error)
        _log(operation, request, number, response.status_code, response)
        return response if response.is_success else error_reply(operation, response, self._key)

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
            reply = yield from queue(
                self.attempt(operation, request, retries.attempt, stream=stream)
            )
            if isinstance(reply, httpx.Response):
                try:
                    return parse(reply)
                except (ValueError, RecursionError):
                    reply = unreadable(operation, reply)
            may_retry = reply.retryable and (resendable or reply.had_no_effect)
            pause = retries.pause(reply.retry_after) if may_retry else None
            if pause is None:
                raise reply.error
            yield Sleep(pause)

    def json(self, call: Call) -> Flow[Any]:
        return self.fetch(call, httpx.Response.json)


def _origin(url: httpx.URL) -> tuple[str, bytes, int | None]:
    return url.scheme, url.raw_host, url.port


def _log(
    operation: Operation,
    request: httpx.Request,
    attempt: int,
    status: int | str,
    response: httpx.Response | None,
) -> None:
    level = logging.DEBUG if is_read(operation.method) else logging.INFO  # polls are many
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
