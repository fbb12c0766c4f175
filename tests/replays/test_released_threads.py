"""Threads and ledgers that release 0.1.0 wrote, opened by this code."""

import json
import os
import signal
import subprocess
from contextlib import ExitStack
from dataclasses import asdict

import pytest

from tests.scenarios.graph.harness import staged
from tests.scenarios.graph.models import answers_in_last_turn
from tests.scenarios.graph.stage import thread
from tests.support.released import start_released

pytestmark = pytest.mark.slow
TEASER = "A teaser"

# For each line of input it forks a worker, which uses the release's own test harness.
RELEASED_WORKERS = """
import dataclasses, json, os, pathlib, sys
from tests.scenarios.graph.stage import Setup, Stage

for line in sys.stdin:
    setup, texts = json.loads(line)
    if os.fork() == 0:
        pathlib.Path(setup["folder"], "pid").write_text(str(os.getpid()))
        fields = {field.name: setup[field.name] for field in dataclasses.fields(Setup)}
        with Stage(Setup(**fields)) as stage:
            for text in texts:
                stage.ask(text)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.fixture(scope="module")
def ask_the_release():
    """A function that has the release run turns on a stage's thread. It returns the exit code."""
    with start_released(RELEASED_WORKERS, stdin=subprocess.PIPE) as workers:

        def ask(stage, *texts):
            print(json.dumps([asdict(stage.setup), texts]), file=workers.stdin, flush=True)
            return int(workers.stdout.readline())

        yield ask


@pytest.fixture(params=["node", "agent"])
def open_stage(request, flavour, tmp_path):
    with ExitStack() as stack:
        yield lambda **setup: stack.enter_context(
            staged(tmp_path, way=request.param, is_async=flavour == "async", **setup)
        )


def result_of(state):
    [answer] = answers_in_last_turn(state["messages"])
    return answer.id


def test_a_finished_thread(open_stage, ask_the_release):
    """Each of its two identical turns replays to its own result, and a third turn is bought."""
    stage, fake = open_stage()
    assert ask_the_release(stage, TEASER, TEASER) == 0
    first, second = (charge.id for charge in fake.charges)
    fake.forget_keys()
    checkpoints = [
        (stage.before("tools"), first),
        (stage.before("model"), first),
        (stage.before("tools", visit=2), second),
        (stage.before("model", visit=3), second),
    ]
    for checkpoint, result in checkpoints:
        assert result_of(stage.run(None, checkpoint.config)) == result
    assert len(fake.charges) == 2
    assert result_of(stage.ask(TEASER)) == fake.charges[2].id


def test_a_thread_that_was_killed_in_a_call(open_stage, ask_the_release, tmp_path):
    """It resumes and replays with the one charge that it already had."""
    stage, fake = open_stage()
    fake.faults.call(lambda _: os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL))
    assert ask_the_release(stage, TEASER) == -signal.SIGKILL
    [charge] = fake.charges
    assert result_of(stage.run(None)) == result_of(stage.replay("model")) == charge.id
    assert len(fake.charges) == 1


@pytest.mark.parametrize("approves", [True, False])
def test_a_thread_that_waits_for_approval(approves, open_stage, ask_the_release):
    """The answer to the release's question counts, and after a yes a replay asks nobody."""
    stage, fake = open_stage(approve_above_usd=0)
    assert ask_the_release(stage, TEASER) == 0
    [question] = stage.graph.get_state(thread()).interrupts
    [call] = question.value["calls"]
    state = stage.resume({call["key"]: approves})
    assert "__interrupt__" not in state
    if approves:
        assert result_of(state) == result_of(stage.replay("model")) == fake.charges[0].id
    assert [charge.idempotency_key for charge in fake.charges] == [call["key"]] * approves
