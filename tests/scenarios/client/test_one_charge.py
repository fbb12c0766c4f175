"""How many times is the user charged? The scenarios that hold on any ledger."""

import math
from decimal import Decimal

import pytest

from sume_client import (
    IdempotencyConflictError,
    InputError,
    ServerError,
    SpendCapError,
)
from tests.support.orders import output, start, teaser, video


def test_c1_the_same_call_from_a_new_process(fake, flavour, socket_options):
    """The order of fields does not matter, and with empty ledgers Sume answers the repeat."""
    orders = [
        "model='kling-4', metadata={'a': 1, 'b': 2.0}",
        "metadata={'b': 2, 'a': 1}, model='kling-4'",
    ]
    script = "print(sume.video_router.generate({}, generation_spend_cap_usd=1).idempotency_hit)"
    options = {"api_key": fake.api_key, **socket_options}
    hits = [output(start(script.format(order), flavour, **options)) for order in orders]
    assert hits == ["False", "True"]
    assert (len(fake.submits), len(fake.charges)) == (2, 1)


@pytest.mark.parametrize("order", [teaser, video])
@pytest.mark.parametrize(
    "strike",
    [
        lambda faults: faults.drop(),
        lambda faults: faults.html(502),
        lambda faults: faults.html(524),
        lambda faults: faults.html(200),
        lambda faults: faults.truncate(),
        lambda faults: faults.truncate(silently=True),
        lambda faults: faults.error("internal_error", when="after"),
    ],
    ids=["drop", "502", "524", "html 200", "cut", "half", "500"],
)
def test_c2_the_reply_is_lost(fake, connect, socket_options, strike, order):
    """The same key and bytes go out again, and bring the first receipt."""
    strike(fake.faults)
    receipt = order(connect(**socket_options))
    assert [charge.id for charge in fake.charges] == [receipt.id]
    first, second = fake.submits
    assert (first.idempotency_key, first.body) == (second.idempotency_key, second.body)


@pytest.mark.parametrize("ledger_knows", [True, False])
def test_c3_an_own_key_with_another_body(fake, connect, ledger_knows):
    """It is a conflict that names the first job, and it is not retried."""
    sume = connect()
    first = video(sume, idempotency_key="mine")
    with pytest.raises(IdempotencyConflictError) as caught:
        video(sume if ledger_knows else connect(), idempotency_key="mine", prompt="A mug")
    assert (caught.value.job_id, caught.value.idempotency_key) == (first.id, "mine")
    assert (len(fake.charges), len(fake.submits)) == (1, 1 if ledger_knows else 2)


ENTRY_POINTS = {
    "completion": lambda sume, **cap: sume.agent.completions.create(instruction="A", **cap),
    "router": lambda sume, **cap: sume.image_router.generate(model="flux-2-pro", prompt="A", **cap),
    "request": lambda sume, **cap: sume.request("POST", "/v1/agent/completions", json={}, **cap),
    "unknown route": lambda sume, **cap: sume.request("POST", "/v1/new", json={}, **cap),
    "batch": lambda sume, **cap: list(
        sume.batch(sume.agent.completions.create, [{"instruction": "A"}], **cap)
    ),
}


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_c4_no_valid_cap(fake, sume, entry):
    """Nothing at all is sent."""
    call = ENTRY_POINTS[entry]
    with pytest.raises((TypeError, SpendCapError), match="generation_spend_cap_usd"):
        call(sume)
    for cap in (0, -1, math.nan, math.inf, True, None, "2", Decimal("sNaN"), Decimal("1e-999")):
        with pytest.raises(SpendCapError, match="generation_spend_cap_usd"):
            call(sume, generation_spend_cap_usd=cap)
    assert fake.requests == []


def test_c5_the_estimate_is_over_the_cap(fake, sume):
    """The error gives both amounts, and allow_unpriced is no way round a price."""
    with pytest.raises(SpendCapError, match=r"\$0\.80 is over the cap of \$0\.79"):
        video(sume, generation_spend_cap_usd=0.79, allow_unpriced=True)
    assert fake.submits == []
    video(sume, generation_spend_cap_usd=0.8)
    assert len(fake.charges) == 1


@pytest.mark.parametrize(
    "spoil",
    [
        lambda fake: setattr(fake, "prices", {"kling-4": None}),
        lambda fake: fake.faults.rewrite(lambda _: {"data": {"usd": "?"}}, on="/v1/open/estimate"),
        lambda fake: fake.faults.rewrite(
            lambda reply: reply["data"].update(currency="EUR"), on="/v1/open/estimate"
        ),
    ],
    ids=["unlisted", "no amount", "not dollars"],
)
def test_c5_there_is_no_estimate(fake, sume, spoil):
    """With no price the call is refused."""
    spoil(fake)
    with pytest.raises(SpendCapError, match="allow_unpriced=True"):
        video(sume)
    assert fake.submits == []


def test_c5_the_estimate_is_down(fake, sume):
    """An outage is not the lack of a price, so allow_unpriced does not lift the cap."""
    fake.faults.error("rate_limited", on="/v1/open/estimate", rate=1)
    with pytest.raises(SpendCapError, match="just now"):
        video(sume, allow_unpriced=True)
    assert fake.submits == []


@pytest.mark.parametrize("ledger_knows", [True, False])
def test_c6_a_router_call_with_a_higher_cap(fake, connect, ledger_knows):
    """The cap of a router is neither sent nor hashed."""
    sume = connect()
    first = video(sume)
    again = video(sume if ledger_knows else connect(), generation_spend_cap_usd=50)
    assert (again.id, again.idempotency_hit, len(fake.charges)) == (first.id, True, 1)
    assert fake.charges[0].body == {"model": "kling-4", "prompt": "A cup"}


def test_c8_the_queue_is_full_and_then_has_room(fake, sume):
    """The resends keep the key."""
    fake.faults.error("queue_full", times=2)
    receipt = video(sume)
    assert [submit.idempotency_key for submit in fake.submits] == [receipt.idempotency_key] * 3
    assert len(fake.charges) == 1


def test_c9_a_final_502_with_a_failed_job(fake, sume):
    """It is one request, an error and no hold."""
    fake.faults.error("provider_submission_failed", retryable=False)
    with pytest.raises(ServerError) as caught:
        video(sume, business_id="order")
    assert caught.value.job_id == caught.value.details["job"]["id"]
    assert (len(fake.submits), fake.charges) == (1, [])
    assert sume.ledger.spend("order").total_usd == 0


def test_c10_a_reply_of_a_new_shape(fake, sume):
    """An unknown status, a new field and a missing one still give a receipt, with all kept."""

    def change(reply):
        reply["data"]["job"]["status"] = "warming_up"
        reply["data"]["novelty"] = {"a": None}
        del reply["data"]["status_url"]

    fake.faults.rewrite(change)
    receipt = video(sume)
    assert receipt.raw["data"]["job"]["status"] == "warming_up"
    assert receipt.raw["data"]["novelty"] == {"a": None}
    assert [charge.id for charge in fake.charges] == [receipt.wait().id]


def test_c12_a_script_that_uploads_is_run_twice(
    fake, flavour, socket_options, sqlite_ledger, tmp_path
):
    """One upload, one charge."""
    (tmp_path / "cup.png").write_bytes(b"a cup")
    script = f"print(video(sume, image_url=sume.upload({str(tmp_path / 'cup.png')!r})).id)"
    options = {"api_key": fake.api_key, "ledger": sqlite_ledger, **socket_options}
    ids = {output(start(script, flavour, **options)) for _ in range(2)}
    assert ids == {fake.charges[0].id}
    assert (len(fake.uploads), len(fake.charges)) == (1, 1)


@pytest.mark.parametrize("order", [teaser, video])
def test_c13_polling_meets_faults(fake, connect, socket_options, order):
    """More of them than max_retries are ridden out, and none leads to a submit."""
    receipt = order(connect(max_retries=0, **socket_options))
    fake.faults.drop(on="poll").html(524, on="poll")
    fake.faults.error("rate_limited", on="poll", times=3).error("internal_error", on="poll")
    assert receipt.wait().output.type == "video"
    assert (fake.faults.pending, len(fake.submits), len(fake.charges)) == (0, 1, 1)


def test_a_take_or_a_business_id_buys_again(fake, sume):
    """Each is another intent, however it is typed."""
    for arguments in (
        {},
        {"take": 1},
        {"take": " 1 "},
        {"business_id": "a"},
        {"business_id": "a\r\n"},
    ):
        teaser(sume, **arguments)
    assert len(fake.charges) == 3
    with pytest.raises(InputError, match="one or the other"):
        teaser(sume, take=1, idempotency_key="mine")
