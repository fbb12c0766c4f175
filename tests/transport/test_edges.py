"""TLS, proxies, dates, charsets and callers' transports give a result or a SumeError."""

import asyncio
import gzip
import json
import os
import ssl
import time
from contextlib import suppress

import httpx
import pytest
import trustme

from sume_client import APIConnectionError, RateLimitError, TransferError, UnexpectedReplyError
from tests.support.orders import teaser
from tests.transport.raw_server import RATE_LIMITED, RECEIPT, drip, head, reply


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def tls(authority, monkeypatch):
    """A server's TLS context, which clients trust through SSL_CERT_FILE."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1", "sume.test").configure_cert(context)
    with authority.cert_pem.tempfile() as path:
        monkeypatch.setenv("SSL_CERT_FILE", path)
        yield context


def damaged_after(start):
    def handler(connection):
        connection.sendall(start)
        os.write(connection.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))
        connection.recv(1)

    return handler


@pytest.mark.parametrize("start", [b"", head(content_length=99) + b"{"], ids=["headers", "body"])
def test_a_damaged_tls_record_is_retried(serve, reach, tls, tmp_path, monkeypatch, start):
    """On a submit, a poll and a download. If it persists, the advice is about the network."""
    monkeypatch.setattr("sume_client.overrides.transport.api.FIRST_PAUSE", 0.001)
    damaged, done = damaged_after(start), reply({"data": {"id": "run_1", "status": "completed"}})
    server = serve(damaged, reply(RECEIPT), damaged, done, damaged, reply(b"cup"), damaged, tls=tls)
    sume = reach(server, max_retries=1)
    assert teaser(sume).wait().id == "run_1"
    assert sume.download(server.url, tmp_path).read_bytes() == b"cup"
    with pytest.raises(APIConnectionError, match="Check the network"):
        sume.jobs.get("job_1")
    with pytest.raises(TransferError, match="Check the network"):
        sume.download(server.url, tmp_path)


def test_the_deadline_holds_over_tls(serve, reach, tls, skip_time):
    """The headers arrive one byte at a time."""
    slow = drip(b"HTTP/1.1 200 OK\r\nx-slow: ", b"a", meanwhile=lambda: skip_time(31))
    with pytest.raises(APIConnectionError, match="more than 30 s in total"):
        reach(serve(slow, tls=tls)).jobs.get("job_1")


def test_an_untrusted_certificate_names_the_setting(serve, reach, tls, monkeypatch):
    """A company's proxy is the usual cause."""
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(APIConnectionError, match=r"could not connect.*SSL_CERT_FILE") as caught:
        teaser(reach(serve(reply(RECEIPT), tls=tls)))
    assert not caught.value.retryable


@pytest.mark.parametrize(
    ("no_proxy", "is_proxied"),
    [
        ("sume.test:{port}", False),
        ("https://sume.test", False),
        ("localhost,*", False),
        (" Other.test , SUME.test ", False),
        ("[::1],fd00::/8,sume.test", False),
        ("sume.test:1", True),
        ("other.test", True),
    ],
)
def test_no_proxy_means_what_it_means_to_httpx(
    serve, connect, tls, only_loopback, no_proxy, is_proxied
):
    """An entry that httpx cannot read is ignored."""
    server, proxy = serve(reply(RECEIPT), tls=tls), serve(reply(b"", 403))
    only_loopback.setenv("https_proxy", proxy.url)
    only_loopback.setenv("no_proxy", no_proxy.format(port=server.port))
    with suppress(APIConnectionError):
        teaser(connect(base_url=f"https://sume.test:{server.port}", transport=None, max_retries=0))
    assert (len(proxy.requests), len(server.requests)) == (is_proxied, not is_proxied)


@pytest.fixture
def far_from_greenwich():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "KST-9")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        (lambda then: time.asctime(then), 1000),
        (lambda then: time.strftime("%A, %d-%b-%y %H:%M:%S GMT", then), 1000),
        (lambda then: "Sun Nov  6 08:49:37 1994", 0),
        (lambda then: f"Sun, 06 Nov {'9' * 20} 08:49:37 GMT", None),
        (lambda then: f"Sun, 06 Nov 1994 08:49:37 +{'9' * 20}", None),
        (lambda then: "nan", None),
    ],
)
def test_a_retry_after_date_is_read_as_utc(serve, reach, far_from_greenwich, header, seconds):
    """They are in UTC, and an impossible one is ignored."""
    server = serve(reply(RATE_LIMITED, 429, retry_after=header(time.gmtime(time.time() + 1000))))
    with pytest.raises(RateLimitError) as caught:
        teaser(reach(server))
    assert caught.value.retry_after == pytest.approx(seconds, abs=60)


@pytest.mark.parametrize("charset", ["utf-16", "hex", "undefined", "no-such-charset"])
def test_json_is_read_whatever_its_charset_label(serve, reach, charset):
    """As a success and as an error."""
    label = {"content_type": f"application/json; charset={charset}"}
    sume = reach(serve(reply({"name": "é"}, **label), reply(RATE_LIMITED, 429, **label)))
    assert sume.request("GET", "/v1/anything") == {"name": "é"}
    with pytest.raises(RateLimitError, match="Slow down"):
        sume.request("GET", "/v1/anything")


def test_json_that_is_too_deep_is_an_unexpected_reply(serve, reach):
    """It is an unexpected reply, not a RecursionError."""
    with pytest.raises(UnexpectedReplyError):
        reach(serve(reply(b"[" * 100_000 + b"]" * 100_000))).request("GET", "/v1/anything")


class Logging(httpx.HTTPTransport):
    def handle_request(self, request):
        response = super().handle_request(request)
        response.read()
        return response


class AsyncLogging(httpx.AsyncHTTPTransport):
    async def handle_async_request(self, request):
        response = await super().handle_async_request(request)
        await response.aread()
        return response


@pytest.mark.parametrize("kind", [Logging, AsyncLogging])
def test_a_transport_may_read_the_reply_itself(serve, reach, tmp_path, kind):
    """It works with either client, also when the reply is compressed."""
    receipt = json.dumps(RECEIPT).encode()
    server = serve(reply(gzip.compress(receipt), content_encoding="gzip"))
    sume = reach(server, transport=kind(verify=False))
    assert teaser(sume).id == "run_1"
    assert sume.download(server.url, tmp_path).read_bytes() == receipt


async def test_an_async_transport_may_send_with_a_sync_one(fake, serve):
    """httpcore's two kinds want different trace callbacks, and ours suits both."""

    class Threaded(httpx.AsyncBaseTransport):
        async def handle_async_request(self, request):
            return await asyncio.to_thread(Logging(verify=False).handle_request, request)

    async with fake.async_client(base_url=serve(reply(RECEIPT)).url, transport=Threaded()) as sume:
        assert (await teaser(sume)).id == "run_1"
