"""One suite for all four stores."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal

import pytest

from sume_client import (
    BadRequestError,
    BudgetExceededError,
    IdempotencyConflictError,
    InputError,
    ReplyLostError,
)
from tests.support.orders import teaser, video

AWKWARD = 'Zoë\'s 100% "order" */?[a]_\\ 🎬'


@pytest.fixture
def sume(connect, any_ledger):
    return connect(ledger=any_ledger, max_retries=0, budget_usd=5)


def test_a_repeat_is_answered_with_no_request(fake, sume):
    """It is the same receipt, after Sume has forgotten the key, and it counts once."""
    first = video(sume, business_id=AWKWARD, prompt="\x00 🎬")
    fake.forget_keys()
    before = len(fake.requests)
    again = video(sume, business_id=AWKWARD, prompt="\x00 🎬")
    assert again.to_dict() == {**first.to_dict(), "idempotency_hit": True}
    assert len(fake.requests) == before
    assert sume.ledger.spend(AWKWARD).total_usd == Decimal("0.80")


def test_each_state_holds_what_it_should(fake, sume):
    """Open and accepted claims reserve, and a refused one does not."""
    fake.faults.drop().error("invalid_request")
    with pytest.raises(ReplyLostError):
        teaser(sume, business_id="a")
    with pytest.raises(BadRequestError):
        teaser(sume, business_id="a", take=1)
    receipt = teaser(sume, business_id="b")
    found = [(c.business_id, c.state, c.reserved_usd) for c in sume.ledger.claims()]
    assert found == [("a", "open", 2), ("a", "refused", 0), ("b", "accepted", 2)]
    assert [c.take for c in sume.ledger.claims(state="refused", business_id="a")] == ["1"]
    assert sume.ledger.find(receipt.id) == sume.ledger.find(receipt.idempotency_key) is not None
    with pytest.raises(InputError, match="open, accepted, refused"):
        sume.ledger.claims(state="pending")


def test_an_own_key_is_bound_to_its_request(fake, sume):
    """Unless that request was refused."""
    fake.faults.error("invalid_request")
    with pytest.raises(BadRequestError):
        teaser(sume, business_id="a", idempotency_key="my key")
    teaser(sume, business_id="b", idempotency_key="my key")
    with pytest.raises(IdempotencyConflictError):
        teaser(sume, business_id="a", idempotency_key="my key")
    assert [(spend.business_id, spend.total_usd) for spend in sume.ledger.spends()] == [
        ("a", 0),
        ("b", 2),
    ]


def test_a_budget_of_its_own(fake, sume):
    """It overrules the client's, for one business id, until it is taken away."""
    sume.ledger.set_budget("a", 1)
    with pytest.raises(BudgetExceededError):
        teaser(sume, business_id="a")
    teaser(sume, business_id="b")
    sume.ledger.set_budget("a", None)
    teaser(sume, business_id="a")
    assert sume.ledger.spend("a").remaining_usd == 3


def test_a_full_budget_settles_what_has_finished(fake, sume):
    """Each job is asked about until it is settled, and no more."""
    fake.run_cost_usd = 1
    for take in range(4):
        teaser(sume, business_id=AWKWARD, take=take)
    with pytest.raises(BudgetExceededError):
        teaser(sume, business_id=AWKWARD, take=4)
    assert sume.ledger.spend(AWKWARD).settled_usd == 4
    assert sum(request.kind == "poll" for request in fake.requests) == 4


def test_threads_share_a_client(fake, sume):
    """Sixteen want four things."""

    def work(number):
        return video(sume, business_id="a", take=number % 4).id

    with ThreadPoolExecutor(16) as threads:
        ids = set(threads.map(work, range(16)))
    assert len(ids) == len(fake.submits) == 4
    assert sume.ledger.spend("a").total_usd == Decimal("3.20")


def test_an_upload_is_remembered_until_it_is_refreshed(fake, sume):
    """Then the new URL is."""
    urls = [sume.upload(b"cup", filename="cup.png", refresh=step == 2) for step in range(4)]
    first, second = (upload.public_url for upload in fake.uploads)
    assert urls == [first, first, second, second]


def test_prune_forgets_only_closed_claims(fake, sume):
    """Open claims, uploads and what was spent all stay."""
    url = sume.upload(b"cup", filename="cup.png")
    video(sume, business_id="a").wait()
    video(sume, business_id="a", take=1)
    fake.faults.drop()
    with pytest.raises(ReplyLostError):
        teaser(sume, business_id="a")
    assert sume.ledger.prune(timedelta(hours=1)) == []
    assert len(sume.ledger.prune(timedelta(0), dry_run=True)) == 2
    assert len(sume.ledger.prune(timedelta(0))) == 2
    assert [claim.state for claim in sume.ledger.claims()] == ["open"]
    spend = sume.ledger.spend("a")
    assert (spend.settled_usd, spend.reserved_usd) == (Decimal("1.60"), 2)
    assert sume.upload(b"cup", filename="cup.png") == url


def test_records_outlive_a_closed_connection(fake, sume):
    """The client connects again."""
    first = teaser(sume, business_id="a")
    sume.close()
    assert (teaser(sume, business_id="a").id, len(fake.submits)) == (first.id, 1)
