"""Connects a verified webhook event to the ledger."""

from dataclasses import dataclass
from typing import Any

from ..errors import APIConnectionError, APIError, NotFoundError
from ..jobs.handle import from_claim
from ..jobs.polling import settle_if_ended
from ..jobs.webhooks import WebhookEvent
from ..ledger.records import Claim
from ..runtime.call import Call, dig
from ..runtime.public import public
from ..session import Session
from ..transport import routes
from ..transport.flow import Flow
from ..transport.settings import read_json
from .recovery import claim_by_key

#: Sume is waiting for our answer, so the job is read once, with this timeout in seconds at most.
READ_TIMEOUT = 5.0


@public()
@dataclass(frozen=True)
class WebhookDelivery:
    """The result of `handle_webhook` for one delivery."""

    #: The verified event.
    event: WebhookEvent
    #: The claim that bought the job, as it is now. `None` if the ledger does not know the job.
    claim: Claim | None


def apply_event(session: Session, event: WebhookEvent) -> Flow[WebhookDelivery]:
    """
    The event only says which job to read. What is recorded comes from that read, so repeated and
    reordered events all lead to the same record.
    """
    job_id = event.job_id
    if not job_id:
        return WebhookDelivery(event, None)
    claim = yield from session.use_ledger(lambda ledger: ledger.find_by_job(job_id))
    if claim and claim.is_settled:
        return WebhookDelivery(event, claim)

    try:
        reply = yield from _read_job(session, job_id)
    except (APIError, APIConnectionError) as error:
        if claim is None and not isinstance(error, NotFoundError):
            # The job may belong to an open claim, and only the job's key could tell us. So raise if
            # any claim is open, and Sume will deliver the event again.
            if (yield from session.use_ledger(lambda ledger: ledger.count_claims()[0])):
                raise
            claim = yield from session.use_ledger(lambda ledger: ledger.find_by_job(job_id))
        return WebhookDelivery(event, claim)

    claim = claim or (yield from claim_by_key(session, dig(reply, "data", "job")))
    if claim is None or claim.job_id != job_id:
        return WebhookDelivery(event, None)
    key = claim.key
    yield from settle_if_ended(session, from_claim(claim), reply)
    return WebhookDelivery(event, (yield from session.use_ledger(lambda ledger: ledger.find(key))))


def _read_job(session: Session, job_id: str) -> Flow[Any]:
    call = Call(routes.JOB, [job_id], timeout=min(session.api.timeout, READ_TIMEOUT))
    session.poll_allowance.take_ticket()
    return session.api.fetch(call, lambda response: read_json(response.content), retry=False)
