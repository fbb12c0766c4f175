"""One suite for all four stores."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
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
from sume_client.overrides.ledger.store import index_id, time_prefix
from sume_client.overrides.ledger.urls import open_store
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


def test_a_business_ids_own_budget_comes_first(fake, sume):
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
    video(sume, business_id="a", take=1).wait()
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


def test_indexes_agree_with_the_records_through_every_change(any_ledger):
    """There are enough claims for SQLite to list some, and leave others for its readers."""
    dice, stored = random.Random(0), {}
    claims, still_open = index_id("s", "claims"), index_id("s", "state", "open")
    with closing(open_store(any_ledger)) as store:
        for step in range(150):
            name, state = f"s/claim/{dice.randrange(60)}", dice.choice(["open", "accepted", None])
            blank = dict.fromkeys(["job_id", "business_id", "cost_micros"])
            stored[name] = state and {**blank, "state": state, "created_at": step}
            change = {name: stored[name]}
            store.update([name], lambda transaction, new=change: transaction.written.update(new))
            kept = sorted(filter(None, stored.values()), key=lambda record: record["created_at"])
            opened = [record for record in kept if record["state"] == "open"]
            assert [row.record for row in store.page(still_open, 5)] == opened[:5]
            assert store.count(still_open) == len(opened)
            between = [record for record in kept if 20 <= record["created_at"] < 140]
            rows = store.page(claims, 20, time_prefix(20), time_prefix(140), newest_first=True)
            assert [row.record for row in rows] == between[::-1][:20]


def test_scopes_are_listed_and_other_kinds_are_kept(any_ledger):
    """A kind that the store does not know needs no fields."""
    written = {"a/scope/": {}, "b/scope/": {"more": 1}, "b/novelty/x": {"any": "thing"}}
    with closing(open_store(any_ledger)) as store:
        store.update(list(written), lambda transaction: transaction.written.update(written))
        listed = store.page(index_id("", "scopes"), 10)
        assert [row.name for row in listed] == ["a/scope/", "b/scope/"]
        assert store.get(list(written)) == written
