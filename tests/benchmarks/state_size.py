"""
What the LangGraph tools add to checkpoints, to the ledger's round trips and to CPU time.

State: the same conversation, with one video and its poster in each turn, is stored in SQLite with
`SumeState` and with `MessagesState`. The figure is the difference in stored bytes over all
checkpoints, their metadata and their writes. The record is about a quarter of it. The rest is the
version stamp that LangGraph puts in each of a turn's six checkpoints for every channel in use, so
a `business_id` in the state adds to it.

Marks: the size of a message in LangGraph's serializer, with and without its mark.

Round trips: the same turn runs with `on_reword="reuse"` and with `"buy"`, and a proxy counts the
round trips to the ledger's server. The figure is the difference, for each paid call.

CPU: the process's CPU time for a whole agent run against the fake, with a memory ledger. Requests
come under one business id, each in a thread of its own, and all in the same words. The figure is
the median of 20 requests from the 1,000th, over that from the 10th. Matching is the time inside the
ledger's document updates, which includes the decision. For the calls of one message, it is the best
of three runs with SQLite as the ledger.
"""

import sqlite3
import time
from contextlib import closing
from statistics import median
from tempfile import TemporaryDirectory

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.prebuilt import tools_condition

from sume_client.langgraph import (
    SumeMiddleware,
    SumeState,
    SumeToolNode,
    sume_start_turn,
    sume_tools,
)
from sume_client.overrides.demo.model import Rewording, ScriptedModel, tool_call
from sume_client.testing import FakeSume
from tests.scenarios.graph.harness import staged
from tests.scenarios.graph.stage import request, thread
from tests.scenarios.graph.teams import managed
from tests.support.proxy import Proxy
from tests.support.servers import Postgres, Redis

IDS = {"user_id": "ann", "sume_request_id": "message-1"}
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


def stored_bytes(schema, generations, given, settings):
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
            state = graph.invoke(update, thread("thread-1", **settings))
        assert len(fake.charges) == generations
        if schema is SumeState:
            assert [len(r["artifacts"]) for r in state["sume_generations"]] == [2] * generations
        return connection.execute(STORED).fetchone()[0]


def bytes_a_generation(generations, given=None, **settings):
    ours, plain = (
        stored_bytes(s, generations, given or {}, settings) for s in (SumeState, MessagesState)
    )
    return (ours - plain) // generations


def mark_bytes(way):
    """Return what a mark adds to a message with one call, at the most."""
    serializer = JsonPlusSerializer()

    def added(message):
        unmarked = message.model_copy(update={"response_metadata": {}})
        return len(serializer.dumps_typed(message)[1]) - len(serializer.dumps_typed(unmarked)[1])

    with TemporaryDirectory() as folder, staged(folder, way=way) as (stage, _):
        configs = [thread("order-1"), thread("order-2", sume_request_id="request-1")]
        turns = [stage.run(request("A teaser"), config)["messages"] for config in configs]
    return max(added(turn[1]) for turn in turns)


def round_trips(server, on_reword, *, delegates=False, **setup):
    """Return the round trips for a new paid call, and for a reworded replay of it."""

    def count(run):
        before = proxy.round_trips
        if questions := run().get("__interrupt__"):
            stage.resume({call["key"]: True for call in questions[0].value["calls"]})
        return proxy.round_trips - before

    with (
        TemporaryDirectory() as folder,
        Proxy(server.url()) as proxy,
        staged(folder, ledger=proxy.url, rewords=True, on_reword=on_reword, **setup) as (stage, _),
    ):
        if delegates:
            managed(stage)
        count(lambda: stage.ask("Warm up"))  # It connects and creates the tables.
        new = count(lambda: stage.ask("A teaser"))
        checkpoint = stage.before("model", visit=3)
        return new, count(lambda: stage.run(None, checkpoint.config))


def added_round_trips(server, *, delegates=False, **setup):
    reuse = round_trips(server, "reuse", delegates=delegates, **setup)
    buy = round_trips(server, "buy", **setup)  # A subagent would keep lists even with this.
    return reuse[0] - buy[0], reuse[1] - buy[1]


def image_agent(sume, calls):
    def reply(messages):
        if not isinstance(messages[-1], HumanMessage):
            return AIMessage("Done.")
        prompts = [reword("a red cup") for _ in range(calls)]
        images = [tool_call("sume_generate_image", model="gpt-image-2", prompt=p) for p in prompts]
        return AIMessage("", tool_calls=images)

    reword, middleware = Rewording(), SumeMiddleware(sume, generation_spend_cap_usd=2)
    return create_agent(ScriptedModel(script=reply), middleware=[middleware])


def cpu_of_late_requests(late=1000):
    """Return the late requests' CPU over the early ones': for matching, and for the whole run."""
    fake, matching, whole = FakeSume(), [], []
    with fake.client() as sume:
        agent, ledger = image_agent(sume, 1), sume._session.ledger
        update = ledger.update_documents

        def timed(*arguments):
            began = time.thread_time()
            result = update(*arguments)
            matching[-1] += time.thread_time() - began
            return result

        ledger.update_documents = timed
        for number in range(late + 20):
            ids = {"sume_business_id": "order-1", "sume_request_id": f"request-{number}"}
            matching.append(0)
            began = time.process_time()
            agent.invoke(request("A cup"), thread(f"thread-{number}", **ids))
            whole.append(time.process_time() - began)
    assert len(fake.charges) == late + 20
    return [median(times[late:]) / median(times[10:30]) for times in (matching, whole)]


def cpu_a_call(calls):
    fake, times = FakeSume(), []
    with TemporaryDirectory() as folder, fake.client(ledger=f"sqlite:///{folder}/l.db") as sume:
        agent = image_agent(sume, calls)
        for number in range(3):
            began = time.process_time()
            agent.invoke(request("Cups"), thread(f"thread-{number}"))
            times.append(time.process_time() - began)
    assert len(fake.charges) == 3 * calls
    return min(times) / calls


def measure() -> list[tuple[str, str, str]]:
    rows = [
        (
            f"Checkpoint bytes that `SumeState` adds a generation, at {generations}{case}",
            f"{bytes_a_generation(generations, given, **settings):,} B",
            "under 2.5 KB",
        )
        for case, given, settings in [
            ("", {}, {}),
            (", with a `business_id` in the state", {"business_id": "order-42"}, {}),
            (", with ids in the config", {}, {"sume_business_id": "order-42", **IDS}),
            (", with a `user_id` too", {"business_id": "order-42"}, {"user_id": "ann"}),
            (", and a request id", {"business_id": "order-42"}, IDS),
        ]
        for generations in (20, 200)
    ]
    call = mark_bytes("agent")
    rows.append(("Bytes that a mark adds to a message with one call", f"{call} B", "under 200 B"))
    for what, ratio in zip(["Matching's CPU", "A run's CPU"], cpu_of_late_requests(), strict=True):
        what += " at the 1,000th request of a business id, over that at the 10th"
        rows.append((what, f"{ratio:.2f}", "at most 1.5"))
    ratio = cpu_a_call(100) / cpu_a_call(10)
    rows.append(("CPU a call for 100 calls in a message, over 10", f"{ratio:.2f}", "at most 1.5"))
    for name, kind in [("PostgreSQL", Postgres), ("Redis", Redis)]:
        with kind() as server:
            for case, setup in [
                ("", {}),
                (", with approval", {"approve_above_usd": 0}),
                (", in a subagent", {"delegates": True}),
                (", in a subagent with approval", {"delegates": True, "approve_above_usd": 0}),
            ]:
                new, replay = added_round_trips(server, way="agent", **setup)
                what = f"Ledger round trips that matching adds to a call, on {name}{case}"
                rows.append((what, f"{new:+} when new, {replay:+} on a replay", "at most 3"))
    return rows


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=" | ")
