import asyncio
from contextlib import suppress

import httpx
import pytest

from sume_client.testing import FakeSume


@pytest.fixture
async def http(fake):
    async with httpx.AsyncClient(base_url=fake.base_url, transport=fake.transport) as http:
        yield http


@pytest.fixture
def submit(fake, http):
    headers = {"x-api-key": fake.api_key, "idempotency-key": "k"}
    return lambda: http.post(
        "/v1/video-router/generate", json={"model": "kling-4"}, headers=headers
    )


async def test_a_delay_leaves_the_loop_free(fake, http, submit):
    """Other requests are answered during a delay, and a cancelled submit can be replayed."""
    fake.faults.delay(600)
    delayed = asyncio.create_task(submit())
    while not fake.charges:
        await asyncio.sleep(0)
    assert (await http.get("/v1/health")).is_success
    assert not delayed.done()
    delayed.cancel()
    assert (await submit()).status_code == 200


@pytest.mark.parametrize(("when", "charges"), [("before", 0), ("after", 1)])
async def test_a_callback_can_cancel_the_caller(fake, submit, when, charges):
    """A task that a callback cancels stops at that instant, with no reply."""
    task = asyncio.create_task(submit())
    fake.faults.call(lambda _: task.cancel(), when=when)
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (len(fake.charges), fake.requests[0].status) == (charges, None)


def test_a_callback_can_interrupt_the_caller(fake, local):
    """In process, what a callback raises reaches the caller, and the key is not left in flight."""

    def interrupt(_):
        raise KeyboardInterrupt

    fake.faults.call(interrupt)
    with pytest.raises(KeyboardInterrupt):
        local.video("k")
    assert local.video("k").status_code == 200


async def test_duplicates_wait_on_one_loop(fake, submit):
    """Tasks that share a key with a slow submit all get its receipt."""
    fake.faults.delay(0.02)
    replies = await asyncio.gather(*(submit() for _ in range(5)))
    assert [reply.status_code for reply in replies] == [202, 200, 200, 200, 200]


async def test_async_bodies_are_streamed_both_ways(fake, local, http):
    """An async body is taken in, and a reply cut short fails in async reading too."""

    async def content():
        yield b"hel"
        yield b"lo"

    offer = local.offer()
    headers = offer["upload_headers"] | {"content-length": "5"}
    assert (await http.put(offer["upload_url"], content=content(), headers=headers)).is_success
    fake.faults.truncate(on="any")
    with pytest.raises(httpx.RemoteProtocolError):
        await http.get("/v1/health")


def test_the_log_shows_which_host_got_what(fake, local):
    """A request to any host is logged with its headers, which its repr leaves out."""
    local.post("https://elsewhere.test/v1/x?a=1", {"b": 2})
    (request,) = fake.requests
    assert (request.host, request.url) == ("elsewhere.test", "https://elsewhere.test/v1/x?a=1")
    assert (request.method, request.query, request.json) == ("POST", {"a": "1"}, {"b": 2})
    assert fake.api_key in request.headers["authorization"]
    assert fake.api_key not in repr(request)


def test_each_fake_has_its_own_key_and_host(fake, local):
    """Each fake has its own key, and its own host on a reserved domain."""
    other = FakeSume()
    assert fake.base_url != other.base_url
    assert fake.base_url.startswith("https://")
    assert fake.base_url.endswith(".test")
    assert local.using(other.api_key).video().status_code == 401


@pytest.mark.parametrize(("fault", "count"), [("skip", 3), ("drop", 2), ("unreachable", 1)])
def test_trace_events_show_how_far_a_request_got(fake, local, fault, count):
    """As with httpcore, the trace shows the connection, then the send, then the reply."""
    events = []
    getattr(fake.faults, fault)(on="any")
    with suppress(httpx.TransportError):
        local.http.get("/v1/health", extensions={"trace": lambda name, _: events.append(name)})
    steps = ["connect_tcp", "send_request_headers", "receive_response_headers"]
    assert [name.split(".")[1] for name in events] == steps[:count]


def test_a_trace_callback_can_stop_a_send(fake, local):
    """If the callback raises at the start of the send, the request never arrives."""

    def stop(name, _):
        if "send_request" in name:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        local.http.get("/v1/health", extensions={"trace": stop})
    assert fake.requests == []


def test_a_key_does_not_expire_for_a_duplicate_that_is_waiting(fake):
    """A duplicate that arrived in time gets the first receipt, even if that reply is very late."""
    fake.key_lifetime_seconds = 600
    fake.faults.delay(0.05)

    async def main():
        headers = {"x-api-key": fake.api_key, "idempotency-key": "k"}
        async with httpx.AsyncClient(transport=fake.transport, headers=headers) as http:
            url, body = f"{fake.base_url}/v1/video-router/generate", {"model": "kling-4"}
            both = asyncio.gather(http.post(url, json=body), http.post(url, json=body))
            while len(fake.submits) < 2:
                await asyncio.sleep(0)
            fake.advance(601)
            return [reply.status_code for reply in await both]

    assert asyncio.run(main()) == [202, 200]
