import os
import pty
import sys

import pytest

from sume_client import (
    BudgetExceededError,
    InputError,
    JobFailedError,
    QueueFullError,
    SpendCapError,
)
from tests.support.orders import output, start, video


def images(sume, prompts, **options):
    entries = [{"prompt": prompt} for prompt in prompts]
    options = {"generation_spend_cap_usd": 1, "model": "flux-2-pro", **options}
    return sume.batch(sume.image_router.generate, entries, **options)


@pytest.mark.slow
def test_a_batch_that_is_killed_twice(fake, flavour, socket_options, sqlite_ledger, tmp_path):
    """200 entries on a workspace that runs 2 and queues 10 end as 200 charges and 200 files."""
    fake.concurrency_limit, fake.queued_jobs_limit, fake.job_seconds = 2, 10, 0.01
    script = f"""
        entries = [{{"model": "flux-2-pro", "prompt": f"Cup {{n % 150}}"}} for n in range(200)]
        for item in sume.batch(sume.image_router.generate, entries, generation_spend_cap_usd=1):
            sume.download(item.result.output, {str(tmp_path / "out")!r})
    """
    options = {"api_key": fake.api_key, "ledger": sqlite_ledger, **socket_options}
    workers = []
    for submits in (40, 90):
        fake.faults.skip(times=submits).call(lambda _: workers[-1].kill())
        workers.append(start(script, flavour, **options))
        workers[-1].communicate(timeout=120)
        assert workers[-1].returncode == -9 and submits < len(fake.charges) < 200
    output(start(script, flavour, **options))
    assert len(fake.charges) == len(list((tmp_path / "out").glob("[!.]*"))) == 200


def test_a_batch_stays_inside_the_limits(fake, sume):
    """It fills the queue, and is never told that the queue is full."""
    fake.concurrency_limit, fake.queued_jobs_limit, fake.job_polls = 2, 3, 1
    items = list(images(sume, map(str, range(12))))
    assert sorted(item.index for item in items if item.result) == list(range(12))
    assert [submit.status for submit in fake.submits] == [202] * 12
    kinds = "".join(
        request.kind[0] for request in fake.requests if request.kind in ("submit", "poll")
    )
    assert "ssss" in kinds


def test_a_full_queue_is_waited_out(fake, sume):
    """More refusals than max_retries do not fail an entry, even after a lost reply."""
    fake.faults.drop(when="before").error("queue_full", times=8)
    assert [item.error for item in images(sume, "ab")] == [None, None]
    assert len(fake.charges) == 2


def test_a_queue_that_stays_full_ends_the_wait(fake, sume):
    """Each entry ends with the QueueFullError."""
    fake.faults.error("queue_full", rate=1)
    errors = [type(item.error) for item in images(sume, "abc", wait_timeout=0.1)]
    assert errors == [QueueFullError] * 3


def test_identical_entries_are_successive_takes(fake, sume):
    """A rerun buys none, and a batch with another take buys them all."""
    first = {item.index: item.result.id for item in images(sume, "aaa")}
    assert {item.index: item.result.id for item in images(sume, "aaa")} == first
    alone = sume.image_router.generate(
        model="flux-2-pro", prompt="a", take=2, generation_spend_cap_usd=1
    )
    assert (alone.id, len(fake.charges)) == (first[2], 3)
    for take in ("b", "c"):
        list(images(sume, "aaa", take=take))
    assert len(fake.charges) == 9


def test_no_two_entries_share_a_take(fake, sume):
    """A take that another entry uses is skipped, and an ambiguous one is refused."""
    with pytest.raises(InputError, match="take='b'"):
        images(sume, "aa", take=1)
    entries = [{"instruction": "A", "take": take} for take in (1, 0, 0)]
    list(sume.batch(sume.agent.completions.create, entries, generation_spend_cap_usd=1))
    assert len(fake.charges) == 3


def test_an_error_affects_only_its_own_entry(fake, connect):
    """A failed job or a refusal is that entry's error, and the rest go on."""
    sume = connect(budget_usd=0.04)
    fake.fail_next_job()
    entries = [{}, {"generation_spend_cap_usd": 0.01}, {"model": "nano-banana-pro"}, {}]
    shared = {"model": "flux-2-pro", "prompt": "A", "business_id": "order"}
    entries[1]["prompt"] = "B"
    items = sume.batch(sume.image_router.generate, entries, generation_spend_cap_usd=1, **shared)
    errors = {item.index: item.error and type(item.error) for item in items}
    assert errors == {0: JobFailedError, 1: SpendCapError, 2: BudgetExceededError, 3: None}


def test_a_slow_job_does_not_hold_back_the_rest(fake, sume):
    """Items are yielded in the order in which their jobs end."""
    fake.hold()
    fake.faults.call(lambda _: None).call(lambda _: fake.release(fake.charges[1].id))
    items = images(sume, "ab")
    assert next(items).index == 1
    fake.release()
    assert [item.index for item in items] == [0]


def test_runs_can_be_batched(fake, sume):
    """A batch works although a run's receipt states no job limits."""
    entries = [{"instruction": "A"}] * 3
    items = sume.batch(sume.agent.completions.create, entries, generation_spend_cap_usd=1)
    assert {item.result.id for item in items} == {charge.id for charge in fake.charges}
    assert len(fake.charges) == 3


@pytest.mark.parametrize("entry", [{"promt": "A"}, {"prompt": float("nan")}, "A"])
def test_a_bad_entry_stops_the_batch_before_it_starts(fake, sume, entry):
    """The error gives its index."""
    with pytest.raises(InputError, match="entry 1"):
        sume.batch(
            sume.image_router.generate,
            [{"prompt": "A"}, entry],
            model="a",
            generation_spend_cap_usd=1,
        )
    assert fake.requests == []


def test_only_the_clients_own_paid_methods_are_batched(sume, connect):
    """Another client has another ledger and budget."""
    for method in (sume.jobs.get, video, connect().image_router.generate):
        with pytest.raises(InputError, match="client"):
            sume.batch(method, [], generation_spend_cap_usd=1)


def test_the_bar_shows_only_on_a_terminal(sume, capsys, monkeypatch):
    """Nothing is written when stderr is a file."""
    list(images(sume, "ab"))
    assert capsys.readouterr().err == ""
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        list(images(sume, "ab"))
        shown = b""
        while b"\n" not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)
    assert b"0/2 done" in shown and b"[########################] 2/2 done, 0 failed" in shown
