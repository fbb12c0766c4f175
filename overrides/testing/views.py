"""
Jobs and runs as JSON. A job has the shapes that were recorded from Sume.

Of a run's real replies, only `data.id`, `data.status_url` and `idempotency_hit` are known. Its
paths and bodies here are invented. There are several, so that a client cannot depend on one.
"""

from dataclasses import replace

from httpx import Response

from .jobs import Job
from .media import artifact_views
from .messages import JSON, HttpError, Request, data_reply, invalid, json_reply, timestamp
from .settings import RunShape, Settings, cents

STATUS_PATHS: dict[RunShape, str] = {
    "flat": "/v1/agent/runs/{id}",
    "nested": "/v1/agent/completions/{id}/status",
    "bare": "/v1/runs/{id}",
    "job": "/v1/jobs/{id}/status",
}
_NESTED_STATUS = {"queued": "PENDING", "processing": "RUNNING", "completed": "SUCCEEDED"}
_BARE_STATUS = {"processing": "in_progress", "completed": "done", "failed": "error"}
_QUEUE_STATUS = {"queued": "IN_QUEUE", "processing": "IN_PROGRESS", "expired": "FAILED"}
_NO_RESULT = {"failed": "job_failed", "expired": "job_failed", "canceled": "job_canceled"}


def job_view(job: Job, request: Request) -> JSON:
    canceled = job.status == "canceled"
    default_mode = "webhook" if "webhook_url" in job.charge.body else "async"
    return {
        "id": job.id,
        "type": job.type,
        "status": job.status,
        "model": job.model,
        "idempotency_key": job.charge.idempotency_key,
        "communication_mode": job.charge.body.get("mode", default_mode),
        "created_at": timestamp(job.created_at),
        "updated_at": _updated_at(job),
        "started_at": timestamp(job.started_at),
        "completed_at": None if canceled else timestamp(job.ended_at),
        "canceled_at": timestamp(job.ended_at) if canceled else None,
        "auth_source": "api_key",
        "result": result_view(job, request),
        "error": error_view(job),
        "usage_summary": usage_view(job),
        "webhook_delivery": None,
        "input": job.charge.body,
    }


def result_view(job: Job, request: Request) -> JSON | None:
    if job.status != "completed":
        return None
    artifacts = artifact_views(job, request.media_origin)
    if job.route.output == "video":
        return {"artifacts": artifacts, "poster_url": artifacts[1]["url"]}
    return {"artifacts": artifacts}


def error_view(job: Job) -> JSON | None:
    return job.error.fields(job.id) if job.error and job.status == "failed" else None


def usage_view(job: Job) -> JSON:
    status = "reserved" if not job.settled else "refunded" if job.charge.refunded else "captured"
    reserved = cents(job.reserved)
    captured = cents(job.cost) if status == "captured" else 0
    amounts = {
        "reserved": reserved,
        "captured": captured,
        "refunded": reserved if status == "refunded" else 0,
        "released": max(reserved - captured, 0) if job.settled else 0,
    }
    return {
        "status": status,
        "final": job.settled,
        "updated_at": _updated_at(job),
        **{f"{name}_usd_cents": amount for name, amount in amounts.items()},
        **{f"{name}_credits": _credits(amount) for name, amount in amounts.items()},
    }


def links(job: Job, request: Request) -> JSON:
    base = f"{request.origin}/v1/jobs/{job.id}"
    return {f"{name}_url": f"{base}/{name}" for name in ("status", "result", "events", "cancel")}


def receipt(job: Job, request: Request, settings: Settings, limits: JSON, *, hit: bool) -> Response:
    """The reply to a submit."""
    if job.route.is_run:
        data: JSON = {"id": job.id, "status_url": status_url(job, request, settings)}
        flag = {"idempotency_hit": True} if hit else {}
        document = {"data": data, **flag} if settings.hit_beside_data else {"data": data | flag}
        return json_reply(200 if hit else 202, document)

    # Sume holds a `sync` request for a while. The fake answers at once with the current state.
    waits = job.charge.body.get("mode") == "sync"
    never_ran = job.status == "failed" and job.started_at is None
    if not (waits or never_ran or (hit and settings.replay_shows_progress)):
        job = replace(job, status="queued", started_at=None, ended_at=None, settled=False)
    held = cents(job.reserved)
    data = {
        "request_id": job.id,
        "job": job_view(job, request),
        **_progress(job, request, settings),
        "usage": {"credits": _credits(held), "usd": f"{held // 100}.{held % 100:02}"},
        "sync": None,
        "idempotency_hit": hit,
        "generation_limits": limits,
    }
    if job.status == "queued":
        data["job"]["usage_summary"] = None  # As recorded: a fresh receipt has only `usage`.
    if mode := job.route.remix_mode:
        data["remix"] = {"product": "Sume Remix", "mode": mode, "model": job.model}
    return data_reply(data, 200 if hit or (waits and job.terminal) else 202)


def poll(job: Job, request: Request, settings: Settings) -> Response:
    """The reply to a GET about one job or run."""
    if not request.path.startswith("/v1/jobs/"):
        return json_reply(200, _run_view(job, request, settings))
    optional = {"job": job_view(job, request)} if settings.job_in_replies else {}
    summary = {"job_id": job.id, "status": job.status}
    match request.path.removeprefix(f"/v1/jobs/{job.id}"):
        case "":
            return data_reply({"job": job_view(job, request)})
        case "/status":
            return data_reply(_status_view(job) | _progress(job, request, settings) | optional)
        case "/events":
            return data_reply({"job_id": job.id, "events": _events_view(job)[: limit(request)]})
        case "/result" if job.status == "completed":
            return data_reply({**summary, "result": result_view(job, request), **optional})
        case "/result":
            code = _NO_RESULT.get(job.status, "job_not_completed")
            raise HttpError(code, f"The job is {job.status}.", summary)
    raise HttpError("not_found", "No such job.")


def limit(request: Request) -> int:
    text = request.query.get("limit", "20")
    if not (text.isdecimal() and 1 <= int(text) <= 100):
        raise invalid({"limit": "must be a whole number from 1 to 100"})
    return int(text)


def _status_view(job: Job) -> JSON:
    return {
        "request_id": job.id,
        "job_id": job.id,
        "status": _QUEUE_STATUS.get(job.status, job.status.upper()),
        "sume_status": job.status,
        "queue_position": None,
    }


def conflict_view(first: Job, request: Request, settings: Settings) -> JSON:
    """The details of an `idempotency_conflict`."""
    details = {"job_id": first.id, "job_type": first.type, "job_status": first.status}
    if first.route.is_run:
        return details | {"status_url": status_url(first, request, settings)}
    return details | {name: links(first, request)[name] for name in ("status_url", "result_url")}


def _events_view(job: Job) -> list[JSON]:
    steps = [("queued", job.created_at), ("processing", job.started_at), (job.status, job.ended_at)]
    return [
        {
            "id": f"evt_{job.id}_{number}",
            "type": f"job.{status}",
            "source": "sume",
            "status": status,
            "message": f"The job is {status}.",
            "created_at": timestamp(moment),
            "data": {},
        }
        for number, (status, moment) in enumerate(steps)
        if moment is not None
    ]


def _progress(job: Job, request: Request, settings: Settings) -> JSON:
    ready = job.status == "completed"
    return {
        **links(job, request),
        "cancelable": job.status == "queued",
        "next_action": "get_result" if ready else "none" if job.terminal else "poll_status",
        "next_poll_after_seconds": None if job.terminal else settings.poll_after_seconds,
        "recommended_poll_interval_seconds": settings.poll_after_seconds,
        "retry_after_seconds": None,
        "result_ready": ready,
        "terminal": job.terminal,
    }


def _updated_at(job: Job) -> str | None:
    return timestamp(job.ended_at or job.started_at or job.created_at)


def _credits(amount_in_cents: int) -> int:
    # The rate is unusual on purpose, so that tests catch a client that treats credits as money.
    return -(-amount_in_cents * 5 // 8)


def status_url(run: Job, request: Request, settings: Settings) -> str:
    return request.origin + STATUS_PATHS[settings.run_shape].format(id=run.id)


def _run_view(run: Job, request: Request, settings: Settings) -> JSON:
    artifacts = artifact_views(run, request.media_origin)
    common = {"id": run.id, "error": error_view(run)}
    if settings.run_shape == "bare":
        return {**common, "status": _BARE_STATUS.get(run.status, run.status), "outputs": artifacts}
    if settings.run_shape == "nested":
        status = _NESTED_STATUS.get(run.status, run.status.upper())
        output = {"artifacts": artifacts} if artifacts else None
        cost = float(run.cost) if run.settled and artifacts else None
        return {"data": {"run": {**common, "status": status, "output": output, "cost_usd": cost}}}
    return {
        "data": {
            **common,
            "status": "running" if run.status == "processing" else run.status,
            "artifacts": artifacts,
            "usage_summary": usage_view(run),
        }
    }
