"""T1 to T3, T5 and T6: calls are told apart by position, and takes survive any kind of state."""

from typing import Annotated

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.postgres import ShallowPostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncShallowPostgresSaver
from langgraph.graph import START, StateGraph, add_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.prebuilt import ToolNode
from langgraph.types import RetryPolicy

from sume_client import ReplyLostError
from sume_client.langgraph import SumeState, SumeToolNode, sume_tools
from tests.langgraph.calls import edit, ids, image, per_call_reviews, run
from tests.support.awaited import Loop


@pytest.mark.parametrize("call_id", ["call_0", "", None])
def test_identical_calls_with_one_id_are_both_bought(make_chat, fake, call_id):
    """T1: each gets a purchase of its own, and a replay gets the same two."""
    chat, calls = make_chat(marks=True), [{**run(), "id": call_id}] * 2
    assert len(set(ids(chat.turn(calls)))) == 2
    assert set(ids(chat.replay(calls))) == {charge.id for charge in fake.charges}
    assert len(fake.charges) == 2


@pytest.mark.parametrize("node", [SumeToolNode, ToolNode])
def test_identical_calls_with_one_id_survive_a_retry(blank_chat, client, fake, node):
    """When the node runs again after a lost reply, the two calls still get different takes."""
    policy = RetryPolicy(initial_interval=0, jitter=False)
    tools = sume_tools(client, generation_spend_cap_usd=2)
    fake.faults.drop()
    told = blank_chat.around(node(tools), retry_policy=policy).turn([{**run(), "id": ""}] * 2)
    assert len(set(ids(told))) == len(fake.charges) == 2


@pytest.mark.parametrize("way", ["node", "agent"])
def test_a_lost_reply_is_not_hidden_by_a_call_with_the_same_id(make_chat, client, fake, way):
    """T2: the second call starts after the first has failed, and the error is still raised."""
    chat = make_chat()
    if way == "node":
        tools = sume_tools(client, generation_spend_cap_usd=2)
        chat.around(SumeToolNode(tools, handle_tool_errors=True))
    chat.config["max_concurrency"] = 1
    fake.faults.drop()
    with pytest.raises(ReplyLostError):
        chat.turn([{**run("One"), "id": ""}, {**run("Two"), "id": ""}])


@pytest.mark.parametrize("edited", [0, 1])
@pytest.mark.parametrize(
    ("way", "mode"), [("agent", "batched"), *per_call_reviews("agent", "node")]
)
def test_a_call_that_is_edited_to_match_its_neighbour_is_bought(make_chat, fake, mode, edited):
    """T3: the reviewer asked for two of the same thing."""
    calls = [run("A cup"), run("A mug")]
    target, answer = calls[edited], edit(calls[1 - edited])
    if mode == "batched":
        reviewer = HumanInTheLoopMiddleware({target["name"]: True})
        answer = {"decisions": [answer if c is target else {"type": "approve"} for c in calls]}
    else:
        rule = {"allowed_decisions": ["edit"], "when": lambda r: r.tool_call["id"] == target["id"]}
        reviewer = HumanInTheLoopMiddleware({target["name"]: rule}, interrupt_mode=mode)
    chat = make_chat(after=[reviewer], marks=True)
    chat.turn(calls)
    told = chat.resume(answer)
    assert len(set(ids(told))) == 2
    assert [c.body["instruction"] for c in fake.charges] == [["A mug", "A cup"][edited]] * 2


@pytest.fixture
def shallow_saver(postgres, flavour):
    if flavour == "sync":
        with ShallowPostgresSaver.from_conn_string(postgres.url()) as saver:
            saver.setup()
            yield saver, lambda graph, *arguments: graph.invoke(*arguments)
        return
    with Loop() as loop:
        opening = AsyncShallowPostgresSaver.from_conn_string(postgres.url())
        saver = loop.run(opening.__aenter__())
        loop.run(saver.setup())
        yield saver, lambda graph, *arguments: loop.run(graph.ainvoke(*arguments))
        loop.run(opening.__aexit__(None, None, None))


@pytest.mark.filterwarnings("ignore:.*ShallowPostgresSaver.*:DeprecationWarning")
@pytest.mark.parametrize("way", ["node", "agent"])
def test_takes_count_when_only_the_latest_checkpoint_is_kept(
    make_chat, blank_chat, shallow_saver, fake
):
    """T5: the records are lost and the history is summarised. A lost reply is still free."""
    blank_chat.saver, invoke = shallow_saver
    chat = make_chat(marks=True)

    def ask(text):
        chat.steps = [[image()]]
        summary = HumanMessage("We made a cup.", additional_kwargs={"lc_source": "summarization"})
        messages = [RemoveMessage(REMOVE_ALL_MESSAGES), summary, HumanMessage(text)]
        return invoke(chat.graph, {"messages": messages}, chat.config)["messages"][-2]

    told = [ask("A cup"), ask("A cup")]
    fake.faults.drop()
    with pytest.raises(ReplyLostError):
        ask("A cup")
    told.append(ask("Try again"))
    assert ids(told) == [charge.id for charge in fake.charges]


class TwoHistories(SumeState):
    chat: Annotated[list, add_messages]


@pytest.mark.parametrize("node", [SumeToolNode, ToolNode])
def test_the_nodes_messages_key_is_used(blank_chat, client, fake, node):
    """T6: `messages` holds another conversation, whose last call even has the same id."""
    tools = node(sume_tools(client, generation_spend_cap_usd=2), messages_key="chat")
    builder = StateGraph(TwoHistories).add_node("tools", tools).add_edge(START, "tools")
    blank_chat.graph = builder.compile(blank_chat.saver)
    call = {**run(), "id": "call_0"}
    other = [HumanMessage("Other", id="1"), AIMessage("", tool_calls=[call], id="2")]
    other.append(AIMessage("Done.", id="3"))
    for _ in range(2):
        chat = [HumanMessage("Please"), AIMessage("", tool_calls=[call])]
        blank_chat.run({"messages": other, "chat": chat})
    assert ids(blank_chat.state["chat"][2::3]) == [charge.id for charge in fake.charges]
    assert (len(fake.charges), len(blank_chat.state["messages"])) == (2, 3)
