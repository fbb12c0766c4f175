import pytest
from langchain_core.tools import tool
from langgraph.types import RetryPolicy

from sume_client import (
    APIConnectionError,
    IdempotencyConflictError,
    InputError,
    InsufficientFundsError,
    NotFoundError,
    OutcomeUnknownError,
    PermissionDeniedError,
    SpendCapError,
)
from sume_client.langgraph import SumeToolNode, sume_tools
from sume_client.overrides.demo.model import tool_call
from tests.langgraph.calls import get_result, image, run, video

AT_ONCE = RetryPolicy(initial_interval=0, jitter=False)


def test_over_the_cap_is_a_message_that_keeps_the_cap_secret(make_chat, fake):
    """The model is told to ask for less, does so, and never learns the figure."""
    dear, cheap = make_chat(generation_spend_cap_usd=0.77).turn(video(), video(model="wan-3.0"))
    assert (dear.status, cheap.status, len(fake.charges)) == ("error", "success", 1)
    assert "over the spend cap" in dear.text and "77" not in dear.text


def test_over_the_budget_is_a_message(chat, client, fake):
    """The business id's budget stops the call, and the model can tell the user."""
    client.ledger.set_budget("order-7", 1)
    [message] = chat.turn(run(), business_id="order-7")
    assert (message.status, fake.charges) == ("error", []) and "budget" in message.text


def test_an_unknown_model_or_id_is_a_message(chat, fake):
    """Each names what was not found."""
    told = chat.turn([image(model="dall-e"), get_result("job_x"), get_result("..")])
    assert [message.status for message in told] == ["error"] * 3
    assert "model_not_found" in told[0].text and "job_x" in told[1].text


@pytest.mark.parametrize("code", ["provider_submission_failed", "provider_not_configured"])
def test_a_providers_refusal_is_a_message(chat, fake, code):
    """Nothing was bought, and another model might do."""
    fake.faults.error(code, retryable=False)
    [message] = chat.turn(image())
    assert message.status == "error" and code in message.text


def test_a_content_refusal_is_a_message(chat, fake):
    """A submit that is refused for its content tells the model to change the request."""
    fake.faults.rewrite(
        lambda reply: reply["error"].update(public_reason="content_policy_rejected")
    )
    [message] = chat.turn(image(aspect_ratio="wide"))
    assert message.status == "error" and "Change the request" in message.text


def test_an_empty_balance_stops_the_graph_until_a_top_up(make_chat, fake):
    """The model cannot mend it. After a top-up the same step goes through."""
    chat = make_chat(generation_spend_cap_usd=2_000_000)
    with pytest.raises(InsufficientFundsError):
        chat.turn(run())
    fake.top_up(3_000_000)
    assert chat.run(None)[0].status == "success"
    chat.turn(run())
    assert len(fake.charges) == 2


def test_a_fault_after_the_purchase_is_not_called_a_refusal(chat, fake):
    """The graph stops, and going on fetches the job that was bought."""
    fake.faults.error("not_found", on="poll")
    with pytest.raises(NotFoundError):
        chat.turn(image())
    assert [chat.run(None)[0].artifact["id"]] == [charge.id for charge in fake.charges]


def test_the_hosts_mistakes_stop_the_graph(make_chat, fake):
    """A cap function that returns no cap, or a graph with no business id, sends nothing."""
    with pytest.raises(SpendCapError):
        make_chat(generation_spend_cap_usd=lambda state: state.get("cap")).turn(run())
    chat = make_chat()
    chat.graph.checkpointer, chat.config = None, {"configurable": {}}
    with pytest.raises(InputError, match="thread_id"):
        chat.turn(run())
    assert fake.requests == []


@pytest.mark.parametrize("options", [{}, {"handle_tool_errors": True}])
@pytest.mark.parametrize("fault", ["drop", "unreachable"])
def test_a_connection_fault_reaches_the_retry_policy(blank_chat, client, fake, fault, options):
    """Whatever the node's error handling, the step is run again and pays once."""
    node = SumeToolNode(sume_tools(client, generation_spend_cap_usd=2), **options)
    getattr(fake.faults, fault)()
    [message] = blank_chat.around(node, retry_policy=AT_ONCE).turn(run())
    assert (message.status, len(fake.charges), fake.faults.pending) == ("success", 1, 0)


@pytest.mark.parametrize(
    ("code", "error"),
    [("internal_error", OutcomeUnknownError), ("idempotency_conflict", IdempotencyConflictError)],
)
def test_a_doubt_about_money_is_never_a_message(blank_chat, client, fake, code, error):
    """`handle_tool_errors=True` still serves other tools, and cannot swallow these."""

    @tool
    def broken() -> str:
        """Fail."""
        raise APIConnectionError("Another tool's own trouble.")

    tools = [*sume_tools(client, generation_spend_cap_usd=2), broken]
    chat = blank_chat.around(SumeToolNode(tools, handle_tool_errors=True))
    assert "own trouble" in chat.turn(tool_call("broken"))[0].text
    fake.faults.error(code)
    with pytest.raises(error):
        chat.turn(run())


def test_a_fault_after_the_purchase_is_never_a_message(blank_chat, client, fake):
    """Told that it failed, a model would reword what is already paid for."""
    node = SumeToolNode(sume_tools(client, generation_spend_cap_usd=2), handle_tool_errors=True)
    fake.faults.html(403, on="poll")
    with pytest.raises(PermissionDeniedError):
        blank_chat.around(node).turn(run())
    [message] = blank_chat.run(None)
    assert (message.status, len(fake.charges)) == ("success", 1)


def test_a_resend_that_its_cap_stops_is_not_called_a_refusal(make_chat, fake):
    """The first send is still in doubt, so the model must not be told to order something else."""
    chat = make_chat(generation_spend_cap_usd=1)
    fake.faults.drop(when="before")
    with pytest.raises(OutcomeUnknownError):
        chat.turn(video())
    fake.prices = {"seedance-2.5": 3}
    with pytest.raises(OutcomeUnknownError, match="over the cap"):
        chat.turn(video())
    assert fake.charges == []


def test_an_outage_of_the_estimate_stops_the_graph(chat, fake):
    """No other model would fare better."""
    fake.faults.error("overloaded", on="/v1/open/estimate")
    with pytest.raises(SpendCapError, match="just now"):
        chat.turn(video())


def test_a_node_that_invokes_a_tool_by_hand_is_refused(blank_chat, client, fake):
    """The tool would miss the business id, its budget and the takes."""
    paid = sume_tools(client, generation_spend_cap_usd=2)[0]
    chat = blank_chat.around(lambda state: {"messages": [paid.invoke(run())]})
    with pytest.raises(InputError, match="SumeToolNode"):
        chat.turn(run())
    assert fake.requests == []
