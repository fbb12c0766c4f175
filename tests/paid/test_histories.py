"""Random histories, with default settings. Set SUME_HISTORIES for a longer search."""

import os
import random
import unicodedata
from collections import Counter
from contextlib import suppress
from datetime import timedelta

import pytest

from sume_client import AmbiguousRepeatError, Budget, OutcomeUnknownError
from tests.support.orders import video

TENANTS = {name: Budget(name, 1000) for name in ("acme", "bolt")}
STEPS = 40


class History:
    def __init__(self, fake, connect, ledger, seed):
        self.fake, self.random = fake, random.Random(seed)
        self.connect = lambda key: connect(api_key=key, ledger=ledger, max_retries=0)
        self.sume = self.connect(fake.api_key)
        fake.key_scope = self.random.choice(["workspace", "api_key"])
        fake.conflict_names = self.random.choice(["jobs", "nothing"])
        #: Who caused each charge, and how many charges each order is allowed.
        self.payers, self.allowed = {}, Counter()
        self.orders = {}
        self.buy()  # a new API key can only be recognised by a job

    def view(self, tenant):
        return self.sume.with_options(budgets=[TENANTS[tenant]], tags={"tenant": tenant})

    def arguments(self):
        pick = self.random.choice
        prompt = f"Café\n{pick('ab')}"
        spelt = [prompt, prompt.replace("\n", "\r\n"), unicodedata.normalize("NFD", prompt) + " "]
        signature = f"X-Amz-Date={self.random.random()}&X-Amz-Signature=1"
        return {
            "business_id": pick(["order-1", "order-2"]),
            "prompt": pick(spelt),
            "image_url": f"https://files.test/cup.png?{signature}",
            **pick([{}, {"mode": "async"}, {"webhook_url": f"https://shop.test/{pick('xy')}"}]),
            **pick([{}, {}, {}, {"metadata": {"trace": pick("xy")}}]),
        }

    def buy(self):
        tenant, arguments = self.random.choice(list(TENANTS)), self.arguments()
        receipt = None
        with suppress(AmbiguousRepeatError, OutcomeUnknownError):
            receipt = video(self.view(tenant), **arguments)
        self.fake.faults.clear()
        order = arguments["business_id"], arguments["prompt"].strip()[-1]
        for charge in self.fake.charges:
            self.payers.setdefault(charge.id, tenant)
            self.orders.setdefault(charge.id, order)
        if receipt:
            assert (self.payers[receipt.id], self.orders[receipt.id]) == (tenant, order)
            if self.random.random() < 0.5:
                receipt.wait()

    def lose_a_reply(self):
        self.fake.faults.drop(when=self.random.choice(["before", "after"]))
        self.buy()

    def rotate_the_key(self):
        self.sume = self.connect(self.fake.add_key())
        self.sume.ledger.spends()

    def prune(self):
        """A pruned call may be bought again."""
        for claim in self.sume.ledger.prune(timedelta(0)):
            if claim.job_id:
                self.allowed[self.orders[claim.job_id]] += 1

    def adopt(self):
        job_id = self.random.choice(self.fake.charges).id
        view = self.view(self.payers[job_id])
        call = {"model": "kling-4", "generation_spend_cap_usd": 1, "take": job_id}
        view.adopt(view.video_router.generate, id=job_id, **call)

    def resolve(self):
        """An operator who reads Sume's dashboard."""
        for claim in self.sume.ledger.claims(state="open"):
            charges = [c for c in self.fake.charges if c.idempotency_key == claim.sent_key]
            answer = {"job_id": charges[-1].id} if charges else {"nothing_bought": True}
            self.sume.ledger.resolve(claim.key, **answer)

    def check(self):
        self.resolve()
        self.sume.ledger.reconcile()
        bought = Counter(self.orders.values())
        assert [order for order in bought if bought[order] > 1 + self.allowed[order]] == []
        for tenant, budget in TENANTS.items():
            charged = sum(c.usd for c in self.fake.charges if self.payers[c.id] == tenant)
            assert self.sume.ledger.spend(budget).total_usd == charged


@pytest.mark.parametrize("seed", range(int(os.environ.get("SUME_HISTORIES", "15"))))
def test_no_second_charge_no_other_payers_job_and_exact_totals(fake, connect, sqlite_ledger, seed):
    history = History(fake, connect, sqlite_ledger, seed)
    weights = {
        "buy": 8,
        "lose_a_reply": 4,
        "rotate_the_key": 2,
        "prune": 2,
        "adopt": 1,
        "resolve": 1,
    }
    for step in history.random.choices(list(weights), list(weights.values()), k=STEPS):
        getattr(history, step)()
    history.check()
