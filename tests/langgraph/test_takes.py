import json

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import MessagesState
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

from sume_client import InputError, ReplyLostError
from sume_client.langgraph import SumeToolNode, sume_tools
from tests.langgraph.calls import get_result, ids, image, run


def test_a_repeat_gets_the_latest_take(chat, fake):
    """Within a turn, a repeat is handed the newest take and is told how to get another."""
    first, second, repeat = chat.turn(run(), run(another_take=True), run())
    assert ids([first, second, repeat]) == [fake.charges[n].id for n in (0, 1, 1)]
    assert "another_take" in repeat.text and "another_take" not in second.text


def test_a_loop_on_twins_is_free(chat, fake):
    """A message of identical calls that is repeated in its turn gets the same takes."""
    told = ids(chat.turn([run(), run()], [run(), run()]))
    assert told[:2] == told[2:] and len(set(told)) == len(fake.charges) == 2


def test_twins_are_found_however_they_are_typed(chat, fake):
    """Calls that differ only in spelling are successive takes of one request."""
    told = chat.turn([image(), image(prompt=" A cup ", quality=None), image(another_take=True)])
    assert [message.artifact["take"] for message in told] == [0, 1, 2]
    assert len(fake.charges) == 3


def test_a_failure_uses_its_take_up(chat, fake):
    """A failed job comes back as an error, again on a repeat, and `another_take` tries anew."""
    fake.fail_next_job()
    told = chat.turn(image(), image(), image(another_take=True))
    assert [message.status for message in told] == ["error", "error", "success"]
    assert json.loads(told[0].text)["reason"] == "content_policy_rejected"
    assert len(fake.charges) == 2


def test_a_refusal_does_not_use_a_take_up(chat, fake):
    """After a refusal, a later turn sends the same key."""
    fake.faults.error("invalid_request")
    assert chat.turn(image())[0].status == "error"
    assert chat.turn(image())[0].artifact["take"] == 0
    assert fake.submits[0].idempotency_key == fake.submits[1].idempotency_key


@pytest.mark.parametrize("call", [run, image])
def test_a_wait_that_timed_out_does_not_use_a_take_up(make_chat, fake, call):
    """The model gets the id and a warning, and asking again waits for the same job."""
    chat = make_chat(wait_timeout=0)
    fake.hold()
    [message] = chat.turn(call())
    assert fake.charges[0].id in message.text and "do not submit it again" in message.text
    fake.release()
    assert chat.turn(call())[0].artifact["status"] == "completed"
    assert len(fake.charges) == 1


@pytest.mark.parametrize("call", [run, image])
def test_fetching_a_late_result_uses_its_take_up(make_chat, fake, call):
    """Once `sume_get_result` has handed it over, only a later turn buys another."""
    chat = make_chat(wait_timeout=0)
    fake.hold()
    [late] = ids(chat.turn(call()))
    fake.release()
    assert ids(chat.turn(get_result(f" {late.upper()} "), call())) == [late, late]
    assert [record["status"] for record in chat.state["sume_generations"]] == ["completed"]
    assert ids(chat.turn(call())) == [fake.charges[1].id]


def test_without_waiting_the_receipt_uses_the_take_up(make_chat, fake):
    """With `wait=False` nothing is polled, and a later turn can fetch one take and buy the next."""
    chat = make_chat(wait=False)
    told = chat.turn(run(), run())
    [first] = set(ids(told))
    assert ["another_take" in message.text for message in told] == [False, True]
    assert [request.kind for request in fake.requests] == ["submit"]
    fetched, second = chat.turn(get_result(first), run())
    assert fetched.artifact["artifacts"] and ids([second]) == [fake.charges[1].id]


def test_a_label_buys_a_replayed_step_again(chat, fake):
    """A Regenerate button forks with a label; the same label again is free."""
    chat.turn(run())
    for label in ("again", " again ", 1):
        chat.run(None, chat.graph.update_state(chat.before("tools").config, {"sume_take": label}))
    assert len(fake.charges) == 3


def test_the_keys_are_the_plain_clients(chat, client, fake):
    """A take is `take=N`, or `take="LABEL#N"`, so an ordinary node can repeat a tool's call."""
    chat.turn(run(), run(another_take=True), business_id=" order-9 ")
    chat.turn(run(), sume_take="b")
    for take in (0, 1, "b#0"):
        assert client.agent.completions.create(
            instruction="A teaser", generation_spend_cap_usd=2, business_id="order-9", take=take
        ).idempotency_hit
    assert len(fake.charges) == 3


def test_a_purchase_of_the_plain_client_is_reused_and_says_so(chat, client, fake):
    """It has the call's key, and no purchase list knows of it."""
    terms = {"generation_spend_cap_usd": 2, "business_id": "order-1"}
    client.agent.completions.create(instruction="A teaser", **terms)
    [message] = chat.turn(run())
    assert (message.artifact["reused"], len(fake.charges)) == (True, 1)


def test_a_half_answered_step_keeps_its_numbers(blank_chat, client, fake):
    """When one twin's answer is in the state and the other's was lost, neither is bought again."""
    chat = blank_chat.around(SumeToolNode(sume_tools(client, generation_spend_cap_usd=2)))
    told = chat.turn([run(another_take=True), run(another_take=True)])
    half = {"messages": told[:1], "sume_generations": [told[0].artifact]}
    again = chat.run(Command(update=half, goto="tools"), chat.before("tools").config)
    assert set(ids(again)) == set(ids(told)) and len(again) > 2
    assert len(fake.charges) == 2


def test_a_stock_node_on_plain_state_gets_takes_right(blank_chat, client, fake):
    """With only our tools, a lost reply and a replay are free, and a repeat is bought."""
    node = ToolNode(sume_tools(client, generation_spend_cap_usd=2))
    chat = blank_chat.around(node, MessagesState)
    fake.faults.drop()
    with pytest.raises(ReplyLostError):
        chat.turn(run())
    chat.turn(run())
    chat.turn(run())
    chat.run(None, chat.before("tools").config)
    assert len(fake.charges) == 2


def test_a_newer_record_stops_the_graph(chat, fake):
    """A record that this release cannot read may stand for a paid take, so nothing is sent."""
    [message] = chat.turn(run())
    newer = message.model_copy(update={"artifact": {"sume_version": 2}})
    chat.steps = [[run()]]
    with pytest.raises(InputError, match="Upgrade"):
        chat.run({"messages": [newer, AIMessage("Done."), HumanMessage("Again")]})
    assert len(fake.charges) == 1
