"""Polls one job or run until it ends. Nothing here can buy anything."""

from __future__ import annotations

import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

import httpx

from ..errors import (
    APIConnectionError,
    ConflictError,
    JobFailedError,
    RateLimitError,
    ServerError,
    SumeError,
    WaitTimeoutError,
)
from ..money import to_usd
from ..runtime.call import Call, Operation, dig
from ..session import Session
from ..transport import routes
from ..transport.api import Api, backoff
from ..transport.flow import Await, Flow, Sleep
from ..transport.settings import as_seconds, as_text, read_json, read_seconds
from .handle import JobHandle
from .result import ENDINGS, Progress, Result, find, read_artifacts, read_cost, read_status

#: Seconds between polls. Sume's hints are kept between the shortest and the longest.
SHORTEST_PAUSE, USUAL_PAUSE, LONGEST_PAUSE = 0.05, 2.0, 30.0


class JobPoller:
    def __init__(self, session: Session, handle: JobHandle, timeout: float | None) -> None:
        self._session = session
        self._handle = handle
        self._timeout = None if timeout is None else read_seconds(timeout, "timeout", zero=True)
        self._began = time.monotonic()
        self._deadline = math.inf if self._timeout is None else self._began + self._timeout
        self._has_polled = self._retry = False
        self._failures, self._pause = 0, 0.0
        #: When the next poll is due, on the monotonic clock.
        self.due = self._began
        #: What the last poll saw, unless it failed.
        self.progress: Progress | None = None
        #: Why the last poll failed, if it can be retried.
        self.last_error: SumeError | None = None
        #: Whether a poll has read the finished job, and whether its final cost is now in the
        #: ledger.
        self.has_ended = self.is_settled = False

    def poll(self) -> Flow[Result | None]:
        """Take one turn of a wait. Give the result, or `None` if there is none yet."""
        allowance, self.progress = self._session.poll_allowance, None
        try:
            # Even a wait that times out before its turn polls once.
            if (yield from allowance.wait_for_turn(self._deadline)) or not self._has_polled:
                self._has_polled = True
                result = yield from self._read_status()
                self._failures, self.last_error = 0, None
                if result:
                    return result
        except SumeError as error:
            if not _is_temporary(error):
                raise
            self._failures, self.last_error = self._failures + 1, error
            asked = error.retry_after
            self._pause = backoff(self._failures) if asked is None else _bounded(asked)
            if isinstance(error, RateLimitError):
                allowance.pause(max(self._pause, asked or 0))
        if time.monotonic() >= self._deadline:
            raise WaitTimeoutError(
                f"{self._handle.id} has not ended after {self._timeout:g} s. It goes on and is "
                "still billed, so do not submit it again: call wait() again, or keep "
                "receipt.to_dict() and resume it later.",
                idempotency_key=self._handle.idempotency_key,
                job_id=self._handle.id,
            ) from self.last_error
        self.due = min(time.monotonic() + self._pause, self._deadline)
        return None

    def look(self) -> Flow[Result | None]:
        """Read the job now, like any other read: an error is retried briefly, and then raised."""
        self._retry = True
        self._session.poll_allowance.take_ticket()
        return self._read_status()

    def _read_status(self) -> Flow[Result | None]:
        handle = self._handle
        reply = yield from self._get(routes.STATUS if handle.is_job else routes.RUN)
        status, position = read_status(reply), find(reply, "queue_position")
        self.progress = Progress(
            id=handle.id,
            status=status,
            elapsed_seconds=time.monotonic() - self._began,
            queue_position=position if type(position) is int else None,
        )
        if status not in ENDINGS and find(reply, "terminal") is not True:
            return None
        if handle.is_job:
            if status == "completed" and find(reply, "result_ready") is False:
                return None
            reply = yield from self._get(routes.JOB)
        return (yield from self._finish(status, reply))

    def _finish(self, status: str, reply: dict[str, Any]) -> Flow[Result]:
        handle = self._handle
        key = handle.idempotency_key or as_text(find(reply, "idempotency_key"))
        cost = read_cost(reply)
        saved = yield from self._session.settle(handle.idempotency_key, handle.id, status, cost)
        self.has_ended, self.is_settled = True, saved and cost is not None
        if status in ("failed", "canceled") or (status != "completed" and find(reply, "error")):
            raise _failure(handle.id, key, status, reply)
        artifacts = read_artifacts(reply, is_job=handle.is_job)
        if handle.is_job and status == "completed" and find(reply, "result") is None:
            artifacts = read_artifacts((yield from self._get(routes.RESULT)), is_job=True)
        return Result(
            id=handle.id,
            status=status,
            artifacts=artifacts,
            cost_usd=None if cost is None else to_usd(cost),
            idempotency_key=key,
            status_url=handle.status_url,
            raw=dig(reply, "data", "job") or reply,
        )

    def _get(self, route: Operation) -> Flow[dict[str, Any]]:
        api, handle = self._session.api, self._handle
        # A request that hangs must not carry the wait far past its deadline.
        timeout = min(api.timeout, max(self._deadline - time.monotonic(), 2))
        if route in (routes.JOB, routes.RESULT):
            self._session.poll_allowance.take_ticket()  # count this read, but do not wait
        try:
            url = _status_url(api, handle)
            call = Call(route, [] if url else [handle.id], timeout=timeout)
            return (yield from api.fetch(call, self._parse, url=url, retry=self._retry))
        except SumeError as error:
            error.job_id, error.idempotency_key = handle.id, handle.idempotency_key
            raise

    def _parse(self, response: httpx.Response) -> dict[str, Any]:
        self._session.poll_allowance.follow(response.headers)
        reply = read_json(response.content)
        if not isinstance(reply, dict):
            raise ValueError("the reply is not a JSON object")
        hints = (
            find(reply, "next_poll_after_seconds"),
            response.headers.get("x-sume-poll-after"),
            find(reply, "recommended_poll_interval_seconds"),
        )
        usable = (hint for hint in map(as_seconds, hints) if hint is not None)
        self._pause = _bounded(next(usable, USUAL_PAUSE))
        return reply


def wait(
    session: Session,
    handle: JobHandle,
    timeout: float | None,
    on_progress: Callable[[Progress], object] | None = None,
) -> Flow[Result]:
    watch = JobPoller(session, handle, timeout)
    while True:
        result = yield from watch.poll()
        if on_progress and watch.progress:
            reported = on_progress(watch.progress)
            if isinstance(reported, Awaitable):
                yield Await(reported)
        if result:
            return result
        yield Sleep(max(watch.due - time.monotonic(), 0))


def cancel(session: Session, handle: JobHandle) -> Flow[bool]:
    if not handle.is_job:
        return False  # no way to cancel a run is known
    try:
        reply = yield from session.api.json(Call(routes.CANCEL, [handle.id]))
    except ConflictError:
        return False
    if read_status(reply) != "canceled" and find(reply, "canceled") is not True:
        return False
    yield from session.settle(handle.idempotency_key, handle.id, "canceled", read_cost(reply))
    return True


def settle_if_ended(session: Session, handle: JobHandle, reply: Any) -> Flow[None]:
    """Record the end of a job, if this read of it shows one."""
    if (status := read_status(reply)) in ENDINGS:
        yield from session.settle(handle.idempotency_key, handle.id, status, read_cost(reply))


def _status_url(api: Api, handle: JobHandle) -> httpx.URL | None:
    """Return where a run is read, or `None` for a job, which has routes of its own."""
    if not handle.id and handle.is_job:
        raise SumeError(
            "Sume accepted the call and named no job, so there is nothing to wait for. "
            "receipt.raw has its reply. If the route does make a job, run `sume-client ledger "
            "reconcile` and make the same call again."
        )
    url = None if handle.is_job else api.resolve_link(handle.status_url or "")
    if url is None and not handle.is_job:
        raise SumeError(f"The status_url of {handle.id} is not https, so it is not followed.")
    return url


def _bounded(pause: float) -> float:
    return min(max(pause, SHORTEST_PAUSE), LONGEST_PAUSE)


def _is_temporary(error: SumeError) -> bool:
    """A job that was paid for is worth more patience than one call gets."""
    return error.retryable or isinstance(error, APIConnectionError | ServerError)


def _failure(job_id: str, key: str | None, status: str, reply: Any) -> JobFailedError:
    error = find(reply, "error")
    if not error and find(reply, "sume_status", "status") == "expired":
        error = "expired"
    code = as_text(dig(error, "code"))
    reason = as_text(dig(error, "public_reason")) or code or as_text(error)
    said = ": ".join(filter(None, [reason, as_text(dig(error, "message"))])) or "no reason given"
    return JobFailedError(
        f"{job_id} ended as {status} ({said.rstrip('.')}). The same call returns this job again; "
        "only a new take=, or retry_failed=True in a batch, tries again.",
        status=status,
        code=code,
        reason=reason,
        idempotency_key=key,
        job_id=job_id,
    )
