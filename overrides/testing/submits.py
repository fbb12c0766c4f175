"""The paid routes. Every charge is created here."""

from __future__ import annotations

from dataclasses import dataclass, replace
from decimal import Decimal

from . import bodies, views
from .accounts import Caller
from .catalog import REMIX_LITE_ID, REMIX_LITE_PATH, REMIX_MODES
from .charges import Charge
from .clock import Clock
from .jobs import Job, Jobs, Output
from .keys import Keys
from .media import Media
from .messages import JSON, Reply, Request, data_reply, json_reply
from .prices import REMIX_MODEL, PriceList, rounded_up
from .refusals import HttpError, invalid
from .runs import run_receipt
from .settings import Settings, dollars


@dataclass(frozen=True)
class PaidRoute:
    shape: bodies.Shape
    output: Output
    usd: Decimal | None = None
    """The price, unless the body names a model that has one."""
    catalog_id: str | None = None
    """The catalog row that prices this route, if its body names no model."""
    remix_mode: str | None = None
    is_run: bool = False
    honours_keys: bool = True


_ROUTES = {
    "/v1/agent/completions": PaidRoute(bodies.COMPLETION, "video", is_run=True),
    "/v1/image-router/generate": PaidRoute(bodies.IMAGE, "image"),
    "/v1/video-router/generate": PaidRoute(bodies.VIDEO, "video"),
    **{
        f"/v1/sume/remix/{mode}/v1.0": PaidRoute(
            bodies.REMIX, "video", catalog_id=f"{REMIX_MODEL}-{mode}", remix_mode=mode
        )
        for mode in REMIX_MODES
    },
    REMIX_LITE_PATH: PaidRoute(bodies.REMIX_LITE, "video", catalog_id=REMIX_LITE_ID),
}


class Submits:
    def __init__(
        self, settings: Settings, clock: Clock, jobs: Jobs, media: Media, prices: PriceList
    ) -> None:
        self._settings = settings
        self._clock = clock
        self._jobs = jobs
        self._media = media
        self._prices = prices
        self.keys = Keys(settings, clock)
        self.routes = dict(_ROUTES)
        self.charges: list[Charge] = []

    def submit(self, caller: Caller, request: Request, provider_failure: HttpError | None) -> Reply:
        route = self.routes[request.path]
        body = route.shape.read(request)
        if route.remix_mode and not body.keys() & {"image_urls", "preset_id"}:
            raise invalid({"image_urls": "or preset_id is required"})
        if route.honours_keys and (first := self.keys.find_job(caller, request)):
            return self._receipt(route, first, request, hit=True)

        self._media.check_uploads_readable(body)
        job = self._new_job(route, caller, request, body)
        self._check_funds_and_queue(route, job, request)
        if provider_failure is not None:
            self._jobs.reject(job, provider_failure)
            if not provider_failure.retryable:  # A retryable refusal frees the key.
                self._remember_key(route, job, request, job)
            raise replace(provider_failure, details={"job": views.job_view(job, request)})

        self._jobs.accept(job)
        self.charges.append(job.charge)
        self._remember_key(route, job, request, job)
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
            created_at=self._clock.now(),
        )

    def _reserved_and_cost(
        self, route: PaidRoute, model: str, body: JSON
    ) -> tuple[Decimal, Decimal]:
        if route.is_run:
            cap, cost = dollars(body[bodies.CAP]), self._settings.run_cost_usd
            return cap, cap if cost is None else min(cap, dollars(cost))
        if route.usd is not None:  # The routers take only ids. An added route takes slugs too.
            model = self._prices.model_id(model)
        if route.usd is not None and self._prices.listed_price(model) is None:
            price = route.usd
        else:
            price = self._prices.total(model, body)
        if bodies.CAP in body:
            price = min(price, dollars(body[bodies.CAP]))
        return price, price

    def _check_funds_and_queue(self, route: PaidRoute, job: Job, request: Request) -> None:
        try:
            job.caller.check_funds(job.reserved, job.created_at)
        except HttpError as refusal:
            self._remember_key(route, job, request, replace(refusal))
            raise
        limits = self._jobs.limits(job.caller.workspace)
        if not limits["queue_capacity_remaining"]:
            raise HttpError("queue_full", "The queue is full.", {"generation_limits": limits})

    def _remember_key(
        self, route: PaidRoute, job: Job, request: Request, outcome: Job | HttpError
    ) -> None:
        if route.honours_keys:
            self.keys.remember(job.caller, request, outcome)

    def _receipt(self, route: PaidRoute, job: Job, request: Request, *, hit: bool) -> Reply:
        if route.is_run:
            receipt = run_receipt(job, request, self._settings, hit=hit)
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
        data["generation_limits"] = self._jobs.limits(job.caller.workspace)
        if route.remix_mode:
            data["remix"] = {"product": "Sume Remix", "mode": route.remix_mode, "model": job.model}
        return data_reply(data, 200 if hit or (waits and job.terminal) else 202)
