"""What a subagent inherits from the graph around it, and how it keeps apart from its neighbours."""

import gc
from contextlib import ExitStack

import pytest
from langchain_core.runnables import RunnableLambda
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from sume_client import Budget
from sume_client.overrides.langgraph._compat import Run
from tests.scenarios.graph.agents import results
from tests.scenarios.graph.harness import staged
from tests.scenarios.graph.models import CUP
from tests.scenarios.graph.replays import ASK
from tests.scenarios.graph.stage import request, thread
from tests.scenarios.graph.teams import BRIEF, Studio, deeply_managed, fanned_out, managed


@pytest.fixture(params=["node", "agent"])
def open_stage(request, flavour, tmp_path):
    setup = {"way": request.param, "is_async": flavour == "async", "ledger": "memory://"}
    with ExitStack() as stack:
        yield lambda **more: stack.enter_context(staged(tmp_path, rewords=True, **setup | more))


class Orders(MessagesState):
    business_id: str
    sume_take: str


def spend(stage, of):
    return stage.done(stage.contender.client.ledger.spend(of)).total_usd


@pytest.mark.parametrize("given_in", ["config", "state"])
def test_a_subagent_spends_from_its_parents_order(open_stage, given_in):
    """The third purchase does not fit the order's budget, and a replay needs no settings."""
    stage, fake = open_stage(budget_usd=5)
    _, manager = managed(stage, state=Orders)
    manager.steps = [[BRIEF]] * 3
    if given_in == "config":
        stage.run(request(ASK), thread(sume_business_id=" acme/order-42 "))
    else:
        stage.run({**request(ASK), "business_id": "acme/order-42"})
    assert any("budget" in text for text in stage.told)
    stage.replay("model")
    assert (len(fake.charges), spend(stage, "acme/order-42")) == (2, 4)


@pytest.mark.parametrize("node", ["__start__", "model", "tools"])
def test_a_replay_keeps_the_business_id_of_its_run(open_stage, node):
    stage, fake = open_stage()
    stage.ask("Something else")
    stage.run(request(ASK), thread(sume_business_id="acme/order-42"))
    state = stage.run(None, stage.before(node, visit=3 if node == "model" else 2).config)
    assert results(state) == [fake.charges[-1].id]
    assert (spend(stage, "order-1"), spend(stage, "acme/order-42")) == (2, 2)


def test_a_label_on_the_parent_reaches_the_subagent(open_stage):
    stage, fake = open_stage()
    ends, _ = managed(stage, state=Orders)
    stage.ask(ASK)
    stage.run_changed(stage.before("model"), {"sume_take": "again"})
    assert results(*ends) == [charge.id for charge in fake.charges]


def approve_all(stage, state):
    """Return how many calls were asked about."""
    asked = 0
    while questions := state.get("__interrupt__"):
        asked += sum(len(question.value["calls"]) for question in questions)
        answers = {q.id: {call["key"]: True for call in q.value["calls"]} for q in questions}
        state = stage.run(Command(resume=answers))
    return asked


@pytest.mark.parametrize("shape", ["sends", "in a row", "at once"])
def test_neighbours_in_the_same_words_stay_apart_across_approvals(open_stage, shape):
    """Each resume is a new run, which must still know what the neighbours hold."""
    stage, fake = open_stage(approve_above_usd=0)
    stage.script.repeats_its_words()
    if shape == "sends":
        ends = fanned_out(stage, lambda state: [BRIEF] * 2)
    else:
        ends, manager = managed(stage)
        manager.steps = [[BRIEF], [BRIEF]] if shape == "in a row" else [[BRIEF, BRIEF]]
    assert approve_all(stage, stage.ask(ASK)) == len(fake.charges) == 2
    assert {*results(*ends)} == {charge.id for charge in fake.charges}


def test_a_subagent_that_raised_has_handed_nothing_over(open_stage):
    """Its tool's error becomes a message, and the parent calls it again in the same turn."""
    stage, fake = open_stage()
    ends, manager = managed(stage, state=Orders, handle_tool_errors=True)
    manager.steps = [[BRIEF], [BRIEF]]
    fake.faults.drop()
    stage.ask(ASK)
    assert results(*ends) == [charge.id for charge in fake.charges]
    assert not any("already_bought" in text for text in stage.told)


@pytest.mark.parametrize("how", ["loop", "batch"])
def test_a_node_that_calls_the_subagent_three_times_gets_three(open_stage, how):
    """The pipeline has no messages. Each request id is bought, and is free when it comes again."""
    stage, fake = open_stage()
    stage.script.repeats_its_words()
    studio = Studio(stage)
    one = studio.runnable | (lambda report: BRIEF)
    three = one | one | one if how == "loop" else dict.fromkeys("abc", one)
    node = RunnableLambda(lambda state: BRIEF) | three | (lambda reports: None)
    builder = StateGraph(Orders).add_node("studio", node).add_edge(START, "studio")
    stage.graph = builder.compile(stage.saver)
    for request_id in "aba":
        stage.run({"business_id": "order-9"}, thread(sume_request_id=request_id))
    first, second, again = ({*results(*studio.ends[n : n + 3])} for n in (0, 3, 6))
    assert (len(first | second), len(fake.charges), again) == (6, 6, first)


def test_a_subagent_that_hands_over_to_its_parent_keeps_its_purchase(open_stage):
    """The hand-over is an exception inside LangGraph. The next subagent buys its own."""
    stage, fake = open_stage()
    stage.script.repeats_its_words()
    studio = Studio(stage)
    work = RunnableLambda(lambda state: BRIEF) | studio.runnable
    hand_over = work | (lambda report: Command(goto="second", graph=Command.PARENT))
    first = StateGraph(Orders).add_node("work", hand_over).add_edge(START, "work").compile()
    builder = StateGraph(Orders).add_node("first", first).add_edge(START, "first")
    stage.graph = builder.add_node("second", work | (lambda report: None)).compile(stage.saver)
    stage.ask(ASK)
    assert results(*studio.ends) == [charge.id for charge in fake.charges]


def test_a_stateless_run_that_is_delivered_twice_is_bought_once(open_stage):
    """H4: each delivery has a new thread and no checkpoints, and the budget has room for one."""
    stage, fake = open_stage(budget_usd=2)
    stage.graph = stage.agent(prompt=lambda state: f"Run {id(state):x}")
    ids = {"sume_business_id": "order-9", "sume_request_id": "delivery-1"}
    states = [stage.run(request(ASK), thread(name, **ids), durability=None) for name in "ab"]
    assert results(*states) == [charge.id for charge in fake.charges] * 2


@pytest.mark.parametrize("open_stage", ["agent"], indirect=True)
def test_deepagents_can_have_our_middleware_in_the_parent_too(open_stage):
    """It passes the parent's state to its subagents, and their records back."""
    stage, fake = open_stage()
    stage.script.repeats_its_words()
    ends, manager = deeply_managed(stage, middleware=stage.contender.agent_parts[1])
    manager.steps = [[BRIEF, BRIEF], [BRIEF]]
    stage.ask(ASK)
    state = stage.replay("model")
    assert len(fake.charges) == len(state["sume_generations"]) == len({*results(*ends[3:])}) == 3
    stage.ask(ASK)
    assert len(fake.charges) == 6


def test_a_key_that_another_tenant_has_used_is_left_to_it(open_stage):
    """The first tenant bought with the plain client, so no purchase list knows of it."""
    stage, fake = open_stage(ledger=None)
    theirs = stage.contender.client.with_options(budgets=[Budget("tenant:acme", 9)])
    order = {"instruction": CUP.subject, "generation_spend_cap_usd": 2, "business_id": "order-1"}
    stage.done(theirs.agent.completions.create(**order))
    stage.options = {"budgets": [Budget("tenant:globex", 9)]}
    stage.reopen()
    stage.script.repeats_its_words()
    assert results(stage.ask(ASK), stage.replay("model")) == [fake.charges[1].id] * 2
    assert not any(fake.charges[0].id in text for text in stage.told)


def test_nothing_of_a_run_stays_in_memory(open_stage):
    """That holds for a run that ends, and for one that is stopped."""
    stage, fake = open_stage()
    managed(stage)
    stage.stop(fake, request(ASK))
    stage.ask("Try again")
    gc.collect()
    assert [run for run in gc.get_objects() if isinstance(run, Run) and run.memory] == []
