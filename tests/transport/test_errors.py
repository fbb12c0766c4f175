import json
import pickle
import time
from email.utils import formatdate

import httpx
import pytest

import sume_client
from sume_client import APIConnectionError, APIError, SumeError, TransferError
from tests.support.orders import teaser

ERRORS = [
    value
    for value in (getattr(sume_client, name) for name in sume_client.__all__ if "Error" in name)
    if issubclass(value, SumeError)
]


@pytest.mark.parametrize(
    ("code", "status", "name"),
    [
        ("invalid_request", 400, "BadRequestError"),
        ("unauthorized", 401, "AuthenticationError"),
        ("insufficient_credits", 402, "InsufficientFundsError"),
        ("insufficient_scope", 403, "PermissionDeniedError"),
        ("api_key_spend_limit_exceeded", 403, "SpendLimitError"),
        ("draft_expired", 410, "NotFoundError"),
        ("job_failed", 409, "ConflictError"),
        ("idempotency_conflict", 409, "IdempotencyConflictError"),
        ("rate_limited", 429, "RateLimitError"),
        ("queue_full", 429, "QueueFullError"),
        ("provider_not_configured", 503, "ServerError"),
        ("teapot", 418, "APIError"),
    ],
)
def test_every_status_is_a_typed_error(fake, connect, code, status, name):
    """Declared by the document or not."""
    fake.faults.error(code, status=status, details={"a": 1}, on="any")
    with pytest.raises(APIError) as caught:
        connect(max_retries=0).jobs.get("job_1")
    error = caught.value
    assert (type(error).__name__, error.status_code, error.code) == (name, status, code)
    assert error.details == {"a": 1} and error.request_id.startswith("req_")


@pytest.mark.parametrize(("status", "name"), [(524, "ServerError"), (200, "UnexpectedReplyError")])
def test_an_html_page_is_an_error(fake, connect, status, name):
    """It has no code, and its markup is not in the message."""
    fake.faults.html(status, on="any")
    with pytest.raises(getattr(sume_client, name)) as caught:
        connect(max_retries=0).jobs.get("job_1")
    assert (caught.value.status_code, caught.value.code) == (status, None)
    assert "<" not in str(caught.value)


def test_sumes_recorded_errors_keep_their_words(fake, sume, shared_data):
    """The message has Sume's words for each field, and a remedy."""
    recorded = shared_data / "recorded"
    details = json.loads((recorded / "fragment_validation_errors_400.json").read_bytes())
    fake.faults.error("invalid_request", details=details)
    with pytest.raises(APIError, match=r"duration: duration is at most.*Correct the request"):
        teaser(sume)
    refusal = json.loads((recorded / "error_missing_key_401.json").read_bytes())
    fake.revoke_key(fake.api_key)
    fake.faults.rewrite(lambda _: refusal)
    with pytest.raises(APIError, match=r"Missing API key.*SUME_API_KEY") as caught:
        teaser(sume)
    assert caught.value.request_id == refusal["error"]["request_id"]


@pytest.mark.parametrize("kind", ERRORS)
def test_every_error_pickles(kind):
    """With its message and its fields."""
    error = kind("What to do.", idempotency_key="key", job_id="job_1")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (kind, "What to do.", vars(error))
    assert isinstance(copy, RuntimeError)


def test_retries_are_bounded_in_count(fake, connect):
    """The last fault is raised."""
    fake.faults.error("overloaded", rate=1)
    with pytest.raises(APIError, match="overloaded"):
        teaser(connect(max_retries=5))
    assert len(fake.submits) == 6


def test_retries_are_bounded_in_time(fake, sume):
    """A Retry-After beyond the window is handed to the caller."""
    fake.faults.error("rate_limited", retry_after=3600)
    with pytest.raises(APIError) as caught:
        teaser(sume)
    assert (caught.value.retry_after, len(fake.submits)) == (3600, 1)


@pytest.mark.parametrize(
    ("header", "field", "pause"),
    [
        (lambda: "30", 5, 30),
        (lambda: formatdate(time.time() + 100), None, 100),
        (lambda: "soon", 5, 5),
    ],
)
def test_retry_after_is_obeyed(fake, monkeypatch, header, field, pause):
    """As seconds, as a date, or from the body."""
    pauses = []
    monkeypatch.setattr("time.sleep", pauses.append)
    monkeypatch.setattr("time.time", lambda: 1e9)
    refusal = {"error": {"code": "rate_limited", "retry_after_seconds": field}}
    replies = [
        httpx.Response(429, json=refusal, headers={"Retry-After": header()}),
        httpx.Response(202, json={"data": {"id": "run_1"}}),
    ]
    teaser(fake.client(transport=httpx.MockTransport(lambda _: replies.pop(0))))
    assert pauses == [pause]


@pytest.mark.parametrize(
    ("method", "path", "sends"),
    [("GET", "/v1/brand-new", 2), ("POST", "/v1/open/estimate", 2), ("POST", "/v1/brand-new", 1)],
)
def test_a_free_write_is_resent_only_where_it_is_safe(fake, connect, method, path, sends):
    """Reads always are."""
    fake.faults.drop(on="any", rate=1)
    with pytest.raises(APIConnectionError):
        connect(max_retries=1).request(method, path, paid=False)
    assert len(fake.requests) == sends


def test_a_silent_server_times_out(fake, connect, socket_options):
    """By the client's timeout, or the call's. Which of its limits is reached first may vary."""
    fake.faults.timeout(on="any", times=2)
    with pytest.raises(APIConnectionError, match="raise timeout="):
        connect(timeout=0.05, max_retries=0, **socket_options).jobs.get("job_1")
    with pytest.raises(APIConnectionError, match="raise timeout="):
        connect(max_retries=0, **socket_options).jobs.get("job_1", timeout=0.05)


TEMPORARY_REFUSALS = [
    ("concurrency_limit_reached", 429, "QueueFullError"),
    ("concurrency_limit_reached", 400, "QueueFullError"),
    ("replica_not_ready", 503, "ServerError"),
    ("api_key_auth_unavailable", 503, "ServerError"),
]


@pytest.mark.parametrize(("code", "status", "name"), TEMPORARY_REFUSALS)
def test_a_temporary_refusal_is_resent_and_holds_no_money(fake, connect, code, status, name):
    """Also on a route that is never resent after an unknown outcome."""
    options = {"generation_spend_cap_usd": 2, "allow_unpriced": True, "business_id": "order"}
    fake.faults.error(code, status=status, retry_after=7, on="any")
    impatient = connect(max_retries=0)
    with pytest.raises(getattr(sume_client, name)) as caught:
        teaser(impatient, business_id="order")
    assert (caught.value.retryable, caught.value.retry_after) == (True, 7)
    assert impatient.ledger.spend("order").reserved_usd == 0

    refusal = {"error": {"code": code, "retry_after_seconds": 0}}
    replies = [httpx.Response(status, json=refusal), httpx.Response(202, json={"id": "job_1"})]

    def answer(request):
        if request.url.path == "/v1/speech":
            return replies.pop(0)
        return httpx.Response(200, json={"data": {"models": []}})

    sume = connect(transport=httpx.MockTransport(answer))
    assert sume.request("POST", "/v1/speech", **options).id == "job_1"


@pytest.mark.parametrize(
    ("status", "error", "retryable"),
    [
        (400, {"code": "concurrency_limit_reached", "retryable": False}, True),
        (400, {"code": "media_read_unavailable"}, True),
        (409, {"code": "job_not_completed", "retryable": False}, True),
        (409, {"code": "idempotency_conflict", "retryable": True}, False),
        (402, {"code": "insufficient_funds"}, False),
        (500, {"code": "internal_error"}, True),
        (502, {"code": "provider_submission_failed", "retryable": False}, False),
        (503, {"code": "provider_not_configured"}, False),
    ],
)
def test_an_error_reply_says_whether_a_later_call_may_succeed(connect, status, error, retryable):
    transport = httpx.MockTransport(lambda _: httpx.Response(status, json={"error": error}))
    with pytest.raises(APIError) as caught:
        connect(transport=transport, max_retries=0).jobs.get("job_1")
    assert caught.value.retryable is retryable


def test_a_transfer_says_whether_a_later_call_may_succeed(connect, tmp_path):
    def failure(status):
        transport = httpx.MockTransport(lambda _: httpx.Response(status))
        with pytest.raises(TransferError) as caught:
            connect(transport=transport, max_retries=0).download("https://media.test/a", tmp_path)
        return caught.value

    assert (failure(503).retryable, failure(403).retryable) == (True, False)
