"""Finding claims, and the small records that other features keep, on all four stores."""

import asyncio
import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta

import pytest

from sume_client import Budget, Claim, InputError, LedgerError
from sume_client.overrides.ledger import documents, reader
from tests.ledger import raw
from tests.support.orders import teaser, video


@pytest.fixture
def sume(fake, any_ledger):
    with fake.client(ledger=any_ledger) as sume:
        yield sume


@pytest.fixture
def ledger(sume):
    return sume._session.ledger


def wanted(key, **fields):
    facts = {"digest": key, "route": "POST /", "take": "0", "fingerprint": "", "business_id": None}
    return Claim(key=key, sent_key=key, **{**facts, "hold_micros": 1, **fields})


def open_claim(ledger, claim):
    return ledger.claim([claim.key], claim.business_id, (), "me", lambda _: (claim, claim))


def test_claims_are_filtered_by_tag_time_state_and_business_id(sume, set_clock):
    """They combine, `since` is included, `until` is not, and a claim keeps its model and tags."""
    for day, tenant in (1, "acme"), (2, "bolt"), (3, "acme"), (4, "acme"):
        set_clock(datetime(2100, 11, day, tzinfo=UTC))
        view = sume.with_options(tags={"tenant": tenant, "service": "shop"})
        video(view, take=day, business_id=day % 2).wait()

    def days(**filters):
        return [int(claim.take) for claim in sume.ledger.iter_claims(**filters)]

    assert days(tags={"service": "shop", "tenant": " acme"}) == [1, 3, 4]
    assert days(since=date(2100, 11, 2), until=datetime(2100, 11, 4)) == [2, 3]
    assert days(tags={"tenant": "acme"}, business_id=1, since=date(2100, 11, 2)) == [3]
    assert days(since=datetime.min, until=datetime.max, state="accepted") == [1, 2, 3, 4]
    assert days(state="open") == days(tags={"tenant": "nobody"}) == []
    [claim] = sume.ledger.claims(tags={"tenant": "bolt"})
    assert (claim.model, claim.settled_at) == ("kling-4", claim.created_at)


@pytest.mark.parametrize("filters", [{"since": "2100-11-01"}, {"until": True}, {"tags": "a=b"}])
def test_a_bad_filter_fails_at_once(fake, filters):
    """The error does not wait for the first item."""
    with pytest.raises(InputError, match=f"{next(iter(filters))} must be"):
        fake.client().ledger.iter_claims(**filters)


def test_pages_lose_and_repeat_nothing(ledger, set_clock):
    """Not even among claims made in the same microsecond, whichever index is followed."""
    set_clock(datetime(2100, 1, 1, tzinfo=UTC))
    for n in range(12):
        claim = wanted(f"key-{n:02}", tags={"a": str(n < 8), "b": str(n > 2)})
        claim.created_at = ledger.now()
        ledger.accept(claim, f"job_{n}", "{}")
    pages = ledger.pages_of_claims(reader.ClaimFilter(tags={"a": "True", "b": "True"}), 2)
    keys = [claim.key for page in pages for claim in page]
    assert keys == [f"key-{n:02}" for n in range(3, 8)]


async def test_async_iteration_reads_as_it_goes(fake):
    """A claim that is made during the loop is found in a later page."""
    async with fake.async_client() as sume:
        for n in range(reader.PAGE_SIZE):
            sume._session.ledger.accept(wanted(str(n)), f"job_{n}", "{}")
        claims = sume.ledger.iter_claims()
        await anext(claims)
        receipt = await teaser(sume)
        assert [claim.job_id async for claim in claims][reader.PAGE_SIZE - 1 :] == [receipt.id]


async def test_other_tasks_run_while_a_ledger_in_memory_is_pruned(fake):
    async with fake.async_client(ledger="memory://") as sume:
        for n in range(60):
            sume._session.ledger.accept(wanted(str(n)), "", "{}")
        pruning = asyncio.create_task(sume.ledger.prune(timedelta(0)))
        await asyncio.sleep(0)
        assert not pruning.done()
        assert len(await pruning) == 60


def test_an_adopted_job_counts_once_even_past_the_limit(ledger):
    """Eight keys adopt it at once, twice each."""
    budget = Budget("small", 1)

    def adopt(number):
        claim = wanted(f"key-{number % 8}", business_id="a", budget_periods=["all/small"])
        claim.hold_micros = 2_000_000
        return ledger.accept(claim, "job_1", "{}", is_adopted=True).claim.job_id

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(adopt, range(16))) == {"job_1"}
    assert ledger.spend(budget).total_usd == ledger.spend("a").total_usd == 2
    assert ledger.accept(wanted("key-0"), "job_2", "{}", is_adopted=True).claim.job_id == "job_1"


def test_a_late_receipt_does_not_undo_a_settlement(ledger):
    """A webhook can adopt and settle the claim before the submit returns."""
    claim = open_claim(ledger, wanted("k", business_id="a"))
    ledger.accept(claim, "job_1", "{}")
    ledger.settle("k", "job_1", "completed", 1_000_000)
    ledger.accept(claim, "job_1", "{}")
    ledger.end_send(claim, "me", had_no_effect=True)
    assert ledger.find_by_job("job_1").cost_usd == ledger.spend("a").total_usd == 1


def test_documents_change_atomically(ledger, monkeypatch):
    """No increment is lost, and each kind is listed apart."""
    monkeypatch.setattr(documents, "PAGE_SIZE", 1)
    names = ["주문\x00", "x" * 5000]

    def increment(update):
        for name in names:
            update.written[name] = {"n": update.found.get(name, {"n": 0})["n"] + 1}

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: ledger.update_documents("count", names, increment), range(12)))
    assert dict(ledger.iter_documents("count")) == {name: {"n": 12} for name in names}
    ledger.update_documents("count", names, lambda update: update.written.update({names[0]: None}))
    assert ledger.get_documents("count", names).keys() == {names[1]}
    assert list(ledger.iter_documents("other")) == []


def test_prune_takes_documents_with_their_claims(sume, ledger):
    """A document stays while one of its claims does, or if it names no claims."""
    gone = [teaser(sume, take=take).wait().idempotency_key for take in range(30)]
    open_claim(ledger, wanted("open"))
    written = {"a": {"claim_keys": gone}, "b": {"claim_keys": [*gone, "open"]}, "c": {}}
    ledger.update_documents("list", written, lambda update: update.written.update(written))
    assert [claim.key for claim in sume.ledger.prune(timedelta(0))] == gone
    assert sorted(name for name, _ in ledger.iter_documents("list")) == ["b", "c"]
    assert sume.ledger.find(gone[0]) is None


def test_a_new_call_and_a_repeat_take_few_round_trips(fake, proxy):
    """A router call under three budgets takes five, and its repeat takes one."""
    budgets = [Budget("day", 9, per="day"), Budget("month", 9, per="month")]
    with fake.client(ledger=proxy.url, budget_usd=5, budgets=budgets, tags={"a": "b"}) as sume:
        video(sume, business_id="first")
        counts = [proxy.round_trips]
        for _ in range(2):
            video(sume, business_id="second")
            counts.append(proxy.round_trips)
    assert (counts[1] - counts[0], counts[2] - counts[1]) == (5, 1)


def test_unknown_fields_survive_a_rewrite(fake, connect, durable_ledger):
    """A later release may add fields to any record."""
    sume = connect(ledger=durable_ledger)
    receipt = video(sume, business_id="a")
    sume.upload(b"cup", filename="cup.png")
    for name, text in raw.records(durable_ledger).items():
        raw.overwrite(durable_ledger, name, json.dumps({**json.loads(text), "later": [1]}))
    before = {n: text for n, text in raw.records(durable_ledger).items() if "/scope/" not in n}
    assert video(sume, business_id="a").wait().id == receipt.id
    sume.ledger.set_budget("a", 5)
    sume.upload(b"cup", filename="cup.png", refresh=True)
    after = raw.records(durable_ledger)
    assert [(after[n] != before[n], json.loads(after[n])["later"]) for n in before] == [
        (1, [1])
    ] * 3


@pytest.mark.parametrize("text", ["{", "[]", '{"key": "a"}'])
def test_a_damaged_record_stops_its_call(fake, sqlite_ledger, text):
    """It is not taken for a missing one."""
    with fake.client(ledger=sqlite_ledger) as sume:
        teaser(sume)
        [name] = [name for name in raw.records(sqlite_ledger) if "/claim/" in name]
        raw.overwrite(sqlite_ledger, name, text)
        with pytest.raises(LedgerError, match="damaged"):
            teaser(sume)
    assert len(fake.submits) == 1


def test_the_ledger_is_shared_by_copies_and_refuses_pickling(fake):
    """The error says what to do instead."""
    for ledger in fake.client().ledger, fake.async_client().ledger:
        assert copy.deepcopy(ledger) is copy.copy(ledger) is ledger
        with pytest.raises(InputError, match="same ledger URL"):
            pickle.dumps(ledger)
