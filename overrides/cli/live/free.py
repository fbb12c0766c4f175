"""The checks that cost nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...errors import NotFoundError
from ...money import to_usd
from ...runtime.call import dig
from ..target import list_one_job
from .findings import FREE, Findings
from .offers import Offer, read_offers

if TYPE_CHECKING:
    from sume_client import Sume

#: How many of the catalog's cheapest images are estimated.
ESTIMATES = 8
_NO_SUCH_JOB = "job_00000000-0000-4000-8000-000000000000"


def check_free(sume: Sume, findings: Findings) -> list[Offer]:
    """Return the images that Sume has estimated, cheapest first."""
    with findings.testing("job_list"):
        is_list = isinstance(dig(list_one_job(sume), "data", "jobs"), list)
        findings.judge("job_list", is_list, "" if is_list else "The reply has no such list.")
    if not findings.held("job_list"):
        findings.skip(FREE, "See job_list.")
        return []

    with findings.testing("error_code"):
        try:
            sume.request("GET", f"/v1/jobs/{_NO_SUCH_JOB}")
            findings.judge("error_code", False, "It was a success.")
        except NotFoundError as error:
            findings.judge("error_code", bool(error.code), f"The code was {error.code}.")

    with findings.testing("balance"):
        micros = dig(sume.request("GET", "/v1/open/balance"), "data", "balance_usd_micros")
        # Not the amount, so that the report can be shared.
        seen = f"The type of balance_usd_micros was {type(micros).__name__}."
        findings.judge("balance", type(micros) is int, seen)

    listed = []
    with findings.testing("catalog"):
        listed = read_offers(sume.request("GET", "/v1/open/catalog"))
        findings.judge("catalog", bool(listed), f"It prices {len(listed)}.")
    estimated = _estimate(sume, listed[:ESTIMATES], findings)
    findings.skip(FREE, "See catalog.")
    return estimated


def _estimate(sume: Sume, offers: list[Offer], findings: Findings) -> list[Offer]:
    estimated = []
    for offer in offers:
        with findings.testing("estimate"):
            body = {"model": offer.model, "input": offer.fields}
            micros = dig(sume.request("POST", "/v1/open/estimate", json=body), "data", "usd_micros")
            if type(micros) is int and micros > 0:
                estimated.append(offer._replace(micros=micros))
            else:
                findings.judge("estimate", False, f"usd_micros was {micros!r} for {offer.model}.")
    estimated.sort(key=lambda offer: offer.micros)
    if estimated:  # a model with no estimate is no surprise, so one price outweighs those findings
        cheapest = estimated[0]
        findings.judge("estimate", True, f"{cheapest.model} is ${to_usd(cheapest.micros)}.")
    return estimated
