import hashlib

import pytest
from langchain_core.messages import HumanMessage

from sume_client.overrides.langgraph import step
from tests.benchmarks.state_size import added_round_trips, mark_bytes
from tests.scenarios.graph.contenders import IMAGE_TOOL
from tests.scenarios.graph.harness import staged
from tests.scenarios.graph.models import BOAT, CUP, FOX, Wish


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


@pytest.mark.parametrize(
    ("way", "flavour"), [("node", "async"), ("agent", "sync"), ("agent", "async")]
)
def test_a_hundred_calls_in_one_message_are_planned_once(way, flavour, tmp_path, monkeypatch):
    """H11: they do not compete for the purchase lists, so no call has to try again."""
    plans, decide = [], step.decide
    monkeypatch.setattr(step, "decide", lambda *given: plans.append(given) or decide(*given))
    with staged(tmp_path, way=way, is_async=flavour == "async", rewords=True) as (stage, fake):
        stage.script.plan = [[Wish(f"picture {number:03}", IMAGE_TOOL) for number in range(100)]]
        stage.ask("A hundred pictures")
    assert (len(fake.charges), len(plans)) == (100, 1)


@pytest.mark.parametrize("way", ["node", "agent"])
def test_a_large_image_in_the_history_is_hashed_once_a_run(way, tmp_path, monkeypatch):
    """H14: the run has three calls in two steps."""
    sizes, sha256 = [], hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", lambda data=b"": sizes.append(len(data)) or sha256(data))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 2_000_000}}
    with staged(tmp_path, way=way, rewords=True, ledger="memory://") as (stage, fake):
        stage.script.plan = [[CUP, BOAT], [FOX]]
        stage.graph = stage.agent()
        stage.run({"messages": [HumanMessage(["Like this", image])]}, durability=None)
    assert (len(fake.charges), sum(size > 1_000_000 for size in sizes)) == (3, 1)
