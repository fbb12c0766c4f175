"""Fields that are sent, but do not make a call a new purchase."""

import pytest

from sume_client import (
    IdempotencyConflictError,
    InputError,
    InsufficientFundsError,
    JobFailedError,
    OutcomeUnknownError,
)
from tests.support.orders import teaser, video

IGNORE = {"ignore_in_key": {"webhook_url", "metadata", "project_id"}}
VARIANTS = [
    {"webhook_url": "https://shop.test/a", "project_id": "a"},
    {"webhook_url": "https://shop.test/b", "project_id": "b"},
    {"webhook_url": "https://shop.test/b", "metadata": {"deploy": 2}},
    {"metadata": {"deploy": 3}},
    {},
]


@pytest.mark.parametrize("ledger", ["kept", "empty each time"])
def test_c29_one_order_with_five_values(fake, connect, ledger):
    """From an empty ledger, Sume's conflict names the job."""
    sume = connect(**IGNORE)
    clients = [sume if ledger == "kept" else connect(**IGNORE) for _ in VARIANTS]
    receipts = [video(client, **fields) for client, fields in zip(clients, VARIANTS, strict=True)]
    [charge] = fake.charges
    assert [receipt.wait().id for receipt in receipts] == [charge.id] * 5
    assert [receipt.idempotency_hit for receipt in receipts] == [False, True, True, True, True]
    assert fake.submits[0].json["webhook_url"] == "https://shop.test/a"


def test_other_fields_still_count(fake, connect):
    """And so does a nested field of the same name."""
    sume = connect(**IGNORE)
    for fields in ({}, {"prompt": "A mug"}, {"model_params": {"metadata": 1}}):
        video(sume, **VARIANTS[0], **fields)
    assert len(fake.charges) == 3


def test_a_lost_reply_is_retried_with_another_value(fake, connect):
    """The order is counted once."""
    sume = connect(**IGNORE, max_retries=0)
    fake.faults.drop()
    with pytest.raises(OutcomeUnknownError):
        video(sume, **VARIANTS[0], business_id="order")
    assert video(sume, **VARIANTS[1], business_id="order").id == fake.charges[0].id
    assert sume.ledger.spend("order").total_usd == fake.charges[0].usd


@pytest.mark.parametrize("reply_was_lost", [False, True])
def test_a_claim_from_before_the_option_is_found(fake, connect, durable_ledger, reply_was_lost):
    """By the same values first. After that, any value finds it, and it counts once."""
    before = connect(ledger=durable_ledger, max_retries=0)
    if reply_was_lost:
        fake.faults.drop()
        with pytest.raises(OutcomeUnknownError):
            video(before, **VARIANTS[0], business_id="order")
    else:
        video(before, **VARIANTS[0], business_id="order")
    sume = connect(ledger=durable_ledger, **IGNORE)
    receipts = [video(sume, **fields, business_id="order") for fields in VARIANTS]
    [charge] = fake.charges
    assert receipts[-1].wait().id == charge.id
    spend = sume.ledger.spend("order")
    assert (spend.total_usd, spend.settled_usd) == (charge.usd, charge.usd)


def test_two_earlier_orders_that_differ_only_in_those_fields(fake, connect, sqlite_ledger):
    """Each still gets its own job."""
    before, after = connect(ledger=sqlite_ledger), connect(ledger=sqlite_ledger, **IGNORE)
    ids = [video(before, **fields).id for fields in VARIANTS[:2]]
    assert [video(after, **fields).id for fields in VARIANTS[:2]] == ids


def test_a_second_key_learns_that_its_job_failed(fake, connect, sqlite_ledger):
    """A batch needs that to find its retry. The first key's money is freed too."""
    fake.fail_next_job()
    video(connect(ledger=sqlite_ledger), **VARIANTS[0])
    sume = connect(ledger=sqlite_ledger, **IGNORE)
    video(sume, **VARIANTS[0])
    with pytest.raises(JobFailedError):
        video(sume, **VARIANTS[1]).wait()
    assert [(c.job_status, c.reserved_usd) for c in sume.ledger.claims()] == [("failed", 0)] * 2


def test_another_value_after_a_top_up(fake, connect):
    """Sume's conflict is with the 402 that it stored, so the order moves to its next key."""
    fake.top_up(-fake.balance())
    sume = connect(**IGNORE)
    with pytest.raises(InsufficientFundsError):
        video(sume, **VARIANTS[0])
    fake.top_up(10)
    assert {video(sume, **fields).id for fields in VARIANTS[1:]} == {fake.charges[0].id}
    assert len(fake.charges) == 1


def test_an_old_refusal_does_not_explain_a_conflict_after_a_lost_reply(fake, connect):
    """Sume did not store the 402, and the lost send was bought."""
    fake.refusal_keeps_key, fake.conflict_names = False, "nothing"
    fake.top_up(-fake.balance())
    sume = connect(**IGNORE, max_retries=0)
    with pytest.raises(InsufficientFundsError):
        video(sume, **VARIANTS[0])
    fake.top_up(10)
    fake.faults.drop()
    with pytest.raises(OutcomeUnknownError):
        video(sume, **VARIANTS[0])
    assert [video(sume, **VARIANTS[1]).id] == [charge.id for charge in fake.charges]


def test_a_conflict_that_names_no_job(fake, connect):
    """The order was made before. A job is found in the job list, and a run needs an operator."""
    fake.conflict_names = "nothing"
    first = video(connect(**IGNORE), **VARIANTS[0])
    assert video(connect(**IGNORE), **VARIANTS[1]).id == first.id
    teaser(connect())
    sume = connect(**IGNORE)
    with pytest.raises(OutcomeUnknownError):
        teaser(sume, extra_body=VARIANTS[3])
    assert (len(fake.charges), len(sume.ledger.claims(state="open"))) == (2, 1)


def test_a_conflict_under_your_own_key_is_still_an_error(fake, connect):
    """That key may belong to any request."""
    video(connect(), idempotency_key="mine", prompt="A mug")
    with pytest.raises(IdempotencyConflictError):
        video(connect(**IGNORE), idempotency_key="mine", **VARIANTS[0])


def test_a_call_without_those_fields_keeps_its_key(connect):
    """So turning the option on changes nothing for it."""
    assert teaser(connect(**IGNORE)).idempotency_key == teaser(connect()).idempotency_key


@pytest.mark.parametrize("names", ["webhook_url", 7, [""], [None], ["generation_spend_cap_usd"]])
def test_what_is_no_set_of_names_is_refused(connect, names):
    """One string would be read as its letters, and an ignored cap could pass the budget."""
    with pytest.raises(InputError, match="ignore_in_key"):
        connect(ignore_in_key=names)
