"""
Kinds of call that Sume's routes do not have today and a regenerated client may.

No public method makes them yet, so they are made here as generated code would make them.
"""

import email
import io
from pathlib import Path

import httpx
import pytest

from sume_client import UNSET, APIConnectionError, InputError, SpendCapError
from sume_client.overrides.runtime.call import Call, Operation, PaidOptions

FREE = Operation("POST", "/v1/a b/{id}:go")
PAID = Operation("POST", "/v1/paid", paid=True)


@pytest.fixture
def sent(connect):
    def sent(**fields):
        sume = connect(transport=httpx.MockTransport(lambda _: httpx.Response(204)))
        return sume._fetch(Call(FREE, [7], **fields), lambda response: response.request)

    return sent


def test_a_query_is_sorted_and_quoted(sent):
    """Lists repeat, mappings nest, and what is unset or null is left out."""
    query = {"z": "a&b c", "list": [1, True], "map": {"k": 2.0}, "none": None, "unset": UNSET}
    expected = b"/v1/a%20b/7:go?list=1&list=true&map%5Bk%5D=2&z=a%26b%20c"
    assert sent(query=query).url.raw_path == expected


def test_headers_are_text(sent):
    """A list is joined."""
    headers = sent(headers={"X-A": [1, "b"], "X-B": None, "X-C": UNSET}).headers
    assert [(name, headers[name]) for name in headers if name.startswith("x-")] == [("x-a", "1,b")]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"headers": {"X-A": "a\r\nX-Evil: 1"}}, "printable ASCII"),
        ({"headers": {"Idempotency-Key": "a"}}, "sets the Idempotency-Key header itself"),
        ({"body": [1], "extra_body": {"a": 1}}, "only as a dict"),
        ({"query": {"a": "x" * 70_000}}, "Shorten"),
    ],
)
def test_what_cannot_be_sent_is_refused_with_its_cause(sent, fields, cause):
    """It is refused with its cause."""
    with pytest.raises(InputError, match=cause):
        sent(**fields)


@pytest.mark.parametrize(
    ("media_type", "body", "content"),
    [
        ("application/x-www-form-urlencoded", {"b": "é", "a": 1}, b"a=1&b=%C3%A9"),
        ("application/merge-patch+json", {"a": None}, b'{"a":null}'),
        ("application/octet-stream", b"\x00\xff", b"\x00\xff"),
        ("text/plain", "é", "é".encode()),
    ],
)
def test_a_body_is_sent_in_its_media_type(sent, media_type, body, content):
    """They go out under that type."""
    request = sent(body=body, media_type=media_type)
    assert (request.content, request.headers["content-type"]) == (content, media_type)


def test_a_multipart_body_is_the_same_each_time(sent):
    """So that it has one key, even when one open file is sent twice."""
    body = {"n": 2, "files": [io.BytesIO(b"one"), ("b.png", b"two", "image/png")], "no": UNSET}
    first, second = (sent(body=body, media_type="multipart/form-data") for _ in range(2))
    assert first.content == second.content
    head = f"Content-Type: {first.headers['content-type']}\r\n\r\n".encode()
    parts = email.message_from_bytes(head + first.content).get_payload()
    found = [(part.get_filename(), part.get_payload()) for part in parts]
    assert found == [("upload", "one"), ("b.png", "two"), (None, "2")]


def test_a_stream_arrives_whole_or_ends_in_an_error(fake, connect, socket_options):
    """It is given whole, or ends in an error."""
    sume, call = connect(**socket_options), Call(Operation("GET", "/v1/open/catalog"))
    assert b"".join(sume._stream(call)).startswith(b'{"data"')
    fake.faults.truncate(on="any")
    with pytest.raises(APIConnectionError):
        list(sume._stream(call))


def test_a_paid_operation_cannot_be_sent_as_a_free_one(fake, sume):
    """Not even for generated code."""
    with pytest.raises(SpendCapError):
        sume._fetch(Call(PAID), bytes)
    with pytest.raises(SpendCapError, match="only JSON requests"):
        sume._submit(
            Call(PAID, body={"model": "a"}, media_type="multipart/form-data"), PaidOptions(1)
        )
    assert fake.requests == []


class Reader:
    """The least that a file object can be."""

    def __init__(self, result, **attributes):
        vars(self).update(attributes, read=lambda: result)


def closed_file():
    with io.BytesIO(b"x") as file:
        return file


@pytest.mark.parametrize(
    ("file", "name"),
    [
        (Reader(b"data"), "upload"),
        (Reader(bytearray(b"data"), name=7), "upload"),
        (Reader(memoryview(b"data"), name=b"folder/a.png"), "a.png"),
        (Reader("data", name=Path("folder/a.txt")), "a.txt"),
        (bytearray(b"data"), "upload"),
        (("a.txt", "data", None), "a.txt"),
    ],
)
def test_any_readable_file_is_sent(sent, file, name):
    """It needs only `read`. Its name is used if it is a path."""
    content = sent(body={"file": file, 1: "a"}, media_type="multipart/form-data").content
    assert f'filename="{name}"'.encode() in content
    assert b"\r\n\r\ndata\r\n" in content


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (closed_file(), "closed file"),
        (io.BufferedWriter(io.BytesIO()), "cannot be read"),
        (io.TextIOWrapper(io.BytesIO(b"\x89PNG"), "utf-8"), "'rb'"),
        (Reader(None), "NoneType instead of bytes"),
        (Path("a.png"), "For a file"),
        (("a.png",), "Pass a file as"),
        ((b"data", "a.png"), "Pass a file as"),
        (("a.png", b"data", "image/png", {}), "Pass a file as"),
        (("a.png", b"data", "image/png\r\nX-Other: 1"), "printable ASCII"),
        (("\udcff.png", b"data"), "surrogates"),
    ],
)
def test_a_file_that_cannot_be_sent_is_an_input_error(sent, file, cause):
    """The message names the cause."""
    with pytest.raises(InputError, match=cause):
        sent(body={"file": file}, media_type="multipart/form-data")
