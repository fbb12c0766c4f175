from datetime import timedelta
from decimal import Decimal, localcontext

import pytest

from sume_client import (
    BudgetExceededError,
    InputError,
    JobFailedError,
    ReplyLostError,
)
from tests.support.orders import teaser, video

ORDER = {"business_id": "order"}


def test_a_budget_needs_a_business_id(fake, connect):
    """Or a call could pass it by leaving the id out."""
    with pytest.raises(InputError, match="business_id"):
        teaser(connect(budget_usd=5))
    assert fake.requests == []


def test_the_cost_replaces_the_estimate(fake, sume):
    """Not the cap, and only once it is final."""
    fake.bill_next_job("0.55")
    fake.capture_polls = 5
    receipt = video(sume, generation_spend_cap_usd=9, **ORDER)
    assert receipt.wait().cost_usd is None
    assert sume.ledger.spend("order").reserved_usd == Decimal("0.80")
    while receipt.wait().cost_usd is None:
        pass
    spend = sume.ledger.spend("order")
    assert (spend.reserved_usd, spend.settled_usd) == (0, Decimal("0.55"))


def test_a_refund_frees_the_budget(fake, connect):
    """The failed job is still what the same call returns."""
    sume = connect(budget_usd=1)
    fake.fail_next_job()
    for _ in range(2):
        with pytest.raises(JobFailedError, match="only a new take="):
            video(sume, **ORDER).wait()
    assert sume.ledger.spend("order").remaining_usd == 1
    assert video(sume, take=1, **ORDER).wait().id == fake.charges[1].id


def test_what_has_finished_is_settled_before_a_refusal(fake, connect):
    """Nobody need have waited for it."""
    sume = connect(budget_usd=3)
    fake.run_cost_usd = 1
    fake.hold()
    teaser(sume, **ORDER)
    with pytest.raises(BudgetExceededError, match=r"needs \$2\.00, and order has \$1\.00 left"):
        teaser(sume, take=1, **ORDER)
    fake.release()
    teaser(sume, take=1, **ORDER)
    assert sume.ledger.spend("order").total_usd == 3


def test_an_old_open_claim_is_settled_too(fake, connect):
    """Its job is found in the list, and its refund makes room."""
    sume = connect(budget_usd=1, max_retries=0, key_retention=timedelta(0))
    fake.fail_next_job()
    fake.faults.drop()
    with pytest.raises(ReplyLostError):
        video(sume, **ORDER)
    video(sume, take=1, **ORDER)
    assert [claim.job_status for claim in sume.ledger.claims()] == ["failed", None]


def test_a_run_that_names_no_cost_keeps_its_cap(fake, sume):
    """Nothing is guessed."""
    fake.run_shape, fake.run_cost_usd = "bare", 1
    assert teaser(sume, **ORDER).wait().cost_usd is None
    assert sume.ledger.spend("order").total_usd == 2


def test_an_open_claim_is_not_priced_or_budgeted_again(fake, connect):
    """It has been paid for, for all we know."""
    sume = connect(max_retries=0)
    fake.faults.drop()
    with pytest.raises(ReplyLostError):
        video(sume, **ORDER)
    sume.ledger.set_budget("order", 0)
    assert video(sume, generation_spend_cap_usd=0.01, **ORDER).id == fake.charges[0].id


def test_money_is_exact(fake, connect):
    """Three tenths fit in 0.3, whatever the program's decimal context."""
    sume = connect(budget_usd=0.3)
    with localcontext(prec=1):
        for take in range(3):
            teaser(sume, generation_spend_cap_usd=0.1, take=take, **ORDER)
        assert str(sume.ledger.spend("order").total_usd) == "0.30"
    with pytest.raises(BudgetExceededError):
        teaser(sume, generation_spend_cap_usd=1e-9, **ORDER)
