"""Runs the free checks, then the paid checks if `--max-usd` is given, and builds the report."""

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
from .findings import FREE, NOT_TESTABLE, PAID, Findings
from .free import check_free
from .images import PricedImage
from .limiter import SpendLimiter, round_up_to_cent
from .paid import SUBMITS, PaidChecks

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
        images = check_free(sume, findings)
        if arguments.max_usd is None:
            findings.skip(PAID, "It needs --max-usd.")
        else:
            purchase = _buy(sume, connect, images, findings, arguments)
    findings.skip(NOT_TESTABLE, "This command cannot test it.")
    asked = FREE if arguments.max_usd is None else FREE | PAID
    return _report(sume.base_url, findings, purchase, ok=all(map(findings.held, asked)))


def _buy(
    sume: Sume,
    connect: Callable[..., Sume],
    images: list[PricedImage],
    findings: Findings,
    arguments: Namespace,
) -> dict[str, Any] | None:
    limiter = SpendLimiter(read_budget(arguments.max_usd))
    image = next((image for image in images if _worst_case(image) <= limiter.limit_micros), None)
    if image is None:
        least = min(map(_worst_case, images), default=None)
        why = f"It needs --max-usd {to_usd(least)} or more." if least else "No image has a price."
        findings.skip(PAID, why)
        return None
    checks = PaidChecks(
        sume, partial(connect, transport=limiter, max_retries=0), limiter, image, findings
    )
    # Print the key first, so that a user who interrupts the wait can still find the job.
    say([f"Buying one {image.model} image under the key {checks.key}."], sys.stderr)
    checks.run(arguments.wait.total_seconds())
    return {
        "model": image.model,
        "idempotency_key": checks.key,
        "job_ids": checks.job_ids,
        "submits": limiter.submits,
        "estimate_usd": to_usd(image.micros),
        "cost_usd": None if checks.cost_micros is None else to_usd(checks.cost_micros),
        "worst_case_usd": to_usd(limiter.submits * limiter.price_micros),
    }


def _worst_case(image: PricedImage) -> int:
    """What the paid checks cost if Sume ignores both the key and the requested tier."""
    return SUBMITS * round_up_to_cent(max(image.micros, image.highest_micros))


def _report(
    base_url: str, findings: Findings, purchase: dict[str, Any] | None, *, ok: bool
) -> Report:
    assumptions = [
        {"name": name, "status": findings[name][0], "assumption": text, "detail": findings[name][1]}
        for name, text in (FREE | PAID | NOT_TESTABLE).items()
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
