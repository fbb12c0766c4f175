import json
from dataclasses import dataclass
from typing import Annotated

import pydantic
import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import Send

from sume_client import InputError
from sume_client.langgraph import SumeState, SumeToolNode, sume_record, sume_tools
from tests.benchmarks.state_size import bytes_a_generation
from tests.langgraph.calls import run, video

#: As release 0.1 stored it, for `run()` in the thread `order-1` with a cap of 2. Never edit it.
FROZEN = {
    "sume_version": 1,
    "key": "order-1:11993d498ffd8a54ff23142d14651c9068d831a0127c3be52008dea3de8407ef",
    "id": "run_1",
    "status": "completed",
    "artifacts": [{"id": "artf_1", "url": "https://media.test/video.mp4"}],
    "status_url": "https://api.test/v1/agent/runs/run_1",
    "take": 0,
    "turn": "5a04ded9e723",
}


def test_a_record_is_a_few_fields_of_plain_json(chat, fake):
    """The channel and the message hold the same record, and the strict serializer keeps both."""
    [message] = chat.turn(run())
    stored = chat.graph.get_state(chat.config).values
    [record] = stored["sume_generations"]
    assert record == message.artifact == stored["messages"][2].artifact
    assert record == json.loads(json.dumps(record))
    assert record.keys() == FROZEN.keys()
    assert record["key"] == FROZEN["key"]
    assert record["turn"] == stored["sume_turn"]
    assert all(file.keys() == {"id", "url"} for file in record["artifacts"])
    assert record["artifacts"][0]["url"] in message.text


@pytest.mark.parametrize("place", ["channel", "message"])
def test_a_stored_record_is_still_read(chat, fake, place):
    """A thread from release 0.1 that was handed take 0 is sold take 1."""
    old = [AIMessage("", tool_calls=[{**run(), "id": "old"}])]
    old.append(ToolMessage("", tool_call_id="old", artifact=FROZEN))
    stored = {"sume_generations": [FROZEN]} if place == "channel" else {"messages": old}
    chat.graph.update_state(chat.config, {"messages": [AIMessage("Done.")], **stored}, "tools")
    assert chat.turn(run())[0].artifact["take"] == 1


def test_a_fork_sees_none_of_the_other_branch(chat, fake):
    """Each branch's records, read back from the checkpointer, are its own."""
    chat.turn(run("One"))
    first = chat.graph.get_state(chat.config).config
    checkpoint = chat.before("tools")
    edited = checkpoint.values["messages"][-1].model_copy(update={"tool_calls": [run("Two")]})
    chat.run(None, chat.graph.update_state(checkpoint.config, {"messages": [edited]}))
    for config, charge in zip((first, chat.config), fake.charges, strict=True):
        records = chat.graph.get_state(config).values["sume_generations"]
        assert [record["id"] for record in records] == [charge.id]


def test_a_replay_from_before_the_model_sees_none_of_the_other_branch(make_chat, fake):
    """The old branch's purchase is not in the new one, so asking for it there is free."""
    chat = make_chat(on_reword="buy")
    chat.turn(run("One"))
    chat.steps = [[run("Two")]]
    chat.run(None, chat.before("model").config)
    records = chat.graph.get_state(chat.config).values["sume_generations"]
    assert [record["id"] for record in records] == [fake.charges[1].id]
    chat.turn(run("One"))
    assert len(fake.charges) == 2


def test_an_ordinary_node_records_a_receipt_and_then_its_result(blank_chat, client, fake):
    """Parallel subgraphs hand back stale copies, and each generation keeps one, latest, record."""

    def submit(state):
        return sume_record(
            client.video_router.generate(model="kling-4", generation_spend_cap_usd=1)
        )

    def collect(state):
        if state["sume_take"] == "waits":
            return sume_record(client.resume(state["sume_generations"][0]["id"]).wait())

    inner = StateGraph(SumeState).add_node(collect).add_edge(START, "collect").compile()
    builder = StateGraph(SumeState).add_node(submit).add_node("inner", inner)
    builder.add_edge(START, "submit").add_conditional_edges(
        "submit",
        lambda state: [Send("inner", {**state, "sume_take": n}) for n in ("waits", "idles")],
    )
    blank_chat.graph = builder.compile(blank_chat.saver)
    blank_chat.turn(business_id="order-1")
    [record] = blank_chat.state["sume_generations"]
    assert (record["id"], record["status"]) == (fake.charges[0].id, "completed")
    assert len(record["artifacts"]) == 2 and "status_url" not in record


def test_a_runs_record_can_be_resumed(blank_chat, client, fake):
    """A record holds what `resume` needs, and the result replaces it under the same key."""

    def submit(state):
        create = client.agent.completions.create
        return sume_record(create(instruction="A teaser", generation_spend_cap_usd=1))

    def collect(state):
        return sume_record(client.resume(state["sume_generations"][0]).wait())

    builder = StateGraph(SumeState).add_sequence([submit, collect]).add_edge(START, "submit")
    blank_chat.graph = builder.compile(blank_chat.saver)
    blank_chat.turn()
    [record] = blank_chat.state["sume_generations"]
    assert (record["key"], record["status"]) == (fake.charges[0].idempotency_key, "completed")


@pytest.mark.parametrize("way", ["agent"])
def test_an_agents_input_cannot_write_our_bookkeeping(chat, fake):
    """A page can set the business id and the label. A forged record does not use up take 0."""
    fields = chat.graph.get_input_jsonschema()["properties"]
    assert fields.keys() == {"messages", "business_id", "sume_take"}
    [message] = chat.turn(run(), sume_generations=[FROZEN], sume_next_take=9)
    assert (message.artifact["take"], len(chat.state["sume_generations"])) == (0, 1)


def test_sume_record_refuses_anything_else():
    """An object that would break the checkpoint is refused by name."""
    with pytest.raises(InputError, match="not a dict"):
        sume_record({"id": "job_1"})


class Model(pydantic.BaseModel):
    chat: Annotated[list, add_messages]
    business_id: str


@dataclass(slots=True)
class Slotted:
    chat: Annotated[list, add_messages]
    business_id: str


class Renamed(SumeState):
    chat: Annotated[list, add_messages]


@pytest.mark.parametrize("schema", [Model, Slotted, Renamed])
def test_any_shape_of_state_will_do(client, fake, schema):
    """With another `messages_key`, no checkpointer and the history passed in, takes still count."""
    node = SumeToolNode(sume_tools(client, generation_spend_cap_usd=2), messages_key="chat")
    graph = StateGraph(schema).add_node("tools", node).add_edge(START, "tools").compile()
    history = []
    for _ in range(2):
        history += [HumanMessage("Please"), AIMessage("", tool_calls=[run()])]
        history = graph.invoke({"chat": history, "business_id": "order-9"})["chat"]
    assert [charge.idempotency_key[:8] for charge in fake.charges] == ["order-9:"] * 2
    assert len(history) == 6


def test_a_list_of_messages_will_do(client, fake):
    """A graph whose whole state is the list gets a list back."""
    node = SumeToolNode(sume_tools(client, generation_spend_cap_usd=2))
    builder = StateGraph(Annotated[list, add_messages]).add_node("tools", node)
    graph = builder.add_edge(START, "tools").compile()
    messages = [AIMessage("", tool_calls=[run(), run()])]
    told = graph.invoke(messages, {"configurable": {"thread_id": 7}})[1:]
    assert {message.artifact["id"] for message in told} == {c.id for c in fake.charges}
    assert len(fake.charges) == 2


def test_plain_state_keeps_the_record_in_the_message(blank_chat, client):
    """Nothing is written to a channel that the graph has not declared."""
    node = SumeToolNode(sume_tools(client, generation_spend_cap_usd=2))
    [message] = blank_chat.around(node, MessagesState).turn(video())
    assert blank_chat.state.keys() == {"messages"}
    assert [file["type"] for file in json.loads(message.text)["artifacts"]] == ["video", "poster"]
    assert len(message.artifact["artifacts"]) == 2


def test_state_stays_small():
    """A video and its poster add this much to what the checkpointer stores."""
    assert 500 < bytes_a_generation(20) < 2000
    assert bytes_a_generation(20, sume_business_id="order-42", user_id="ann") < 2500
    assert bytes_a_generation(20, {"business_id": "order-42"}, user_id="ann") < 2500
