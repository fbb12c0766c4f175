import asyncio

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command

from sume_client.langgraph import (
    SumeMiddleware,
    SumeState,
    SumeToolNode,
    sume_model,
    sume_start_turn,
    sume_tools,
)
from sume_client.overrides.demo.model import ScriptedModel


class Chat:
    """A thread in which the test says what the model calls. Checkpoints are strictly serialised."""

    def __init__(self, flavour):
        self.config = {"configurable": {"thread_id": "order-1"}}
        self.saver = InMemorySaver(serde=JsonPlusSerializer(allowed_msgpack_modules=None))
        self.model = ScriptedModel(script=self._reply)
        self.steps = []
        self._is_async = flavour == "async"

    def around(self, node, schema=SumeState, *, marks=False, **node_options):
        """Build the loop of model and tools. With `marks`, the model is wrapped in `sume_model`."""
        model = sume_model(self.model) if marks else self.model
        builder = StateGraph(schema)
        builder.add_node("start", sume_start_turn)
        builder.add_node("model", lambda state: {"messages": model.invoke(state["messages"])})
        builder.add_node("tools", node, **node_options)
        builder.add_edge(START, "start").add_edge("start", "model").add_edge("tools", "model")
        self.graph = builder.add_conditional_edges("model", tools_condition).compile(self.saver)
        return self

    def turn(self, *steps, **state):
        """Each step is a call, or a list of calls in one message. Returns the new tool messages."""
        self.steps = [step if isinstance(step, list) else [step] for step in steps]
        return self.run({"messages": [HumanMessage("Please")], **state})

    def resume(self, answer):
        return self.run(Command(resume=answer))

    def replay(self, *steps):
        """Run again from before the first model call. `steps` are as in `turn`."""
        self.steps = [step if isinstance(step, list) else [step] for step in steps]
        return self.run(None, self.before("model").config)

    def before(self, node):
        return [s for s in self.graph.get_state_history(self.config) if node in s.next][-1]

    def run(self, update, config=None):
        arguments = (update, config or self.config)
        if self._is_async:
            self.state = asyncio.run(self.graph.ainvoke(*arguments))
        else:
            self.state = self.graph.invoke(*arguments)
        messages = self.state["messages"]
        began = max(i for i, m in enumerate(messages) if isinstance(m, HumanMessage))
        return [m for m in messages[began:] if isinstance(m, ToolMessage)]

    @property
    def questions(self):
        return [question.value for question in self.state.get("__interrupt__", [])]

    @property
    def keys(self):
        """The keys in the one open approval question."""
        [question] = self.questions
        return [call["key"] for call in question["calls"]]

    def _reply(self, messages):
        return AIMessage("", tool_calls=self.steps.pop(0)) if self.steps else AIMessage("Done.")


@pytest.fixture
def client(fake):
    with fake.client(max_retries=0) as client:
        yield client


@pytest.fixture
def blank_chat(flavour):
    return Chat(flavour)


@pytest.fixture(params=["node", "stock", "agent"])
def way(request):
    return request.param


@pytest.fixture
def make_chat(way, blank_chat, client):
    """Through `SumeToolNode`, a stock `ToolNode` or `SumeMiddleware`, by `invoke` or `ainvoke`."""

    def make(*others, sume=client, marks=False, before=(), after=(), **options):
        """`before` and `after` are middleware. A hand-built graph uses its `wrap_tool_call`."""
        options.setdefault("generation_spend_cap_usd", 2)
        if way != "agent":
            node = SumeToolNode if way == "node" else ToolNode
            hooks = ("wrap_tool_call", "awrap_tool_call")
            wrappers = {name: getattr(m, name) for m in (*before, *after) for name in hooks}
            tools = [*sume_tools(sume, **options), *others]
            return blank_chat.around(node(tools, **wrappers), marks=marks)
        middleware = [*before, SumeMiddleware(sume, extra_tools=others, **options), *after]
        blank_chat.graph = create_agent(
            blank_chat.model, middleware=middleware, checkpointer=blank_chat.saver
        )
        return blank_chat

    return make


@pytest.fixture
def chat(make_chat):
    return make_chat()
