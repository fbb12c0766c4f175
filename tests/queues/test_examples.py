"""The two examples on their real engines, with several worker processes and one ledger."""

import hashlib
import itertools
import os
import re
import signal
from decimal import Decimal

import pytest

from sume_client import Budget, Result
from tests.queues.engines import PID_HEADER, WORKERS, Celery, Failure, Temporal
from tests.support.environments import ROOT

#: The examples' budget, which pays for 50 of their videos.
BUDGET, PRICE = Budget("campaign", 40), Decimal("0.80")
AFFORDABLE, TOO_MANY = 50, 5
#: These orders come first. They are more than the workers can run at once.
EARLY = 15
#: The sender of each of these submits is killed once it is accepted, and never gets the reply.
KILL_AT = (20, 30, 40, 50)


@pytest.fixture
def options(fake, postgres):
    with fake.serve() as url:
        yield {"base_url": url, "ledger": postgres.url(), "transport": None}


@pytest.fixture
def environment(fake, options):
    return {
        "SUME_API_KEY": fake.api_key,
        "SUME_API_BASE_URL": options["base_url"],
        "SUME_LEDGER_URL": options["ledger"],
    }


@pytest.fixture(params=["celery", "temporal"])
def engine(request, tmp_path, environment):
    if request.param == "celery":
        engine = Celery(tmp_path, environment, request.getfixturevalue("redis").url())
    else:
        engine = Temporal(tmp_path, environment)
    with engine:
        yield engine


def stored_result(engine, outcome):
    """Check that the order's file is whole, and return its result."""
    result = Result.from_dict(outcome["result"])
    content = (engine.folder / outcome["file"]).read_bytes()
    assert hashlib.sha256(content).hexdigest() == result.output.checksum_sha256
    return result


def test_each_order_is_bought_once_though_workers_die_and_tasks_repeat(fake, options, engine):
    """More orders arrive than the budget pays for, and each arrives twice."""
    submits, killed = itertools.count(1), []

    def kill_some_senders(request):
        if next(submits) in KILL_AT:
            killed.append(request)
            os.kill(int(request.headers[PID_HEADER]), signal.SIGKILL)

    fake.faults.call(kill_some_senders, rate=1)
    fake.hold()
    orders = [(f"acme/order-{n}", f"Video {n}") for n in range(AFFORDABLE + TOO_MANY)]
    deliveries = {order: [engine.order(*order), engine.order(*order)] for order in orders[:EARLY]}
    # No job ends yet, so this would never be true if a worker waited for its job.
    engine.wait_until(lambda: len({r.path for r in fake.requests if r.kind == "poll"}) == EARLY)

    deliveries |= {order: [engine.order(*order), engine.order(*order)] for order in orders[EARLY:]}
    engine.wait_until(lambda: len(fake.charges) >= AFFORDABLE)
    fake.release()
    outcomes = {order: list(map(engine.outcome, both)) for order, both in deliveries.items()}

    jobs = {charge.body["prompt"]: charge.id for charge in fake.charges}
    assert len(fake.charges) == len(jobs) == AFFORDABLE
    for (_, prompt), both in outcomes.items():
        if prompt in jobs:
            results = [stored_result(engine, outcome) for outcome in both]
            assert [(each.id, each.cost_usd) for each in results] == [(jobs[prompt], PRICE)] * 2
        else:
            assert [(each.name, each.fields["budget"]) for each in both] == [
                ("BudgetExceededError", BUDGET.name)
            ] * 2
    assert len(list(engine.folder.glob("videos/*.mp4"))) == AFFORDABLE
    with fake.client(**options) as sume:
        spend = sume.ledger.spend(BUDGET)
    assert (spend.settled_usd, spend.reserved_usd) == (BUDGET.limit_usd, 0)
    assert len(killed) == len(KILL_AT)
    assert len({request.headers[PID_HEADER] for request in fake.submits}) >= WORKERS

    # The ledger answers a late copy by itself, when Sume would buy it again.
    fake.forget_keys()
    order, sent = next(order for order in orders if order[1] in jobs), len(fake.submits)
    assert stored_result(engine, engine.outcome(engine.order(*order))).id == jobs[order[1]]
    assert len(fake.submits) == sent


def test_errors_keep_their_fields_and_only_retryable_ones_are_retried(fake, engine):
    fake.faults.error("invalid_request", details={"field": "prompt"})
    refused = engine.outcome(engine.order("order-1", "A cup"))
    assert isinstance(refused, Failure) and "Simulated invalid_request" in refused.message
    expected = {"code": "invalid_request", "status_code": 400, "retryable": False}
    assert refused.name == "BadRequestError"
    assert refused.fields.items() >= (expected | {"details": {"field": "prompt"}}).items()
    assert len(fake.submits) == 1

    fake.fail_next_job()
    failed = engine.outcome(engine.order("order-2", "A cup"))
    assert (failed.name, failed.fields["job_id"]) == ("JobFailedError", fake.charges[0].id)
    assert failed.fields["reason"] == "content_policy_rejected"

    # More than the client's own retries, so the engine has to try again.
    fake.faults.error("overloaded", times=6)
    assert stored_result(engine, engine.outcome(engine.order("order-3", "A cup")))

    fake.faults.error("rate_limited", retry_after=3600)
    order = engine.order("order-4", "A cup")
    waiting = engine.wait_until(lambda: engine.retried_error(order))
    expected = {"code": "rate_limited", "status_code": 429, "retryable": True, "retry_after": 3600}
    assert waiting.name == "RateLimitError" and waiting.fields.items() >= expected.items()
    assert len(fake.charges) == 2


def test_an_order_survives_the_loss_of_a_whole_celery_worker(fake, tmp_path, environment, redis):
    """No parent process is left to put the task back, so the broker has to."""

    def kill_the_worker(request):
        os.killpg(os.getpgid(int(request.headers[PID_HEADER])), signal.SIGKILL)

    fake.faults.call(kill_the_worker)
    engine = Celery(tmp_path, environment, redis.url())
    engine.visibility_timeout = 0
    with engine:
        result = stored_result(engine, engine.outcome(engine.order("order-1", "A cup")))
    assert [charge.id for charge in fake.charges] == [result.id]
    assert len(fake.submits) == 2


@pytest.mark.parametrize("name", ["celery", "temporal"])
def test_an_example_is_short_and_imports_only_public_names(name):
    source = "".join(path.read_text() for path in (ROOT / "examples" / name).glob("*.py"))
    assert 0 < source.count("\n") < 80
    assert set(re.findall(r"\bsume_client[\w.]*", source)) == {"sume_client"}
