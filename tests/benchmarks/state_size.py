"""
What `SumeState`'s own channels add to a SQLite checkpointer, for each video and its poster.

The same conversation, one generation a turn, is stored with `SumeState` and with `MessagesState`.
The figure is the difference in stored bytes over all checkpoints, their metadata and their writes.

The record is about a quarter of it. The rest is the version stamp that LangGraph puts in each of a
turn's six checkpoints for every channel in use, so a `business_id` in the state adds to it.
"""

import sqlite3
from contextlib import closing

from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.prebuilt import tools_condition

from sume_client.langgraph import SumeState, SumeToolNode, sume_start_turn, sume_tools
from sume_client.overrides.demo.model import tool_call
from sume_client.testing import FakeSume

STORED = """
SELECT (SELECT sum(length(checkpoint) + length(metadata)) FROM checkpoints)
     + (SELECT sum(length(channel) + length(value)) FROM writes)
"""


def think(state):
    last = state["messages"][-1]
    if isinstance(last, HumanMessage):
        call = tool_call("sume_generate_video", model="kling-4", prompt=last.text)
        return {"messages": [AIMessage("", tool_calls=[call])]}
    # The messages are the same on both sides, and keeping them would only slow the run.
    return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), AIMessage("Done.")]}


def stored_bytes(schema, generations, given):
    fake = FakeSume()
    with (
        fake.client() as sume,
        closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection,
    ):
        builder = StateGraph(schema)
        builder.add_node("start", sume_start_turn if schema is SumeState else lambda state: None)
        builder.add_node("model", think)
        builder.add_node("tools", SumeToolNode(sume_tools(sume, generation_spend_cap_usd=2)))
        builder.add_edge(START, "start").add_edge("start", "model").add_edge("tools", "model")
        graph = builder.add_conditional_edges("model", tools_condition).compile(
            SqliteSaver(connection)
        )
        for number in range(generations):
            update = {"messages": [HumanMessage(f"Shot {number}")], **given}
            state = graph.invoke(update, {"configurable": {"thread_id": "thread-1"}})
        assert len(fake.charges) == generations
        if schema is SumeState:
            assert [len(r["artifacts"]) for r in state["sume_generations"]] == [2] * generations
        return connection.execute(STORED).fetchone()[0]


def bytes_a_generation(generations, **given):
    ours, plain = (stored_bytes(s, generations, given) for s in (SumeState, MessagesState))
    return (ours - plain) // generations


def measure() -> list[tuple[str, str, str]]:
    return [
        (
            f"Checkpoint bytes that `SumeState` adds a generation, at {generations}{case}",
            f"{bytes_a_generation(generations, **given):,} B",
            "under 2 KB",
        )
        for case, given in [("", {}), (", with a `business_id`", {"business_id": "order-42"})]
        for generations in (20, 200)
    ]


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=" | ")
