"""The demo's agent. It buys through this package, or through Sume's key recipe."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
from .model import Rewording, ScriptedModel, tool_call

PRICE_USD = 2


class Connection(NamedTuple):
    """Everything that a process needs to build the agent."""

    base_url: str
    api_key: str
    #: The URL of this package's ledger. With `None`, the agent uses the key recipe.
    ledger: str | None


class Agent:
    """A checkpointed agent. Its thread id is the order id."""

    def __init__(self, seed: int, **paid_tools: Any) -> None:
        #: Every prompt that the model has written, oldest first.
        self.prompts: list[str] = []
        self._reword = Rewording(seed)
        model = ScriptedModel(script=self._reply)
        self._graph = create_agent(model, checkpointer=InMemorySaver(), **paid_tools)

    def ask(self, order: str, text: str) -> None:
        """Deliver the order's request. Every delivery has the same message id."""
        message = HumanMessage(text, id=f"request-for-{order}")
        self._graph.invoke({"messages": [message]}, _thread(order))

    def replay(self, order: str) -> None:
        """Run again from the checkpoint before the model."""
        self._graph.invoke(None, self._first_checkpoint_before("model", order).config)

    def edit(self, order: str, prompt: str) -> None:
        """Fork the thread, with a person's prompt in place of the model's."""
        checkpoint = self._first_checkpoint_before("tools", order)
        message = checkpoint.values["messages"][-1]
        calls = [{**call, "args": {"instruction": prompt}} for call in message.tool_calls]
        update = {"messages": [message.model_copy(update={"tool_calls": calls})]}
        self._graph.invoke(None, self._graph.update_state(checkpoint.config, update))

    def _first_checkpoint_before(self, node: str, order: str) -> StateSnapshot:
        return [s for s in self._graph.get_state_history(_thread(order)) if node in s.next][-1]

    def _reply(self, messages: list[BaseMessage]) -> AIMessage:
        if isinstance(messages[-1], ToolMessage):
            return AIMessage("Your teaser is ready.")
        prompt = self._reword(messages[0].text)
        self.prompts.append(prompt)
        return AIMessage("", tool_calls=[tool_call("sume_agent_completion", instruction=prompt)])


@contextmanager
def open_agent(connection: Connection, *, seed: int = 0) -> Iterator[Agent]:
    """Yield an agent. `seed` decides how its model words the prompts."""
    base_url, api_key, ledger = connection
    with ExitStack() as stack:
        stack.enter_context(langsmith.tracing_context(enabled=False))
        if ledger:
            sume = stack.enter_context(Sume(api_key=api_key, base_url=base_url, ledger=ledger))
            middleware = SumeMiddleware(sume, generation_spend_cap_usd=PRICE_USD)
            yield Agent(seed, middleware=[middleware])
        else:
            headers = {"Authorization": f"Bearer {api_key}"}
            http = httpx.Client(base_url=base_url, headers=headers, trust_env=False)
            yield Agent(seed, tools=[_recipe_tool(stack.enter_context(http))])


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
