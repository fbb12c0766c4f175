"""Details of reuse. The scenarios in tests/scenarios/graph cover replays and edits as a whole."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from sume_client import Budget, InputError, LedgerError, ReplyLostError, SumeError
from sume_client.langgraph import SumeState, SumeToolNode, sume_model, sume_start_turn, sume_tools
from sume_client.overrides.demo.model import ScriptedModel, tool_call
from tests.langgraph.calls import ids, image, per_call_reviews, run, shown, video

only_sync = pytest.mark.parametrize("flavour", ["sync"])


@pytest.fixture(params=["node", "agent"])
def way(request):
    return request.param


@pytest.fixture
def chat(make_chat):
    return make_chat(marks=True)


@only_sync
def test_a_reused_result_says_so(chat, fake):
    """The message has `made_from`, the record has `reused`, and the stream has an event."""
    [first] = chat.turn(run("A cup"))
    chat.steps = [[call := run("One cup")]]
    events = list(chat.graph.stream(None, chat.before("model").config, stream_mode="custom"))
    state = chat.graph.get_state(chat.config).values
    content, original = json.loads(state["messages"][2].text), {"instruction": "A cup"}
    assert content["made_from"] == original and "not bought again" in content["note"]
    assert [record["reused"] for record in state["sume_generations"]] == [True]
    event = {"tool_call_id": call["id"], "id": fake.charges[0].id, "made_from": original}
    assert {"type": "sume_reused", **event} in events
    assert "made_from" not in first.text and "reused" not in first.artifact


def test_a_loop_on_a_reworded_call_is_free(chat, fake):
    """The new wording stands for the old purchase, and `another_take` still buys."""
    chat.turn(run("A cup"))
    again = run("One cup", another_take=True)
    told = chat.replay(run("One cup"), run("One cup"), again, run("One cup"))
    assert ids(told) == [fake.charges[n].id for n in (0, 0, 1, 1)]
    assert len(fake.charges) == 2


@only_sync
def test_the_users_words_decide_the_match(chat, fake):
    """The styles are swapped on the replay, and each call still gets its own subject."""
    warm, cold = "warm golden light", "cold blue shadows"
    chat.steps = [[run(f"cup, {warm}"), run(f"boat, {cold}")]]
    first = chat.run({"messages": [HumanMessage("A cup and a boat")]})
    assert ids(chat.replay([run(f"boat, {warm}"), run(f"cup, {cold}")])) == ids(first)[::-1]


@only_sync
@pytest.mark.parametrize("reason", ["cap", "budget", "content"])
def test_a_refused_call_is_not_reused(make_chat, client, fake, reason):
    """After a refusal the model's cheaper call is bought as it is worded, beside its sibling."""
    chat = make_chat(marks=True, generation_spend_cap_usd=0.9 if reason == "cap" else 5)
    if reason == "budget":
        client.ledger.set_budget("order-1", 1.2)
    cheap, dear = video(model="wan-3.0", prompt="A cup"), video(model="veo-3.1", prompt="A boat")
    if reason == "content":
        dear["args"]["aspect_ratio"] = "wide"
    told = chat.turn([cheap, dear], video(model="wan-3.0", prompt="A boat"))
    assert [message.status for message in told] == ["success", "error", "success"]
    assert [charge.body["model"] for charge in fake.charges] == ["wan-3.0"] * 2


@only_sync
@pytest.mark.parametrize(("way", "mode"), [("agent", "batched"), *per_call_reviews("node")])
def test_a_call_that_a_reviewer_rejected_is_never_bought(make_chat, fake, mode):
    """Its sibling listed it, but it never reserved its slot. On a replay the new wording does."""
    name, yes, no = run()["name"], {"type": "approve"}, {"type": "reject"}
    if mode == "batched":
        reviewer = HumanInTheLoopMiddleware({name: True})
    else:
        rule = {"allowed_decisions": ["reject"], "when": lambda r: "Bad" in str(r.tool_call)}
        reviewer = HumanInTheLoopMiddleware({name: rule}, interrupt_mode=mode)
    chat = make_chat(marks=True, after=[reviewer])
    chat.turn([run("A cup"), run("Bad boat")])
    chat.resume({"decisions": [yes, no]} if mode == "batched" else no)
    chat.replay([run("One cup"), run("Good boat")])
    if mode == "batched":
        chat.resume({"decisions": [yes, yes]})
    assert [charge.body["instruction"] for charge in fake.charges] == ["A cup", "Good boat"]


@only_sync
def test_a_run_under_another_cap_is_bought(make_chat, fake):
    """A run's cap is part of its request. An image's is not, so the image is reused."""
    make_chat(marks=True).turn(run("A cup"), image())
    chat = make_chat(marks=True, generation_spend_cap_usd=3)
    chat.replay([run("One cup"), image(prompt="One cup")])
    assert [charge.body.get("generation_spend_cap_usd") for charge in fake.charges] == [2, None, 3]


def test_a_persons_answer_to_a_tool_is_part_of_the_input(make_chat, fake):
    """The tool returns what the person typed. After another answer the model is asked."""

    @tool
    def ask_colour() -> str:
        """Ask the user."""
        return interrupt("Which colour?")

    chat = make_chat(ask_colour, marks=True)
    told = []
    for play, colour in [(chat.turn, "red"), (chat.replay, "blue"), (chat.replay, "red")]:
        play(tool_call("ask_colour"), run("A big cup" + ", sunny" * len(told)))
        told.append(chat.resume(colour)[-1])
    assert shown(told[1]) == ids(told[2:]) == [charge.id for charge in fake.charges]


@only_sync
def test_a_new_request_id_buys_the_very_same_call(chat, fake):
    """With no checkpointer and a model that does not reword, each id is still bought once."""
    chat.graph.checkpointer = None
    for request_id in ("a", "b", " a ", "b"):
        chat.config["configurable"]["sume_request_id"] = request_id
        chat.turn(run())
    assert len(fake.charges) == 2


@only_sync
@pytest.mark.parametrize("way", ["node"])
def test_a_redelivered_request_can_ask_for_more(chat, fake):
    """The reused result is known to be received, even after its message has been removed."""
    chat.config["configurable"]["sume_request_id"] = "a"
    chat.turn(run("A cup"))
    chat.steps = [[run("One cup")]]
    chat.graph.invoke(
        {"messages": [HumanMessage("Please")]}, chat.config, interrupt_after=["tools"]
    )
    removed = chat.graph.get_state(chat.config).values["messages"][-2:]
    chat.graph.update_state(chat.config, {"messages": [RemoveMessage(m.id) for m in removed]})
    chat.steps = [[run("A boat")]]
    chat.run(None)
    assert [charge.body["instruction"] for charge in fake.charges] == ["A cup", "A boat"]


@only_sync
def test_an_edit_of_an_older_message_is_not_a_redelivery(chat, fake):
    """The turn adds no message, but the model now reads something else."""
    for id_, text in [("1", "A cup"), ("2", "A boat"), ("1", "A blue cup")]:
        chat.steps = [[run(text)]]
        chat.run({"messages": [HumanMessage(text, id=id_)]})
    assert len(fake.charges) == 3


@only_sync
@pytest.mark.parametrize("way", ["agent"])
def test_an_unfinished_turn_that_is_sent_again_is_free(chat, fake):
    """One result was received and one was lost, and the application closed the open call."""
    lost = video(prompt="A boat")
    fake.faults.drop(on="/v1/video-router/generate")
    with pytest.raises(ReplyLostError):
        chat.turn(run("A cup"), lost)
    closed = ToolMessage("Cancelled", name=lost["name"], tool_call_id=lost["id"])
    chat.steps = [[run("One cup")], [video(prompt="One boat")]]
    told = chat.run({"messages": [closed, HumanMessage("Please")]})
    assert ids(told) == [charge.id for charge in fake.charges]


@pytest.mark.parametrize("fault", ["lost reply", "failed poll"])
def test_a_purchase_is_reused_after_its_tool_raised(make_chat, fake, fault):
    """A wrapper turns the error into a message, and the model calls again in other words."""
    chat = make_chat(marks=True, before=[ToolRetryMiddleware(max_retries=0)])
    if fault == "lost reply":
        fake.faults.drop()
    else:
        fake.faults.html(403, on="poll")
    with suppress(SumeError):  # `SumeToolNode` raises it anyway.
        chat.turn(run("A cup"), run("One cup"))
    [result] = chat.replay(run("One more cup")) if chat.steps else chat.state["messages"][-2:-1]
    assert ids([result]) == [charge.id for charge in fake.charges]


@only_sync
def test_a_reservation_is_kept_after_an_unknown_outcome(chat, fake):
    """A second worker chooses before the first has a claim, and goes on after its reply is lost."""

    def work(prompt):
        chat.steps = [[video(prompt=prompt)]]
        return chat.graph.invoke({"messages": ["Please"]}, chat.config)["messages"][-2]

    def start_the_second(request):
        second.append(pool.submit(work, "One cup"))
        assert has_chosen.wait(60)

    def hold_the_second(request):
        has_chosen.set()
        assert is_lost.wait(60)

    chat.graph.checkpointer, second = None, []
    has_chosen, is_lost = threading.Event(), threading.Event()
    for hook in start_the_second, hold_the_second:
        fake.faults.call(hook, on="/v1/open/estimate")
    fake.faults.drop()
    with ThreadPoolExecutor() as pool:
        with pytest.raises(ReplyLostError):
            work("A cup")
        is_lost.set()
    assert ids([second[0].result()]) == [charge.id for charge in fake.charges]


@pytest.mark.parametrize("way", ["node"])
def test_a_graph_that_ends_with_its_tools_has_finished(chat, client, fake):
    """The same words again are bought, and so is a scheduled turn. A replay of each is free."""
    model = sume_model(ScriptedModel(script=lambda messages: AIMessage("", tool_calls=[run()])))
    builder = (
        StateGraph(SumeState)
        .add_edge(START, "start")
        .add_sequence(
            [
                ("start", sume_start_turn),
                ("model", lambda state: {"messages": model.invoke(state["messages"])}),
                ("tools", SumeToolNode(sume_tools(client, generation_spend_cap_usd=2))),
            ]
        )
    )
    chat.graph = builder.compile(chat.saver)
    got = [ids(chat.run({"messages": sent}))[-1] for sent in (["Please"], ["Please"], [], [])]
    starts = [s.config for s in chat.graph.get_state_history(chat.config) if s.next == ("model",)]
    again = [ids(chat.run(None, start))[-1] for start in reversed(starts)]
    assert got == again == [charge.id for charge in fake.charges]


@only_sync
@pytest.mark.parametrize("way", ["agent"])
def test_a_user_id_in_the_context_tells_customers_apart(chat, fake):
    chat.graph.checkpointer = None
    for user in ("ann", "bob", "ann"):
        chat.steps = [[run()]]
        chat.graph.invoke({"messages": ["Please"]}, chat.config, context={"user_id": user})
    assert len(fake.charges) == 2


def deliver(chat, content, *calls, id_=None, **settings):
    chat.steps = [[call] for call in calls]
    config = {"configurable": chat.config["configurable"] | settings}
    return chat.run({"messages": [HumanMessage(content, id=id_)]}, config)


@only_sync
def test_other_text_under_one_request_id_is_not_bought_unasked(chat, fake):
    [first] = ids(deliver(chat, "[07:01] A cup", run("A cup"), sume_request_id="1"))
    assert ids(deliver(chat, "[07:02] A cup", run("A cup"), sume_request_id="1")) == [first]
    [asked] = deliver(chat, "[07:03] A cup", run("One cup"), sume_request_id="1")
    assert (shown(asked), len(fake.charges)) == ([first], 1)


@only_sync
def test_a_photo_that_is_signed_again_is_the_same_request(chat, client, fake):
    """Sume gets the signature, and the purchase lists do not keep it."""
    chat.graph.checkpointer = None
    for signature in ("secret-1", "secret-2"):
        photo = {"type": "image", "url": f"https://s3.example/a.png?X-Amz-Signature={signature}"}
        deliver(chat, ["Animate", photo], video(image_url="attachment:1"), id_="1")
    assert [charge.body["image_url"][-8:] for charge in fake.charges] == ["secret-1"]
    stored = str([*client._session.ledger.iter_documents("purchases")])
    assert "a.png" in stored and "secret" not in stored


@only_sync
@pytest.mark.parametrize("is_lost", [True, False])
def test_a_user_is_the_same_customer_after_a_budget_is_renamed(make_chat, fake, is_lost):
    month = ["december"]
    chat = make_chat(marks=True, budgets=lambda state: [Budget(month[0], 50)])
    if is_lost:
        fake.faults.drop()
    with suppress(ReplyLostError):
        deliver(chat, "A cup", run("A cup"), user_id="ann", sume_request_id="1")
    month[0] = "january"
    told = deliver(chat, "A cup", run("One cup"), user_id="ann", sume_request_id="1")
    assert ids(told) == [charge.id for charge in fake.charges]


@only_sync
@pytest.mark.parametrize("users", [(0, 1), ("ann", None), (None, "ann")])
def test_the_same_words_from_another_user_or_from_none_are_bought(chat, fake, users):
    for thread_id, user in zip("ab", users, strict=True):
        deliver(chat, "A cup", run(), thread_id=thread_id, sume_business_id="order", user_id=user)
    assert len(fake.charges) == 2


@only_sync
def test_an_impatient_resend_gets_the_job_that_nobody_waits_for(make_chat, fake):
    chat = make_chat(marks=True, wait=False)
    told = [deliver(chat, text, run())[0] for text in ("A cup", "A cup", "One more")]
    assert ids(told) == [fake.charges[n].id for n in (0, 0, 1)]


@only_sync
@pytest.mark.parametrize("value", [False, ["sku-1"], [{"id": 7}]])
def test_another_tools_already_bought_is_not_our_question(make_chat, fake, value):
    @tool
    def shop() -> dict:
        """Look at the cart."""
        return {"already_bought": value}

    told = make_chat(shop, marks=True).turn(tool_call("shop"), run())
    assert ids(told[1:]) == [charge.id for charge in fake.charges]


@only_sync
def test_an_edit_still_counts_after_the_request_is_summarised(chat, fake):
    """The model's previous reply carries the digest of the message that is gone."""
    for number, text in enumerate(["A cup", "A boat", "A cup"]):
        config = {"configurable": {"thread_id": str(number)}}
        chat.steps = [[tool_call("sume_get_result", id="job_x")], [run(f"{text} {number}")]]
        ask = {"messages": [HumanMessage(text, id="ask")], "business_id": "order-1"}
        chat.graph.invoke(ask, config, interrupt_after=["tools"])
        marker = {"lc_source": "summarization"}
        summary = HumanMessage(f"Summary {number}", id="ask", additional_kwargs=marker)
        chat.graph.invoke(None, chat.graph.update_state(config, {"messages": [summary]}))
    assert [charge.body["instruction"] for charge in fake.charges] == ["A cup 0", "A boat 1"]


@only_sync
def test_a_list_of_a_newer_format_stops_the_call(chat, client, fake):
    """It may name a purchase that this release cannot see, so nothing is sent."""
    name = chat.turn(run())[0].artifact["key"]
    client._session.ledger.update_documents(
        "purchases", [name], lambda update: update.written.update({name: {"version": 3}})
    )
    with pytest.raises(LedgerError, match="Upgrade"):
        chat.replay(run())
    assert len(fake.charges) == 1


@pytest.mark.parametrize("way", ["agent"])
def test_an_approved_call_that_is_retried_asks_nobody_again(make_chat, fake):
    """The yes still stands when a wrapper runs the tool again."""
    retry = ToolRetryMiddleware(initial_delay=0, on_failure="error")
    chat = make_chat(before=[retry], approve_above_usd=0)
    chat.turn(video())
    fake.faults.drop()
    assert ids(chat.resume({chat.keys[0]: True})) == [charge.id for charge in fake.charges]
    assert chat.questions == []


def test_sume_model_takes_any_runnable_that_returns_a_reply():
    """Tools can be bound after wrapping, and a function that calls no chat model works too."""
    plain = RunnableLambda(lambda messages: AIMessage("", tool_calls=[run()]))
    for model in (sume_model(ScriptedModel()).bind_tools([]), sume_model(plain)):
        first, same, other = (model.invoke(text).response_metadata for text in ("A", " A\r\n", "B"))
        assert first["sume"]["context"] == same["sume"]["context"] != other["sume"]["context"]
    assert sume_model(plain).invoke({"topic": "A"}).response_metadata == {}


def test_sume_model_refuses_anything_else():
    """The errors say what to wrap."""
    with pytest.raises(InputError, match="bind_tools"):
        sume_model("openai:gpt-5")
    with pytest.raises(InputError, match="returned a str"):
        sume_model(RunnableLambda(str)).invoke("A cup")
