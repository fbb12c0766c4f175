"""The demo's agents, its steps, and the table of what the fake charged for each."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from decimal import Decimal
from subprocess import PIPE, Popen
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import httpx
import langsmith
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import StateSnapshot

from sume_client import Sume

from ..langgraph.middleware import SumeMiddleware
from ..testing.service import FakeSume
from .model import Rewording, ScriptedModel, tool_call

PRICE_USD = 2
TEASER = "a teaser for the spring line"
_GREEN, _RED, _PLAIN = "\x1b[32m", "\x1b[31m", "\x1b[0m"


class Agent:
    """A checkpointed agent. Its thread id is the order id."""

    def __init__(self, model: ScriptedModel, **tools: Any) -> None:
        self.graph = create_agent(model, checkpointer=InMemorySaver(), **tools)

    def ask(self, order: str, text: str) -> None:
        """Deliver a request. Every delivery of it has the same message id."""
        message = HumanMessage(text, id=f"{order}: {text}")
        self.graph.invoke({"messages": [message]}, _thread(order))

    def replay(self, order: str) -> None:
        """Run again from the checkpoint before the model."""
        self.graph.invoke(None, self._first_checkpoint_before("model", order).config)

    def edit(self, order: str, prompt: str) -> None:
        """Fork the thread, with a person's prompt in place of the model's."""
        checkpoint = self._first_checkpoint_before("tools", order)
        message = checkpoint.values["messages"][-1]
        calls = [{**call, "args": {"instruction": prompt}} for call in message.tool_calls]
        update = {"messages": [message.model_copy(update={"tool_calls": calls})]}
        self.graph.invoke(None, self.graph.update_state(checkpoint.config, update))

    def _first_checkpoint_before(self, node: str, order: str) -> StateSnapshot:
        return [s for s in self.graph.get_state_history(_thread(order)) if node in s.next][-1]


def _model(name: str, argument: str, write: Callable[[str], str]) -> ScriptedModel:
    """A model that calls one tool for each request, with what `write` makes of the first one."""

    def reply(messages: list[BaseMessage]) -> AIMessage:
        if isinstance(messages[-1], ToolMessage):
            return AIMessage("Your teaser is ready.")
        return AIMessage("", tool_calls=[tool_call(name, **{argument: write(messages[0].text)})])

    return ScriptedModel(script=reply)


def _paid_tools(stack: ExitStack, base_url: str, api_key: str, ledger: str) -> dict[str, Any]:
    """Arguments for `create_agent`: this package's tools, or with no ledger the key recipe."""
    stack.enter_context(langsmith.tracing_context(enabled=False))
    if ledger:
        sume = stack.enter_context(Sume(api_key=api_key, base_url=base_url, ledger=ledger))
        return {"middleware": [SumeMiddleware(sume, generation_spend_cap_usd=PRICE_USD)]}
    headers = {"Authorization": f"Bearer {api_key}"}
    http = httpx.Client(base_url=base_url, headers=headers, trust_env=False)
    return {"tools": [_recipe_tool(stack.enter_context(http))]}


def _recipe_tool(http: httpx.Client) -> BaseTool:
    @tool
    def sume_agent_completion(instruction: str, config: RunnableConfig) -> str:
        """Start an agent run."""
        body = {"instruction": instruction, "generation_spend_cap_usd": PRICE_USD}
        digest = hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
        headers = {"Idempotency-Key": f"{config['configurable']['thread_id']}:{digest}"}
        reply = http.post("/v1/agent/completions", json=body, headers=headers)
        return reply.raise_for_status().text

    return sume_agent_completion


def _thread(order: str) -> RunnableConfig:
    return {"configurable": {"thread_id": order}}


def take_order() -> None:
    """The worker process. It has done its slow imports by the time its order comes."""
    order = input()
    with ExitStack() as stack:
        model = _model("sume_agent_completion", "instruction", Rewording(seed=1))
        Agent(model, **_paid_tools(stack, *sys.argv[1:])).ask(order, TEASER)


class Shop:
    """An agent, a manager of a subagent, a worker, and a simulated Sume that only they use."""

    def __init__(self, stack: ExitStack, ledger: str) -> None:
        self._fake = FakeSume()
        settings = stack.enter_context(self._fake.serve()), self._fake.api_key, ledger
        program = f"from {__name__} import take_order; take_order()"
        self._worker = Popen([sys.executable, "-c", program, *settings], stdin=PIPE)
        stack.callback(stack.enter_context(self._worker).kill)

        self.reword = Rewording()
        model = _model("sume_agent_completion", "instruction", self.reword)
        paid_tools = _paid_tools(stack, *settings)
        self.agent, subagent = Agent(model, **paid_tools), create_agent(model, **paid_tools)

        @tool
        def task(brief: str) -> str:
            """Give a brief to the subagent."""
            return str(subagent.invoke({"messages": [brief]})["messages"][-1].text)

        self.manager = Agent(_model("task", "brief", lambda request: TEASER), tools=[task])

    def cost_of(self, step: Step) -> Decimal:
        already = len(self._fake.charges)
        step.play(self)
        return sum((charge.usd for charge in self._fake.charges[already:]), Decimal(0))

    def crash(self, order: str) -> None:
        """Kill the worker when Sume has charged it, before any checkpoint is saved. Then retry."""
        self._fake.faults.call(lambda request: self._worker.kill())
        self._worker.communicate(order.encode())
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
    Step("A subagent makes a teaser", PRICE_USD, lambda shop: shop.manager.ask("order-3", TEASER)),
    Step("Its parent is replayed", 0, lambda shop: shop.manager.replay("order-3")),
    Step(
        "The customer wants one more", PRICE_USD, lambda shop: shop.manager.ask("order-3", "More")
    ),
]


def main() -> int:
    """Print the demo. Return 1 if this client was charged wrongly at any step."""
    print(f"A LangGraph agent buys video teasers from Sume at ${PRICE_USD} each.")
    print("Sume is simulated and the model is scripted: no key, no network, no money.\n")
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="sume-demo-"))
        ours, recipe = Shop(stack, f"sqlite:///{folder}/ledger.db"), Shop(stack, ledger="")
        costs = [(ours.cost_of(step), recipe.cost_of(step)) for step in STEPS]

    first, replayed, *_ = ours.reword.written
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
