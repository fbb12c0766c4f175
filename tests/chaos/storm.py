"""One run against one store."""

import random
import tempfile
import time
from collections import Counter, defaultdict, deque
from contextlib import contextmanager
from dataclasses import dataclass, field

from sume_client.testing import FakeSume
from tests.chaos import audit
from tests.chaos.crew import Crew
from tests.chaos.plan import AMPLE_BUDGET, ANYWHERE, CAP, PRICES, RUN_COST, STEPS, Plan, Task
from tests.chaos.worker import RECEIPT, Site, call
from tests.support.servers import Postgres, Redis

SERVERS = {"sqlite": None, "postgres": Postgres, "redis": Redis}
#: Little enough for the balance to run out often, and leave 402s held against keys.
TOP_UP_USD = 50
#: For each this many calls, one job fails and one worker is killed from outside.
CALLS_PER_MISHAP = 100
IN_FLIGHT_ANSWERS = ["wait", "idempotency_conflict", "idempotency_in_progress", "rate_limited"]


@dataclass
class Report:
    #: How the workers' calls ended.
    outcomes: Counter = field(default_factory=Counter)
    #: What else happened, and how often.
    events: Counter = field(default_factory=Counter)
    #: What each check found. A run passes if every set is empty.
    findings: dict = field(default_factory=lambda: defaultdict(set))

    @property
    def failed(self):
        return {check: sorted(found) for check, found in self.findings.items() if found}


def run(store, settings):
    fake = FakeSume(
        seed=settings.seed, prices=PRICES, run_cost_usd=RUN_COST, opening_balance_usd=TOP_UP_USD / 2
    )
    with _own_store(store) as (ledger, server), fake.serve() as base_url:
        return _Storm(fake, Site(base_url, fake.api_key, ledger, settings), server).run()


@contextmanager
def _own_store(store):
    """Of its own, because it is crashed."""
    if SERVERS[store] is None:
        with tempfile.TemporaryDirectory(prefix="sume-") as folder:
            yield f"sqlite:///{folder}/ledger.db", None
    else:
        with SERVERS[store]() as server:
            yield server.url(), server


class _Storm:
    def __init__(self, fake, site, server):
        self._fake = fake
        self._site = site
        self._server = server
        self._settings = site.settings
        self._plan = Plan(site.settings)
        self._dice = random.Random(site.settings.seed)
        self._report = Report()
        #: The job ids that callers were handed, by intent.
        self._receipts = defaultdict(set)

    def run(self):
        with self._site.client() as sume:
            for order in {i.order for i in self._plan.intents if i.budget == AMPLE_BUDGET}:
                sume.ledger.set_budget(order, AMPLE_BUDGET)
        unanswered, left_open = [], set()
        for number, tasks in enumerate(self._plan.rounds()):
            _brew(self._fake, self._dice.choice(IN_FLIGHT_ANSWERS))
            unanswered = self._round([*map(Task, unanswered), *tasks], restart=number % 2 == 1)
            self._fake.faults.clear()
            self._forget_keys()
            # The client has had a round to mend these by itself.
            left_open = self._operate(left_open)
        self._report.events[audit.BOUGHT_IN_STORM] = len(self._fake.charges)
        self._operate(left_open)
        self._calm()
        return self._report

    def _round(self, tasks, *, restart):
        """Run the tasks, and return the intents for which nobody got a definite answer."""
        queue, dice, answered = deque(tasks), self._dice, set()
        outcomes = self._report.outcomes
        with Crew(self._site) as crew:
            for count, (task, outcome) in enumerate(crew.run(queue)):
                outcomes[outcome.what] += 1
                if outcome.job_id:
                    self._receipts[task.intent].add(outcome.job_id)
                if outcome.what in (RECEIPT, "BudgetExceededError"):
                    answered.add(task.intent)
                elif outcome.what in (*STEPS, ANYWHERE) and dice.random() < 0.5:
                    queue.appendleft(Task(task.intent))  # the rest wait until the key is forgotten
                elif not outcome.job_id and self._fake.balance() < CAP:
                    self._fake.top_up(TOP_UP_USD)
                    queue.appendleft(Task(task.intent))
                if restart and count == len(tasks) // 2:
                    self._restart_store(crew)
                if outcomes[ANYWHERE] < outcomes.total() // CALLS_PER_MISHAP:
                    crew.kill_one()
                if count % CALLS_PER_MISHAP == 0:
                    self._fake.fail_next_job()
        return sorted({task.intent for task in tasks} - answered)

    def _restart_store(self, crew):
        self._report.events[audit.RESTARTS] += 1
        if self._server:
            self._server.restart()
        else:  # SQLite is the processes that have it open
            crew.kill_all()

    def _forget_keys(self):
        """
        As early as `key_retention` allows. Nobody is sending now, so after that long no key is
        younger, however slow the machine is.
        """
        time.sleep(self._settings.key_retention)
        self._fake.forget_keys()
        self._report.events[audit.FORGETTINGS] += 1

    def _operate(self, due):
        """Audit, resolve the open claims in `due` as a person would, and return the others."""
        with self._site.client() as sume:
            claims = sume.ledger.claims()
            self._note(audit.promises(self._plan.intents, self._fake.charges, claims))
            still_open = {claim.key for claim in claims if claim.state == "open"}
            dashboard = {charge.idempotency_key: charge.id for charge in self._fake.charges}
            for claim in claims:
                if claim.key in due & still_open:
                    self._resolve(sume, claim, dashboard.get(claim.sent_key))
        return still_open - due

    def _resolve(self, sume, claim, job_id):
        self._report.events["claims resolved by an operator"] += 1
        if job_id is None:
            sume.ledger.resolve(claim.key, nothing_bought=True)
        elif claim.route == "POST /v1/agent/completions":
            status_url = f"{self._site.base_url}/v1/agent/runs/{job_id}"
            sume.ledger.resolve(claim.key, job_id=job_id, status_url=status_url)
        else:
            sume.ledger.resolve(claim.key, job_id=job_id)

    def _calm(self):
        """With every key forgotten and nothing going wrong, ask for everything once more."""
        fake, intents, report = self._fake, self._plan.intents, self._report
        fake.top_up(len(intents))
        with self._site.client() as sume:
            answers = {intent: call(sume, intent)[0] for intent in intents}
            sume.ledger.reconcile()
            claims, spends = sume.ledger.claims(), sume.ledger.spends()
        for intent, outcome in answers.items():
            self._receipts[intent] |= {outcome.job_id} - {None}
        statuses = [request.status for request in fake.submits]
        report.events.update(
            {
                "charges": len(fake.charges),
                "intents refused by a budget": sum(not o.job_id for o in answers.values()),
                "submits": len(statuses),
                audit.DROPS: statuses.count(None),
                audit.SERVER_ERRORS: sum(status >= 500 for status in statuses if status),
                audit.REPLAYS: statuses.count(200),
            }
        )
        self._note(audit.promises(intents, fake.charges, claims))
        self._note(audit.ending(fake, answers, self._receipts, spends))
        self._note(audit.severity(len(intents), report.outcomes + report.events))

    def _note(self, findings):
        for check, found in findings.items():
            self._report.findings[check].update(found)


def _brew(fake, duplicate_in_flight):
    fake.duplicate_in_flight = duplicate_in_flight
    faults = fake.faults
    faults.drop(rate=0.04).drop(when="before", rate=0.01).truncate(rate=0.01)
    faults.html(502, rate=0.01).html(524, rate=0.01).delay(0.1, rate=0.01)
    faults.error("internal_error", rate=0.01).error("internal_error", when="after", rate=0.01)
    faults.error("overloaded", rate=0.02).error("rate_limited", rate=0.01)
    faults.error("provider_submission_failed", retryable=True, rate=0.01)
    for free in "poll", "GET /v1/jobs", "/v1/open/*":
        faults.drop(on=free, rate=0.005).error("overloaded", on=free, rate=0.01)
