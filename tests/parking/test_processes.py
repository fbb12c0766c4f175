"""Threads that one process parks and others resume, on real stores and over sockets."""

import multiprocessing
import signal
import time

import pytest

from sume_client.langgraph import SumeResumer
from sume_client.testing import sign_webhook
from tests.parking import worker
from tests.parking.studio import ASK, assert_valid, leftovers, statuses, thread

# Each worker is forked from one process that has already imported LangGraph.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([worker.__name__])


@pytest.fixture
def deploy(fake, tmp_path):
    with fake.serve() as url:
        yield lambda ledger, **options: worker.Deployment(
            fake.api_key, url, ledger, tmp_path, **options
        )


def park_and_end_the_jobs(fake, graph):
    fake.hold()
    [interrupt] = graph.invoke({"messages": [ASK]}, thread())["__interrupt__"]
    fake.release()
    return interrupt.value["jobs"]


def run_all(*targets):
    started = [processes.Process(target=call, args=args, daemon=True) for call, *args in targets]
    for process in started:
        process.start()
    for process in started:
        process.join(120)
    return [process.exitcode for process in started]


def assert_answered_once(fake, deployment, sume, graph):
    messages = graph.get_state(thread()).values["messages"]
    assert_valid(messages)
    assert [message.type for message in messages] == ["human", "ai", "tool", "tool", "ai"]
    assert statuses(messages) == ["completed", "completed"]
    assert (len(fake.charges), deployment.answers, leftovers(sume)) == (2, 1, [])


def test_a_webhook_comes_four_times_at_once_to_two_processes(fake, deploy, durable_ledger):
    """One of the four resumes the thread."""
    deployment = deploy(durable_ledger)
    with deployment.open() as (sume, graph):
        body = fake.webhook_body(park_and_end_the_jobs(fake, graph)[0])
        delivery, resumed = (body, sign_webhook(body, "s3cret")), processes.Queue()
        receiver = (worker.receive_twice, deployment, delivery, "s3cret", processes.Barrier(4))
        assert run_all((*receiver, resumed), (*receiver, resumed)) == [0, 0]
        assert sorted(resumed.get(timeout=10) for _ in range(4)) == [[], [], [], ["order-1"]]
        assert_answered_once(fake, deployment, sume, graph)


def kill_and_recover(fake, deployment, moment, durability):
    with deployment.open() as (sume, graph):
        park_and_end_the_jobs(fake, graph)
        killed = run_all((worker.resume_and_die, deployment, moment, durability))
        assert (killed, deployment.answers) == ([-signal.SIGKILL], moment == "after the graph")
        resumer, deadline = SumeResumer(sume, graph), time.monotonic() + 30
        while not (resumed := resumer.sweep()) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert (resumed, resumer.sweep()) == (["order-1"], [])
        assert_answered_once(fake, deployment, sume, graph)


def test_the_resuming_process_is_killed_after_the_wait_node(fake, deploy, durable_ledger):
    """Its lease expires, and a sweep finishes the run although no interrupt is left."""
    kill_and_recover(fake, deploy(durable_ledger), "in the model", "sync")


@pytest.mark.parametrize(
    ("shape", "moment", "durability"),
    [
        ("agent", "before the graph", "sync"),
        ("agent", "in the model", "async"),
        ("agent", "after the graph", "sync"),
        ("graph", "between steps", "sync"),
        ("graph", "in the model", "exit"),
        ("subgraph", "in the model", "sync"),
        ("subgraph", "between steps", "async"),
        ("subgraph", "in the model", "exit"),
    ],
)
def test_the_resuming_process_is_killed(fake, deploy, sqlite_ledger, shape, moment, durability):
    """Wherever it dies, there is one charge a job and one answer."""
    kill_and_recover(fake, deploy(sqlite_ledger, shape=shape), moment, durability)


@pytest.mark.parametrize("shape", ["graph", "subgraph"])
def test_a_breakpoint_elsewhere_does_not_prevent_recovery(fake, deploy, sqlite_ledger, shape):
    """The thread is at none, though the graph has one."""
    deployment = deploy(sqlite_ledger, shape=shape, breakpoints={"interrupt_after": ["publish"]})
    kill_and_recover(fake, deployment, "in the model", "sync")
