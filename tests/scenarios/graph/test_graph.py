import pytest

from tests.scenarios.graph.harness import play
from tests.scenarios.graph.scenarios import SCENARIOS

EVERY_WAY = [(name, way) for name, scenario in SCENARIOS.items() for way in scenario.ways]


def check(name, folder, flavour, **options):
    scenario = SCENARIOS[name]
    outcome = play(scenario, "This client", folder, is_async=flavour == "async", **options)
    if outcome.error:
        raise outcome.error
    assert len(outcome.charges) == scenario.right
    assert all(any(charge.id in text for text in outcome.told) for charge in outcome.charges)


@pytest.mark.parametrize(("name", "way"), EVERY_WAY)
def test_each_scenario_is_charged_rightly(name, way, flavour, tmp_path):
    """The user is charged the right number of times, and gets everything that was bought."""
    check(name, tmp_path, flavour, way=way)


@pytest.mark.parametrize(("name", "way"), [case for case in EVERY_WAY if case[1] != "agent"])
def test_charges_without_sume_model(name, way, tmp_path):
    """A hand-built graph that does not wrap its model gets the same counts."""
    check(name, tmp_path, "sync", way=way, wraps_model=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["G10", "G14", "G15", "G23"])
def test_on_each_durable_ledger(name, durable_ledger, flavour, tmp_path):
    """Processes that share only a ledger, and may be killed, are charged as one."""
    check(name, tmp_path, flavour, ledger=durable_ledger)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["node", "agent"])
@pytest.mark.parametrize("name", ["G1", "G2", "G3a", "G6", "G10"])
def test_on_the_postgres_checkpointer(name, way, postgres, flavour, tmp_path):
    """Replay, fork, repeat and crash come out the same with checkpoints in PostgreSQL."""
    check(name, tmp_path, flavour, way=way, postgres=postgres.url())


@pytest.mark.parametrize(
    ("contender", "name", "charges"),
    [("No key", "G1", 2), ("No key", "G13", 2), ("Tool call id", "G2", 2), ("Recipe", "G6", 1)],
)
def test_the_scenarios_catch_a_weaker_guard(contender, name, charges, tmp_path):
    """A replay really runs the tool again, so a weaker guard gets the count wrong."""
    outcome = play(SCENARIOS[name], contender, tmp_path)
    assert (len(outcome.charges), outcome.error) == (charges, None)
