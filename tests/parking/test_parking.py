"""What the tools and the wait node do with `wait="interrupt"`."""

import copy
import json
import operator
import time
from dataclasses import dataclass
from functools import partial
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import HumanMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command

from sume_client import InputError, LedgerError, NotFoundError
from sume_client.langgraph import SumeMiddleware, SumeState, sume_tool, sume_tools, sume_wait
from sume_client.overrides.demo.model import tool_call
from tests.parking.studio import ASK, assert_valid, leftovers, statuses, thread, video

BOTH = ["completed completed"]


def results(values):
    return [message for message in values["messages"] if isinstance(message, ToolMessage)]


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_two_jobs_park_in_one_interrupt_and_resume_once(studio, fake, durability):
    """The first webhook changes nothing, the second gives the answer, and repeats do nothing."""
    invoke = studio.graph.ainvoke if studio.is_async else studio.graph.invoke
    studio.set_resumer(invoke=partial(invoke, durability=durability))
    fake.hold()
    [interrupt] = studio.say(durability=durability)["__interrupt__"]
    first, second = jobs = interrupt.value["jobs"]
    assert interrupt.value == {"type": "sume_wait", "version": 1, "jobs": jobs}
    assert sorted(jobs) == sorted(charge.id for charge in fake.charges)

    fake.release(first)
    assert (studio.webhook(first), studio.sweep(), studio.director.answers) == ([], [], [])
    fake.release(second)
    assert studio.webhook(second) == ["order-1"]
    assert (studio.webhook(first), studio.webhook(second), studio.sweep()) == ([], [], [])

    assert (len(fake.charges), studio.director.answers) == (2, BOTH)
    assert (studio.state.next, leftovers(studio.sume)) == ((), [])
    records = studio.state.values["sume_generations"]
    assert {(r["id"], r["status"], r["take"]) for r in records} == {
        (job, "completed", 0) for job in jobs
    }


def test_results_replace_the_tool_messages_by_id(make_studio, fake):
    """The model then reads what it would have read had the tools blocked."""
    studio = make_studio()
    studio.park()
    before = results(studio.state.values)
    fake.release()
    studio.sweep()
    after = results(studio.state.values)
    assert [(m.id, m.tool_call_id, m.name) for m in after] == [
        (m.id, m.tool_call_id, m.name) for m in before
    ]
    for message in after:
        content = json.loads(message.content)
        assert list(content) == ["id", "status", "artifacts"]
        assert content["artifacts"][0]["url"] == message.artifact["artifacts"][0]["url"]
    assert studio.sume.ledger.spend("order-1").reserved_usd == 0


def test_jobs_that_have_already_ended_do_not_park(make_studio, shape):
    """The node looks before it interrupts."""
    studio = make_studio(shape)
    assert "__interrupt__" not in studio.say()
    assert (studio.director.answers, leftovers(studio.sume)) == (BOTH, [])


@pytest.mark.parametrize("update", [None, Command(resume="anything")], ids=["none", "value"])
def test_any_resume_looks_again_and_names_what_still_runs(make_studio, fake, shape, update):
    """No resume value can end the wait, and none is needed."""
    studio = make_studio(shape)
    first, second = studio.park()
    fake.release(first)
    for _ in range(2):
        [interrupt] = studio.run(update)["__interrupt__"]
        assert interrupt.value["jobs"] == [second]
    fake.release()
    assert "__interrupt__" not in studio.run(update)
    assert (len(fake.charges), studio.director.answers, leftovers(studio.sume)) == (2, BOTH, [])


def test_a_resume_value_does_not_reach_a_later_approval(make_studio, fake):
    """In a subgraph, LangGraph keeps an unused value for the next interrupt."""
    studio = make_studio("subgraph", approve_above_usd=1)
    studio.director.then = [[tool_call("sume_agent_completion", instruction="Edit them")]]
    studio.park()
    fake.release()
    [question] = studio.run(Command(resume=True))["__interrupt__"]
    assert (question.value["type"], len(fake.charges)) == ("sume_approval", 2)


@pytest.mark.parametrize("shape", ["agent", "graph", "subgraph with memory"])
def test_the_user_speaks_while_the_graph_is_parked(studio, fake):
    """The graph parks again, and then answers once, with the results and the message in view."""
    jobs = studio.park()
    [interrupt] = studio.say("Any news?")["__interrupt__"]
    assert interrupt.value["jobs"] == jobs
    fake.release()
    assert (studio.webhook(jobs[0]), studio.sweep()) == (["order-1"], [])
    messages = studio.state.values["messages"]
    assert_valid(messages)
    assert sorted(m.type for m in messages) == ["ai", "ai", "human", "human", "tool", "tool"]
    assert (len(fake.charges), studio.director.answers, leftovers(studio.sume)) == (2, BOTH, [])


def test_a_subgraph_that_starts_afresh_finds_its_jobs_if_the_user_repeats(make_studio, fake):
    """LangGraph drops a parked subgraph's messages when new input comes. The model rewords."""
    studio = make_studio("subgraph")
    jobs = studio.park()
    assert sorted(studio.park()) == sorted(jobs)
    fake.release()
    assert studio.sweep() == ["order-1"]
    assert (len(fake.charges), studio.director.answers, leftovers(studio.sume)) == (2, BOTH, [])


@pytest.mark.parametrize("shape", ["agent", "graph"])
def test_asking_again_while_parked_buys_nothing_but_a_later_turn_does(make_studio, fake, shape):
    """A take is used up in the turn in which its result arrives."""
    studio = make_studio(shape)
    studio.director.first = lambda: [video("A red fox")]
    studio.park()
    studio.say()
    fake.release()
    assert (studio.sweep(), len(fake.charges)) == (["order-1"], 1)
    studio.say()
    assert len(fake.charges) == 2
    assert [record["take"] for record in studio.state.values["sume_generations"]] == [0, 1]


@pytest.mark.parametrize("shape", ["agent", "graph"])
def test_a_request_that_is_delivered_again_while_parked_is_free(studio, fake):
    """After the wait, the model sees the request once more and orders in other words."""
    config = thread(sume_request_id="queue-message-7")
    assert studio.park(config) == studio.park(config)
    fake.release()
    assert (studio.sweep(), len(fake.charges)) == (["order-1"], 2)


def test_a_rewording_replay_of_a_parked_or_finished_thread_is_free(studio, fake):
    """The replay waits for the same jobs, and its results say what they were made from."""
    jobs = studio.park()
    beginning = list(studio.graph.get_state_history(thread()))[-1].config
    [interrupt] = studio.run(None, beginning)["__interrupt__"]
    assert sorted(interrupt.value["jobs"]) == sorted(jobs)
    fake.release()
    assert studio.sweep() == ["order-1"]
    assert all("made_from" in json.loads(m.content) for m in results(studio.state.values))
    assert all(record["reused"] for record in studio.state.values["sume_generations"])

    assert "__interrupt__" not in studio.run(None, beginning)
    assert (len(fake.charges), studio.director.answers, leftovers(studio.sume)) == (2, BOTH * 2, [])


@pytest.mark.parametrize("shape", ["agent", "graph"])
def test_a_purchase_after_the_wait_is_free_on_a_rewording_replay(make_studio, fake, shape):
    """Replaced results carry the replay marks, so they do not count as a person's edit."""
    studio = make_studio(shape)
    studio.director.then = [[video("Both animals, cinematic")]]
    studio.park()
    fake.release()
    studio.sweep()
    studio.director.then = [[video("The two animals, wide angle")]]
    studio.run(None, list(studio.graph.get_state_history(thread()))[-1].config)
    assert (len(fake.charges), len(studio.director.answers)) == (3, 2)


def test_after_wait_timeout_the_model_gets_the_id_and_can_wait_again(make_studio, fake):
    """A job that never ends cannot hold a thread for ever. `sume_get_result` parks too."""
    studio = make_studio(wait_timeout=3600)
    studio.director.first = lambda: [video("A red fox")]
    [job] = studio.park()
    assert studio.sweep() == []
    studio.director.then = [[tool_call("sume_get_result", id=job)]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", partial(lambda now: now() + 3601, time.time))
        assert studio.sweep() == ["order-1"]
    assert "do not submit it again" in results(studio.state.values)[0].content
    assert studio.state.interrupts[0].value["jobs"] == [job]
    fake.release()
    assert studio.sweep() == ["order-1"]
    assert (len(fake.charges), studio.director.answers) == (1, ["pending completed"])


def test_an_outage_parks_the_graph_and_a_refusal_raises(make_studio, fake):
    """Both leave the job paid for and the thread able to go on."""
    studio = make_studio()
    fake.faults.error("overloaded", on="poll", times=2)
    assert len(studio.say()["__interrupt__"][0].value["jobs"]) == 2
    fake.faults.error("not_found", status=404, on="poll")
    with pytest.raises(NotFoundError):
        studio.run(None)
    studio.run(None)
    assert (len(fake.charges), studio.director.answers) == (2, BOTH)


def test_a_job_that_sume_will_not_show_is_given_up_at_its_deadline(make_studio, fake):
    """Otherwise every later turn of the thread would raise."""
    studio = make_studio(wait_timeout=0)
    fake.faults.error("not_found", status=404, on="poll", times=2)
    studio.say()
    assert (len(fake.charges), studio.director.answers) == (2, ["pending pending"])


def test_the_graph_does_not_park_unless_the_ledger_has_recorded_it(make_studio, fake, monkeypatch):
    """Nothing would ever resume it."""
    studio = make_studio()
    studio.park()

    def fail(*arguments):
        raise LedgerError("The store is down.")

    monkeypatch.setattr(studio.sume._session.ledger, "update_documents", fail)
    with pytest.raises(LedgerError):
        studio.run(None)


def test_a_jobs_completion_is_streamed(make_studio, fake):
    """As `sume_progress`, under the id of the call that bought the job."""
    studio = make_studio()
    events = list(studio.graph.stream({"messages": [ASK]}, thread(), stream_mode="custom"))
    seen = {
        kind: sorted((e["tool_call_id"], e["id"]) for e in events if e["type"] == kind)
        for kind in ("sume_receipt", "sume_progress")
    }
    assert seen["sume_progress"] == seen["sume_receipt"] and len(seen["sume_receipt"]) == 2


def plain_graph(studio, schema, waits=True, **node_options):
    tools = sume_tools(studio.sume, generation_spend_cap_usd=2, wait="interrupt")
    builder = StateGraph(schema)
    builder.add_node("model", lambda state: {"messages": [studio.model.invoke(state["messages"])]})
    builder.add_node("tools", ToolNode(tools, **node_options))
    builder.add_node("wait", sume_wait(studio.sume) if waits else lambda state: None)
    builder.add_edge(START, "model").add_edge("tools", "wait").add_edge("wait", "model")
    studio.graph = builder.add_conditional_edges("model", tools_condition).compile(studio.saver)
    studio.set_resumer()


def test_a_graph_may_answer_the_user_while_its_job_runs(make_studio, fake):
    """With no wait node before the model. The same request then waits for the same job."""
    studio = make_studio()
    plain_graph(studio, MessagesState)
    studio.director.first = lambda: [video("A red fox")]
    jobs = studio.park()
    assert "__interrupt__" not in studio.say("Any news?")
    assert studio.park() == jobs
    fake.release()
    assert studio.sweep() == ["order-1"]
    assert (len(fake.charges), studio.director.answers) == (1, ["pending", *BOTH])


def test_a_state_that_appends_its_messages_is_refused(make_studio):
    """Once it shows: a result has been added beside the message that it should replace."""

    class Appending(TypedDict):
        messages: Annotated[list, operator.add]

    studio = make_studio()
    plain_graph(studio, Appending)
    studio.run({"messages": [HumanMessage(ASK)]}, interrupt_after=["wait"])
    studio.graph.update_state(thread(), {"messages": []}, as_node="tools")
    with pytest.raises(InputError, match="add_messages"):
        studio.run(None)


@pytest.mark.parametrize("config", [{"configurable": {}}, thread()], ids=["no thread", "thread"])
def test_h5_a_graph_without_a_checkpointer_waits_in_place(studio, fake, config):
    """It could never be resumed. Agent Server's stateless runs have a thread id all the same."""
    fake.job_polls, studio.graph.checkpointer = 2, None
    state = studio.run({"messages": [HumanMessage(ASK)], "business_id": "order-1"}, config)
    assert "__interrupt__" not in state
    assert (len(fake.charges), studio.director.answers, leftovers(studio.sume)) == (2, BOTH, [])


def test_waiting_in_place_ends_at_wait_timeout(make_studio, fake):
    """The model then gets the ids."""
    studio = make_studio(wait_timeout=0.2)
    studio.graph.checkpointer = None
    fake.hold()
    studio.say()
    assert studio.director.answers == ["pending pending"]


def assert_parks_and_is_collected(studio):
    [job] = studio.park()
    studio.fake.release()
    assert (studio.sweep(), studio.sweep(), leftovers(studio.sume)) == (["order-1"], [], [])
    assert (studio.state.next, len(studio.fake.charges)) == ((), 1)
    if "sume_generations" in studio.state.values:
        [record] = studio.state.values["sume_generations"]
        assert (record["id"], record["status"], "wait" in record) == (job, "completed", False)
    assert studio.sume.ledger.spend("order-1").reserved_usd == 0


@pytest.mark.parametrize("ending", ["structured answer", "return_direct"])
def test_h7_an_agent_that_ends_with_its_tools_collects_the_job(make_studio, flavour, ending):
    """No model call follows the purchase, so the agent parks before it ends."""
    studio = make_studio(flavour=flavour)
    middleware = SumeMiddleware(studio.sume, generation_spend_cap_usd=2, wait="interrupt")

    @dataclass
    class Answer:
        title: str

    calls, options = [video("A red fox")], {}
    if ending == "structured answer":
        calls.append(tool_call("Answer", title="Fox"))
        options["response_format"] = ToolStrategy(Answer)
    else:
        for tool in middleware.tools:
            tool.return_direct = True
    studio.director.first = lambda: calls
    studio.graph = create_agent(
        studio.model, middleware=[middleware], checkpointer=studio.saver, **options
    )
    studio.set_resumer()
    assert_parks_and_is_collected(studio)
    assert (statuses(studio.state.values["messages"]), studio.director.answers) == (
        ["completed"],
        [],
    )


def test_h7_a_supervisor_that_keeps_only_the_last_message_collects_the_job(make_studio, flavour):
    """The subagent has no wait node, and its tool message is gone. The record is enough."""
    studio = make_studio(flavour=flavour)
    studio.director.first = lambda: [video("A red fox")]
    plain_graph(studio, SumeState, waits=False)
    subagent, studio.graph.checkpointer = studio.graph, None

    def delegate(state):
        done = subagent.invoke(state)
        return {**done, "messages": done["messages"][-1:]}

    builder = StateGraph(SumeState).add_sequence([delegate, ("wait", sume_wait(studio.sume))])
    studio.graph = builder.add_edge(START, "delegate").compile(studio.saver)
    studio.set_resumer()
    assert_parks_and_is_collected(studio)
    assert results(studio.state.values) == []


@pytest.mark.parametrize(
    ("schema", "kept"),
    [
        (MessagesState, ["artifact"]),
        (MessagesState, ["response_metadata"]),
        (SumeState, ["artifact"]),
        (SumeState, ["response_metadata"]),
        (SumeState, []),
    ],
)
def test_h8_a_rebuilt_tool_message_still_parks(make_studio, flavour, schema, kept):
    """A wrapper makes a new message, and copies only some of its fields."""
    studio = make_studio(flavour=flavour)
    studio.director.first = lambda: [video("A red fox")]

    def rebuilt(old):
        fields = {name: getattr(old, name) for name in kept}
        return ToolMessage(old.content, tool_call_id=old.tool_call_id, **fields)

    def rebuild(request, handler):
        result = handler(request)
        if isinstance(result, ToolMessage):
            return rebuilt(result)
        return Command(
            update=result.update | {"messages": [*map(rebuilt, result.update["messages"])]}
        )

    plain_graph(studio, schema, wrap_tool_call=rebuild)
    assert_parks_and_is_collected(studio)
    assert studio.director.answers == ["completed"]


def test_a_job_that_timed_out_is_not_polled_before_every_model_call(make_studio, fake):
    """Its note is gone from the message and from the record."""
    studio = make_studio(wait_timeout=0)
    fake.hold()
    studio.say()
    before = len(fake.requests)
    studio.say("Thanks")
    assert (len(fake.requests), studio.director.answers) == (before, ["pending pending"] * 2)


def test_only_an_agent_that_parks_gets_the_wait_node(make_studio):
    """Also through a subclass, a copy, or one of its `extra_tools`."""
    studio = make_studio()

    class Mine(SumeMiddleware):
        pass

    def nodes(middleware):
        return set(create_agent(studio.model, middleware=[middleware]).nodes)

    make = partial(Mine, studio.sume, generation_spend_cap_usd=2)
    parking = make(wait="interrupt")
    film = sume_tool(
        studio.sume.video_router.generate, generation_spend_cap_usd=2, wait="interrupt"
    )

    class Preset(SumeMiddleware):
        name = "Mine"

        def __init__(self, wait):
            super().__init__(studio.sume, generation_spend_cap_usd=2, wait=wait)

    usual = {"__start__", "model", "tools", "Mine.before_agent", "Mine.after_model"}
    assert nodes(make()) == nodes(make(wait=False)) == usual
    for middleware in (parking, copy.deepcopy(parking), make(extra_tools=[film])):
        assert isinstance(middleware, Mine)
        assert nodes(middleware) == {*usual, "Mine.before_model", "Mine.after_agent"}
    assert nodes(Preset("interrupt")) == nodes(parking)
    agent = create_agent(studio.model, middleware=[Preset(True)])
    agent.invoke({"messages": [HumanMessage(ASK)], "business_id": "order-1"})
    assert studio.director.answers == BOTH


def test_the_middleware_parks_for_tools_that_are_given_to_the_agent(make_studio, fake):
    studio = make_studio()
    options = {"generation_spend_cap_usd": 2, "wait": "interrupt"}
    agent = create_agent(
        studio.model,
        sume_tools(studio.sume, **options),
        middleware=[SumeMiddleware(studio.sume, tools=[], **options)],
        checkpointer=InMemorySaver(),
    )
    fake.hold()
    state = agent.invoke({"messages": [HumanMessage(ASK)]}, {"configurable": {"thread_id": "7"}})
    assert len(state["__interrupt__"][0].value["jobs"]) == 2


def test_bad_arguments_are_refused_with_the_remedy(make_studio):
    """When the graph is built, and not after a purchase."""
    sume = make_studio().sume

    class Hooked(SumeMiddleware):
        def before_model(self, state, runtime):
            return None

    with pytest.raises(InputError, match="middleware of its own"):
        Hooked(sume, generation_spend_cap_usd=2, wait="interrupt")
    with pytest.raises(InputError, match='"interrupt"'):
        sume_tools(sume, generation_spend_cap_usd=2, wait="park")
    with pytest.raises(InputError, match="Sume or an AsyncSume"):
        sume_wait(None)


def test_a_state_that_the_node_cannot_read_is_refused(make_studio):
    """Its messages are under another key, or a newer release wrote them."""
    builder = StateGraph(dict).add_node("wait", sume_wait(make_studio().sume))
    graph = builder.add_edge(START, "wait").compile()
    newer = ToolMessage("", tool_call_id="1", response_metadata={"sume_wait": {"version": 2}})
    for state, words in [({"chat": []}, "messages_key="), ({"messages": [newer]}, "Upgrade")]:
        with pytest.raises(InputError, match=words):
            graph.invoke(state, thread())
