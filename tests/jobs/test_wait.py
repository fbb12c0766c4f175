import asyncio
import json
from decimal import Decimal

import pytest

from sume_client import (
    AuthenticationError,
    InputError,
    JobFailedError,
    SumeError,
    WaitTimeoutError,
)
from tests.support.orders import teaser, video

SHAPES = ["flat", "nested", "bare", "job"]


def test_a_job_ends_with_its_files_and_cost(fake, sume):
    """Progress is reported on the way."""
    fake.job_polls = 2
    fake.bill_next_job("0.61")
    receipt, seen = video(sume), []
    result = receipt.wait(on_progress=seen.append)
    assert [progress.status for progress in seen] == ["processing", "processing", "completed"]
    assert (result.id, result.idempotency_key) == (receipt.id, receipt.idempotency_key)
    assert (result.status, result.cost_usd) == ("completed", Decimal("0.61"))
    assert (result.output.type, result.poster.type) == ("video", "image")


async def test_an_async_callback_is_awaited_or_refused(fake):
    """It is never dropped in silence."""
    seen = asyncio.Queue()
    await (await video(fake.async_client())).wait(on_progress=seen.put)
    assert seen.get_nowait().status == "completed"
    with pytest.raises(InputError, match="AsyncSume"):
        video(fake.client()).wait(on_progress=lambda _: asyncio.Future())


@pytest.mark.parametrize("shape", SHAPES)
def test_a_run_of_any_shape_is_followed_to_its_end(fake, sume, shape):
    """It is followed through its own status_url."""
    fake.run_shape, fake.job_polls, fake.hit_beside_data = shape, 0, True
    assert teaser(sume).wait().output.type == "video"
    fake.fail_next_job()
    with pytest.raises(JobFailedError) as caught:
        teaser(sume, take=1).wait()
    assert caught.value.reason == "content_policy_rejected"


@pytest.mark.parametrize("beside", [True, False])
def test_a_replay_is_seen_wherever_the_flag_is(fake, connect, beside):
    """In `data` or beside it."""
    fake.hit_beside_data = beside
    assert [teaser(connect()).idempotency_hit for _ in range(2)] == [False, True]


def test_a_terminal_run_has_ended_whatever_its_status(fake, sume):
    """A run that says it is terminal has ended, under its own word for it."""
    fake.faults.rewrite(lambda _: {"data": {"status": "Shipped", "terminal": True}}, on="poll")
    result = teaser(sume).wait()
    assert (result.status, result.artifacts, result.output) == ("shipped", [], None)


def test_a_failure_gives_sumes_reason(fake, sume):
    """Even where the status reply leaves the job out."""
    fake.job_in_replies = False
    fake.fail_next_job()
    receipt = video(sume)
    with pytest.raises(JobFailedError, match="content_policy_rejected") as caught:
        receipt.wait()
    assert (caught.value.job_id, caught.value.idempotency_key) == (
        receipt.id,
        receipt.idempotency_key,
    )


def test_a_deadline_says_that_the_job_goes_on(fake, sume):
    """Whether it is slow or cannot be seen, and the wait can be taken up again."""
    fake.hold()
    receipt = video(sume)
    with pytest.raises(WaitTimeoutError, match="still billed") as caught:
        receipt.wait(timeout=0)
    assert caught.value.job_id == receipt.id
    fake.faults.error("overloaded", on="poll", rate=1, retry_after=3600)
    with pytest.raises(WaitTimeoutError) as caught:
        receipt.wait(timeout=0.1)
    assert caught.value.__cause__.code == "overloaded"
    fake.faults.clear()
    fake.release()
    assert receipt.wait(timeout=None).status == "completed"


def test_a_lasting_fault_ends_the_wait(fake, sume):
    """The error carries the job's id."""
    receipt = video(sume)
    fake.revoke_key(fake.api_key)
    with pytest.raises(AuthenticationError) as caught:
        receipt.wait()
    assert caught.value.job_id == receipt.id


@pytest.mark.parametrize(
    ("hints", "pause"),
    [
        ({"next_poll_after_seconds": 7, "recommended_poll_interval_seconds": 9}, 7),
        ({"next_poll_after_seconds": None, "recommended_poll_interval_seconds": 9}, 9),
        ({"next_poll_after_seconds": 86400}, 30),
        ({"next_poll_after_seconds": 0}, 0.05),
        ({"next_poll_after_seconds": "soon"}, 2),
    ],
)
def test_hints_are_followed_within_bounds(fake, monkeypatch, hints, pause):
    """The pause that is asked of the clock is the hint, held to 0.05 to 30 seconds."""
    pauses = []
    monkeypatch.setattr("time.sleep", pauses.append)
    monkeypatch.setattr("time.monotonic", lambda: 1000.0)
    fake.faults.rewrite(lambda _: {"data": {"status": "running", **hints}}, on="poll")
    teaser(fake.client()).wait()
    assert pauses == [pytest.approx(pause)]


def test_a_wait_goes_on_until_the_result_is_ready(fake, sume):
    """`completed` alone is not the end, and a job without its result is asked for it."""
    receipt = video(sume)
    fake.faults.rewrite(lambda reply: reply["data"].update(result_ready=False), on="*/status")
    for _ in range(2):
        fake.faults.rewrite(lambda r: r["data"]["job"].update(result=None), on=f"*/{receipt.id}")
    fake.faults.error("job_not_completed", on="*/result")
    assert len(receipt.wait().artifacts) == 2
    assert fake.faults.pending == 0


def test_a_poster_is_known_without_its_stage(fake, sume):
    """It comes last, wherever Sume lists it."""

    def unmark(reply):
        result = reply["data"]["job"]["result"]
        result.pop("poster_url", None)
        result["artifacts"].reverse()
        result["artifacts"][0].update(stage=None, url="https://media.example.test/frame.jpg")

    receipt = video(sume)
    fake.faults.rewrite(unmark, on=f"*/{receipt.id}")
    found = [(artifact.type, artifact.is_poster) for artifact in receipt.wait().artifacts]
    assert found == [("video", False), ("image", True)]


def test_sumes_recorded_job_is_read(fake, sume, shared_data):
    """Its receipt, files and cost are read as the fake's are."""

    def recorded(name):
        return json.loads((shared_data / f"recorded/{name}.json").read_bytes())

    real = video(sume, take=1)
    fake.faults.rewrite(lambda _: recorded("job_get_completed_200"), on=f"*/{real.id}")
    result = sume.resume(real.id).wait()
    assert (result.cost_usd, result.output.size_bytes) == (Decimal("0.99"), 535701)
    assert result.poster.url.endswith("poster-00.jpg")
    fake.faults.rewrite(lambda _: recorded("submit_remix_restyle_202"))
    assert video(sume).id == result.raw["id"]


@pytest.mark.parametrize("order", [teaser, video])
def test_another_client_resumes_from_json(fake, connect, order):
    """As a dict or as its text."""
    receipt = order(connect())
    saved = json.dumps(receipt.to_dict())
    for form in (json.loads(saved), f"\ufeff{saved}\r\n"):
        resumed = connect().resume(form)
        assert resumed.to_dict() == receipt.to_dict()
        assert resumed.wait().id == receipt.id


def test_a_jobs_id_is_enough(fake, sume):
    """Its claim is settled too."""
    receipt = video(sume, business_id="order")
    assert sume.resume(receipt.id).wait().idempotency_key == receipt.idempotency_key
    assert sume.ledger.spend("order").settled_usd == Decimal("0.80")


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("", "job's id"),
        ({}, "job's id"),
        ("{broken", "job's id"),
        ({"id": "a", "version": 2}, "Upgrade"),
    ],
)
def test_a_value_that_is_no_receipt_cannot_be_resumed(sume, saved, cause):
    """It is refused at once."""
    with pytest.raises(InputError, match=cause):
        sume.resume(saved)


def test_a_status_url_that_is_not_https_is_not_followed(fake, sume):
    """The wait says why, and sends nothing."""
    fake.faults.rewrite(lambda _: {"id": "a", "status_url": "http://x.test/a"})
    with pytest.raises(SumeError, match="not https"):
        teaser(sume).wait()
    assert len(fake.requests) == 1


def test_only_a_queued_job_is_cancelled(fake, sume):
    """Only a queued job can be cancelled, which frees its budget."""
    fake.hold(at="queued")
    queued = video(sume, business_id="order")
    assert queued.cancel() is queued.cancel() is True
    assert sume.ledger.spend("order").total_usd == 0
    with pytest.raises(JobFailedError, match="canceled"):
        queued.wait()
    fake.hold(at="processing")
    assert video(sume).cancel() is teaser(sume).cancel() is False
    fake.faults.rewrite(lambda _: {"data": {"canceled": False}}, on="*/cancel")
    assert queued.cancel() is False


def test_an_expired_job_has_failed_and_holds_no_money(fake, sume):
    fake.expire_next_job()
    with pytest.raises(JobFailedError, match="expired") as caught:
        video(sume).wait()
    assert (caught.value.status, caught.value.reason) == ("failed", "expired")
    assert sume.ledger.find(caught.value.idempotency_key).cost_usd == 0
