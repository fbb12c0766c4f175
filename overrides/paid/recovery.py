"""Brings the ledger up to date from what Sume knows. Every request here is free."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

from ..errors import APIConnectionError, APIError, InputError, OutcomeUnknownError, SumeError
from ..jobs.handle import JobHandle, from_claim, from_reply
from ..jobs.polling import JobPoller, settle_if_ended
from ..jobs.result import read_status
from ..ledger.budgets import load_time_zones
from ..ledger.reader import ClaimFilter
from ..ledger.records import Claim, Records, has_own_key
from ..ledger.state_machine import LedgerStateMachine, is_being_sent
from ..runtime.call import Call, dig
from ..runtime.public import public
from ..session import Session
from ..transport import routes
from ..transport.flow import Flow, gather
from ..transport.settings import as_text, read_name
from ..transport.sources import Pages
from .prepare import Intent
from .pricing import find_price
from .rules import Action, decide, how_to_resolve, new_claim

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


def look_up(session: Session, intent: Intent) -> Flow[Records]:
    """Give what `decide` needs to know from the ledger."""
    yield from load_time_zones(intent.budgets)
    return (yield from session.use_ledger(lambda ledger: ledger.look_up(intent.keys)))


def recover(session: Session, claim: Claim) -> Flow[Claim]:
    """Find the job of a claim that must not be resent, or raise `OutcomeUnknownError`."""
    job, failure = None, None
    try:
        job = (yield from search(session, [claim])).get(claim.key)
        found = (
            f"{job['id']} has its key, but another send may have made that job"
            if job
            else "No listed job has its key"
        )
    except (APIError, APIConnectionError) as error:
        failure, found = error, f"The job list could not be read ({error})"
    if job and is_claims_job(claim, job):
        return (yield from record_found_job(session, claim, {"job": job}))
    raise OutcomeUnknownError(
        f"An earlier send of {claim.route} may have been bought, and a resend could buy it again, "
        f"so nothing more was sent. {found}. Check Sume's dashboard, then {how_to_resolve(claim)}",
        idempotency_key=claim.sent_key,
        job_id=dig(job, "id"),
        retryable=bool(failure and failure.retryable),
        retry_after=failure.retry_after if failure else None,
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
    accepted = yield from session.use_ledger(
        lambda _: session.accept(claim, job_id, json.dumps(reply))
    )
    yield from session.deliver_events()
    return accepted.claim


def claim_by_key(session: Session, job: Any) -> Flow[Claim | None]:
    """Give the claim that has a job's key. Record the job in it, if the reply was lost."""
    if (key := as_text(dig(job, "idempotency_key"))) is None:
        return None
    claim = yield from session.use_ledger(lambda ledger: ledger.find(key))
    if claim and not claim.job_id and claim.sent_key == key and is_claims_job(claim, job):
        return (yield from record_found_job(session, claim, {"job": job}))
    return claim


def read_receipt_data(
    session: Session, job_id: str, status_url: str | None
) -> Flow[dict[str, Any]]:
    """Check a job that a person has named, because a call will always return it from now on."""
    data: dict[str, Any] = {"id": job_id}
    if status_url is not None:
        data["status_url"] = status_url = str(status_url).strip()
        if session.api.resolve_link(status_url) is None:
            raise InputError("The status_url must be https. Pass the one that Sume gave.")
    if JobHandle(id=job_id, status_url=status_url).is_job:
        data["job"] = dig((yield from session.api.json(Call(routes.JOB, [job_id]))), "data", "job")
    return data


def adopt_purchase(
    session: Session, intent: Intent, job_id: str, status_url: str | None
) -> Flow[JobHandle]:
    """Record a purchase that was made without this client, so that it is not bought again."""
    job_id = read_name(job_id, "id")
    records = yield from look_up(session, intent)
    decision = decide(intent, records, None)
    if decision.action is Action.REFUSE:
        raise InputError(f"{job_id} was not adopted. {decision.error}") from decision.error
    claim = decision.found
    if not (claim and claim.job_id):
        data = yield from read_receipt_data(session, job_id, status_url)
        # If this ledger bought it under other arguments, it must be counted there and not twice.
        yield from claim_by_key(session, data.get("job"))
        if claim is None and "job" not in data:
            yield from session.use_ledger(partial(_check_for_lost_reply, intent.claim, job_id))
        try:
            micros = (yield from find_price(session, intent)).micros
        except SumeError:  # its media may have expired since, and it is paid for either way
            micros = intent.cap_micros
        new, reply = claim or new_claim(intent, records, micros), json.dumps({"data": data})
        claim = yield from session.use_ledger(
            lambda ledger: ledger.accept(new, job_id, reply, is_adopted=True).claim
        )
        if claim.job_id == job_id:
            yield from settle_if_ended(session, from_claim(claim), {"data": data})
    if claim.job_id != job_id:
        raise InputError(
            f"{job_id} was not adopted. This request is already recorded as {claim.job_id}. If "
            f"both were bought, adopt {job_id} with another take=.",
            idempotency_key=claim.key,
            job_id=claim.job_id,
        )
    return from_claim(claim)


def _check_for_lost_reply(new: Claim, job_id: str, ledger: LedgerStateMachine) -> None:
    """A run does not show its key, so any lost reply of its order may have named it."""
    if ledger.find_by_job(job_id):
        return
    now, order = ledger.now(), (new.route, new.business_id)
    for claim in chain.from_iterable(ledger.pages_of_claims(ClaimFilter("open", new.business_id))):
        if (claim.route, claim.business_id) == order and not is_being_sent(claim, now):
            raise InputError(
                f"{job_id} was not adopted. An open claim of this order may have bought it, and it "
                f"would then count twice. First repeat that call, or {how_to_resolve(claim)}",
                idempotency_key=claim.key,
            )


def add_current_key(session: Session, intent: Intent, handle: JobHandle) -> Flow[None]:
    """
    Record a job that was bought under an earlier key under today's key too. A call that differs
    only in what today's key leaves out then finds it.
    """

    def adopt(ledger: LedgerStateMachine) -> None:
        claim = new_claim(intent, ledger.look_up([intent.key]), 0)
        ledger.accept(claim, handle.id, json.dumps(handle.raw), is_adopted=True)

    yield from session.try_record(adopt, f"that {intent.key} is {handle.id} too")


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
    return [c for c in jobless if session.is_old(c, now) or not is_being_sent(c, now)]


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
