import pytest

from tests.benchmarks.state_size import added_round_trips, mark_bytes


@pytest.mark.parametrize("way", ["node", "agent"])
def test_a_mark_is_small(way):
    """It adds under 200 bytes to a message with one call."""
    assert 0 < mark_bytes(way) < 200


@pytest.mark.parametrize("way", ["node", "agent"])
@pytest.mark.parametrize("approve_above_usd", [None, 0])
@pytest.mark.parametrize("server", ["postgres", "redis"])
def test_matching_adds_few_round_trips(server, approve_above_usd, way, request):
    """It adds at most 3 round trips to the ledger, to a new call and to a replayed one."""
    running = request.getfixturevalue(server)
    new, replay = added_round_trips(running, way=way, approve_above_usd=approve_above_usd)
    assert 0 < new <= 3 and replay <= 3
