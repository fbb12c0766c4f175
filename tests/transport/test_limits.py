"""No reply can use unlimited time or memory, and large transfers still finish."""

import base64
import gzip
import io
import itertools
import json
import sys
import zlib

import httpx
import pytest

from sume_client import Artifact, ReplyLostError, TransferError, UnexpectedReplyError
from sume_client.overrides.transport.settings import read_json
from tests.support.orders import output, start, teaser
from tests.transport.raw_server import RECEIPT, drip, head, reply

MIB = 2**20


def bomb():
    """Return 4 MB of gzip that holds 4 GB. After a full flush, a block can simply be repeated."""
    packer = zlib.compressobj(9, wbits=31)
    first, block = (packer.compress(bytes(MIB)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return first + block * 4095


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
def test_a_huge_reply_does_not_fill_the_memory(fake, serve, flavour, tmp_path):
    """With 500 MB: endless replies and gzip bombs, as JSON, as a file and as an error page."""
    packed, spaces = bomb(), b" " * MIB
    cases = [
        (drip(head(), spaces, 10**6, 0), "UnexpectedReplyError 32 MiB"),
        (drip(head(200, "audio/wav"), spaces, 10**6, 0), "UnexpectedReplyError 128 MiB"),
        (drip(head(503, "text/html"), spaces, 10**6, 0), "ServerError"),
        (reply(packed, content_encoding="gzip"), "UnexpectedReplyError 32 MiB"),
        (reply(packed, 502, content_encoding="gzip"), "ServerError"),
        (reply(gzip.compress(packed), content_encoding="gzip, gzip"), "APIConnectionError"),
    ]
    server = serve(*(handler for handler, _ in cases), reply(packed, content_encoding="gzip"))
    script = f"""
        import re, resource
        from sume_client import Artifact, SumeError
        resource.setrlimit(resource.RLIMIT_DATA, (500 * 10**6,) * 2)
        calls = [lambda: sume.request("GET", "/v1/anything")] * {len(cases)} + [
            lambda: teaser(sume),
            lambda: sume.download(Artifact(url=sume.base_url, size_bytes=9), {str(tmp_path)!r}),
        ]
        for call in calls:
            try:
                call()
            except SumeError as error:
                print(type(error).__name__, *re.findall(r"\\d+ MiB|MemoryError", str(error)))
    """
    process = start(script, flavour, api_key="key", base_url=server.url, max_retries=0)
    expected = [*(name for _, name in cases), "OutcomeUnknownError 32 MiB", "TransferError"]
    assert output(process).splitlines() == expected


def test_a_bridged_transport_has_the_size_limit(serve, reach, transport):
    """A reply that is too large is not asked for again."""
    server = serve(drip(head(), b" " * MIB, 64, 0))
    with pytest.raises(UnexpectedReplyError, match="32 MiB"):
        reach(server, transport=transport, max_retries=3).jobs.get("job_1")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        (b"HTTP/1.1 200 OK\r\nx-slow: ", b"a"),
        (b"", b"HTTP/1.1 102 Processing\r\n\r\n"),
        (head(), b" "),
        (head(500), b" "),
        (head(200, "audio/wav", transfer_encoding="chunked") + b"1;", b"a"),
    ],
    ids=["headers", "interim replies", "body", "error page", "chunk header"],
)
def test_a_request_has_a_total_deadline(serve, reach, transport, skip_time, start, piece):
    """Each byte comes within the timeout. The connection was opened by an earlier request."""
    slow = drip(start, piece, meanwhile=lambda: skip_time(31))
    server = serve(reply(RECEIPT, connection="keep-alive"), slow, keep_alive=True)
    sume = reach(server, transport=transport)
    teaser(sume)
    with pytest.raises(ReplyLostError, match=r"more than 30 s in total.*timeout="):
        teaser(sume, take=1)


def test_a_download_has_a_deadline_only_for_its_headers(
    serve, reach, transport, skip_time, tmp_path
):
    """Its body may take as long as it keeps moving."""
    # No socket holds this much, so the client has the headers when the time passes.
    slow_body = drip(head() + bytes(16 * MIB), b"a", 3, meanwhile=lambda: skip_time(31))
    slow_headers = drip(b"HTTP/1.1 200 OK\r\nx-slow: ", b"a", meanwhile=lambda: skip_time(31))
    server = serve(slow_body, slow_headers)
    sume = reach(server, transport=transport)
    assert sume.download(Artifact(url=server.url), tmp_path).stat().st_size == 16 * MIB + 3
    with pytest.raises(TransferError, match=r"DeadlineError.*timeout="):
        sume.download(server.url, tmp_path)


def test_a_paid_file_that_keeps_arriving_is_kept(connect, skip_time):
    """It takes longer than the total deadline."""

    def pieces():
        for _ in range(5):
            skip_time(10)
            yield b"a" * 2**16

    class Slow(httpx.BaseTransport):
        def handle_request(self, request):
            if request.url.path != "/v1/speech":
                return httpx.Response(200, json={"data": {"models": []}})
            return httpx.Response(200, headers={"content-type": "audio/wav"}, content=pieces())

    receipt = connect(transport=Slow(), max_retries=0).request(
        "POST", "/v1/speech", generation_spend_cap_usd=1, allow_unpriced=True
    )
    assert base64.b64decode(receipt.raw["base64"]) == b"a" * 2**16 * 5


def test_an_upload_may_take_longer_than_the_deadline(fake, connect, socket_options, skip_time):
    """The file is slow to read, but the transfer keeps moving."""

    class Slow(io.BytesIO):
        def read(self, size):
            if size and fake.requests:
                skip_time(20)
            return super().read(size)

    sume = connect(max_retries=0, **socket_options)
    sume.upload(Slow(bytes(3 * MIB)), filename="cup.mp4")
    assert fake.uploads[0].size_bytes == 3 * MIB


def test_a_compressed_reply_is_read(serve, reach, transport):
    """It is longer than one step of the decoder."""
    numbers = list(range(MIB // 4))
    server = serve(reply(gzip.compress(json.dumps(numbers).encode()), content_encoding="gzip"))
    assert reach(server, transport=transport).request("GET", "/v1/numbers") == numbers


def test_what_follows_a_compressed_reply_is_not_read(serve, reach):
    """zlib would keep all of it in memory, and no size limit would count it."""
    start = head(content_encoding="gzip") + gzip.compress(b"[1]")
    server = serve(drip(start, b" " * MIB, 10**6, 0))
    assert reach(server).request("GET", "/v1/numbers") == [1]


@pytest.mark.parametrize("encoding", ["gzip", "br"])
def test_a_reply_that_cannot_be_decompressed_is_not_saved(serve, reach, tmp_path, encoding):
    server = serve(reply(b"not a cup", content_encoding=encoding))
    with pytest.raises(TransferError, match="DecodingError"):
        reach(server).download(server.url, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_receipt_in_brotli_leaves_its_claim_open_for_a_repeat(serve, reach):
    server = serve(reply(b"packed", content_encoding="br"), reply(RECEIPT))
    sume = reach(server, max_retries=0)
    with pytest.raises(ReplyLostError, match="compressed with") as caught:
        teaser(sume)
    assert sume.ledger.find(caught.value.idempotency_key).state == "open"
    assert teaser(sume).idempotency_key == caught.value.idempotency_key


def pages(items_of):
    numbers = itertools.count()

    def answer(request):
        number = next(numbers)
        jobs = items_of(number)
        page = {"jobs": jobs or [], "next_cursor": None if jobs is None else f"c{number}"}
        return httpx.Response(200, json={"data": page})

    return httpx.MockTransport(answer)


@pytest.mark.parametrize("items_of", [lambda n: [], lambda n: [{"id": f"job_{n % 2}"}]])
def test_a_list_that_makes_no_progress_ends(connect, items_of):
    """Its cursor is always new, and its pages are empty or go round in a circle."""
    with pytest.raises(UnexpectedReplyError, match="100 pages in a row"):
        list(connect(transport=pages(items_of)).jobs.list())


def test_a_sparse_list_is_read_to_its_end(connect):
    """A filter can leave many empty pages between two items."""
    transport = pages(lambda n: None if n > 200 else [] if n % 100 else [{"id": f"job_{n}"}])
    ids = [job.id for job in connect(transport=transport).jobs.list()]
    assert ids == ["job_0", "job_100", "job_200"]


def test_an_endless_list_ends(connect, monkeypatch):
    """Even if every page is new."""
    monkeypatch.setattr("sume_client.overrides.transport.sources.MAX_PAGES", 20)
    with pytest.raises(UnexpectedReplyError, match="20 pages"):
        list(connect(transport=pages(lambda n: [{"id": f"job_{n}"}])).jobs.list())


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_json_is_read_to_a_depth_of_100(opening, closing):
    """Anything deeper could not be copied or stored later."""
    depths = (100, 101, 600, 100_000)
    values = [read_json(f"{opening * depth}1{closing * depth}") for depth in depths]
    assert [value is not None for value in values] == [True, False, False, False]
