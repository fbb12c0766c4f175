"""Brings the ledger up to date from what Sume knows. Every request here is free."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import APIConnectionError, APIError, OutcomeUnknownError, SumeError
from ..jobs import routes
from ..jobs.handle import JobHandle, from_claim, from_reply
from ..jobs.polling import JobPoller
from ..jobs.reading import read_status
from ..ledger.keys import has_own_key
from ..ledger.records import Claim
from ..ledger.state_machine import is_being_sent
from ..runtime.call import Call, dig
from ..runtime.public import public
from ..session import Session
from ..transport.failures import as_text
from ..transport.flow import Flow, gather
from ..transport.sources import Pages
from .prepare import Intent
from .send_errors import how_to_resolve

#: How many pages of 100 jobs a search reads.
MAX_PAGES = 200


@public()
@dataclass(kw_only=True)
class ReconcileReport:
    """What `ledger.reconcile` did. Each list holds the keys of claims."""

    #: Their jobs have ended, and their final cost is now recorded.
    settled: list[str] = field(default_factory=list)
    #: Their outcome was unknown, and their job was found in Sume's job list.
    adopted: list[str] = field(default_factory=list)
    #: Sume could not be asked about them, so they are unchanged. The value says why.
    unreachable: dict[str, str] = field(default_factory=dict)


def find_claim(session: Session, intent: Intent) -> Flow[Claim | None]:
    """Give the intent's claim. It may have been made before `ignore_in_key` was turned on."""
    keys = [claim.key for claim in (intent.claim_with_all_fields, intent.claim) if claim]
    found = yield from session.use_ledger(lambda ledger: ledger.find_many(keys))
    claims = (found[key] for key in keys if key in found and found[key].state != "refused")
    return next(claims, found.get(intent.key))


def adopt_earlier_key(session: Session, intent: Intent, handle: JobHandle) -> Flow[None]:
    """
    Also record the job under the key that `ignore_in_key` makes. A call that differs only in the
    ignored fields then finds it.
    """
    if handle.id and handle.idempotency_key != intent.key:
        reply = json.dumps(handle.raw)
        yield from session.try_record(
            lambda ledger: ledger.adopt(intent.claim, handle.id, reply, hold_micros=0, budgets=()),
            f"that {intent.key} is {handle.id} too",
        )


def recover(session: Session, claim: Claim) -> Flow[Claim]:
    """Find the job of a claim that must not be resent, or raise `OutcomeUnknownError`."""
    job = None
    try:
        job = (yield from search(session, [claim])).get(claim.key)
        found = (
            f"{job['id']} has its key, but another send may have made that job"
            if job
            else "No listed job has its key"
        )
    except (APIError, APIConnectionError) as error:
        found = f"The job list could not be read ({error})"
    if job and is_claims_job(claim, job):
        return (yield from record_found_job(session, claim, {"job": job}))
    raise OutcomeUnknownError(
        f"An earlier send of {claim.route} may have been bought, and a resend could buy it again, "
        f"so nothing more was sent. {found}. Check Sume's dashboard, then {how_to_resolve(claim)}",
        idempotency_key=claim.sent_key,
        job_id=dig(job, "id"),
    )


def search(
    session: Session, claims: Sequence[Claim], max_pages: int | None = None
) -> Flow[dict[str, dict[str, Any]]]:
    """Give the listed job of each claim that has one, by the claim's key."""
    wanted = {claim.sent_key: claim.key for claim in claims}
    found: dict[str, dict[str, Any]] = {}
    call = Call(routes.JOBS, query={"limit": 100})
    pages: Pages[Any] = Pages(session.api, call, routes.JOB_PAGES, lambda job: job)
    for _ in range(max_pages or MAX_PAGES):
        if not wanted or (jobs := (yield from pages.more())) is None:
            break
        session.poll_allowance.take_ticket()
        for job in jobs:
            key = as_text(dig(job, "idempotency_key"))
            if key in wanted and as_text(job.get("id")):
                found[wanted[key]] = job
                if not _may_be_a_refusal(job):
                    del wanted[key]
    return found


def is_claims_job(claim: Claim, job: dict[str, Any]) -> bool:
    """Whether a job that has the claim's key is certainly what the claim bought."""
    # A caller's own key may have been used for another request.
    return not has_own_key(claim) and not _may_be_a_refusal(job)


def _may_be_a_refusal(job: dict[str, Any]) -> bool:
    """
    Whether this may be the failed job that a refused submit can leave under the key. If so, a later
    send with the same key may still have been bought.
    """
    return read_status(job) == "failed" and not job.get("started_at")


def record_found_job(session: Session, claim: Claim, data: dict[str, Any]) -> Flow[Claim]:
    """Record a receipt whose `data` came from a read of the job, or from an operator."""
    reply = {"data": data}
    job_id = from_reply(reply, claim.key).id
    return session.use_ledger(lambda ledger: ledger.accept(claim, job_id, json.dumps(reply)))


def reconcile(
    session: Session, claims: Sequence[Claim], max_pages: int | None = None
) -> Flow[ReconcileReport]:
    """Adopt the listed jobs of claims that have none, and settle claims whose job has ended."""
    report = ReconcileReport()
    unsettled = [claim for claim in claims if claim.job_id and not claim.is_settled]
    lost = yield from _lost_claims(session, claims)
    try:
        jobs = yield from search(session, lost, max_pages)
    except (APIError, APIConnectionError) as error:
        jobs = {}
        report.unreachable = dict.fromkeys((claim.key for claim in lost), str(error))
    for claim in lost:
        if claim.key in jobs and is_claims_job(claim, jobs[claim.key]):
            accepted = yield from record_found_job(session, claim, {"job": jobs[claim.key]})
            unsettled.append(accepted)
            report.adopted.append(claim.key)
    yield from gather([_poll(session, claim, report) for claim in unsettled])
    return report


def _lost_claims(session: Session, claims: Sequence[Claim]) -> Flow[list[Claim]]:
    """
    Give the claims with no job that are old, or that no worker is still sending. Skip those with a
    caller's own key, because a job with that key may belong to another request.
    """
    jobless = [c for c in claims if not (c.job_id or c.is_settled or has_own_key(c))]
    if not jobless:
        return []
    now = yield from session.use_ledger(lambda ledger: ledger.now())
    return [c for c in jobless if session.ledger.is_old(c, now) or not is_being_sent(c, now)]


def _poll(session: Session, claim: Claim, report: ReconcileReport) -> Flow[None]:
    """Polling records the cost of a finished job. If it fails, the budget stays reserved."""
    poller = JobPoller(session, from_claim(claim), None)
    try:
        yield from poller.poll()
        error = poller.last_error
    except SumeError as raised:
        error = None if poller.has_ended else raised
    if poller.is_settled:
        report.settled.append(claim.key)
    elif error:
        report.unreachable[claim.key] = str(error)
