"""Plays a scenario. The tests play each with this client, and a benchmark with its rivals too."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from sume_client.testing import FakeSume
from tests.scenarios.graph.contenders import CONTENDERS
from tests.scenarios.graph.stage import Setup, Stage


@dataclass(frozen=True)
class Scenario:
    #: Such as `G3`. A scenario with two variants has `G3a` and `G3b`.
    name: str
    title: str
    #: The right number of charges.
    right: int
    #: Takes a `Stage` and a `FakeSume`. It may return a list of what was wrong with the results.
    act: Callable
    #: The kinds of graph that it applies to. See `Setup.way`.
    ways: tuple
    #: The charges in release 0.1.0, which did not recognise a reworded call.
    released: int
    #: The fields of `Setup` that it needs.
    setup: dict

    def suits(self, contender):
        kind = CONTENDERS[contender]
        lacks_budgets = "budget_usd" in self.setup and not kind.has_budgets
        return not (lacks_budgets or ("approve_above_usd" in self.setup and not kind.has_approvals))


class Table(dict):
    """Scenarios by name."""

    def __init__(self, ways):
        self._ways = ways

    def add(self, name, right, ways=None, *, released=None, title=None, **setup):
        """Return a decorator that adds a scenario. The default title is its docstring."""

        def register(act):
            text = title or act.__doc__.rstrip(".")
            self[name] = Scenario(
                name, text, right, act, ways or self._ways, released or right, setup
            )

        return register


class Outcome(NamedTuple):
    charges: list
    #: The exception that stopped the scenario, if one did.
    error: Exception | None
    #: The text of every tool message.
    told: list
    #: What was wrong with the results that the model got.
    wrong_results: list


@contextmanager
def staged(folder, contender="This client", *, way="node", is_async=False, ledger=None, **setup):
    """Yield a `Stage` and the new fake that it buys from. `setup` holds more fields of `Setup`."""
    fake = FakeSume()
    ledger = ledger or f"sqlite:///{folder}/ledger.db"
    with fake.serve() as url:
        where = (url, fake.api_key, str(folder), ledger)
        with Stage(Setup(contender, way, is_async, *where, **setup)) as stage:
            yield stage, fake


def play(scenario, contender, folder, **setup):
    error = wrong_results = None
    with staged(folder, contender, **scenario.setup, **setup) as (stage, fake):
        try:
            wrong_results = scenario.act(stage, fake)
        except Exception as raised:
            error = raised
    return Outcome(fake.charges, error, stage.told, wrong_results or [])
