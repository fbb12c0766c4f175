"""The paid routes. Every charge is created here, and every `Idempotency-Key` is remembered."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field, replace
from decimal import Decimal

from . import views
from .catalog import CAP, REMIX_MODEL, Catalog, PaidRoute
from .jobs import Caller, Charge, Job, Jobs
from .media import Media
from .messages import JSON, HttpError, Reply, Request, data_reply, invalid, json_reply
from .settings import Settings, dollars, rounded_up

_VALID_KEY = re.compile(r"[\x20-\x7e]{1,255}")

ScopedKey = tuple[str, ...]
"""The workspace, the scope (see `key_scope`) and the key."""


class StillInFlight(Exception):
    """The first request with this key has not been answered yet. Try again shortly."""


@dataclass(slots=True)
class _KeyRecord:
    request: Request
    outcome: Job | HttpError
    since: float
    waiting: set[Request] = field(default_factory=set)
    """The duplicates that arrived while `request` was in flight."""


class Submits:
    def __init__(self, settings: Settings, catalog: Catalog, jobs: Jobs, media: Media) -> None:
        self._settings = settings
        self._catalog = catalog
        self._jobs = jobs
        self._media = media
        self.keys: dict[ScopedKey, _KeyRecord] = {}
        self.charges: list[Charge] = []

    def submit(self, caller: Caller, request: Request, provider_failure: HttpError | None) -> Reply:
        route = self._catalog.routes[request.path]
        body = route.shape.read(request)
        if route.remix_mode and not body.keys() & {"image_urls", "preset_id"}:
            raise invalid({"image_urls": "or preset_id is required"})
        key = self._scoped_key(caller, request) if route.honours_keys else None
        if key in self.keys and (first := self._replay(self.keys[key], request)):
            return self._receipt(route, first, request, hit=True)

        self._media.check_uploads_readable(body)
        job = self._new_job(route, caller, request, body)

        def remember(outcome: Job | HttpError) -> None:
            if key is not None:
                self.keys[key] = _KeyRecord(request, outcome, job.created_at)

        try:
            caller.check_funds(job.reserved, job.created_at)
        except HttpError as refusal:
            remember(replace(refusal))
            raise
        limits = self._jobs.limits(caller.workspace)
        if not limits["queue_capacity_remaining"]:
            raise HttpError("queue_full", "The queue is full.", {"generation_limits": limits})

        self._jobs.add(job)
        if provider_failure is not None:  # The job is listed as failed, and nothing is charged.
            job.error = provider_failure
            self._jobs.end(job, "failed", job.created_at)
            if not provider_failure.retryable:  # A retryable refusal frees the key.
                remember(job)
            raise replace(provider_failure, details={"job": views.job_view(job, request)})
        self._jobs.enqueue(job)
        self.charges.append(job.charge)
        remember(job)
        return self._receipt(route, job, request, hit=False)

    def _new_job(self, route: PaidRoute, caller: Caller, request: Request, body: JSON) -> Job:
        model = route.catalog_id or str(body.get("model", "fake"))
        reserved, cost = map(rounded_up, self._reserved_and_cost(route, model, body))
        prefix = "run" if route.is_run else "job"
        charge = Charge(
            id=f"{prefix}_00000000-0000-4000-8000-{len(self._jobs.by_id) + 1:012}",
            path=request.path,
            idempotency_key=request.idempotency_key,
            body=body,
            usd=reserved,
            workspace=caller.workspace.name,
        )
        return Job(
            id=charge.id,
            caller=caller,
            charge=charge,
            model=REMIX_MODEL if route.remix_mode else model,
            output=route.output,
            is_run=route.is_run,
            artifact_bytes=self._settings.artifact_bytes,
            media_origin=request.media_origin,
            reserved=reserved,
            cost=cost,
            created_at=self._jobs.clock.now(),
        )

    def _reserved_and_cost(
        self, route: PaidRoute, model: str, body: JSON
    ) -> tuple[Decimal, Decimal]:
        cap = dollars(body.get(CAP, "Infinity"))
        if route.is_run:
            cost = self._settings.run_cost_usd
            return cap, cap if cost is None else min(cap, dollars(cost))
        price = min(cap, self._catalog.price(route, model, body))
        return price, price

    def _receipt(self, route: PaidRoute, job: Job, request: Request, *, hit: bool) -> Reply:
        if route.is_run:
            receipt = views.run_receipt(job, request, self._settings, hit=hit)
            return json_reply(200 if hit else 202, receipt)

        # Sume holds a `sync` request for a while. The fake answers at once with the current state.
        waits = job.charge.body.get("mode") == "sync"
        if waits:
            self._jobs.run_due_steps()
        never_ran = job.status == "failed" and job.started_at is None
        current = waits or never_ran or (hit and self._settings.replay_shows_progress)
        data = views.receipt_view(
            job if current else views.as_accepted(job), request, self._settings
        )
        data["idempotency_hit"] = hit
        data["generation_limits"] = self._jobs.limits(job.workspace)
        if route.remix_mode:
            data["remix"] = {"product": "Sume Remix", "mode": route.remix_mode, "model": job.model}
        return data_reply(data, 200 if hit or (waits and job.terminal) else 202)

    def _scoped_key(self, caller: Caller, request: Request) -> ScopedKey | None:
        key = request.idempotency_key
        if key is None:
            return None
        if not _VALID_KEY.fullmatch(key):
            raise invalid({"Idempotency-Key": "must be 1 to 255 printable ASCII characters"})
        scopes = {"workspace": "", "api_key": caller.api_key, "route": request.path}
        return caller.workspace.name, scopes[self._settings.key_scope], key

    def _replay(self, record: _KeyRecord, request: Request) -> Job | None:
        """Return the job that the key already bought, if any. Raise if the key is refused."""
        if record.request.in_flight:
            code = self._settings.duplicate_in_flight
            if code == "wait":
                record.waiting.add(request)
                raise StillInFlight
            if code == "idempotency_conflict" and self._settings.conflict_names == "everything":
                raise self._conflict(record.outcome, request)
            raise HttpError(code, "This key is still being processed.")
        if self._has_expired(record, request):
            return None
        if self._fingerprint(record.request) != self._fingerprint(request):
            raise self._conflict(record.outcome, request)
        if isinstance(record.outcome, HttpError):
            raise replace(record.outcome)
        return record.outcome

    def _has_expired(self, record: _KeyRecord, request: Request) -> bool:
        # The key does not expire for a duplicate that has waited: it was recognised on arrival.
        lifetime = None if request in record.waiting else self._settings.key_lifetime_seconds
        if lifetime is not None and self._jobs.clock.now() - record.since >= lifetime:
            return True
        if isinstance(record.outcome, HttpError):
            return not self._settings.refusal_keeps_key
        return record.outcome.status == "failed" and not self._settings.failed_job_keeps_key

    def _conflict(self, first: Job | HttpError, request: Request) -> HttpError:
        refusal = HttpError("idempotency_conflict", "This key was used with another request.")
        names = self._settings.conflict_names
        if isinstance(first, HttpError) or names == "nothing" or (first.is_run and names == "jobs"):
            return refusal
        details = {"job_id": first.id, "job_type": first.type, "job_status": first.status}
        if first.is_run:
            details["status_url"] = views.status_url(first, request, self._settings)
        else:
            urls = views.links(first, request)
            details |= {name: urls[name] for name in ("status_url", "result_url")}
        return replace(refusal, details=details)

    def _fingerprint(self, request: Request) -> str:
        number = _by_value if self._settings.compare_numbers_by_value else float
        body = json.loads(request.body, parse_float=number)
        return json.dumps([request.path, body], sort_keys=True)


def _by_value(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
