import asyncio
import threading

import httpx
import pytest

from sume_client import APIConnectionError
from tests.support.orders import teaser
from tests.transport.raw_server import drop


async def test_a_crowd_waits_its_turn(fake, socket_options):
    """Of 200 submits at once, 64 are in flight, and the rest hold no claim yet."""
    go = threading.Event()
    fake.faults.call(lambda _: go.wait(60), times=200)
    async with fake.async_client(**socket_options) as sume:
        calls = asyncio.gather(*(teaser(sume, take=take) for take in range(200)))
        while len(fake.charges) < 64:
            await asyncio.sleep(0.01)
        claims = await sume.ledger.claims()
        go.set()
        assert len({receipt.id for receipt in await calls}) == 200
    assert len(claims) == 64


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_async_client_outlives_its_event_loop(fake, socket_options):
    """A connection from a closed loop is not used again."""
    sume = fake.async_client(max_retries=0, **socket_options)
    ids = [asyncio.run(teaser(sume, take=take)).id for take in range(3)]
    assert ids == [charge.id for charge in fake.charges]


def test_a_client_works_with_a_transport_of_the_other_kind(
    fake, flavour, connect, socket_options, tmp_path
):
    """Tools run under `invoke` and `ainvoke` with either client, so either kind must serve."""
    other = httpx.AsyncHTTPTransport() if flavour == "sync" else httpx.HTTPTransport()
    sume = connect(base_url=socket_options["base_url"], transport=other)
    assert sume.download(teaser(sume).wait().output, tmp_path).stat().st_size == fake.artifact_bytes


def test_the_environments_proxy_is_used_except_on_loopback(
    fake, connect, socket_options, serve, only_loopback
):
    """It is asked for a tunnel, so it never sees the key."""
    proxy = serve(drop)
    for name in ("https_proxy", "http_proxy"):
        only_loopback.setenv(name, f"127.0.0.1:{proxy.port}")
    teaser(connect(**socket_options))
    with pytest.raises(APIConnectionError):
        connect(transport=None, max_retries=0).jobs.get("job_1")
    [asked] = proxy.requests
    assert asked.startswith(f"CONNECT {httpx.URL(fake.base_url).host}:443")
    assert fake.api_key not in asked
