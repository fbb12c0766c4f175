"""Bringing the ledger up to date from what Sume knows. Everything here is free."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..errors import APIConnectionError, APIError, OutcomeUnknownError, SumeError
from ..jobs import routes
from ..jobs.handle import JobHandle, from_reply
from ..jobs.polling import JobPoller
from ..jobs.reading import read_status
from ..ledger.keys import has_own_key
from ..ledger.records import Claim
from ..runtime.call import Call, dig
from ..session import Session
from ..transport.failures import as_text, read_json
from ..transport.flow import Flow, gather
from ..transport.sources import Pages

#: How many pages of 100 jobs a search reads.
MAX_PAGES = 200


def recorded(claim: Claim) -> JobHandle:
    return from_reply(read_json(claim.reply or ""), claim.sent_key, repeat=True)


def recover(session: Session, claim: Claim) -> Flow[Claim]:
    """Find out what came of an open claim that cannot be resent, or raise."""
    job = None
    try:
        job = (yield from search(session, [claim])).get(claim.key)
        found = (
            f"{job['id']} has its key, but may be another send's"
            if job
            else "No listed job has its key"
        )
    except (APIError, APIConnectionError) as error:
        found = f"The job list could not be read ({error})"
    if job and _is_its_job(claim, job):
        return (yield from adopt(session, claim, {"job": job}))
    raise OutcomeUnknownError(
        f"An earlier send of {claim.route} may have been bought, and a resend could buy it again, "
        f"so nothing more was sent. {found}. Check Sume's dashboard, then {how_to_resolve(claim)}",
        idempotency_key=claim.sent_key,
        job_id=dig(job, "id"),
    )


def how_to_resolve(claim: Claim) -> str:
    command = f"sume-client ledger resolve {shlex.quote(claim.key)}"
    if claim.key.startswith("-"):  # it would be read as an option
        command = f"sume-client ledger resolve --key={shlex.quote(claim.key)}"
    return f"run `{command} --job JOB_ID` or `{command} --nothing-bought`."


def search(session: Session, claims: Sequence[Claim]) -> Flow[dict[str, dict[str, Any]]]:
    """Give the listed job of each claim that has one, by the claim's key."""
    wanted = {claim.sent_key: claim.key for claim in claims}
    found: dict[str, dict[str, Any]] = {}
    call = Call(routes.JOBS, query={"limit": 100})
    pages: Pages[Any] = Pages(session.api, call, routes.JOB_PAGES, lambda job: job)
    for _ in range(MAX_PAGES):
        if not wanted or (jobs := (yield from pages.more())) is None:
            break
        for job in jobs:
            key = as_text(dig(job, "idempotency_key"))
            if key in wanted and as_text(job.get("id")):
                found[wanted[key]] = job
                if not _may_be_a_refusal(job):
                    del wanted[key]
    return found


def _is_its_job(claim: Claim, job: dict[str, Any]) -> bool:
    # A caller's own key may have been used for another request.
    return not has_own_key(claim) and not _may_be_a_refusal(job)


def _may_be_a_refusal(job: dict[str, Any]) -> bool:
    """A refused submit can leave a failed job under the key, which says nothing of a later send."""
    return read_status(job) == "failed" and not job.get("started_at")


def adopt(session: Session, claim: Claim, data: dict[str, Any]) -> Flow[Claim]:
    """Record a receipt whose `data` came from the job list or from an operator."""
    reply = {"data": data}
    job_id = from_reply(reply, claim.key).id
    return session.use_ledger(lambda ledger: ledger.accept(claim, job_id, json.dumps(reply)))


def reconcile(session: Session, claims: Sequence[Claim]) -> Flow[None]:
    """Adopt the listed jobs of claims that lack one, and settle those whose job has ended."""
    now = yield from session.use_ledger(lambda ledger: ledger.now())
    lost = [claim for claim in claims if session.ledger.is_old(claim, now) or claim.is_nameless]
    accepted = [claim for claim in claims if claim.state == "accepted" and not claim.is_settled]
    with suppress(APIError, APIConnectionError):
        # No job is adopted under a caller's own key, so the list is not read for one.
        jobs = yield from search(session, [claim for claim in lost if not has_own_key(claim)])
        for claim in lost:
            if claim.key in jobs and _is_its_job(claim, jobs[claim.key]):
                accepted.append((yield from adopt(session, claim, {"job": jobs[claim.key]})))
    yield from gather([_look(session, claim) for claim in accepted])


def _look(session: Session, claim: Claim) -> Flow[None]:
    # A poll settles what has ended. Whatever it cannot learn about keeps its hold.
    with suppress(SumeError):
        yield from JobPoller(session, recorded(claim), None).poll()
