"""Threads and ledgers that the releases wrote, opened by this code."""

import json
import os
import signal
import subprocess
from contextlib import ExitStack
from dataclasses import asdict

import pytest

from tests.scenarios.graph.harness import staged
from tests.scenarios.graph.models import answers_in_last_turn
from tests.scenarios.graph.stage import request, thread
from tests.support.released import RELEASES, start_released

pytestmark = pytest.mark.slow
TEASER = "A teaser"

# For each line of input it forks a worker, which uses the release's own test harness.
RELEASED_WORKERS = """
import dataclasses, json, os, pathlib, sys
from tests.scenarios.graph.stage import Setup, Stage

for line in sys.stdin:
    setup, program = json.loads(line)
    if os.fork() == 0:
        pathlib.Path(setup["folder"], "pid").write_text(str(os.getpid()))
        fields = {field.name: setup[field.name] for field in dataclasses.fields(Setup)}
        with Stage(Setup(**fields)) as stage:
            exec(program, {**vars(sys.modules[Stage.__module__]), "stage": stage})
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


ASK = f"stage.ask({TEASER!r})\n"
only_marks = pytest.mark.parametrize("play_the_release", ["0.2.0"], indirect=True)


@pytest.fixture(scope="module", params=RELEASES)
def play_the_release(request):
    """A function that has the release run a program on a stage like ours, and gives its status."""
    with start_released(RELEASED_WORKERS, release=request.param, stdin=subprocess.PIPE) as workers:

        def play(stage, program):
            setup = asdict(stage.setup) | {"seed": 100}  # Its model words the calls differently.
            print(json.dumps([setup, program]), file=workers.stdin, flush=True)
            return int(workers.stdout.readline())

        yield play


@pytest.fixture(params=["node", "agent"])
def open_stage(request, flavour, tmp_path):
    with ExitStack() as stack:
        yield lambda **setup: stack.enter_context(
            staged(tmp_path, way=request.param, is_async=flavour == "async", **setup)
        )


def result_of(state):
    [answer] = answers_in_last_turn(state["messages"])
    return answer.id


def test_a_finished_thread_replays_for_free(open_stage, play_the_release):
    """Each of its two identical turns replays to its own result, and a third turn is bought."""
    stage, fake = open_stage()
    assert play_the_release(stage, ASK * 2) == 0
    first, second = (charge.id for charge in fake.charges)
    fake.forget_keys()
    checkpoints = [
        (stage.before("model", visit=3), second),
        (stage.before("tools"), first),
        (stage.before("model"), first),
        (stage.before("tools", visit=2), second),
    ]
    for checkpoint, result in checkpoints:
        assert result_of(stage.run(None, checkpoint.config)) == result
    assert len(fake.charges) == 2
    assert result_of(stage.ask(TEASER)) == fake.charges[2].id


def test_a_thread_that_was_killed_in_a_call_resumes_for_free(
    open_stage, play_the_release, tmp_path
):
    """It resumes and replays with the one charge that it already had."""
    stage, fake = open_stage()
    fake.faults.call(lambda _: os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL))
    assert play_the_release(stage, ASK) == -signal.SIGKILL
    [charge] = fake.charges
    assert result_of(stage.run(None)) == result_of(stage.replay("model")) == charge.id
    assert len(fake.charges) == 1


@pytest.mark.parametrize("approves", [True, False])
def test_a_thread_that_waits_for_approval_takes_its_answer(approves, open_stage, play_the_release):
    """The answer to the release's question counts, and after a yes a replay asks nobody."""
    stage, fake = open_stage(approve_above_usd=0)
    assert play_the_release(stage, ASK) == 0
    [question] = stage.graph.get_state(thread()).interrupts
    [call] = question.value["calls"]
    state = stage.resume({call["key"]: approves})
    assert "__interrupt__" not in state
    if approves:
        assert result_of(state) == result_of(stage.replay("model")) == fake.charges[0].id
    assert [charge.idempotency_key for charge in fake.charges] == [call["key"]] * approves


@only_marks
def test_purchase_lists_still_match_a_reworded_replay(open_stage, play_the_release):
    stage, fake = open_stage(rewords=True)
    assert play_the_release(stage, ASK * 2) == 0
    starts = [stage.before("model", visit=visit).config for visit in (3, 1, 3)]
    first, second = (charge.id for charge in fake.charges)
    assert [result_of(stage.run(None, start)) for start in starts] == [second, first, second]
    assert result_of(stage.ask(TEASER)) == fake.charges[2].id


@only_marks
@pytest.mark.parametrize("by", ["message id", "request id"])
def test_a_request_that_the_release_served_is_free_when_it_comes_again(
    by, open_stage, play_the_release
):
    stage, fake = open_stage(rewords=True)
    ids = "id='1'), thread()" if by == "message id" else "), thread(sume_request_id='1')"
    deliver = f"stage.run(request({TEASER!r}, {ids})"
    assert play_the_release(stage, f"{deliver}\nstage.ask('Another')") == 0
    state = eval(deliver, {"stage": stage, "request": request, "thread": thread})
    assert (result_of(state), len(fake.charges)) == (fake.charges[0].id, 2)


@only_marks
def test_a_reply_that_the_release_lost_is_free_in_other_words(open_stage, play_the_release):
    stage, fake = open_stage(rewords=True)
    fake.faults.drop()
    assert play_the_release(stage, f"try: {ASK}except Exception: pass") == 0
    assert [result_of(stage.ask(TEASER))] == [charge.id for charge in fake.charges]


@only_marks
@pytest.mark.parametrize("plain_node", [True, False])
def test_marks_still_match_after_a_prompt_and_another_tool(
    plain_node, open_stage, play_the_release
):
    """LangGraph's own `ToolNode` did not mark the other tool's result, and ours did."""
    stage, fake = open_stage(rewords=True)
    build = f"""
from tests.scenarios.graph.edits import CUP, style_guide
options = dict(tools=[style_guide], prompt=lambda state: "Be bold.", plain_node={plain_node})
stage.graph, stage.script.plan = stage.agent(stage.saver, **options), ["style_guide", [CUP]]
"""
    assert play_the_release(stage, build + ASK) == 0
    exec(build, {"stage": stage})
    for start in [stage.before("model", visit=visit).config for visit in (2, 1)]:
        assert answers_in_last_turn(stage.run(None, start)["messages"])[-1].id == fake.charges[0].id
    assert len(fake.charges) == 1


@only_marks
def test_a_parked_thread_resumes_and_replays_for_free(flavour, play_the_release, tmp_path):
    with staged(tmp_path, way="agent", is_async=flavour == "async", rewords=True) as (stage, fake):
        fake.hold()
        park = "stage.contender._options['wait'] = 'interrupt'; del stage.contender.agent_parts\n"
        assert play_the_release(stage, f"{park}stage.graph = stage.agent(stage.saver)\n{ASK}") == 0
        stage.options = {"wait": "interrupt"}
        stage.reopen()
        assert stage.graph.get_state(thread()).interrupts
        fake.release()
        results = [result_of(stage.resume(True)), result_of(stage.replay("model"))]
    assert results == [charge.id for charge in fake.charges] * 2


WITH_A_SUBAGENT = """
import itertools
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import MessagesState
from sume_client.overrides.demo.model import ScriptedModel, tool_call

class Order(MessagesState):
    business_id: str
    sume_take: str

@tool
def task() -> str:
    "Delegate."
    return stage.agent().invoke({"messages": [("user", "A teaser")]})["messages"][-2].text

calls = itertools.cycle([[tool_call("task")], []])
model = ScriptedModel(script=lambda messages: AIMessage("", tool_calls=next(calls)))
stage.graph = create_agent(model, [task], state_schema=Order, checkpointer=stage.saver)
config = {"configurable": {"thread_id": "order-1", "sume_request_id": "1"}}
order = {"messages": [("user", "Please")], "business_id": "order-9", "sume_take": "b"}
"""


def test_a_subagent_that_inherited_nothing_replays_for_free(play_the_release, request, tmp_path):
    """Its keys have the thread id and no label. Only 0.2.0 knew a rewording or a request id."""
    has_marks = request.node.callspec.params["play_the_release"] == "0.2.0"
    with staged(tmp_path, way="agent", rewords=has_marks) as (stage, fake):
        assert play_the_release(stage, f"{WITH_A_SUBAGENT}stage.run(order, config)") == 0
        exec(WITH_A_SUBAGENT, names := {"stage": stage})
        states = [stage.run(names["order"], names["config"])] if has_marks else []
        states.append(stage.replay("model"))
    assert {*map(result_of, states)} == {charge.id for charge in fake.charges}
    assert len(fake.charges) == 1
