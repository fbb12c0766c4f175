"""A purchase that the user never saw is not bought again, whatever has closed its turn."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    ModelCallLimitMiddleware,
    ModelRetryMiddleware,
    SummarizationMiddleware,
    ToolCallLimitMiddleware,
)
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool

from sume_client.langgraph import SumeMiddleware
from sume_client.overrides.demo.model import ScriptedModel
from tests.scenarios.graph.agents import fail_to_answer, results, stop
from tests.scenarios.graph.harness import staged
from tests.scenarios.graph.models import BOAT, CUP
from tests.scenarios.graph.replays import ASK
from tests.scenarios.graph.stage import request, thread
from tests.scenarios.graph.teams import BRIEF, Manager, Studio, managed


@pytest.fixture
def on_stage(tmp_path):
    with staged(tmp_path, way="agent", rewords=True) as stage_and_fake:
        yield stage_and_fake


def say(stage, text):
    return stage.run({"messages": [*stage.results_for_open_calls(), HumanMessage(text)]})


@pytest.mark.parametrize("words", [ASK, "Try again"])
@pytest.mark.parametrize(
    "middleware",
    [
        ModelRetryMiddleware(max_retries=0),
        ModelCallLimitMiddleware(run_limit=1),
        ToolCallLimitMiddleware(run_limit=1, exit_behavior="end"),
    ],
    ids=lambda middleware: middleware.name,
)
def test_a_notice_that_middleware_gave_up_is_no_answer(on_stage, middleware, words):
    stage, fake = on_stage
    stage.graph = stage.agent(stage.saver, middleware=middleware)
    stage.script.plan = [[CUP], [BOAT]]
    if isinstance(middleware, ModelRetryMiddleware):
        fail_to_answer(stage, fake)
    else:
        stage.ask(ASK)
    stage.graph, stage.script.plan = stage.agent(stage.saver), [[CUP]]
    assert results(stage.ask(words)) == [charge.id for charge in fake.charges]
    assert results(stage.ask(words)) == [fake.charges[1].id]


@pytest.mark.parametrize("steps", [[[BRIEF], [BRIEF]], [[BRIEF]]], ids=["at once", "next turn"])
def test_a_subagent_that_gave_up_has_handed_nothing_over(on_stage, steps):
    """Its model fails once, after the purchase, and the parent calls it again."""
    stage, fake = on_stage
    script, failures = stage.script, [ConnectionError()]

    def failing_once(messages):
        if failures and isinstance(messages[-1], ToolMessage):
            raise failures.pop()
        return script(messages)

    @tool
    def task(description: str, subagent_type: str) -> str:
        """Give a brief to the studio."""
        ends.append(studio.invoke({"messages": [HumanMessage(description)]}))
        return ends[-1]["messages"][-1].text

    ends, manager = [], Manager(rewrites=True)
    stage.script, manager.steps = failing_once, steps
    studio = stage.agent(middleware=ModelRetryMiddleware(max_retries=0))
    stage.graph = create_agent(ScriptedModel(script=manager), [task], checkpointer=stage.saver)
    stage.ask(ASK)
    if len(ends) == 1:
        stage.ask("Try again")
    assert results(ends[1]) == [charge.id for charge in fake.charges]


def summarise(stage, *, keep):
    """Summarise once in each turn, before its first call."""

    class Once(SummarizationMiddleware):
        def before_model(self, state, runtime):
            is_mid_turn = isinstance(state["messages"][-1], ToolMessage)
            return None if is_mid_turn else super().before_model(state, runtime)

    writer = ScriptedModel(script=lambda messages: AIMessage("They talked."))
    middleware = Once(writer, trigger=("messages", 2), keep=("messages", keep))
    stage.graph = stage.agent(stage.saver, before_model=middleware)


@pytest.mark.parametrize("words", [ASK, "Try again"])
@pytest.mark.parametrize("fail", [stop, fail_to_answer])
def test_a_summary_does_not_hide_that_the_last_turn_failed(on_stage, fail, words):
    stage, fake = on_stage
    summarise(stage, keep=1)
    fail(stage, fake)
    assert results(say(stage, words)) == [charge.id for charge in fake.charges]
    assert results(say(stage, words)) == [fake.charges[1].id]


def test_a_request_that_comes_again_and_is_summarised_at_once_is_free(on_stage):
    stage, fake = on_stage
    summarise(stage, keep=3)
    states = [stage.run(request(ASK, id="message-1")) for _ in range(2)]
    assert results(*states) == [charge.id for charge in fake.charges] * 2


@pytest.mark.parametrize("fail", [stop, fail_to_answer])
def test_a_failed_turn_is_known_after_its_request_was_summarised(on_stage, fail):
    stage, fake = on_stage
    fail(stage, fake)
    first = stage.graph.get_state(thread()).values["messages"][0]
    summary = HumanMessage("They talked.", id=first.id)
    summary.additional_kwargs["lc_source"] = "summarization"
    closing = stage.results_for_open_calls()
    state = stage.run({"messages": [summary, *closing, HumanMessage("Try again")]})
    assert results(state) == [charge.id for charge in fake.charges]
    assert results(stage.ask("One more")) == [fake.charges[1].id]


def test_an_older_request_that_comes_again_is_still_the_request_after_a_pause(on_stage):
    """It is not the last message, and the model has not yet written a mark that names it."""
    stage, fake = on_stage
    for number in range(2):
        stage.run(request(ASK, id=f"message-{number}"))
    stage.run(request(ASK, id="message-0"), interrupt_before=["model"])
    assert results(stage.run(None)) == [fake.charges[0].id]


@pytest.mark.parametrize("how", ["parked", "stopped"])
def test_an_abandoned_subagents_job_is_found_some_turns_later(on_stage, how):
    """The application has closed the parent's call with a message that looks like a result."""
    stage, fake = on_stage
    stage.options = {"wait": "interrupt" if how == "parked" else True}
    stage.reopen()
    ends, manager = managed(stage)
    if how == "parked":
        fake.hold()
        assert stage.ask(ASK)["__interrupt__"]
        fake.release()
        assert stage.contender.client.ledger.reconcile().settled
    else:
        stop(stage, fake)
    manager.steps = []
    say(stage, "Any news?")
    manager.steps = [[BRIEF]]
    say(stage, "Where is it?")
    say(stage, "One more")
    assert results(*ends) == [charge.id for charge in fake.charges]
    assert len(fake.charges) == 2


def test_a_stand_in_that_names_its_tool_is_no_result_if_the_model_never_read_it(on_stage):
    """The parent's mark shows that its model was to run again."""
    stage, fake = on_stage
    studio, manager, sume = Studio(stage), Manager(rewrites=True), stage.contender.client
    rules = SumeMiddleware(sume, generation_spend_cap_usd=2, tools=[])
    model = ScriptedModel(script=manager)
    stage.graph = create_agent(model, [studio.tool()], middleware=[rules], checkpointer=stage.saver)
    stop(stage, fake)
    [stand_in], manager.steps = stage.results_for_open_calls(), []
    stand_in.name = "task"
    stage.run({"messages": [stand_in, HumanMessage("Any news?")]})
    manager.steps = [[BRIEF]]
    say(stage, "Where is it?")
    assert results(*studio.ends) == [charge.id for charge in fake.charges]
