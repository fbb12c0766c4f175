"""Checking on the jobs that tools with `wait="interrupt"` have left running."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from ..errors import JobFailedError, SumeError, WaitTimeoutError
from ..jobs.handle import from_saved
from ..jobs.polling import JobPoller
from ..session import Session
from ..transport.flow import Flow
from . import messages
from .execute import Announce, follow
from .messages import ToolReply
from .records import PENDING, Generation, to_handle
from .waiting import Wait


def describe_job(pending: Generation, deadline: float) -> dict[str, Any]:
    """Return what `all_jobs_ended` needs to know about a job."""
    handle = to_handle(pending)
    return {
        "status_url": handle.status_url,
        "idempotency_key": handle.idempotency_key,
        "deadline": deadline,
    }


def poll_once(
    session: Session, pending: Generation, awaited: Mapping[str, Any], announce: Announce
) -> Flow[ToolReply | None]:
    """Poll once. Give the reply that replaces the tool's first one, or `None` to keep waiting."""
    is_late = time.time() >= awaited["deadline"]
    handle, is_repeat = to_handle(pending), awaited["is_repeat"]
    try:
        reply = yield from follow(session, handle, 0, announce, is_repeat=is_repeat)
    except SumeError:
        if not is_late:
            raise
        # After the deadline, ignore the error. Otherwise a job that cannot be polled would make
        # every later turn of the thread fail.
        reply = messages.unfinished(pending, is_repeat=False)
    assert reply.record
    if reply.record["status"] == PENDING and not is_late:
        return None
    record: Generation = {**pending, **reply.record}
    return messages.with_origin(reply._replace(record=record), awaited["made_from"])


def all_jobs_ended(session: Session, wait: Wait) -> Flow[bool]:
    """Say whether each job has ended or passed its deadline. It stops at the first that has not."""
    for job_id, job in wait.jobs.items():
        if time.time() >= job["deadline"]:
            continue
        try:
            yield from JobPoller(session, from_saved({"id": job_id, **job}), timeout=0).poll()
        except JobFailedError:
            continue
        except WaitTimeoutError:  # It still runs, or Sume cannot be reached.
            return False
    return True
