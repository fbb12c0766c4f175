"""What a task queue needs: one look at a job, and results and errors that travel as JSON."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest

import sume_client
from sume_client import (
    AmbiguousRepeatError,
    BudgetExceededError,
    InputError,
    JobFailedError,
    NotFoundError,
    RateLimitError,
    Result,
    SpendCapError,
    SumeError,
)
from tests.support.orders import teaser, video

ERRORS = [getattr(sume_client, name) for name in sume_client.__all__ if name.endswith("Error")]


def as_json(value):
    return json.loads(json.dumps(value, allow_nan=False))


def test_a_poll_looks_once_and_records_the_cost_at_the_end(fake, sume):
    fake.job_polls = 2
    fake.bill_next_job("0.61")
    receipt = video(sume)
    before = len(fake.requests)
    assert [receipt.poll(), receipt.poll()] == [None, None]
    assert len(fake.requests) == before + 2
    assert receipt.poll().output.type == "video"
    assert sume.ledger.find(receipt.idempotency_key).cost_usd == Decimal("0.61")


def test_a_poll_of_a_failed_job_raises(fake, sume):
    fake.job_polls = 0
    fake.fail_next_job()
    receipt = video(sume)
    with pytest.raises(JobFailedError) as caught:
        receipt.poll()
    assert (caught.value.job_id, caught.value.retryable) == (receipt.id, False)


def test_a_poll_that_learns_nothing_does_not_say_that_the_job_runs(fake, sume):
    receipt = video(sume)
    fake.faults.error("rate_limited", retry_after=3600, on="poll")
    with pytest.raises(RateLimitError) as caught:
        receipt.poll()
    error = caught.value
    assert (error.retryable, error.retry_after, error.job_id) == (True, 3600, receipt.id)
    with pytest.raises(NotFoundError):
        sume.resume("job_unknown").poll()


def test_a_poll_retries_like_any_other_read(fake, sume):
    fake.job_polls = 0
    receipt = video(sume)
    fake.faults.error("overloaded", retry_after=0, on="poll")
    assert receipt.poll().status == "completed"


@pytest.mark.parametrize("order", [video, teaser])
def test_a_result_travels_as_json(sume, order):
    result = order(sume).wait()
    saved = as_json(result.to_dict())
    restored = Result.from_dict(saved)
    assert (restored, restored.raw, restored.output.raw) == (result, result.raw, result.output.raw)
    assert sume.resume(saved).poll() == result


def test_the_first_format_of_a_result_opens():
    saved = {
        "version": 1,
        "id": "job_1",
        "status": "completed",
        "artifacts": [{"url": "https://media.test/a.mp4", "type": "video", "is_poster": False}],
        "cost_usd": "0.61",
        "idempotency_key": None,
        "status_url": None,
        "raw": {},
    }
    result = Result.from_dict(saved)
    assert (result.cost_usd, result.output.type) == (Decimal("0.61"), "video")
    with pytest.raises(InputError, match="Upgrade"):
        Result.from_dict(saved | {"version": 2})
    for wrong in None, "job_1", {"version": 1, "id": "job_1"}, saved | {"cost_usd": "free"}:
        with pytest.raises(InputError, match=r"result\.to_dict"):
            Result.from_dict(wrong)


@pytest.fixture(scope="module")
def through_celery():
    """Stores an error in a JSON result backend, and reads it as the task's caller does."""
    celery = pytest.importorskip("celery")
    app = celery.Celery(backend="cache+memory://", set_as_current=False)

    def carry(error):
        task = celery.uuid()
        app.backend.mark_as_failure(task, error)
        return app.AsyncResult(task).result

    return carry


@pytest.mark.parametrize("kind", ERRORS)
def test_every_error_comes_back_from_celery_as_itself(through_celery, kind):
    error = kind("What to do.", idempotency_key="key", job_id="job_1")
    error.retryable, error.retry_after = not error.retryable, 1.5
    restored = through_celery(error)
    assert (type(restored), str(restored), vars(restored)) == (kind, "What to do.", vars(error))


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (RateLimitError, {"status_code": 429, "code": "rate_limited", "details": {"a": [1]}}),
        (JobFailedError, {"status": "canceled", "code": "c", "reason": "r"}),
        (SpendCapError, {"estimate_usd": Decimal("0.10")}),
        (AmbiguousRepeatError, {"fields": ("metadata",)}),
        (BudgetExceededError, {"needed_usd": Decimal(2), "remaining_usd": Decimal(0)}),
        (BudgetExceededError, {"resets_at": datetime(2026, 1, 1, tzinfo=UTC)}),
        (BudgetExceededError, {"resets_at": None}),
    ],
)
def test_the_fields_of_an_error_keep_their_types_in_celery(through_celery, kind, fields):
    error = kind("What to do.")
    vars(error).update(fields)
    assert vars(through_celery(error)) == vars(error)


def test_temporal_carries_the_fields_as_details():
    converter = pytest.importorskip("temporalio.converter").DataConverter.default
    from temporalio.api.failure.v1 import Failure
    from temporalio.exceptions import ApplicationError

    error, failure = RateLimitError("Wait.", status_code=429, code="rate_limited"), Failure()
    raised = ApplicationError(*error.args, non_retryable=not error.retryable)
    converter.failure_converter.to_failure(raised, converter.payload_converter, failure)
    seen = converter.failure_converter.from_failure(failure, converter.payload_converter)
    assert (seen.message, seen.non_retryable, seen.details[0]) == ("Wait.", False, vars(error))


def test_an_error_can_be_reworded_through_its_args():
    error = SumeError("Old.", job_id="job_1")
    error.args = ("New.", *error.args[1:])
    assert (str(error), repr(error), error.job_id) == ("New.", "SumeError('New.')", "job_1")


def test_which_errors_are_retryable_unless_their_cause_says_otherwise():
    assert {kind.__name__ for kind in ERRORS if kind("What to do.").retryable} == {
        "APIConnectionError",
        "QueueFullError",
        "RateLimitError",
        "ReplyLostError",
        "ServerError",
        "WaitTimeoutError",
    }
