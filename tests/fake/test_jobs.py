import pytest


def poll(api, job_id):
    return api.get(f"/v1/jobs/{job_id}/status").json()["data"]["sume_status"]


def test_a_job_is_done_by_its_first_poll(api):
    """By default the receipt says queued and the first poll says completed."""
    receipt = api.video().json()["data"]
    status = api.get(receipt["status_url"]).json()["data"]
    events = api.get(receipt["events_url"]).json()["data"]["events"]
    assert (receipt["job"]["status"], receipt["terminal"]) == ("queued", False)
    assert (status["status"], status["terminal"], status["result_ready"]) == (
        "COMPLETED",
        True,
        True,
    )
    assert [event["status"] for event in events] == ["queued", "processing", "completed"]


def test_a_job_can_take_polls(fake, api, refusal):
    """`job_polls` polls find it unfinished, and an early `/result` is one of them."""
    fake.job_polls = 2
    job_id = api.buy()
    assert refusal(api.get(f"/v1/jobs/{job_id}/result")) == (409, "job_not_completed")
    assert [poll(api, job_id), poll(api, job_id)] == ["processing", "completed"]


def test_a_job_can_take_time(fake, local):
    """`job_seconds` is not shortened by polling."""
    fake.job_seconds, fake.job_polls = 600, 1
    job_id = local.buy()
    assert {poll(local, job_id) for _ in range(3)} == {"processing"}
    fake.advance(600)
    assert poll(local, job_id) == "completed"


def test_a_full_queue_refuses_and_frees_the_key(fake, api, refusal):
    """Running 2 and queueing 10, the 13th submit is refused, and works once a job has ended."""
    fake.concurrency_limit, fake.queued_jobs_limit, fake.retry_after_seconds = 2, 10, 30
    fake.hold()
    ids = [api.buy() for _ in range(12)]
    refused = api.video("k")
    limits = refused.json()["error"]["details"]["generation_limits"]
    assert refusal(refused) == (429, "queue_full")
    assert refused.headers["retry-after"] == "30"
    assert (limits["active_generation_jobs"], limits["queued_generation_jobs"]) == (2, 10)

    fake.release(ids[0])
    assert list(map(fake.status, ids[:4])) == ["completed", "processing", "processing", "queued"]
    assert api.video("k").status_code == 202
    fake.release()
    assert {fake.status(charge.id) for charge in fake.charges} == {"completed"}


def test_unpolled_jobs_drain_in_turn(fake, local):
    """Jobs that nobody polls end one after another, each starting when the last ended."""
    fake.concurrency_limit, fake.job_polls, fake.unpolled_seconds = 1, 100, 600
    ids = [local.buy() for _ in range(4)]
    fake.advance(1500)
    assert list(map(fake.status, ids)) == ["completed", "completed", "processing", "queued"]
    assert local.job(ids[0])["completed_at"] == local.job(ids[1])["started_at"]


def test_raising_the_limit_starts_waiting_jobs(fake, local):
    """A change to `concurrency_limit` applies to jobs that are already queued."""
    fake.concurrency_limit = 0
    job_id = local.buy()
    assert fake.status(job_id) == "queued"
    fake.concurrency_limit = 1
    assert fake.status(job_id) == "completed"


def test_a_queued_job_can_be_cancelled(fake, api, refusal):
    """Cancelling before the start refunds, frees the room, and is safe to repeat."""
    fake.concurrency_limit, fake.queued_jobs_limit = 1, 1
    fake.hold("queued")
    job_id, other = api.buy(), api.buy()
    replies = [api.post(f"/v1/jobs/{job_id}/cancel").json()["data"] for _ in range(2)]
    assert [(r["canceled"], r["idempotency_hit"]) for r in replies] == [(True, False), (True, True)]
    assert api.video().status_code == 202
    fake.release()
    assert refusal(api.get(f"/v1/jobs/{job_id}/result")) == (409, "job_canceled")
    assert fake.status(other) == "completed"
    assert [charge.refunded for charge in fake.charges] == [True, False, False]


def test_a_started_job_cannot_be_cancelled(fake, api, refusal):
    """A running or ended job refuses to be cancelled, and is billed."""
    fake.hold()
    cancel = f"/v1/jobs/{api.buy()}/cancel"
    assert refusal(api.post(cancel)) == (409, "job_generation_already_started")
    fake.release()
    assert refusal(api.post(cancel)) == (409, "job_not_cancelable")
    assert not fake.charges[0].refunded


def test_the_list_pages_newest_first(api):
    """The cursor walks every job once, even as new ones arrive, and is absent at the end."""
    ids = [api.buy() for _ in range(4)]
    first = api.get("/v1/jobs", limit=2).json()["data"]
    api.buy()
    last = api.get("/v1/jobs", limit=2, starting_after=first["next_cursor"]).json()["data"]
    assert [job["id"] for job in first["jobs"] + last["jobs"]] == ids[::-1]
    assert "next_cursor" not in last


def test_the_job_list_filters_by_status_and_type(fake, local):
    """`status` and `type` narrow the list."""
    fake.fail_next_job()
    failed, _ = local.buy(), local.buy()
    assert [j["id"] for j in local.get("/v1/jobs", status="failed").json()["data"]["jobs"]] == [
        failed
    ]
    assert local.get("/v1/jobs", type="image_generation").json()["data"]["jobs"] == []


@pytest.mark.parametrize(
    "query", [{"limit": 0}, {"limit": 101}, {"status": "x"}, {"starting_after": "x"}]
)
def test_the_list_refuses_a_bad_query(local, refusal, query):
    """A limit out of range, an unknown status and a foreign cursor are each a 400."""
    assert refusal(local.get("/v1/jobs", **query)) == (400, "invalid_request")


def test_hints_and_the_optional_job_follow_the_settings(fake, local):
    """The poll hint is in the body and the header, and `job` can be left out."""
    fake.poll_after_seconds, fake.job_in_replies, fake.job_polls = 2, False, 1
    reply = local.get(f"/v1/jobs/{local.buy()}/status")
    assert reply.json()["data"]["next_poll_after_seconds"] == 2
    assert reply.headers["x-sume-poll-after"] == "2"
    assert "job" not in reply.json()["data"]


def test_sync_mode_answers_2xx_either_way(fake, local):
    """A `sync` submit is a 200 if the job is done and a 202 if not, and neither is a replay."""
    done = local.video(mode="sync")
    fake.hold()
    assert (done.status_code, local.video(mode="sync").status_code) == (200, 202)
    assert (done.json()["data"]["result_ready"], done.json()["data"]["idempotency_hit"]) == (
        True,
        False,
    )


@pytest.mark.parametrize(("visible_to", "sibling_sees"), [("workspace", True), ("api_key", False)])
def test_a_second_key_sees_jobs_and_runs_only_if_set(fake, local, visible_to, sibling_sees):
    """The buyer always reads and lists what it bought, and another workspace never does."""
    fake.jobs_visible_to = visible_to
    urls = [f"/v1/jobs/{local.buy()}", local.run().json()["data"]["status_url"]]
    sibling, stranger = local.using(fake.add_key()), local.using(fake.add_key("other"))
    for caller, sees in (local, True), (sibling, sibling_sees), (stranger, False):
        assert [caller.get(url).status_code for url in urls] == [200 if sees else 404] * 2
        assert len(caller.get("/v1/jobs").json()["data"]["jobs"]) == sees


def test_a_forgotten_job_is_a_404_and_stays_charged(fake, local):
    """A forgotten job cannot be read, cancelled or listed, but its key still replays."""
    job_id = local.buy("k")
    fake.forget_job(job_id)
    replies = [local.get(f"/v1/jobs/{job_id}{end}") for end in ("", "/status", "/result")]
    replies.append(local.post(f"/v1/jobs/{job_id}/cancel"))
    assert [reply.status_code for reply in replies] == [404] * 4
    assert local.get("/v1/jobs").json()["data"]["jobs"] == []
    assert local.buy("k") == job_id
    assert [charge.refunded for charge in fake.charges] == [False]


def test_a_job_can_end_as_expired(fake, local, refusal):
    """An expired job has ended, has no error and no result, and is refunded."""
    fake.expire_next_job()
    job_id = local.buy()
    data = local.get(f"/v1/jobs/{job_id}/status").json()["data"]
    assert (data["sume_status"], data["terminal"], data["job"]["error"]) == ("expired", True, None)
    assert refusal(local.get(f"/v1/jobs/{job_id}/result")) == (409, "job_failed")
    assert fake.charges[0].refunded
