"""Webhook events, signed as Sume signs them."""

from __future__ import annotations

import hmac
import json
import time
from collections.abc import Sequence

from ..runtime.public import public
from .artifacts import artifact_views
from .jobs import Job
from .views import error_view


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
