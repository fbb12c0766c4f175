"""`default_headers` and the User-Agent."""

import logging

import pytest

import sume_client
from sume_client import InputError
from tests.support.orders import video


def test_default_headers_go_only_to_the_api(fake, connect, socket_options, tmp_path, caplog):
    """The upload and media hosts, the logs and the client's repr never see them."""
    caplog.set_level(logging.DEBUG)
    sume = connect(default_headers={"X-Gateway-Token": " hunter2 "}, **socket_options)
    result = video(sume, image_url=sume.upload(b"a cup", filename="cup.png")).wait()
    sume.download(result.output, tmp_path)
    for request in fake.requests:
        is_api = request.kind not in ("upload", "download")
        assert request.headers.get("x-gateway-token") == ("hunter2" if is_api else None)
        assert request.headers["user-agent"] == f"sume-typed-client/{sume_client.__version__}"
    assert {"upload", "download"} < {request.kind for request in fake.requests}
    assert "hunter2" not in caplog.text + repr(sume)


def test_headers_merge_whatever_their_case(fake):
    """A view overrides its client, and leaves that client unchanged."""
    sume = fake.client(default_headers={"X-A": "client", "X-B": "client", "User-Agent": "shop"})
    video(sume.with_options(default_headers={"x-b": "view"}))
    video(sume, take=1)
    seen = [
        [submit.headers[name] for name in ("x-a", "x-b", "user-agent")] for submit in fake.submits
    ]
    assert seen == [["client", "view", "shop"], ["client", "client", "shop"]]


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        *(
            ({name: "hunter2"}, "controls")
            for name in ("AUTHORIZATION", " x-api-key", "Idempotency_Key", "Host", "Content-Length")
        ),
        *(({"x-a": value}, "line break") for value in ("hunter2\r\nx: 1", "hunter2\n", "é", 7)),
        *(({name: "a"}, "invalid header name") for name in ("x-a: hunter2", "x-a\n", "", 7)),
        ("x-a: hunter2", "must be a dict"),
    ],
)
def test_a_reserved_or_invalid_header_is_refused(fake, headers, cause):
    """The error does not show the value."""
    with pytest.raises(InputError, match=cause) as caught:
        fake.client(default_headers=headers)
    assert "hunter2" not in str(caught.value)
