"""Answers requests under `/v1/jobs`, and requests to a run's `status_url`."""

from __future__ import annotations

from itertools import islice
from typing import get_args

from . import views
from .accounts import Caller
from .jobs import Job, Jobs, Status
from .messages import JSON, Reply, Request, data_reply, json_reply
from .refusals import HttpError, invalid
from .runs import STATUS_PATHS, run_status
from .settings import Settings

_NO_RESULT = {"failed": "job_failed", "expired": "job_failed", "canceled": "job_canceled"}


class JobRoutes:
    def __init__(self, settings: Settings, jobs: Jobs) -> None:
        self._settings = settings
        self._jobs = jobs
        self._settled_views: dict[tuple[str, str], JSON] = {}

    def poll(self, caller: Caller, request: Request, job_id: str) -> Reply:
        """Answer a GET about one job or run."""
        as_job = request.path.startswith("/v1/jobs/")
        job = self._job(caller, job_id) if as_job else self._in_workspace(caller, job_id)
        try:
            reply = self._read(job, request) if as_job else self._read_run(job, request)
        finally:
            self._jobs.count_poll(job)  # An early `/result` request also counts as a poll.
        if not job.terminal:
            reply.headers["x-sume-poll-after"] = f"{self._settings.poll_after_seconds:g}"
        return reply

    def cancel(self, caller: Caller, request: Request, job_id: str) -> Reply:
        job = self._job(caller, job_id)
        repeated = job.status == "canceled"
        if job.status == "queued":
            self._jobs.cancel(job)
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

    def list_jobs(self, caller: Caller, request: Request) -> Reply:
        query, limit = request.query, _limit(request)
        if query.get("status", "queued") not in get_args(Status):
            raise invalid({"status": f"must be one of {', '.join(get_args(Status))}"})
        listed = self._jobs.queues[caller.workspace].listed
        end = len(listed)
        if "starting_after" in query:
            last = self._jobs.by_id.get(query["starting_after"])
            if last is None or last.position is None or last.caller.workspace != caller.workspace:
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
        found = list(islice(matches, limit + 1))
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
        path = STATUS_PATHS[self._settings.run_shape].format(id=run.id)
        if not run.is_run or request.path != path:
            raise _not_found()
        return json_reply(200, run_status(run, request, self._settings))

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
        if job.forgotten or job.caller.workspace is not caller.workspace:
            return False
        return job.caller is caller or self._settings.jobs_visible_to == "workspace"

    def _in_workspace(self, caller: Caller, job_id: str) -> Job:
        job = self._jobs.by_id.get(job_id)
        if job is None or not self._can_see(caller, job):
            raise _not_found()
        return job

    def _job(self, caller: Caller, job_id: str) -> Job:
        job = self._in_workspace(caller, job_id)
        # The job routes know a run only with `runs_in_job_list` or `run_shape="job"`.
        if job.position is None and self._settings.run_shape != "job":
            raise _not_found()
        return job


def _summary(job: Job) -> JSON:
    return {"job_id": job.id, "status": job.status}


def _limit(request: Request) -> int:
    text = request.query.get("limit", "20")
    if not (text.isdecimal() and 1 <= int(text) <= 100):
        raise invalid({"limit": "must be a whole number from 1 to 100"})
    return int(text)


def _not_found() -> HttpError:
    return HttpError("not_found", "No such job.")
