"""`with_options(business_id=)` is the default for a view's paid calls."""

from decimal import Decimal
from uuid import UUID

import pytest

from sume_client import Budget, BudgetExceededError, InputError
from tests.support.orders import teaser, video

CUP = {"model": "kling-4", "prompt": "A cup"}
CAP = {"generation_spend_cap_usd": 1}


@pytest.mark.parametrize("order", [video, teaser])
def test_it_is_the_same_purchase_as_with_the_argument(fake, sume, order):
    first = order(sume.with_options(business_id="order-1"))
    assert order(sume, business_id="order-1").id == first.id
    assert order(sume.with_options(business_id="order-2")).id != first.id
    assert len(fake.charges) == 2


def test_the_nearest_business_id_wins_and_the_client_keeps_none(sume):
    order = sume.with_options(business_id="outer")
    receipts = [
        video(order, business_id="argument"),
        video(order.with_options(business_id="inner")),
        video(order.with_options(budgets=[Budget("team", 5)], timeout=5)),
        video(order, prompt="A mug", business_id=None),
        video(sume),
    ]
    found = [sume.ledger.find(receipt.id).business_id for receipt in receipts]
    assert found == ["argument", "inner", "outer", "outer", None]


def test_it_counts_against_the_budget_of_its_order(connect):
    sume = connect(budget_usd=1)
    order = sume.with_options(business_id="order-1")
    video(order).wait()
    with pytest.raises(BudgetExceededError) as caught:
        video(order, prompt="A mug")
    assert caught.value.budget == "order-1"
    assert sume.ledger.spend("order-1").total_usd == Decimal("0.80")


def test_every_paid_path_of_the_view_uses_it(fake, sume):
    bought = video(sume, business_id="order-1")
    order = sume.with_options(business_id="order-1")
    assert order.request("POST", "/v1/video-router/generate", json=CUP, **CAP).id == bought.id
    for method in order.video_router.generate, sume.video_router.generate:
        (item,) = order.batch(method, [CUP], **CAP)
        assert item.result.id == bought.id
        assert order.quote_batch(method, [CUP], **CAP).total_usd == 0
        assert order.adopt(method, id=bought.id, **CUP, **CAP).id == bought.id
    assert len(fake.charges) == len(sume.ledger.claims()) == 1


@pytest.mark.parametrize(
    ("given", "clean"), [(42, "42"), (" order-1\r\n", "order-1"), (UUID(int=7), str(UUID(int=7)))]
)
def test_it_is_read_like_the_argument(sume, given, clean):
    assert video(sume.with_options(business_id=given)).id == video(sume, business_id=clean).id


@pytest.mark.parametrize("given", ["", "  ", True, ["order-1"]])
def test_a_bad_one_is_refused_when_the_view_is_made(sume, given):
    with pytest.raises(InputError, match="business_id"):
        sume.with_options(business_id=given)
