"""Graphs that order two videos side by side and park, with a model that rewords every call."""

import asyncio
import json
import sqlite3
from contextlib import closing

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import tools_condition

from sume_client import verify_webhook
from sume_client.langgraph import (
    SumeMiddleware,
    SumeResumer,
    SumeState,
    SumeToolNode,
    sume_model,
    sume_start_turn,
    sume_tools,
    sume_wait,
)
from sume_client.overrides.demo.model import Rewording, ScriptedModel, tool_call
from sume_client.testing import sign_webhook

SHAPES = ["agent", "graph", "subgraph"]
ASK = "Show a red fox and a blue whale"


def thread(name="order-1", **more):
    return {"configurable": {"thread_id": name, **more}}


def video(prompt, **more):
    return tool_call("sume_generate_video", model="kling-4", prompt=prompt, **more)


def event_for(fake, job_id):
    body = fake.webhook_body(job_id)
    return verify_webhook(body, sign_webhook(body, "s3cret"), "s3cret")


def sqlite_saver(path, stack):
    connection = sqlite3.connect(path, check_same_thread=False, timeout=60)
    connection.execute("PRAGMA synchronous = OFF")
    return SqliteSaver(stack.enter_context(closing(connection)))


def hand_built(sume, model, **options):
    tools = sume_tools(sume, generation_spend_cap_usd=2, wait="interrupt", **options)
    think = sume_model(model.bind_tools(tools))
    builder = StateGraph(SumeState)
    builder.add_node("start", sume_start_turn)
    builder.add_node("model", lambda state: {"messages": [think.invoke(state["messages"])]})
    builder.add_node("tools", SumeToolNode(tools))
    builder.add_node("wait", sume_wait(sume))
    builder.add_node("publish", lambda state: None)  # never reached: a place for a breakpoint
    builder.add_edge(START, "start").add_edge("start", "wait").add_edge("wait", "model")
    return builder.add_conditional_edges("model", tools_condition).add_edge("tools", "wait")


def build(shape, sume, model, saver, breakpoints=None, **options):
    """`breakpoints` go to the graph that holds the wait node, and `options` to the tools."""
    breakpoints = breakpoints or {}
    if shape == "agent":
        middleware = SumeMiddleware(sume, generation_spend_cap_usd=2, wait="interrupt", **options)
        return create_agent(model, middleware=[middleware], checkpointer=saver, **breakpoints)
    if shape == "graph":
        return hand_built(sume, model, **options).compile(saver, **breakpoints)
    remembers = True if shape == "subgraph with memory" else None
    inner = hand_built(sume, model, **options).compile(remembers, **breakpoints)
    if shape.startswith("subgraph"):
        return (
            StateGraph(SumeState).add_node("inner", inner).add_edge(START, "inner").compile(saver)
        )

    @tool
    def delegate() -> str:
        """Hand the order to a graph that LangGraph's snapshots cannot see."""
        return inner.invoke({"messages": [HumanMessage(ASK)]})["messages"][-1].text

    def manage(messages):
        if isinstance(messages[-1], HumanMessage):
            return AIMessage("", tool_calls=[tool_call("delegate")])
        return AIMessage(messages[-1].text)

    assert shape == "subagent"
    return create_agent(ScriptedModel(script=manage), [delegate], checkpointer=saver)


class Director:
    """Orders two videos when asked to, makes the calls in `then`, and reports how they ended."""

    def __init__(self, before_answer=lambda: None):
        self.before_answer = before_answer
        self.first = lambda: [video(self._reword(s)) for s in ("a red fox", "a blue whale")]
        self.then = []
        self.answers = []
        self._reword = Rewording()

    def __call__(self, messages):
        assert_valid(messages)
        if isinstance(messages[-1], HumanMessage) and messages[-1].text == ASK:
            return AIMessage("", tool_calls=self.first())
        if self.then:
            return AIMessage("", tool_calls=self.then.pop(0))
        self.before_answer()
        self.answers.append(" ".join(statuses(messages)))
        return AIMessage(self.answers[-1])


def statuses(messages):
    results = [m for m in messages if isinstance(m, ToolMessage) and m.artifact]
    return [json.loads(message.content)["status"] for message in results]


def assert_valid(messages):
    """Providers refuse a history unless each tool call is followed by exactly one result."""
    unanswered = []
    for message in messages:
        if isinstance(message, ToolMessage):
            unanswered.remove(message.tool_call_id)
        else:
            assert not unanswered
            unanswered = [call["id"] for call in getattr(message, "tool_calls", [])]
    assert not unanswered


class Studio:
    """One graph and its resumer, run through their sync or their async methods."""

    def __init__(self, fake, sume, shape, flavour="sync", **options):
        self.fake, self.sume, self.is_async = fake, sume, flavour == "async"
        self.director = Director()
        self.model = ScriptedModel(script=self.director)
        self.saver = InMemorySaver(serde=JsonPlusSerializer(allowed_msgpack_modules=None))
        self.graph = build(shape, sume, self.model, self.saver, **options)
        self.errors = []
        self.set_resumer()

    def set_resumer(self, **options):
        options = {"on_error": lambda *error: self.errors.append(error), **options}
        self.resumer = SumeResumer(self.sume, self.graph, **options)

    def run(self, update, config=None, **options):
        return self._call(self.graph, "invoke", update, config or thread(), **options)

    def say(self, text=ASK, config=None, **options):
        return self.run({"messages": [HumanMessage(text)]}, config, **options)

    def park(self, config=None, **options):
        """Start a turn whose jobs are held, and return the ids that its one interrupt names."""
        self.fake.hold()
        [interrupt] = self.say(ASK, config, **options)["__interrupt__"]
        return interrupt.value["jobs"]

    def webhook(self, job_id):
        return self._call(self.resumer, "handle", event_for(self.fake, job_id))

    def sweep(self):
        return self._call(self.resumer, "sweep")

    @property
    def state(self):
        return self.graph.get_state(thread(), subgraphs=True)

    def _call(self, target, name, *arguments, **options):
        if self.is_async:
            return asyncio.run(getattr(target, f"a{name}")(*arguments, **options))
        return getattr(target, name)(*arguments, **options)


def leftovers(sume):
    """The waiting records and leases in the ledger. No public method shows them."""
    ledger = sume._session.ledger
    return [name for kind in ("waiting", "lease") for name, _ in ledger.iter_documents(kind)]
