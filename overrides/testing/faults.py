"""What a test wants to go wrong, and to which requests."""

from __future__ import annotations

import random
import threading
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal, Self, TypedDict, Unpack, get_args

from . import damage
from .messages import JSON, Kind, Reply, Request, Silence, redirect_reply
from .refusals import Refusal
from .settings import Settings

When = Literal["before", "after"]


class Target(TypedDict, total=False):
    on: str
    """
    `"submit"` (the default), `"poll"`, `"upload"`, `"download"`, `"any"`, or a path with an
    optional method and wildcards, such as `"GET /v1/jobs/*/result"`.
    """
    times: int
    """How many requests it strikes. The default is one."""
    rate: float
    """Strike this share of requests at random, until `clear`."""


@dataclass(frozen=True, kw_only=True)
class Fault:
    when: When = "after"
    """Whether it strikes before or after the fake acts on the request."""
    delay: float = 0
    callback: Callable[[Request], object] | None = None
    instead: Callable[[], Reply] | Refusal | Silence | None = None
    """What the caller gets in place of the real reply."""
    spoil: Callable[[Reply], Reply] | None = None
    provider_failure: Refusal | None = None
    sticks_to_path: bool = False


@dataclass
class _Order:
    fault: Fault
    on: str
    times: int
    rate: float

    def matches(self, request: Request) -> bool:
        if "/" not in self.on:
            return self.on in ("any", request.kind)
        method, _, pattern = self.on.rpartition(" ")
        return method in ("", request.method) and fnmatchcase(request.path, pattern)


class Faults:
    """
    `fake.faults`. A request meets one fault at most: the oldest that is waiting for it.

    Every method returns `self`, so `fake.faults.drop().error("unauthorized")` loses the reply to
    one submit and refuses the next.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._queued: list[_Order] = []
        self._standing: list[_Order] = []
        self._stuck: dict[str, Fault] = {}
        self._dice: dict[int, random.Random] = {}

    @property
    def pending(self) -> int:
        """How many queued faults have yet to strike."""
        with self._lock:
            return sum(order.times for order in self._queued)

    def clear(self) -> Self:
        with self._lock:
            self._queued, self._standing, self._stuck = [], [], {}
        return self

    def skip(self, **target: Unpack[Target]) -> Self:
        """Let a request through, so that the next fault strikes a later one."""
        return self._add(Fault(), target)

    def drop(self, *, when: When = "after", **target: Unpack[Target]) -> Self:
        """Close the connection with no reply."""
        return self._add(Fault(when=when, instead="dropped"), target)

    def unreachable(self, **target: Unpack[Target]) -> Self:
        """Raise `httpx.ConnectError`. A socket is connected by then, so there it is a drop."""
        return self._add(Fault(when="before", instead="unreachable"), target)

    def timeout(self, *, when: When = "after", **target: Unpack[Target]) -> Self:
        """Never answer. In process, `httpx.ReadTimeout` is raised at once."""
        return self._add(Fault(when=when, instead="timeout"), target)

    def html(self, status: int = 502, *, when: When = "after", **target: Unpack[Target]) -> Self:
        """Answer with a proxy's error page."""
        return self._add(Fault(when=when, instead=lambda: damage.html_page(status)), target)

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

        `provider_submission_failed` also records a failed job, unpaid, and puts it in `details`.
        """
        refusal = Refusal(code, f"Simulated {code}.", details, status, retryable, retry_after)
        on_submits = target.get("on", "submit") == "submit" or target["on"].startswith("POST ")
        if code == "provider_submission_failed" and when == "before" and on_submits and not details:
            return self._add(Fault(provider_failure=refusal), target)
        return self._add(Fault(when=when, instead=refusal), target)

    def redirect(
        self, url: str, status: int = 307, *, when: When = "before", **target: Unpack[Target]
    ) -> Self:
        """Answer with a redirect to `url`."""
        return self._add(Fault(when=when, instead=lambda: redirect_reply(status, url)), target)

    def truncate(self, *, silently: bool = False, **target: Unpack[Target]) -> Self:
        """Send half the body and close; or, `silently`, send half as if it were the whole."""
        return self._add(Fault(spoil=lambda r: damage.truncated(r, silently=silently)), target)

    def corrupt(self, **target: Unpack[Target]) -> Self:
        """Change one byte of the body."""
        return self._add(Fault(spoil=damage.corrupted), target)

    def rewrite(self, change: Callable[[Any], Any], **target: Unpack[Target]) -> Self:
        """Pass the reply's JSON to `change`, which edits it in place or returns another."""
        return self._add(Fault(spoil=lambda reply: damage.rewritten(reply, change)), target)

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
        """Run `callback(request)` before the reply is sent, to kill or cancel the caller, say."""
        return self._add(Fault(when=when, callback=callback), target)

    def break_upload(self, *, times: int = 1) -> Self:
        """Drop a PUT, and every later PUT to its URL, so that only a fresh URL works."""
        fault = Fault(when="before", instead="dropped", sticks_to_path=True)
        return self._add(fault, {"on": "upload", "times": times})

    def _add(self, fault: Fault, target: Target) -> Self:
        # A fault that silently never strikes would let a test pass for the wrong reason.
        if unknown := target.keys() - Target.__optional_keys__:
            raise TypeError(f"Unexpected arguments: {', '.join(sorted(unknown))}.")
        if fault.when not in get_args(When):
            raise ValueError(f"when={fault.when!r} is neither 'before' nor 'after'.")
        order = _Order(
            fault, target.get("on", "submit"), target.get("times", 1), target.get("rate", 0)
        )
        if "/" not in order.on and order.on not in ("any", *get_args(Kind)):
            raise ValueError(f"on={order.on!r} is neither a kind of request nor a path.")
        with self._lock:
            if "rate" in target:
                self._standing.append(order)
            elif order.times > 0:
                self._queued.append(order)
        return self

    def draw(self, request: Request) -> Fault | None:
        """The fault that this request meets, which is then used up. For the fake's own use."""
        with self._lock:
            fault = self._stuck.get(request.path) or self._next(request) or self._by_chance(request)
            if fault is not None and fault.sticks_to_path:
                self._stuck[request.path] = fault
            return fault

    def _next(self, request: Request) -> Fault | None:
        for position, order in enumerate(self._queued):
            if order.matches(request):
                order.times -= 1
                if not order.times:
                    del self._queued[position]
                return order.fault
        return None

    def _by_chance(self, request: Request) -> Fault | None:
        seed = self._settings.seed
        if seed not in self._dice:
            self._dice = {seed: random.Random(seed)}
        for order in self._standing:
            if order.matches(request) and self._dice[seed].random() < order.rate:
                return order.fault
        return None
