"""The paid checks: buy one image, repeat the request, then reuse its key for another prompt."""

from __future__ import annotations

import tempfile
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...errors import IdempotencyConflictError
from ...jobs.receipt import Receipt
from ...jobs.result import Result
from ...money import read_micros, to_micros, to_usd
from ...runtime.call import dig
from .findings import PAID, Findings
from .images import PricedImage
from .limiter import SpendLimiter, round_up_to_cent

if TYPE_CHECKING:
    from sume_client import Sume

SUBMITS = 3
_SETTLING_PAUSE = 1.0


class PaidChecks:
    def __init__(
        self,
        sume: Sume,
        new_client: Callable[[], Sume],
        limiter: SpendLimiter,
        image: PricedImage,
        findings: Findings,
    ) -> None:
        """`new_client` returns a client with an empty ledger, so every submit reaches Sume."""
        self._sume = sume
        self._new_client = new_client
        self._limiter = limiter
        self._image = image
        self._findings = findings
        #: Random, because a key from an earlier run would make the first submit a repeat.
        self.key = f"first-contact-{uuid.uuid4().hex}"
        self.job_ids: list[str] = []
        self.cost_micros: int | None = None

    def run(self, wait: float) -> None:
        findings = self._findings
        self._limiter.note_price(max(self._image.micros, self._image.highest_micros))
        with findings.testing("receipt"):
            receipt = self._submit()
            is_new = bool(receipt.id) and not receipt.idempotency_hit
            detail = f"The id was {receipt.id!r}, and idempotency_hit {receipt.idempotency_hit}."
            findings.record("receipt", is_new, detail)
        if not findings.held("receipt"):
            return findings.skip(PAID, "See receipt.")
        with findings.testing("key_in_list"):
            listed = self._listed_job_ids()
            findings.record("key_in_list", receipt.id in listed, f"Jobs with this key: {listed}.")
        with findings.testing("result"):
            self._check_result(self._sume.resume(receipt.to_dict()), time.monotonic() + wait)
        if self.cost_micros is None:
            return findings.skip(PAID, "The image's cost is not known, so nothing more was sent.")
        with findings.testing("replay"):
            self._check_replay(receipt.id)
        with findings.testing("conflict"):
            self._check_conflict(receipt.id)
        if findings.held("key_in_list") and self._limiter.submits >= SUBMITS:
            with findings.testing("one_job"):
                jobs = sorted({*self._listed_job_ids(), *self.job_ids})
                findings.record("one_job", len(jobs) == 1, f"Jobs with this key: {jobs}.")
        findings.skip(PAID, "It depends on an earlier check that did not hold.")

    def _check_result(self, receipt: Receipt, deadline: float) -> None:
        result = receipt.wait(max(deadline - time.monotonic(), 0))
        is_image = result.output is not None and result.output.type == "image"
        kinds = [artifact.type for artifact in result.artifacts]
        self._findings.record("result", is_image, f"It ended {result.status}, with {kinds}.")
        if result.output:
            with self._findings.testing("download"), tempfile.TemporaryDirectory() as folder:
                size = self._sume.download(result.output, folder).stat().st_size
                self._findings.record("download", size > 0, f"It has {size:,} bytes.")
        with self._findings.testing("cost"):
            while result.cost_usd is None and (left := deadline - time.monotonic()) > 0:
                time.sleep(min(left, _SETTLING_PAUSE))
                result = receipt.wait(left)
            self._check_cost(result)

    def _check_cost(self, result: Result) -> None:
        self.cost_micros = cost = to_micros(result.cost_usd)
        if cost is None:
            return self._findings.skip(["cost"], "It was not final in time. Use a longer --wait.")
        self._limiter.note_price(cost)
        estimate = self._image.micros
        detail = f"It cost ${to_usd(cost)}, and the estimate was ${to_usd(estimate)}."
        self._findings.record("cost", cost <= round_up_to_cent(estimate), detail)

    def _check_replay(self, job_id: str) -> None:
        again = self._submit()
        self._findings.record("replay", again.id == job_id, f"It gave {again.id!r}.")
        if again.id == job_id:
            hit = again.idempotency_hit
            self._findings.record(
                "replay_flag", hit, "" if hit else "The flag was missing or false."
            )

    def _check_conflict(self, job_id: str) -> None:
        try:
            other = self._submit(prompt="A blue circle")
        except IdempotencyConflictError as error:
            status = error.status_code
            self._findings.record("conflict", status == 409, f"The status was {status}.")
            self._findings.record(
                "conflict_job", error.job_id == job_id, f"It named {error.job_id}."
            )
        else:
            self._findings.record("conflict", False, f"It was accepted, as {other.id!r}.")

    def _submit(self, **changes: str) -> Receipt:
        with self._new_client() as sume:
            receipt = sume.request(
                "POST",
                "/v1/image-router/generate",
                json={"model": self._image.model, **self._image.fields, **changes},
                generation_spend_cap_usd=to_usd(self._limiter.price_micros),
                idempotency_key=self.key,
            )
        self._limiter.note_price(read_micros(dig(receipt.raw, "data", "usage", "usd")) or 0)
        if receipt.id and receipt.id not in self.job_ids:
            self.job_ids.append(receipt.id)
        return receipt

    def _listed_job_ids(self) -> list[str]:
        """Return the ids of the jobs with our key, from the first page of the job list."""
        jobs = dig(self._sume.request("GET", "/v1/jobs", params={"limit": 100}), "data", "jobs")
        return [
            str(dig(job, "id")) for job in jobs or [] if dig(job, "idempotency_key") == self.key
        ]
