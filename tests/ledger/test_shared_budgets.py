"""`Budget`: limits that many business ids and many workers share."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from sume_client import BadRequestError, Budget, BudgetExceededError, InputError, ReplyLostError
from tests.ledger.test_processes import in_children, succeed
from tests.support.orders import teaser, video

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
TENANT = Budget("tenant:acme", 4, per="month")
DAILY = Budget("everyone", 3, per="day", tz="Asia/Seoul")
MIDNIGHT = datetime(2100, 3, 1, tzinfo=ZoneInfo("Asia/Seoul"))
SECOND = timedelta(seconds=1)


def order(sume, number):
    with suppress(BudgetExceededError):
        return video(sume, business_id=f"order-{number}")


def test_c31_concurrent_orders_stop_at_the_budget(fake, connect, any_ledger):
    """Five of twenty $0.80 orders fit into $4."""
    sume = connect(ledger=any_ledger, budgets=[TENANT])
    with ThreadPoolExecutor(20) as threads:
        receipts = list(threads.map(lambda number: order(sume, number), range(20)))
    assert len(fake.charges) == 20 - receipts.count(None) == 5
    assert sume.ledger.spend(TENANT).total_usd == 4
    assert sum(spend.total_usd for spend in sume.ledger.spends()) == 4


def test_c31_from_several_processes(fake, socket_options, durable_ledger):
    """Four processes with five orders each also buy five in all."""
    sume = fake.client(ledger=durable_ledger, budgets=[TENANT], **socket_options)
    assert succeed(in_children(4, lambda child: [order(sume, f"{child}{n}") for n in range(5)]))
    assert (len(fake.charges), sume.ledger.spend(TENANT).total_usd) == (5, 4)
    sume.close()


def test_c32_a_retry_after_midnight_counts_on_the_first_day(fake, connect, any_ledger, set_clock):
    """Its resend, its settlement and a repeat under more budgets all leave the new day empty."""
    sume = connect(ledger=any_ledger, budgets=[DAILY], max_retries=0)
    set_clock(MIDNIGHT - SECOND)
    fake.faults.drop()
    with pytest.raises(ReplyLostError):
        teaser(sume)
    set_clock(MIDNIGHT + SECOND)
    teaser(sume).wait()
    if any_ledger != "memory://":
        teaser(connect(ledger=any_ledger, budgets=[DAILY, TENANT]))
    first_day = sume.ledger.spend(DAILY, at=date(2100, 2, 28))
    assert (len(fake.charges), first_day.settled_usd, first_day.resets_at) == (1, 2, MIDNIGHT)
    assert sume.ledger.spend(DAILY).total_usd == sume.ledger.spend(TENANT).total_usd == 0


def test_c32_from_several_processes(fake, socket_options, durable_ledger, set_clock):
    """Three processes retry one call after midnight."""
    sume = fake.client(ledger=durable_ledger, budgets=[DAILY], max_retries=0, **socket_options)
    set_clock(MIDNIGHT - SECOND)
    fake.faults.drop()
    with pytest.raises(ReplyLostError):
        teaser(sume)
    set_clock(MIDNIGHT + SECOND)
    assert succeed(in_children(3, lambda _: teaser(sume)))
    totals = [sume.ledger.spend(DAILY, at=MIDNIGHT + step).total_usd for step in (-SECOND, SECOND)]
    assert (len(fake.charges), totals) == (1, [2, 0])
    sume.close()


def test_a_claim_reserves_in_all_its_budgets_or_in_none(fake, any_ledger, set_clock):
    """The error names the full one. A higher limit and a new day both make room."""
    set_clock(MIDNIGHT - SECOND)
    sume = fake.client(ledger=any_ledger, budget_usd=10, budgets=[Budget("all time", 100)])
    teaser(sume.with_options(budgets=[DAILY]), business_id="a")
    with pytest.raises(BudgetExceededError) as caught:
        teaser(sume.with_options(budgets=[DAILY]), business_id="b")
    error = caught.value
    assert (error.budget, error.remaining_usd, error.resets_at) == ("everyone", 1, MIDNIGHT)
    assert [sume.ledger.spend(of).total_usd for of in ("b", Budget("all time", 1))] == [0, 2]
    raised = Budget("everyone", 4, per="day", tz="Asia/Seoul")
    teaser(sume.with_options(budgets=[raised]), business_id="b")
    set_clock(MIDNIGHT)
    teaser(sume.with_options(budgets=[DAILY]), business_id="c")
    assert len(fake.charges) == 3
    sume.close()


def test_a_full_budget_takes_back_what_was_not_spent(fake, connect, any_ledger):
    """A refused call and a run that cost less than its cap both leave room."""
    fake.run_cost_usd = 1
    sume = connect(ledger=any_ledger, budgets=[TENANT])
    fake.faults.error("invalid_request")
    with pytest.raises(BadRequestError):
        teaser(sume)
    for take in range(3):
        teaser(sume, take=take)
    spend = sume.ledger.spend(TENANT)
    assert (spend.budget, spend.settled_usd, spend.reserved_usd) == ("tenant:acme", 2, 2)


def test_a_budget_is_apart_from_a_business_id_of_its_name(sume):
    """Each has its own totals."""
    teaser(sume, business_id="acme")
    assert sume.ledger.spend(Budget("acme", 5)).remaining_usd == 5


@pytest.mark.parametrize(
    ("per", "tz", "at", "resets_at"),
    [
        ("month", "UTC", "2024-01-31T23:59Z", "2024-02-01T00:00Z"),
        ("month", "UTC", "2024-02-29T00:00Z", "2024-03-01T00:00Z"),
        (" Month ", "utc", "2024-12-01T00:00Z", "2025-01-01T00:00Z"),
        ("month", "Asia/Seoul", "2024-01-31T15:00Z", "2024-02-29T15:00Z"),
        ("day", "America/New_York", "2024-03-10T12:00Z", "2024-03-11T04:00Z"),  # 23 hours
        ("day", ZoneInfo("America/Havana"), "2024-03-09T12:00Z", "2024-03-10T05:00Z"),  # no 00:00
    ],
)
def test_periods_follow_the_local_calendar(fake, per, tz, at, resets_at):
    """Also over leap days and clock changes."""
    spend = fake.client().ledger.spend(Budget("a", 1, per, tz), at=datetime.fromisoformat(at))
    assert spend.resets_at.astimezone(UTC) == datetime.fromisoformat(resets_at)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda: {"budgets": [Budget(" ", 1)]}, "name must be"),
        (lambda: {"budgets": [Budget("a", -1)]}, "from 0"),
        (lambda: {"budgets": [Budget("a", float("nan"))]}, "from 0"),
        (lambda: {"budgets": [Budget("a", 1, per="week")]}, "'day' or 'month'"),
        (lambda: {"budgets": [Budget("a", 1, tz="Mars/Olympus")]}, "IANA"),
        (lambda: {"budgets": [Budget("a", 1, tz="../etc/passwd")]}, "IANA"),
        (lambda: {"budgets": [Budget("a", 1, tz="Asia")]}, "IANA"),
        (lambda: {"budgets": [Budget("tenant:acme", 1, per="day")]}, "two periods"),
        (lambda: {"budgets": [Budget("tenant:acme", 1, "month", "Asia/Seoul")]}, "time zones"),
        (lambda: {"budgets": TENANT}, "list of Budget"),
        (lambda: {"budgets": [("a", 1)]}, "must be a Budget"),
        (lambda: {"budgets": [Budget(n, 1) for n in range(40)]}, "at most 32"),
        (lambda: {"tags": {"note": "x" * 256}}, "1 to 255"),
        (lambda: {"tags": {"": "x"}}, "tag's name"),
        (lambda: {"tags": {"a": None}}, "tag 'a'"),
        (lambda: {"tags": ["a"]}, "must be a dict"),
        (lambda: {"tags": dict.fromkeys(range(33), "x")}, "at most 32"),
    ],
)
def test_a_bad_budget_or_tag(fake, options, cause):
    """It is refused with its cause, and nothing is sent."""
    with pytest.raises(InputError, match=cause):
        teaser(fake.client(budgets=[TENANT]).with_options(**options()))
    assert fake.requests == []


def test_one_name_twice_keeps_the_lower_limit(fake):
    """A view cannot lift its client's limit, and the call counts once."""
    sume = fake.client(budgets=[Budget("a", 1)]).with_options(budgets=[Budget("a", 9)])
    video(sume)
    with pytest.raises(BudgetExceededError):
        video(sume, take=1)
    assert sume.ledger.spend(Budget("a", 1)).total_usd == Decimal("0.80")
