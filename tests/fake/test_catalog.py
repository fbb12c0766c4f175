from decimal import Decimal

import pytest

CLIP = {"video_url": "https://example.test/a.mp4", "image_urls": ["https://example.test/a.png"]}
RESTYLE = "/v1/sume/remix/restyle/v1.0"


def rows(api):
    return api.get("/v1/open/catalog").json()["data"]["models"]


def ids_for(api, path):
    return [r["id"] for r in rows(api) if f"POST {path}" in r["capabilities"].get("routes", [])]


@pytest.mark.parametrize(
    ("path", "prices", "usd"),
    [
        ("/v1/sume/remix/motion-transfer/v1.0", {}, "0.99"),
        ("/v1/sume/remix/object-swap/v1.0", {}, "0.99"),
        ("/v1/sume/remix-lite/object-swap/v1.0", {}, "0.49"),
        ("/v1/added", {}, "0.20"),
        (RESTYLE, {}, "0.99"),
        (RESTYLE, {"sume-remix": 3}, "3"),
        (RESTYLE, {"sume-remix": 3, "sume-remix-restyle": 4}, "4"),
    ],
)
def test_a_route_with_no_model_is_priced_by_its_row(fake, local, path, prices, usd):
    """One catalog row names the route, and the estimate for that row's id equals the charge."""
    fake.prices = prices
    fake.add_route("/v1/added", usd="0.2", catalog_id="added")
    (model,) = ids_for(local, path)
    estimate = local.post("/v1/open/estimate", {"model": model, "input": CLIP}).json()["data"]
    local.post(path, CLIP)
    assert Decimal(estimate["usd"]) == fake.charges[0].usd == Decimal(usd)


@pytest.mark.parametrize("model", ["sume-remix", "sume-remix-restyle"])
def test_the_catalog_can_lack_a_route(fake, local, model):
    """A price of `None` removes the route's row, and the route still sells."""
    fake.prices = {model: None}
    assert ids_for(local, RESTYLE) == []
    assert local.post(RESTYLE, CLIP).status_code == 202


def test_the_catalog_can_fail(fake, local):
    """A fault can be aimed at the catalog."""
    fake.faults.error("overloaded", on="GET /v1/open/catalog")
    assert [local.get("/v1/open/catalog").status_code for _ in range(2)] == [503, 200]


def test_a_slug_costs_what_its_id_costs(fake, local, refusal):
    """An added route charges a slug at its row's price, but the estimate knows only the id."""
    slug = "openai/gpt-image-2"
    fake.add_route("/v1/images", usd=9)
    local.post("/v1/images", {"model": slug})
    assert [row["id"] for row in rows(local) if row["slug"] == slug] == ["gpt-image-2"]
    assert fake.charges[0].usd == Decimal("0.05")
    assert refusal(local.post("/v1/open/estimate", {"model": slug})) == (404, "model_not_found")


def test_the_estimate_needs_no_key(local):
    """The estimate answers a request with no API key, and refuses a wrong key."""
    body = {"model": "kling-4", "input": {}}
    assert local.http.post("/v1/open/estimate", json=body).status_code == 200
    assert local.using("wrong").post("/v1/open/estimate", body).status_code == 401
