"""The question that a call in doubt gets, and each way to answer it."""

import json

import pytest
from langchain_core.messages import AIMessage, ToolMessage

from sume_client import ReplyLostError
from tests.langgraph.calls import get_result, ids, run, shown, video


@pytest.fixture(params=["node", "agent"])
def way(request):
    return request.param


@pytest.fixture
def after_a_lost_reply(make_chat, fake):
    def make(**options):
        chat = make_chat(marks=True, **options)
        fake.faults.drop()
        with pytest.raises(ReplyLostError):
            chat.turn(run("A cup"))
        return chat

    return make


def answering(chat, first, answer):
    """Make the call `first`, then `answer(id)` for the purchase that the question shows."""

    def reply(messages):
        if not isinstance(messages[-1], ToolMessage):
            return AIMessage("", tool_calls=[first])
        is_question = "already_bought" in messages[-1].text
        return AIMessage("", tool_calls=[answer(shown(messages[-1])[0])] if is_question else [])

    script, chat.model.script = chat.model.script, reply
    told = chat.turn()
    chat.model.script = script
    return told


@pytest.mark.parametrize("flavour", ["sync"])
def test_the_question_shows_the_purchase_and_is_streamed(after_a_lost_reply, fake):
    chat = after_a_lost_reply()
    chat.steps = [[call := run("One mug")]]
    [event] = chat.graph.stream({"messages": ["Try again"]}, chat.config, stream_mode="custom")
    message = chat.graph.get_state(chat.config).values["messages"][-2]
    question = json.loads(message.text)
    assert event == {"type": "sume_undecided", "tool_call_id": call["id"], "id": None, **question}
    [purchase] = question["already_bought"]
    assert purchase.pop("id").startswith("purchase_")  # The job's id was in the lost reply.
    assert purchase == {"tool": call["name"], "arguments": {"instruction": "A cup"}}
    assert "sume_get_result" in question["note"] and "another_take" in question["note"]
    assert (message.status, len(fake.submits)) == ("error", 1)


@pytest.mark.parametrize(
    ("answer", "charges"),
    [
        (lambda id_: get_result(f" {id_.upper()} "), 1),
        (lambda id_: run("A cup"), 1),
        (lambda id_: run("A cup", another_take=True), 1),
        (lambda id_: run("One mug", another_take=True), 2),
    ],
    ids=["by id", "by its arguments", "by its arguments and the flag", "another take"],
)
def test_an_answer_settles_it_for_later_turns(after_a_lost_reply, fake, answer, charges):
    chat = after_a_lost_reply()
    _, result = answering(chat, run("One mug"), answer)
    assert (ids([result]), len(fake.charges)) == ([fake.charges[-1].id], charges)
    for subject in ("A boat", "A fox"):
        assert ids(chat.turn(run(subject))) == [fake.charges[-1].id]
    assert len(fake.charges) == charges + 2


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("by_id", [True, False])
def test_yes_and_no_to_one_question_takes_the_purchase_and_buys_nothing(
    make_chat, fake, by_id, order
):
    """A small model answers like this. Once it has the result, it can still buy one more."""
    chat = make_chat(marks=True)
    [job] = ids(chat.turn(run("A cup")))
    answers = [get_result(job) if by_id else run("A cup"), run("A mug", another_take=True)]
    told = chat.replay(run("A mug"), answers[::order])
    taken, refused = told[1:][::order]
    assert (ids([taken]), refused.status, len(fake.charges)) == ([job], "error", 1)
    assert "Nothing was bought" in refused.text
    told = chat.replay(run("A mug"), answers[::order], run("A mug", another_take=True))
    assert ids(told[-1:]) == [fake.charges[1].id]


@pytest.mark.parametrize("also", ["A cup", "A mug"])
def test_a_yes_by_id_beside_the_paid_call_buys_nothing(make_chat, fake, also):
    """The model says yes in both ways, or repeats the call that was asked about."""
    chat = make_chat(marks=True)
    [job] = ids(chat.turn(run("A cup")))
    _, taken, refused = chat.replay(run("A mug"), [get_result(job), run(also)])
    assert (ids([taken]), refused.status, len(fake.charges)) == ([job], "error", 1)


def test_two_questions_can_get_a_yes_and_a_no_in_one_message(make_chat, fake):
    chat = make_chat(marks=True)
    [job] = ids(chat.turn(run("A cup")))
    answers = [get_result(job), run("A boat", another_take=True)]
    told = chat.replay([run("A mug"), run("A boat")], answers)
    assert ids(told[2:]) == [charge.id for charge in fake.charges]


def test_another_take_does_not_buy_before_the_model_has_seen_the_purchase(after_a_lost_reply, fake):
    [message] = after_a_lost_reply().turn(run("One mug", another_take=True))
    assert (len(shown(message)), len(fake.charges)) == (1, 1)


def test_after_two_unanswered_questions_the_user_decides(make_chat, fake):
    """The user's answer comes in a new turn, and the purchase is still free there."""
    chat = make_chat(marks=True)
    chat.turn(run("A cup"))
    told = chat.replay(*[run(f"Something else, {word}") for word in ("red", "green", "blue")])
    assert ["Ask the user" in message.text for message in told] == [False, False, True]
    assert ids(chat.turn(run("A cup"))) == [charge.id for charge in fake.charges]


def test_without_sume_get_result_the_note_asks_for_the_arguments(after_a_lost_reply):
    [message] = after_a_lost_reply(tools=["sume_agent_completion"]).turn(run("One mug"))
    assert "with its arguments" in message.text and "sume_get_result" not in message.text


def test_two_calls_cannot_take_one_purchase_and_the_free_tool_never_buys(make_chat, fake):
    chat = make_chat(marks=True)
    [job] = ids(chat.turn(run("A cup")))
    told = chat.replay([run("A fox"), run("A boat")], [get_result(job), get_result(job)])
    assert sorted(message.status for message in told[2:]) == ["error", "success"]
    assert len(fake.charges) == 1


def test_taking_by_id_gives_the_files_even_if_the_tools_do_not_wait(make_chat, fake):
    chat = make_chat(marks=True, wait=False)
    [job] = ids(chat.turn(video(prompt="A cup")))
    _, result = chat.replay(video(prompt="A fox"), get_result(job))
    assert (result.artifact["status"], len(fake.charges)) == ("completed", 1)


@pytest.mark.parametrize("change", [{"duration": 10}, {"prompt": "A big red cup, 2"}])
def test_another_field_or_number_is_no_rewording(make_chat, fake, change):
    chat, arguments = make_chat(marks=True), {"prompt": "A big red cup", "duration": 5}
    first = ids(chat.turn(video(**arguments)))
    assert [shown(message) for message in chat.replay(video(**arguments | change))] == [first]
