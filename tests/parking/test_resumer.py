"""When `SumeResumer` resumes a thread, and when it leaves one alone."""

import asyncio
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import before_model
from langgraph.config import get_config
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from sume_client import InputError, LedgerError, WebhookEvent
from sume_client.langgraph import SumeMiddleware, SumeResumer, SumeState
from sume_client.overrides.demo.model import tool_call
from sume_client.overrides.tools.waiting import list_waits, store_wait
from tests.parking.studio import ASK, SHAPES, build, hand_built, leftovers, thread, video

BOTH = ["completed completed"]


def fail(times):
    """Return a function that raises on its first calls."""
    errors = [RuntimeError("The provider is down.")] * times

    def call(*arguments):
        if errors:
            raise errors.pop()

    return call


def reported(studio):
    errors, studio.errors[:] = [(name, str(error)) for name, error in studio.errors], []
    return errors


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_the_webhook_comes_before_the_checkpoint(make_studio, fake, shape, durability):
    """Neither it nor a sweep at that moment loses the thread, and the next sweep resumes it."""
    studio = make_studio(shape)
    put_writes, early = studio.saver.put_writes, []

    def deliver_first(config, writes, *arguments):
        if writes[0][0] == "__interrupt__" and not early:
            fake.release()
            early.extend([*(studio.webhook(charge.id) for charge in fake.charges), studio.sweep()])
        put_writes(config, writes, *arguments)

    studio.saver.put_writes = deliver_first
    studio.park(durability=durability)
    assert (early, studio.sweep(), studio.sweep()) == ([[], [], []], ["order-1"], [])
    assert (len(fake.charges), studio.director.answers, leftovers(studio.sume)) == (2, BOTH, [])


def test_the_webhook_never_comes(make_studio, fake, flavour, any_ledger):
    """The sweep resumes the thread, once."""
    studio = make_studio(flavour=flavour, ledger=any_ledger)
    studio.park()
    assert studio.sweep() == []
    fake.release()
    assert (studio.sweep(), studio.sweep()) == (["order-1"], [])
    assert (len(fake.charges), studio.director.answers, leftovers(studio.sume)) == (2, BOTH, [])


@pytest.mark.parametrize("woken_by", ["sweep", "webhook"])
def test_a_new_api_key_resumes_what_the_old_one_parked(make_studio, fake, durable_ledger, woken_by):
    """No namespace is set. The new key proves that it is of the same workspace."""
    studio = make_studio(ledger=durable_ledger)
    jobs = studio.park()
    with fake.client(api_key=fake.add_key(), ledger=durable_ledger) as rotated:
        fake.revoke_key(fake.api_key)
        studio.sume.close()
        studio.sume, studio.graph = rotated, build("agent", rotated, studio.model, studio.saver)
        studio.set_resumer()
        fake.release()
        assert (studio.sweep() if woken_by == "sweep" else studio.webhook(jobs[0])) == ["order-1"]
        assert (len(fake.charges), studio.director.answers, leftovers(rotated)) == (2, BOTH, [])


def test_a_job_fails(studio, fake):
    """The model is told why, beside the other job's result."""
    fake.fail_next_job()
    jobs = studio.park()
    fake.release()
    assert [studio.webhook(job) for job in jobs] == [["order-1"], []]
    [failed] = [m for m in studio.state.values["messages"] if getattr(m, "status", "") == "error"]
    assert "content_policy_rejected" in failed.content
    [answer] = studio.director.answers
    assert (len(fake.charges), sorted(answer.split())) == (2, ["completed", "failed"])


@pytest.mark.parametrize("run_shape", ["flat", "nested", "bare", "job"])
def test_an_agent_completion_is_resumed_by_the_sweep(make_studio, fake, run_shape):
    """A run has no webhook, and is followed through its own status URL."""
    fake.run_shape = run_shape
    studio = make_studio()
    studio.director.first = lambda: [tool_call("sume_agent_completion", instruction="A teaser")]
    studio.park()
    assert studio.sweep() == []
    fake.release()
    assert (studio.sweep(), studio.director.answers) == (["order-1"], ["completed"])


def test_one_webhook_resumes_every_thread_that_waits_for_its_job(make_studio, fake):
    """Threads with one business id share their purchases."""
    studio = make_studio()
    studio.director.first = lambda: [video("A red fox")]
    fake.hold()
    for name in ("a", "b"):
        studio.run({"messages": [ASK], "business_id": "order-1"}, thread(name))
    fake.release()
    [charge] = fake.charges
    assert studio.webhook(charge.id) == ["a", "b"]


def test_an_event_is_only_a_hint(make_studio, fake):
    """One for a job that still runs, for another's job, or for no job resumes nothing."""
    studio = make_studio()
    for job_id in (*studio.park(), "job_other", None):
        assert studio.resumer.handle(WebhookEvent(event="job.completed", job_id=job_id)) == []


def test_a_webhook_never_answers_an_approval(make_studio, fake, shape):
    """The question that follows the wait is still open after every repeat of the webhook."""
    studio = make_studio(shape, approve_above_usd=1)
    studio.director.then = [[tool_call("sume_agent_completion", instruction="Edit them")]]
    jobs = studio.park()
    fake.release()
    assert [studio.webhook(job) for job in jobs * 2] == [["order-1"], [], [], []]
    assert studio.sweep() == []
    [question] = studio.state.interrupts
    assert len(fake.charges) == 2
    studio.run(Command(resume={question.value["calls"][0]["key"]: True}))
    assert (len(fake.charges), len(studio.director.answers)) == (3, 1)


def beside(studio, other):
    """Give the studio a graph that runs `other` in parallel with the branch that parks."""
    builder = StateGraph(SumeState).add_node("other", other).add_edge(START, "other")
    builder.add_node("film", hand_built(studio.sume, studio.model).compile())
    studio.graph = builder.add_edge(START, "film").compile(studio.saver)
    studio.set_resumer()


def test_a_question_in_a_parallel_branch_stays_open(make_studio, fake):
    """Only the wait's interrupt is resumed."""
    studio, heard = make_studio(), []
    beside(studio, lambda state: heard.append(interrupt("May I?")))
    fake.hold()
    studio.say()
    fake.release()
    assert (studio.sweep(), studio.director.answers, heard) == (["order-1"], BOTH, [])
    assert [each.value for each in studio.state.interrupts] == ["May I?"]


def test_a_breakpoint_in_a_parallel_branch_is_not_passed(make_studio, fake):
    """Any resume would pass it, so the thread waits for the person."""
    studio, ran = make_studio(), []
    guarded = StateGraph(SumeState).add_node("publish", lambda state: ran.append(True))
    beside(studio, guarded.add_edge(START, "publish").compile(interrupt_before=["publish"]))
    studio.park()
    fake.release()
    assert (studio.sweep(), ran) == ([], [])
    studio.run(None)
    assert (studio.director.answers, ran, leftovers(studio.sume)) == (BOTH, [True], [])


def test_a_thread_with_a_branch_that_still_runs_is_not_resumed(make_studio, fake):
    """The branch would run twice."""
    studio, early = make_studio(), []

    def slow(state):
        while not studio.state.interrupts:
            time.sleep(0.01)
        fake.release()
        early.append(studio.sweep())

    beside(studio, slow)
    studio.park()
    assert (studio.sweep(), early, studio.director.answers) == (["order-1"], [[]], BOTH)


@pytest.mark.parametrize("resumed_by", ["resumer", "application"])
@pytest.mark.parametrize("shape", [*SHAPES, "subagent"])
def test_a_webhook_never_passes_a_breakpoint(make_studio, fake, shape, resumed_by):
    """A parent graph still shows the wait's interrupt when its subgraph is at the breakpoint."""
    studio = make_studio(shape, breakpoints={"interrupt_before": ["model"]})
    fake.hold()
    studio.say()
    jobs = studio.run(None)["__interrupt__"][0].value["jobs"]
    fake.release()
    studio.sweep() if resumed_by == "resumer" else studio.run(None)
    assert ([studio.webhook(job) for job in jobs], studio.sweep()) == ([[], []], [])
    assert (studio.director.answers, leftovers(studio.sume)) == ([], [])
    studio.run(None)
    assert studio.director.answers == BOTH


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("shape", ["graph", "subgraph"])
@pytest.mark.parametrize(
    "breakpoints", [{"interrupt_before": ["model"]}, {"interrupt_after": ["wait"]}], ids=str
)
def test_a_retry_never_passes_a_breakpoint(make_studio, fake, shape, breakpoints, durability):
    """The resume stops at a breakpoint and then breaks off, before it can note that it ended."""
    studio, notify = make_studio(shape, breakpoints=breakpoints), fail(1)
    studio.set_resumer(invoke=lambda *a: notify(studio.graph.invoke(*a, durability=durability)))
    fake.hold()
    studio.say()
    studio.run(None)
    fake.release()
    assert (studio.sweep(), len(reported(studio)), studio.sweep()) == ([], 1, [])
    assert (studio.director.answers, leftovers(studio.sume)) == ([], [])


@pytest.mark.parametrize("shape", ["agent", "subgraph"])
def test_one_threads_error_is_reported_and_retried_and_stops_no_other(studio, fake):
    """The failed thread goes on from the step that failed."""
    for name in "abc":
        studio.park(thread(name))
    studio.director.before_answer = fail(1)
    fake.release()
    resumed = studio.sweep()
    [(failed, error)] = reported(studio)
    assert (sorted([*resumed, failed]), error) == (["a", "b", "c"], "The provider is down.")
    assert studio.sweep() == [failed]
    assert (len(fake.charges), studio.director.answers, leftovers(studio.sume)) == (6, BOTH * 3, [])


@pytest.mark.parametrize("on_error", [None, fail(9)], ids=["default", "broken handler"])
def test_an_error_that_no_handler_takes_is_logged(make_studio, fake, caplog, on_error):
    """With the thread's id and the traceback."""
    studio = make_studio()
    studio.set_resumer(on_error=on_error)
    studio.director.before_answer = lambda: 1 / 0
    studio.park()
    fake.release()
    assert studio.sweep() == []
    record = caplog.records[-1]
    assert (record.levelno, record.exc_info[0]) == (logging.ERROR, ZeroDivisionError)
    assert "'order-1'" in record.message


def test_a_thread_that_keeps_failing_is_retried_later_and_the_user_can_go_on(make_studio, fake):
    """The delay does not hold up the thread's next wait, and the failed run is then dropped."""
    studio = make_studio()
    studio.director.before_answer = fail(2)
    studio.park()
    fake.release()
    assert [(studio.sweep(), len(reported(studio))) for _ in range(3)] == [([], 1)] * 2 + [([], 0)]
    fake.hold()
    assert "__interrupt__" in studio.run({"messages": [ASK], "sume_take": "second try"})
    fake.release()
    assert (studio.sweep(), len(studio.director.answers)) == (["order-1"], 1)
    assert leftovers(studio.sume) == []


def test_a_failed_resume_is_dropped_once_the_user_has_moved_on(make_studio, fake):
    """The retry must not run a later turn, which may stand at a question of its own."""
    studio = make_studio()
    studio.director.before_answer = fail(1)
    studio.park()
    fake.release()
    assert (studio.sweep(), len(reported(studio))) == ([], 1)
    studio.say("Well?", interrupt_before=["model"])
    assert (studio.sweep(), studio.director.answers, leftovers(studio.sume)) == ([], [], [])


def test_a_thread_whose_lease_is_held_is_left_alone(make_studio, fake):
    """Even though its checkpoint still shows it as parked."""
    studio, others = make_studio(), []
    rival = studio.resumer

    def invoke(update, config):
        others.extend(rival.sweep())
        studio.graph.invoke(update, config)

    studio.set_resumer(invoke=invoke)
    studio.park()
    fake.release()
    assert (studio.sweep(), others, studio.director.answers) == (["order-1"], [], BOTH)


def test_a_slow_resume_keeps_its_lease(make_studio, fake, flavour):
    """For several times the lease's length."""
    studio, others = make_studio(flavour=flavour), []
    studio.set_resumer(lease_seconds=0.6)

    def answer_slowly():
        studio.director.before_answer = lambda: None
        for _ in range(3):
            time.sleep(0.45)
            others.extend(studio.resumer.sweep())

    studio.director.before_answer = answer_slowly
    studio.park()
    fake.release()
    assert (studio.sweep(), others, studio.director.answers) == (["order-1"], [], BOTH)
    for each in threading.enumerate():
        if each.name == "sume-lease":
            each.join(10)
            assert not each.is_alive()


def expire_the_lease(studio):
    """As time does to the lease of a frozen process, whose renewals are frozen too."""

    def expire(update):
        update.written["order-1"] = update.found["order-1"] | {"expires_at": 0}

    studio.sume._session.ledger.update_documents("lease", ["order-1"], expire)


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("moment", ["before the graph", "in the model"])
def test_h13_a_resumer_that_thaws_changes_nothing(studio, fake, moment, durability):
    """While it was frozen, another finished the thread and the user went on to a breakpoint."""
    rival, seen = studio.resumer, []

    def others():
        expire_the_lease(studio)
        assert rival.sweep() == ["order-1"]
        studio.graph.invoke({"messages": ["Thanks"]}, thread())
        studio.graph.invoke({"messages": ["Publish it"]}, thread(), interrupt_before="*")
        seen.extend(studio.graph.get_state_history(thread()))

    def freeze():
        studio.director.before_answer = lambda: None
        with ThreadPoolExecutor() as elsewhere:
            elsewhere.submit(others).result()

    def invoke(*arguments):
        if moment == "before the graph":
            freeze()
        method = studio.graph.ainvoke if studio.is_async else studio.graph.invoke
        return method(*arguments, durability=durability)

    studio.park()
    fake.release()
    studio.director.before_answer = freeze
    studio.set_resumer(invoke=invoke)
    assert studio.sweep() == []
    assert list(studio.graph.get_state_history(thread())) == seen
    assert (len(fake.charges), leftovers(studio.sume)) == (2, [])


def test_a_resumer_stops_once_another_has_its_lease(make_studio, fake, flavour):
    """Even before the other has saved anything. The other then gives the one answer."""
    studio, thawed = make_studio(flavour=flavour), threading.Event()
    has_lease = threading.Event()

    def invoke_later(*arguments):
        has_lease.set()
        thawed.wait(60)
        studio.graph.invoke(*arguments)

    with ThreadPoolExecutor() as elsewhere:
        rival, sweeps = SumeResumer(studio.sume, studio.graph, invoke=invoke_later), []

        def freeze():
            studio.director.before_answer = lambda: None
            expire_the_lease(studio)
            sweeps.append(elsewhere.submit(rival.sweep))
            has_lease.wait(60)

        studio.park()
        fake.release()
        studio.director.before_answer = freeze
        first, last = studio.sweep(), studio.state.values["messages"][-1]
        thawed.set()
    assert (first, last.type, sweeps[0].result()) == ([], "tool", ["order-1"])


@pytest.mark.parametrize("shape", ["agent", "graph"])
def test_a_message_that_arrives_during_a_resume_is_not_overwritten(studio, fake):
    """The resumer gives way, and the user's own run answers with the results in view."""

    def interject():
        studio.director.before_answer = lambda: None
        with ThreadPoolExecutor() as elsewhere:
            elsewhere.submit(studio.graph.invoke, {"messages": ["Well?"]}, thread()).result()

    studio.park()
    fake.release()
    studio.director.before_answer = interject
    assert (studio.sweep(), studio.sweep(), leftovers(studio.sume)) == ([], [], [])
    assert [m.text for m in studio.state.values["messages"][-2:]] == ["Well?", *BOTH]


def test_h12_a_sweep_stays_under_the_read_limit(make_studio, fake, flavour):
    """It needs more reads than one window allows, so it waits for the next."""
    studio = make_studio(flavour=flavour)
    studio.director.first = lambda: [video("A red fox")]
    studio.park()
    ledger = studio.sume._session.ledger
    [wait] = list_waits(ledger)
    for number in range(60):
        store_wait(ledger, replace(wait, id=str(number), thread_id=str(number)), is_over=False)
    fake.read_limit, fake.rate_window_seconds = 50, 2
    before = len(fake.requests)
    assert (studio.sweep(), fake.rate_limited, len(fake.requests) - before) == ([], [], 61)


async def test_a_cancelled_resume_is_finished_by_a_later_sweep(make_studio, fake):
    """As when a server shuts down."""
    studio, started = make_studio(), asyncio.Event()

    async def hang(update, config):
        started.set()
        await asyncio.Event().wait()

    studio.park()
    fake.release()
    studio.set_resumer(invoke=hang, lease_seconds=0.1)
    sweep = asyncio.create_task(studio.resumer.asweep())
    await started.wait()
    sweep.cancel()
    await asyncio.wait([sweep])
    studio.set_resumer()
    async with asyncio.timeout(30):
        while not await studio.resumer.asweep():
            await asyncio.sleep(0.05)
    assert (studio.director.answers, leftovers(studio.sume)) == (BOTH, [])


def test_the_records_of_a_deleted_thread_are_removed(make_studio, fake, any_ledger, caplog):
    """After `forget_after`, since a checkpoint that is not yet saved looks the same."""
    studio = make_studio(ledger=any_ledger)
    jobs = studio.park()
    studio.saver.delete_thread("order-1")
    fake.release()
    assert (studio.sweep(), sorted(leftovers(studio.sume))) == ([], sorted(jobs))
    studio.set_resumer(forget_after=0)
    assert (studio.sweep(), leftovers(studio.sume), studio.director.answers) == ([], [], [])
    assert "'order-1' is not parked" in caplog.text


def test_the_records_of_an_abandoned_fork_are_removed(make_studio, fake, shape):
    """The thread has gone another way, so the old branch is not resumed."""
    studio = make_studio(shape)
    studio.park()
    studio.director.first = list
    studio.run(None, list(studio.graph.get_state_history(thread()))[-1].config)
    fake.release()
    assert (studio.sweep(), leftovers(studio.sume), studio.director.answers) == ([], [], [])


def test_a_resumer_leaves_the_threads_of_other_graphs_alone(make_studio, fake):
    """It neither runs them nor forgets them."""
    studio = make_studio()
    for name in ("shop/1", "lab/1"):
        studio.park(thread(name))
    fake.release()
    for prefix in ("shop/", "lab/"):
        studio.set_resumer(threads=lambda name, p=prefix: name.startswith(p), forget_after=0)
        assert studio.sweep() == [f"{prefix}1"]


def test_a_resumed_run_gets_the_plain_values_of_its_config(make_studio, fake, shape):
    """They come from the checkpoint, and are not copied into the ledger."""
    studio, seen = make_studio(shape), []
    studio.director.before_answer = lambda: seen.append(get_config()["configurable"])
    studio.park(thread(user="ann", tier=2, sume_request_id="message-7", client=object()))
    assert "ann" not in str(list(studio.sume._session.ledger.iter_documents("waiting")))
    fake.release()
    studio.sweep()
    kept = [seen[0].get(name) for name in ("user", "tier", "sume_request_id", "client")]
    assert kept == ["ann", 2, "message-7", None]


def test_a_run_that_had_a_context_is_not_resumed_without_one(make_studio, fake):
    """A missing tenant could mean a missing budget. `invoke=` supplies the context."""
    studio, seen = make_studio(), []

    @dataclass
    class Context:
        tenant: str

    middleware = [
        SumeMiddleware(studio.sume, generation_spend_cap_usd=2, wait="interrupt"),
        before_model(lambda state, runtime: seen.append(runtime.context), name="look"),
    ]
    studio.graph = create_agent(
        studio.model, middleware=middleware, context_schema=Context, checkpointer=studio.saver
    )
    studio.set_resumer()
    studio.park(context=Context("acme"))
    fake.release()
    assert studio.sweep() == [] and "invoke=" in reported(studio)[0][1]
    studio.set_resumer(invoke=partial(studio.graph.invoke, context=Context("acme")))
    assert (studio.sweep(), seen) == (["order-1"], [Context("acme")] * 2)


def test_a_record_of_a_newer_format_is_refused_and_kept(make_studio):
    """An old worker must not drop what a new one wrote."""
    studio = make_studio()
    ledger = studio.sume._session.ledger
    ledger.update_documents("waiting", ["job_1"], lambda u: u.written.update(job_1={"version": 2}))
    with pytest.raises(LedgerError, match="Upgrade"):
        studio.sweep()
    assert leftovers(studio.sume) == ["job_1"]


def test_bad_arguments_are_refused_with_the_remedy(make_studio, fake):
    """Each message says what to pass."""
    studio = make_studio()
    make = partial(SumeResumer, studio.sume, studio.graph)
    unsaved = hand_built(studio.sume, studio.model).compile()
    for call, words in [
        (partial(SumeResumer, studio.graph, studio.sume), "Sume or an AsyncSume"),
        (partial(SumeResumer, studio.sume, unsaved), "checkpointer"),
        (partial(make, threads=["order-1"]), "threads must be a function"),
        (partial(make, lease_seconds=0), "lease_seconds"),
        (partial(studio.resumer.handle, {"job_id": "job_1"}), "handle_webhook"),
    ]:
        with pytest.raises(InputError, match=words):
            call()
    studio.set_resumer(invoke=studio.graph.ainvoke)
    studio.park()
    fake.release()
    assert studio.sweep() == [] and "asweep" in reported(studio)[0][1]
