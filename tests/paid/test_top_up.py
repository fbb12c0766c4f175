"""A key is left behind only on evidence that Sume holds a stale refusal against it."""

import pytest

from sume_client import InsufficientFundsError, SpendLimitError
from tests.support.orders import teaser, video


@pytest.fixture(autouse=True)
def _no_money(fake):
    fake.top_up(-fake.balance())


def refused(sume, error=InsufficientFundsError, **arguments):
    with pytest.raises(error, match="take=") as caught:
        teaser(sume, **arguments)
    return caught.value


def keys(fake):
    return [submit.idempotency_key for submit in fake.submits]


def test_a_stuck_key_is_resent_before_it_is_left(fake, sume):
    """The next key is the first with a number, and its record is found by either."""
    first = refused(sume).idempotency_key
    fake.top_up(2)
    receipt = teaser(sume)
    assert keys(fake) == [first, first, first, f"{first}.1"]
    assert sume.ledger.find(first) == sume.ledger.find(receipt.idempotency_key)
    assert receipt.wait().cost_usd == sume.ledger.find(first).cost_usd == 2


def test_a_top_up_that_is_too_small_uses_no_key(fake, sume):
    """The refusal is still true."""
    refused(sume)
    fake.top_up(1.99)
    refused(sume)
    assert len(set(keys(fake))) == 1


def test_a_top_up_just_after_a_fresh_refusal(fake, connect):
    """The resend buys it under the first key, where a worker with an empty ledger looks."""
    fake.refusal_keeps_key = False
    fake.faults.call(lambda _: fake.top_up(10))
    assert teaser(connect()).id == teaser(connect()).id
    assert (len(set(keys(fake))), len(fake.charges)) == (1, 1)


def test_money_that_goes_again_before_the_resend(fake, sume):
    """The second refusal is fresh, so the key is kept."""
    fake.refusal_keeps_key = False
    fake.faults.call(lambda _: fake.top_up(10)).call(lambda _: fake.top_up(-10), when="before")
    refused(sume)
    assert (len(fake.submits), len(set(keys(fake)))) == (2, 1)


def test_an_own_key_is_never_left(fake, sume):
    """The error says what to do instead."""
    refused(sume, idempotency_key="mine")
    fake.top_up(10)
    assert "idempotency_key=" in str(refused(sume, idempotency_key="mine"))
    assert set(keys(fake)) == {"mine"}


@pytest.mark.parametrize(
    "blind",
    [
        lambda faults: faults.error("insufficient_credits"),
        lambda faults: faults.error("insufficient_scope", on="/v1/open/balance"),
        lambda faults: faults.rewrite(lambda _: {"data": {}}, on="/v1/open/balance"),
    ],
)
def test_no_evidence_no_new_key(fake, sume, blind):
    """Without the amount or the balance, only a take goes on."""
    refused(sume)
    fake.top_up(10)
    blind(fake.faults)
    refused(sume)
    assert (len(set(keys(fake))), fake.charges) == (1, [])
    assert teaser(sume, take=1).id == fake.charges[0].id


def test_the_sequence_of_keys_ends(fake, sume):
    """A Sume that refuses whatever its balance says is not asked for ever."""
    fake.top_up(10)
    fake.faults.error("insufficient_funds", details={"required_usd": "2.00"}, rate=1)
    refused(sume)
    assert (len(set(keys(fake))), len(fake.submits)) == (8, 16)


@pytest.mark.parametrize(
    ("resets_at", "is_stale"),
    [
        ("2020-01-01T00:00:00.000Z", True),
        ("2999-01-01T00:00:00Z", False),
        ("soon", False),
        (None, False),
    ],
)
def test_a_spend_limit_is_stale_once_it_has_reset(fake, sume, resets_at, is_stale):
    """`resets_at` is the evidence."""
    fake.top_up(10)
    fake.faults.error("api_key_spend_limit_exceeded", details={"resets_at": resets_at}, times=2)
    if is_stale:
        assert video(sume).idempotency_key.endswith(".1")
    else:
        refused(sume, SpendLimitError)
    assert len(fake.charges) == is_stale
