import pytest

IMAGE = "/v1/image-router/generate"
VIDEO = "/v1/video-router/generate"
RUN = "/v1/agent/completions"
RESTYLE = "/v1/sume/remix/restyle/v1.0"
CAP = "generation_spend_cap_usd"
CUP = {"model": "gpt-image-2", "prompt": "A cup"}
CLIP = {"video_url": "https://example.test/a.mp4"}


def test_exactly_one_good_credential_is_needed(fake, api):
    """No key, both headers, a wrong key and a wrong scheme are each a 401."""
    bearer, plain = {"authorization": f"Bearer {fake.api_key}"}, {"x-api-key": fake.api_key}
    wrong = [{"x-api-key": "sume_live_x"}, {"authorization": f"Basic {fake.api_key}"}]
    tries = [bearer, plain, {}, bearer | plain, *wrong]
    statuses = [api.http.get("/v1/jobs", headers=headers).status_code for headers in tries]
    assert statuses == [200, 200, 401, 401, 401, 401]


@pytest.mark.parametrize(
    ("path", "body", "code", "field"),
    [
        (IMAGE, {**CUP, CAP: 1}, "unknown_parameter", CAP),
        (VIDEO, {"model": "kling-4", CAP: 1}, "unknown_parameter", CAP),
        (RESTYLE, {**CLIP, "preset_id": "p", "model": "x"}, "unknown_parameter", "model"),
        (IMAGE, {**CUP, "promt": "x"}, "unknown_parameter", "promt"),
        (IMAGE, {"model": "gpt-image-2"}, "invalid_request", "prompt"),
        (IMAGE, {**CUP, "num_images": 11}, "invalid_request", "num_images"),
        (IMAGE, {**CUP, "num_images": True}, "invalid_request", "num_images"),
        (IMAGE, {**CUP, "image_urls": ["cup.png"]}, "invalid_request", "image_urls"),
        (VIDEO, {"model": "kling-4", "duration": "long"}, "invalid_request", "duration"),
        (VIDEO, {"model": "kling-4", "resolution": None}, "invalid_request", "resolution"),
        (RESTYLE, CLIP, "invalid_request", "image_urls"),
        (RUN, {"instruction": "x"}, "invalid_request", CAP),
        (RUN, {"instruction": "x", CAP: "2"}, "invalid_request", CAP),
        (RUN, {"instruction": "x", CAP: 0}, "invalid_request", CAP),
        (RUN, [], "bad_request", ""),
    ],
)
def test_a_bad_body_is_refused(fake, local, refusal, path, body, code, field):
    """A bad body gets a 400 that names the field, and buys nothing."""
    reply = local.post(path, body)
    assert refusal(reply) == (400, code)
    assert [error["path"] for error in reply.json()["error"]["details"]["errors"]] == [field]
    assert fake.charges == []


@pytest.mark.parametrize(
    ("content_type", "content", "status"),
    [
        ("text/plain", b"{}", 415),
        ("application/json", b"{", 400),
        ("application/json", b'{"model": "kling-4", "metadata": {"a": NaN}}', 400),
    ],
)
def test_a_body_must_be_json(fake, api, content_type, content, status):
    """Another content type, broken JSON and NaN are refused."""
    headers = {"x-api-key": fake.api_key, "content-type": content_type}
    assert api.http.post(VIDEO, content=content, headers=headers).status_code == status


def test_a_key_is_1_to_255_printable_characters(api):
    """An empty, long or non-ASCII `Idempotency-Key` is a 400."""
    keys = ["k" * 255, "", "k" * 256, "clé".encode()]
    assert [api.video(key).status_code for key in keys] == [202, 400, 400, 400]


def test_unknown_things_are_not_found(api, refusal):
    """An unknown model, job or route is a 404."""
    assert refusal(api.video(model="nope")) == (404, "model_not_found")
    assert refusal(api.get("/v1/jobs/nope")) == (404, "not_found")
    assert refusal(api.get("/v1/nope")) == (404, "not_found")


def test_a_dashboard_key_has_fewer_routes(fake, api, refusal):
    """A dashboard key is refused by `/v1/me` and `/v1/balance` only."""
    dashboard = api.using(fake.add_key(dashboard=True))
    for path in ("/v1/me", "/v1/balance"):
        assert refusal(dashboard.get(path)) == (403, "open_key_route_not_allowed")
    assert dashboard.get("/v1/open/balance").is_success
    assert dashboard.get("/v1/jobs", limit=1).is_success


def test_an_error_carries_its_request_id(api):
    """The header and the error name one request."""
    reply = api.get("/v1/nope")
    assert reply.json()["error"]["request_id"] == reply.headers["x-sume-request-id"]
