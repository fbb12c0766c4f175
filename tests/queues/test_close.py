"""
After a burst, `close()` leaves no thread, socket or file.

The clients run in another process, so that neither the fake nor another test is counted.
"""

import json
import subprocess
import sys

from tests.support.environments import ROOT

PROGRAM = '''
import asyncio, gc, json, os, sys, threading
from concurrent.futures import ThreadPoolExecutor

import httpx

from sume_client import AsyncSume, Sume
from sume_client.langgraph import sume_tools
from tests.support.orders import video

gc.disable()  # it would close what the client forgot
BURST = range(16)
options = json.loads(sys.argv[1])


def resources():
    # asyncio's default executor belongs to the application.
    threads = [t.name for t in threading.enumerate() if not t.name.startswith("asyncio_")]
    return {"threads": sorted(threads), "files": len(os.listdir("/dev/fd"))}


def burst_in_threads(buy):
    with ThreadPoolExecutor(len(BURST)) as pool:
        list(pool.map(buy, BURST))


async def calls(sume, name):
    async def buy(n):
        await (await video(sume, business_id=f"{name} {n}")).wait()

    if isinstance(sume, AsyncSume):
        await asyncio.gather(*map(buy, BURST))
    else:
        burst_in_threads(lambda n: video(sume, business_id=f"{name} {n}").wait())


async def invoke_and_ainvoke(sume, name):
    """A tool runs either client with the sync runner and with the async one."""
    (tool,) = sume_tools(sume, generation_spend_cap_usd=1, tools=["sume_agent_completion"])

    def call(n):
        return {"instruction": "A teaser"}, {"configurable": {"thread_id": f"{name} {n}"}}

    burst_in_threads(lambda n: tool.invoke(*call(n)))
    await asyncio.gather(*(tool.ainvoke(*call(f"async {n}")) for n in BURST))


async def main():
    cases = {
        "sync": (Sume, calls, None),
        "async": (AsyncSume, calls, None),
        "sync, async transport": (Sume, calls, httpx.AsyncHTTPTransport(verify=False)),
        "async, sync transport": (AsyncSume, calls, httpx.HTTPTransport(verify=False)),
        "sync, both runners": (Sume, invoke_and_ainvoke, None),
        "async, both runners": (AsyncSume, invoke_and_ainvoke, None),
    }
    seen = {}
    for name, (kind, burst, transport) in cases.items():
        before, sume = resources(), kind(**options, transport=transport)
        await burst(sume, name)
        busy = resources()
        # The event loop lives on, so it is not the loop's end that closes the connections.
        await (sume.close() if kind is AsyncSume else asyncio.to_thread(sume.close))
        seen[name] = [before, busy, resources()]
    print(json.dumps(seen))


asyncio.run(main())
'''


def test_close_leaves_nothing(fake, durable_ledger):
    with fake.serve() as url:
        options = {"api_key": fake.api_key, "base_url": url, "ledger": durable_ledger}
        command = [sys.executable, "-c", PROGRAM, json.dumps(options)]
        seen = json.loads(subprocess.check_output(command, cwd=ROOT, timeout=300))
    assert len(fake.charges) == 16 * 8
    for case, (before, busy, after) in seen.items():
        assert busy["files"] > before["files"], case
        assert after == before, case
