"""What a subagent inherits from the graph around it, and how it keeps apart from its neighbours."""

import gc
from contextlib import ExitStack

import pytest
from langchain.agents import AgentState, create_agent
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import Command

from sume_client import Budget
from sume_client.langgraph import SumeMiddleware, SumeState, SumeToolNode, sume_tools
from sume_client.overrides.demo.model import ScriptedModel, tool_call
from sume_client.overrides.langgraph._compat import Run
from tests.scenarios.graph.agents import results
from tests.scenarios.graph.contenders import VIDEO_TOOL
from tests.scenarios.graph.harness import staged
from tests.scenarios.graph.models import CUP
from tests.scenarios.graph.replays import ASK
from tests.scenarios.graph.stage import request, thread
from tests.scenarios.graph.teams import BRIEF, Manager, Studio, deeply_managed, fanned_out, managed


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


def test_on_reword_buy_gives_a_subagents_new_request_a_new_result(open_stage):
    stage, fake = open_stage(on_reword="buy")
    stage.script.repeats_its_words()
    ends, _ = managed(stage)
    stage.ask(ASK)
    stage.replay("model")
    stage.ask("One more, please")
    assert results(*ends) == [fake.charges[n].id for n in (0, 0, 1)]


def test_on_reword_buy_keeps_request_ids_apart_with_no_checkpointer(open_stage):
    stage, fake = open_stage(on_reword="buy")
    stage.script.repeats_its_words()
    stage.graph = stage.agent()
    states = [
        stage.run(request(ASK), thread(sume_request_id=id_), durability=None) for id_ in "aba"
    ]
    assert results(*states) == [fake.charges[n].id for n in (0, 1, 0)]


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


@pytest.mark.parametrize("open_stage", ["node"], indirect=True)
def test_one_approve_buys_only_for_the_subagent_whose_question_was_shown(open_stage):
    """Two subagents pause in one node, and LangGraph keeps one interrupt for a node."""
    stage, fake = open_stage(approve_above_usd=0)
    _, manager = managed(stage)
    manager.steps = [[BRIEF, BRIEF]]
    state, shown = stage.ask(ASK), []
    while questions := state.get("__interrupt__"):
        shown += [call["key"] for call in questions[0].value["calls"]]
        state = stage.resume({"decisions": [{"type": "approve"}]})
        assert {charge.idempotency_key for charge in fake.charges} <= {*shown}
    assert len(fake.charges) == len(shown) == 2


def test_a_second_call_to_the_subagent_is_bought_after_a_pause(open_stage):
    """The new run knows only from the parent's messages that the first call has its result."""
    stage, fake = open_stage()
    ends, manager = managed(stage)
    manager.steps = [[BRIEF], [BRIEF]]
    stage.run(request(ASK), interrupt_after=["tools"])
    stage.run(None)
    assert results(*ends) == [charge.id for charge in fake.charges]
    assert len(fake.charges) == 2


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


class AgentTenants(AgentState):
    tenant: str


class Tenants(SumeState):
    tenant: str


def parent_with(stage, studio, **options):
    """A manager that has Sume's tools too, with these options."""
    client, model = stage.contender.client, ScriptedModel(script=Manager(rewrites=False))
    options |= {"generation_spend_cap_usd": 2, "tools": ["sume_get_result"]}
    if stage.setup.way == "agent":
        middleware = [SumeMiddleware(client, **options)]
        return create_agent(
            model,
            [studio.tool()],
            middleware=middleware,
            state_schema=AgentTenants,
            checkpointer=stage.saver,
        )
    builder = StateGraph(Tenants).add_edge(START, "model").add_edge("tools", "model")
    builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node("tools", SumeToolNode([studio.tool(), *sume_tools(client, **options)]))
    return builder.add_conditional_edges("model", tools_condition).compile(stage.saver)


def budget_of_the_tenant(state):
    return [Budget(f"tenant:{state['tenant']}", 3)]


def test_a_subagent_is_held_to_its_parents_budgets_tags_and_approval(open_stage):
    """Each tenant has room for one run, and the second tenant does not get the first one's."""
    stage, fake = open_stage()
    stage.script.repeats_its_words()
    studio = Studio(stage)
    tags = {"tags": lambda state: {"tenant": state["tenant"]}}
    stage.graph = parent_with(
        stage, studio, budgets=budget_of_the_tenant, approve_above_usd=1, **tags
    )
    for tenant in "ab":
        stage.forget_thread()
        assert approve_all(stage, stage.run({**request(ASK), "tenant": tenant})) == 1
    approve_all(stage, stage.ask("One more"))
    assert results(*studio.ends) == [charge.id for charge in fake.charges]
    assert [spend(stage, Budget(f"tenant:{tenant}", 3)) for tenant in "ab"] == [2, 2]


def test_a_subagents_options_can_read_its_parents_state(open_stage):
    stage, fake = open_stage()
    stage.options = {"budgets": budget_of_the_tenant, "tags": lambda s: {"x": s.get("tenant", "")}}
    stage.reopen()
    managed(stage, state=Tenants)
    stage.run({**request(ASK), "tenant": "a"})
    assert (len(fake.charges), spend(stage, Budget("tenant:a", 3))) == (1, 2)


@pytest.mark.parametrize("by", ["budgets", "tags", "user_id"])
def test_sume_get_result_hides_another_customers_job_in_the_same_thread(open_stage, by):
    stage, fake = open_stage(ledger=None)
    script = stage.script
    script.plan = [[CUP._replace(tool=VIDEO_TOOL)]]

    def fetch(messages):
        calls = [tool_call("sume_get_result", id=fake.charges[0].id)]
        return AIMessage("", tool_calls=calls if len(messages) == 1 else [])

    got = []
    for name, stage.script in [("a", script), ("b", fetch), ("a", fetch)]:
        options = {"budgets": [Budget(name, 9)], "tags": {"Tenant": name}}
        stage.options = {by: options[by]} if by in options else {}
        stage.reopen()
        stage.forget_thread()
        got.append(
            results(stage.run(request(ASK), thread(user_id=name if by == "user_id" else None)))
        )
    assert got == [[fake.charges[0].id], [], [fake.charges[0].id]]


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
    assert [run for run in gc.get_objects() if type(run) is Run and run.memory] == []
