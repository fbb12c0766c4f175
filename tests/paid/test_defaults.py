"""Caps, budgets and totals are right with no option set."""

from datetime import timedelta
from decimal import Decimal
from itertools import pairwise

import httpx
import pytest

from sume_client import (
    Budget,
    BudgetExceededError,
    InputError,
    InsufficientFundsError,
    OutcomeUnknownError,
    SpendCapError,
)
from tests.support.orders import teaser, video

ORDER = {"business_id": "order-42"}
VIDEO = {"model": "kling-4", "prompt": "A cup", "generation_spend_cap_usd": 1, **ORDER}
OLD = {"prompt": "An old cup"}
ESTIMATE, NOW = "/v1/open/estimate", timedelta(0)


@pytest.fixture
def sume(connect, any_ledger):
    return connect(ledger=any_ledger, max_retries=0)


def lose(fake, sume, when, order=video, **arguments):
    fake.faults.drop(when=when)
    with pytest.raises(OutcomeUnknownError):
        order(sume, **ORDER, **arguments)


def total(sume):
    return sume.ledger.spend("order-42").total_usd


def test_d9_prune_keeps_a_job_that_still_runs(fake, sume):
    fake.hold()
    receipt = video(sume, **ORDER)
    assert sume.ledger.prune(NOW, dry_run=True) == sume.ledger.prune(NOW) == []
    fake.forget_keys()
    assert (video(sume, **ORDER).id, len(fake.charges)) == (receipt.id, 1)


def test_d9_a_pruned_failure_is_not_retried_again(fake, sume):
    def run(**options):
        [item] = sume.batch(sume.video_router.generate, [{}], **VIDEO, **options)
        return item

    fake.fail_next_job()
    assert run().error
    fake.hold()
    assert run(retry_failed=True, wait_timeout=0.001).error.job_id == fake.charges[1].id
    assert [claim.job_status for claim in sume.ledger.prune(NOW)] == ["failed"]
    fake.release()
    fake.forget_keys()
    assert run(retry_failed=True).result.id == run().result.id == fake.charges[1].id
    assert len(fake.charges) == 2


CHANGES = ["a lower cap", "a higher price", "no allow_unpriced"]


def change(fake, sume, what, when):
    """Lose a send, and return the arguments of a repeat that its cap must stop."""
    if what == "no allow_unpriced":
        fake.prices = {"kling-4": None}
    lose(fake, sume, when, allow_unpriced=True)
    if what == "a higher price":
        fake.prices = {"kling-4": 3}
    return VIDEO | ({"generation_spend_cap_usd": 0.01} if what == "a lower cap" else {})


@pytest.mark.parametrize("what", CHANGES)
def test_d10_a_resend_is_held_to_its_cap(fake, sume, what):
    """The quote says so too. The first send is still in doubt, so the claim stays open."""
    repeat = change(fake, sume, what, "before")
    [problem] = sume.quote(sume.video_router.generate, **repeat).problems[-1:]
    with pytest.raises(SpendCapError) as caught:
        video(sume, **repeat)
    assert isinstance(caught.value, OutcomeUnknownError) and fake.charges == []
    assert "cap" in problem or "catalog has no model" in problem
    assert sume.quote_batch(sume.video_router.generate, [{}], **repeat).total_usd == 0
    assert [claim.state for claim in sume.ledger.claims()] == ["open"]


@pytest.mark.parametrize("what", CHANGES)
def test_a_send_that_did_arrive_is_found_whatever_the_cap(fake, sume, what):
    repeat = change(fake, sume, what, "after")
    assert sume.quote(sume.video_router.generate, **repeat).already_paid
    assert (video(sume, **repeat).id, len(fake.submits)) == (fake.charges[0].id, 1)


def test_a_resend_at_a_higher_price_needs_room_in_the_budget(fake, sume):
    sume.ledger.set_budget("order-42", 2)
    lose(fake, sume, "before")
    fake.prices = {"kling-4": 3}
    with pytest.raises(BudgetExceededError) as caught:
        video(sume, **ORDER, generation_spend_cap_usd=5)
    assert isinstance(caught.value, OutcomeUnknownError) and fake.charges == []
    sume.ledger.set_budget("order-42", 3)
    video(sume, **ORDER, generation_spend_cap_usd=5)
    assert total(sume) == 3


def test_a_resend_at_its_price_needs_no_more_room(fake, sume):
    lose(fake, sume, "before")
    sume.ledger.set_budget("order-42", 0)
    fake.prices = {"kling-4": 0.5}
    assert (video(sume, **ORDER).id, total(sume)) == (fake.charges[0].id, Decimal("0.80"))


@pytest.mark.parametrize("order", ["estimate", "cap"])
def test_d11_each_charge_is_rounded_up_to_a_cent(fake, sume, order):
    fake.prices = {"kling-4": 0.004}
    fake.hold()
    view = sume.with_options(budgets=[Budget("small", 0.10)])
    with pytest.raises(BudgetExceededError):
        for take in range(11):
            if order == "estimate":
                video(view, take=take)
            else:
                teaser(view, take=take, generation_spend_cap_usd=0.004)
    assert sum(charge.usd for charge in fake.charges) == Decimal("0.10")
    with pytest.raises(SpendCapError, match=r"\$0.01 is over"):
        video(sume, take=12, generation_spend_cap_usd=0.005)


def test_d12_a_job_that_sume_has_lost_can_be_closed(fake, sume):
    """Not while Sume has it. The same call then gets a new job, and not the lost one."""
    fake.hold()
    lost = video(sume, **ORDER)
    with pytest.raises(InputError, match="still has its job"):
        sume.ledger.resolve(lost.id, nothing_bought=True)
    fake.forget_job(lost.id)
    assert sume.ledger.resolve(lost.id, nothing_bought=True).state == "refused"
    assert total(sume) == 0
    fake.release()
    assert video(sume, **ORDER).wait().id == fake.charges[1].id


@pytest.mark.parametrize("order", [video, teaser])
@pytest.mark.parametrize("key_is_kept", [True, False])
def test_d16_a_pruned_job_counts_once(fake, sume, order, key_is_kept):
    for _ in range(3):
        order(sume, **ORDER).wait()
        assert len(sume.ledger.prune(NOW)) == 1
        if not key_is_kept:
            fake.forget_keys()
    assert len(fake.charges) == (1 if key_is_kept else 3)
    assert total(sume) == sum(charge.usd for charge in fake.charges)


def test_d16_a_lost_job_that_is_adopted_under_other_arguments_counts_once(fake, sume):
    lose(fake, sume, "after")
    [charge] = fake.charges
    sume.adopt(sume.video_router.generate, id=charge.id, **VIDEO, take=1)
    assert total(sume) == charge.usd
    sume.ledger.reconcile()
    assert (video(sume, **ORDER).wait().id, total(sume)) == (charge.id, charge.usd)


def adopt_lost_run(fake, sume, **order):
    run = {"id": fake.charges[0].id, "status_url": f"/v1/agent/runs/{fake.charges[0].id}"}
    other = {"instruction": "Other", "generation_spend_cap_usd": 2}
    return sume.adopt(sume.agent.completions.create, **run, **other, **order)


def test_d16_a_run_is_not_adopted_beside_an_open_claim_of_its_order(fake, sume):
    """A run does not show its key. Once the claim has its run, adopting it adds nothing."""
    lose(fake, sume, "after", teaser)
    with pytest.raises(InputError, match="count twice") as caught:
        adopt_lost_run(fake, sume, **ORDER)
    assert (total(sume), sume.ledger.find(caught.value.idempotency_key).state) == (2, "open")
    receipt = teaser(sume, **ORDER)
    lose(fake, sume, "after", teaser, take=1)
    assert (adopt_lost_run(fake, sume, **ORDER).id, total(sume)) == (receipt.id, 4)


def test_an_open_claim_of_another_route_does_not_stop_an_adoption(fake, connect, sume):
    run = teaser(connect())
    lose(fake, sume, "after")
    assert adopt_lost_run(fake, sume, **ORDER).id == run.id


def test_a_call_that_is_being_sent_does_not_stop_an_adoption(fake, sqlite_ledger):
    """Its worker will record its run, so a migration can go on beside live workers."""
    with fake.client(ledger=sqlite_ledger) as sume, fake.client() as old:
        run, adopted = teaser(old, idempotency_key="old-key"), []
        fake.faults.call(lambda _: adopted.append(adopt_lost_run(fake, sume).id))
        teaser(sume)
    assert adopted == [run.id]


def test_a_job_that_was_bought_with_no_key_is_adopted_beside_an_open_claim(fake, sume):
    """Every claim sends a key, so none of them bought it."""
    with httpx.Client(transport=fake.transport, headers={"x-api-key": fake.api_key}) as old:
        old.post(f"{fake.base_url}/v1/video-router/generate", json={"model": "kling-4"} | OLD)
    lose(fake, sume, "after")
    job_id = fake.charges[0].id
    assert sume.adopt(sume.video_router.generate, job_id, **VIDEO | OLD).id == job_id


def test_d16_a_lost_run_that_another_order_adopts_counts_once_when_its_call_returns(fake, sume):
    """Only the resend can tell that the two are one."""
    fake.run_cost_usd, budget = 1.5, Budget("all", 10)
    sume = sume.with_options(budgets=[budget])
    lose(fake, sume, "after", teaser)
    adopt_lost_run(fake, sume, business_id="another")
    receipt = teaser(sume, **ORDER)
    assert sume.ledger.spend(budget).total_usd == 2
    assert sume.ledger.prune(NOW) == []
    receipt.wait()
    spend = sume.ledger.spend(budget)
    assert spend.settled_usd == spend.total_usd == 1.5


def test_a_pruned_run_with_no_final_cost_counts_at_its_cap(fake, sume):
    fake.run_shape = "bare"
    assert teaser(sume, **ORDER).wait().cost_usd is None
    assert len(sume.ledger.prune(NOW)) == 1
    assert sume.ledger.spend("order-42").settled_usd == total(sume) == 2


def test_a_refusal_for_lack_of_money_is_remembered_past_prune(fake, sume):
    """It explains the conflict that another webhook_url then gets."""
    fake.top_up(-fake.balance())
    with pytest.raises(InsufficientFundsError):
        video(sume, **ORDER, webhook_url="https://shop.test/a")
    sume.ledger.prune(NOW)
    fake.top_up(10)
    assert video(sume, **ORDER, webhook_url="https://shop.test/b").id == fake.charges[0].id


def test_an_ending_that_we_do_not_know_is_not_retried(fake, sume):
    def partial(reply):
        reply["data"] |= {"status": "partial", "terminal": True}

    fake.faults.rewrite(partial, on="poll", rate=1)
    shared = {"generation_spend_cap_usd": 2, "retry_failed": True}
    for _ in range(3):
        [item] = sume.batch(sume.agent.completions.create, [{"instruction": "A"}], **shared)
    assert (item.result.status, len(fake.charges)) == ("partial", 1)


def test_d17_the_price_of_a_shorter_video_is_not_its_price(fake, connect):
    fake.estimate_clamps_duration, sume = True, connect()
    order = {"model": "seedance-2.5", "generation_spend_cap_usd": 2}
    with pytest.raises(SpendCapError, match="priced 15 s, and not the 60 s"):
        video(sume, duration=60, **order)
    assert fake.submits == []
    for duration in 1, 15, "auto":
        video(sume, duration=duration, **order)


@pytest.mark.parametrize("status", [400, 422, 503])
@pytest.mark.parametrize("retryable", [True, False])
def test_d18_media_that_cannot_be_read_just_now_is_not_unpriced(fake, connect, status, retryable):
    fake.faults.error("media_read_unavailable", on=ESTIMATE, status=status, retryable=retryable)
    with pytest.raises(SpendCapError, match="just now") as caught:
        video(connect(max_retries=0), allow_unpriced=True)
    assert (caught.value.retryable, fake.submits) == (True, [])


@pytest.mark.parametrize("status", [500, 502])
def test_a_proxys_error_page_is_not_a_missing_price(fake, connect, status):
    fake.faults.html(status, on=ESTIMATE)
    with pytest.raises(SpendCapError, match="just now"):
        video(connect(max_retries=0), allow_unpriced=True)


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("concurrency_limit_reached", 429),
        ("concurrency_limit_reached", 400),
        ("replica_not_ready", 503),
        ("api_key_auth_unavailable", 503),
    ],
)
def test_d19_a_busy_sume_is_waited_for(fake, connect, code, status):
    fake.faults.error(code, status=status, times=2)
    assert [video(connect()).id] == [charge.id for charge in fake.charges]
    assert len({submit.idempotency_key for submit in fake.submits}) == 1


def test_w7_refusals_do_not_poll_the_same_running_jobs_again(fake, connect):
    fake.hold()
    sume = connect(budgets=[Budget("full", 40)])
    for take in range(50):
        video(sume, take=take)
    counts = [len(fake.requests)]
    for take in range(50, 53):
        with pytest.raises(BudgetExceededError) as caught:
            video(sume, take=take)
        counts.append(len(fake.requests))
    assert [after - before for before, after in pairwise(counts)] == [51, 1, 1]
    assert caught.value.retryable


@pytest.mark.parametrize(("limit", "per", "retryable"), [(1, None, False), (1, "day", True)])
def test_a_spent_budget_is_worth_a_retry_only_if_it_resets(connect, limit, per, retryable):
    sume = connect(budgets=[Budget("small", limit, per)])
    video(sume).wait()
    with pytest.raises(BudgetExceededError) as caught:
        video(sume, take=1)
    assert (caught.value.retryable, bool(caught.value.retry_after)) == (retryable, retryable)
    with pytest.raises(BudgetExceededError) as caught:
        teaser(sume)  # more than the whole budget
    assert not caught.value.retryable


def test_w6_a_long_batch_reads_its_entries_as_it_goes(fake, connect):
    """A wrong entry far down the list fails alone."""
    read, sume = set(), connect()

    class Entry(dict):
        def keys(self):
            read.add(id(self))
            return super().keys()

        __iter__ = None

    entries = [Entry(prompt=str(n)) for n in range(50_000)]
    shared = {"model": "kling-4", "generation_spend_cap_usd": 1}
    assert next(sume.batch(sume.video_router.generate, entries, **shared)).result
    assert len(read) == 100
    entries = [{"prompt": "A cup"}] * 100 + [{"promt": "A mug"}, {"prompt": "A mug"}]
    items = list(sume.batch(sume.video_router.generate, entries, **shared))
    assert [(item.index, type(item.error)) for item in items if item.error] == [(100, InputError)]
    assert len(items) == 102


def test_the_dearest_of_several_estimates_counts(fake, connect):
    """Several catalog rows can name one route."""

    def share_the_route(catalog):
        for row in catalog["data"]["models"]:
            if row["id"] in ("gpt-image-2", "kling-4", "flux-2-pro"):
                row["capabilities"] = {"routes": ["POST /v1/avatar"]}

    fake.add_route("/v1/avatar")
    fake.faults.rewrite(share_the_route, on="/v1/open/catalog")
    with pytest.raises(SpendCapError) as caught:
        connect().request("POST", "/v1/avatar", json={}, generation_spend_cap_usd=0.5)
    assert caught.value.estimate_usd == Decimal("0.80")
