"""The same loop of model and tools, from `create_agent` or built by hand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NotRequired

from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    HumanInTheLoopMiddleware,
    ToolRetryMiddleware,
    dynamic_prompt,
)
from langchain_core.messages import SystemMessage
from langchain_core.runnables import RunnableLambda
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import RetryPolicy

from sume_client.langgraph import SumeState, sume_start_turn, sume_wait


@dataclass(frozen=True)
class Extras:
    """What a scenario adds to the plain loop."""

    #: Free tools.
    tools: Sequence = ()
    #: Whether a tool call that raises is retried.
    retry: bool = False
    #: A middleware that changes the messages before the model runs.
    before_model: AgentMiddleware | None = None
    #: A middleware that reviews or wraps tool calls.
    middleware: AgentMiddleware | None = None
    #: Takes the state and returns the system prompt.
    prompt: Callable | None = None
    #: Whether our middleware is listed first. In a hand-built graph: whether the prompt is added
    #: inside `sume_model`.
    ours_first: bool = True
    #: Whether a hand-built graph uses LangGraph's `ToolNode` and not `SumeToolNode`.
    plain_node: bool = False
    #: Whether a hand-built graph calls the model's `stream` and joins the chunks.
    joins_chunks: bool = False


class CampaignAgentState(AgentState):
    season: NotRequired[str]


class CampaignState(SumeState):
    season: NotRequired[str]
    #: Where `HumanInTheLoopMiddleware` keeps a reviewer's edits.
    hitl_edited_tool_calls: NotRequired[dict]


def agent(stage, saver, extras):
    tools, ours = stage.contender.agent_parts
    retries = extras.retry and ToolRetryMiddleware(initial_delay=0, on_failure="error")
    prompt = extras.prompt and dynamic_prompt(lambda request: extras.prompt(request.state))
    others = [m for m in (extras.middleware, retries, extras.before_model, prompt) if m]
    return create_agent(
        stage.model,
        [*tools, *extras.tools],
        middleware=[*ours, *others] if extras.ours_first else [*others, *ours],
        state_schema=CampaignAgentState,
        checkpointer=saver,
    )


def hand_built(stage, saver, extras):
    graph = builder(stage.setup.way)
    graph.add_node("model", _model_node(stage, extras))
    wrappers = {}
    # In older LangChain releases, `HumanInTheLoopMiddleware` does not wrap tool calls.
    if "wrap_tool_call" in vars(type(extras.middleware)):
        wrappers = {
            "wrap_tool_call": extras.middleware.wrap_tool_call,
            "awrap_tool_call": extras.middleware.awrap_tool_call,
        }
    tools = stage.contender.node(extras.tools, plain=extras.plain_node, **wrappers)
    policy = RetryPolicy(initial_interval=0, jitter=False) if extras.retry else None
    graph.add_node("tools", tools, retry_policy=policy)
    first = last = "model"
    if extras.before_model:
        first = "before"
        graph.add_node(first, lambda state: extras.before_model.before_model(state, None))
        graph.add_edge(first, "model")
    if isinstance(extras.middleware, HumanInTheLoopMiddleware):
        last = "review"
        graph.add_node(last, lambda state, runtime: extras.middleware.after_model(state, runtime))
        graph.add_edge("model", last)
    graph.add_conditional_edges(last, tools_condition)
    if stage.options.get("wait") == "interrupt":
        graph.add_node("wait", sume_wait(stage.contender.client)).add_edge("wait", first)
        first = "wait"
    return graph.add_edge("start", first).add_edge("tools", first).compile(saver)


def builder(way):
    """Return a graph that has only its entry node, "start"."""
    is_plain = way == "messages"
    graph = StateGraph(MessagesState if is_plain else CampaignState)
    graph.add_node("start", (lambda state: None) if is_plain else sume_start_turn)
    return graph.add_edge(START, "start")


def _model_node(stage, extras):
    def messages(state):
        system = [SystemMessage(extras.prompt(state))] if extras.prompt else []
        return [*system, *state["messages"]]

    bound = stage.model.bind_tools([*stage.contender.tools, *extras.tools])
    if extras.prompt and extras.ours_first:
        model, read = stage.contender.wrap(RunnableLambda(messages) | bound), dict
    else:
        model, read = stage.contender.wrap(bound), messages

    def think(state):
        if extras.joins_chunks:
            return {"messages": [reduce(add, model.stream(read(state)))]}
        return {"messages": [model.invoke(read(state))]}

    async def async_think(state):
        if extras.joins_chunks:
            return {"messages": [reduce(add, [c async for c in model.astream(read(state))])]}
        return {"messages": [await model.ainvoke(read(state))]}

    return async_think if stage.setup.is_async else think
