"""Holds the fake's state, and routes each request to the code that answers it."""

from __future__ import annotations

import itertools
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from . import bodies
from .accounts import Accounts, Caller
from .clock import Clock
from .job_routes import JobRoutes
from .jobs import Jobs
from .media import Media
from .messages import Kind, Reply, Request, data_reply, json_reply
from .prices import PriceList, micros
from .rate_limits import RateLimits
from .refusals import HttpError
from .settings import Settings
from .submits import Submits

_POLL = re.compile(r"/v1/(?:jobs|runs|agent/runs|agent/completions)/([^/]+)(?:/\w+)?")
_CANCEL = re.compile(r"/v1/jobs/([^/]+)/cancel")


class Api:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._request_numbers = itertools.count(1)
        self.prices = PriceList(settings)
        self.clock = Clock()
        self.accounts = Accounts(settings)
        self.rate_limits = RateLimits(settings, self.clock)
        self.jobs = Jobs(settings, self.clock)
        self.media = Media(settings, self.clock, self.jobs.by_id)
        self.submits = Submits(settings, self.clock, self.jobs, self.media, self.prices)
        self._job_routes = JobRoutes(settings, self.jobs)
        self.requests: list[Request] = []

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Take the lock that guards all state, and bring every job up to the current time."""
        with self._lock:
            self.jobs.run_due_steps()
            yield

    def kind_of(self, request: Request) -> Kind:
        if request.is_for_media_host:
            return "upload" if request.method == "PUT" else "download"
        if request.method == "POST" and request.path in self.submits.routes:
            return "submit"
        return "poll" if request.method == "GET" and _POLL.fullmatch(request.path) else "other"

    def count_request(self, request: Request) -> tuple[dict[str, str], HttpError | None]:
        with self._lock:
            return self.rate_limits.count(request)

    def handle(self, request: Request, provider_failure: HttpError | None = None) -> Reply:
        with self.locked():
            if request.is_for_media_host:
                return self.media.handle(request)
            request_id = self._request_id()
            try:
                reply = self._route(request, provider_failure)
            except HttpError as refusal:
                reply = refusal.reply(request_id, self._settings.retry_after_seconds)
        reply.headers["x-sume-request-id"] = request_id
        return reply

    def refuse(self, request: Request, refusal: HttpError) -> Reply:
        """Answer with the given error, and add the details that Sume would add."""
        with self.locked():
            request_id = self._request_id()
            if refusal.code == "queue_full" and refusal.details is None:
                refusal = self._with_limits(request, refusal)
        reply = refusal.reply(request_id, self._settings.retry_after_seconds)
        reply.headers["x-sume-request-id"] = request_id
        return reply

    def mark_answered(self, request: Request) -> None:
        with self._lock:
            self.submits.keys.mark_answered(request)

    def _request_id(self) -> str:
        return f"req_{next(self._request_numbers):032x}"

    def _with_limits(self, request: Request, refusal: HttpError) -> HttpError:
        try:
            workspace = self.accounts.authenticate(request).workspace
        except HttpError as unauthorized:
            return unauthorized
        limits = self.jobs.limits(workspace) | {"queue_capacity_remaining": 0, "wave_size_hint": 0}
        return replace(refusal, details={"generation_limits": limits})

    def _route(self, request: Request, provider_failure: HttpError | None) -> Reply:
        match request.method, request.path:
            case "GET", "/v1/health":
                return json_reply(200, {"status": "ok"})
            case "GET", "/v1/open/catalog":
                return data_reply(self.prices.catalog())
            case "POST", "/v1/open/estimate" if request.api_key is None:
                return self._estimate(request)

        caller = self.accounts.authenticate(request)
        match request.method, request.path:
            case "POST", path if path in self.submits.routes:
                return self.submits.submit(caller, request, provider_failure)
            case "GET", path if poll := _POLL.fullmatch(path):
                return self._job_routes.poll(caller, request, poll[1])
            case "POST", path if cancel := _CANCEL.fullmatch(path):
                return self._job_routes.cancel(caller, request, cancel[1])
            case "GET", "/v1/jobs":
                return self._job_routes.list_jobs(caller, request)
            case "POST", "/v1/open/estimate":
                return self._estimate(request)
            case "POST", "/v1/files/generate-upload-url":
                return self.media.issue_upload_url(request)
            case "GET", "/v1/open/balance" | "/v1/balance" | "/v1/me":
                return _account(caller, request.path)
        raise HttpError("not_found", f"No route {request.method} {request.path}.")

    def _estimate(self, request: Request) -> Reply:
        body = bodies.ESTIMATE.read(request)
        fields = body.get("input", {})
        # Sume reads a source video to price a model by its length.
        self.media.check_uploads_readable({"video_url": fields.get("video_url")})
        return data_reply(self.prices.estimate(body["model"], fields))


def _account(caller: Caller, path: str) -> Reply:
    balance = caller.workspace.balance
    if path == "/v1/open/balance":
        return data_reply({"balance": float(balance), "balance_usd_micros": micros(balance)})
    if caller.dashboard:
        raise HttpError("open_key_route_not_allowed", "A dashboard key cannot use this route.")
    if path == "/v1/balance":
        return data_reply({"balance": {"available_usd": float(balance)}})
    return data_reply({"account": {"workspace_id": caller.workspace.name}})
