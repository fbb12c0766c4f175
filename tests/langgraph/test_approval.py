import sys
import threading

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy, interrupt

from sume_client import ReplyLostError, SumeError
from sume_client.langgraph import SumeState, SumeToolNode, sume_tool, sume_tools
from sume_client.overrides.demo.model import tool_call
from tests.langgraph.calls import edit, image, per_call_reviews, run, video

ESTIMATE = "/v1/open/estimate"
TERMS = {"generation_spend_cap_usd": 50, "approve_above_usd": 0.05}


@pytest.fixture
def chat(make_chat):
    return make_chat(**TERMS)


def test_the_question_shows_each_request_and_its_price(chat, fake):
    """One interrupt lists the step's dear calls. Its shape is stored in checkpoints."""
    chat.turn([run(), image(), video(prompt=" A cup")])
    [question] = chat.questions
    for call in question["calls"]:
        assert call.pop("key").startswith("order-1:")
    assert "{key: True}" in question.pop("how") and question.pop("id")
    assert question.pop("review_configs") == [
        {"action_name": name, "allowed_decisions": ["approve", "reject"]}
        for name in ("sume_agent_completion", "sume_generate_video")
    ]
    assert question.pop("action_requests") == [
        {"name": c["tool"], "args": c["arguments"], "description": f"This costs up to ${usd}."}
        for c, usd in zip(question["calls"], ("50.00", "1.00"), strict=True)
    ]
    assert question == {
        "type": "sume_approval",
        "version": 1,
        "calls": [
            {
                "tool": "sume_agent_completion",
                "arguments": {"instruction": "A teaser"},
                "price_usd": "50.00",
                "basis": "cap",
            },
            {
                "tool": "sume_generate_video",
                "arguments": {"model": "seedance-2.5", "prompt": "A cup"},
                "price_usd": "1.00",
                "basis": "estimate",
            },
        ],
    }
    assert all(charge.body["model"] == "gpt-image-2" for charge in fake.charges)


@pytest.mark.parametrize("cheap_first", [True, False])
def test_a_yes_goes_only_to_the_call_it_names(chat, fake, cheap_first):
    """One resume settles the step, in either order, and a call that is left out is a no."""
    order = 1 if cheap_first else -1
    chat.turn([video(), run()][::order])
    cheap, dear = chat.resume({f" {chat.keys[::order][0]} ": True})[::order]
    assert (cheap.status, dear.status, chat.questions) == ("success", "error", [])
    assert "did not approve" in dear.text
    assert [charge.usd for charge in fake.charges] == [1]


def decisions(*kinds):
    return {"decisions": [{"type": kind} for kind in kinds]}


def test_h1_a_pages_decisions_go_to_the_calls_that_were_shown(chat, fake):
    """The cheap call is not in the question. A rejection's reason reaches the model."""
    chat.turn([run(), image(), video()])
    reject = {"type": "reject", "message": "Too long"}
    dear, cheap, approved = chat.resume({"decisions": [reject, {"type": " Approve"}]})
    assert [m.status for m in (dear, cheap, approved)] == ["error", "success", "success"]
    assert "did not approve" in dear.text and "Too long" in dear.text and len(fake.charges) == 2


def test_an_answer_that_cannot_be_read_buys_nothing_and_asks_again(chat, fake):
    """However often it happens, and even if the call has become cheap meanwhile."""
    chat.turn(video())
    [key] = chat.keys
    unreadable = [True, False, "no", {key: "no"}, {key[:-1]: True}, {"decisions": "approve"}]
    unreadable += [decisions(), decisions("approve", "approve"), decisions("edit"), [True]]
    for answer in unreadable:
        assert (chat.resume(answer), chat.keys, fake.charges) == ([], [key], [])
        assert "could not be read" in chat.questions[0]["action_requests"][0]["description"]
        fake.prices = {"seedance-2.5": 0.01}
    assert (chat.resume(decisions("approve"))[0].status, len(fake.charges)) == ("success", 1)


@pytest.mark.parametrize("way", ["node", "agent"])
def test_a_decision_does_not_move_to_another_call(chat, fake):
    """By the time of the answer, only a call that was not shown needs approval."""
    chat.turn([image(), video()])
    fake.prices = {"seedance-2.5": 0.01, "gpt-image-2": 9}
    chat.resume(decisions("approve"))
    assert (prices(chat), fake.charges) == (["9.00"], [])
    assert [m.status for m in chat.resume(decisions("reject"))] == ["error", "success"]


def test_a_decision_covers_only_the_price_that_was_shown(chat, fake):
    """The second answer equals the first, and still counts. Running the thread again does not."""
    chat.turn([video(), run()])
    fake.prices = {"seedance-2.5": 9}
    chat.resume(decisions("approve", "reject"))
    for _ in range(2):
        fake.prices = {"seedance-2.5": 12}
        chat.run(None)
    assert (prices(chat), fake.charges) == (["12.00"], [])
    chat.resume(decisions("approve"))
    assert (prices(chat), fake.charges) == (["12.00"], [])
    chat.resume(decisions("approve"))
    assert [charge.usd for charge in fake.charges] == [12]


@pytest.mark.parametrize("by_key", [True, False])
def test_a_question_shown_twice_is_held_to_its_lower_price(chat, fake, by_key):
    """The person may be answering the copy that said $1."""
    chat.turn(video())
    fake.prices = {"seedance-2.5": 9}
    chat.run(None)
    assert prices(chat) == ["9.00"]
    chat.resume({chat.keys[0]: True} if by_key else decisions("approve"))
    assert (prices(chat), fake.charges) == (["9.00"], [])


@pytest.mark.parametrize("way", ["node", "agent"])
def test_decisions_that_fit_two_copies_of_a_question_are_asked_for_again(chat, fake):
    """Each copy listed one call, and not the same one."""
    chat.turn([image(), video()])
    fake.prices = {"seedance-2.5": 0.01, "gpt-image-2": 9}
    chat.run(None)
    chat.resume(decisions("approve"))
    assert (len(chat.questions), fake.charges) == (1, [])


def test_a_decision_does_not_approve_a_call_that_was_edited_since(chat, fake):
    """The edit is asked about."""
    chat.turn(run())
    edited = chat.state["messages"][-1].model_copy(update={"tool_calls": [run("Other")]})
    chat.graph.update_state(chat.config, {"messages": [edited]}, as_node="model")
    chat.resume(decisions("approve"))
    assert (chat.questions[0]["calls"][0]["arguments"], fake.charges) == (
        {"instruction": "Other"},
        [],
    )
    chat.resume(decisions("approve"))
    assert [charge.body["instruction"] for charge in fake.charges] == ["Other"]


@pytest.mark.parametrize("way", ["agent"])
@pytest.mark.parametrize("first", ["our question", "a reviewer's"])
def test_an_earlier_approve_in_a_subgraph_does_not_answer_the_next_question(make_chat, fake, first):
    """LangGraph keeps the value for the whole subgraph, and offers it again on `invoke(None)`."""
    review = HumanInTheLoopMiddleware({"sume_agent_completion": first != "our question"})
    chat = make_chat(after=[review], **TERMS)
    chat.graph.checkpointer = None
    builder = StateGraph(SumeState).add_node("studio", chat.graph)
    chat.graph = builder.add_edge(START, "studio").compile(chat.saver)
    chat.turn(*([video(), run()] if first == "our question" else [run()]))
    chat.resume(decisions("approve"))
    chat.run(None)
    assert prices(chat) == ["50.00"] and 50 not in [charge.usd for charge in fake.charges]
    chat.resume(decisions("approve"))
    assert (fake.charges[-1].usd, chat.questions) == (50, [])


def test_a_no_does_not_use_the_take_up(chat, fake):
    """A later turn asks again, about the same key."""
    chat.turn(run())
    [key] = chat.keys
    chat.resume({key: False})
    chat.turn(run())
    assert (chat.keys, fake.charges) == ([key], [])
    chat.resume({key: True})
    assert [charge.idempotency_key for charge in fake.charges] == [key]


def test_what_is_paid_asks_nobody(chat, fake):
    """Neither a lost reply nor a replay asks again, and a fork with a new prompt does."""
    chat.turn(run())
    fake.faults.drop()
    with pytest.raises(ReplyLostError):
        chat.resume(dict.fromkeys(chat.keys, True))
    assert chat.turn(run())[0].status == "success"
    chat.steps = [[run()]]
    assert chat.run(None, chat.before("model").config)[0].status == "success"

    checkpoint = chat.before("tools")
    edited = checkpoint.values["messages"][-1].model_copy(update={"tool_calls": [run("Other")]})
    chat.run(None, chat.graph.update_state(checkpoint.config, {"messages": [edited]}))
    assert (len(chat.keys), len(fake.charges)) == (1, 1)


def test_an_unpriced_call_always_asks(make_chat, client, fake):
    """Its cap is under the threshold, but nothing holds it to its cap."""
    terms = {"generation_spend_cap_usd": 1, "approve_above_usd": 5, "allow_unpriced": True}
    fake.prices = {"seedance-2.5": None}
    chat = make_chat(sume_tool(client.video_router.generate, name="film", **terms))
    chat.turn(tool_call("film", model="seedance-2.5"))
    [call] = chat.questions[0]["calls"]
    assert (call["price_usd"], call["basis"], fake.charges) == (None, "unpriced", [])


def test_calls_that_cannot_be_bought_are_not_asked_about(make_chat):
    """Bad arguments and a price over the cap go straight back to the model."""
    chat = make_chat(generation_spend_cap_usd=0.5, approve_above_usd=0)
    assert [m.status for m in chat.turn([video(), image(num_images=0)])] == ["error", "error"]


def test_input_cannot_approve(chat, fake):
    """Answers that come in with the graph's input count for nothing."""
    chat.turn(run())
    [key] = chat.keys
    chat.turn(run(), sume_approvals={key: True})
    assert (chat.keys, fake.charges) == ([key], [])


@pytest.mark.parametrize("way", ["node", "agent"])
def test_another_tools_question_gets_its_own_answer(make_chat, fake):
    """The step is entered again after the purchase, and the yes does not slip to a sibling."""

    @tool
    def confirm() -> str:
        """Ask the user."""
        return str(interrupt("Publish?"))

    chat = make_chat(confirm, **TERMS)
    chat.turn([run(), tool_call("confirm")])
    chat.resume(dict.fromkeys(chat.keys, True))
    assert chat.questions == ["Publish?"]
    bought, confirmed = chat.resume("No")
    assert (bought.status, confirmed.text, len(fake.charges)) == ("success", "No", 1)


@pytest.mark.parametrize("fault", ["drop", "unreachable"])
def test_a_retry_keeps_the_answer(blank_chat, client, fake, fault):
    """When `RetryPolicy` runs the node again, nobody is asked twice and a no stays a no."""
    policy = RetryPolicy(initial_interval=0, jitter=False)
    chat = blank_chat.around(SumeToolNode(sume_tools(client, **TERMS)), retry_policy=policy)
    chat.turn([video(), run()])
    getattr(fake.faults, fault)()
    assert [m.status for m in chat.resume({chat.keys[0]: True})] == ["success", "error"]
    assert [charge.usd for charge in fake.charges] == [1]


@pytest.mark.parametrize("by_key", [True, False])
def test_a_no_stands_when_the_price_has_fallen(chat, fake, by_key):
    """The call would no longer be asked about, and it is still not bought."""
    chat.turn(video())
    fake.prices = {"seedance-2.5": 0.01}
    [message] = chat.resume({chat.keys[0]: False} if by_key else decisions("reject"))
    assert "did not approve" in message.text and fake.charges == []


def prices(chat):
    [question] = chat.questions
    return [call["price_usd"] for call in question["calls"]]


@pytest.mark.parametrize("second_answer", [True, False])
def test_a_price_that_has_risen_is_asked_again(chat, fake, second_answer):
    """T8: a yes is for the price that was shown. Only the call whose price rose is asked again."""
    chat.turn([video(), run()])
    fake.prices = {"seedance-2.5": 9}
    chat.resume(dict.fromkeys(chat.keys, True))
    assert prices(chat) == ["9.00"] and not any("model" in each.body for each in fake.charges)
    told = chat.resume({chat.keys[0]: second_answer})
    assert [m.status for m in told] == ["success" if second_answer else "error", "success"]
    assert (len(fake.charges), chat.questions) == (1 + second_answer, [])


def test_a_price_that_keeps_rising_is_asked_each_time(chat, fake):
    """An older yes never covers a newer price, and a price that falls needs no new answer."""
    chat.turn(video())
    for price in (2, 3):
        fake.prices = {"seedance-2.5": price}
        chat.resume({chat.keys[0]: True})
        assert (prices(chat), fake.charges) == ([f"{price}.00"], [])
    fake.prices = {"seedance-2.5": 2.5}
    chat.resume({chat.keys[0]: True})
    assert [charge.usd for charge in fake.charges] == [2.5]


@pytest.mark.parametrize("by_id", [True, False])
def test_an_old_yes_does_not_answer_the_second_question(chat, fake, by_id):
    """Running the paused thread again is no answer, whichever way the first one was given."""
    chat.turn(video())
    fake.prices = {"seedance-2.5": 9}
    answer = {chat.keys[0]: True}
    chat.resume({chat.state["__interrupt__"][0].id: answer} if by_id else answer)
    chat.run(None)
    assert (prices(chat), fake.charges) == (["9.00"], [])
    chat.resume({chat.state["__interrupt__"][0].id: answer})
    assert [charge.usd for charge in fake.charges] == [9]


@pytest.mark.parametrize(("way", "flavour"), [("agent", "sync")])
@pytest.mark.parametrize("is_nested", [True, False])
@pytest.mark.parametrize("saver", [InMemorySaver, SqliteSaver])
def test_only_a_new_yes_answers_the_second_question(chat, fake, saver, is_nested):
    """The two answers are equal. They are told apart in a subgraph and with another saver too."""
    if is_nested:
        chat.graph.checkpointer = None
        builder = StateGraph(SumeState).add_node("studio", chat.graph)
        chat.graph = builder.add_edge(START, "studio").compile()
    with SqliteSaver.from_conn_string(":memory:") as sqlite:
        chat.graph.checkpointer = sqlite if saver is SqliteSaver else saver()
        chat.turn(video())
        fake.prices = {"seedance-2.5": 9}
        chat.resume({chat.keys[0]: True})
        chat.run(None)
        assert (prices(chat), fake.charges) == (["9.00"], [])
        chat.resume({chat.keys[0]: True})
    assert [charge.usd for charge in fake.charges] == [9]


def test_a_yes_keeps_its_price_when_the_state_is_edited(chat, fake):
    """`update_state` on a paused thread starts a new task, which still knows the shown price."""
    chat.turn(video())
    chat.graph.update_state(chat.config, {"business_id": "order-1"})
    fake.prices = {"seedance-2.5": 9}
    chat.resume({chat.keys[0]: True})
    assert (prices(chat), fake.charges) == (["9.00"], [])
    [message] = chat.resume({chat.keys[0]: False})
    assert (message.status, fake.charges) == ("error", [])


@pytest.mark.parametrize("way", ["node", "agent"])
def test_a_price_that_rises_just_after_the_yes_is_asked_again(chat, fake):
    """The tool checks the price once more before it buys, and a higher one is never bought."""
    chat.turn(video())
    fake.faults.call(lambda request: setattr(fake, "prices", {"seedance-2.5": 9}), on=ESTIMATE)
    chat.resume({chat.keys[0]: True})
    assert (prices(chat), fake.charges) == (["9.00"], [])
    chat.resume({chat.keys[0]: True})
    assert [charge.usd for charge in fake.charges] == [9]


def test_a_call_that_loses_its_price_is_asked_again(make_chat, client, fake):
    """Without an estimate it could cost anything, so the yes for $1 does not cover it."""
    terms = {"generation_spend_cap_usd": 1, "approve_above_usd": 0, "allow_unpriced": True}
    chat = make_chat(sume_tool(client.video_router.generate, name="film", **terms))
    chat.turn(tool_call("film", model="seedance-2.5"))
    fake.prices = {"seedance-2.5": None}
    chat.resume({chat.keys[0]: True})
    assert (prices(chat), fake.charges) == ([None], [])


@pytest.mark.parametrize("way", ["node", "agent"])
def test_a_cheap_call_that_became_expensive_is_asked_about(chat, fake):
    """It was not in the first question, so leaving it out of the answer was not a no."""
    chat.turn([image(), run()])
    fake.prices = {"gpt-image-2": 9}
    chat.resume({chat.keys[0]: True})
    assert prices(chat) == ["9.00"]
    assert [m.status for m in chat.resume({chat.keys[0]: True})] == ["success"] * 2


@pytest.mark.parametrize(("way", "mode"), [("agent", "batched"), *per_call_reviews("stock")])
def test_an_edited_call_is_asked_about_once(make_chat, fake, mode):
    """T4: after a reviewer's edit there is one question, and it shows the edited call."""
    options = {} if mode == "batched" else {"interrupt_mode": mode}
    review = HumanInTheLoopMiddleware({"sume_agent_completion": True}, **options)
    chat = make_chat(after=[review], **TERMS)
    chat.turn(run())
    decision = edit(run("Edited"))
    chat.resume({"decisions": [decision]} if mode == "batched" else decision)
    assert [call["arguments"] for call in chat.questions[0]["calls"]] == [{"instruction": "Edited"}]
    [message] = chat.resume({chat.keys[0]: True})
    assert (message.status, chat.questions) == ("success", [])
    assert [charge.body["instruction"] for charge in fake.charges] == ["Edited"]


def test_a_missing_langgraph_internal_stops_the_call(chat, fake, monkeypatch):
    """T7: if LangGraph renames its scratchpad, a denied call raises and is not bought."""
    chat.turn(video())
    for name, module in list(sys.modules.items()):
        if name.startswith("langgraph.") and "CONFIG_KEY_SCRATCHPAD" in vars(module):
            monkeypatch.setattr(module, "CONFIG_KEY_SCRATCHPAD", "__pregel_notes")
    fake.prices = {"seedance-2.5": 0.01}
    with pytest.raises(SumeError, match="needs __pregel_scratchpad"):
        chat.resume({chat.keys[0]: False})
    assert fake.charges == []


@pytest.mark.parametrize(("way", "flavour"), [("stock", "sync")])
@pytest.mark.parametrize("by_id", [True, False])
def test_an_approve_for_another_tools_question_buys_nothing(make_chat, fake, by_id):
    """Both tools pause, and LangGraph shows only the first one's question."""
    is_priced = threading.Event()

    @tool
    def send_email() -> str:
        """Send it."""
        assert is_priced.wait(60)
        return str(interrupt("Send?"))

    def approve():
        answer = {"decisions": [{"type": "approve"}]}
        return chat.resume({chat.state["__interrupt__"][0].id: answer} if by_id else answer)

    chat = make_chat(send_email, **TERMS)
    fake.faults.call(lambda request: is_priced.set(), on=ESTIMATE)
    chat.turn([tool_call("send_email"), video()])
    assert chat.questions == ["Send?"]
    approve()
    assert (len(chat.keys), fake.charges) == (1, [])
    approve()
    assert len(fake.charges) == 1


def test_the_question_holds_no_secret_of_the_application(make_chat):
    fixed = {"webhook_url": "https://shop.example/hook?token=secret", "resolution": "720p"}
    chat = make_chat(fixed=fixed, **TERMS)
    chat.turn(video())
    assert "secret" not in str(chat.questions) and "720p" in str(chat.questions)
