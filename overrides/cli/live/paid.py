"""The checks that buy one image: submit it, submit it again, then submit another under its key."""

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
from .meter import Meter, whole_cents
from .offers import Offer

if TYPE_CHECKING:
    from sume_client import Sume

SUBMITS = 3
_SETTLING_PAUSE = 1.0


class Trial:
    def __init__(
        self,
        sume: Sume,
        submitter: Callable[[], Sume],
        meter: Meter,
        offer: Offer,
        findings: Findings,
    ) -> None:
        """`submitter` gives a client with an empty ledger, so that Sume has to answer."""
        self._sume = sume
        self._submitter = submitter
        self._meter = meter
        self._offer = offer
        self._findings = findings
        #: Random, for a key from an earlier run would make the first submit a repeat.
        self.key = f"first-contact-{uuid.uuid4().hex}"
        self.job_ids: list[str] = []
        self.cost_micros: int | None = None

    def run(self, wait: float) -> None:
        findings = self._findings
        self._meter.saw_price(max(self._offer.micros, self._offer.dearest_micros))
        with findings.testing("receipt"):
            receipt = self._submit()
            is_new = bool(receipt.id) and not receipt.idempotency_hit
            seen = f"The id was {receipt.id!r}, and idempotency_hit {receipt.idempotency_hit}."
            findings.judge("receipt", is_new, seen)
        if not findings.held("receipt"):
            return findings.skip(PAID, "See receipt.")
        with findings.testing("key_in_list"):
            listed = self._listed()
            findings.judge("key_in_list", receipt.id in listed, f"Under the key: {listed}.")
        with findings.testing("result"):
            self._follow(self._sume.resume(receipt.to_dict()), time.monotonic() + wait)
        if self.cost_micros is None:
            return findings.skip(PAID, "The image's cost is not known, so nothing more was sent.")
        with findings.testing("replay"):
            self._replay(receipt.id)
        with findings.testing("conflict"):
            self._conflict(receipt.id)
        if findings.held("key_in_list") and self._meter.submits >= SUBMITS:
            with findings.testing("one_job"):
                jobs = sorted({*self._listed(), *self.job_ids})
                findings.judge("one_job", len(jobs) == 1, f"Under the key: {jobs}.")
        findings.skip(PAID, "It rests on a check above that did not hold.")

    def _follow(self, receipt: Receipt, deadline: float) -> None:
        result = receipt.wait(max(deadline - time.monotonic(), 0))
        is_image = result.output is not None and result.output.type == "image"
        kinds = [artifact.type for artifact in result.artifacts]
        self._findings.judge("result", is_image, f"It ended {result.status}, with {kinds}.")
        if result.output:
            with self._findings.testing("download"), tempfile.TemporaryDirectory() as folder:
                size = self._sume.download(result.output, folder).stat().st_size
                self._findings.judge("download", size > 0, f"It has {size:,} bytes.")
        with self._findings.testing("cost"):
            while result.cost_usd is None and (left := deadline - time.monotonic()) > 0:
                time.sleep(min(left, _SETTLING_PAUSE))
                result = receipt.wait(left)
            self._judge_cost(result)

    def _judge_cost(self, result: Result) -> None:
        self.cost_micros = cost = to_micros(result.cost_usd)
        if cost is None:
            return self._findings.skip(["cost"], "It was not final in time. Raise --wait.")
        self._meter.saw_price(cost)
        estimate = self._offer.micros
        seen = f"It cost ${to_usd(cost)}, and the estimate was ${to_usd(estimate)}."
        self._findings.judge("cost", cost <= whole_cents(estimate), seen)

    def _replay(self, job_id: str) -> None:
        again = self._submit()
        self._findings.judge("replay", again.id == job_id, f"It gave {again.id!r}.")
        if again.id == job_id:
            hit = again.idempotency_hit
            self._findings.judge("replay_flag", hit, "" if hit else "It was not.")

    def _conflict(self, job_id: str) -> None:
        try:
            other = self._submit(prompt="A blue circle")
        except IdempotencyConflictError as error:
            status = error.status_code
            self._findings.judge("conflict", status == 409, f"The status was {status}.")
            self._findings.judge(
                "conflict_job", error.job_id == job_id, f"It named {error.job_id}."
            )
        else:
            self._findings.judge("conflict", False, f"It was accepted, as {other.id!r}.")

    def _submit(self, **changes: str) -> Receipt:
        with self._submitter() as sume:
            receipt = sume.request(
                "POST",
                "/v1/image-router/generate",
                json={"model": self._offer.model, **self._offer.fields, **changes},
                generation_spend_cap_usd=to_usd(self._meter.price_micros),
                idempotency_key=self.key,
            )
        self._meter.saw_price(read_micros(dig(receipt.raw, "data", "usage", "usd")) or 0)
        if receipt.id and receipt.id not in self.job_ids:
            self.job_ids.append(receipt.id)
        return receipt

    def _listed(self) -> list[str]:
        """Return the ids under our key on the list's first page."""
        jobs = dig(self._sume.request("GET", "/v1/jobs", params={"limit": 100}), "data", "jobs")
        return [
            str(dig(job, "id")) for job in jobs or [] if dig(job, "idempotency_key") == self.key
        ]
