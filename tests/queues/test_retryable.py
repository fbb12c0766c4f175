"""A queue gives an order up at the first error that is not retryable."""

from datetime import timedelta

import pytest

from sume_client import OutcomeUnknownError
from tests.support.orders import teaser, video


def lose_the_reply(fake, connect, order):
    """Return a client for which it is too late to resend."""
    sume = connect(key_retention=timedelta(0), max_retries=0)
    fake.faults.drop()
    with pytest.raises(OutcomeUnknownError):
        order(sume)
    return sume


def test_a_job_list_that_cannot_be_read_now_is_worth_a_retry(fake, connect):
    sume = lose_the_reply(fake, connect, video)
    fake.faults.error("overloaded", retry_after=7, on="GET /v1/jobs")
    with pytest.raises(OutcomeUnknownError) as caught:
        video(sume)
    assert (caught.value.retryable, caught.value.retry_after) == (True, 7)
    assert [video(sume).id] == [charge.id for charge in fake.charges]


def test_a_purchase_that_only_an_operator_can_find_is_not(fake, connect):
    sume = lose_the_reply(fake, connect, teaser)
    with pytest.raises(OutcomeUnknownError) as caught:
        teaser(sume)
    assert not caught.value.retryable
