import socket
import time
from http.client import HTTPResponse

import httpx
import pytest


def dial(base_url):
    url = httpx.URL(str(base_url))
    return socket.create_connection((url.host, url.port), timeout=10)


def test_connections_are_kept_alive(caller_by):
    """Requests, refused or not, share one connection."""
    api = caller_by("socket")
    replies = [api.video(), api.get("/v1/nope"), api.http.head("/v1/health"), api.video()]
    assert len({id(reply.extensions["network_stream"]) for reply in replies}) == 1


def test_urls_match_the_way_in(fake, caller_by):
    """One job has loopback URLs over the socket, under the caller's name for the host."""
    local, remote = caller_by("transport"), caller_by("socket")
    job_id = local.buy()
    assert local.artifacts(job_id)[0]["url"].startswith("https://media.")
    assert remote.artifacts(job_id)[0]["url"].startswith("http://127.0.0.1:")
    remote.http.headers["host"] = "localhost:1234"
    assert remote.video().json()["data"]["status_url"].startswith("http://localhost:1234/")


@pytest.mark.parametrize(
    "sent",
    [
        b"POST /v1/agent/comp",
        b"POST /v1/agent/completions HTTP/1.1\r\ncontent-length: 99\r\n\r\n{",
        b"POST /v1/agent/completions HTTP/1.1\r\ncontent-length: many\r\n\r\n",
        b"GET /v1/health HTTP/1.1\r\nhost: localhost:port\r\n\r\n",
        b"hello\r\n",
    ],
)
def test_half_a_request_is_dropped_quietly(fake, caller_by, capfd, sent):
    """A caller that dies mid-request leaves no entry and no traceback, and the server goes on."""
    api = caller_by("socket")
    with dial(api.http.base_url) as dying:
        dying.sendall(sent)
        dying.shutdown(socket.SHUT_WR)
        assert dying.recv(1) == b""
    assert fake.requests == []
    assert api.video().status_code == 202
    assert capfd.readouterr().err == ""


def test_hundreds_of_connections_at_once_are_answered(fake):
    """Hundreds of connections that open together are all answered."""
    with fake.serve() as base_url:
        connections = [dial(base_url) for _ in range(200)]
        for connection in connections:
            connection.sendall(b"GET /v1/health HTTP/1.1\r\nconnection: close\r\n\r\n")
        for connection in connections:
            with connection, connection.makefile("rb") as reply:
                assert reply.read().startswith(b"HTTP/1.1 200 OK")


def test_stopping_the_server_closes_its_connections(fake):
    """Leaving the block closes the port, and connections that are idle or being delayed."""
    fake.faults.delay(600, on="/v1/health")
    with fake.serve() as base_url:
        delayed, idle = dial(base_url), dial(base_url)
        delayed.sendall(b"GET /v1/health HTTP/1.1\r\n\r\n")
        idle.sendall(b"GET /v1/me HTTP/1.1\r\n\r\n")
        with HTTPResponse(idle) as reply:
            reply.begin()
            assert reply.status == 401 and reply.read()
        while fake.faults.pending:
            time.sleep(0.001)
    with delayed, idle:
        assert delayed.recv(1) == idle.recv(1) == b""
    with pytest.raises(ConnectionRefusedError):
        dial(base_url)
