"""Runs the free checks, then the paid ones if there is a limit, and reports."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any

from ...errors import InputError
from ...money import read_budget, to_usd
from .. import target
from ..output import Report, count, say, table
from .findings import FREE, OUT_OF_REACH, PAID, Findings
from .free import check_free
from .meter import Meter, whole_cents
from .offers import Offer
from .paid import SUBMITS, Trial

if TYPE_CHECKING:
    from collections.abc import Callable

    from sume_client import Sume


def live(arguments: Namespace) -> Report:
    if arguments.ledger is not None or arguments.namespace is not None:
        raise InputError(
            "live keeps its records in memory, so it takes no --ledger or --namespace."
        )
    key = target.api_key("this command asks Sume")
    connect = partial(target.connect, arguments, key, ledger="memory://", timeout=60)
    findings, purchase = Findings(), None
    with connect() as sume:
        offers = check_free(sume, findings)
        if arguments.max_usd is None:
            findings.skip(PAID, "It needs --max-usd.")
        else:
            purchase = _buy(sume, connect, offers, findings, arguments)
    findings.skip(OUT_OF_REACH, "This command cannot test it.")
    asked = FREE if arguments.max_usd is None else FREE | PAID
    return _report(sume.base_url, findings, purchase, ok=all(map(findings.held, asked)))


def _buy(
    sume: Sume,
    connect: Callable[..., Sume],
    offers: list[Offer],
    findings: Findings,
    arguments: Namespace,
) -> dict[str, Any] | None:
    meter = Meter(read_budget(arguments.max_usd))
    offer = next((offer for offer in offers if _worst_case(offer) <= meter.limit_micros), None)
    if offer is None:
        least = min(map(_worst_case, offers), default=None)
        why = f"It needs --max-usd {to_usd(least)} or more." if least else "No image has a price."
        findings.skip(PAID, why)
        return None
    trial = Trial(sume, partial(connect, transport=meter, max_retries=0), meter, offer, findings)
    # Said first, so that whoever interrupts the wait can still find the job.
    say([f"Buying one {offer.model} image under the key {trial.key}."], sys.stderr)
    trial.run(arguments.wait.total_seconds())
    return {
        "model": offer.model,
        "idempotency_key": trial.key,
        "job_ids": trial.job_ids,
        "submits": meter.submits,
        "estimate_usd": to_usd(offer.micros),
        "cost_usd": None if trial.cost_micros is None else to_usd(trial.cost_micros),
        "worst_case_usd": to_usd(meter.submits * meter.price_micros),
    }


def _worst_case(offer: Offer) -> int:
    """What the trial costs if Sume ignores both the key and the tier."""
    return SUBMITS * whole_cents(max(offer.micros, offer.dearest_micros))


def _report(
    base_url: str, findings: Findings, purchase: dict[str, Any] | None, *, ok: bool
) -> Report:
    assumptions = [
        {"name": name, "status": findings[name][0], "assumption": text, "detail": findings[name][1]}
        for name, text in (FREE | PAID | OUT_OF_REACH).items()
    ]
    totals = Counter(status for status, _ in findings.values())
    lines = table(
        (row["status"], row["name"], f"{row['assumption']}. {row['detail']}") for row in assumptions
    )
    summary = ", ".join(f"{totals[status]} {status}" for status in ("held", "failed", "untested"))
    lines += ["", f"{base_url}: {summary}."]
    if purchase is None:
        lines.append("Nothing was bought.")
    else:
        lines.append(
            f"{count(purchase['submits'], 'submit')} gave "
            f"{', '.join(purchase['job_ids']) or 'no job id'}. If Sume charged for every submit, "
            f"that is ${purchase['worst_case_usd']}."
        )
    data = {"ok": ok, "base_url": base_url, "assumptions": assumptions, "purchase": purchase}
    return Report(data, lines, ok)
