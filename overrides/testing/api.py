"""Holds the fake's state, and answers every request but submits and those to the media host."""

from __future__ import annotations

import itertools
import math
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import get_args

from . import views
from .catalog import ESTIMATE, Catalog
from .jobs import Caller, Job, Jobs, Status
from .media import Media
from .messages import JSON, HttpError, Kind, Reply, Request, data_reply, invalid, json_reply
from .settings import Settings, micros
from .submits import Submits

_POLL = re.compile(r"/v1/(?:jobs|runs|agent/runs|agent/completions)/([^/]+)(?:/\w+)?")
_CANCEL = re.compile(r"/v1/jobs/([^/]+)/cancel")
_NO_RESULT = {"failed": "job_failed", "expired": "job_failed", "canceled": "job_canceled"}


@dataclass(slots=True)
class _RateWindow:
    """It starts with the first request after the previous window has ended."""

    ends_at: float
    count: int = 0


class Api:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._request_numbers = itertools.count(1)
        self._windows: dict[tuple[str, bool], _RateWindow] = {}
        self._settled_views: dict[tuple[str, str], JSON] = {}
        self.callers: dict[str, Caller] = {}
        self.catalog = Catalog(settings)
        self.jobs = Jobs(settings)
        self.clock = self.jobs.clock
        self.media = Media(settings, self.jobs)
        self.submits = Submits(settings, self.catalog, self.jobs, self.media)
        self.requests: list[Request] = []
        self.rate_limited: list[Request] = []

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Take the lock that guards all state, and bring every job up to the current time."""
        with self._lock:
            self.jobs.run_due_steps()
            yield

    def kind_of(self, request: Request) -> Kind:
        if request.is_for_media_host:
            return "upload" if request.method == "PUT" else "download"
        if request.method == "POST" and request.path in self.catalog.routes:
            return "submit"
        return "poll" if request.method == "GET" and _POLL.fullmatch(request.path) else "other"

    def count_request(self, request: Request) -> tuple[dict[str, str], HttpError | None]:
        """Count a request. Returns its `ratelimit-*` headers, and a 429 if it is over the limit."""
        settings, is_read = self._settings, request.method in ("GET", "HEAD")
        limit = settings.read_limit if is_read else settings.write_limit
        if limit is None or request.is_for_media_host:
            return {}, None

        # All requests without a key share one allowance, as they do from one IP address.
        has_key = settings.estimates_use_write_limit or request.path != "/v1/open/estimate"
        owner = (request.api_key or "") if has_key else ""
        with self._lock:
            now = self.clock.now()
            window = self._windows.get((owner, is_read))
            if window is None or now >= window.ends_at:
                window = _RateWindow(now + settings.rate_window_seconds)
                self._windows[owner, is_read] = window
            count = window.count = window.count + 1

        # Rounded first, so that a floating-point error does not turn 60 seconds into 61.
        reset = math.ceil(round(window.ends_at - now, 3))
        headers = {
            "ratelimit-limit": str(limit),
            "ratelimit-remaining": str(max(limit - count, 0)),
            "ratelimit-reset": str(reset),
        }
        if count <= limit:
            return headers, None
        self.rate_limited.append(request)
        return headers, HttpError("rate_limited", "Too many requests.", retry_after=reset)

    def handle(
        self,
        request: Request,
        refusal: HttpError | None = None,
        provider_failure: HttpError | None = None,
    ) -> Reply:
        """Act on a request and answer it. With a `refusal`, only answer with that."""
        with self.locked():
            if request.is_for_media_host and refusal is None:
                return self.media.handle(request)
            request_id = f"req_{next(self._request_numbers):032x}"
            try:
                if refusal is not None:
                    raise self._with_details(refusal, request)
                reply = self._route(request, provider_failure)
            except HttpError as error:
                reply = error.reply(request_id, self._settings.retry_after_seconds)
        reply.headers["x-sume-request-id"] = request_id
        return reply

    def _with_details(self, refusal: HttpError, request: Request) -> HttpError:
        """A copy of a simulated error, with the details that Sume would add."""
        details = refusal.details
        if refusal.code == "queue_full" and details is None:
            full = {"queue_capacity_remaining": 0, "wave_size_hint": 0}
            limits = self.jobs.limits(self._authenticate(request).workspace)
            details = {"generation_limits": limits | full}
        return replace(refusal, details=details)

    def _route(self, request: Request, provider_failure: HttpError | None) -> Reply:
        match request.method, request.path:
            case "GET", "/v1/health":
                return json_reply(200, {"status": "ok"})
            case "GET", "/v1/open/catalog":
                return data_reply({"currency": "USD", "models": self.catalog.rows()})
            case "POST", "/v1/open/estimate" if request.api_key is None:
                return self._estimate(request)

        caller = self._authenticate(request)
        match request.method, request.path:
            case "POST", path if path in self.catalog.routes:
                return self.submits.submit(caller, request, provider_failure)
            case "GET", path if poll := _POLL.fullmatch(path):
                return self._poll(caller, request, poll[1])
            case "POST", path if cancel := _CANCEL.fullmatch(path):
                return self._cancel(caller, request, cancel[1])
            case "GET", "/v1/jobs":
                return self._list_jobs(caller, request)
            case "POST", "/v1/open/estimate":
                return self._estimate(request)
            case "POST", "/v1/files/generate-upload-url":
                return self.media.issue_upload_url(request)
            case "GET", "/v1/open/balance" | "/v1/balance" | "/v1/me":
                return _account(caller, request.path)
        raise HttpError("not_found", f"No route {request.method} {request.path}.")

    def _estimate(self, request: Request) -> Reply:
        body = ESTIMATE.read(request)
        fields = body.get("input", {})
        # Sume reads a source video to price a model by its length.
        self.media.check_uploads_readable({"video_url": fields.get("video_url")})
        return data_reply(self.catalog.estimate(body["model"], fields))

    def _authenticate(self, request: Request) -> Caller:
        authorization = request.headers.get("authorization")
        api_key = request.headers.get("x-api-key")
        if authorization is None and api_key is None:
            raise _unauthorized("Missing API key. Send x-api-key or Authorization: Bearer.")
        if authorization is not None:
            if api_key is not None:
                raise _unauthorized("Send x-api-key or Authorization: Bearer, not both.")
            scheme, _, token = authorization.partition(" ")
            api_key = token if scheme.lower() == "bearer" else None
        if api_key is None or api_key not in self.callers:
            raise _unauthorized("Invalid API key.")
        return self.callers[api_key]

    def _poll(self, caller: Caller, request: Request, job_id: str) -> Reply:
        """Answer a GET about one job or run."""
        as_job = request.path.startswith("/v1/jobs/")
        job = self._find(caller, job_id, as_job=as_job)
        try:
            reply = self._read(job, request) if as_job else self._read_run(job, request)
        finally:
            self.jobs.count_poll(job)  # An early `/result` request also counts as a poll.
        if not job.terminal:
            reply.headers["x-sume-poll-after"] = f"{self._settings.poll_after_seconds:g}"
        return reply

    def _cancel(self, caller: Caller, request: Request, job_id: str) -> Reply:
        job = self._find(caller, job_id)
        repeated = job.status == "canceled"
        if job.status == "queued":
            self.jobs.cancel(job)
        elif job.status == "processing":
            raise HttpError("job_generation_already_started", "The job has started and is billed.")
        elif not repeated:
            raise HttpError("job_not_cancelable", f"The job is {job.status}.")
        return data_reply(
            {
                **_summary(job),
                "canceled": True,
                "idempotency_hit": repeated,
                "job": views.job_view(job, request),
            }
        )

    def _list_jobs(self, caller: Caller, request: Request) -> Reply:
        query, limit = request.query, _limit(request)
        if query.get("status", "queued") not in get_args(Status):
            raise invalid({"status": f"must be one of {', '.join(get_args(Status))}"})
        listed = caller.workspace.listed
        end = len(listed)
        if "starting_after" in query:
            last = self.jobs.by_id.get(query["starting_after"])
            if last is None or last.position is None or last.workspace != caller.workspace:
                raise invalid({"starting_after": "is not a cursor of this list"})
            end = last.position
        newest_first = (listed[position] for position in reversed(range(end)))
        matches = (
            job
            for job in newest_first
            if self._can_see(caller, job)
            and query.get("status", job.status) == job.status
            and query.get("type", job.type) == job.type
        )
        found = list(itertools.islice(matches, limit + 1))
        data: JSON = {"jobs": [self._list_item(job, request) for job in found[:limit]]}
        if len(found) > limit:
            data["next_cursor"] = found[limit - 1].id
        return data_reply(data)

    def _list_item(self, job: Job, request: Request) -> JSON:
        # A client that searches for a lost job reads the whole list. Settled jobs never change.
        key = job.id, request.media_origin
        view = self._settled_views.get(key) or views.job_view(job, request)
        if job.settled:
            self._settled_views[key] = view
        return view

    def _read_run(self, run: Job, request: Request) -> Reply:
        path = views.STATUS_PATHS[self._settings.run_shape].format(id=run.id)
        if not run.is_run or request.path != path:
            raise _not_found()
        return json_reply(200, views.run_status(run, request, self._settings))

    def _read(self, job: Job, request: Request) -> Reply:
        match request.path.removeprefix(f"/v1/jobs/{job.id}"):
            case "":
                return data_reply({"job": views.job_view(job, request)})
            case "/status":
                return data_reply(views.status_view(job, request, self._settings))
            case "/events":
                events = views.events_view(job)[: _limit(request)]
                return data_reply({"job_id": job.id, "events": events})
            case "/result" if job.status == "completed":
                optional = views.optional_job(job, request, self._settings)
                result = views.result_view(job, request)
                return data_reply({**_summary(job), "result": result, **optional})
            case "/result":
                code = _NO_RESULT.get(job.status, "job_not_completed")
                raise HttpError(code, f"The job is {job.status}.", _summary(job))
        raise _not_found()

    def _can_see(self, caller: Caller, job: Job) -> bool:
        if job.forgotten or job.workspace is not caller.workspace:
            return False
        return job.caller is caller or self._settings.jobs_visible_to == "workspace"

    def _find(self, caller: Caller, job_id: str, *, as_job: bool = True) -> Job:
        job = self.jobs.by_id.get(job_id)
        if job is None or not self._can_see(caller, job):
            raise _not_found()
        # The job routes know a run only with `runs_in_job_list` or `run_shape="job"`.
        if as_job and job.position is None and self._settings.run_shape != "job":
            raise _not_found()
        return job


def _account(caller: Caller, path: str) -> Reply:
    balance = caller.workspace.balance
    if path == "/v1/open/balance":
        return data_reply({"balance": float(balance), "balance_usd_micros": micros(balance)})
    if caller.dashboard:
        raise HttpError("open_key_route_not_allowed", "A dashboard key cannot use this route.")
    if path == "/v1/balance":
        return data_reply({"balance": {"available_usd": float(balance)}})
    return data_reply({"account": {"workspace_id": caller.workspace.name}})


def _summary(job: Job) -> JSON:
    return {"job_id": job.id, "status": job.status}


def _limit(request: Request) -> int:
    text = request.query.get("limit", "20")
    if not (text.isdecimal() and 1 <= int(text) <= 100):
        raise invalid({"limit": "must be a whole number from 1 to 100"})
    return int(text)


def _not_found() -> HttpError:
    return HttpError("not_found", "No such job.")


def _unauthorized(message: str) -> HttpError:
    return HttpError("unauthorized", message, public_reason="authentication_required")
