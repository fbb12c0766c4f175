"""Moving from the key recipe in Sume's LangGraph post, tested against the recipe itself."""

import hashlib
import json
from decimal import Decimal

import httpx
import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph

from sume_client import Budget, BudgetExceededError, InputError, NotFoundError
from sume_client.langgraph import SumeState, SumeToolNode, sume_tools
from tests.support.orders import teaser, video

TEASER = {"instruction": "A teaser", "generation_spend_cap_usd": 2}
VIDEO = {"model": "kling-4", "prompt": "A cup"}


def recipe(fake, body=TEASER, order_id="order-42", path="/v1/agent/completions"):
    """Buy as the post does, and return the state that it keeps."""
    key = f"{order_id}:{hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()}"
    headers = {"Authorization": f"Bearer {fake.api_key}", "Idempotency-Key": key}
    http = httpx.Client(transport=fake.transport, base_url=fake.base_url, headers=headers)
    data = http.post(path, json=body).json()["data"]
    return {"run_id": data.get("id") or data["job"]["id"], "status_url": data["status_url"]}


def adopt(sume, state, **changes):
    request = {**TEASER, "business_id": "order-42", **changes}
    create = sume.agent.completions.create
    return sume.adopt(create, id=state["run_id"], status_url=state["status_url"], **request)


@pytest.mark.parametrize("form", [dict, json.dumps, lambda state: {**state, "id": "order-42"}])
def test_resume_takes_the_recipes_state(fake, sume, form):
    """As a dict, as JSON text, or inside the rest of a graph's state."""
    state = recipe(fake)
    assert (sume.resume(form(state)).wait().id, len(fake.charges)) == (state["run_id"], 1)


def test_c30_an_adopted_run_is_not_bought_again(fake, connect, any_ledger):
    """It counts once, however often it is adopted, and its real cost replaces its cap."""
    fake.run_cost_usd = 1.5
    state, month = recipe(fake), Budget("tenant", 10, per="month")
    sume = connect(ledger=any_ledger, budgets=[month], tags={"tenant": "acme"})
    assert adopt(sume, state).id == adopt(sume, state).id == state["run_id"]
    assert teaser(sume, business_id="order-42").id == state["run_id"]
    assert sume.ledger.spend("order-42").total_usd == sume.ledger.spend(month).total_usd == 2
    sume.resume(state).wait()
    assert sume.ledger.spend(month).settled_usd == 1.5
    assert (len(fake.submits), sume.ledger.claims()[0].tags) == (1, {"tenant": "acme"})


def test_another_run_does_not_replace_it(fake, sume):
    """The error names the first, and says how to keep both."""
    first, second = recipe(fake), recipe(fake, order_id="order-42-again")
    adopt(sume, first)
    with pytest.raises(InputError, match="another take") as caught:
        adopt(sume, second)
    assert caught.value.job_id == teaser(sume, business_id="order-42").id == first["run_id"]
    assert adopt(sume, second, take=1).id == second["run_id"]


def test_money_that_is_spent_counts_past_the_budget(fake, connect):
    """The next call is refused."""
    sume = connect(budget_usd=1)
    adopt(sume, recipe(fake))
    with pytest.raises(BudgetExceededError):
        video(sume, business_id="order-42")


def test_a_job_is_checked_and_settled(fake, sume):
    """Its price may be over today's cap. A mistyped id or an unsafe URL records nothing."""
    fake.bill_next_job(0.7)
    job_id = recipe(fake, VIDEO, path="/v1/video-router/generate")["run_id"]
    fake.advance(60)
    request = {**VIDEO, "generation_spend_cap_usd": 0.1, "business_id": "order-42"}
    with pytest.raises(NotFoundError):
        sume.adopt(sume.video_router.generate, id="job_typo", **request)
    with pytest.raises(InputError, match="https"):
        sume.adopt(sume.video_router.generate, id=job_id, status_url="http://x.test/a", **request)
    assert sume.ledger.claims() == []
    sume.adopt(sume.video_router.generate, id=f" {job_id}\n", **request)
    assert video(sume, business_id="order-42").wait().id == job_id
    assert sume.ledger.spend("order-42").settled_usd == Decimal("0.7")


def test_a_job_whose_input_has_expired(fake, sume):
    """It cannot be priced any more, so it counts at its cap until its cost is known."""
    fake.hold()
    job_id = recipe(fake, VIDEO, path="/v1/video-router/generate")["run_id"]
    fake.faults.error("media_unreadable", on="/v1/open/estimate")
    sume.adopt(sume.video_router.generate, id=job_id, generation_spend_cap_usd=3, **VIDEO)
    assert (video(sume).id, sume.ledger.find(job_id).reserved_usd) == (job_id, 3)


def test_another_clients_method_is_refused(fake, connect, sume):
    """It is not clear whose ledger is meant."""
    with pytest.raises(InputError, match="another client"):
        sume.adopt(connect().agent.completions.create, id="run_1", **TEASER)


def test_a_tool_call_finds_the_adopted_run(fake):
    """The thread id is the business id."""
    sume, state = fake.client(), recipe(fake)
    adopt(sume, state)
    graph = StateGraph(SumeState)
    graph.add_node("tools", SumeToolNode(sume_tools(sume, generation_spend_cap_usd=2)))
    graph.add_edge(START, "tools")
    call = {"name": "sume_agent_completion", "args": {"instruction": "A teaser"}, "id": "1"}
    final = graph.compile(InMemorySaver()).invoke(
        {"messages": [AIMessage("", tool_calls=[call])]},
        {"configurable": {"thread_id": "order-42"}},
    )
    assert state["run_id"] in final["messages"][-1].content and len(fake.charges) == 1
