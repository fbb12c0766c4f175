"""
G1 to G24: what applications, users and models do to a graph, and how many charges are right.

The model in these scenarios repeats its calls word for word.
"""

import itertools
import os
import signal
import threading
from contextlib import suppress

from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Send, interrupt

from sume_client.langgraph import SumeState
from sume_client.overrides.demo.model import ScriptedModel, tool_call
from tests.scenarios.graph.contenders import TOOL
from tests.scenarios.graph.harness import Table
from tests.scenarios.graph.stage import PROCESSES, Stage, ended_well, thread

TEASER = "A teaser"
SCENARIOS = Table(ways=("node", "messages", "agent"))
scenario = SCENARIOS.add
ON_SUME_STATE = ("node", "agent")


def run(instruction=TEASER, **more):
    return tool_call(TOOL, instruction=instruction, **more)


def calling(*calls):
    return AIMessage("", tool_calls=list(calls))


def each_turn(make_calls):
    """A script that makes these calls after a human message, and then answers."""
    return lambda messages: (
        calling(*make_calls()) if isinstance(messages[-1], HumanMessage) else AIMessage("Done.")
    )


def in_a_row(*replies):
    """A script that gives these replies, whatever it is shown, and then answers."""
    queue = itertools.chain(replies, iter(lambda: AIMessage("Done."), None))
    return lambda messages: next(queue)


def fan_out(stage, branches, *, through_subgraph=False):
    """Send one call to the tools for each (prompt, label)."""
    node = stage.contender.node([])
    if through_subgraph:
        inner = StateGraph(SumeState)
        node = inner.add_node("tools", node).add_edge(START, "tools").compile()

    def send(state):
        return [
            Send("tools", {**state, "messages": [calling(run(prompt))], "sume_take": label})
            for prompt, label in branches
        ]

    builder = stage.builder().add_node("tools", node).add_conditional_edges("start", send)
    stage.graph = builder.compile(stage.saver)


def ask_when_told(stage, go):
    go.wait(60)
    stage.ask(TEASER)


def run_together(stage, config, barrier):
    barrier.wait(60)
    stage.run(None, config)


def fork_to(stage, *instructions):
    for instruction in instructions:
        stage.fork(instruction=instruction)


@scenario("G1", 1)
def _(stage, fake):
    """Replay from before the tool node."""
    stage.ask(TEASER)
    stage.replay("tools")


@scenario("G2", 1)
def _(stage, fake):
    """Replay from before the model, which gives the call a new id."""
    stage.ask(TEASER)
    stage.replay("model")


@scenario("G3a", 2)
def _(stage, fake):
    """Fork with an edited prompt."""
    stage.ask(TEASER)
    stage.fork(instruction="A teaser at dusk")


@scenario("G3b", 2)
def _(stage, fake):
    """Fork with an edited cap."""
    stage.ask(TEASER)
    stage.cap = 3
    stage.fork(instruction=TEASER)


@scenario("G4", 1)
def _(stage, fake):
    """The cap is `2`, then `2.0`."""
    stage.ask(TEASER)
    stage.cap = 2.0
    stage.replay("tools")


@scenario("G5", 2)
def _(stage, fake):
    """Two threads, two orders, one prompt."""
    stage.ask(TEASER, "order-1")
    stage.ask(TEASER, "order-2")


@scenario("G6", 2)
def _(stage, fake):
    """The user asks for the same thing in a later turn."""
    stage.ask(TEASER)
    stage.ask(TEASER)


@scenario("G7", 2)
def _(stage, fake):
    """Two identical calls in one message."""
    stage.script = each_turn(lambda: [run(), run()])
    stage.ask("Two teasers")


@scenario("G8", 1)
def _(stage, fake):
    """The reply is lost and `RetryPolicy` runs the node again."""
    stage.graph = stage.agent(stage.saver, retry=True)
    fake.faults.drop()
    stage.ask(TEASER)


@scenario("G9", 1)
def _(stage, fake):
    """A sibling tool interrupts; the graph resumes."""

    @tool
    def confirm() -> str:
        """Ask the user, once Sume has been paid."""
        paid.wait(60)
        return interrupt("Go on?")

    paid = threading.Event()
    fake.faults.call(lambda request: paid.set(), on="poll")
    stage.graph = stage.agent(stage.saver, tools=[confirm])
    stage.script = each_turn(lambda: [run(), tool_call("confirm")])
    assert stage.ask(TEASER)["__interrupt__"]
    stage.resume("yes")


@scenario("G10", 1)
def _(stage, fake):
    """`kill -9` after Sume accepts and before the checkpoint; resume."""
    go = PROCESSES.Event()
    worker = stage.spawn(ask_when_told, go)
    fake.faults.call(lambda request: os.kill(worker.pid, signal.SIGKILL))
    go.set()
    worker.join(120)
    assert (worker.exitcode, len(fake.charges)) == (-signal.SIGKILL, 1)
    stage.run(None)


@scenario("G11", 3, ways=("node", "messages"))
def _(stage, fake):
    """`Send` to three different prompts, then replay."""
    fan_out(stage, [(prompt, None) for prompt in ("A cup", "A mug", "A jug")])
    stage.ask("Three")
    stage.replay("tools")


@scenario("G12a", 6, ways=("node",))
def _(stage, fake):
    """`Send` to three identical prompts with labels, in each of two turns."""
    fan_out(stage, [(TEASER, label) for label in "abc"])
    stage.ask("Three")
    stage.ask("Three more")


@scenario("G12b", 6, ways=("node",))
def _(stage, fake):
    """The same, through a subgraph."""
    fan_out(stage, [(TEASER, label) for label in "abc"], through_subgraph=True)
    stage.ask("Three")
    stage.ask("Three more")


@scenario("G13", 1)
def _(stage, fake):
    """The tool is in a subgraph and the parent replays."""
    builder = stage.builder().add_node("studio", stage.agent()).add_edge("start", "studio")
    stage.graph = builder.compile(stage.saver)
    stage.ask(TEASER)
    stage.replay("start")


@scenario("G14", 1)
def _(stage, fake):
    """Eight processes run the same step at once."""
    stage.run({"messages": [HumanMessage(TEASER)]}, interrupt_before=["tools"])
    config, barrier = stage.before("tools").config, PROCESSES.Barrier(8)
    fake.faults.delay(0.3)  # so that the others arrive while the first is in flight
    ended_well(*[stage.spawn(run_together, config, barrier) for _ in range(8)])
    stage.run(None)


@scenario("G15", 1)
def _(stage, fake):
    """Sume has forgotten the key; replay."""
    ended_well(stage.spawn(Stage.ask, TEASER))
    fake.forget_keys()
    stage.replay("tools")


@scenario("G16", 2)
def _(stage, fake):
    """The job failed; the user asks again in a new turn."""
    fake.fail_next_job()
    stage.ask(TEASER)
    stage.ask(TEASER)


@scenario("G17", 2)
def _(stage, fake):
    """Replay, and the model puts its two parallel calls in the other order."""

    def by_position(*prompts):
        return [{**run(prompt), "id": f"call_{n}"} for n, prompt in enumerate(prompts)]

    stage.script = each_turn(lambda: by_position("A cup", "A mug"))
    stage.ask("Both")
    stage.script = each_turn(lambda: by_position("A mug", "A cup"))
    stage.replay("model")


@scenario("G18", 2, ways=ON_SUME_STATE)
def _(stage, fake):
    """The history is trimmed or summarised; the user asks again."""
    stage.ask(TEASER)
    summary = [RemoveMessage(REMOVE_ALL_MESSAGES), AIMessage("We made a teaser.")]
    stage.graph.update_state(thread(), {"messages": summary})
    stage.ask(TEASER)


@scenario("G19a", 1)
def _(stage, fake):
    """The model loops five times on one call."""
    stage.script = in_a_row(*[calling(run()) for _ in range(5)])
    stage.ask(TEASER)


@scenario("G19b", 1, ways=ON_SUME_STATE)
def _(stage, fake):
    """The same, while being summarised."""
    writer = ScriptedModel(script=lambda messages: AIMessage("We are making a teaser."))
    summarise = SummarizationMiddleware(writer, trigger=("messages", 3), keep=("messages", 2))
    stage.graph = stage.agent(stage.saver, before_model=summarise)
    stage.script = in_a_row(*[calling(run()) for _ in range(5)])
    assert "We are making a teaser." in stage.ask(TEASER)["messages"][0].text


@scenario("G20", 2)
def _(stage, fake):
    """Two takes in a row with `another_take`, then replay."""
    for go in (lambda: stage.ask("Two teasers"), lambda: stage.replay("model")):
        stage.script = in_a_row(calling(run()), calling(run(another_take=True)))
        go()


@scenario("G21", 2)
def _(stage, fake):
    """The provider reuses the id `call_0` in a later turn."""
    stage.script = each_turn(lambda: [{**run(), "id": "call_0"}])
    stage.ask(TEASER)
    stage.ask(TEASER)


@scenario("G22", 1)
def _(stage, fake):
    """The reply is lost and the user says "try again"."""
    stage.script = each_turn(lambda: [run()])
    fake.faults.drop()
    with suppress(Exception):  # each contender has its own error for it
        stage.ask(TEASER)
    assert not stage.told
    stage.ask("Try again")


@scenario("G23", 2, budget_usd=5)
def _(stage, fake):
    """$5 budget, $2 a run, one run and five forks."""
    stage.ask(TEASER)
    fork_to(stage, "At dawn")
    ended_well(stage.spawn(fork_to, "At noon", "At dusk", "In rain", "In snow"))


@scenario("G24", 1, approve_above_usd=0)
def _(stage, fake):
    """Approvals for a $1 and a $50 call are pending; only the $1 one gets a yes."""
    stage.cap = 50
    video = tool_call("sume_generate_video", model="seedance-2.5", prompt="A cup")
    stage.script = each_turn(lambda: [run(), video])
    [question] = stage.ask("Both")["__interrupt__"]
    keys = {call["price_usd"]: call["key"] for call in question.value["calls"]}
    assert (keys.keys(), fake.charges) == ({"1.00", "50.00"}, [])
    stage.resume({keys["1.00"]: True})
    assert [charge.usd for charge in fake.charges] == [1]
