"""Closing leaves no socket and no thread, whichever runners and transport were used."""

import asyncio
import gc
import subprocess
import sys
import threading

import httpx
import pytest

from sume_client import InputError
from sume_client.overrides.runtime.call import Call, Operation
from sume_client.overrides.transport.api import Api
from sume_client.overrides.transport.runner import Runner
from tests.support.awaited import Loop
from tests.transport.raw_server import reply

FORKING = """
import os, sys, httpx
from sume_client import Sume

sume = Sume(api_key=sys.argv[1], base_url=sys.argv[2], transport=httpx.AsyncHTTPTransport())
sume.agent.completions.create(instruction="A cup", generation_spend_cap_usd=2)
if os.fork():
    print(os.wait()[1])
else:
    sume.agent.completions.create(instruction="A mug", generation_spend_cap_usd=2)
"""
KINDS = {
    "own": lambda: None,
    "sync": lambda: httpx.HTTPTransport(verify=False),
    "async": lambda: httpx.AsyncHTTPTransport(verify=False),
}


@pytest.fixture
def server(serve):
    return serve(reply({}, connection="keep-alive"), keep_alive=True)


@pytest.fixture(autouse=True)
def _without_the_garbage_collector():
    """It would close what the client forgot."""
    gc.disable()
    yield
    gc.enable()


def read(server):
    return Api("key", server.url, 30, 0).json(Call(Operation("GET", "/v1/health")))


def portals():
    return {thread for thread in threading.enumerate() if thread.name == "sume-transport"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("closed_from", ["a thread", "the loop", "the loop, by blocking"])
def test_both_runners_are_closed(server, kind, closed_from):
    async def close_by_blocking():
        runner.close()

    runner, before = Runner(KINDS[kind]()), portals()
    with Loop() as loop:
        runner.run(read(server))
        loop.run(runner.aio.run(read(server)))
        assert server.connections
        if closed_from == "a thread":
            runner.close()
        else:
            loop.run(runner.aclose() if closed_from == "the loop" else close_by_blocking())
        assert server.becomes_idle() and portals() <= before


def test_connections_end_with_their_event_loop(server):
    """A later `close()` could not close them, as in `asyncio.run(graph.ainvoke(...))`."""
    runner = Runner(None)
    asyncio.run(runner.aio.run(read(server)))
    assert server.becomes_idle()
    runner.close()


def test_an_async_transport_has_one_event_loop_and_is_closed_on_it(server):
    loops = []

    class Watched(httpx.AsyncBaseTransport):
        async def handle_async_request(self, request):
            loops.append(asyncio.get_running_loop())
            return httpx.Response(200, json={})

        async def aclose(self):
            loops.append(asyncio.get_running_loop())

    runner = Runner(Watched())
    for _ in range(2):
        runner.run(read(server))
    runner.close()
    assert loops == [loops[0]] * 3 and loops[0].is_closed()


def test_a_forked_child_can_use_an_async_transport_and_exit(fake, socket_options):
    """Neither process closes its client."""
    arguments = [sys.executable, "-c", FORKING, fake.api_key, socket_options["base_url"]]
    assert subprocess.check_output(arguments, timeout=120, text=True) == "0\n"
    assert len(fake.charges) == 2


def test_a_transport_of_httpx2_is_refused_with_the_remedy():
    httpx2 = pytest.importorskip("httpx2")
    with pytest.raises(InputError, match=r"httpx\.HTTPTransport\(\).*httpx2"):
        Runner(httpx2.HTTPTransport(verify=False))


@pytest.mark.parametrize("kind", KINDS)
def test_closing_a_client_closes_its_connections_and_its_transport(server, reach, kind):
    sume, before = reach(server, transport=KINDS[kind]()), portals()
    sume.request("GET", "/v1/health")
    sume.close()
    assert server.becomes_idle() and portals() <= before
