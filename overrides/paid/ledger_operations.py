"""The flows behind `sume.ledger`."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import Generic, get_args

from ..errors import InputError, JobFailedError, NotFoundError, shown
from ..jobs.handle import from_claim
from ..jobs.polling import JobPoller
from ..ledger.budgets import Budget, load_time_zones, read_tags, time_zone
from ..ledger.reader import ClaimFilter
from ..ledger.records import Claim, ClaimState, Spend
from ..money import read_budget
from ..runtime.call import Usd, dig
from ..session import Session
from ..transport.flow import Flow, Sleep, Source, T
from ..transport.settings import read_name, read_seconds
from .recovery import ReconcileReport, read_receipt_data, reconcile, record_found_job

#: How many records `prune` deletes at once. Paid calls on SQLite wait while it does.
PRUNE_BATCH = 25


class LedgerPages(Generic[T]):
    """Takes each page of a listing as ledger work, so that an async client does not block."""

    def __init__(self, session: Session, pages: Iterator[list[T]]) -> None:
        self._session = session
        self._pages = pages

    def more(self) -> Flow[list[T] | None]:
        yield Sleep(0)  # a ledger in memory works on the event loop, so let other tasks run
        return (yield from self._session.use_ledger(lambda _: next(self._pages, None)))


def prune(session: Session, older_than: timedelta, dry_run: bool) -> LedgerPages[Claim]:
    """Delete old claims in small batches, then the documents that only they needed."""
    ledger, age = session.ledger, read_seconds(older_than, "older_than", zero=True)

    def pages() -> Iterator[list[Claim]]:
        until = math.nextafter(ledger.now() - age, math.inf)
        for page in ledger.pages_of_claims(ClaimFilter(until=until), PRUNE_BATCH):
            began, closed = time.monotonic(), list(filter(ledger.may_prune, page))
            yield closed if dry_run else ledger.prune(closed)
            if closed and ledger.store.blocks and not dry_run:
                # Without a pause, it would take the lock again before a waiting paid call could.
                time.sleep(min(time.monotonic() - began, 0.05))
        if not dry_run:
            yield from ([] for _ in ledger.prune_documents(until, PRUNE_BATCH))

    return LedgerPages(session, pages())


def collect(source: Source[T]) -> Flow[list[T]]:
    found: list[T] = []
    while (items := (yield from source.more())) is not None:
        found += items
    return found


def set_budget(session: Session, business_id: str, usd: Usd | None) -> Flow[None]:
    name, micros = read_name(business_id, "business_id"), None if usd is None else read_budget(usd)
    return session.use_ledger(lambda ledger: ledger.set_budget(name, micros))


def spend(session: Session, of: str | Budget, at: date | float | None) -> Flow[Spend]:
    if isinstance(of, Budget):
        yield from load_time_zones([of])
        seconds = None if at is None else _read_time(at, "at", time_zone(of.tz))
        return (yield from session.use_ledger(lambda ledger: ledger.spend(of, seconds)))
    if at is not None:
        raise InputError("at= chooses the period of a Budget. A business id has no periods.")
    name = read_name(of, "business_id")
    return (yield from session.use_ledger(lambda ledger: ledger.spend(name)))


def spends(session: Session) -> LedgerPages[Spend]:
    return LedgerPages(session, session.ledger.pages_of_spends())


def claims(
    session: Session,
    state: ClaimState | None = None,
    business_id: str | None = None,
    tags: Mapping[str, object] | None = None,
    since: date | float | None = None,
    until: date | float | None = None,
    only_unsettled: bool = False,
) -> LedgerPages[Claim]:
    if state not in (None, *get_args(ClaimState)):
        raise InputError(
            f"state must be one of {', '.join(get_args(ClaimState))}, not {shown(state)}."
        )
    wanted = ClaimFilter(
        state=state,
        business_id=None if business_id is None else read_name(business_id, "business_id"),
        tags=read_tags(tags),
        since=0 if since is None else _read_time(since, "since", UTC),
        until=math.inf if until is None else _read_time(until, "until", UTC),
        only_unsettled=only_unsettled,
    )
    return LedgerPages(session, session.ledger.pages_of_claims(wanted))


def find(session: Session, key: str) -> Flow[Claim | None]:
    name = read_name(key, "key")
    return session.use_ledger(lambda ledger: ledger.find(name) or ledger.find_by_job(name))


def reconcile_all(session: Session, business_id: str | None) -> Flow[ReconcileReport]:
    report, pages = ReconcileReport(), claims(session, None, business_id, only_unsettled=True)
    while (page := (yield from pages.more())) is not None:
        part = yield from reconcile(session, page)
        report.settled += part.settled
        report.adopted += part.adopted
        report.unreachable |= part.unreachable
    return report


def resolve(
    session: Session, key: str, job_id: str | None, status_url: str | None, nothing_bought: bool
) -> Flow[Claim]:
    if (job_id is None) != (nothing_bought is True):
        raise InputError("Pass either job_id= or nothing_bought=True.")
    claim = yield from find(session, key)
    if claim is None:
        raise InputError(
            f"The ledger has no claim {key!r}. Use the ledger, base URL, API key and namespace of "
            "the program that made the call."
        )
    claims = [claim]
    if bought := claim.job_id:
        claims = yield from session.use_ledger(lambda ledger: ledger.claims_of_job(bought))
    if claim.job_id and nothing_bought and not all(each.is_settled for each in claims):
        yield from _check_that_job_is_lost(session, claim)
    elif claim.state != "open" and not claim.is_nameless:
        raise InputError(f"The claim is already {claim.state}, so there is nothing to resolve.")
    if job_id is not None:
        data = yield from read_receipt_data(session, read_name(job_id, "job_id"), status_url)
        if (sent := dig(data, "job", "idempotency_key")) not in (None, claim.sent_key):
            raise InputError(f"{data['id']} was bought under another key, {sent}. Check the id.")
        return (yield from record_found_job(session, claim, data))
    closed = yield from session.use_ledger(lambda ledger: list(map(ledger.abandon, claims)))
    if any(each.state != "refused" for each in closed):
        raise InputError("A worker is sending this claim, or has just done so. Check it later.")
    return next((each for each in closed if each.key == claim.key), closed[0])


def _check_that_job_is_lost(session: Session, claim: Claim) -> Flow[None]:
    try:
        yield from JobPoller(session, from_claim(claim), None).look()
    except NotFoundError:
        return
    except JobFailedError:
        pass
    raise InputError(
        f"The claim is already accepted, and Sume still has its job, {claim.job_id}. Run reconcile "
        "to record its cost."
    )


def _read_time(given: object, name: str, zone: tzinfo) -> float:
    """A date, or a datetime with no time zone, is read in `zone`."""
    seconds = given
    if isinstance(given, datetime):
        seconds = given.replace(tzinfo=given.tzinfo or zone).timestamp()
    elif isinstance(given, date):
        seconds = datetime(given.year, given.month, given.day, tzinfo=zone).timestamp()
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or seconds != seconds:
        raise InputError(f"{name} must be a datetime, a date or Unix seconds, not {shown(given)}.")
    return min(max(seconds, 0), 10**10)  # datetime.min and datetime.max mean "no limit"
