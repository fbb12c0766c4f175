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
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import httpx

from ..errors import APIError, AuthenticationError, LedgerError, SumeError
from ..ledger.reader import PAGE_SIZE, LedgerReader
from ..ledger.records import Claim, has_own_key, witness_of
from ..ledger.state_machine import LedgerStateMachine
from ..ledger.store import Document, Store, Transaction, index_id, scope_of
from ..money import read_budget
from ..runtime.call import Call, dig
from ..runtime.encoding import encode
from ..transport import routes
from ..transport.api import Api, logger
from ..transport.flow import Flow

if TYPE_CHECKING:
    from . import Session

#: How many of the new key's latest jobs are looked for in the ledger.
LISTED_JOBS = 20
#: How many jobs and runs of other scopes are read at Sume, the most recently used scopes first.
MAX_READS = 20
#: How many of those one scope may have. Sume may have lost the latest.
WITNESSES = 3


class _Candidate(NamedTuple):
    """A scope in which something may have been bought."""

    scope: str
    fingerprint: str
    used_at: float
    #: Its latest jobs.
    witnesses: list[Document]


class _RuledOut(set[str]):
    """The scopes that one client need not ask Sume about again."""


def find_scope(session: Session) -> Flow[None]:
    """
    Join the scope of the key's workspace, if there is one. Until the key has a claim, each use of
    the ledger looks again, because another key of the workspace may buy first.
    """
    ruled_out = session.shared(_RuledOut)
    find = partial(_candidates, session.api.base_url, ruled_out)
    while candidates := (yield from session.in_thread(find)):
        if (yield from session.run_or_wait("scope", _join_one(session, candidates, ruled_out))):
            return


def _candidates(base_url: str, ruled_out: set[str], ledger: LedgerStateMachine) -> list[_Candidate]:
    """Follow a stored answer. If there is none, return the scopes to ask about, latest first."""
    name = f"{ledger.scope}/scope/"
    own = ledger.store.get([name]).get(name)
    if ledger.is_scope_known:  # another call has found it meanwhile
        return []
    if own is not None and (own or next(ledger.latest_claims(), None)):
        ledger.scope, ledger.is_scope_known = own.get("same_as", ledger.scope), True
        return []
    candidates = []
    for scope, record in _scope_records(ledger):
        if scope in ruled_out or not (candidate := _read_candidate(ledger.store, scope, record)):
            continue
        if scope == scope_of(base_url, candidate.fingerprint):
            candidates.append(candidate)
        else:  # a namespace, or another base URL
            ruled_out.add(scope)
    return sorted(candidates, key=lambda candidate: -candidate.used_at)


def _join_one(session: Session, candidates: list[_Candidate], ruled_out: set[str]) -> Flow[None]:
    # Another call may have asked since these were read.
    candidates = [candidate for candidate in candidates if candidate.scope not in ruled_out]
    if session.ledger.is_scope_known or not candidates:
        return
    try:
        found = yield from _find_own(session, candidates)
    except (AuthenticationError, LedgerError):
        raise
    except SumeError as error:
        raise LedgerError(
            "This API key is new to the ledger, and Sume could not be asked whether it shares a "
            "workspace with an earlier key. Nothing was bought. Try again. "
            f"The cause: {error}",
            retryable=True,
            retry_after=error.retry_after,
        ) from error
    if found:
        yield from session.in_thread(lambda ledger: _store_answer(ledger, found))
    elif proven := {candidate.scope for candidate in candidates if candidate.witnesses}:
        ruled_out |= proven
        logger.warning(
            "This API key cannot see a job of any other key in the ledger, so it starts with no "
            "orders and empty budgets. If it replaces the key that was used last, stop and pass "
            "namespace=%r. Any new namespace starts empty too.",
            candidates[0].fingerprint,
        )


def _find_own(session: Session, candidates: list[_Candidate]) -> Flow[_Candidate | None]:
    api = session.api
    page = yield from _read(api, Call(routes.JOBS, query={"limit": LISTED_JOBS}))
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
    reads = [(n, each, job) for each in candidates for n, job in enumerate(each.witnesses)]
    for _, candidate, witness in sorted(reads, key=lambda read: read[0])[:MAX_READS]:
        if (yield from _can_read(api, witness)):
            return candidate
    # Two workspaces can make the same key, so a key counts only where there is no job to try.
    unproven = [candidate for candidate in lost_replies if not candidate.witnesses]
    return unproven[0] if len(unproven) == len(lost_replies) == 1 else None


def _can_read(api: Api, witness: Document) -> Flow[bool]:
    job_id, link = witness["job_id"], witness["status_url"]
    call, url = Call(routes.JOB, [job_id]), None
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


def _read_candidate(store: Store, scope: str, record: Document) -> _Candidate | None:
    claims = (c for c in LedgerReader(store, scope, None).latest_claims() if c.state != "refused")
    latest, witnesses = [], []
    for claim in claims:
        latest.append(witness_of(claim))
        witnesses += latest[-1:] if claim.job_id else []
        if len(witnesses) == WITNESSES:
            break
    pruned = [record["witness"]] if "witness" in record else []
    if not (latest := latest + pruned):
        return None
    fingerprint = record.get("fingerprint", latest[0]["fingerprint"])
    return _Candidate(scope, fingerprint, latest[0]["created_at"], witnesses + pruned)


def _claims_sent_as(scope: str, keys: Collection[str], ledger: LedgerStateMachine) -> list[Claim]:
    found = LedgerReader(ledger.store, scope, None).find_many(keys)
    return [claim for key, claim in found.items() if claim.sent_key == key]


def _scope_records(ledger: LedgerStateMachine) -> Iterator[tuple[str, Document]]:
    for row in chain.from_iterable(ledger.store.pages(index_id("", "scopes"), PAGE_SIZE)):
        if "same_as" not in row.record:
            yield row.name.partition("/")[0], row.record


def _store_answer(ledger: LedgerStateMachine, found: _Candidate) -> None:
    """The budgets that the new key has set go with it."""
    joined = LedgerStateMachine(ledger.store, found.scope, None)
    spends = LedgerReader(ledger.store, ledger.scope, None).pages_of_spends()
    for spend in chain.from_iterable(spends):
        if spend.budget_usd is not None:
            joined.set_budget(spend.business_id, read_budget(spend.budget_usd))
    own, theirs = f"{ledger.scope}/scope/", f"{found.scope}/scope/"

    def change(transaction: Transaction) -> None:
        transaction.written[own] = {"same_as": found.scope}
        record = transaction.found.get(theirs, {})
        transaction.written[theirs] = {**record, "fingerprint": found.fingerprint}

    ledger.store.update([own, theirs], change)
    ledger.scope, ledger.is_scope_known = found.scope, True
