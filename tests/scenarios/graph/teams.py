"""Graphs in which the agent that buys is called by something else: a manager or a `Send`."""

import itertools

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import StructuredTool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import RetryPolicy, Send

from sume_client.overrides.demo.model import ScriptedModel, tool_call
from tests.scenarios.graph.models import answers_in_last_turn

BRIEF = "Make it for the campaign"


class Studio:
    """The stage's agent as a subagent. It starts with only a brief, and gives back only text."""

    def __init__(self, stage, **extras):
        self._stage, self._graph = stage, stage.agent(**extras)
        #: The state that each finished call ended with.
        self.ends = []
        self.runnable = RunnableLambda(self._work, self._async_work)

    def _work(self, brief):
        return self._report(self._graph.invoke({"messages": [HumanMessage(brief)]}))

    async def _async_work(self, brief):
        return self._report(await self._graph.ainvoke({"messages": [HumanMessage(brief)]}))

    def _report(self, state):
        self.ends.append(state)
        self._stage.told += [m.text for m in state["messages"] if isinstance(m, ToolMessage)]
        return "It is ready."

    def tool(self):
        def task(description: str, subagent_type: str) -> str:
            """Give a brief to a subagent."""
            return self.runnable.invoke(description)

        async def async_task(description: str, subagent_type: str) -> str:
            return await self.runnable.ainvoke(description)

        return StructuredTool.from_function(task, async_task)


class Manager:
    """A script that delegates. `steps` has the briefs in each of its messages."""

    def __init__(self, *, rewrites):
        self.steps = [[BRIEF]]
        self._drafts = itertools.count() if rewrites else itertools.repeat(0)

    def __call__(self, messages):
        done = 0 if isinstance(messages[-1], AIMessage) else len(answers_in_last_turn(messages))
        for briefs in self.steps:
            if done == 0:
                more = ", please" * next(self._drafts)
                tasks = [
                    {"description": brief + more, "subagent_type": "studio"} for brief in briefs
                ]
                return AIMessage("", tool_calls=[tool_call("task", **task) for task in tasks])
            done -= len(briefs)
        return AIMessage("Done.")


def managed(stage, *, rewrites=False, state=MessagesState, handle_tool_errors=False, **extras):
    """Put the studio behind a `task` tool. The graph around it uses nothing of ours."""
    studio, manager = Studio(stage, **extras), Manager(rewrites=rewrites)
    model, tools = ScriptedModel(script=manager), [studio.tool()]
    if stage.setup.way == "agent" and state is MessagesState:
        stage.graph = create_agent(model, tools, checkpointer=stage.saver)
    else:
        builder = StateGraph(state).add_node(
            "tools", ToolNode(tools, handle_tool_errors=handle_tool_errors)
        )
        builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
        builder.add_edge(START, "model").add_conditional_edges("model", tools_condition)
        stage.graph = builder.add_edge("tools", "model").compile(stage.saver)
    return studio.ends, manager


def deeply_managed(stage, *, rewrites=False, **options):
    """The same with deepagents, whose own `task` tool runs the subagent."""
    deepagents = pytest.importorskip("deepagents")
    ends, manager, script = [], Manager(rewrites=rewrites), stage.script

    def reply(messages):
        if not (message := script(messages)).tool_calls:
            ends.append({"messages": [*messages, message]})
            stage.told += [m.text for m in messages if isinstance(m, ToolMessage)]
        return message

    studio = {
        "name": "studio",
        "description": "Makes videos.",
        "system_prompt": "Make what the brief asks for.",
        "model": ScriptedModel(script=reply),
        "middleware": stage.contender.agent_parts[1],
    }
    stage.graph = deepagents.create_deep_agent(
        ScriptedModel(script=manager), subagents=[studio], checkpointer=stage.saver, **options
    )
    return ends, manager


def fanned_out(stage, briefs, *, attempts=3, **extras):
    """`Send` each of `briefs(state)` to the studio, with retries. The graph writes no message."""
    studio = Studio(stage, **extras)
    node = studio.runnable | (lambda report: None)
    policy = RetryPolicy(initial_interval=0, jitter=False, max_attempts=attempts)
    builder = stage.builder().add_node("studio", node, retry_policy=policy)
    builder.add_conditional_edges("start", lambda state: [Send("studio", b) for b in briefs(state)])
    stage.graph = builder.compile(stage.saver)
    return studio.ends
