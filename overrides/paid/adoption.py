"""Records a purchase that was made without this client, so that it is not bought again."""

from __future__ import annotations

import json
from typing import Any

from ..errors import InputError, SumeError
from ..jobs import routes
from ..jobs.handle import JobHandle, from_claim
from ..jobs.polling import settle_if_ended
from ..ledger.records import Claim
from ..runtime.call import Call, dig
from ..session import Session
from ..transport.flow import Flow
from ..transport.settings import read_name, tidy
from .prepare import Intent
from .pricing import find_price
from .recovery import find_claim


def adopt_purchase(
    session: Session, intent: Intent, job_id: str, status_url: str | None
) -> Flow[JobHandle]:
    job_id = read_name(job_id, "id")
    if status_url is not None:
        status_url = tidy(str(status_url))
        if session.api.resolve_link(status_url) is None:
            raise InputError("The status_url must be https. Pass the one that Sume gave.")
    found = yield from find_claim(session, intent)
    if found and found.job_id:
        return _same_job(intent, found, job_id)

    data: dict[str, Any] = {"id": job_id, "status_url": status_url}
    if JobHandle(id=job_id, status_url=status_url).is_job:
        # Check that the job exists. Otherwise this call would always return a mistyped id.
        data["job"] = dig((yield from session.api.json(Call(routes.JOB, [job_id]))), "data", "job")
    try:
        hold = (yield from find_price(session, intent)).micros
    except SumeError:  # its media may have expired since, and it is paid for either way
        hold = intent.cap_micros
    reply = json.dumps({"data": data})
    claim = yield from session.use_ledger(
        lambda ledger: ledger.adopt(
            intent.claim, job_id, reply, hold_micros=hold, budgets=session.budgets
        )
    )
    handle = _same_job(intent, claim, job_id)
    yield from settle_if_ended(session, handle, handle.raw)
    return handle


def _same_job(intent: Intent, claim: Claim, job_id: str) -> JobHandle:
    digests = [each.digest for each in (intent.claim, intent.claim_with_all_fields) if each]
    if claim.digest not in digests:
        problem = f"The key {claim.key} belongs to another request. Use a new idempotency_key."
    elif claim.job_id != job_id:
        problem = (
            f"This request is already recorded as {claim.job_id}. If both were bought, adopt "
            f"{job_id} with another take=."
        )
    else:
        return from_claim(claim)
    raise InputError(
        f"{job_id} was not adopted. {problem}", idempotency_key=claim.key, job_id=claim.job_id
    )
