import contextvars
import random
from decimal import Decimal
from itertools import islice

import httpx
import pytest

from sume_client import (
    Budget,
    BudgetExceededError,
    InputError,
    JobFailedError,
    OutcomeUnknownError,
    SumeError,
)
from tests.support.released import run_released

SHARED = {"model": "flux-2-pro", "generation_spend_cap_usd": 1}


@pytest.fixture
def run(fake, sume):
    """Runs a batch and returns its items in order. Its quote must equal what it is charged."""

    def run(entries, client=sume, **options):
        entries = [each if isinstance(each, dict) else {"prompt": each} for each in entries]
        method, before = client.image_router.generate, len(fake.charges)
        plan = client.quote_batch(method, entries, **SHARED, **options)
        assert len(fake.charges) == before
        items = sorted(client.batch(method, entries, **SHARED, **options), key=lambda i: i.index)
        assert plan.total_usd == Decimal("0.03") * (len(fake.charges) - before)
        assert [q.already_paid for q in plan.items] == [item.already_paid for item in items]
        assert [item.entry for item in items] == entries
        return items

    return run


def failures(items):
    return [item.index for item in items if isinstance(item.error, JobFailedError)]


def test_c33_only_the_failed_entry_is_bought_again(fake, run):
    """Five entries with one failure, retried twice, are six charges."""
    fake.fail_next_job()
    assert failures(run("abcde")) == failures(run("abcde")) == [0]
    retried = run("abcde", retry_failed=True)
    assert [item.already_paid for item in retried] == [False, True, True, True, True]
    for again in (run("abcde", retry_failed=True), run("abcde")):
        assert [item.result.id for item in again] == [item.result.id for item in retried]
    assert len(fake.charges) == 6


@pytest.mark.parametrize(("label", "takes"), [({}, "0 1 2"), ({"take": "b"}, "b b.1 b.2")])
def test_each_run_retries_once_until_the_job_succeeds(fake, sume, run, label, takes):
    """Identical entries keep their own retries, whose stored names never change."""
    fake.fail_next_job(times=3 + 3)
    assert failures(run("aaa", **label)) == [0, 1, 2]
    assert failures(run("aaa", retry_failed=True, **label)) == [0, 1, 2]
    assert (failures(run("aaa", **label)), len(fake.charges)) == ([0, 1, 2], 6)
    assert len({item.result.id for item in run("aaa", retry_failed=True, **label)}) == 3
    assert {claim.take for claim in sume.ledger.claims()} == {
        take + suffix for take in takes.split() for suffix in ("", ".retry1", ".retry2")
    }


def test_a_failure_that_nobody_has_seen_is_retried(fake, connect, run, sqlite_ledger):
    """The process that bought the job died before the job ended."""
    fake.fail_next_job()
    connect(ledger=sqlite_ledger).image_router.generate(prompt="a", **SHARED)
    assert failures(run("a", connect(ledger=sqlite_ledger), retry_failed=True)) == []
    assert len(fake.charges) == 2


def test_a_running_job_is_not_bought_again(fake, sume, run):
    """Even if it fails during the run, which the quote could not have known."""
    fake.job_polls = 3
    fake.fail_next_job()
    sume.image_router.generate(prompt="a", **SHARED)
    assert (failures(run("a", retry_failed=True)), len(fake.charges)) == ([0], 1)


def test_a_cancelled_job_is_retried(fake, sume, run):
    """It ends in a `JobFailedError` too, and was refunded."""
    fake.hold(at="queued")
    assert sume.image_router.generate(prompt="a", **SHARED).cancel()
    fake.release()
    assert run("a", retry_failed=True)[0].result.id == fake.charges[1].id


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_lost_reply_is_resent_under_its_own_key(fake, connect, run, when):
    """Whether the retry arrived or not, it is bought once and quoted correctly."""
    sume = connect(max_retries=0)
    fake.fail_next_job()
    run("a", sume)
    fake.faults.drop(when=when)
    entries = [{"prompt": "a"}]
    (lost,) = sume.batch(sume.image_router.generate, entries, retry_failed=True, **SHARED)
    assert isinstance(lost.error, OutcomeUnknownError)
    assert run("a", sume, retry_failed=True)[0].result.id == fake.charges[1].id
    assert len(fake.charges) == 2


def test_an_unknown_outcome_is_never_bought_again(fake, connect, run):
    """Sume may have forgotten the key, so nothing is sent and the quote says why."""
    sume = connect(max_retries=0, key_retention=0)
    fake.faults.drop(when="before")
    with pytest.raises(OutcomeUnknownError):
        sume.image_router.generate(prompt="a", **SHARED)
    assert isinstance(run("a", sume, retry_failed=True)[0].error, OutcomeUnknownError)
    assert (
        "ledger resolve" in sume.quote(sume.image_router.generate, prompt="a", **SHARED).problems[0]
    )
    assert len(fake.submits) == 1


def test_a_job_whose_status_cannot_be_read_is_not_retried(fake, connect):
    """The quote and the item both say so."""
    sume = connect(max_retries=1)
    fake.fail_next_job()
    sume.image_router.generate(prompt="a", **SHARED)
    fake.faults.error("overloaded", on="poll", rate=1)
    arguments = (sume.image_router.generate, [{"prompt": "a"}])
    (problem,) = sume.quote_batch(*arguments, retry_failed=True, **SHARED).problems
    (item,) = sume.batch(*arguments, retry_failed=True, **SHARED)
    assert isinstance(item.error, SumeError) and problem == f"entry 0: {item.error}"
    assert "not retried" in problem and len(fake.charges) == 1


def test_an_entry_with_its_own_key_is_retried(fake, run):
    """A take cannot change such a key, so the key gets the suffix."""
    fake.fail_next_job()
    for _ in range(3):
        run([{"prompt": "a", "idempotency_key": "row-1"}], retry_failed=True)
    assert [charge.idempotency_key for charge in fake.charges] == ["row-1", "row-1.retry1"]


def test_turning_on_ignore_in_key_buys_nothing_again(fake, connect, run, sqlite_ledger):
    """Entries that differ only in an ignored field become identical, and keep their jobs."""
    entries = [{"prompt": "a", "project_id": str(row)} for row in range(3)]
    fake.fail_next_job(times=2)
    run(entries, connect(ledger=sqlite_ledger))
    before = run(entries, connect(ledger=sqlite_ledger), retry_failed=True)
    sume = connect(ledger=sqlite_ledger, ignore_in_key={"project_id"})
    for _ in range(2):
        after = run(entries, sume, retry_failed=True)
        assert [item.result.id for item in after] == [item.result.id for item in before]
    assert len(fake.charges) == 5


def test_a_resend_within_the_run_is_not_already_paid(fake, run):
    """Sume calls it a repeat, but this run was charged for it."""
    fake.faults.drop()
    assert not run("a")[0].already_paid


@pytest.mark.parametrize("seed", range(3))
def test_a_quote_equals_the_charges_after_any_history(fake, seed):
    """Runs are interrupted, lose replies and have jobs fail. No entry ever succeeds twice."""
    chance, sume = random.Random(seed), fake.client(max_retries=0)
    fake.concurrency_limit, fake.queued_jobs_limit = 2, 1
    call = (sume.image_router.generate, [{"prompt": chance.choice("abc")} for _ in range(8)])
    for _ in range(5):
        fake.fail_next_job(times=chance.randint(1, 3))
        fake.faults.skip(times=chance.randint(1, 3)).drop(when=chance.choice(["before", "after"]))
        run = sume.batch(*call, retry_failed=chance.random() < 0.5, wait_timeout=5, **SHARED)
        list(islice(run, chance.randint(1, 8)))
        fake.faults.clear()
        fake.advance(60)
        if chance.random() < 0.6:
            options, before = {"retry_failed": chance.random() < 0.5, **SHARED}, len(fake.charges)
            plan = sume.quote_batch(*call, **options)
            list(sume.batch(*call, **options))
            assert plan.total_usd == Decimal("0.03") * (len(fake.charges) - before)
    list(sume.batch(*call, **SHARED))  # settles any lost reply
    while sume.quote_batch(*call, retry_failed=True, **SHARED).total_usd:
        list(sume.batch(*call, retry_failed=True, **SHARED))
    assert sum(not charge.refunded for charge in fake.charges) == 8


def test_retry_failed_must_be_a_boolean(sume):
    """The text "false" from a settings file would otherwise buy the retries."""
    for function in (sume.batch, sume.quote_batch):
        with pytest.raises(InputError, match="retry_failed"):
            function(sume.image_router.generate, [], retry_failed="false", **SHARED)


@pytest.mark.parametrize("view_has", ["method", "batch"])
def test_a_views_budgets_and_tags_apply(fake, view_has):
    """It does not matter whether the view gives the method or runs the batch."""
    sume = fake.client()
    acme = sume.with_options(budgets=[Budget("acme", 0.03)], tags={"tenant": "acme"})
    owner, runner = (acme, sume) if view_has == "method" else (sume, acme)
    items = runner.batch(owner.image_router.generate, [{"prompt": "a"}] * 2, **SHARED)
    assert {type(item.error) for item in items} == {type(None), BudgetExceededError}
    assert [claim.tags for claim in sume.ledger.claims()] == [{"tenant": "acme"}]


def test_two_unrelated_views_are_refused(fake):
    """Either choice would skip the other's budget."""
    sume = fake.client()
    acme, globex = (sume.with_options(budgets=[Budget(name, 1)]) for name in ("acme", "globex"))
    with pytest.raises(InputError, match="another view"):
        acme.batch(globex.image_router.generate, [], **SHARED)


async def test_requests_see_the_callers_context_variables(fake):
    """So that traces keep their parent, in threads and in tasks."""
    trace, seen = contextvars.ContextVar("trace", default=None), []

    def handle(request):
        seen.append(trace.get())
        return fake.transport.handle_request(request)

    options = {"transport": httpx.MockTransport(handle)}
    sync, aio = fake.client(**options), fake.async_client(**options)
    entries = [{"prompt": "a"}] * 4
    trace.set("parent")
    items = list(sync.batch(sync.image_router.generate, entries, **SHARED))
    items += [i async for i in aio.batch(aio.image_router.generate, entries, take="b", **SHARED)]
    assert all(item.result for item in items) and len(fake.charges) == 8
    assert set(seen) == {"parent"}


@pytest.mark.parametrize("flavour", ["sync"])
def test_a_batch_of_the_release_is_continued(fake, connect, run, socket_options, sqlite_ledger):
    """Its takes are found, and its failure is retried."""
    fake.fail_next_job()
    script = """
        import sys
        from sume_client import Sume
        sume = Sume(api_key=sys.argv[1], base_url=sys.argv[2], ledger=sys.argv[3])
        entries = [{"model": "flux-2-pro", "prompt": prompt} for prompt in "aab"]
        items = sume.batch(sume.image_router.generate, entries, generation_spend_cap_usd=1)
        print(*[item.result.id for item in items if item.index == 2])
    """
    printed = run_released(script, fake.api_key, socket_options["base_url"], sqlite_ledger)
    items = run("aab", connect(ledger=sqlite_ledger, **socket_options), retry_failed=True)
    assert (failures(items), items[2].result.id, len(fake.charges)) == ([], printed, 4)
