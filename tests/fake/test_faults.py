import hashlib

import httpx
import pytest

WHEN = pytest.mark.parametrize(("when", "charges"), [("before", 0), ("after", 1)])


@WHEN
def test_a_dropped_connection_buys_only_after_acceptance(fake, api, when, charges):
    """A dropped connection has bought the job only if it came after accepting."""
    fake.faults.drop(when=when)
    with pytest.raises(httpx.RemoteProtocolError):
        api.video("k")
    assert len(fake.charges) == charges
    assert api.video("k").json()["data"]["idempotency_hit"] == bool(charges)


@WHEN
def test_an_error_page_can_come_before_or_after_the_purchase(fake, api, when, charges):
    """A proxy's page can come before or after the purchase."""
    fake.faults.html(524, when=when)
    reply = api.video()
    assert (reply.status_code, reply.headers["content-type"]) == (524, "text/html")
    assert len(fake.charges) == charges


@WHEN
def test_a_500_can_come_before_or_after_the_purchase(fake, api, refusal, when, charges):
    """A 500 can come before or after the purchase."""
    fake.faults.error("internal_error", when=when)
    assert refusal(api.video()) == (500, "internal_error")
    assert len(fake.charges) == charges


@WHEN
def test_a_callback_runs_at_the_chosen_instant(fake, api, when, charges):
    """A callback gets the request at the chosen instant, and may use the fake."""
    seen = []
    fake.faults.call(lambda r: seen.append((r.idempotency_key, len(fake.charges))), when=when)
    assert api.video("k").status_code == 202
    assert seen == [("k", charges)]


def test_an_unanswered_submit_is_bought_and_replays(fake, api):
    """A submit that is never answered is bought, and can be replayed."""
    fake.faults.timeout()
    with pytest.raises(httpx.ReadTimeout):
        api.video("k", timeout=0.2)
    assert api.video("k").status_code == 200


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_delay_meets_the_callers_timeout(fake, local, when):
    """A short delay is waited for; a long one times out, and the job is bought all the same."""
    fake.faults.delay(0.001, when=when).delay(600, when=when)
    assert local.video().status_code == 202
    with pytest.raises(httpx.ReadTimeout):
        local.video(timeout=0.01)
    assert len(fake.charges) == 2


def test_an_unreachable_request_leaves_no_trace(fake, local):
    """A request that never connects leaves no trace."""
    fake.faults.unreachable()
    with pytest.raises(httpx.ConnectError):
        local.video()
    assert fake.requests == fake.charges == []


@pytest.mark.parametrize(
    ("code", "options", "status", "retry_after"),
    [
        ("unauthorized", {}, 401, None),
        ("rate_limited", {}, 429, "0"),
        ("queue_full", {"retry_after": 30}, 429, "30"),
        ("deploy_draining", {}, 503, "0"),
        ("provider_not_configured", {}, 503, None),
        ("internal_error", {"retryable": False}, 500, None),
        ("brand_new", {"status": 418}, 418, None),
    ],
)
def test_an_error_has_its_codes_status_and_frees_the_key(
    fake, local, refusal, code, options, status, retry_after
):
    """An error has its code's status, and `Retry-After` if retryable; the key stays free."""
    fake.faults.error(code, **options)
    reply = local.video("k")
    assert refusal(reply) == (status, code)
    assert reply.headers.get("retry-after") == retry_after
    assert reply.json()["error"]["retryable"] == (retry_after is not None)
    assert ("generation_limits" in reply.text) == (code == "queue_full")
    assert local.video("k").status_code == 202


@pytest.mark.parametrize(("retryable", "resent"), [(None, "failed"), (True, "queued")])
def test_a_provider_failure_carries_an_unpaid_job(fake, api, refusal, retryable, resent):
    """The 502 holds a failed job that cost nothing, and frees the key only if retryable."""
    before = fake.balance()
    fake.faults.error("provider_submission_failed", retryable=retryable)
    reply = api.video("k")
    assert refusal(reply) == (502, "provider_submission_failed")
    assert api.job(reply.json()["error"]["details"]["job"]["id"])["status"] == "failed"
    assert (fake.charges, fake.balance()) == ([], before)
    assert api.video("k").json()["data"]["job"]["status"] == resent


def test_a_truncated_reply_fails_after_the_purchase(fake, api):
    """A reply that is cut short fails in the reading, after the purchase."""
    fake.faults.truncate()
    with pytest.raises(httpx.RemoteProtocolError):
        api.video()
    assert len(fake.charges) == 1


def test_a_download_can_be_short_or_corrupt(fake, api):
    """A download can be half its size, or its full size with the wrong checksum."""
    artifact = api.artifacts(api.buy())[0]
    fake.faults.truncate(silently=True, on="download").corrupt(on="download")
    short, corrupt = (api.http.get(artifact["url"]).content for _ in range(2))
    assert len(short) * 2 == len(corrupt) == artifact["size_bytes"]
    assert hashlib.sha256(corrupt).hexdigest() != artifact["checksum_sha256"]


def test_a_reply_with_no_body_stays_whole_when_it_is_corrupted(fake, api):
    fake.artifacts_redirect = True
    artifact = api.artifacts(api.buy())[0]
    fake.faults.corrupt(on="download")
    reply = api.http.get(artifact["url"], timeout=5)
    assert (reply.status_code, reply.headers.get("transfer-encoding")) == (302, None)


def test_a_rewrite_changes_the_reply_and_not_the_job(fake, api):
    """A function can edit the reply or replace it, and the job itself is untouched."""
    fake.faults.rewrite(lambda reply: reply["data"]["job"].update(status="warming_up"))
    fake.faults.rewrite(lambda _: {"data": {}})
    assert api.video().json()["data"]["job"]["status"] == "warming_up"
    assert api.video().json() == {"data": {}}
    assert fake.status(fake.charges[0].id) == "completed"


def test_rewrite_keeps_the_edit_of_a_pop(fake, local):
    """A lambda that removes a field has edited the reply, though `pop` returns the field."""
    fake.faults.rewrite(lambda reply: reply["data"].pop("usage"))
    assert "usage" not in local.video().json()["data"]


def test_a_redirect_buys_nothing(fake, api):
    """A redirect buys nothing."""
    fake.faults.redirect("https://elsewhere.test/")
    reply = api.video()
    assert (reply.status_code, reply.headers["location"]) == (307, "https://elsewhere.test/")
    assert fake.charges == []


def test_a_broken_upload_needs_a_fresh_url(fake, api):
    """A broken upload URL stays broken, and a fresh one works."""
    fake.faults.break_upload()
    offer = api.offer()
    for _ in range(2):
        with pytest.raises(httpx.TransportError):
            api.put(offer)
    assert api.put(api.offer()).is_success
    assert len(fake.uploads) == 1


def test_faults_queue_in_order(fake, api):
    """Each submit gets the oldest fault, and other requests get none."""
    fake.faults.html().skip().error("unauthorized", times=2)
    assert api.get("/v1/jobs").is_success
    assert fake.faults.pending == 4
    assert [api.video("k").status_code for _ in range(5)] == [502, 200, 401, 401, 200]
    assert [request.status for request in fake.submits] == [502, 200, 401, 401, 200]
    assert fake.faults.pending == 0


@pytest.mark.parametrize(
    ("on", "statuses"),
    [
        ("any", [503, 503, 503]),
        ("poll", [200, 503, 503]),
        ("/v1/jobs", [503, 200, 200]),
        ("GET /v1/jobs/*/result", [200, 200, 503]),
        ("POST /v1/*", [200, 200, 200]),
    ],
)
def test_a_fault_chooses_its_requests(fake, local, on, statuses):
    """`on` takes a kind of request, or a path with a method and wildcards."""
    job_id = local.buy()
    fake.faults.error("overloaded", on=on, times=3)
    paths = ["/v1/jobs", f"/v1/jobs/{job_id}/status", f"/v1/jobs/{job_id}/result"]
    assert [local.get(path).status_code for path in paths] == statuses


def test_random_faults_follow_the_seed(fake, local):
    """One seed picks the same requests, another picks others, and `clear` ends it."""

    def statuses(seed):
        fake.seed = seed
        return [local.video().status_code for _ in range(30)]

    fake.faults.error("overloaded", rate=0.5)
    first, other, again = statuses(1), statuses(2), statuses(1)
    assert first == again != other
    assert set(first) == {202, 503}
    fake.faults.clear()
    assert set(statuses(1)) == {202}


def test_a_misspelt_fault_is_an_error(fake):
    """A fault that could never happen is refused at once."""
    with pytest.raises(ValueError, match="pol"):
        fake.faults.drop(on="pol")
    with pytest.raises(TypeError, match="time"):
        fake.faults.drop(time=2)
    with pytest.raises(ValueError, match="status="):
        fake.faults.error("rate_limit")
    with pytest.raises(ValueError, match="befor"):
        fake.faults.drop(when="befor")


@pytest.mark.parametrize(
    ("code", "options", "status", "retryable"),
    [
        ("media_read_unavailable", {}, 503, True),
        ("media_read_unavailable", {"status": 404, "retryable": False}, 404, False),
        ("concurrency_limit_reached", {}, 429, True),
        ("concurrency_limit_reached", {"status": 400}, 400, True),
        ("replica_not_ready", {}, 503, True),
        ("api_key_auth_unavailable", {}, 503, True),
    ],
)
def test_a_temporary_error_takes_any_status(fake, local, code, options, status, retryable):
    """A temporary error is retryable by default, and a test can choose its status and its flag."""
    fake.faults.error(code, on="/v1/open/estimate", **options)
    reply = local.post("/v1/open/estimate", {"model": "kling-4"})
    assert (reply.status_code, reply.json()["error"]["retryable"]) == (status, retryable)
