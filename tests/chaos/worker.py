"""One worker process: an ordinary user of the client."""

import hashlib
import logging
import warnings
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from typing import NamedTuple

import httpx

from sume_client import BudgetExceededError, LedgerWarning, Sume, SumeError
from sume_client.overrides.ledger.state_machine import LedgerStateMachine
from sume_client.overrides.transport.exchange import SendMonitor
from tests.chaos.plan import AFTER_RECORD, CAP, SLOW_STORE, TIGHT_BUDGET, Settings
from tests.chaos.transport import WorkerTransport

RECEIPT = "a receipt"
OVER_BUDGET = BudgetExceededError.__name__
RECONCILED = "a reconcile report"


class Outcome(NamedTuple):
    #: `RECEIPT`, `RECONCILED`, the name of an error, or a kill or fault from the plan.
    what: str
    job_id: str | None = None
    full_budget: str | None = None


@dataclass(frozen=True)
class Deployment:
    """All that a process needs to take part."""

    base_url: str
    #: All of one workspace, oldest first.
    api_keys: list
    ledger: str
    budgets: dict
    settings: Settings

    def client(self, api_key=0, **options):
        without = self.settings.without
        retention = 86_400 if without == "retention" else self.settings.key_retention
        return Sume(
            api_key=self.api_keys[api_key],
            namespace=f"key {api_key}" if without == "rotation" else None,
            base_url=self.base_url,
            ledger=self.ledger,
            budget_usd=None if without == "budget" else TIGHT_BUDGET,
            key_retention=timedelta(seconds=retention),
            **options,
        )

    def call(self, sume, intent, delivery):
        """Make the intent's paid call. Return its outcome, and its receipt if it has one."""
        if self.settings.without != "budget":
            sume = sume.with_options(budgets=[self.budgets[n] for n in intent.budget_names[1:]])
        options = {"generation_spend_cap_usd": CAP, "business_id": intent.order}
        options |= intent.body(delivery)
        if self.settings.without == "delivery":
            options["idempotency_key"] = hashlib.sha256(repr(options).encode()).hexdigest()
        try:
            if intent.model is None:
                receipt = sume.agent.completions.create(**options)
            else:
                router = sume.image_router if "image" in intent.model else sume.video_router
                receipt = router.generate(**options)
        except BudgetExceededError as error:
            return Outcome(OVER_BUDGET, full_budget=error.budget), None
        except SumeError as error:
            return Outcome(type(error).__name__), None
        return Outcome(RECEIPT, receipt.id), receipt


def work(deployment, pipe):
    """Answer each task from `pipe` with its outcome, until killed."""
    # A store that restarts or stalls is meant to cause these warnings.
    warnings.simplefilter("ignore", LedgerWarning)
    logging.getLogger("sume_client").setLevel(logging.ERROR)
    settings = deployment.settings
    transport = WorkerTransport(lambda what: pipe.send(Outcome(what)), settings.long_delay)
    _let_the_store_answer_late(transport)
    if settings.without == "send-check":
        _remove_the_check_before_sending()
    timeouts = {"timeout": settings.timeout, "ledger_timeout": settings.timeout}
    client_with = cache(partial(deployment.client, transport=transport, **timeouts))
    while True:
        task = pipe.recv()
        transport.start(task)
        pipe.send(_do(task, deployment, client_with(task.api_key), transport))


def _do(task, deployment, sume, transport):
    if task.intent is None:
        try:
            sume.ledger.reconcile()
        except SumeError as error:
            return Outcome(type(error).__name__)
        return Outcome(RECONCILED)
    if deployment.settings.without == "guard":
        outcome, receipt = _call_with_plain_httpx(deployment, transport, task), None
    else:
        outcome, receipt = deployment.call(sume, task.intent, task.delivery)
    if outcome.job_id and transport.was_accepted:
        transport.reach(AFTER_RECORD)
    if receipt and task.waits:
        with suppress(SumeError):
            receipt.wait(timeout=10)
    return outcome


def _let_the_store_answer_late(transport):
    """Allow a delay after the store has decided on a claim, and before the client hears of it."""
    claim = LedgerStateMachine.claim

    def claim_slowly(*args, **kwargs):
        result = claim(*args, **kwargs)
        transport.delay_if_due(SLOW_STORE)
        return result

    LedgerStateMachine.claim = claim_slowly


def _remove_the_check_before_sending():
    assert SendMonitor.check, "If the method is renamed, this switch must fail and not do nothing."
    SendMonitor.check = lambda self: None


def _call_with_plain_httpx(deployment, transport, task):
    """The same purchase with no key, no claim and no budget."""
    body = task.intent.body(task.delivery)
    if task.intent.model is None:
        body["generation_spend_cap_usd"] = float(CAP)
    http = httpx.Client(
        transport=transport, headers={"x-api-key": deployment.api_keys[task.api_key]}
    )
    try:
        response = http.post(deployment.base_url + task.intent.path, json=body)
        data = response.raise_for_status().json()["data"]
    except (httpx.HTTPError, KeyError, ValueError) as error:  # a fault can be a 200 with no job
        return Outcome(type(error).__name__)
    return Outcome(RECEIPT, data.get("job", data)["id"])
