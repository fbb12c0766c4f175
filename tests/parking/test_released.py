"""Threads that release 0.2.0 itself parked or paused, resumed by this code."""

import pytest
from langgraph.types import Command

from sume_client.langgraph import SumeResumer
from tests.parking.studio import leftovers, statuses, thread
from tests.parking.worker import Deployment
from tests.support.released import run_released

BOTH = ["completed", "completed"]
SCRIPT = """
    import sys
    from pathlib import Path
    from sume_client.langgraph import SumeResumer
    from sume_client.overrides.demo.model import ScriptedModel
    from sume_client.overrides.langgraph import resumer_thread
    from tests.parking.studio import ASK, Director, build, thread
    from tests.parking.worker import Deployment

    api_key, url, ledger, folder, shape = sys.argv[1:]
    with Deployment(api_key, url, ledger, Path(folder), shape).open() as (sume, graph):
        for name in ("parked", "half resumed"):
            assert "__interrupt__" in graph.invoke({"messages": [ASK]}, thread(name))
        model = ScriptedModel(script=Director())
        careful = build(shape, sume, model, graph.checkpointer, approve_above_usd=0.5)
        assert "__interrupt__" in careful.invoke({"messages": [ASK]}, thread("asked"))

        # The fake holds every job, so say that they have ended. The failed resume leaves a lease.
        resumer_thread.all_jobs_ended = lambda *_: (yield from ()) or True
        failing = SumeResumer(sume, graph, invoke=lambda *_: 1 / 0, threads="half resumed".__eq__)
        assert failing.sweep() == []
"""


@pytest.mark.parametrize("shape", ["agent", "subgraph"])
def test_threads_that_the_release_left_waiting_are_resumed(fake, sqlite_ledger, tmp_path, shape):
    """Its waits, leases and notes are read, and a yes is held to the price that it showed."""
    fake.hold()
    with fake.serve() as url:
        where = (fake.api_key, url, sqlite_ledger, tmp_path, shape)
        run_released(SCRIPT, *where, release="0.2.0")
        fake.release()
        with Deployment(*where).open() as (sume, graph):
            assert SumeResumer(sume, graph).sweep() == ["half resumed", "parked"]
            for name in ("half resumed", "parked"):
                assert statuses(graph.get_state(thread(name)).values["messages"]) == BOTH
            assert (len(fake.charges), leftovers(sume)) == (4, [])

        with Deployment(*where, options={"approve_above_usd": 0.5}).open() as (sume, graph):
            [question] = graph.get_state(thread("asked")).interrupts
            yes = {call["key"]: True for call in question.value["calls"]}
            fake.prices = {"kling-4": 1.5}
            [again] = graph.invoke(Command(resume=yes), thread("asked"))["__interrupt__"]
            assert [call["price_usd"] for call in again.value["calls"]] == ["1.50", "1.50"]
            approve = {"decisions": [{"type": "approve"}] * 2}
            state = graph.invoke(Command(resume=approve), thread("asked"))
            assert (statuses(state["messages"]), len(fake.charges)) == (BOTH, 6)
