import itertools

import pytest

from tests.scenarios.graph.agents import AGENTS
from tests.scenarios.graph.edits import EDITS
from tests.scenarios.graph.harness import play
from tests.scenarios.graph.replays import REPLAYS

ROWS = REPLAYS | EDITS | AGENTS
CRASHES = ["R2a", "R2b", "R2c", "R2d", "R2e"]
ACROSS_PROCESSES = [*CRASHES, "R11a"]
IN_ONE_PROCESS = [name for name in ROWS if name not in ACROSS_PROCESSES]
MODELS = ["reads", "ignores"]
#: In every other row the tools are sure, so even the model that reads nothing gets its results.
ASKS = """
    E3b E3c E3d E4b E4c E4d E11 A1e A1f A1g A1h A8a A8b A9 A11a A11b A11c A11d A11e A11f A11g A11h
    A12 A13b A13c A16 A17a A17b
""".split()  # noqa: SIM905


def ways_of(names):
    return [(name, way) for name in names for way in ROWS[name].ways]


def check(name, way, flavour, model, folder, **setup):
    setup |= {"way": way, "is_async": flavour == "async", "reads_made_from": model == "reads"}
    outcome = play(ROWS[name], "This client", folder, **setup)
    if outcome.error:
        raise outcome.error
    was_asked = any("already_bought" in text for text in outcome.told)
    assert name in ASKS or not was_asked
    if model == "ignores" and was_asked:
        # It does not answer the question, so it may get no result. It must never get a wrong one.
        assert len(outcome.charges) <= ROWS[name].right
        assert [wrong for wrong in outcome.wrong_results if "got the result of" in wrong] == []
    else:
        assert (len(outcome.charges), outcome.wrong_results) == (ROWS[name].right, [])


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("name", "way"), ways_of(IN_ONE_PROCESS))
def test_each_request_pays_once_and_gets_its_own_results(name, way, flavour, model, tmp_path):
    """The charges are right and each call gets its own result, if `made_from` is read or not."""
    ledger = None if name.startswith("A15") else "memory://"  # Those open a second client.
    check(name, way, flavour, model, tmp_path, ledger=ledger)


def process_cases():
    """Give every combination one ledger, in rotation, so that each row meets all three."""
    combinations = itertools.product(ways_of(ACROSS_PROCESSES), ["sync", "async"], MODELS)
    ledgers = itertools.cycle(["sqlite", "postgres", "redis"])
    return [(*row, flavour, model, next(ledgers)) for row, flavour, model in combinations]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "way", "flavour", "model", "durable_ledger"),
    process_cases(),
    indirect=["durable_ledger"],
)
def test_processes_that_reword_pay_once(name, way, flavour, model, durable_ledger, tmp_path):
    """Processes that reword the call and share a ledger pay once, even if one is killed."""
    check(name, way, flavour, model, tmp_path, ledger=durable_ledger)


# In R2c the released count depends on which checkpoints were written before the kill.
@pytest.mark.parametrize(
    ("name", "way"), ways_of(name for name in REPLAYS | EDITS if name != "R2c")
)
def test_on_reword_buy_pays_for_every_rewording(name, way, tmp_path):
    """With `on_reword="buy"` the charges are those of release 0.1.0."""
    outcome = play(ROWS[name], "This client", tmp_path, way=way, on_reword="buy")
    assert (len(outcome.charges), outcome.error) == (ROWS[name].released, None)
