"""The steps of the demo, and the table of what the fake charged for each."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from decimal import Decimal
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ..testing.service import FakeSume
from .agents import PRICE_USD, Connection, open_agent
from .worker import send_order, start_worker

TEASER = "a teaser for the spring line"
_GREEN, _RED, _PLAIN = "\x1b[32m", "\x1b[31m", "\x1b[0m"


class Shop:
    """An agent, a worker process, and a simulated Sume that only they use."""

    def __init__(self, stack: ExitStack, ledger: str | None) -> None:
        self._worker = stack.enter_context(start_worker())
        self._fake = FakeSume()
        base_url = stack.enter_context(self._fake.serve())
        self._connection = Connection(base_url, self._fake.api_key, ledger)
        self.agent = stack.enter_context(open_agent(self._connection))

    def cost_of(self, step: Step) -> Decimal:
        already = len(self._fake.charges)
        step.play(self)
        return sum((charge.usd for charge in self._fake.charges[already:]), Decimal(0))

    def crash(self, order: str) -> None:
        """Kill the worker when Sume has charged it, before any checkpoint is saved. Then retry."""
        self._fake.faults.call(lambda request: self._worker.kill())
        send_order(self._worker, self._connection, order, TEASER)
        if self._fake.faults.pending:
            raise ChildProcessError("The demo's worker ended early. Its error is printed above.")
        self.agent.ask(order, TEASER)


class Step(NamedTuple):
    title: str
    expected_usd: int
    play: Callable[[Shop], None]


STEPS = [
    Step("A customer orders a teaser", PRICE_USD, lambda shop: shop.agent.ask("order-1", TEASER)),
    Step("The graph is replayed", 0, lambda shop: shop.agent.replay("order-1")),
    Step("A queue delivers the order again", 0, lambda shop: shop.agent.ask("order-1", TEASER)),
    Step(
        "A person edits the prompt",
        PRICE_USD,
        lambda shop: shop.agent.edit("order-1", f"{TEASER}, at dusk"),
    ),
    Step("A new order crashes and runs again", PRICE_USD, lambda shop: shop.crash("order-2")),
]


def main() -> int:
    """Print the demo. Return 1 if this client was charged wrongly at any step."""
    print(f"A LangGraph agent buys video teasers from Sume at ${PRICE_USD} each.")
    print("Sume is simulated and the model is scripted: no key, no network, no money.\n")
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="sume-demo-"))
        ours, recipe = Shop(stack, f"sqlite:///{folder}/ledger.db"), Shop(stack, None)
        costs = [(ours.cost_of(step), recipe.cost_of(step)) for step in STEPS]

    first, replayed = ours.agent.prompts[:2]
    print("Like a real model, it words its prompt differently each time:")
    print(f'  first run  "{first}"\n  replay     "{replayed}"\n')
    print(f"{'What happens':<35}{'Should cost':>13}{'This client':>13}{'Key recipe':>13}")
    for step, paid in zip(STEPS, costs, strict=True):
        _print_row(step.title, step.expected_usd, paid)
    totals = [sum(column, Decimal(0)) for column in zip(*costs, strict=True)]
    _print_row("Total", sum(step.expected_usd for step in STEPS), totals)
    print("\nThe key recipe makes its idempotency key from the order id and a hash of")
    print("the request. New words make a new key, so it pays again.")

    wrong = [s.title for s, (paid, _) in zip(STEPS, costs, strict=True) if paid != s.expected_usd]
    if wrong:
        print(f"\nThis client's cost is wrong for: {'; '.join(wrong)}.", file=sys.stderr)
    return 1 if wrong else 0


def _print_row(title: str, expected_usd: int, paid: Sequence[Decimal]) -> None:
    cells = [
        _colour(f"${usd:.2f}".rjust(13), _GREEN if usd == expected_usd else _RED) for usd in paid
    ]
    print(f"{title:<35}", f"${expected_usd:.2f}".rjust(13), *cells, sep="")


def _colour(text: str, colour: str) -> str:
    is_wanted = os.environ.get("FORCE_COLOR") or sys.stdout.isatty()
    return f"{colour}{text}{_PLAIN}" if is_wanted and not os.environ.get("NO_COLOR") else text
