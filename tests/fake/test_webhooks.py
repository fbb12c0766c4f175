import json
import time

import pytest

from sume_client.testing import sign_webhook

VECTOR = "sume-v1=babfa8b593140ee3160bea38210f8fea6712e1f6e073328eb52c4e965bc0ab8d"


@pytest.mark.parametrize("body", [b"hello", "hello"])
def test_the_signature_matches_sumes_example(body):
    """The signature is the one that Sume publishes."""
    assert sign_webhook(body, "s3cret", 1700000000) == {
        "x-sume-webhook-timestamp": "1700000000",
        "x-sume-webhook-signature": VECTOR,
    }


def test_several_secrets_give_several_signatures():
    """Several secrets give several signatures, in order."""
    header = sign_webhook("hello", ["new", "s3cret"], 1700000000)["x-sume-webhook-signature"]
    new, old = header.split(",")
    assert new != old == VECTOR


def test_the_timestamp_is_now(monkeypatch):
    """With no timestamp, the event is fresh."""
    monkeypatch.setattr(time, "time", lambda: 1700000000.9)
    assert sign_webhook("hello", "s3cret")["x-sume-webhook-signature"] == VECTOR


def test_a_completed_jobs_event_has_its_artifacts(fake, api):
    """The event has the job's artifacts, at URLs that its submitter can reach."""
    job_id = api.buy()
    assert json.loads(fake.webhook_body(job_id)) == {
        "event": "job.completed",
        "request_id": job_id,
        "job_id": job_id,
        "status": "OK",
        "payload": {"artifacts": api.artifacts(job_id)},
    }


def test_a_failed_jobs_event_has_its_error(fake, local):
    """A job has an event only once it has ended, and a failure's has the reason."""
    fake.hold()
    fake.fail_next_job("provider_timeout")
    job_id = local.buy()
    with pytest.raises(ValueError, match="processing"):
        fake.webhook_body(job_id)
    fake.release()
    event = json.loads(fake.webhook_body(job_id))
    assert (event["event"], event["status"]) == ("job.failed", "ERROR")
    assert event["error"]["public_reason"] == "provider_timeout"
