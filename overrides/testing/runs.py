"""
An Agent Completion's run as JSON.

Of Sume's real replies, only `data.id`, `data.status_url` and `idempotency_hit` are known. The paths
and bodies here are invented. There are several, so that a client cannot depend on one of them.
"""

from __future__ import annotations

from .artifacts import artifact_views
from .jobs import Job
from .messages import JSON, Request
from .settings import RunShape, Settings
from .views import error_view, usage_view

STATUS_PATHS: dict[RunShape, str] = {
    "flat": "/v1/agent/runs/{id}",
    "nested": "/v1/agent/completions/{id}/status",
    "bare": "/v1/runs/{id}",
    "job": "/v1/jobs/{id}/status",
}
_NESTED_STATUS = {"queued": "PENDING", "processing": "RUNNING", "completed": "SUCCEEDED"}
_BARE_STATUS = {"processing": "in_progress", "completed": "done", "failed": "error"}


def status_url(run: Job, request: Request, settings: Settings) -> str:
    return request.origin + STATUS_PATHS[settings.run_shape].format(id=run.id)


def run_receipt(run: Job, request: Request, settings: Settings, *, hit: bool) -> JSON:
    data = {"id": run.id, "status_url": status_url(run, request, settings)}
    flag = {"idempotency_hit": True} if hit else {}
    return {"data": data, **flag} if settings.hit_beside_data else {"data": data | flag}


def run_status(run: Job, request: Request, settings: Settings) -> JSON:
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
