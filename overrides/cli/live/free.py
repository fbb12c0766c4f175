"""The checks that cost nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...errors import NotFoundError
from ...money import to_usd
from ...runtime.call import dig
from ..target import list_one_job
from .findings import FREE, Findings
from .images import PricedImage, read_images

if TYPE_CHECKING:
    from sume_client import Sume

#: How many of the catalog's cheapest images to ask an estimate for.
ESTIMATES = 8
_NO_SUCH_JOB = "job_00000000-0000-4000-8000-000000000000"


def check_free(sume: Sume, findings: Findings) -> list[PricedImage]:
    """Return the images that Sume has estimated, cheapest first."""
    with findings.testing("job_list"):
        is_list = isinstance(dig(list_one_job(sume), "data", "jobs"), list)
        findings.record("job_list", is_list, "" if is_list else "The reply has no such list.")
    if not findings.held("job_list"):
        findings.skip(FREE, "See job_list.")
        return []

    with findings.testing("error_code"):
        try:
            sume.request("GET", f"/v1/jobs/{_NO_SUCH_JOB}")
            findings.record("error_code", False, "The request succeeded.")
        except NotFoundError as error:
            findings.record("error_code", bool(error.code), f"The code was {error.code}.")

    with findings.testing("balance"):
        micros = dig(sume.request("GET", "/v1/open/balance"), "data", "balance_usd_micros")
        # Leave out the amount, so that users can share the report.
        detail = f"The type of balance_usd_micros was {type(micros).__name__}."
        findings.record("balance", type(micros) is int, detail)

    listed = []
    with findings.testing("catalog"):
        listed = read_images(sume.request("GET", "/v1/open/catalog"))
        findings.record("catalog", bool(listed), f"Models found: {len(listed)}.")
    estimated = _estimate(sume, listed[:ESTIMATES], findings)
    findings.skip(FREE, "See catalog.")
    return estimated


def _estimate(sume: Sume, images: list[PricedImage], findings: Findings) -> list[PricedImage]:
    estimated = []
    for image in images:
        with findings.testing("estimate"):
            body = {"model": image.model, "input": image.fields}
            micros = dig(sume.request("POST", "/v1/open/estimate", json=body), "data", "usd_micros")
            if type(micros) is int and micros > 0:
                estimated.append(image._replace(micros=micros))
            else:
                findings.record("estimate", False, f"usd_micros was {micros!r} for {image.model}.")
    estimated.sort(key=lambda image: image.micros)
    if estimated:  # Some models have no estimate, so one price is enough to pass.
        cheapest = estimated[0]
        findings.record("estimate", True, f"{cheapest.model} is ${to_usd(cheapest.micros)}.")
    return estimated
