"""Signs webhook events as Sume does, and posts them when and how the test asks."""

import hmac
import ipaddress
import json
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, Self, get_args

import httpx

from ..runtime.public import public
from .api import Api
from .jobs import Job
from .media import artifact_views
from .settings import Settings
from .views import error_view

Receiver = Callable[[bytes, dict[str, str]], object]
Order = Literal["oldest_first", "newest_first", "shuffled"]

_MAX_ATTEMPTS = 10
_RETRY_SECONDS = 1
_POST_TIMEOUT_SECONDS = 30
_BACKGROUND_INTERVAL_SECONDS = 0.02


@public("sume_client.testing")
@dataclass(slots=True, kw_only=True)
class WebhookAttempt:
    """One attempt to deliver a webhook event."""

    job_id: str
    body: bytes = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    result: object = None
    """What the callback returned, or the HTTP status that the URL answered with."""
    error: Exception | None = None
    """Why the attempt failed, if it did."""


@dataclass(slots=True)
class _Event:
    job_id: str
    due: float
    failures: int = 0


class WebhookSender:
    """
    `fake.webhooks`. A job that was submitted with a `webhook_url` has one event when it ends.

    Nothing is posted until you call `deliver` or `post`, or enter `running`. Each call of `repeat`,
    `delay`, `drop` or `skip` applies to the next event in line, and returns `self`.
    """

    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self._settings = settings
        self._receiver: Receiver | str | None = None
        self._plans: deque[list[float]] = deque()  # For each event, the delay of each copy.
        self._queue: list[_Event] = []
        self.attempts: list[WebhookAttempt] = []

    def send_to(self, receiver: Receiver | str) -> Self:
        """
        Send all events to `receiver(body, headers)` or to a loopback URL.

        Without this, an event goes to its job's `webhook_url`, which must then be on loopback.
        """
        self._receiver = receiver if callable(receiver) else _require_loopback(receiver)
        return self

    def repeat(self, copies: int, *, times: int = 1) -> Self:
        """Deliver the next event `copies` times in all. `times` is the number of events."""
        return self._plan([0] * copies, times)

    def delay(self, seconds: float, *, times: int = 1) -> Self:
        """Hold the next event until `seconds` after its job ended, by the fake's clock."""
        return self._plan([seconds], times)

    def drop(self, *, times: int = 1) -> Self:
        """Never deliver the next event."""
        return self._plan([], times)

    def skip(self, *, times: int = 1) -> Self:
        """Deliver the next event normally, so that a later call applies to a later event."""
        return self._plan([0], times)

    def deliver(self, order: Order = "oldest_first") -> list[WebhookAttempt]:
        """
        Post every event that is due, one by one in this thread, and return the attempts.

        A failed event is due again a second later, up to ten attempts in all. If a callback raises
        an exception, the other events are still posted and then the exception is raised here.
        """
        attempts = []
        for event in self._take_due(order):
            attempts.append(attempt := self._attempt(event.job_id))
            if attempt.error is not None and event.failures + 1 < _MAX_ATTEMPTS:
                with self._api.locked():
                    due = self._api.jobs.now() + _RETRY_SECONDS
                    self._queue.append(_Event(event.job_id, due, event.failures + 1))
        for attempt in attempts:
            self._raise_unless_http_error(attempt)
        return attempts

    def post(self, job_id: str) -> WebhookAttempt:
        """Post one extra copy of an ended job's event now. Several threads can call it at once."""
        attempt = self._attempt(job_id)
        self._raise_unless_http_error(attempt)
        return attempt

    @contextmanager
    def running(self, order: Order = "oldest_first") -> Iterator[None]:
        """Call `deliver` from a background thread. Its first error is raised after the block."""
        stop = threading.Event()
        errors: list[Exception] = []

        def keep_delivering() -> None:
            while not stop.wait(_BACKGROUND_INTERVAL_SECONDS):
                try:
                    self.deliver(order)
                except Exception as error:
                    errors.append(error)

        thread = threading.Thread(target=keep_delivering, name="fake-sume-webhooks", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
        if errors:
            raise errors[0]

    def _plan(self, delays: list[float], times: int) -> Self:
        self._plans.extend([delays] * times)
        return self

    def _take_due(self, order: Order) -> list[_Event]:
        if order not in get_args(Order):
            raise ValueError(f"order={order!r} is not one of {', '.join(get_args(Order))}.")
        with self._api.locked():
            while self._api.jobs.unannounced:
                job, ended_at = self._api.jobs.unannounced.popleft()
                posts = self._settings.runs_post_webhooks or not job.route.is_run
                if posts and "webhook_url" in job.charge.body:
                    delays = self._plans.popleft() if self._plans else [0]
                    self._queue += [_Event(job.id, ended_at + delay) for delay in delays]
            now = self._api.jobs.now()
            due = sorted((each for each in self._queue if each.due <= now), key=lambda e: e.due)
            self._queue = [each for each in self._queue if each.due > now]
        if order == "newest_first":
            due.reverse()
        elif order == "shuffled":
            random.Random(self._settings.seed).shuffle(due)
        return due

    def _attempt(self, job_id: str) -> WebhookAttempt:
        with self._api.locked():
            job = self._api.jobs.by_id[job_id]
            body = event_body(job)
        signature = sign_webhook(body, self._settings.webhook_secret)
        headers = {"content-type": "application/json", **signature}
        attempt = WebhookAttempt(job_id=job_id, body=body, headers=headers)
        receiver = self._receiver or job.charge.body.get("webhook_url", "")
        try:
            if callable(receiver):
                attempt.result = receiver(body, dict(headers))
            else:
                _post(_require_loopback(receiver), attempt)
        except Exception as error:
            attempt.error = error
        self.attempts.append(attempt)
        return attempt

    def _raise_unless_http_error(self, attempt: WebhookAttempt) -> None:
        # A server that is down is part of the simulation. Anything else is a bug in the test.
        is_http = not callable(self._receiver) and isinstance(attempt.error, httpx.HTTPError)
        if attempt.error is not None and not is_http:
            raise attempt.error


def _post(url: str, attempt: WebhookAttempt) -> None:
    # No proxy and no redirect, because either could take the event off this machine.
    # Certificates are not checked, because a server on loopback signs its own.
    with httpx.Client(trust_env=False, verify=False, timeout=_POST_TIMEOUT_SECONDS) as http:
        response = http.post(url, content=attempt.body, headers=attempt.headers)
    attempt.result = response.status_code
    response.raise_for_status()


def _require_loopback(url: str) -> str:
    try:
        parts = httpx.URL(url)
        on_loopback = parts.host == "localhost" or ipaddress.ip_address(parts.host).is_loopback
        if on_loopback and parts.scheme in ("http", "https"):
            return url
    except (ValueError, httpx.InvalidURL):
        pass
    raise ValueError(
        f"The fake posts webhooks only to this machine, and {url!r} is not a loopback URL. "
        "Call fake.webhooks.send_to() with a function, or a URL such as http://127.0.0.1:8000/hook."
    )


@public("sume_client.testing")
def sign_webhook(
    body: bytes | str, secret: str | Sequence[str], timestamp: float | None = None
) -> dict[str, str]:
    """
    The headers that Sume would send with `body`.

    Several secrets give several signatures, as during a rotation. `timestamp` is Unix time, and
    now by default.
    """
    seconds = str(int(time.time() if timestamp is None else timestamp))
    signed = f"{seconds}.".encode() + (body.encode() if isinstance(body, str) else body)
    signatures = (
        f"sume-v1={hmac.new(each.encode(), signed, 'sha256').hexdigest()}"
        for each in ([secret] if isinstance(secret, str) else secret)
    )
    return {"x-sume-webhook-timestamp": seconds, "x-sume-webhook-signature": ",".join(signatures)}


def event_body(job: Job) -> bytes:
    if not job.terminal:
        raise ValueError(f"{job.id} is {job.status}. Only a job that has ended has an event.")
    event = {
        "event": "job.failed" if job.status == "expired" else f"job.{job.status}",
        "request_id": job.id,
        "job_id": job.id,
        "status": "OK" if job.status == "completed" else "ERROR",
        "payload": {"artifacts": artifact_views(job, job.media_origin)},
    }
    error = error_view(job)
    return json.dumps(event if error is None else {**event, "error": error}).encode()
