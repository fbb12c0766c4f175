"""One worker process: an ordinary user of the client."""

import logging
import warnings
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

import httpx

from sume_client import LedgerWarning, Sume, SumeError
from tests.chaos.plan import AFTER_RECORD, CAP, TIGHT_BUDGET, Settings
from tests.chaos.tripwire import Tripwire

RECEIPT = "a receipt"


class Outcome(NamedTuple):
    #: `RECEIPT`, the name of an error, or the step at which the worker was killed.
    what: str
    job_id: str | None = None


@dataclass(frozen=True)
class Site:
    """All that a process needs to take part."""

    base_url: str
    api_key: str
    ledger: str
    settings: Settings

    def client(self, transport=None):
        without = self.settings.without
        retention = 86_400 if without == "retention" else self.settings.key_retention
        return Sume(
            api_key=self.api_key,
            base_url=self.base_url,
            ledger=self.ledger,
            budget_usd=None if without == "budget" else TIGHT_BUDGET,
            key_retention=timedelta(seconds=retention),
            max_retries=1,  # few, so that some calls end with their outcome unknown
            transport=transport,
        )


def work(site, pipe):
    """Answer each task from `pipe` with its outcome, until told to stop."""
    # A store that restarts is meant to cause these.
    warnings.simplefilter("ignore", LedgerWarning)
    logging.getLogger("sume_client").setLevel(logging.ERROR)
    tripwire = Tripwire(last_words=lambda step: pipe.send(Outcome(step)))
    with site.client(tripwire) as sume:
        for task in iter(pipe.recv, None):
            tripwire.doom, tripwire.was_accepted = tripwire.doom or task.doom, False
            if site.settings.without == "guard":
                outcome, receipt = call_unguarded(site, tripwire, task.intent), None
            else:
                outcome, receipt = call(sume, task.intent)
            if outcome.job_id and tripwire.was_accepted:
                tripwire.reach(AFTER_RECORD)
            if receipt and task.waits:
                with suppress(SumeError):
                    receipt.wait(timeout=10)
            pipe.send(outcome)


def call(sume, intent):
    terms = {"generation_spend_cap_usd": CAP, "business_id": intent.order}
    try:
        if intent.model is None:
            receipt = sume.agent.completions.create(instruction=intent.text, **terms)
        else:
            router = sume.image_router if "image" in intent.model else sume.video_router
            receipt = router.generate(model=intent.model, prompt=intent.text, **terms)
    except SumeError as error:
        return Outcome(type(error).__name__), None
    return Outcome(RECEIPT, receipt.id), receipt


def call_unguarded(site, transport, intent):
    """The same purchase with no key, no claim and no budget."""
    if intent.model is None:
        path = "agent/completions"
        body = {"instruction": intent.text, "generation_spend_cap_usd": float(CAP)}
    else:
        path = "image-router/generate" if "image" in intent.model else "video-router/generate"
        body = {"model": intent.model, "prompt": intent.text}
    http = httpx.Client(transport=transport, headers={"x-api-key": site.api_key})
    try:
        data = http.post(f"{site.base_url}/v1/{path}", json=body).raise_for_status().json()["data"]
    except httpx.HTTPError as error:
        return Outcome(type(error).__name__)
    return Outcome(RECEIPT, data.get("job", data)["id"])
