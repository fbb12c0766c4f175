"""The flows behind `sume.ledger`."""

from __future__ import annotations

from datetime import timedelta
from typing import Any, get_args

from ..errors import InputError
from ..jobs import routes
from ..ledger.records import Claim, Spend, State
from ..ledger.state_machine import LedgerStateMachine
from ..money import read_budget
from ..runtime.call import Call, Usd, dig
from ..session import Session
from ..transport.flow import Flow
from ..transport.settings import read_name, read_seconds
from .recovery import adopt, reconcile


def set_budget(session: Session, business_id: str, usd: Usd | None) -> Flow[None]:
    name, micros = read_name(business_id, "business_id"), None if usd is None else read_budget(usd)
    return session.use_ledger(lambda ledger: ledger.set_budget(name, micros))


def spend(session: Session, business_id: str) -> Flow[Spend]:
    return session.use_ledger(lambda ledger: ledger.spend(read_name(business_id, "business_id")))


def claims(session: Session, state: State | None, business_id: str | None) -> Flow[list[Claim]]:
    if state not in (None, *get_args(State)):
        raise InputError(f"state must be one of {', '.join(get_args(State))}, not {state!r}.")
    name = None if business_id is None else read_name(business_id, "business_id")
    found = yield from session.use_ledger(LedgerStateMachine.claims)
    return [c for c in found if state in (None, c.state) and name in (None, c.business_id)]


def find(session: Session, key: str) -> Flow[Claim | None]:
    name = read_name(key, "key")
    if claim := (yield from session.use_ledger(lambda ledger: ledger.find(name))):
        return claim
    return next(
        (c for c in (yield from session.use_ledger(LedgerStateMachine.claims)) if c.job_id == name),
        None,
    )


def refresh(session: Session, business_id: str | None) -> Flow[None]:
    yield from reconcile(session, (yield from claims(session, None, business_id)))


def resolve(
    session: Session, key: str, job_id: str | None, status_url: str | None, nothing_bought: bool
) -> Flow[Claim]:
    if (job_id is None) != (nothing_bought is True):
        raise InputError("Say either which job the claim bought, or that nothing was bought.")
    claim = yield from find(session, key)
    if claim is None:
        raise InputError(
            f"The ledger has no claim {key!r}. Use the ledger, base URL, API key and namespace of "
            "the program that made the call."
        )
    if claim.state != "open" and not claim.is_nameless:
        raise InputError(f"The claim is already {claim.state}, so there is nothing to resolve.")
    if job_id is not None:
        data = yield from _identify(session, claim, read_name(job_id, "job_id"), status_url)
        return (yield from adopt(session, claim, data))
    resolved = yield from session.use_ledger(lambda ledger: ledger.abandon(claim))
    if resolved.state != "refused":
        raise InputError("A worker is sending this claim, or has just done so. Look at it again.")
    return resolved


def _identify(
    session: Session, claim: Claim, job_id: str, status_url: str | None
) -> Flow[dict[str, Any]]:
    """Give the `data` of a receipt. A mistyped id would be the call's answer for ever."""
    if status_url is not None:
        if session.api.locate(status_url.strip()) is None:
            raise InputError("The status_url must be https. Copy the run's own.")
        return {"id": job_id, "status_url": status_url.strip()}
    job = dig((yield from session.api.json(Call(routes.JOB, [job_id]))), "data", "job")
    if (key := dig(job, "idempotency_key")) not in (None, claim.sent_key):
        raise InputError(f"{job_id} was bought under another key, {key}. Check the id.")
    return {"job": job or {"id": job_id}}


def prune(session: Session, older_than: timedelta, dry_run: bool) -> Flow[list[Claim]]:
    age = read_seconds(older_than, "older_than", zero=True)

    def work(ledger: LedgerStateMachine) -> list[Claim]:
        now = ledger.now()
        old = [c for c in ledger.claims() if c.state != "open" and now - c.created_at >= age]
        return [claim for claim in old if dry_run or ledger.forget(claim)]

    return session.use_ledger(work)
