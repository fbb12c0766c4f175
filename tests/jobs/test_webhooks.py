import json

import httpx
import pytest

from sume_client import InputError, WebhookVerificationError, verify_webhook
from sume_client.testing import sign_webhook
from tests.support.orders import video

THEN = 1700000000
HEX = "babfa8b593140ee3160bea38210f8fea6712e1f6e073328eb52c4e965bc0ab8d"
TIMESTAMP, SIGNATURE = "x-sume-webhook-timestamp", "x-sume-webhook-signature"
VECTOR = {TIMESTAMP: str(THEN), SIGNATURE: f"sume-v1={HEX}"}


@pytest.mark.parametrize(
    "headers",
    [
        VECTOR,
        httpx.Headers(VECTOR),
        [(name.encode(), value.encode()) for name, value in VECTOR.items()],
        [[name.encode(), value.encode()] for name, value in VECTOR.items()] * 2,
        {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in VECTOR.items()}
        | {"wsgi.input": object(), "wsgi.version": (1, 0)},
        {name: [value] for name, value in VECTOR.items()},
        {name.title(): f" {value} " for name, value in VECTOR.items()},
        {name.encode(): value.encode() for name, value in VECTOR.items()},
        {**VECTOR, SIGNATURE: f"sume-v1={'0' * 64}, sume-v2=x, sume-v1={HEX.upper()}"},
    ],
)
def test_sumes_own_test_vector_is_verified(headers):
    """It verifies from any framework's headers, and while either side rotates its secret."""
    for secret in ("s3cret", "s3cret\r\n", ["old", "s3cret"]):
        assert verify_webhook("hello", headers, secret, now=THEN + 300).body == b"hello"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"body": b"hello "}, "does not match"),
        ({"secret": "S3cret"}, "does not match"),
        ({"headers": {**VECTOR, TIMESTAMP: str(THEN + 1)}}, "does not match"),
        ({"now": THEN + 301}, "replay"),
        ({"now": THEN - 301}, "clock"),
        ({"now": None}, "replay"),
        ({"now": THEN + 2, "tolerance": 1}, "replay"),
        ({"headers": {}}, "lacks"),
        ({"headers": None}, "lacks"),
        ({"body": "\udcff"}, "does not match"),
        ({"headers": {TIMESTAMP: str(THEN)}}, "lacks"),
        ({"headers": {**VECTOR, SIGNATURE: "sume-v1=é"}}, "lacks"),
        ({"headers": {**VECTOR, TIMESTAMP: "9" * 5000}}, "lacks"),
    ],
)
def test_altered_stale_and_unsigned_events_are_refused(change, cause):
    """None verifies."""
    arguments = {"body": b"hello", "headers": VECTOR, "secret": "s3cret", "now": THEN, **change}
    with pytest.raises(WebhookVerificationError, match=cause):
        verify_webhook(**arguments)


@pytest.mark.parametrize(("body", "secret"), [({"a": 1}, "s"), (b"", ""), (b"", None), (b"", [])])
def test_a_receivers_own_mistake_is_an_input_error(body, secret):
    """A parsed body or a blank secret is the receiver's fault, not the sender's."""
    with pytest.raises(InputError):
        verify_webhook(body, VECTOR, secret)


@pytest.mark.parametrize("headers", [f"sume-v1={HEX}", 7, [TIMESTAMP]])
def test_headers_of_an_unknown_shape_are_refused(headers):
    """The error says what to pass."""
    with pytest.raises(InputError, match=r"request\.headers"):
        verify_webhook(b"hello", headers, "s3cret")


def test_a_jobs_event_is_typed(fake):
    """Its artifacts can be downloaded as a result's are."""
    result = video(fake.client()).wait()
    body = fake.webhook_body(result.id)
    event = verify_webhook(body, sign_webhook(body, "s3cret"), "s3cret")
    assert (event.event, event.job_id, event.status) == ("job.completed", result.id, "OK")
    assert event.artifacts == result.artifacts


def test_an_unknown_event_passes_through():
    """With its new fields, and despite a known field of a new shape."""
    body = json.dumps({"event": "run.paused", "payload": [1], "run_id": "r"}).encode()
    event = verify_webhook(body, sign_webhook(body, "s3cret"), "s3cret")
    assert (event.event, event.run_id, event.artifacts, event.body) == ("run.paused", "r", [], body)


@pytest.mark.parametrize("kind", [bytes, lambda size: memoryview(bytes(size))])
def test_a_body_of_a_gigabyte_is_refused_before_it_is_read(kind):
    """Its pages are never touched, so the test needs no memory."""
    with pytest.raises(WebhookVerificationError, match="larger than 16 MiB"):
        verify_webhook(kind(10**9), VECTOR, "s3cret", now=THEN)


def test_a_body_at_the_limit_is_verified_and_longer_text_is_not():
    with pytest.raises(WebhookVerificationError, match="does not match"):
        verify_webhook(bytes(2**24), VECTOR, "s3cret", now=THEN)
    with pytest.raises(WebhookVerificationError, match="larger than 16 MiB"):
        verify_webhook("a" * (2**24 + 1), VECTOR, "s3cret", now=THEN)
