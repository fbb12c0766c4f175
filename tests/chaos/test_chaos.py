from collections import Counter
from dataclasses import replace

import pytest

from tests.chaos import audit
from tests.chaos.__main__ import main
from tests.chaos.plan import MID_SEND, Plan, Settings, kind_of
from tests.chaos.run import run
from tests.chaos.stores import STORES
from tests.support.servers import NotInstalled

SHORT = Settings(
    seed=1, intents=240, rounds=2, kills_per_step=8, delays_per_kind=4, key_retention=1
)
TINY = replace(SHORT, intents=80, rounds=1, kills_per_step=0, key_retention=0.8, key_lifetime=1)
PROMISES = {audit.ONCE, audit.RECORDED, audit.WITHIN_BUDGET}


@pytest.mark.parametrize("store", STORES)
def test_the_promises_survive(store):
    """Kills, faults, delays, forgotten keys, and a store that freezes and crashes break nothing."""
    try:
        report = run(store, SHORT)
    except NotInstalled as reason:
        pytest.skip(str(reason))
    assert report.failed == {}
    assert report.findings.keys() >= PROMISES
    resolved = report.events[audit.LEFT_RUN] + report.events[audit.LEFT_UNBOUGHT]
    assert min(resolved, 1) <= len(report.needed_operator) <= resolved  # one may need it twice


def test_without_the_guard_every_promise_breaks(capsys):
    """The command fails, and names all three promises, when the workers use plain httpx."""
    options = "--store sqlite --intents 60 --rounds 1 --kills-per-step 1 --without guard"
    options += " --delays-per-kind 1"
    assert main(options.split()) == 1
    printed = capsys.readouterr().out
    for check in *PROMISES, audit.RIGHT_RECEIPT, audit.BALANCED:
        assert f"FAILED {check}" in printed
    assert "0 intents needed an operator (0.00%)" in printed  # nothing was ever claimed


def test_without_a_budget_only_the_budget_is_passed():
    """Without budgets, the audit finds that a budget of every kind was passed."""
    settings = replace(TINY, delays_per_kind=0, key_retention=0, without="budget")
    report = run("sqlite", settings)
    assert report.failed.keys() & PROMISES == {audit.WITHIN_BUDGET}
    assert set(map(kind_of, report.failed[audit.WITHIN_BUDGET])) == set(audit.REFUSED_BY)


@pytest.mark.parametrize("protection", ["retention", "send-check"])
def test_a_late_resend_pays_twice(protection):
    """A client that trusts keys too long, or does not check just before sending, pays twice."""
    report = run("sqlite", replace(TINY, delays_per_kind=2, callers=(1,), without=protection))
    assert report.failed.keys() >= {audit.ONCE, audit.RECORDED}


@pytest.mark.parametrize("protection", ["rotation", "delivery"])
def test_a_changed_repeat_pays_twice(protection):
    """A client that starts afresh with each API key, or hashes the whole request, pays twice."""
    settings = replace(TINY, intents=20, delays_per_kind=0, key_retention=0, without=protection)
    assert audit.ONCE in run("sqlite", settings).failed


def test_a_run_with_too_few_faults_fails():
    """A step at which nobody was killed fails the run, and so does buying too little."""
    findings = audit.severity(100, Counter({audit.BOUGHT_DURING_FAULTS: 49}))
    assert f"never: {MID_SEND}" in findings[audit.SEVERE]
    assert findings[audit.PROGRESS]


def test_the_seed_fixes_the_plan():
    """One seed gives the same tasks and kills each time, and another gives others."""
    first, again, other = (list(Plan(replace(SHORT, seed=seed)).rounds()) for seed in (1, 1, 2))
    assert first == again != other
