"""The steps that Hypothesis puts in any order, and what must hold after each of them."""

import asyncio
import inspect
import tempfile
import warnings
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from datetime import timedelta
from decimal import Decimal

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from sume_client import Budget, LedgerWarning, SumeError
from sume_client.overrides.testing.views import STATUS_PATHS
from sume_client.testing import FakeSume
from tests.stateful import strategies
from tests.stateful.simulated_time import SimulatedTime
from tests.stateful.strategies import INTENTS, RETENTION, Intent
from tests.stateful.transport import CallersTransport, CtrlC

ORDER_LIMIT = Decimal(2)
TOTAL = Budget("total", Decimal("3.20"))
DAILY = Budget("daily", Decimal("2.40"), per="day")
#: The system clock is never set back by more than this in all, which is within the client's margin.
MAX_CLOCK_SETBACK = 200


def intent_of(charge):
    """It is read from the body, because the key is under test."""
    return Intent(charge.body.get("model"), charge.body.get("prompt") or charge.body["instruction"])


class ClientMachine(RuleBasedStateMachine):
    """Any exception other than a `SumeError`, or the test's own interruption, fails the test."""

    def __init__(self, flavour, store):
        super().__init__()
        self.is_async = flavour == "async"
        self.cleanup = ExitStack()
        self.cleanup.enter_context(warnings.catch_warnings(action="ignore", category=LedgerWarning))
        self.time = self.cleanup.enter_context(SimulatedTime().installed())
        self.setback_left = MAX_CLOCK_SETBACK
        self.ledger_url = "memory://"
        if store == "sqlite":
            folder = self.cleanup.enter_context(tempfile.TemporaryDirectory())
            self.ledger_url = f"sqlite:///{folder}/ledger.db"
        self.loop = self.time.new_event_loop(wait_for_threads=0.005 if store == "sqlite" else 0)
        self.cleanup.callback(self.loop.close)
        self.sume = None
        self.receipts = defaultdict(list)

    @initialize(
        version=strategies.versions_of_sume,
        max_retries=st.sampled_from([3, 1, 0]),
        # A short timeout ends a delayed request before the check before sending is needed.
        timeout=st.sampled_from([RETENTION, 60]),
    )
    def start(self, version, max_retries, timeout):
        self.fake = FakeSume(key_lifetime_seconds=RETENTION, run_cost_usd="0.60", **version)
        self.fake.poll_after_seconds = 5
        self.transport = CallersTransport(self.fake)
        self.sume = (self.fake.async_client if self.is_async else self.fake.client)(
            transport=self.transport,
            ledger=self.ledger_url,
            budget_usd=ORDER_LIMIT,
            budgets=[TOTAL, DAILY],
            key_retention=timedelta(seconds=RETENTION),
            max_retries=max_retries,
            timeout=timeout,
            # The event loop skips ahead while a thread is busy, and that must not be a timeout.
            ledger_timeout=10**7,
        )
        self.cleanup.callback(lambda: self.finish(self.sume.close()))

    def finish(self, result):
        return self.loop.run_until_complete(result) if inspect.isawaitable(result) else result

    def attempt(self, method, *args, **kwargs):
        with suppress(SumeError):
            return self.finish(method(*args, **kwargs))

    def submit(self, intent):
        options = {"generation_spend_cap_usd": 1, "business_id": intent.order}
        if intent.model is None:
            return self.sume.agent.completions.create(instruction=intent.order, **options)
        options["webhook_url"] = "https://shop.test/hook"
        return self.sume.video_router.generate(model=intent.model, prompt=intent.order, **options)

    def buy(self, intent):
        if receipt := self.attempt(self.submit, intent):
            self.receipts[intent].append(receipt)

    async def buy_async(self, intent):
        with suppress(SumeError):
            self.receipts[intent].append(await self.submit(intent))

    # Steps

    @rule(
        intent=strategies.intents,
        faults=st.lists(strategies.faults, max_size=4),
        behaviours=st.lists(strategies.behaviours, max_size=2),
    )
    def call(self, intent, faults, behaviours):
        for add_fault in faults:
            add_fault(self.fake.faults)
        self.transport.behaviours.extend(behaviours)
        self.buy(intent)

    @rule(
        intents=st.lists(strategies.intents, min_size=1, max_size=4),
        ctrl_c=strategies.interruptions,
        after_seconds=st.sampled_from([0, 0.1, 0.5, 20]),
        after_steps=st.integers(0, 20),
    )
    def interrupt_a_call(self, intents, ctrl_c, after_seconds, after_steps):
        """Press Ctrl-C during a submit. With asyncio, cancel the first of several calls instead."""

        async def race():
            tasks = [asyncio.create_task(self.buy_async(intent)) for intent in intents]
            await asyncio.sleep(after_seconds)
            for _ in range(after_steps):
                await asyncio.sleep(0)
            tasks[0].cancel()
            with suppress(asyncio.CancelledError):
                await tasks[0]
            await asyncio.gather(*tasks[1:])

        if self.is_async:
            return self.finish(race())
        ctrl_c(self.fake.faults.clear())
        with suppress(CtrlC):
            self.buy(intents[0])
        self.fake.faults.clear()

    @rule(seconds=strategies.seconds)
    def let_time_pass(self, seconds):
        self.time.sleep(seconds)

    @rule(seconds=st.sampled_from([-100, 100, RETENTION, 86_400]))
    def set_the_system_clock(self, seconds):
        seconds = max(seconds, -self.setback_left)
        self.setback_left += min(seconds, 0)
        self.time.clock_error += seconds

    @rule(change=st.sampled_from(["fail_next_job", "top_up", "hold", "release"]))
    def change_sume(self, change):
        arguments = {"top_up": [1], "hold": ["queued"]}.get(change, [])
        getattr(self.fake, change)(*arguments)

    @rule(intent=strategies.intents, cancel=st.booleans())
    def use_a_receipt(self, intent, cancel):
        for receipt in self.receipts[intent][-1:]:
            self.attempt(receipt.cancel) if cancel else self.attempt(receipt.wait, timeout=30)

    @rule()
    def handle_webhooks(self):
        secret = self.fake.webhook_secret
        self.fake.webhooks.send_to(lambda *m: self.attempt(self.sume.handle_webhook, *m, secret))
        self.fake.webhooks.repeat(2).deliver("newest_first")

    @rule()
    def reconcile(self):
        self.attempt(self.sume.ledger.reconcile)

    @rule()
    def resolve_as_an_operator(self):
        dashboard = {c.idempotency_key: c.id for c in self.fake.charges}
        for claim in self.finish(self.sume.ledger.claims(state="open")):
            job_id = dashboard.get(claim.sent_key)
            if job_id is None:
                self.attempt(self.sume.ledger.resolve, claim.key, nothing_bought=True)
            elif job_id.startswith("run_"):
                path = STATUS_PATHS[self.fake.run_shape].format(id=job_id)
                url = self.fake.base_url + path
                self.attempt(self.sume.ledger.resolve, claim.key, job_id=job_id, status_url=url)
            else:
                self.attempt(self.sume.ledger.resolve, claim.key, job_id=job_id)

    # Invariants

    @invariant()
    def the_promises_hold(self):
        paid = [charge for charge in self.fake.charges if not charge.refunded]
        claims = {claim.sent_key: claim for claim in self.finish(self.sume.ledger.claims())}
        assert max(Counter(map(intent_of, paid)).values(), default=0) <= 1, "charged twice"

        spent = defaultdict(Decimal)
        for charge in paid:
            claim = claims.get(charge.idempotency_key)
            assert claim and (claim.job_id == charge.id or claim.state == "open"), "not recorded"
            assert claim.reserved_usd + (claim.cost_usd or 0) >= charge.usd, "not counted"
            day = claim.created_at // 86_400
            for budget in (ORDER_LIMIT, intent_of(charge).order), (DAILY.limit_usd, day):
                spent[budget] += charge.usd
        assert all(usd <= limit for (limit, _), usd in spent.items()), "a budget was passed"
        assert sum(charge.usd for charge in paid) <= TOTAL.limit_usd, "a budget was passed"

        for intent, receipts in self.receipts.items():
            own = {charge.id for charge in self.fake.charges if intent_of(charge) == intent}
            for receipt in receipts:
                assert receipt.id in own or self.fake.status(receipt.id) == "failed", "wrong job"

    def teardown(self):
        with self.cleanup:
            if self.sume is not None:
                self.recover_and_compare_totals()

    def recover_and_compare_totals(self):
        """Once the faults stop and an operator has helped, no money stays reserved."""
        self.fake.faults.clear()
        self.transport.behaviours.clear()
        self.fake.release()
        self.time.sleep(RETENTION)
        self.resolve_as_an_operator()
        self.reconcile()
        for intent in INTENTS:
            self.buy(intent)
        self.time.sleep(RETENTION)
        self.reconcile()
        self.the_promises_hold()
        orders = self.finish(self.sume.ledger.spends())
        charged = sum(charge.usd for charge in self.fake.charges if not charge.refunded)
        assert sum(order.reserved_usd for order in orders) == 0, "money is still reserved"
        assert sum(order.settled_usd for order in orders) == charged, "the totals differ"
        assert self.finish(self.sume.ledger.spend(TOTAL)).total_usd == charged, "the totals differ"
