from decimal import Decimal

import pytest

from sume_client.testing import Charge


def test_a_charge_describes_the_purchase(fake, api):
    """A charge has the job's id, the route, key, body, price and workspace."""
    job_id = api.buy("k", model="kling-4")
    assert fake.charges == [
        Charge(
            id=job_id,
            path="/v1/video-router/generate",
            idempotency_key="k",
            body={"model": "kling-4"},
            usd=Decimal("0.80"),
            workspace="default",
        )
    ]


def test_the_estimate_is_the_price(fake, api):
    """The estimate is free, ignores unknown fields, and equals what the submit then costs."""
    fake.prices = {"mine": 0.1}
    fields = {"prompt": "A cup", "num_images": 3}
    estimate = api.post("/v1/open/estimate", {"model": "mine", "input": fields | {"odd": 1}})
    assert fake.charges == []
    api.post("/v1/image-router/generate", {"model": "mine", **fields})
    data = estimate.json()["data"]
    assert (data["usd"], data["usd_micros"]) == ("0.3000", 300_000)
    assert fake.charges[0].usd == Decimal("0.3")


def test_a_model_can_be_sold_with_no_estimate(fake, local, refusal):
    """A model priced `None` is in neither the estimate nor the catalog, and can be bought."""
    fake.prices = {"kling-4": None}
    estimate = local.post("/v1/open/estimate", {"model": "kling-4", "input": {}})
    listed = [row["id"] for row in local.get("/v1/open/catalog").json()["data"]["models"]]
    assert refusal(estimate) == (404, "model_not_found")
    assert "veo-3.1" in listed
    assert "kling-4" not in listed
    assert local.video(model="kling-4").status_code == 202


def test_capture_can_lag_and_differ_from_the_hold(fake, api):
    """A completed job shows no final cost until capture, which settles the balance."""
    before = fake.balance()
    fake.capture_polls = 1
    fake.bill_next_job("0.251")
    job_id = api.buy()
    assert fake.balance() == before - 1

    lagging, final = api.job(job_id), api.job(job_id)["usage_summary"]
    assert (lagging["status"], lagging["usage_summary"]["final"]) == ("completed", False)
    assert (final["final"], final["captured_usd_cents"]) == (True, 26)
    assert fake.charges[0].usd == before - fake.balance() == Decimal("0.26")


def test_a_failed_job_is_refunded(fake, api, refusal):
    """A failed job has its reason, keeps its charge entry, and costs nothing."""
    before = fake.balance()
    fake.fail_next_job()
    job_id = api.buy()
    assert api.job(job_id)["error"]["public_reason"] == "content_policy_rejected"
    assert refusal(api.get(f"/v1/jobs/{job_id}/result")) == (409, "job_failed")
    assert fake.balance() == before
    api.buy()
    assert [charge.refunded for charge in fake.charges] == [True, False]


def test_a_short_balance_is_a_402(fake, api):
    """The 402 and both balance routes agree on what is left."""
    fake.opening_balance_usd = 1.5
    poor = api.using(fake.add_key("poor"))
    poor.video()
    error = poor.video().json()["error"]
    assert error["code"] == "insufficient_funds"
    assert error["details"] == {"required_usd": 1, "available_usd": 0.5}
    assert poor.get("/v1/open/balance").json()["data"]["balance_usd_micros"] == 500_000
    assert poor.get("/v1/balance").json()["data"]["balance"]["available_usd"] == 0.5
    assert len(fake.charges) == 1


def test_a_spend_limit_resets(fake, api, refusal):
    """A key over its limit gets a 403 until `resets_at`; the refused key gets it after, too."""
    fake.limit_spend(1, resets_in=600)
    api.video("a")
    refused = api.video("b")
    assert refusal(refused) == (403, "api_key_spend_limit_exceeded")
    fake.advance(601)
    assert api.video("b").json()["error"]["details"] == refused.json()["error"]["details"]
    assert [api.video(key).status_code for key in "cd"] == [202, 403]
    fake.limit_spend(None)
    assert api.video("e").status_code == 202


def test_workspaces_are_apart_and_keys_rotate(fake, api):
    """A job is seen by every key of its workspace, and by no other or revoked key."""
    job_id = api.buy()
    rotated, stranger = api.using(fake.add_key()), api.using(fake.add_key("other"))
    fake.revoke_key(fake.api_key)
    statuses = [each.get(f"/v1/jobs/{job_id}").status_code for each in (rotated, stranger, api)]
    assert statuses == [200, 404, 401]
    assert stranger.get("/v1/jobs").json()["data"] == {"jobs": []}
    assert stranger.get("/v1/me").json()["data"]["account"]["workspace_id"] == "other"
    assert fake.balance("other") == fake.balance() + 1


@pytest.mark.parametrize(("setting", "cost"), [(None, 2), (0.5, 0.5), (9, 2)])
def test_a_run_costs_its_cap_at_most(fake, local, setting, cost):
    """A run costs `run_cost_usd`, but never more than its cap."""
    fake.run_cost_usd = setting
    local.run(cap=2)
    assert fake.charges[0].usd == cost


def test_an_added_route_sells_jobs(fake, api, refusal):
    """An added route takes any field but a cap, honours keys, and makes its kind of output."""
    path = "/v1/music-router/generate"
    fake.add_route(path, usd="0.2", output="audio")
    assert refusal(api.post(path, {"generation_spend_cap_usd": 1})) == (400, "unknown_parameter")
    assert [api.post(path, {"lyrics": "La"}, "k").status_code for _ in range(2)] == [202, 200]
    (charge,) = fake.charges
    assert charge.usd == Decimal("0.2")
    assert [artifact["type"] for artifact in api.artifacts(charge.id)] == ["audio"]


def test_an_added_route_can_need_a_cap_and_ignore_keys(fake, local):
    """`takes_cap` makes the cap required and binding; without `honours_keys` a resend is bought."""
    fake.add_route("/v1/x", usd=5, takes_cap=True, honours_keys=False)
    assert local.post("/v1/x", {}).status_code == 400
    for _ in range(2):
        local.post("/v1/x", {"generation_spend_cap_usd": 3}, "k")
    assert [charge.usd for charge in fake.charges] == [3, 3]


def test_each_charge_is_rounded_up_to_a_cent_and_the_estimate_is_not(fake, local):
    """Three outputs at $0.004 are estimated at $0.012, and cost $0.02."""
    fake.prices, before = {"mine": "0.004"}, fake.balance()
    fields = {"prompt": "A cup", "num_images": 3}
    estimate = local.post("/v1/open/estimate", {"model": "mine", "input": fields})
    local.post("/v1/image-router/generate", {"model": "mine", **fields})
    assert estimate.json()["data"]["usd_micros"] == 12_000
    assert fake.charges[0].usd == before - fake.balance() == Decimal("0.02")


@pytest.mark.parametrize(
    ("clamps", "asked", "priced", "cost"),
    [(False, 60, 60, 1), (True, 60, 15, 4), (True, 1, 2, 1), (True, 9, 9, 1)],
)
def test_the_estimate_can_clamp_a_duration(fake, local, clamps, asked, priced, cost):
    """The estimate says which duration it priced, and a longer video costs more than that."""
    fake.estimate_clamps_duration = clamps
    body = {"model": "seedance-2.5", "input": {"duration": asked}}
    data = local.post("/v1/open/estimate", body).json()["data"]
    local.video(duration=asked)
    assert (data["usd"], data["billing"]["duration_seconds"]) == ("1.0000", priced)
    assert fake.charges[0].usd == cost
