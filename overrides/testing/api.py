"""Sume's API: it holds the fake's state, and answers each request."""

import itertools
import json
import math
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import get_args

from httpx import Response

from . import views
from .catalog import CAP, REMIX_MODEL, Catalog, EstimateBody, PaidRoute, read_body
from .faults import Faults
from .jobs import Caller, Charge, Job, Jobs, Status
from .media import Media
from .messages import JSON, HttpError, Kind, Request, data_reply, invalid, json_reply
from .settings import Settings, dollars, micros, rounded_up

_POLL = re.compile(r"/v1/(?:jobs|runs|agent/runs|agent/completions)/([^/]+)(?:/\w+)?")
_CANCEL = re.compile(r"/v1/jobs/([^/]+)/cancel")
_VALID_KEY = re.compile(r"[\x20-\x7e]{1,255}")

ScopedKey = tuple[str, ...]
"""The workspace, the scope (see `key_scope`) and the key."""


class StillInFlight(Exception):
    """The first request with this key has not been answered yet. Try again shortly."""


@dataclass(slots=True)
class _KeyRecord:
    request: Request
    outcome: Job | HttpError
    since: float
    waiting: set[Request] = field(default_factory=set)
    """The duplicates that arrived while `request` was in flight."""


class Api:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._request_numbers = itertools.count(1)
        #: When each allowance's window ends, and how many requests it has had.
        self._rate_windows: dict[tuple[str, bool], tuple[float, int]] = {}
        self._settled_views: dict[tuple[str, str], JSON] = {}
        self.callers: dict[str, Caller] = {}
        self.catalog = Catalog(settings)
        self.faults = Faults(settings)
        self.jobs = Jobs(settings)
        self.media = Media(settings, self.jobs)
        self.keys: dict[ScopedKey, _KeyRecord] = {}
        self.charges: list[Charge] = []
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
            now = self.jobs.now()
            ends_at, count = self._rate_windows.get((owner, is_read), (now, 0))
            if now >= ends_at:  # A window starts with the first request after the previous one.
                ends_at, count = now + settings.rate_window_seconds, 0
            count += 1
            self._rate_windows[owner, is_read] = ends_at, count

        # Rounded first, so that a floating-point error does not turn 60 seconds into 61.
        reset = math.ceil(round(ends_at - now, 3))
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
    ) -> Response:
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

    def _route(self, request: Request, provider_failure: HttpError | None) -> Response:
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
                return self._submit(caller, request, provider_failure)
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

    def _estimate(self, request: Request) -> Response:
        body = read_body(EstimateBody, request)
        fields = body.get("input", {})
        # Sume reads a source video to price a model by its length.
        self.media.check_uploads_readable({"video_url": fields.get("video_url")})
        return data_reply(self.catalog.estimate(body["model"], fields))

    def _authenticate(self, request: Request) -> Caller:
        sent = request.headers.keys() & {"authorization", "x-api-key"}
        if not sent:
            raise HttpError(
                "unauthorized", "Missing API key. Send x-api-key or Authorization: Bearer."
            )
        if len(sent) > 1:
            raise HttpError("unauthorized", "Send x-api-key or Authorization: Bearer, not both.")
        is_bearer = request.headers.get("authorization", "bearer ").lower().startswith("bearer ")
        if not is_bearer or request.api_key not in self.callers:
            raise HttpError("unauthorized", "Invalid API key.")
        return self.callers[request.api_key]

    # Submits. Every charge is created here.

    def _submit(
        self, caller: Caller, request: Request, provider_failure: HttpError | None
    ) -> Response:
        route = self.catalog.routes[request.path]
        body = read_body(route.shape, request)
        if route.remix_mode and not body.keys() & {"image_urls", "preset_id"}:
            raise invalid({"image_urls": "or preset_id is required"})
        key = self._scoped_key(caller, request) if route.honours_keys else None
        if key in self.keys and (first := self._replay(self.keys[key], request)):
            return self._receipt(first, request, hit=True)

        self.media.check_uploads_readable(body)
        job = self._new_job(route, caller, request, body)

        def remember(outcome: Job | HttpError) -> None:
            if key is not None:
                self.keys[key] = _KeyRecord(request, outcome, job.created_at)

        try:
            caller.check_funds(job.reserved, job.created_at)
        except HttpError as refusal:
            remember(replace(refusal))
            raise
        limits = self.jobs.limits(caller.workspace)
        if not limits["queue_capacity_remaining"]:
            raise HttpError("queue_full", "The queue is full.", {"generation_limits": limits})

        self.jobs.by_id[job.id] = job
        caller.pay(job.reserved)
        if provider_failure is not None:  # The job is listed as failed, and nothing is charged.
            job.error = provider_failure
            self.jobs.end(job, "failed", job.created_at)
            if not provider_failure.retryable:  # A retryable refusal frees the key.
                remember(job)
            raise replace(provider_failure, details={"job": views.job_view(job, request)})
        self.jobs.enqueue(job)
        self.charges.append(job.charge)
        remember(job)
        return self._receipt(job, request, hit=False)

    def _new_job(self, route: PaidRoute, caller: Caller, request: Request, body: JSON) -> Job:
        model = route.catalog_id or str(body.get("model", "fake"))
        cap, run_cost = dollars(body.get(CAP, "Infinity")), self._settings.run_cost_usd
        reserved = cap if route.is_run else min(cap, self.catalog.price(route, model, body))
        cost = min(cap, dollars(run_cost)) if route.is_run and run_cost is not None else reserved
        prefix = "run" if route.is_run else "job"
        charge = Charge(
            id=f"{prefix}_00000000-0000-4000-8000-{len(self.jobs.by_id) + 1:012}",
            path=request.path,
            idempotency_key=request.idempotency_key,
            body=body,
            usd=rounded_up(reserved),
            workspace=caller.workspace.name,
        )
        return Job(
            id=charge.id,
            caller=caller,
            charge=charge,
            model=REMIX_MODEL if route.remix_mode else model,
            route=route,
            artifact_bytes=self._settings.artifact_bytes,
            media_origin=request.media_origin,
            reserved=charge.usd,
            cost=rounded_up(cost),
            created_at=self.jobs.now(),
            listed=not route.is_run or self._settings.runs_in_job_list,
        )

    def _receipt(self, job: Job, request: Request, *, hit: bool) -> Response:
        if job.charge.body.get("mode") == "sync":
            self.jobs.run_due_steps()
        return views.receipt(job, request, self._settings, self.jobs.limits(job.workspace), hit=hit)

    # Idempotency keys

    def _scoped_key(self, caller: Caller, request: Request) -> ScopedKey | None:
        key = request.idempotency_key
        if key is None:
            return None
        if not _VALID_KEY.fullmatch(key):
            raise invalid({"Idempotency-Key": "must be 1 to 255 printable ASCII characters"})
        scopes = {"workspace": "", "api_key": caller.api_key, "route": request.path}
        return caller.workspace.name, scopes[self._settings.key_scope], key

    def _replay(self, record: _KeyRecord, request: Request) -> Job | None:
        """Return the job that the key already bought, if any. Raise if the key is refused."""
        if record.request.in_flight:
            code = self._settings.duplicate_in_flight
            if code == "wait":
                record.waiting.add(request)
                raise StillInFlight
            if code == "idempotency_conflict" and self._settings.conflict_names == "everything":
                raise self._conflict(record.outcome, request)
            raise HttpError(code, "This key is still being processed.")
        if self._has_expired(record, request):
            return None
        if self._fingerprint(record.request) != self._fingerprint(request):
            raise self._conflict(record.outcome, request)
        if isinstance(record.outcome, HttpError):
            raise replace(record.outcome)
        return record.outcome

    def _has_expired(self, record: _KeyRecord, request: Request) -> bool:
        # The key does not expire for a duplicate that has waited: it was recognised on arrival.
        lifetime = None if request in record.waiting else self._settings.key_lifetime_seconds
        if lifetime is not None and self.jobs.now() - record.since >= lifetime:
            return True
        if isinstance(record.outcome, HttpError):
            return not self._settings.refusal_keeps_key
        return record.outcome.status == "failed" and not self._settings.failed_job_keeps_key

    def _conflict(self, first: Job | HttpError, request: Request) -> HttpError:
        refusal = HttpError("idempotency_conflict", "This key was used with another request.")
        names = self._settings.conflict_names
        if isinstance(first, HttpError) or names == "nothing":
            return refusal
        if names == "everything" or not first.route.is_run:
            refusal.details = views.conflict_view(first, request, self._settings)
        return refusal

    def _fingerprint(self, request: Request) -> str:
        number = float if self._settings.compare_numbers_by_value else int
        body = json.loads(request.body, parse_int=number)
        return json.dumps([request.path, body], sort_keys=True)

    # Jobs and runs

    def _poll(self, caller: Caller, request: Request, job_id: str) -> Response:
        job = self._find(caller, request, job_id)
        try:
            reply = views.poll(job, request, self._settings)
        finally:
            self.jobs.count_poll(job)  # An early `/result` request also counts as a poll.
        if not job.terminal:
            reply.headers["x-sume-poll-after"] = f"{self._settings.poll_after_seconds:g}"
        return reply

    def _cancel(self, caller: Caller, request: Request, job_id: str) -> Response:
        job = self._find(caller, request, job_id)
        repeated = job.status == "canceled"
        if job.status == "queued":
            self.jobs.end(job, "canceled", self.jobs.now())
        elif job.status == "processing":
            raise HttpError("job_generation_already_started", "The job has started and is billed.")
        elif not repeated:
            raise HttpError("job_not_cancelable", f"The job is {job.status}.")
        outcome = {"status": job.status, "canceled": True, "idempotency_hit": repeated}
        return data_reply({"job_id": job.id, **outcome, "job": views.job_view(job, request)})

    def _list_jobs(self, caller: Caller, request: Request) -> Response:
        query, limit = request.query, views.limit(request)
        if query.get("status", "queued") not in get_args(Status):
            raise invalid({"status": f"must be one of {', '.join(get_args(Status))}"})
        jobs = reversed(self.jobs.by_id.values())
        listed = (job for job in jobs if job.listed and job.workspace is caller.workspace)
        # Looking for the cursor uses up the jobs before it.
        if "starting_after" in query and query["starting_after"] not in (job.id for job in listed):
            raise invalid({"starting_after": "is not a cursor of this list"})
        matches = (
            job
            for job in listed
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

    def _can_see(self, caller: Caller, job: Job) -> bool:
        if job.forgotten or job.workspace is not caller.workspace:
            return False
        return job.caller is caller or self._settings.jobs_visible_to == "workspace"

    def _find(self, caller: Caller, request: Request, job_id: str) -> Job:
        job = self.jobs.by_id.get(job_id)
        if job is None or not self._can_see(caller, job) or not self._is_served(job, request):
            raise HttpError("not_found", "No such job.")
        return job

    def _is_served(self, job: Job, request: Request) -> bool:
        if request.path.startswith("/v1/jobs/"):
            # The job routes know a run only with `runs_in_job_list` or `run_shape="job"`.
            return job.listed or self._settings.run_shape == "job"
        status_url = views.status_url(job, request, self._settings)
        return job.route.is_run and request.origin + request.path == status_url


def _account(caller: Caller, path: str) -> Response:
    balance = caller.workspace.balance
    if path == "/v1/open/balance":
        return data_reply({"balance": float(balance), "balance_usd_micros": micros(balance)})
    if caller.dashboard:
        raise HttpError("open_key_route_not_allowed", "A dashboard key cannot use this route.")
    if path == "/v1/balance":
        return data_reply({"balance": {"available_usd": float(balance)}})
    return data_reply({"account": {"workspace_id": caller.workspace.name}})
