import pytest
from langchain_core.tools import tool
from langgraph.types import RetryPolicy, interrupt

from sume_client import ReplyLostError
from sume_client.langgraph import SumeToolNode, sume_tool, sume_tools
from sume_client.overrides.demo.model import tool_call
from tests.langgraph.calls import image, run, video

TERMS = {"generation_spend_cap_usd": 50, "approve_above_usd": 0.05}


@pytest.fixture
def chat(make_chat):
    return make_chat(**TERMS)


def keys(chat):
    [question] = chat.questions
    return [call["key"] for call in question["calls"]]


def test_the_question_shows_each_request_and_its_price(chat, fake):
    """One interrupt lists the step's dear calls. Its shape is stored in checkpoints."""
    chat.turn([run(), image(), video(prompt=" A cup")])
    [question] = chat.questions
    for call in question["calls"]:
        assert call.pop("key").startswith("order-1:")
    assert "{key: True}" in question.pop("how")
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
    cheap, dear = chat.resume({f" {keys(chat)[::order][0]} ": True})[::order]
    assert (cheap.status, dear.status, chat.questions) == ("success", "error", [])
    assert "did not approve" in dear.text
    assert [charge.usd for charge in fake.charges] == [1]


@pytest.mark.parametrize(
    "answer", [lambda key: True, lambda key: {key: "no"}, lambda key: {key[:-1]: True}]
)
def test_a_vague_yes_approves_nothing(chat, fake, caplog, answer):
    """A bare `True`, a truthy text or a wrong key buys nothing; the model and the log say why."""
    chat.turn(run())
    [message] = chat.resume(answer(*keys(chat)))
    assert (message.status, fake.charges) == ("error", [])
    assert "{key: True}" in message.text and "{key: True}" in caplog.text


def test_a_no_does_not_use_the_take_up(chat, fake):
    """A later turn asks again, about the same key."""
    chat.turn(run())
    [key] = keys(chat)
    chat.resume({key: False})
    chat.turn(run())
    assert (keys(chat), fake.charges) == ([key], [])
    chat.resume({key: True})
    assert [charge.idempotency_key for charge in fake.charges] == [key]


def test_what_is_paid_asks_nobody(chat, fake):
    """Neither a lost reply nor a replay asks again, and a fork with a new prompt does."""
    chat.turn(run())
    fake.faults.drop()
    with pytest.raises(ReplyLostError):
        chat.resume(dict.fromkeys(keys(chat), True))
    assert chat.turn(run())[0].status == "success"
    chat.steps = [[run()]]
    assert chat.run(None, chat.before("model").config)[0].status == "success"

    checkpoint = chat.before("tools")
    edited = checkpoint.values["messages"][-1].model_copy(update={"tool_calls": [run("Other")]})
    chat.run(None, chat.graph.update_state(checkpoint.config, {"messages": [edited]}))
    assert (len(keys(chat)), len(fake.charges)) == (1, 1)


def test_an_unpriced_call_always_asks(make_chat, client, fake):
    """Its cap is under the threshold, but nothing holds it to its cap."""
    terms = {"generation_spend_cap_usd": 1, "approve_above_usd": 5, "allow_unpriced": True}
    chat = make_chat(sume_tool(client.sume.remix.restyle.v1_0, name="restyle", **terms))
    chat.turn(tool_call("restyle", video_url="https://a.test/a.mp4"))
    [call] = chat.questions[0]["calls"]
    assert (call["price_usd"], call["basis"], fake.charges) == (None, "unpriced", [])


def test_calls_that_cannot_be_bought_are_not_asked_about(make_chat):
    """Bad arguments and a price over the cap go straight back to the model."""
    chat = make_chat(generation_spend_cap_usd=0.5, approve_above_usd=0)
    assert [m.status for m in chat.turn([video(), image(num_images=0)])] == ["error", "error"]


def test_input_cannot_approve(chat, fake):
    """Answers that come in with the graph's input count for nothing."""
    chat.turn(run())
    [key] = keys(chat)
    chat.turn(run(), sume_approvals={key: True})
    assert (keys(chat), fake.charges) == ([key], [])


@pytest.mark.parametrize("way", ["node", "agent"])
def test_another_tools_question_gets_its_own_answer(make_chat, fake):
    """The step is entered again after the purchase, and the yes does not slip to a sibling."""

    @tool
    def confirm() -> str:
        """Ask the user."""
        return str(interrupt("Publish?"))

    chat = make_chat(confirm, **TERMS)
    chat.turn([run(), tool_call("confirm")])
    chat.resume(dict.fromkeys(keys(chat), True))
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
    assert [m.status for m in chat.resume({keys(chat)[0]: True})] == ["success", "error"]
    assert [charge.usd for charge in fake.charges] == [1]


def test_a_no_stands_when_the_price_has_fallen(chat, fake):
    """The call would no longer be asked about, and it is still not bought."""
    chat.turn(video())
    fake.prices = {"seedance-2.5": 0.01}
    [message] = chat.resume({keys(chat)[0]: False})
    assert "did not approve" in message.text and fake.charges == []
