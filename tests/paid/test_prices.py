"""Estimates in odd shapes, and prices that come through the catalog."""

from decimal import Decimal

import pytest

from sume_client import SpendCapError
from tests.support.orders import video

CATALOG = "GET /v1/open/catalog"


def remix(sume, **options):
    clip = "https://media.example.test/a.mp4"
    return sume.sume.remix.restyle.v1_0(video_url=clip, preset_id="toy", **options)


def catalog_reads(fake):
    return sum(request.path == "/v1/open/catalog" for request in fake.requests)


@pytest.mark.parametrize("allow_unpriced", [False, True])
@pytest.mark.parametrize(
    ("amounts", "usd"),
    [
        ({"usd_micros": 50000000.0}, 50),
        ({"usd_micros": "50000000"}, 50),
        ({"usd_micros": 0, "usd": 50}, 50),
        ({"usd_micros": 50_000_000, "usd": "0.10"}, 50),
        ({"usd_micros": "soon", "usd": " 50.00 ", "currency": "usd"}, 50),
        ({"usd": 1e30}, 10**9),
    ],
)
def test_c27_the_larger_amount_counts(fake, sume, amounts, usd, allow_unpriced):
    """However it is written."""
    fake.faults.rewrite(lambda _: {"data": amounts}, on="/v1/open/estimate")
    with pytest.raises(SpendCapError) as caught:
        video(sume, generation_spend_cap_usd=2, allow_unpriced=allow_unpriced)
    assert (caught.value.estimate_usd, fake.submits) == (usd, [])


def test_c28_a_remix_is_held_to_its_cap(fake, sume):
    """`allow_unpriced` does not apply, because the catalog has a price."""
    with pytest.raises(SpendCapError) as caught:
        remix(sume, generation_spend_cap_usd=0.01, allow_unpriced=True)
    assert (caught.value.estimate_usd, fake.submits) == (Decimal("0.99"), [])


def test_a_remix_reserves_its_estimate(fake, sume):
    """It needs no `allow_unpriced`, and the client and its views read the catalog once."""
    for take, client in enumerate([sume, sume, sume.with_options(tags={"a": "b"})]):
        remix(client, generation_spend_cap_usd=3, business_id="order", take=take)
    assert (sume.ledger.spend("order").reserved_usd, catalog_reads(fake)) == (Decimal("2.97"), 1)


@pytest.mark.parametrize("problem", ["no row", "error", "no list"])
def test_without_a_catalog_price_allow_unpriced_decides(fake, connect, problem):
    """The call then reserves its cap."""
    sume = connect(max_retries=0)
    if problem == "no row":
        fake.prices = {"sume-remix-restyle": None}
    elif problem == "error":
        fake.faults.error("insufficient_scope", on=CATALOG, times=2)
    else:
        fake.faults.rewrite(lambda _: {"data": None}, on=CATALOG, times=2)
    with pytest.raises(SpendCapError, match=r"catalog.*even one above the cap"):
        remix(sume, generation_spend_cap_usd=3)
    remix(sume, generation_spend_cap_usd=3, allow_unpriced=True, business_id="order")
    assert sume.ledger.spend("order").reserved_usd == 3


@pytest.mark.parametrize("model", [{}, {"model": "openai/gpt-image-2"}])
def test_a_catalog_that_is_down_does_not_make_a_call_unpriced(fake, connect, model):
    """The catalog would have led to a price, so `allow_unpriced` does not apply."""
    fake.add_route("/v1/images")
    fake.faults.error("overloaded", on=CATALOG)
    order = {"json": model, "allow_unpriced": True, "generation_spend_cap_usd": 0.01}
    with pytest.raises(SpendCapError, match="just now") as caught:
        connect(max_retries=0).request("POST", "/v1/images", **order)
    assert (caught.value.retryable, fake.submits) == (True, [])


def test_an_old_catalog_is_used_while_sume_is_down(fake, sume, monkeypatch):
    """So an outage does not turn a priced call into an unpriced one."""
    monkeypatch.setattr("sume_client.overrides.paid.catalog.MAX_AGE", 0)
    remix(sume, generation_spend_cap_usd=1)
    fake.faults.error("overloaded", on=CATALOG)
    with pytest.raises(SpendCapError, match="over the cap"):
        remix(sume, generation_spend_cap_usd=0.01, allow_unpriced=True, take=1)
    assert catalog_reads(fake) == 2


def test_a_slug_is_priced_as_its_id(fake, sume):
    """The slug is what is sent."""
    fake.add_route("/v1/images")
    order = {"json": {"model": "openai/gpt-image-2", "prompt": "A cup"}, "allow_unpriced": True}
    with pytest.raises(SpendCapError, match=r"\$0.05 is over"):
        sume.request("POST", "/v1/images", generation_spend_cap_usd=0.01, **order)
    sume.request("POST", "/v1/images", generation_spend_cap_usd=0.05, **order)
    assert [submit.json["model"] for submit in fake.submits] == ["openai/gpt-image-2"]


def test_an_id_with_a_slash_needs_no_catalog(fake, connect):
    """It is estimated as it is."""
    fake.faults.error("overloaded", on=CATALOG)
    video(connect(max_retries=0), model="sume/auto")
    assert len(fake.charges) == 1


def test_a_route_that_only_the_catalog_knows(fake, sume):
    """It is priced through `request` too."""
    fake.add_route("/v1/avatar-1.0/generate", usd=4, catalog_id="avatar")
    with pytest.raises(SpendCapError, match=r"\$4.00 is over"):
        sume.request("POST", "/v1/avatar-1.0/generate", json={}, generation_spend_cap_usd=1)
