"""
Finds the records of a new API key, so that rotating a key loses no order and no budget.

Records are kept in a scope, which is made from the base URL and the first API key that used it.
Sume does not tell every key its workspace. But only a key of the same workspace can see a job, so a
key that sees a job of another scope joins that scope. A 404 proves nothing, and joins nothing.

Each scope has one record. A key that joined another scope has `same_as` in its own. The scope that
was joined has `fingerprint`, which is its first key's. A scope that was pruned has a `witness`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import httpx

from ..errors import APIError, AuthenticationError, LedgerError, SumeError
from ..ledger.reader import LedgerReader
from ..ledger.records import Claim, has_own_key, witness_of
from ..ledger.state_machine import LedgerStateMachine
from ..ledger.store import Document, Transaction, index_id, scope_of
from ..runtime.call import Call, Operation, dig
from ..runtime.encoding import encode
from ..transport.api import Api, logger
from ..transport.flow import Flow

if TYPE_CHECKING:
    from . import Session

#: How many of the new key's latest jobs are looked for in the ledger.
LISTED_JOBS = 20
#: How many scopes, the most recently used first, have their latest job or run read at Sume.
MAX_READS = 20
#: How many of a scope's latest claims are searched for one that names a job.
LATEST_CLAIMS = 20

_JOBS, _JOB = Operation("GET", "/v1/jobs"), Operation("GET", "/v1/jobs/{id}")


class _Candidate(NamedTuple):
    """A scope of another API key, in which something may have been bought."""

    scope: str
    fingerprint: str
    used_at: float
    #: Its latest job, if it has one.
    witness: Document | None


def other_scopes(ledger: LedgerStateMachine) -> dict[str, Document]:
    """Follow a stored answer. If there is none, return the records of all other scopes."""
    name = f"{ledger.scope}/scope/"
    if (own := ledger.store.get([name]).get(name)) is not None:
        ledger.scope, ledger.is_listed = own.get("same_as", ledger.scope), True
        return {}
    return {name.partition("/")[0]: record for name, record in _scope_records(ledger)}


def join_workspace(session: Session, scopes: dict[str, Document]) -> Flow[None]:
    """Ask Sume whether one of `scopes` belongs to this key's workspace, and if so join it."""
    candidates = []
    for scope, record in scopes.items():
        candidate = yield from session.in_thread(partial(_read_candidate, scope, record))
        # A namespace, or another base URL, gives a scope that no API key of ours could have.
        if candidate and scope == scope_of(session.api.base_url, candidate.fingerprint):
            candidates.append(candidate)
    if not candidates:
        return
    candidates.sort(key=lambda candidate: -candidate.used_at)
    try:
        found = yield from _find_own(session, candidates)
    except (AuthenticationError, LedgerError):
        raise
    except SumeError as error:
        raise LedgerError(
            "This API key is new to the ledger, and Sume could not be asked whether it shares a "
            "workspace with an earlier key. Nothing was bought. Try again, or pass namespace= to "
            f"choose the records yourself. The cause: {error}",
            retryable=True,
            retry_after=error.retry_after,
        ) from error
    if found:
        yield from session.in_thread(lambda ledger: _store_answer(ledger, found))
    else:
        logger.warning(
            "This API key cannot see a job of any other key in the ledger, so it starts with no "
            "orders and empty budgets. If it replaces one of them, pass namespace=."
        )


def _find_own(session: Session, candidates: list[_Candidate]) -> Flow[_Candidate | None]:
    api = session.api
    page = yield from _read(api, Call(_JOBS, query={"limit": LISTED_JOBS}))
    listed = dig(page, "data", "jobs")
    jobs = {
        key: job.get("id")
        for job in (listed if isinstance(listed, list) else ())
        if isinstance(key := dig(job, "idempotency_key"), str) and key.isprintable()
    }
    lost_replies = []
    for candidate in candidates:
        claims = yield from session.in_thread(partial(_claims_sent_as, candidate.scope, jobs))
        if any(claim.job_id and claim.job_id == jobs[claim.sent_key] for claim in claims):
            return candidate
        if any(claim.state == "open" and not has_own_key(claim) for claim in claims):
            lost_replies.append(candidate)
    for candidate in [each for each in candidates if each.witness][:MAX_READS]:
        if candidate.witness and (yield from _can_read(api, candidate.witness)):
            return candidate
    # Two workspaces can make the same key, so a key counts only where there is no job to try.
    unproven = [candidate for candidate in lost_replies if not candidate.witness]
    return unproven[0] if len(unproven) == len(lost_replies) == 1 else None


def _can_read(api: Api, witness: Document) -> Flow[bool]:
    job_id, link = witness["job_id"], witness["status_url"]
    call, url = Call(_JOB, [job_id]), None
    if isinstance(link, str) and not link.endswith(f"/v1/jobs/{job_id}/status"):  # a run
        url = api.resolve_link(link)
        if url is None or (yield from _is_public(api, call, url)):
            return False
    return isinstance((yield from _read(api, call, url)), dict)


def _is_public(api: Api, call: Call, url: httpx.URL) -> Flow[bool]:
    """It is not known whether a run's URL needs a key. If not, reading it proves nothing."""
    request = api.request(encode(call), url=url)
    if request.headers.pop("Authorization", None) is None:
        return True
    reply = yield from api.attempt(call.operation, request)
    if not isinstance(reply, httpx.Response) and reply.retryable:
        raise reply.error
    return isinstance(reply, httpx.Response)


def _read(api: Api, call: Call, url: httpx.URL | None = None) -> Flow[Any]:
    """Give the reply, or `None` if Sume says that this key cannot see it."""
    try:
        return (yield from api.fetch(call, httpx.Response.json, url=url))
    except APIError as error:
        if error.status_code in (403, 404, 410):
            return None
        raise


def _read_candidate(scope: str, record: Document, ledger: LedgerStateMachine) -> _Candidate | None:
    latest = LedgerReader(ledger.store, scope, None).latest_claims(LATEST_CLAIMS)
    witness = next((witness_of(claim) for claim in latest if claim.job_id), record.get("witness"))
    if not (last := witness or (latest and witness_of(latest[0]))):
        return None
    fingerprint = record.get("fingerprint", last["fingerprint"])
    return _Candidate(scope, fingerprint, last["created_at"], witness)


def _claims_sent_as(scope: str, keys: Collection[str], ledger: LedgerStateMachine) -> list[Claim]:
    found = LedgerReader(ledger.store, scope, None).find_many(keys)
    return [claim for key, claim in found.items() if claim.sent_key == key]


def _scope_records(ledger: LedgerStateMachine) -> Iterator[tuple[str, Document]]:
    cursor = ""
    while rows := ledger.store.page(index_id("", "scopes"), 500, cursor):
        yield from ((row.name, row.record) for row in rows if "same_as" not in row.record)
        cursor = rows[-1].entry


def _store_answer(ledger: LedgerStateMachine, found: _Candidate) -> None:
    own, joined = f"{ledger.scope}/scope/", f"{found.scope}/scope/"

    def change(transaction: Transaction) -> Document:
        if own not in transaction.found:  # else another worker has answered first
            transaction.written[own] = {"same_as": found.scope}
            record = transaction.found.get(joined, {})
            transaction.written[joined] = {**record, "fingerprint": found.fingerprint}
        return transaction.written.get(own) or transaction.found[own]

    answer = ledger.store.update([own, joined], change)
    ledger.scope, ledger.is_listed = answer.get("same_as", ledger.scope), True
