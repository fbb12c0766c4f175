import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest


def test_a_repeat_gets_the_first_receipt(fake, api):
    """The same key and body, in any field order, is charged once and flagged."""
    first = api.video("k", prompt="A cup", duration=5)
    again = api.video("k", duration=5, prompt="A cup")
    assert (first.status_code, again.status_code) == (202, 200)
    assert [r.json()["data"]["idempotency_hit"] for r in (first, again)] == [False, True]
    assert first.json()["data"]["job"] == again.json()["data"]["job"]
    assert len(fake.charges) == 1


def test_without_a_key_each_submit_is_bought(fake, api):
    """Nothing but the key protects a repeat."""
    assert api.buy() != api.buy()
    assert len(fake.charges) == 2


def test_another_body_conflicts(api, refusal):
    """A key reused with another body gets a 409 that names the first job; the cap is part of it."""
    first = api.buy("k")
    reply = api.video("k", prompt="Other")
    assert refusal(reply) == (409, "idempotency_conflict")
    assert reply.json()["error"]["details"]["job_id"] == first
    api.run("r", cap=2)
    assert refusal(api.run("r", cap=3)) == (409, "idempotency_conflict")


def test_keys_can_be_forgotten(fake, local):
    """A key that has expired or been forgotten buys again, and its jobs stay listed."""
    fake.key_lifetime_seconds = 600
    assert local.buy("k") == local.buy("k")
    fake.advance(601)
    local.buy("k")
    fake.forget_keys()
    local.buy("k")
    jobs = local.get("/v1/jobs").json()["data"]["jobs"]
    assert [job["idempotency_key"] for job in jobs] == ["k", "k", "k"]


@pytest.mark.parametrize(
    ("scope", "rotated", "other_route"),
    [("workspace", 200, 409), ("api_key", 202, 409), ("route", 200, 202)],
)
def test_the_scope_decides_who_shares_a_key(fake, local, scope, rotated, other_route):
    """The scope decides whether another API key or route shares a key; no workspace does."""
    fake.key_scope = scope
    local.video("k")
    assert local.using(fake.add_key()).video("k").status_code == rotated
    assert local.run("k").status_code == other_route
    assert local.using(fake.add_key("other")).video("k").status_code == 202


@pytest.mark.parametrize(("by_value", "status"), [(True, 200), (False, 409)])
def test_a_setting_chooses_whether_2_equals_2_point_0(fake, local, by_value, status):
    """`2` and `2.0` are one body or two, as chosen."""
    fake.compare_numbers_by_value = by_value
    local.run("k", cap=2)
    assert local.run("k", cap=2.0).status_code == status


@pytest.mark.parametrize(("keeps", "charges"), [(True, 1), (False, 2)])
def test_a_setting_chooses_whether_a_failed_job_keeps_its_key(fake, local, keeps, charges):
    """A failed job keeps or frees its key, as chosen."""
    fake.failed_job_keeps_key = keeps
    fake.fail_next_job()
    local.video("k")
    local.video("k")
    assert len(fake.charges) == charges


@pytest.mark.parametrize(("keeps", "status"), [(True, 402), (False, 202)])
def test_a_setting_chooses_whether_a_402_keeps_its_key(fake, local, keeps, status):
    """After a top-up the old key is still refused or works, as chosen; a new one works."""
    fake.refusal_keeps_key = keeps
    fake.top_up(-fake.balance())
    assert local.video("k").status_code == 402
    fake.top_up(5)
    assert local.video("k").status_code == status
    assert local.video("new").status_code == 202


def test_a_replay_can_show_progress(fake, local):
    """With `replay_shows_progress`, a replay has the job's present status."""
    fake.replay_shows_progress = True
    statuses = [local.video("k").json()["data"]["job"]["status"] for _ in range(2)]
    assert statuses == ["queued", "completed"]


@pytest.mark.parametrize(
    ("code", "status"),
    [("idempotency_conflict", 409), ("idempotency_in_progress", 409), ("rate_limited", 429)],
)
def test_a_duplicate_in_flight_can_be_refused(fake, api, refusal, code, status):
    """A duplicate gets the chosen error until the first request is answered."""
    fake.duplicate_in_flight = code
    duplicates = []
    fake.faults.call(lambda _: duplicates.append(api.video("k")))
    api.video("k")
    assert refusal(duplicates[0]) == (status, code)
    assert api.video("k").status_code == 200


def test_a_duplicate_in_flight_waits(fake, api):
    """By default a duplicate has no reply until the first request has, and is then a replay."""
    accepted, go_on = threading.Event(), threading.Event()
    fake.faults.call(lambda _: (accepted.set(), go_on.wait(10)))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(api.video, "k")
        accepted.wait(10)
        patient = pool.submit(api.video, "k")
        with pytest.raises(httpx.ReadTimeout):
            api.video("k", timeout=0.05)
        go_on.set()
    assert (first.result().status_code, patient.result().status_code) == (202, 200)
    assert len(fake.charges) == 1


def test_racing_threads_buy_each_key_once(fake, api):
    """Many threads that send the same keys leave one charge for each key."""
    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(api.buy, [f"k{n // 8}" for n in range(160)]))
    assert len(ids) == len(fake.charges) == 20


@pytest.mark.parametrize(
    ("names", "named"), [("nothing", []), ("jobs", [0]), ("everything", [0, 1, 2])]
)
def test_a_setting_chooses_what_a_conflict_names(fake, local, names, named):
    """A conflict can name the first job, nothing, or also a run and a job that is in flight."""
    fake.conflict_names, fake.duplicate_in_flight = names, "idempotency_conflict"
    local.video("job")
    local.run("run")
    conflicts = [local.video("job", prompt="Other"), local.run("run", cap=3)]
    fake.faults.call(lambda _: conflicts.append(local.video("in flight")))
    local.video("in flight")
    errors = [reply.json()["error"] for reply in conflicts]
    details = [error["details"] for error in errors if "details" in error]
    assert [each["job_id"] for each in details] == [fake.charges[n].id for n in named]
    assert all(local.get(each["status_url"]).is_success for each in details)
