from collections import Counter
from dataclasses import replace

import pytest

from tests.chaos import audit
from tests.chaos.__main__ import main
from tests.chaos.plan import MID_SEND, Plan, Settings
from tests.chaos.storm import SERVERS, run
from tests.support.servers import NotInstalled

SHORT = Settings(seed=1, intents=240, rounds=2, kills_per_step=8, key_retention=0.5)
PROMISES = {audit.ONCE, audit.RECORDED, audit.WITHIN_BUDGET}


@pytest.mark.parametrize("store", SERVERS)
def test_the_promises_survive(store):
    """Kills at every step, faults, forgotten keys and a restart break no promise."""
    try:
        report = run(store, SHORT)
    except NotInstalled as reason:
        pytest.skip(str(reason))
    assert report.failed == {}
    assert report.findings.keys() >= PROMISES


def test_without_the_guard_every_promise_breaks(capsys):
    """The command fails, and names all three promises, when the workers use plain httpx."""
    options = "--store sqlite --intents 60 --rounds 1 --kills-per-step 1 --without guard"
    assert main(options.split()) == 1
    printed = capsys.readouterr().out
    for check in *PROMISES, audit.RIGHT_RECEIPT, audit.BALANCED:
        assert f"FAILED {check}" in printed


def test_without_a_budget_only_the_budget_is_passed():
    """The budget check fails by itself."""
    report = run(
        "sqlite", replace(SHORT, intents=100, rounds=1, kills_per_step=0, without="budget")
    )
    assert report.failed.keys() & PROMISES == {audit.WITHIN_BUDGET}


def test_trusting_a_forgotten_key_pays_twice():
    """The forgotten keys bite: a client that trusts them too long buys again, off the record."""
    alone = replace(SHORT, intents=120, kills_per_step=24, callers=(1,))  # no twin mends a claim
    report = run("sqlite", replace(alone, without="retention"))
    assert report.failed.keys() >= {audit.ONCE, audit.RECORDED}


def test_a_tame_run_fails():
    """A step at which nobody was killed fails the run, and so does buying too little."""
    findings = audit.severity(100, Counter({audit.BOUGHT_IN_STORM: 49}))
    assert f"never: {MID_SEND}" in findings[audit.SEVERE]
    assert findings[audit.PROGRESS]


def test_the_seed_fixes_the_plan():
    """One seed gives the same tasks and kills each time, and another gives others."""
    first, again, other = (list(Plan(replace(SHORT, seed=seed)).rounds()) for seed in (1, 1, 2))
    assert first == again != other
