"""Set SUME_STATEFUL_EXAMPLES, for example to 5000, for a longer search."""

import os

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from sume_client.overrides.transport.exchange import SendMonitor
from tests.stateful.machine import ClientMachine
from tests.stateful.strategies import INTENTS, LOST_REPLIES, RETENTION
from tests.stateful.transport import Behaviour

EXAMPLES = int(os.environ.get("SUME_STATEFUL_EXAMPLES", "50"))


@pytest.mark.parametrize(("store", "examples"), [("memory", EXAMPLES), ("sqlite", EXAMPLES // 10)])
def test_the_promises_hold_in_any_order(flavour, store, examples):
    """No order of calls, faults, cancellations and clock jumps breaks a promise about money."""
    limits = settings(
        max_examples=examples,
        stateful_step_count=20,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: ClientMachine(flavour, store), settings=limits)


def test_the_invariant_catches_a_late_resend(flavour, monkeypatch):
    """Without the check before sending, a step that the search can take is charged twice."""
    monkeypatch.setattr(SendMonitor, "check", lambda self: None)
    machine = ClientMachine(flavour, "memory")
    with machine.cleanup:
        machine.start({}, max_retries=1, timeout=RETENTION)
        late_resend = [Behaviour(), Behaviour(before_send=RETENTION + 1)]
        machine.call(INTENTS[0], LOST_REPLIES[:1], late_resend)
        with pytest.raises(AssertionError, match="charged twice"):
            machine.the_promises_hold()
