"""Following one job or run to its end. Nothing here can submit anything."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import Any

import httpx

from ..errors import (
    APIConnectionError,
    APIError,
    ConflictError,
    JobFailedError,
    SumeError,
    WaitTimeoutError,
)
from ..money import to_usd
from ..runtime.call import Call, Operation, dig
from ..session import Session
from ..transport.failures import as_seconds, as_text
from ..transport.flow import Await, Flow, Sleep
from ..transport.retries import backoff
from ..transport.settings import read_seconds
from . import routes
from .handle import JobHandle
from .reading import ENDINGS, find, read_artifacts, read_cost, read_status
from .result import Progress, Result

#: Sume's hints are held to these bounds, in seconds.
SHORTEST_PAUSE, USUAL_PAUSE, LONGEST_PAUSE = 0.05, 2.0, 30.0


class JobPoller:
    def __init__(self, session: Session, handle: JobHandle, timeout: float | None) -> None:
        self._session = session
        self._handle = handle
        self._timeout = None if timeout is None else read_seconds(timeout, "timeout", zero=True)
        self._began = time.monotonic()
        self._failures = 0
        self._fault: SumeError | None = None
        #: When the next poll is due, by the monotonic clock.
        self.due = self._began
        #: What the last poll saw, unless it met a fault.
        self.progress: Progress | None = None

    def poll(self) -> Flow[Result | None]:
        """Look once. Give the result, or `None` if it is not there yet."""
        self.progress = None
        try:
            return (yield from self._poll())
        except SumeError as error:
            error.job_id = self._handle.id
            error.idempotency_key = error.idempotency_key or self._handle.idempotency_key
            raise

    def _poll(self) -> Flow[Result | None]:
        try:
            result, pause = yield from self._look()
        except (APIError, APIConnectionError) as error:
            if isinstance(error, APIError) and not _is_passing(error):
                raise
            self._failures, self._fault = self._failures + 1, error
            asked = error.retry_after if isinstance(error, APIError) else None
            pause = backoff(self._failures) if asked is None else _bounded(asked)
        else:
            if result:
                return result
            self._failures, self._fault = 0, None
        if (left := self._left()) is not None and left <= 0:
            raise WaitTimeoutError(
                f"{self._handle.id} has not ended after {self._timeout:g} s. It goes on and is "
                "still billed, so do not submit it again: call wait() again, or keep "
                "receipt.to_dict() and resume it later."
            ) from self._fault
        self.due = time.monotonic() + (pause if left is None else min(pause, left))
        return None

    def _left(self) -> float | None:
        return None if self._timeout is None else self._began + self._timeout - time.monotonic()

    def _look(self) -> Flow[tuple[Result | None, float]]:
        handle = self._handle
        if not handle.id and handle.is_job:
            raise SumeError(
                "Sume accepted the call and named no job; receipt.raw has its reply. If it makes "
                "one, run `sume-client ledger reconcile` and make the same call again."
            )
        reply, header = yield from self._get(routes.STATUS if handle.is_job else routes.RUN)
        status = read_status(reply)
        position = find(reply, "queue_position")
        self.progress = Progress(
            id=handle.id,
            status=status,
            elapsed_seconds=time.monotonic() - self._began,
            queue_position=position if type(position) is int else None,
        )
        pause = _pause(reply, header)
        if status not in ENDINGS and find(reply, "terminal") is not True:
            return None, pause
        if handle.is_job:
            if status == "completed" and find(reply, "result_ready") is False:
                return None, pause
            reply, _ = yield from self._get(routes.JOB)
        return (yield from self._finish(status, reply)), pause

    def _finish(self, status: str, reply: dict[str, Any]) -> Flow[Result]:
        handle = self._handle
        key = handle.idempotency_key or as_text(find(reply, "idempotency_key"))
        cost = yield from settle(self._session, handle.id, key, status, reply)
        if status in ("failed", "canceled") or (status != "completed" and find(reply, "error")):
            raise _failure(handle.id, key, status, find(reply, "error"))
        artifacts = read_artifacts(reply, is_job=handle.is_job)
        if handle.is_job and status == "completed" and find(reply, "result") is None:
            artifacts = read_artifacts((yield from self._get(routes.RESULT))[0], is_job=True)
        return Result(
            id=handle.id,
            status=status,
            artifacts=artifacts,
            cost_usd=None if cost is None else to_usd(cost),
            idempotency_key=key,
            status_url=handle.status_url,
            raw=dig(reply, "data", "job") or reply,
        )

    def _get(self, route: Operation) -> Flow[tuple[dict[str, Any], str | None]]:
        api, handle, left = self._session.api, self._handle, self._left()
        # A request that hangs must not carry the wait far past its deadline.
        timeout = None if left is None else min(api.timeout, max(left, 2))
        if route is not routes.RUN:
            return api.fetch(Call(route, [handle.id], timeout=timeout), _read, retry=False)
        url = api.locate(handle.status_url or "")
        if url is None:
            raise SumeError(f"The status_url of {handle.id} is not https, so it is not followed.")
        return api.fetch(Call(route, timeout=timeout), _read, url=url, retry=False)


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
    key = handle.idempotency_key or as_text(find(reply, "idempotency_key"))
    yield from settle(session, handle.id, key, "canceled", reply)
    return True


def settle(
    session: Session, job_id: str, key: str | None, status: str, reply: Any
) -> Flow[int | None]:
    """Tell the ledger how a job ended, and give its cost in micros."""
    cost = read_cost(reply)
    if key:
        yield from session.try_record(
            lambda ledger: ledger.settle(key, job_id, status, cost), f"the end of {job_id}"
        )
    return cost


def _read(response: httpx.Response) -> tuple[dict[str, Any], str | None]:
    reply = response.json()
    if not isinstance(reply, dict):
        raise ValueError("not an object")
    return reply, response.headers.get("x-sume-poll-after")


def _pause(reply: dict[str, Any], header: str | None) -> float:
    hints = (
        find(reply, "next_poll_after_seconds"),
        header,
        find(reply, "recommended_poll_interval_seconds"),
    )
    hint = next((hint for hint in map(as_seconds, hints) if hint is not None), USUAL_PAUSE)
    return _bounded(hint)


def _bounded(pause: float) -> float:
    return min(max(pause, SHORTEST_PAUSE), LONGEST_PAUSE)


def _is_passing(error: APIError) -> bool:
    return error.retryable or error.code == "job_not_completed" or (error.status_code or 0) >= 500


def _failure(job_id: str, key: str | None, status: str, error: Any) -> JobFailedError:
    code = as_text(dig(error, "code"))
    reason = as_text(dig(error, "public_reason")) or code or as_text(error)
    said = ": ".join(filter(None, [reason, as_text(dig(error, "message"))])) or "no reason given"
    return JobFailedError(
        f"{job_id} ended as {status} ({said.rstrip('.')}). The same call returns this job again; "
        "only a new take= tries again.",
        status=status,
        code=code,
        reason=reason,
        idempotency_key=key,
        job_id=job_id,
    )
