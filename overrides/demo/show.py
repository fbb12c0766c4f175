"""The steps of the demo, and the table of what the fake charged for each."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import httpx
import langsmith
from langgraph.prebuilt import ToolNode

from sume_client import Sume

from ..langgraph.node import SumeToolNode
from ..langgraph.tools import sume_tools
from ..testing.service import FakeSume
from .agents import CAP_USD, Agent, unguarded_tool

ORDER = "order-42"
BUDGET_USD = 9
TEASER = "A 15 s teaser for the spring line"


class Step(NamedTuple):
    title: str
    #: How many charges it should cause.
    right: int
    play: Callable[[Agent], str]
    loses_reply: bool = False


STEPS = [
    Step("First run", 1, lambda agent: agent.ask(TEASER)),
    Step("Replay from before the tool", 0, lambda agent: agent.replay("tools")),
    Step("Replay from before the model", 0, lambda agent: agent.replay("model")),
    Step("Deliberate repeat, in a new turn", 1, lambda agent: agent.ask(TEASER)),
    Step("Lost reply, and the node is retried", 1, lambda agent: agent.ask("A poster"), True),
    Step("Fork with an edited prompt", 1, lambda agent: agent.fork(f"{TEASER}, at dusk")),
    Step(f"Fork past the ${BUDGET_USD} budget", 0, lambda agent: agent.fork(f"{TEASER}, in snow")),
]


class Side(NamedTuple):
    """An agent, and the simulated Sume that only it talks to."""

    agent: Agent
    fake: FakeSume

    def play(self, step: Step) -> tuple[int, str]:
        before = len(self.fake.charges)
        if step.loses_reply:
            self.fake.faults.drop()
        said = step.play(self.agent)
        return len(self.fake.charges) - before, said

    @property
    def spent(self) -> str:
        return f"${sum(charge.usd for charge in self.fake.charges):.2f}"


def main() -> int:
    """Print the demo. Return 1 if the guarded agent was charged wrongly at any step."""
    print("A checkpointed LangGraph agent with a scripted model buys Agent Completions,")
    print(f"at ${CAP_USD} each. Sume is simulated on a local socket: no key, no network, no money.")
    print("The figures are the charges that the simulated service counted.\n")
    _row("", "right", "this client", "unguarded")
    wrong, said = [], ""
    with ExitStack() as stack:
        stack.enter_context(langsmith.tracing_context(enabled=False))
        guarded, unguarded = _guarded(stack), _unguarded(stack)
        for step in STEPS:
            charges, said = guarded.play(step)
            _row(step.title, step.right, charges, unguarded.play(step)[0])
            if charges != step.right:
                wrong.append(step.title)
    right = sum(step.right for step in STEPS)
    _row("Charges", right, len(guarded.fake.charges), len(unguarded.fake.charges))
    _row("Spent", f"${right * CAP_USD:.2f}", guarded.spent, unguarded.spent)
    print(f"\nAt the last fork, the model was told:\n  {said}")
    if wrong:
        print(f"\nThe count is wrong for: {'; '.join(wrong)}.", file=sys.stderr)
    return 1 if wrong else 0


def _guarded(stack: ExitStack) -> Side:
    fake = FakeSume()
    sume = Sume(
        api_key=fake.api_key,
        base_url=stack.enter_context(fake.serve()),
        ledger="memory://",
        budget_usd=BUDGET_USD,
        max_retries=0,  # so that on both sides it is the graph that retries
    )
    tools = sume_tools(stack.enter_context(sume), generation_spend_cap_usd=CAP_USD)
    return Side(Agent(SumeToolNode(tools), ORDER), fake)


def _unguarded(stack: ExitStack) -> Side:
    fake = FakeSume()
    http = httpx.Client(
        base_url=stack.enter_context(fake.serve()),
        headers={"Authorization": f"Bearer {fake.api_key}"},
        trust_env=False,
    )
    return Side(Agent(ToolNode([unguarded_tool(stack.enter_context(http))]), ORDER), fake)


def _row(title: str, *cells: object) -> None:
    print(f"{title:<37}", *(f"{cell!s:>12}" for cell in cells))
