"""`sume-client ledger ...`"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..errors import InputError, NotFoundError
from ..ledger.records import Claim, Spend
from ..paid.recovery import how_to_resolve, recorded
from . import target
from .output import Report, count, table, timestamp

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
_RECONCILED = {
    "adopted": "The claim was open, and its job is in the list.",
    "settled": "The job has ended, and its cost is recorded.",
    "unsettled": "The job is still running, or its cost could not be read.",
    "open": "The claim is too young, or no listed job is known to be its own.",
}


def list_claims(arguments: Namespace) -> Report:
    with _open(arguments) as sume:
        found = sume.ledger.claims(state=arguments.state, business_id=arguments.business_id)
        nothing = _nothing("No claims match", arguments, sume)
    claims = [_claim(claim) for claim in found]
    return Report({"claims": claims}, _table(_CLAIM_COLUMNS, claims) or [nothing])


def show(arguments: Namespace) -> Report:
    key = _key(arguments)
    with _open(arguments) as sume:
        claim = sume.ledger.find(key)
        if claim is None:
            raise InputError(_nothing(f"No claim has the key or job id {key!r}", arguments, sume))
    fields = _claim(claim)
    lines = table(fields.items())
    if claim.state == "open":
        lines += [
            "",
            f"It may have been bought. Check Sume's dashboard, then {how_to_resolve(claim)}",
        ]
    return Report({"claim": fields}, lines)


def resolve(arguments: Namespace) -> Report:
    key, job_id, status_url = _key(arguments), arguments.job, arguments.status_url
    if job_id is None and status_url is not None:
        raise InputError("--status-url goes with --job, and not with --nothing-bought.")
    with _open(arguments, sends=job_id is not None and status_url is None) as sume:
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
    name = arguments.business_id
    with _open(arguments) as sume:
        found = sume.ledger.spends() if name is None else [sume.ledger.spend(name)]
        whose = "any business id" if name is None else repr(name)
        nothing = _nothing(f"There is no spend or budget of {whose}", arguments, sume)
    spends = [_spend(spend) for spend in found]
    has_any = any(spend.total_usd or spend.budget_usd is not None for spend in found)
    return Report({"spends": spends}, _table(_SPEND_COLUMNS, spends) if has_any else [nothing])


def budget(arguments: Namespace) -> Report:
    with _open(arguments, create=arguments.create) as sume:
        sume.ledger.set_budget(arguments.business_id, arguments.usd)
        fields = _spend(sume.ledger.spend(arguments.business_id))
    return Report({"spend": fields}, _table(_SPEND_COLUMNS, [fields]))


def prune(arguments: Namespace) -> Report:
    with _open(arguments) as sume:
        found = sume.ledger.prune(arguments.older_than, dry_run=arguments.dry_run)
    claims = [_claim(claim) for claim in found]
    lines = [
        *(_table(_CLAIM_COLUMNS, claims) if arguments.dry_run else []),
        f"{'Would prune' if arguments.dry_run else 'Pruned'} {count(len(claims), 'claim')}. A "
        "pruned call can be bought again if it is made again.",
        "Open claims, uploads, budgets and what was spent all stay.",
    ]
    return Report({"dry_run": arguments.dry_run, "claims": claims}, lines)


def reconcile(arguments: Namespace) -> Report:
    name = arguments.business_id
    with _open(arguments, sends=True, key_retention=arguments.older_than) as sume:
        # Reconciling passes over faults, so a bad key would look like nothing to do.
        target.list_one_job(sume)
        before = {c.key: c for c in sume.ledger.claims(business_id=name) if not c.is_settled}
        sume.ledger.reconcile(name)
        after = [c for c in sume.ledger.claims(business_id=name) if c.key in before]
    accepted = [claim for claim in after if claim.state == "accepted"]
    keys = {
        "adopted": [claim.key for claim in accepted if before[claim.key].state == "open"],
        "settled": [claim.key for claim in accepted if claim.is_settled],
        "unsettled": [claim.key for claim in accepted if not claim.is_settled],
        "open": [claim.key for claim in after if claim.state == "open"],
    }
    lines = table((len(keys[name]), name, meaning) for name, meaning in _RECONCILED.items())
    if keys["open"]:
        lines.append("To see what is open, run `sume-client ledger list --state open`.")
    return Report(keys, lines)


def _open(
    arguments: Namespace, *, sends: bool = False, create: bool = False, **options: Any
) -> Sume:
    """An empty ledger would say that nothing was bought, so a slip must not open one."""
    store = target.store(arguments)
    if store.label == "memory://":
        raise InputError(
            "A memory:// ledger lives inside its own process, so there is none here. Name a "
            "durable one with --ledger or SUME_LEDGER_URL."
        )
    if not create and (path := target.missing_ledger(store)):
        raise InputError(
            f"There is no ledger at {path}. Check --ledger or SUME_LEDGER_URL: an absolute path "
            "has four slashes, sqlite:////. A first paid call creates a ledger, and so does "
            "`ledger budget --create`."
        )
    key = target.api_key("this command asks Sume") if sends else target.records_key(arguments)
    return target.connect(arguments, key, **options)


def _key(arguments: Namespace) -> str:
    given: list[str] = [key for key in (arguments.key, arguments.key_option) if key is not None]
    if len(given) != 1:
        raise InputError("Name one claim: KEY, or --key=KEY if it starts with a dash.")
    return given[0]


def _nothing(what: str, arguments: Namespace, sume: Sume) -> str:
    """Say where we looked, for the usual cause is that the records are somewhere else."""
    namespace = arguments.namespace
    owner = "this API key" if namespace is None else f"the namespace {namespace!r}"
    return f"{what} in {target.store(arguments).label}, for {sume.base_url} and {owner}."


def _table(columns: dict[str, str], records: Sequence[dict[str, Any]]) -> list[str]:
    rows = [[record[field] for field in columns.values()] for record in records]
    return table([list(columns), *rows]) if rows else []


# These names are promised to scripts, so they are spelled out and not taken from the records.


def _claim(claim: Claim) -> dict[str, Any]:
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
        "status_url": recorded(claim).status_url,
        "reserved_usd": claim.reserved_usd,
        "cost_usd": claim.cost_usd,
    }


def _spend(spend: Spend) -> dict[str, Any]:
    return {field: getattr(spend, field) for field in _SPEND_COLUMNS.values()}
