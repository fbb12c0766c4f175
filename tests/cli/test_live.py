import json
from decimal import Decimal
from pathlib import Path

import pytest

FREE = {"job_list", "error_code", "balance", "catalog", "estimate", "clamp", "route_price"}
OUT_OF_REACH = {"second_key", "key_lifetime", "refusals", "runs", "uploads", "webhooks"}


def named(ran, status):
    return {row["name"] for row in ran.json["assumptions"] if row["status"] == status}


def detail(ran, name):
    return next(row["detail"] for row in ran.json["assumptions"] if row["name"] == name)


def spent(fake):
    return sum(charge.usd for charge in fake.charges)


def ignore_keys(fake):
    fake.key_lifetime_seconds = 0


def test_it_is_free_without_a_limit(cli, fake):
    """The free checks hold, the rest are untested, and no submit is sent."""
    ran = cli("live --json")
    assert (ran.status, named(ran, "held"), named(ran, "failed")) == (0, FREE, set())
    assert ran.json["purchase"] is None and fake.submits == []
    assert "Nothing was bought." in cli("live").out


def test_with_a_limit_it_buys_the_cheapest_image_once(cli, fake):
    """Sume answers the repeat and the conflict, and all that can be tested holds."""
    ran = cli("live --json --max-usd '$0.09'")
    assert (ran.status, named(ran, "failed"), named(ran, "untested")) == (0, set(), OUT_OF_REACH)
    assert [submit.status for submit in fake.submits] == [202, 200, 409]
    [charge] = fake.charges
    assert ran.json["purchase"] == {
        "model": "flux-2-pro",
        "idempotency_key": charge.idempotency_key,
        "job_ids": [charge.id],
        "submits": 3,
        "estimate_usd": "0.03",
        "cost_usd": "0.03",
        "worst_case_usd": "0.09",
    }


def test_it_can_be_run_again(cli, fake):
    """A second run has a key of its own, and tells a person what it bought."""
    cli("live --max-usd 1")
    ran = cli("live --max-usd 1")
    assert ran.status == 0 and "17 held, 0 failed, 6 untested" in ran.out
    assert fake.charges[1].id in ran.out and fake.charges[1].idempotency_key in ran.err


@pytest.mark.parametrize(
    ("visible_to", "finding", "status"), [("workspace", "held", 0), ("api_key", "failed", 1)]
)
def test_it_asks_whether_a_second_key_can_read_a_job(
    cli, fake, buy, monkeypatch, visible_to, finding, status
):
    """It needs a job to read, buys none for that, and does not show the second key."""
    fake.jobs_visible_to = visible_to
    monkeypatch.setenv("SUME_SECOND_API_KEY", second := fake.add_key())
    no_job = cli("live --json")
    assert no_job.status == 1 and "second_key" in named(no_job, "untested")
    buy()
    ran = cli("live --json")
    assert "second_key" in named(ran, finding) and second not in ran.out
    assert (ran.status, len(fake.charges)) == (status, 1)


def test_the_same_key_twice_proves_nothing(cli, fake, buy, monkeypatch):
    """A key can always read its own job."""
    buy()
    monkeypatch.setenv("SUME_SECOND_API_KEY", f" {fake.api_key}\r\n")
    assert "second_key" in named(cli("live --json"), "untested")


def test_an_estimate_may_clamp_or_refuse_too_long_a_video(cli, fake):
    """Either way the client can tell that it has no price for the duration that it asked."""
    fake.estimate_clamps_duration = True
    assert detail(cli("live --json"), "clamp") == "16 s became 15."
    estimate = "/v1/open/estimate"
    fake.faults.skip(on=estimate, times=3).error("invalid_request", on=estimate)
    ran = cli("live --json")
    assert (ran.status, detail(ran, "clamp")) == (0, "It refused.")


def test_it_opens_no_ledger(cli, monkeypatch, tmp_path):
    """Not the variable's, nor the default one, and it refuses to be given another."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert cli("live --max-usd 1").status == 0
    monkeypatch.delenv("SUME_LEDGER_URL")
    assert cli("live --max-usd 1").status == 0
    assert cli("--ledger", f"sqlite:///{tmp_path}/a.db", "live").status == 2
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("limit", ["0", "0.089"])
def test_a_limit_must_cover_three_images(cli, fake, limit):
    """Below that nothing is sent, and the least limit is named."""
    ran = cli("live --json --max-usd", limit)
    assert (ran.status, fake.submits) == (1, [])
    assert "--max-usd 0.09" in detail(ran, "receipt")


def test_it_buys_the_lowest_tier_of_the_recorded_catalog(cli, fake, shared_data):
    """It asks for the lowest tier of a model that needs only a prompt, and allows for the top."""
    catalog = json.loads((shared_data / "recorded" / "open_catalog_subset_200.json").read_text())
    fake.prices = {"gpt-image-2": "0.006", "qwen-image-layered": "0.001"}
    fake.faults.rewrite(lambda _: catalog, on="/v1/open/catalog", times=2)
    assert "--max-usd 0.66" in detail(cli("live --json --max-usd 0.65"), "receipt")
    # The recording is four rows of the catalog, and none of them names a route.
    assert named(cli("live --json --max-usd 0.66"), "failed") == {"route_price"}
    [charge] = fake.charges
    assert charge.body.items() >= {"model": "gpt-image-2", "quality": "low"}.items()


def test_the_estimate_outranks_the_catalog(cli, fake):
    """A model that is listed as cheap and estimated as dear is passed over."""
    fake.faults.call(lambda _: setattr(fake, "prices", {"flux-2-pro": 0.2}), on="/v1/open/catalog")
    assert cli("live --json --max-usd 1").json["purchase"]["model"] == "gpt-image-2"


def test_the_limit_holds_if_sume_ignores_keys(cli, fake):
    """It charges for all three submits, and that is within the limit."""
    ignore_keys(fake)
    ran = cli("live --json --max-usd 0.09")
    assert (ran.status, named(ran, "failed")) == (1, {"replay", "conflict", "one_job"})
    assert ran.json["purchase"]["job_ids"] == [charge.id for charge in fake.charges]
    assert spent(fake) == Decimal("0.09")


@pytest.mark.parametrize(("cost", "submits"), [("0.20", 1), ("0.10", 2)])
def test_the_limit_holds_if_sume_also_bills_above_its_estimate(cli, fake, cost, submits):
    """The first bill is seen before anything more is sent, and the limit holds."""
    ignore_keys(fake)
    fake.bill_next_job(cost, times=3)
    ran = cli("live --json --max-usd 0.25")
    assert "cost" in named(ran, "failed") and "--max-usd" in detail(ran, "conflict")
    assert (len(fake.submits), spent(fake)) == (submits, Decimal("0.20"))


def test_the_limit_holds_if_sume_charges_for_refusals(cli, fake):
    """The client's resend after a 402 that looks stale counts against the limit too."""
    ignore_keys(fake)
    for _ in range(3):
        fake.faults.error("insufficient_funds", when="after", details={"required_usd": 0.03}).skip()
    cli("live --max-usd 0.09")
    assert spent(fake) == Decimal("0.09")


def test_a_lost_reply_is_not_resent(cli, fake):
    """Whether a resend is safe is the very thing in question."""
    fake.faults.drop()
    ran = cli("live --json --max-usd 1")
    assert (ran.status, named(ran, "held"), named(ran, "failed")) == (1, FREE, set())
    assert len(fake.submits) == 1
    assert "ledger resolve" not in ran.out  # the ledger is gone with the process


@pytest.mark.parametrize(
    "trouble",
    [
        pytest.param(lambda fake: fake.hold(), id="never ends"),
        pytest.param(lambda fake: fake.fail_next_job(), id="fails"),
        pytest.param(lambda fake: setattr(fake, "capture_polls", 1000), id="never settles"),
    ],
)
def test_nothing_follows_an_unknown_cost(cli, fake, trouble):
    """The repeat and the conflict are left untested."""
    trouble(fake)
    ran = cli("live --json --max-usd 1 --wait 0s")
    assert (ran.status, len(fake.submits), named(ran, "failed")) == (1, 1, set())
    assert named(ran, "untested") >= {"cost", "replay", "conflict"}


def test_a_cost_that_settles_late_is_waited_for(cli, fake):
    """A job can complete before its cost is final."""
    fake.capture_polls = 3
    assert cli("live --max-usd 1").status == 0


def without(*path):
    def change(reply):
        for name in path[:-1]:
            reply = reply[name]
        del reply[path[-1]]

    return change


def unkeyed(reply):
    for job in reply["data"]["jobs"]:
        del job["idempotency_key"]


def unrouted(reply):
    for row in reply["data"]["models"]:
        row["capabilities"].pop("routes", None)


BREAKAGES = {
    "job_list": lambda faults: faults.rewrite(without("data", "jobs"), on="/v1/jobs"),
    "error_code": lambda faults: faults.html(404, on="poll"),
    "balance": lambda faults: faults.error("not_found", on="/v1/open/balance"),
    "catalog": lambda faults: faults.rewrite(lambda _: {"data": []}, on="/v1/open/catalog"),
    "estimate": lambda faults: faults.rewrite(without("data"), on="/v1/open/estimate", rate=1),
    "clamp": lambda faults: faults.rewrite(
        without("data", "billing"), on="/v1/open/estimate", rate=1
    ),
    "route_price": lambda faults: faults.rewrite(unrouted, on="/v1/open/catalog"),
    "receipt": lambda faults: faults.rewrite(without("data")),
    "key_in_list": lambda faults: faults.rewrite(unkeyed, on="/v1/jobs", rate=1),
    "result": lambda faults: faults.skip(on="poll", times=2).rewrite(
        without("data", "job", "result", "artifacts"), on="poll"
    ),
    "download": lambda faults: faults.html(403, on="download", rate=1),
    "replay_flag": lambda faults: faults.skip().rewrite(without("data", "idempotency_hit")),
    "conflict": lambda faults: faults.skip(times=2).error("invalid_request"),
    "conflict_job": lambda faults: faults.skip(times=2).rewrite(without("error", "details")),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_a_broken_assumption_is_named(cli, fake, name):
    """It fails, and no other is blamed."""
    BREAKAGES[name](fake.faults)
    ran = cli("live --json --max-usd 0.09")
    assert (ran.status, named(ran, "failed")) == (1, {name})
    assert spent(fake) <= Decimal("0.03")


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        (lambda fake: fake.revoke_key(fake.api_key), "unauthorized"),
        (lambda fake: fake.top_up(-fake.balance()), "insufficient_funds"),
        (lambda fake: fake.faults.error("overloaded"), "overloaded"),
    ],
)
def test_bad_luck_is_no_evidence(cli, fake, trouble, cause):
    """A bad key, an empty balance or an outage fails the command and no assumption."""
    trouble(fake)
    ran = cli("live --json --max-usd 1")
    assert (ran.status, named(ran, "failed"), fake.charges) == (1, set(), [])
    assert cause in ran.out


def test_the_manual_has_every_assumption(cli):
    """Each name in the report can be looked up in docs/assumptions.md."""
    manual = (Path(__file__).parents[2] / "docs" / "assumptions.md").read_text()
    names = [row["name"] for row in cli("live --json").json["assumptions"]]
    assert names and [name for name in names if f"`{name}`" not in manual] == []
