"""`sume-client live`: tests the client's assumptions against the real service."""

from __future__ import annotations

import sys
import tempfile
import time
import uuid
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import httpx

from .. import errors
from ..money import read_budget, read_micros, round_up_to_cent, to_micros, to_usd
from ..runtime.call import dig
from ..transport.settings import setting
from . import target
from .output import Report, count, explain, say, table

if TYPE_CHECKING:
    from sume_client import Receipt, Sume

FREE = {
    "job_list": "The key can list jobs, and they are in data.jobs",
    "error_code": "An unknown job is a 404 with an error code",
    "balance": "/v1/open/balance gives the balance in millionths of a dollar",
    "catalog": "/v1/open/catalog prices a text-to-image model",
    "estimate": "/v1/open/estimate gives a price in millionths of a dollar",
    "clamp": "The estimate refuses too long a video, or says which duration it priced",
    "route_price": "The catalog names the routes that have no model field",
}
PAID = {
    "receipt": "A first submit returns a job id and is not marked as a repeat",
    "key_in_list": "The job list shows the job with its key",
    "result": "Polling the job leads to an image",
    "download": "The image downloads without the API key",
    "cost": "The final cost is given, and is within the estimate",
    "replay": "The same key and body give the same job",
    "replay_flag": "That reply is marked idempotency_hit",
    "conflict": "The same key with another body is a 409 idempotency_conflict",
    "conflict_job": "That error names the first job",
    "one_job": "The three submits made one job",
}
OPTIONAL = {"second_key": "A second API key of the workspace can read a job"}
#: Always reported as untested, so that a report with no failures does not seem to cover them.
NOT_TESTABLE = {
    "key_lifetime": "Sume remembers a key for key_retention",
    "refusals": "A request that is refused with an error code costs nothing",
    "runs": "An Agent Completion stays within its cap and can be polled",
    "uploads": "An uploaded file can be used in a request",
    "webhooks": "Webhooks are signed as verify_webhook expects",
}

#: How many of the catalog's cheapest images to ask an estimate for.
_ESTIMATES = 8
_SUBMITS = 3
_SETTLING_PAUSE = 1.0
_NO_SUCH_JOB = "job_00000000-0000-4000-8000-000000000000"


def live(arguments: Namespace) -> Report:
    if arguments.ledger is not None or arguments.namespace is not None:
        raise errors.InputError("live opens no ledger, so it takes no --ledger or --namespace.")
    key = target.api_key("this command asks Sume")
    connect = partial(target.connect, arguments, key=key, ledger="memory://", timeout=60)
    findings, purchase = Findings(), None
    with connect() as sume:
        images = _check_free(sume, findings)
        if arguments.max_usd is None:
            findings.skip(PAID, "It needs --max-usd.")
        elif image := _affordable(images, limit := read_budget(arguments.max_usd), findings):
            checks = _PaidChecks(sume, connect, image, limit, findings, image.worst_micros)
            purchase = checks.run(arguments.wait.total_seconds())
        second_key = setting(None, "api_key", "SUME_SECOND_API_KEY")
        if second_key not in (None, key) and findings.held("job_list"):
            with findings.testing("second_key"), connect(key=second_key) as second:
                for job in target.list_jobs(sume) or ():
                    second.request("GET", f"/v1/jobs/{dig(job, 'id')}")
                    findings.record("second_key", True, "")
    findings.skip(OPTIONAL, "It needs another key in SUME_SECOND_API_KEY, and a job in the list.")
    findings.skip(NOT_TESTABLE, "This command cannot test it.")
    asked = FREE | ({} if arguments.max_usd is None else PAID) | (OPTIONAL if second_key else {})
    return _report(sume.base_url, findings, asked, purchase)


class Findings(dict[str, tuple[str, str]]):
    """Whether each assumption is held, failed or untested, and what was observed."""

    def held(self, name: str) -> bool:
        return name in self and self[name][0] == "held"

    def record(self, name: str, held: bool, detail: str) -> None:
        self[name] = "held" if held else "failed", detail

    def skip(self, names: Iterable[str], why: str) -> None:
        for name in names:
            self.setdefault(name, ("untested", why))

    @contextmanager
    def testing(self, name: str) -> Iterator[None]:
        """If the block raises a `SumeError`, record it as the result for `name` and continue."""
        try:
            yield
        except errors.OutcomeUnknownError as error:
            # The error's own advice is to resolve the claim, but this ledger is only in memory.
            lost = f"It may have been bought: look for {error.idempotency_key} in the dashboard."
            cause = error.__cause__ or error
            status = cause.status_code if isinstance(cause, errors.UnexpectedReplyError) else None
            is_success = status in range(200, 300)  # So Sume answered, but not with a receipt.
            self[name] = "failed" if is_success else "untested", f"{lost} {explain(cause)}"
        except errors.SumeError as error:
            self[name] = "failed" if _is_evidence(error) else "untested", explain(error)


def _is_evidence(error: errors.SumeError) -> bool:
    """Whether the error shows how Sume works. A bad key, no money or an outage shows nothing."""
    if isinstance(error, errors.APIError):
        status = error.status_code or 0
        return not error.retryable and status < 500 and status not in (401, 402, 403)
    return isinstance(error, errors.TransferError)


class _Image(NamedTuple):
    """One model at its cheapest tier."""

    model: str
    #: The request fields. Without those that select a tier, Sume uses the most expensive one.
    fields: dict[str, str]
    #: The tier's price: first from the catalog, later from the estimate.
    micros: int
    #: What it costs if Sume ignores the tier.
    highest_micros: int

    @property
    def worst_micros(self) -> int:
        return round_up_to_cent(max(self.micros, self.highest_micros))


def _check_free(sume: Sume, findings: Findings) -> list[_Image]:
    """Return the images that Sume has estimated, cheapest first."""
    with findings.testing("job_list"):
        is_list = target.list_jobs(sume) is not None
        findings.record("job_list", is_list, "" if is_list else "The reply has no such list.")
    if not findings.held("job_list"):
        findings.skip(FREE, "See job_list.")
        return []

    with findings.testing("error_code"):
        try:
            sume.request("GET", f"/v1/jobs/{_NO_SUCH_JOB}")
            findings.record("error_code", False, "The request succeeded.")
        except errors.NotFoundError as error:
            findings.record("error_code", bool(error.code), f"The code was {error.code}.")

    with findings.testing("balance"):
        micros = dig(sume.request("GET", "/v1/open/balance"), "data", "balance_usd_micros")
        # Leave out the amount, so that users can share the report.
        detail = f"The type of balance_usd_micros was {type(micros).__name__}."
        findings.record("balance", type(micros) is int, detail)

    rows, listed = [], []
    with findings.testing("catalog"):
        rows = _list(dig(sume.request("GET", "/v1/open/catalog"), "data", "models"))
        listed = sorted(filter(None, map(_read_image, rows)), key=lambda image: image.micros)
        findings.record("catalog", bool(listed), f"Models found: {len(listed)}.")
    estimated = []
    for image in listed[:_ESTIMATES]:
        with findings.testing("estimate"):
            micros = dig(_estimate(sume, image.model, image.fields), "usd_micros")
            if type(micros) is int and micros > 0:
                estimated.append(image._replace(micros=micros))
            else:
                findings.record("estimate", False, f"usd_micros was {micros!r} for {image.model}.")
    estimated.sort(key=lambda image: image.micros)
    if estimated:  # Some models have no estimate, so one price is enough to pass.
        cheapest = estimated[0]
        findings.record("estimate", True, f"{cheapest.model} is ${to_usd(cheapest.micros)}.")
        _check_clamp(sume, rows, findings)
        routed = sum(bool(dig(row, "capabilities", "routes")) for row in rows)
        findings.record("route_price", routed > 0, f"Rows with capabilities.routes: {routed}.")
    findings.skip(FREE, "See catalog and estimate.")
    return estimated


def _check_clamp(sume: Sume, rows: list[Any], findings: Findings) -> None:
    for row in rows:
        longest = dig(row, "capabilities", "duration_seconds", "max")
        if type(longest) is int and dig(row, "capabilities", "text_to_video"):
            with findings.testing("clamp"):
                try:
                    reply = _estimate(sume, dig(row, "id"), {"duration": longest + 1})
                except errors.BadRequestError:
                    return findings.record("clamp", True, "It refused.")
                priced = dig(reply, "billing", "duration_seconds")
                findings.record("clamp", priced is not None, f"{longest + 1} s became {priced}.")
            return


def _estimate(sume: Sume, model: str, fields: dict[str, Any]) -> Any:
    body = {"model": model, "input": fields}
    return dig(sume.request("POST", "/v1/open/estimate", json=body), "data")


def _read_image(row: Any) -> _Image | None:
    """Read a row of the catalog, if its model needs only a prompt to make an image."""
    model, from_text = dig(row, "id"), dig(row, "capabilities", "text_to_image") is not False
    options = _list(dig(row, "pricing", "options"))
    priced = {micros: option for option in options if (micros := read_micros(dig(option, "usd")))}
    if not (isinstance(model, str) and dig(row, "kind") == "image" and from_text and priced):
        return None
    cheapest = priced[min(priced)]
    tier = {name: cheapest[name] for name in ("resolution", "quality") if cheapest.get(name)}
    top = read_micros(dig(row, "pricing", "to_usd")) or 0
    return _Image(model, {"prompt": "A red circle", **tier}, min(priced), max(top, *priced))


def _affordable(images: list[_Image], limit_micros: int, findings: Findings) -> _Image | None:
    """The first image that fits the limit even if Sume ignores both the key and the tier."""
    for image in images:
        if _SUBMITS * image.worst_micros <= limit_micros:
            return image
    least = _SUBMITS * min((image.worst_micros for image in images), default=0)
    why = f"It needs --max-usd {to_usd(least)} or more." if least else "No image has a price."
    findings.skip(PAID, why)
    return None


@dataclass(repr=False)
class _PaidChecks:
    """Buys one image, repeats the request, then uses its key again for another prompt."""

    _sume: Sume
    _connect: Callable[..., Sume]
    _image: _Image
    _limit_micros: int
    _findings: Findings
    #: The highest price seen so far.
    _price_micros: int
    #: Random, because a key from an earlier run would make the first submit a repeat.
    _key: str = field(default_factory=lambda: f"first-contact-{uuid.uuid4().hex}")
    _job_ids: list[str] = field(default_factory=list)
    _submits: int = 0
    _cost_micros: int | None = None

    def run(self, wait: float) -> dict[str, Any]:
        # Print the key first, so that a user who interrupts the wait can still find the job.
        say([f"Buying one {self._image.model} image under the key {self._key}."], sys.stderr)
        with httpx.Client() as self._http:
            self._check_all(wait)
        return {
            "model": self._image.model,
            "idempotency_key": self._key,
            "job_ids": self._job_ids,
            "submits": self._submits,
            "estimate_usd": to_usd(self._image.micros),
            "cost_usd": None if self._cost_micros is None else to_usd(self._cost_micros),
            "worst_case_usd": to_usd(self._submits * self._price_micros),
        }

    def _check_all(self, wait: float) -> None:
        findings = self._findings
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
        if self._cost_micros is None:
            return findings.skip(PAID, "The image's cost is not known, so nothing more was sent.")
        with findings.testing("replay"):
            again = self._submit()
            findings.record("replay", again.id == receipt.id, f"It gave {again.id!r}.")
            if again.id == receipt.id:
                findings.record("replay_flag", again.idempotency_hit, "")
        with findings.testing("conflict"):
            try:
                other = self._submit(prompt="A blue circle")
                findings.record("conflict", False, f"It was accepted, as {other.id!r}.")
            except errors.IdempotencyConflictError as error:
                status, named = error.status_code, error.job_id
                findings.record("conflict", status == 409, f"The status was {status}.")
                findings.record("conflict_job", named == receipt.id, f"It named {named}.")
        if findings.held("key_in_list") and self._submits >= _SUBMITS:
            with findings.testing("one_job"):
                jobs = sorted({*self._listed_job_ids(), *self._job_ids})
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
        self._cost_micros = cost = to_micros(result.cost_usd)
        if cost is None:
            return self._findings.skip(["cost"], "It was not final in time. Use a longer --wait.")
        self._note_price(cost)
        estimate = self._image.micros
        detail = f"It cost ${to_usd(cost)}, and the estimate was ${to_usd(estimate)}."
        self._findings.record("cost", cost <= round_up_to_cent(estimate), detail)

    def _submit(self, **changes: str) -> Receipt:
        transport = httpx.MockTransport(self._send_within_limit)  # It only calls that method.
        # A new client has an empty ledger, so every submit reaches Sume.
        with self._connect(transport=transport, max_retries=0) as sume:
            receipt = sume.request(
                "POST",
                "/v1/image-router/generate",
                json={"model": self._image.model, **self._image.fields, **changes},
                generation_spend_cap_usd=to_usd(self._price_micros),
                idempotency_key=self._key,
            )
        self._note_price(read_micros(dig(receipt.raw, "data", "usage", "usd")) or 0)
        if receipt.id and receipt.id not in self._job_ids:
            self._job_ids.append(receipt.id)
        return receipt

    def _send_within_limit(self, request: httpx.Request) -> httpx.Response:
        """Count every submit as bought, below the client, so that no assumption is relied on."""
        if "idempotency-key" in request.headers:  # Only paid calls have this header.
            if (self._submits + 1) * self._price_micros > self._limit_micros:
                price = to_usd(self._price_micros)
                raise errors.SpendCapError(f"Not sent: another ${price} could exceed --max-usd.")
            self._submits += 1
        return self._http.send(request, stream=True)

    def _note_price(self, micros: int) -> None:
        self._price_micros = max(self._price_micros, round_up_to_cent(micros))

    def _listed_job_ids(self) -> list[str]:
        """Return the ids of the jobs with our key, from the first page of the job list."""
        jobs = target.list_jobs(self._sume, limit=100) or ()
        return [str(dig(job, "id")) for job in jobs if dig(job, "idempotency_key") == self._key]


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _report(
    base_url: str, findings: Findings, asked: Iterable[str], purchase: dict[str, Any] | None
) -> Report:
    assumptions = [
        {"name": name, "status": findings[name][0], "assumption": text, "detail": findings[name][1]}
        for name, text in (FREE | PAID | OPTIONAL | NOT_TESTABLE).items()
    ]
    totals = Counter(status for status, _ in findings.values())
    ok = all(map(findings.held, asked))
    rows = ((e["status"], e["name"], f"{e['assumption']}. {e['detail']}") for e in assumptions)
    summary = ", ".join(f"{totals[status]} {status}" for status in ("held", "failed", "untested"))
    lines = [*table(rows), "", f"{base_url}: {summary}."]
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
