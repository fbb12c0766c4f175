"""`sume-client ledger ...`"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal

from ..errors import InputError, NotFoundError
from ..jobs.handle import from_claim
from ..ledger.records import Claim, Spend
from ..paid import ledger_operations as operations
from ..paid import recovery
from ..paid.rules import how_to_resolve
from . import target
from .output import Report, Spool, count, show_csv, show_json_lines, table, timestamp

if TYPE_CHECKING:
    from sume_client import Sume

_CLAIM_COLUMNS = {
    "CREATED": "created_at",
    "STATE": "state",
    "BUSINESS ID": "business_id",
    "COST": "cost_usd",
    "RESERVED": "reserved_usd",
    "JOB": "job_id",
    "KEY": "key",
}
_SPEND_COLUMNS = {
    "BUSINESS ID": "business_id",
    "BUDGET": "budget_usd",
    "SETTLED": "settled_usd",
    "RESERVED": "reserved_usd",
    "TOTAL": "total_usd",
    "REMAINING": "remaining_usd",
}
_CSV_COLUMNS = (
    *("created_at", "settled_at", "state", "business_id", "model", "tags", "cost_usd"),
    *("reserved_usd", "job_id", "job_status", "route", "take", "key", "sent_key", "open_since"),
)
_RECONCILED = {
    "adopted": "The claim was open, and its job was found in Sume's job list.",
    "settled": "The job has ended, and its cost is recorded.",
    "unsettled": "The job is still running, or its cost could not be read.",
    "open": "The claim is too recent, or no job in the list is known to belong to it.",
    "unreachable": "Sume could not be asked about these, so they are unchanged. Try again.",
}


def list_claims(arguments: Namespace) -> Report | int:
    if arguments.json and arguments.format:
        raise InputError("Choose either --json or --format.")
    tags = dict(arguments.tag or ())
    if len(tags) < len(set(arguments.tag or ())):
        raise InputError("A claim has one value for each tag, so name each --tag once.")
    filters = {
        name: getattr(arguments, name) for name in ("state", "business_id", "since", "until")
    }
    with _open(arguments, "read") as sume:
        found = sume.ledger.iter_claims(tags=tags, **filters)
        if arguments.format == "csv":
            show_csv(_CSV_COLUMNS, (_summary(claim) | _labels(claim) for claim in found))
        elif arguments.format == "jsonl":
            show_json_lines(_claim(claim) | _labels(claim) for claim in found)
        else:
            claims = _spool_claims(found, arguments)
            lines = _table(_CLAIM_COLUMNS, claims)
            nothing = _not_found("No claims match", arguments, sume)
            return Report({"claims": claims}, lines if claims else [nothing])
    return 0


def show(arguments: Namespace) -> Report:
    key = _key(arguments)
    with _open(arguments, "read") as sume:
        claim = sume.ledger.find(key)
        if claim is None:
            raise InputError(_not_found(f"No claim has the key or job id {key!r}", arguments, sume))
    lines = list(table({**_claim(claim), **_labels(claim), "tags": claim.tags or None}.items()))
    if claim.state == "open":
        lines += [
            "",
            f"It may have been bought. Check Sume's dashboard, then {how_to_resolve(claim)}",
        ]
    return Report({"claim": _claim(claim)}, lines)


def resolve(arguments: Namespace) -> Report:
    key, job_id, status_url = _key(arguments), arguments.job, arguments.status_url
    if job_id is None and status_url is not None:
        raise InputError("--status-url goes with --job, and not with --nothing-bought.")
    with _open(arguments, "change", sends=job_id is not None and status_url is None) as sume:
        try:
            claim = sume.ledger.resolve(
                key, job_id=job_id, status_url=status_url, nothing_bought=arguments.nothing_bought
            )
        except NotFoundError:
            raise InputError(
                f"Sume has no job {job_id!r} in this workspace. Check the id. If it is an Agent "
                "Completion's run, add its --status-url."
            ) from None
    if claim.state == "accepted":
        outcome = f"bought {claim.job_id}. The same call now returns that job."
    else:
        outcome = "bought nothing. Its budget is free, and the same call will be sent as a new one."
    return Report({"claim": _claim(claim)}, [f"Recorded that {claim.key} {outcome}"])


def spend(arguments: Namespace) -> Report:
    name, spends, has_any = arguments.business_id, Spool(), False
    with _open(arguments, "read") as sume:
        every = sume._session.runner.iterate(operations.spends(sume._session))
        for found in every if name is None else [sume.ledger.spend(name)]:
            spends.extend([_spend(found)])
            has_any |= bool(found.total_usd) or found.budget_usd is not None
        whose = "any business id" if name is None else repr(name)
        nothing = _not_found(f"There is no spend or budget of {whose}", arguments, sume)
    return Report({"spends": spends}, _table(_SPEND_COLUMNS, spends) if has_any else [nothing])


def budget(arguments: Namespace) -> Report:
    with _open(arguments, "create", create_file=arguments.create) as sume:
        sume.ledger.set_budget(arguments.business_id, arguments.usd)
        fields = _spend(sume.ledger.spend(arguments.business_id))
    return Report({"spend": fields}, _table(_SPEND_COLUMNS, [fields]))


def prune(arguments: Namespace) -> Report:
    dry_run = arguments.dry_run
    with _open(arguments, "read" if dry_run else "change") as sume:
        pruning = operations.prune(sume._session, arguments.older_than, dry_run)
        claims = _spool_claims(sume._session.runner.iterate(pruning), arguments)
    summary = [
        f"{'Would prune' if dry_run else 'Pruned'} {count(len(claims), 'claim')}. A pruned call "
        "can be bought again if it is made again.",
        "Open claims, jobs that may still run, uploads, budgets and what was spent all stay.",
    ]
    listing = _table(_CLAIM_COLUMNS, claims) if dry_run and claims else ()
    return Report({"dry_run": dry_run, "claims": claims}, chain(listing, summary))


def reconcile(arguments: Namespace) -> Report:
    keys, reason = {name: Spool() for name in _RECONCILED}, ""
    with _open(arguments, "change", sends=True, key_retention=arguments.older_than) as sume:
        target.list_jobs(sume)  # a bad API key fails the command, and not each claim
        session, ledger = sume._session, sume._session.ledger
        pages = operations.claims(session, business_id=arguments.business_id, only_unsettled=True)
        now = ledger.now()
        while (page := session.runner.run(pages.more())) is not None:
            due = [claim for claim in page if claim.state != "open" or session.is_old(claim, now)]
            report = session.runner.run(recovery.reconcile(session, due))
            keys["adopted"].extend(report.adopted)
            keys["unreachable"].extend(report.unreachable)
            reason = next(iter(report.unreachable.values()), reason)
            for key, claim in ledger.find_many(claim.key for claim in page).items():
                if claim.state == "accepted":
                    keys["settled" if claim.is_settled else "unsettled"].extend([key])
                elif claim.state == "open":
                    keys["open"].extend([key])
    if not keys["unreachable"]:
        del keys["unreachable"]
    lines = list(table((len(keys[name]), name, _RECONCILED[name]) for name in keys))
    if reason:
        lines.append(f"One of the errors: {reason}")
    if keys["open"]:
        lines.append("To see what is open, run `sume-client ledger list --state open`.")
    return Report(keys, lines)


@contextmanager
def _open(
    arguments: Namespace,
    purpose: Literal["read", "change", "create"],
    *,
    sends: bool = False,
    create_file: bool = False,
    **options: Any,
) -> Iterator[Sume]:
    """
    Open a client on the ledger. A mistyped URL must not create a new ledger, because an empty one
    would say that nothing was bought.
    """
    with closing(target.store(arguments)) as store:
        if store.label == "memory://":
            raise InputError(
                "A memory:// ledger exists only inside its own process. Name a durable one with "
                "--ledger or SUME_LEDGER_URL."
            )
        if not create_file and (path := target.missing_file(store)):
            raise InputError(
                f"There is no ledger at {path}. Check --ledger or SUME_LEDGER_URL: an absolute "
                "path has four slashes, sqlite:////. A first paid call creates a ledger, and so "
                "does `ledger budget --create`."
            )
    key = target.api_key("this command asks Sume") if sends else target.records_key(arguments)
    with target.connect(arguments, key, **options) as sume, ExitStack() as stack:
        if purpose != "create":
            stack.enter_context(target.leaving_ledger_as_it_is(sume, may_upgrade=purpose != "read"))
        yield sume


def _key(arguments: Namespace) -> str:
    given: list[str] = [key for key in (arguments.key, arguments.key_option) if key is not None]
    if len(given) != 1:
        raise InputError("Name one claim: KEY, or --key=KEY if it starts with a dash.")
    return given[0]


def _not_found(what: str, arguments: Namespace, sume: Sume) -> str:
    """Say where we looked, because the usual cause is that the records are somewhere else."""
    namespace = target.namespace(arguments)
    owner = "this API key" if namespace is None else f"the namespace {namespace!r}"
    return f"{what} in {target.store(arguments).label}, for {sume.base_url} and {owner}."


def _spool_claims(claims: Iterable[Claim], arguments: Namespace) -> Spool:
    return Spool(map(_claim if arguments.json else _summary, claims))


def _table(columns: dict[str, str], records: Iterable[dict[str, Any]]) -> Iterator[str]:
    rows = ([record[field] for field in columns.values()] for record in records)
    return table(chain([list(columns)], rows))


# Users' scripts depend on these names, so they are written out and not taken from the records.


def _claim(claim: Claim) -> dict[str, Any]:
    return _summary(claim) | {"status_url": from_claim(claim).status_url}


def _summary(claim: Claim) -> dict[str, Any]:
    """Return the fields that need no parsing of the receipt, which is slow in a long list."""
    return {
        "key": claim.key,
        "sent_key": claim.sent_key,
        "state": claim.state,
        "route": claim.route,
        "business_id": claim.business_id,
        "take": claim.take,
        "created_at": timestamp(claim.created_at),
        "open_since": timestamp(claim.open_since),
        "job_id": claim.job_id,
        "job_status": claim.job_status,
        "reserved_usd": claim.reserved_usd,
        "cost_usd": claim.cost_usd,
    }


def _labels(claim: Claim) -> dict[str, Any]:
    return {"model": claim.model, "tags": claim.tags, "settled_at": timestamp(claim.settled_at)}


def _spend(spend: Spend) -> dict[str, Any]:
    return {field: getattr(spend, field) for field in _SPEND_COLUMNS.values()}
