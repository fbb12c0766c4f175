"""`AsyncSume` does no disk or DNS work on the event loop, and threads keep the caller's context."""

import asyncio
import contextvars
import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sume_client.overrides.transport.async_runner import AsyncRunner
from sume_client.overrides.transport.flow import InThread, block, gather
from sume_client.overrides.transport.runner import Runner

# It runs in a new process, because much blocking work happens only on first use.
PROGRAM = """
import asyncio, io, os, sys
from blockbuster import blockbuster_ctx
from sume_client import AsyncSume, SumeError

def forbid_dns_on_the_loop(event, arguments):
    if event.startswith(("socket.getaddrinfo", "socket.gethost")) and asyncio._get_running_loop():
        raise SystemExit(f"{event} on the event loop")

class Pipe:
    read = io.BytesIO(b"a mug").read

async def main():
    async with AsyncSume() as sume:
        url = await sume.upload("cup.png")
        await sume.upload(Pipe(), content_type="image/png")
        receipt = await sume.video_router.generate(
            model="kling-4", image_url=url, generation_spend_cap_usd=2, business_id="order"
        )
        output = (await receipt.wait()).output
        for destination in ("out", "out", file):
            await sume.download(output, destination)
        try:
            await sume.download(output.url + "-missing", "out")
        except SumeError as error:
            assert "404" in str(error), error
        await sume.jobs.get(receipt.id)
        await sume.ledger.spend("order")

sys.addaudithook(forbid_dns_on_the_loop)
with open("copy.mp4", "wb") as file, blockbuster_ctx() as blockbuster:
    # `langgraph dev` allows this too, and much else that is forbidden here, such as os.stat.
    blockbuster.functions["threading.Lock.acquire"].deactivate()
    asyncio.run(main())
"""


def test_nothing_blocks_the_loop(fake, socket_options, tmp_path):
    """From making the client with its default ledger, through first use, to closing it."""
    (tmp_path / "cup.png").write_bytes(b"a cup")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "SUME_API_KEY": fake.api_key,
        "SUME_API_BASE_URL": socket_options["base_url"].replace("127.0.0.1", "localhost"),
        "SUME_LEDGER_URL": "",
        "XDG_STATE_HOME": str(tmp_path),
    }
    run = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    [saved] = (tmp_path / "out").iterdir()
    assert saved.read_bytes() == (tmp_path / "copy.mp4").read_bytes()


def test_concurrent_flows_keep_the_callers_context(flavour):
    """A trace therefore keeps its parent span."""
    span = contextvars.ContextVar("span")
    span.set("parent")
    flow = gather([block(span.get) for _ in range(20)])
    seen = Runner(None).run(flow) if flavour == "sync" else asyncio.run(AsyncRunner(None).run(flow))
    assert seen == ["parent"] * 20


async def test_abandoned_work_fails_quietly(caplog):
    """The caller has timed out, so nobody is left to see the error."""
    go_on = threading.Event()

    def flow():
        yield InThread(lambda: go_on.wait(30) / 0, threads.submit, 0.01)

    with ThreadPoolExecutor(1) as threads:
        with pytest.raises(TimeoutError):
            await AsyncRunner(None).run(flow())
        go_on.set()
    await asyncio.sleep(0.01)
    gc.collect()
    assert caplog.text == ""
