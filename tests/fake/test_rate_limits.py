import pytest

ESTIMATE = ("/v1/open/estimate", {"model": "kling-4", "input": {}})


def allowance(reply):
    return [int(reply.headers[f"ratelimit-{name}"]) for name in ("limit", "remaining", "reset")]


def test_reads_are_limited_for_a_window(fake, api, refusal):
    """Headers count down, a read over the limit gets a counted 429, and a new window resets it."""
    fake.read_limit = 2
    assert allowance(api.get("/v1/jobs")) == [2, 1, 60]
    assert allowance(api.get("/v1/jobs/unknown"))[:2] == [2, 0]
    fake.advance(30)
    refused = api.get("/v1/jobs")
    assert refusal(refused) == (429, "rate_limited")
    assert 0 < allowance(refused)[2] == int(refused.headers["retry-after"]) <= 30
    assert fake.rate_limited == fake.requests[-1:]
    fake.advance(30)
    assert allowance(api.get("/v1/jobs")) == [2, 1, 60]


def test_each_key_has_its_own_reads_and_writes(fake, local):
    """Reads, writes and keys are counted apart. A limited submit buys nothing and frees its key."""
    fake.read_limit = fake.write_limit = 1
    other = local.using(fake.add_key())
    replies = [local.video("a"), local.get("/v1/jobs"), other.video("b"), local.video("c")]
    assert [reply.status_code for reply in replies] == [202, 200, 202, 429]
    assert len(fake.charges) == 2
    fake.advance(60)
    assert local.video("c").status_code == 202


@pytest.mark.parametrize(("shared", "submit"), [(True, 429), (False, 202)])
def test_an_estimate_is_a_write(fake, local, shared, submit):
    """Estimates are limited as writes, with the key's submits or apart from them."""
    fake.write_limit, fake.estimates_use_write_limit = 1, shared
    assert [local.post(*ESTIMATE).status_code for _ in range(2)] == [200, 429]
    assert local.video().status_code == submit


def test_there_is_no_limit_by_default(local):
    """Without a limit there are no headers."""
    assert "ratelimit-limit" not in local.get("/v1/jobs").headers
