from functools import reduce

import pytest

SHAPES = {
    "flat": ("data.status", ["running", "completed", "failed"], "data.artifacts"),
    "nested": ("data.run.status", ["RUNNING", "SUCCEEDED", "FAILED"], "data.run.output.artifacts"),
    "bare": ("status", ["in_progress", "done", "error"], "outputs"),
    "job": ("data.status", ["IN_PROGRESS", "COMPLETED", "FAILED"], "data.job.result.artifacts"),
}


def at(path, reply):
    return reduce(dict.__getitem__, path.split("."), reply.json())


@pytest.mark.parametrize("shape", SHAPES)
def test_a_run_is_followed_through_its_status_url(fake, api, shape):
    """Each shape has its own words for a run's progress, and its own place for the artifacts."""
    status, words, artifacts = SHAPES[shape]
    fake.run_shape, fake.job_polls = shape, 1
    url = at("data.status_url", api.run())
    running, done = api.get(url), api.get(url)
    fake.job_polls = 0
    fake.fail_next_job()
    failed = api.get(at("data.status_url", api.run()))

    assert [at(status, reply) for reply in (running, done, failed)] == words
    assert api.http.get(at(artifacts, done)[0]["url"]).is_success
    assert "content_policy_rejected" in failed.text
    assert ("usd" in done.text) == (shape != "bare")


def test_no_other_path_finds_a_run(local):
    """A client that guesses a run's path, and ignores `status_url`, gets a 404."""
    run_id = at("data.id", local.run())
    guesses = [f"/v1/jobs/{run_id}", f"/v1/jobs/{run_id}/status", f"/v1/runs/{run_id}"]
    assert {local.get(path).status_code for path in guesses} == {404}


@pytest.mark.parametrize("beside", [False, True])
def test_a_setting_chooses_where_the_hit_flag_is(fake, local, beside):
    """A replay has the flag in `data` or beside it, and a first receipt has none."""
    fake.hit_beside_data = beside
    assert "idempotency_hit" not in local.run("k").text
    replay = local.run("k").json()
    assert ("idempotency_hit" in replay, "idempotency_hit" in replay["data"]) == (
        beside,
        not beside,
    )


@pytest.mark.parametrize(("listed", "keys"), [(False, []), (True, ["k"])])
def test_a_setting_puts_runs_in_the_job_list(fake, local, listed, keys):
    """Runs are in the job list, with their keys, only if chosen."""
    fake.runs_in_job_list = listed
    local.run("k")
    assert [job["idempotency_key"] for job in at("data.jobs", local.get("/v1/jobs"))] == keys
