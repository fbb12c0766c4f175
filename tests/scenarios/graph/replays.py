"""R1 to R15: the same request runs again, and the model words its calls differently each time."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.tools import tool

from sume_client import ReplyLostError
from tests.scenarios.graph.contenders import IMAGE_TOOL, VIDEO_TOOL
from tests.scenarios.graph.harness import Table
from tests.scenarios.graph.models import BOAT, CUP, FOX, WISHES, Wish, wrong_results
from tests.scenarios.graph.stage import PROCESSES, ended_well, request, thread

REPLAYS = Table(ways=("node", "agent"))
scenario = partial(REPLAYS.add, rewords=True)
ASK = "Something for the spring campaign"


def check(stage, fake, *states):
    plan = stage.script.plan
    return [wrong for state in states for wrong in wrong_results(state, plan, fake.charges)]


def ask_then_replay(stage, fake, first_plan, second_plan=None):
    stage.script.plan = first_plan
    stage.ask(ASK)
    stage.script.plan = second_plan or first_plan
    return check(stage, fake, stage.replay("model"))


@scenario("R1a", 1, released=2)
def _(stage, fake):
    """Replay from before the model."""
    return ask_then_replay(stage, fake, [[CUP]])


@scenario("R1b", 1, released=2)
def _(stage, fake):
    """The same, from the first checkpoint."""
    stage.ask(ASK)
    return check(stage, fake, stage.replay("__start__"))


def replay_with_a_prompt(stage, fake, *, ours_first):
    stage.graph = stage.agent(stage.saver, prompt=lambda state: "Be bold.", ours_first=ours_first)
    return ask_then_replay(stage, fake, [[CUP]])


scenario("R1c", 1, released=2, title="The same, with a system prompt added before our code")(
    partial(replay_with_a_prompt, ours_first=False)
)
scenario("R1d", 1, released=2, title="The same, with a system prompt added after our code")(
    partial(replay_with_a_prompt, ours_first=True)
)


@scenario("R1e", 1, released=2)
def _(stage, fake):
    """The same, when only the first run was given a `sume_request_id`."""
    stage.run(request(ASK), thread(sume_request_id="request-1"))
    return check(stage, fake, stage.replay("model"))


def ask_with_a_slow_checkpointer(stage, go, durability):
    stage.slow_down_checkpoints(0.25)
    go.wait(60)
    stage.run(request(ASK), durability=durability)


def crash(stage, fake, *, durability, resumes):
    def kill(_):
        # There is nothing to resume until the first checkpoint is written.
        deadline = time.monotonic() + 30
        while resumes and not stage.saver.get_tuple(thread()) and time.monotonic() < deadline:
            time.sleep(0.01)
        os.kill(worker.pid, signal.SIGKILL)

    go = PROCESSES.Event()
    worker = stage.spawn(ask_with_a_slow_checkpointer, go, durability)
    fake.faults.call(kill)
    go.set()
    worker.join(120)
    assert (worker.exitcode, len(fake.charges)) == (-signal.SIGKILL, 1)
    return check(stage, fake, stage.run(None if resumes else request(ASK), durability=durability))


# Under "exit", a killed run leaves no checkpoint, so it cannot be resumed.
for letter, durability, resumes, released in [
    ("a", "sync", True, 1),
    ("b", "sync", False, 2),
    ("c", "async", True, 2),
    ("d", "async", False, 2),
    ("e", "exit", False, 2),
]:
    then = "resume" if resumes else "send the input again"
    title = f'`kill -9` as Sume accepts, with slow checkpoints and `"{durability}"`; {then}'
    scenario(f"R2{letter}", 1, released=released, title=title)(
        partial(crash, durability=durability, resumes=resumes)
    )


def lose_the_reply(stage, fake, **options):
    """Run a request whose paid call gets no reply."""
    fake.faults.drop()
    with suppress(Exception):  # Each contender has its own error for it.
        stage.run(request(ASK, **options), durability="exit")
    assert (len(fake.charges), stage.told) == (1, [])


@scenario("R3a", 1, released=2)
def _(stage, fake):
    """The reply is lost and the run raises; the same input is sent again."""
    lose_the_reply(stage, fake)
    return check(stage, fake, stage.run(request(ASK), durability="exit"))


@scenario("R3b", 1, released=2)
def _(stage, fake):
    """The same, with a message id."""
    lose_the_reply(stage, fake, id="message-1")
    return check(stage, fake, stage.run(request(ASK, id="message-1"), durability="exit"))


@scenario("R4", 1, released=2)
def _(stage, fake):
    """The tool is in a subgraph and the parent replays."""
    builder = stage.builder().add_node("studio", stage.agent()).add_edge("start", "studio")
    stage.graph = builder.compile(stage.saver)
    stage.ask(ASK)
    return check(stage, fake, stage.replay("start"))


@scenario("R5", 1, released=2)
def _(stage, fake):
    """The model first calls a tool that returns the time; replay."""

    @tool
    def clock() -> str:
        """Return the time."""
        return str(time.time_ns())

    stage.graph = stage.agent(stage.saver, tools=[clock])
    return ask_then_replay(stage, fake, ["clock", [CUP]])


@scenario("R6", 2, released=4)
def _(stage, fake):
    """Two parallel calls; on replay they come in the other order."""
    return ask_then_replay(stage, fake, [[CUP, BOAT]], [[BOAT, CUP]])


@scenario("R7a", 3, released=5)
def _(stage, fake):
    """Two calls; on replay the model makes three, with the new one last."""
    return ask_then_replay(stage, fake, [[CUP, BOAT]], [[CUP, BOAT, FOX]])


@scenario("R7b", 3, released=5)
def _(stage, fake):
    """The same, with the new one first."""
    return ask_then_replay(stage, fake, [[CUP, BOAT]], [[FOX, CUP, BOAT]])


@scenario("R8a", 2, released=4)
def _(stage, fake):
    """Two parallel calls; on replay the model makes them one after the other."""
    return ask_then_replay(stage, fake, [[CUP, BOAT]], [[CUP], [BOAT]])


@scenario("R8b", 2, released=4)
def _(stage, fake):
    """The same, in the other order."""
    return ask_then_replay(stage, fake, [[CUP, BOAT]], [[BOAT], [CUP]])


def deliver(stage, number, *, by):
    """Deliver request `number`, which the application names `by` "message id" or "request id"."""
    text = f"{ASK}, part {number}"
    if by == "message id":
        return stage.run(request(text, id=f"message-{number}"))
    return stage.run(request(text), thread(sume_request_id=f"request-{number}"))


def deliver_three_times(stage, fake, *, by):
    return check(stage, fake, *[deliver(stage, 1, by=by) for _ in range(3)])


def deliver_an_older_request(stage, fake, *, by):
    for number, wish in [(1, CUP), (2, BOAT), (1, CUP)]:
        stage.script.plan = [[wish]]
        state = deliver(stage, number, by=by)
    return check(stage, fake, state)


for name, right, title, act in [
    ("R9", 1, "A finished request is delivered three times", deliver_three_times),
    ("R10", 2, "Request 1, request 2, then request 1 again", deliver_an_older_request),
]:
    for letter, by in [("a", "message id"), ("b", "request id")]:
        scenario(name + letter, right, released=3, title=f"{title}, with its {by}")(
            partial(act, by=by)
        )


def ask_with_no_checkpointer(stage, barrier, states):
    stage.graph = stage.agent()
    barrier.wait(60)
    states.put(stage.run(request(ASK), durability=None))


@scenario("R11a", 1, released=4)
def _(stage, fake):
    """Four processes get the same request at once, with no checkpointer."""
    barrier, states = PROCESSES.Barrier(4), PROCESSES.SimpleQueue()
    fake.faults.delay(0.1)  # The others arrive while the first is waiting for its reply.
    ended_well(*[stage.spawn(ask_with_no_checkpointer, barrier, states) for _ in range(4)])
    return check(stage, fake, *[states.get() for _ in range(4)])


@scenario("R11b", 1, released=4)
def _(stage, fake):
    """The same, with four threads."""
    stage.graph = stage.agent()
    fake.faults.delay(0.1)
    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(stage.run, request(ASK), durability=None) for _ in range(4)]
    return check(stage, fake, *[run.result() for run in runs])


@scenario("R12", 2, released=4)
def _(stage, fake):
    """Two takes in a row with `another_take`; replay."""
    return ask_then_replay(stage, fake, [[CUP], [CUP._replace(another_take=True)]])


@scenario("R13", 1, released=2, approve_above_usd=0)
def _(stage, fake):
    """The call was approved; a replay asks nobody."""

    def approve(state):
        [question] = state["__interrupt__"]
        return stage.resume({call["key"]: True for call in question.value["calls"]})

    approve(stage.ask(ASK))
    state = stage.replay("model")
    if "__interrupt__" in state:
        approve(state)
        return ["The replay asked for approval again"]
    return check(stage, fake, state)


@scenario("R14", 6, released=24)
def _(stage, fake):
    """Five images, then a video from one of them; three replays."""
    images = [wish._replace(tool=IMAGE_TOOL) for wish in WISHES]
    video = Wish("the fox turns round, walks away", VIDEO_TOOL, source=images[2])
    stage.script.plan = [images, [video]]
    stage.ask(ASK)
    return check(stage, fake, *[stage.replay("model") for _ in range(3)])


@scenario("R15", 1, released=2)
def _(stage, fake):
    """Every reply is lost until `ToolRetryMiddleware` gives up, and the model calls again."""
    retries = ToolRetryMiddleware(initial_delay=0)
    # `SumeToolNode` would raise the error before the model could call again.
    stage.graph = stage.agent(stage.saver, middleware=retries, plain_node=True)
    fake.faults.drop(times=retries.max_retries + 1)
    with suppress(ReplyLostError):
        return check(stage, fake, stage.ask(ASK))
