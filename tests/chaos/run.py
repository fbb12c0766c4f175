"""
One run against one store.

The workers act as a job queue's workers would: a call that fails or is killed is tried again, and
`reconcile` runs during and after each round. A simulated operator resolves whatever is still open.
Each round replaces the API key, and a retry may spell its request in another way.
"""

import random
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from unittest.mock import patch

from sume_client.overrides.testing.api import Api
from sume_client.testing import FakeSume
from tests.chaos import audit
from tests.chaos.plan import (
    AMPLE_BUDGET,
    ANYWHERE,
    CAP,
    DELIVERIES,
    KILLS,
    PRICES,
    RESEND_FAULTS,
    RUN_COST,
    Plan,
    Task,
    kind_of,
)
from tests.chaos.pool import WorkerPool
from tests.chaos.stores import STORES
from tests.chaos.transport import SENT_AT
from tests.chaos.worker import OVER_BUDGET, RECEIPT, Deployment

#: Small, so that the balance often runs out and Sume stores 402s under keys.
TOP_UP_USD = 50
#: Once in this many calls, a job fails and a worker is killed from outside.
CALLS_PER_ACCIDENT = 100
#: How many times the queue delivers a task in one round. After that, the next round has it.
MAX_ATTEMPTS = 3
#: The share of killed tasks that are delivered again only in the next round, after the retention.
LATE_REDELIVERY = 0.1
IN_FLIGHT_ANSWERS = ["wait", "idempotency_conflict", "idempotency_in_progress", "rate_limited"]


@dataclass
class Report:
    #: How the workers' calls ended.
    outcomes: Counter = field(default_factory=Counter)
    #: What else happened, and how often.
    events: Counter = field(default_factory=Counter)
    #: What each check found. A run passes if every set is empty.
    findings: dict = field(default_factory=lambda: defaultdict(set))
    #: The keys of the claims that the operator had to resolve. An intent has one key.
    needed_operator: set = field(default_factory=set)

    @property
    def failed(self):
        return {check: sorted(found) for check, found in self.findings.items() if found}

    def add_findings(self, findings):
        for check, found in findings.items():
            self.findings[check].update(found)


def run(store_name, settings):
    plan = Plan(settings)
    fake = FakeSume(
        seed=settings.seed,
        prices=PRICES,
        run_cost_usd=RUN_COST,
        opening_balance_usd=TOP_UP_USD / 2,
        key_scope="api_key",  # the worst answer: only the ledger knows what the old key bought
    )
    api_keys = [fake.add_key() for _ in range(settings.rounds + 2)]
    with (
        _keys_expiring_after(settings.key_lifetime),
        STORES[store_name]().running() as store,
        fake.serve() as base_url,
    ):
        deployment = Deployment(base_url, api_keys, store.url, plan.budgets, settings)
        return _Run(plan, fake, deployment, store).run()


def _keys_expiring_after(seconds):
    """
    The fake goes by when a request was sent, and not by when it is read. On a busy machine, that
    can be later than the client's margin, which is only half of a short retention.
    """
    has_expired = Api._has_expired

    def by_time_sent(api, record, request):
        age = float(request.headers.get(SENT_AT) or time.time()) - record.since
        return (age >= seconds and request not in record.waiting) or has_expired(
            api, record, request
        )

    return patch.object(Api, "_has_expired", by_time_sent)


class _Run:
    def __init__(self, plan, fake, deployment, store):
        self._plan = plan
        self._fake = fake
        self._deployment = deployment
        self._store = store
        self._settings = deployment.settings
        self._random = random.Random(self._settings.seed)
        self._report = Report()
        #: The job ids that callers were given, by intent.
        self._receipts = defaultdict(set)
        self._first_tasks = {}
        #: The newest API key that a worker has used.
        self._api_key = 0

    def run(self):
        with self._deployment.client() as sume:
            for order in {i.order for i in self._plan.intents if i.order_limit == AMPLE_BUDGET}:
                sume.ledger.set_budget(order, AMPLE_BUDGET)
        unanswered, left_open = [], set()
        for number, tasks in enumerate(self._plan.rounds()):
            _start_faults(self._fake, self._random.choice(IN_FLIGHT_ANSWERS))
            unanswered = self._round([*map(self._again, unanswered), *tasks], crash=number % 2 == 1)
            self._fake.faults.clear()
            # Let the last requests arrive. After that, no key needs to be remembered.
            time.sleep(self._settings.key_retention)
            self._fake.forget_keys()
            self._retire_key(number)
            # The workers have had a whole round to recover the claims in `left_open`.
            left_open = self._audit_and_resolve(left_open)
        self._report.events[audit.BOUGHT_DURING_FAULTS] = len(self._fake.charges)
        self._audit_and_resolve(left_open)
        self._retire_key(self._api_key)
        self._ask_for_everything_again()
        return self._report

    def _again(self, intent, attempt=1):
        delivery = self._random.randrange(DELIVERIES)
        return Task(intent, attempt=attempt, api_key=self._api_key, delivery=delivery)

    def _retire_key(self, number):
        self._fake.revoke_key(self._deployment.api_keys[number])
        self._api_key = number + 1

    def _round(self, tasks, *, crash):
        """Run the tasks, and return the intents for which nobody got a definite answer."""
        queue, answered, outcomes = deque(tasks), {None}, self._report.outcomes
        late_replies = self._plan.per_round(self._settings.delays_per_kind)
        late_at = self._random.sample(range(len(tasks) // 2), min(late_replies, len(tasks) // 2))
        with WorkerPool(self._deployment) as pool:
            for count, (task, outcome) in enumerate(pool.run(queue)):
                self._count(task, outcome)
                if outcome.what in (RECEIPT, OVER_BUDGET):
                    answered.add(task.intent)
                elif self._should_redeliver(task, outcome):
                    queue.appendleft(self._again(task.intent, task.attempt + 1))
                if count == len(tasks) // 2:
                    self._break_store(pool, crash=crash)
                if count in late_at:  # One reply comes late, and the next never comes.
                    self._fake.faults.delay(self._settings.long_delay).timeout()
                    self._report.events[audit.LATE_REPLIES] += 2
                if outcomes[ANYWHERE] < outcomes.total() // CALLS_PER_ACCIDENT:
                    pool.kill_one(self._random)
                if count % CALLS_PER_ACCIDENT == 0:
                    self._fake.fail_next_job()
        self._report.events[audit.LATE_REPLIES] -= self._fake.faults.pending
        return sorted({task.intent for task in tasks} - answered)

    def _count(self, task, outcome):
        report = self._report
        (report.events if outcome.what in RESEND_FAULTS else report.outcomes)[outcome.what] += 1
        self._api_key = max(self._api_key, task.api_key)
        first = self._first_tasks.setdefault(task.intent, task)
        if outcome.job_id:
            self._receipts[task.intent].add(outcome.job_id)
            report.events[audit.OTHER_API_KEY] += task.api_key != first.api_key
            report.events[audit.OTHER_DELIVERY] += task.delivery != first.delivery
        if outcome.full_budget:
            report.events[audit.REFUSED_BY[kind_of(outcome.full_budget)]] += 1

    def _should_redeliver(self, task, outcome):
        if task.intent is None or outcome.what in RESEND_FAULTS:
            return False
        if self._fake.balance() < CAP:
            self._fake.top_up(TOP_UP_USD)
        if outcome.what == "OutcomeUnknownError" and task.attempt > 1:
            return False  # Unlike a `ReplyLostError`, this means that a resend is too late.
        if outcome.what in KILLS and self._random.random() < LATE_REDELIVERY:
            return False
        return task.attempt < MAX_ATTEMPTS

    def _break_store(self, pool, *, crash):
        self._report.events[audit.CRASHES if crash else audit.FREEZES] += 1
        if crash:
            self._store.crash(pool)
        else:  # Long enough that some ledger operations time out, and others end just in time.
            self._store.freeze(self._settings.timeout * 1.1)

    def _audit_and_resolve(self, due):
        """Audit, reconcile, and resolve the open claims in `due`. Return the other open claims."""
        with self._deployment.client(self._api_key) as sume:
            claims = sume.ledger.claims()
            self._report.add_findings(audit.promises(self._plan, self._fake.charges, claims))
            sume.ledger.reconcile()
            still_open = {claim.key: claim for claim in sume.ledger.claims(state="open")}
            dashboard = {charge.idempotency_key: charge.id for charge in self._fake.charges}
            reasons = {
                key: self._resolve(sume, claim, dashboard.get(claim.sent_key))
                for key, claim in still_open.items()
                if key in due
            }
        self._report.events.update(reasons.values())
        self._report.needed_operator.update(reasons)
        missed = [key for key, reason in reasons.items() if reason == audit.LEFT_JOB]
        self._report.add_findings({audit.RECOVERED: missed})
        return still_open.keys() - due

    def _resolve(self, sume, claim, job_id):
        """Resolve a claim from Sume's dashboard, as an operator would. Return why it was needed."""
        if job_id is None:
            sume.ledger.resolve(claim.key, nothing_bought=True)
            return audit.LEFT_UNBOUGHT
        if claim.route == "POST /v1/agent/completions":
            status_url = f"{self._deployment.base_url}/v1/agent/runs/{job_id}"
            sume.ledger.resolve(claim.key, job_id=job_id, status_url=status_url)
            return audit.LEFT_RUN
        sume.ledger.resolve(claim.key, job_id=job_id)
        return audit.LEFT_JOB

    def _ask_for_everything_again(self):
        """With keys forgotten, a new API key and no faults, repeat each call in a new delivery."""
        fake, plan, report = self._fake, self._plan, self._report
        fake.top_up(len(plan.intents))
        answers = {}
        with self._deployment.client(self._api_key) as sume:
            sume.ledger.reconcile()
            for intent in plan.intents:
                answers[intent], receipt = self._deployment.call(sume, intent, DELIVERIES)
                if receipt:
                    self._receipts[intent].add(receipt.id)
                if receipt and not receipt.idempotency_hit:
                    sume.ledger.reconcile(intent.order)
            claims = sume.ledger.claims()
            totals = {spend.business_id: spend.total_usd for spend in sume.ledger.spends()}
            totals |= {name: sume.ledger.spend(b).total_usd for name, b in plan.budgets.items()}
        statuses = [request.status for request in fake.submits]
        report.events.update(
            {
                "charges": len(fake.charges),
                "intents refused by a budget": sum(not o.job_id for o in answers.values()),
                "submits": len(statuses),
                audit.DROPS: statuses.count(None),
                audit.SERVER_ERRORS: sum(status >= 500 for status in statuses if status),
                audit.REPLAYS: statuses.count(200),
                audit.CONFLICTS: statuses.count(409),
            }
        )
        report.add_findings(audit.promises(plan, fake.charges, claims))
        report.add_findings(audit.final_state(plan, fake, answers, self._receipts, totals))
        report.add_findings(audit.severity(len(plan.intents), report.outcomes + report.events))


def _start_faults(fake, duplicate_in_flight):
    fake.duplicate_in_flight = duplicate_in_flight
    faults = fake.faults
    faults.drop(rate=0.04).drop(when="before", rate=0.01).truncate(rate=0.01)
    faults.html(502, rate=0.01).html(524, rate=0.01).rewrite(lambda _: {}, rate=0.005)
    faults.delay(0.1, rate=0.01).delay(0.1, when="before", rate=0.01)
    faults.error("internal_error", rate=0.01).error("internal_error", when="after", rate=0.01)
    faults.error("overloaded", rate=0.02).error("rate_limited", rate=0.01)
    faults.error("provider_submission_failed", retryable=True, rate=0.01)
    for free in "poll", "GET /v1/jobs", "/v1/open/*":
        faults.drop(on=free, rate=0.005).error("overloaded", on=free, rate=0.01)
