"""The faults that a test asks for, and which requests they apply to."""

import json
import random
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from itertools import chain
from typing import Any, Literal, Self, TypedDict, Unpack, get_args

from httpx import ConnectError, ReadTimeout, RemoteProtocolError, Response, TransportError

from .messages import JSON, HttpError, Kind, Request, json_reply
from .settings import Settings

When = Literal["before", "after"]
_DROPPED = RemoteProtocolError("Server disconnected without sending a response.")


class Target(TypedDict, total=False):
    """Keyword arguments that choose the requests that a fault applies to."""

    on: str
    """
    `"submit"` (the default), `"poll"`, `"upload"`, `"download"`, `"any"`, or a path with an
    optional method and wildcards, such as `"GET /v1/jobs/*/result"`.
    """
    times: int
    """How many requests get the fault. The default is one."""
    rate: float
    """Give the fault to this fraction of requests, chosen at random, until `clear` is called."""


@dataclass(frozen=True, kw_only=True)
class Fault:
    when: When = "after"
    """Whether it happens before or after the fake acts on the request."""
    delay: float = 0
    callback: Callable[[Request], object] | None = None
    replacement: Response | HttpError | TransportError | None = None
    """What the caller gets in place of the real reply."""
    change_reply: Callable[[Response], Response] = lambda reply: reply
    provider_failure: HttpError | None = None
    repeats_for_path: bool = False
    """Whether every later request to the same path gets this fault too."""


@dataclass(eq=False)
class _Rule:
    fault: Fault
    on: str = "submit"
    times: int = 1
    rate: float | None = None

    def __post_init__(self) -> None:
        # A misspelled fault would never happen, and the test would pass for the wrong reason.
        if self.fault.when not in get_args(When):
            raise ValueError(f"when={self.fault.when!r} is neither 'before' nor 'after'.")
        if "/" not in self.on and self.on not in ("any", *get_args(Kind)):
            raise ValueError(f"on={self.on!r} is neither a kind of request nor a path.")

    def matches(self, request: Request) -> bool:
        if "/" not in self.on:
            return self.on in ("any", request.kind)
        method, _, pattern = self.on.rpartition(" ")
        return method in ("", request.method) and fnmatchcase(request.path, pattern)


class Faults:
    """
    `fake.faults`. A request gets at most one fault: the oldest one that matches it.

    Every method returns `self`, so `fake.faults.drop().error("unauthorized")` loses the reply to
    one submit and refuses the next.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._rules: list[_Rule] = []
        self._by_path: dict[str, Fault] = {}
        self._random_by_seed = lru_cache(maxsize=1)(random.Random)  # The seed can be set later.

    @property
    def pending(self) -> int:
        """How many queued faults have not happened yet."""
        with self._lock:
            return sum(rule.times for rule in self._rules if rule.rate is None)

    def clear(self) -> Self:
        """Remove all faults, including those with a `rate`."""
        with self._lock:
            self._rules, self._by_path = [], {}
        return self

    def skip(self, **target: Unpack[Target]) -> Self:
        """Answer a request normally, so that the next fault applies to a later request."""
        return self._add(Fault(), target)

    def drop(self, *, when: When = "after", **target: Unpack[Target]) -> Self:
        """Close the connection with no reply."""
        return self._add(Fault(when=when, replacement=_DROPPED), target)

    def unreachable(self, **target: Unpack[Target]) -> Self:
        """Raise `httpx.ConnectError`. Over a real socket, this closes the connection instead."""
        return self._add(
            Fault(when="before", replacement=ConnectError("Connection refused")), target
        )

    def timeout(self, *, when: When = "after", **target: Unpack[Target]) -> Self:
        """Never answer. In process, `httpx.ReadTimeout` is raised at once."""
        return self._add(Fault(when=when, replacement=ReadTimeout("timed out")), target)

    def html(self, status: int = 502, *, when: When = "after", **target: Unpack[Target]) -> Self:
        """Answer with a proxy's error page."""
        page = f"<!DOCTYPE html><html><title>Error {status}</title><h1>Error {status}</h1></html>"
        reply = Response(status, headers={"content-type": "text/html"}, content=page)
        return self._add(Fault(when=when, replacement=reply), target)

    def error(
        self,
        code: str,
        *,
        when: When = "before",
        status: int | None = None,
        retryable: bool | None = None,
        retry_after: float | None = None,
        details: JSON | None = None,
        **target: Unpack[Target],
    ) -> Self:
        """
        Answer with one of Sume's errors. The status and `retryable` follow from `code`.

        `provider_submission_failed` also creates an unpaid failed job, and puts it in `details`.
        """
        refusal = HttpError(
            code, f"Simulated {code}.", details, status or 0, retryable, retry_after
        )
        on_submits = target.get("on", "submit") == "submit" or target["on"].startswith("POST ")
        if code == "provider_submission_failed" and when == "before" and on_submits and not details:
            return self._add(Fault(provider_failure=refusal), target)
        return self._add(Fault(when=when, replacement=refusal), target)

    def redirect(
        self, url: str, status: int = 307, *, when: When = "before", **target: Unpack[Target]
    ) -> Self:
        """Answer with a redirect to `url`."""
        reply = Response(status, headers={"location": url})
        return self._add(Fault(when=when, replacement=reply), target)

    def truncate(self, *, silently: bool = False, **target: Unpack[Target]) -> Self:
        """Send half the body and close. With `silently`, `Content-Length` matches the half."""
        return self._add(Fault(change_reply=partial(_truncated, silently=silently)), target)

    def corrupt(self, **target: Unpack[Target]) -> Self:
        """Change one byte of the body."""
        return self._add(Fault(change_reply=_corrupted), target)

    def rewrite(self, change: Callable[[Any], Any], **target: Unpack[Target]) -> Self:
        """Pass the reply's JSON to `change`, which edits it in place or returns new JSON."""
        return self._add(Fault(change_reply=lambda reply: _rewritten(reply, change)), target)

    def delay(self, seconds: float, *, when: When = "after", **target: Unpack[Target]) -> Self:
        """Answer late. The fake acts on the request even if the caller's timeout comes first."""
        return self._add(Fault(when=when, delay=seconds), target)

    def call(
        self,
        callback: Callable[[Request], object],
        *,
        when: When = "after",
        **target: Unpack[Target],
    ) -> Self:
        """Run `callback(request)` before the reply is sent, for example to cancel the caller."""
        return self._add(Fault(when=when, callback=callback), target)

    def break_upload(self, *, times: int = 1) -> Self:
        """Drop a PUT, and every later PUT to its URL, so that only a fresh URL works."""
        fault = Fault(when="before", replacement=_DROPPED, repeats_for_path=True)
        return self._add(fault, {"on": "upload", "times": times})

    def _add(self, fault: Fault, target: Target) -> Self:
        with self._lock:
            self._rules.append(_Rule(fault, **target))
        return self

    def take_fault(self, request: Request) -> Fault:
        """Remove and return the fault for this request. Only the fake itself calls this."""
        with self._lock:
            fault = self._by_path.get(request.path) or self._take_by_rule(request)
            if fault.repeats_for_path:
                self._by_path[request.path] = fault
            return fault

    def _take_by_rule(self, request: Request) -> Fault:
        matching = [rule for rule in self._rules if rule.times > 0 and rule.matches(request)]
        for rule in matching:
            if rule.rate is None:
                rule.times -= 1
                return rule.fault
        chance = self._random_by_seed(self._settings.seed)
        return next((r.fault for r in matching if r.rate and chance.random() < r.rate), Fault())


def _truncated(reply: Response, *, silently: bool) -> Response:
    half = int(reply.headers.get("content-length", 0)) // 2
    if silently:
        reply.headers["content-length"] = str(half)

    def first_bytes(size: int) -> Iterator[bytes]:
        chunks = reply.iter_bytes()
        while size > 0:
            yield (chunk := next(chunks)[:size])
            size -= len(chunk)
        if not silently:
            raise RemoteProtocolError("peer closed connection without sending complete body")

    return Response(reply.status_code, headers=reply.headers, content=first_bytes(half))


def _corrupted(reply: Response) -> Response:
    rest = reply.iter_bytes()
    first = next(rest, b"")
    changed = bytes(byte ^ 0xFF for byte in first[:1]) + first[1:]
    return Response(reply.status_code, headers=reply.headers, content=chain([changed], rest))


def _rewritten(reply: Response, change: Callable[[Any], Any]) -> Response:
    document = json.loads(reply.read())
    returned = change(document)
    # If `change` edited the document, ignore what it returned. Otherwise
    # `lambda reply: reply.pop(...)` would send only the field that it removed.
    if returned is not None and document == reply.json():
        document = returned
    rewritten = json_reply(reply.status_code, document)
    rewritten.headers.update({**reply.headers, **rewritten.headers})
    return rewritten
