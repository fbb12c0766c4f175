"""One checkpointed graph, built on this package's tools or on a bare HTTP call."""

from __future__ import annotations

from typing import Any

import httpx
from langchain_core.messages import AnyMessage, HumanMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import RetryPolicy, StateSnapshot

from ..langgraph.state import SumeState, sume_start_turn
from .model import ScriptedModel, tool_call

CAP_USD = 2


def unguarded_tool(http: httpx.Client) -> BaseTool:
    @tool
    def sume_agent_completion(instruction: str) -> str:
        """Start an agent run."""
        body = {"instruction": instruction, "generation_spend_cap_usd": CAP_USD}
        return http.post("/v1/agent/completions", json=body).raise_for_status().text

    return sume_agent_completion


class Agent:
    """Each method gives the agent's last words."""

    def __init__(self, tools: ToolNode, order: str) -> None:
        model = ScriptedModel()

        def think(state: SumeState) -> dict[str, list[AnyMessage]]:
            return {"messages": [model.invoke(state["messages"])]}

        builder = StateGraph(SumeState)
        builder.add_node("start", sume_start_turn)
        builder.add_node("model", think)
        builder.add_node("tools", tools, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
        builder.add_edge(START, "start")
        builder.add_edge("start", "model")
        builder.add_conditional_edges("model", tools_condition)
        builder.add_edge("tools", "model")
        self._graph = builder.compile(checkpointer=InMemorySaver())
        self._thread: RunnableConfig = {"configurable": {"thread_id": order}}

    def ask(self, text: str) -> str:
        return self._run({"messages": [HumanMessage(text)]}, self._thread)

    def replay(self, node: str) -> str:
        return self._run(None, self._first_before(node).config)

    def fork(self, instruction: str) -> str:
        checkpoint = self._first_before("tools")
        calls = [tool_call("sume_agent_completion", instruction=instruction)]
        edited = checkpoint.values["messages"][-1].model_copy(update={"tool_calls": calls})
        return self._run(None, self._graph.update_state(checkpoint.config, {"messages": [edited]}))

    def _first_before(self, node: str) -> StateSnapshot:
        return [s for s in self._graph.get_state_history(self._thread) if s.next == (node,)][-1]

    def _run(self, update: Any, config: RunnableConfig) -> str:
        return str(self._graph.invoke(update, config)["messages"][-1].text)
