"""What a run asks for. The seed fixes this and the dice of the faults, but not who wins a race."""

import random
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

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

ORDER_SIZE = 10
#: The clients' `budget_usd`, which most orders would pass, and the budget of those given their own.
TIGHT_BUDGET, AMPLE_BUDGET = Decimal(4), Decimal(100)
CAP = Decimal(1)
#: Less than the cap, so that settling a run makes room.
RUN_COST = Decimal("0.60")
PRICES = {"gpt-image-2": Decimal("0.05"), "kling-4": Decimal("0.80")}


@dataclass(frozen=True, kw_only=True)
class Settings:
    seed: int = 0
    intents: int = 10_000
    workers: int = 8
    rounds: int = 10
    kills_per_step: int = 60
    #: How many workers make one call at once. Each intent draws one of these.
    callers: tuple[int, ...] = (1, 1, 1, 1, 2, 4)
    #: The clients' `key_retention`, in seconds.
    key_retention: float = 2
    #: A protection to go without, to see the checks fail: "guard", "budget" or "retention".
    without: str | None = None


class Intent(NamedTuple):
    number: int
    #: `None` for an Agent Completion, which no job list shows.
    model: str | None

    @property
    def order(self):
        return f"order-{self.number // ORDER_SIZE}"

    @property
    def budget(self):
        return AMPLE_BUDGET if self.number // ORDER_SIZE % 2 else TIGHT_BUDGET

    @property
    def hold(self):
        return PRICES.get(self.model, CAP)

    @property
    def text(self):
        return f"intent {self.number}"


class Task(NamedTuple):
    """One call, by one worker."""

    intent: Intent
    #: From this call on, its worker dies when it first comes to this step.
    doom: str | None = None
    waits: bool = False


def number_of(charge):
    """Which intent a charge is for. It is read from the body, for the key is under test."""
    return int((charge.body.get("prompt") or charge.body["instruction"]).removeprefix("intent "))


class Plan:
    def __init__(self, settings):
        self._settings = settings
        self._dice = random.Random(settings.seed)
        models = self._dice.choices([*PRICES, None], k=settings.intents)
        self.intents = [Intent(number, model) for number, model in enumerate(models)]

    def rounds(self):
        """Yield the tasks of each round: its share of the intents, and some of the earlier ones."""
        settings, dice = self._settings, self._dice
        share = -(-settings.intents // settings.rounds)
        for start in range(0, settings.intents, share):
            intents = self.intents[start : start + share]
            for earlier in dice.sample(self.intents[:start], min(start, share // 5)):
                intents.insert(dice.randrange(len(intents)), earlier)
            # Neighbours run at once: twins race for a key, and an order for its budget.
            tasks = [
                Task(intent, waits=dice.random() < 0.2)
                for intent in intents
                for _ in range(dice.choice(settings.callers))
            ]
            dooms = STEPS * -(-settings.kills_per_step // settings.rounds)
            places = dice.sample(range(len(tasks)), min(len(dooms), len(tasks)))
            for place, doom in zip(places, dooms, strict=False):
                tasks[place] = tasks[place]._replace(doom=doom)
            yield tasks
