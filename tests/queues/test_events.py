"""What `on_event` is told, and that listening changes nothing."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal

import pytest

from sume_client import (
    AmbiguousRepeatError,
    BadRequestError,
    Budget,
    BudgetExceededError,
    InputError,
    JobFailedError,
    LedgerError,
    OutcomeUnknownError,
    ReplyLostError,
    SpendCapError,
)
from sume_client.testing import sign_webhook
from tests.support.orders import teaser, video
from tests.support.proxy import Proxy

PRICE = Decimal("0.80")
TEAM = Budget("team", 10, per="month")
HOOK = {"webhook_url": "https://shop.example/hook"}


class Events(list):
    def __call__(self, event):
        self.append(event)

    @property
    def types(self):
        return [event.type for event in self]

    @property
    def amounts(self):
        return [(event.type, event.usd) for event in self]


@pytest.fixture
def events():
    return Events()


@pytest.fixture
def sume(connect, events):
    return connect(on_event=events)


def totals(event):
    return {budget.name: (budget.total_usd, budget.limit_usd) for budget in event.budgets}


def deliver_webhook(fake, sume, job_id):
    body = fake.webhook_body(job_id)
    sume.handle_webhook(body, sign_webhook(body, fake.webhook_secret), fake.webhook_secret)


def test_a_purchase_its_repeat_and_its_cost_are_reported(fake, connect, events, any_ledger):
    sume = connect(on_event=events, ledger=any_ledger, budget_usd=3, tags={"tenant": "acme"})
    order = sume.with_options(business_id="order-1", budgets=[TEAM])
    video(order, business_id="order-0")
    events.clear()

    fake.bill_next_job("0.61")
    receipt = video(order)
    video(order).wait()
    video(order).wait()

    cost = Decimal("0.61")
    assert events.amounts == [
        ("bought", PRICE),
        ("repeated", 0),
        ("settled", cost),
        ("repeated", 0),
    ]
    assert [totals(event) for event in events] == [
        {"order-1": (usd, 3), "team": (PRICE + usd, 10)} for usd in (PRICE, PRICE, cost, cost)
    ]
    for event in events:
        assert (event.model, event.business_id, event.error) == ("kling-4", "order-1", None)
        assert (event.job_id, event.idempotency_key) == (receipt.id, receipt.idempotency_key)
        assert event.tags == {"tenant": "acme"} and isinstance(event.usd, Decimal)


def test_a_run_reserves_its_cap_and_settles_at_its_cost(fake, sume, events):
    fake.run_cost_usd = "0.50"
    teaser(sume).wait()
    assert events.amounts == [("bought", 2), ("settled", Decimal("0.50"))]
    assert [(event.model, event.budgets) for event in events] == [(None, ())] * 2


def test_a_failed_or_cancelled_job_settles_at_nothing(fake, sume, events):
    fake.fail_next_job()
    with pytest.raises(JobFailedError):
        video(sume, business_id="failed").wait()
    fake.hold("queued")
    assert video(sume, business_id="cancelled").cancel()
    assert events.amounts == [("bought", PRICE), ("settled", 0)] * 2
    assert [totals(event) for event in events[1::2]] == [
        {"failed": (0, None)},
        {"cancelled": (0, None)},
    ]


def test_a_refusal_has_its_error_and_the_price_that_did_not_fit(fake, sume, events):
    fake.hold()
    order = sume.with_options(business_id="order-1", budgets=[Budget("team", 1, per="day")])
    video(order)
    fake.faults.error("invalid_request")  # only the last call gets as far as Sume
    calls = [
        (BudgetExceededError, PRICE, {"prompt": "A mug"}),
        (SpendCapError, 2, {"model": "veo-3.1"}),
        (AmbiguousRepeatError, 0, {"metadata": {"customer": "other"}}),
        (BadRequestError, 0, {"model": "flux-2-pro"}),
    ]
    for kind, usd, arguments in calls:
        events.clear()
        with pytest.raises(kind) as caught:
            video(order, **arguments)
        assert events.amounts == [("refused", usd)]
        assert (events[0].error, events[0].job_id) == (caught.value, None)
        assert totals(events[0]) == {"order-1": (PRICE, None), "team": (PRICE, 1)}
    assert len(fake.charges) == 1


def test_a_ledger_that_cannot_be_opened_is_a_refusal_with_no_totals(connect, events, tmp_path):
    (tmp_path / "ledger.db").write_text("This is not a database. " * 100)
    sume = connect(on_event=events, ledger=f"sqlite:///{tmp_path}/ledger.db", budgets=[TEAM])
    with pytest.raises(LedgerError):
        video(sume)
    assert [(event.type, event.budgets) for event in events] == [("refused", ())]


def test_quotes_and_free_reads_are_not_events(sume, events):
    sume.quote(sume.video_router.generate, model="veo-3.1", generation_spend_cap_usd=1)
    sume.request("GET", "/v1/jobs")
    assert events == []


def test_a_batch_reports_each_entry(sume, events):
    entries = [{"prompt": "A cup"}, {"prompt": "A mug"}, {"prompt": "A jug", "model": "veo-3.1"}]
    for expected in ["bought"] * 2 + ["refused"] + ["settled"] * 2, ["refused"] + ["repeated"] * 2:
        events.clear()
        method = sume.video_router.generate
        list(sume.batch(method, entries, model="kling-4", generation_spend_cap_usd=1))
        assert sorted(events.types) == expected


# Each way in which a client can learn how a job ended.
LEARN = {
    "wait": lambda fake, sume, job_id: sume.resume(job_id).wait(),
    "poll": lambda fake, sume, job_id: sume.resume(job_id).poll(),
    "webhook": deliver_webhook,
    "reconcile": lambda fake, sume, job_id: sume.ledger.reconcile(),
}


@pytest.mark.parametrize("first", LEARN)
def test_only_the_client_that_records_a_cost_reports_it(fake, connect, sqlite_ledger, first):
    bought, learnt = Events(), Events()
    buyer = connect(on_event=bought, ledger=sqlite_ledger, budgets=[TEAM])
    other = connect(on_event=learnt, ledger=sqlite_ledger)
    job_id = video(buyer, **HOOK).id

    LEARN[first](fake, other, job_id)
    for learn in LEARN.values():
        learn(fake, buyer, job_id)
        learn(fake, other, job_id)

    assert (bought.types, learnt.amounts) == (["bought"], [("settled", PRICE)])
    assert totals(learnt[0]) == {"team": (PRICE, None)}  # the ledger stores no limit


def test_clients_that_learn_a_cost_at_once_report_it_once(
    fake, connect, events, durable_ledger, socket_options
):
    clients = [connect(on_event=events, ledger=durable_ledger, **socket_options) for _ in LEARN]
    job_id = video(clients[0], **HOOK).id
    # Each has seen an unsettled claim, and has read the job, before any records its cost.
    together = threading.Barrier(len(LEARN), timeout=120)
    fake.faults.call(lambda _: together.wait(), on=f"GET /v1/jobs/{job_id}", times=len(LEARN))
    with ThreadPoolExecutor(len(LEARN)) as pool:
        pairs = zip(LEARN.values(), clients, strict=True)
        for done in [pool.submit(learn, fake, sume, job_id) for learn, sume in pairs]:
            done.result()
    assert events.amounts == [("bought", PRICE), ("settled", PRICE)]


def test_a_cost_that_is_not_final_is_not_reported_yet(fake, sume, events):
    fake.capture_polls, fake.unpolled_seconds = 1000, 3600
    assert video(sume).wait().cost_usd is None
    assert events.types == ["bought"]
    fake.advance(7200)
    sume.ledger.reconcile()
    assert events.amounts == [("bought", PRICE), ("settled", PRICE)]


def test_a_reply_that_is_lost_and_fetched_again_is_one_purchase(fake, sume, events):
    fake.faults.drop()
    video(sume)
    assert (len(fake.submits), events.amounts) == (2, [("bought", PRICE)])


@pytest.mark.parametrize(
    "found_by", ["a resend", "the job list", "webhook", "reconcile", "resolve"]
)
def test_whoever_finds_the_job_of_a_lost_reply_reports_it_once(
    fake, connect, events, sqlite_ledger, found_by
):
    fake.faults.drop()
    with pytest.raises(ReplyLostError):
        video(connect(on_event=events, ledger=sqlite_ledger, max_retries=0), **HOOK)
    assert events == []  # it may have been bought, so it was not refused

    retention = timedelta(hours=found_by != "the job list")
    sume = connect(on_event=events, ledger=sqlite_ledger, key_retention=retention)
    (charge,) = fake.charges
    if found_by in LEARN:
        LEARN[found_by](fake, sume, charge.id)
    elif found_by == "resolve":
        sume.ledger.resolve(charge.idempotency_key, job_id=charge.id)
    else:
        video(sume, **HOOK)
    assert [(e.usd, e.job_id) for e in events if e.type != "settled"] == [(PRICE, charge.id)]

    video(sume, **HOOK).wait()
    assert sorted(events.types) == ["bought", "repeated", "settled"]


def test_a_call_in_doubt_is_never_called_refused(fake, connect, events):
    sume = connect(on_event=events, key_retention=timedelta(0))
    fake.faults.drop()
    for _ in range(2):
        with pytest.raises(OutcomeUnknownError):
            teaser(sume)
    assert events == []


def test_callers_that_race_for_one_purchase_report_it_once(fake, connect, events, durable_ledger):
    clients = [connect(on_event=events, ledger=durable_ledger) for _ in range(4)]
    with ThreadPoolExecutor(len(clients)) as pool:
        list(pool.map(video, clients))
    assert sorted(events.types) == ["bought", "repeated", "repeated", "repeated"]


def test_a_pruned_call_that_sume_answers_again_is_a_repeat(fake, sume, events):
    video(sume).wait()
    assert sume.ledger.prune(timedelta(0))
    video(sume).wait()
    assert events.amounts == [("bought", PRICE), ("settled", PRICE), ("repeated", 0)]


def test_a_listener_that_fails_is_logged_and_changes_nothing(fake, connect, caplog):
    def listener(event):
        event.tags["tenant"] = "changed"
        raise ZeroDivisionError(event.type)

    sume = connect(on_event=listener, tags={"tenant": "acme"})
    receipt = video(sume)
    assert video(sume).wait().id == receipt.id
    with pytest.raises(SpendCapError):
        video(sume, model="veo-3.1")

    logged = [str(record.exc_info[1]) for record in caplog.records if record.exc_info]
    assert logged == ["bought", "repeated", "settled", "refused"]
    (claim,) = sume.ledger.claims(state="accepted")
    assert (claim.cost_usd, claim.tags, len(fake.charges)) == (PRICE, {"tenant": "acme"}, 1)


async def test_an_async_listener_is_awaited_and_may_use_the_client(fake, sqlite_ledger, caplog):
    seen = []

    async def listener(event):
        seen.append((await sume.ledger.find(event.job_id)).cost_usd)
        raise ZeroDivisionError

    async with fake.async_client(on_event=listener, ledger=sqlite_ledger) as sume:
        await (await video(sume)).wait()
    assert seen == [None, PRICE]
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError] * 2


async def test_listeners_may_buy_during_a_burst(fake):
    """No call holds a turn that its listener's own call needs."""

    async def listener(event):
        if event.model is None:
            await video(sume, business_id=event.business_id)

    async with fake.async_client(on_event=listener) as sume, asyncio.timeout(120):
        await asyncio.gather(*(teaser(sume, business_id=n) for n in range(300)))
    assert len(fake.charges) == 600


def test_an_async_listener_is_refused_by_a_sync_client(fake):
    async def listener(event):
        pass

    with pytest.raises(InputError, match="AsyncSume"):
        fake.client(on_event=listener)


def test_a_listener_must_be_a_function(connect):
    with pytest.raises(InputError, match="on_event must be a function"):
        connect(on_event=[print])


@pytest.mark.parametrize("server", ["postgres", "redis"])
def test_only_a_listener_makes_the_client_read_the_totals(fake, request, server):
    def round_trips(**options):
        with (
            Proxy(request.getfixturevalue(server).url()) as proxy,
            fake.client(ledger=proxy.url, budgets=[TEAM], **options) as sume,
        ):
            video(sume, business_id="opens the connection").wait()
            counts = [proxy.round_trips]
            for _ in "new", "repeat":
                video(sume, business_id="order-1")
                counts.append(proxy.round_trips)
        return counts[1] - counts[0], counts[2] - counts[1]

    new, repeat = round_trips()
    assert new <= 6 and repeat <= 2
    with_listener = round_trips(on_event=Events())
    assert new < with_listener[0] <= new + 2 and repeat < with_listener[1] <= repeat + 2
