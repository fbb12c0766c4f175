"""What a run asks for. The seed fixes the plan and the random faults, but not who wins a race."""

import random
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

from sume_client import Budget

#: Where a worker is killed, in the order that a paid call passes them.
STEPS = BEFORE_CLAIM, AFTER_CLAIM, MID_SEND, ACCEPTED, BEFORE_RECORD, AFTER_RECORD = (
    "before the claim",
    "after the claim",
    "mid-send",
    "after Sume accepts",
    "before the record",
    "after the record",
)
#: A kill from outside, which may land inside a transaction.
ANYWHERE = "at a random moment"
KILLS = (*STEPS, ANYWHERE)

#: Each of these follows a lost reply. The first three last until Sume has forgotten the key.
RESEND_FAULTS = SLOW_STORE, SLOW_CONNECTION, SLOW_TRANSPORT_RETRY, FAILED_TRANSPORT_RETRY = (
    "resends held up by a slow answer from the store",
    "resends held up by a slow connection",
    "late retries by the caller's transport",
    "retries by the caller's transport that could not connect",
)

#: For this many tasks after a new API key is made, some workers still have the old one.
ROTATION_TASKS = 40
#: How many bodies an intent has. They are few, so that some resends are byte for byte the same.
DELIVERIES = 3

ORDER_SIZE = 10
TENANTS = 7
#: The clients' `budget_usd`, which most orders would exceed, and the budget of the other orders.
TIGHT_BUDGET, AMPLE_BUDGET = Decimal(4), Decimal(100)
#: A `Budget`'s limit, as a percentage of what it would spend without one. These fill up in this
#: order during a run. The other budgets get 200.
BUDGET_PERCENT = {"tenant:0": 60, "tenant:1": 60, "model:kling-4": 75, "everyone": 95}
#: The kinds of `Budget`.
BUDGET_PERIODS = {"tenant": "month", "model": "day", "everyone": None}
CAP = Decimal(1)
#: Less than the cap, so that settling a run frees part of its budget.
RUN_COST = Decimal("0.60")
PRICES = {"gpt-image-2": Decimal("0.05"), "kling-4": Decimal("0.80")}


@dataclass(frozen=True, kw_only=True)
class Settings:
    seed: int = 0
    intents: int = 10_000
    workers: int = 8
    rounds: int = 4
    kills_per_step: int = 60
    #: How many times each of `RESEND_FAULTS`, and each kind of late reply, happens.
    delays_per_kind: int = 12
    #: How many workers make the same call at once. Each intent draws one of these numbers.
    callers: tuple[int, ...] = (1, 1, 1, 1, 2, 4)
    #: The clients' `key_retention`, in seconds.
    key_retention: float = 2
    #: How many seconds the fake really remembers a key.
    key_lifetime: float = 2
    #: A protection to turn off, to see the audit fail. See `python -m tests.chaos --help`.
    without: str | None = None

    @property
    def long_delay(self):
        return self.key_lifetime * 1.1

    @property
    def timeout(self):
        """For requests and for the ledger. A `long_delay` ends before it."""
        return self.key_lifetime * 1.4


class Intent(NamedTuple):
    number: int
    #: `None` for an Agent Completion, which no job list shows.
    model: str | None

    @property
    def order(self):
        return f"order:{self.number // ORDER_SIZE}"

    @property
    def order_limit(self):
        return AMPLE_BUDGET if self.number // ORDER_SIZE % 2 else TIGHT_BUDGET

    @property
    def budget_names(self):
        """The business id, then the `Budget`s. Each `Budget` cuts across the others."""
        model = [f"model:{self.model}"] if self.model else []
        return [self.order, f"tenant:{self.number % TENANTS}", *model, "everyone"]

    @property
    def hold(self):
        return PRICES.get(self.model, CAP)

    @property
    def text(self):
        return f"intent {self.number}"

    @property
    def path(self):
        if self.model is None:
            return "/v1/agent/completions"
        return f"/v1/{'image' if 'image' in self.model else 'video'}-router/generate"

    def body(self, delivery):
        """The request. Each `delivery` spells it, signs its URL and asks for the result anew."""
        chance = random.Random(f"{self.number} {delivery}")
        text = chance.choice(["\n", "\r\n"]).join([self.text, "in a café"])
        text = unicodedata.normalize(chance.choice(["NFC", "NFD"]), text)
        text = chance.choice(["{}", " {}", "{}\n"]).format(text)
        if self.model is None:
            return {"instruction": text}
        signature = f"X-Amz-Expires={chance.randrange(3600)}&X-Amz-Signature={chance.random()}"
        url = f"https://bucket.example/{self.number}.png?{signature}"
        media = {"image_urls": [url]} if "image" in self.model else {"image_url": url}
        hook = {"webhook_url": f"https://shop.example/hooks/{delivery}"}
        result = chance.choice([{}, {"mode": "async"}, hook, {"mode": "webhook", **hook}])
        return {"model": self.model, "prompt": text, **media, **result}


class Task(NamedTuple):
    """One call, by one worker."""

    #: `None` asks for `ledger.reconcile()`.
    intent: Intent | None
    #: From this task on, the worker kills itself the first time that it reaches this step.
    kill_at: str | None = None
    #: From this task on, the worker's first accepted submit gets this fault.
    resend_fault: str | None = None
    waits: bool = False
    transport_retries: int = 0
    attempt: int = 1
    #: Which of the workspace's API keys the worker has. Each round adds one.
    api_key: int = 0
    #: See `Intent.body`.
    delivery: int = 0


def number_of(charge):
    """Which intent a charge is for. It is read from the body, because the key is under test."""
    return int(re.search(r"\d+", charge.body.get("prompt") or charge.body["instruction"])[0])


def kind_of(budget_name):
    return budget_name.partition(":")[0]


class Plan:
    def __init__(self, settings):
        self._settings = settings
        self._random = random.Random(settings.seed)
        models = self._random.choices([*PRICES, None], k=settings.intents)
        self.intents = [Intent(number, model) for number, model in enumerate(models)]
        #: The limit of every order and every `Budget`, by name.
        self.limits = {intent.order: intent.order_limit for intent in self.intents}
        self.budgets = {}
        # It is about noon in this zone, so no day or month ends during the run.
        zone = f"Etc/GMT{datetime.now(UTC).hour - 12:+}"
        for kind, period in BUDGET_PERIODS.items():
            for name, usd in self._demand(kind).items():
                self.limits[name] = round(usd * BUDGET_PERCENT.get(name, 200) / 100, 2)
                self.budgets[name] = Budget(name, self.limits[name], period, zone)

    def _demand(self, kind):
        """What each budget of a kind would spend, under the limits that are set so far."""
        spent = defaultdict(Decimal)
        for intent in self.intents:
            cost, names = PRICES.get(intent.model, RUN_COST), intent.budget_names
            fits = all(spent[n] + intent.hold <= self.limits[n] for n in names if n in self.limits)
            for name in names:
                spent[name] += cost if fits else 0
        return {name: usd for name, usd in spent.items() if kind_of(name) == kind}

    def per_round(self, total):
        return -(-total // self._settings.rounds)

    def rounds(self):
        """Yield the tasks of each round: its share of the intents, and some of the earlier ones."""
        settings, chance = self._settings, self._random
        share = self.per_round(settings.intents)
        for number, start in enumerate(range(0, settings.intents, share)):
            intents = self.intents[start : start + share]
            for earlier in chance.sample(self.intents[:start], min(start, share // 5)):
                intents.insert(chance.randrange(len(intents)), earlier)
            # Neighbouring tasks run at the same time, so they race for a key and for budgets.
            tasks = [
                Task(intent, waits=chance.random() < 0.7, transport_retries=chance.choice([0, 2]))
                for intent in intents
                for _ in range(chance.choice(settings.callers))
            ]
            self._scatter(tasks, "kill_at", STEPS * self.per_round(settings.kills_per_step))
            faults = RESEND_FAULTS * self.per_round(settings.delays_per_kind)
            self._scatter(tasks, "resend_fault", faults)
            tasks.insert(len(tasks) * 2 // 3, Task(None))
            yield self._vary(tasks, old_key=number)

    def _vary(self, tasks, old_key):
        """Rotate the API key a third of the way through, and give each task its delivery."""
        chance, rotation = self._random, len(tasks) // 3
        return [
            task._replace(
                api_key=old_key + (place >= rotation + chance.randrange(ROTATION_TASKS)),
                delivery=chance.randrange(DELIVERIES),
            )
            for place, task in enumerate(tasks)
        ]

    def _scatter(self, tasks, field, values):
        """Put the values on early tasks, so that later tasks remain for them to act on."""
        early = len(tasks) * 2 // 3
        places = self._random.sample(range(early), min(len(values), early))
        for place, value in zip(places, values, strict=False):
            tasks[place] = tasks[place]._replace(**{field: value})
