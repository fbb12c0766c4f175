"""A1 to A24: what real agents meet. No option is set, and the model rewords every call."""

import itertools
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from langchain.agents.middleware import (
    AgentMiddleware,
    SummarizationMiddleware,
    ToolRetryMiddleware,
)
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langchain_core.tools import tool
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command

from sume_client import Budget
from sume_client.overrides.demo.model import ScriptedModel, tool_call
from tests.scenarios.graph.contenders import IMAGE_TOOL, VIDEO_TOOL
from tests.scenarios.graph.edits import check_new, edit_last_message
from tests.scenarios.graph.harness import Table
from tests.scenarios.graph.models import BOAT, CUP, GET_RESULT, Wish, answers_in_last_turn
from tests.scenarios.graph.replays import ASK, ask_then_replay, check, lose_the_reply
from tests.scenarios.graph.stage import request, thread
from tests.scenarios.graph.teams import BRIEF, deeply_managed, fanned_out, managed

AGENTS = Table(ways=("node", "agent"))
scenario = partial(AGENTS.add, rewords=True)
BLUE_CUP = Wish("a blue ceramic cup, steaming coffee")


def variants(name, right, act, cases, ways=None, **setup):
    """Add a scenario for each title in `cases`, which also has the arguments of `act`."""
    for letter, (title, arguments) in zip("abcdefghij", cases.items(), strict=False):
        scenario(name + letter, right, ways, title=title, **setup)(partial(act, **arguments))


def results(*states):
    return [a.id for state in states for a in answers_in_last_turn(state["messages"]) if a.id]


def expect(is_right, what):
    return [] if is_right else [what]


def clock(state):
    return f"Be bold. It is {datetime.now(UTC).isoformat()}."


def retrieved(state):
    return f"Be bold. From the archive: note {time.perf_counter_ns():x}."


def crash_and_lose_the_checkpoints(stage, fake):
    lose_the_reply(stage, fake)
    stage.forget_thread()


def run_again(stage, fake, *, prompt, how):
    stage.graph = stage.agent(stage.saver, prompt=prompt)
    match how:
        case "replay":
            return ask_then_replay(stage, fake, [[CUP]])
        case "resume":
            lose_the_reply(stage, fake)
            return check(stage, fake, stage.run(None))
        case "resend":
            crash_and_lose_the_checkpoints(stage, fake)
            return check(stage, fake, stage.ask(ASK))
    return check(stage, fake, *[stage.run(request(ASK, id="message-1")) for _ in range(2)])


variants(
    "A1",
    1,
    run_again,
    {
        f"The system prompt has {what}; {how}": {"prompt": prompt, "how": how}
        for what, prompt in [("a clock", clock), ("text that varies", retrieved)]
        for how in ("replay", "resume", "resend", "redelivery")
    },
)


@scenario("A2", 2)
def _(stage, fake):
    """The system prompt has a clock, and a person edits their message."""
    stage.graph = stage.agent(stage.saver, prompt=clock)
    stage.ask(ASK)
    return check_new(
        stage, fake, edit_last_message(stage, stage.before("model"), f"{ASK}, at dusk")
    )


def replay_the_manager(stage, fake, *, build):
    ends, _ = build(stage, rewrites=True)
    stage.ask(ASK)
    stage.replay("model")
    return check(stage, fake, *ends) + expect(len(ends) == 2, "The subagent did not run again")


def ask_the_manager_for_more(stage, fake, *, build, edits):
    ends, _ = build(stage)
    stage.script.repeats_its_words()
    stage.ask(ASK)
    if edits:
        edit_last_message(stage, stage.before("model"), f"{ASK}, at dusk")
    else:
        stage.ask("One more, please")
    return check_new(stage, fake, ends[-1])


for letters, build, ways, what in [
    ("aab", managed, None, "a subagent"),
    ("bcd", deeply_managed, ("agent",), "a subagent of deepagents"),
]:
    scenario(f"A3{letters[0]}", 1, ways, title=f"The parent of {what} is replayed")(
        partial(replay_the_manager, build=build)
    )
    scenario(f"A4{letters[1]}", 2, ways, title=f"One more from {what}, with the same brief")(
        partial(ask_the_manager_for_more, build=build, edits=False)
    )
    scenario(f"A4{letters[2]}", 2, ways, title=f"An edited message gives {what} the same brief")(
        partial(ask_the_manager_for_more, build=build, edits=True)
    )


def each_gets_its_own(stage, fake, ends):
    """Each of `ends` is a branch of one run."""
    is_shared = len(set(results(*ends))) < len(results(*ends))
    return check(stage, fake, *ends) + expect(
        not is_shared, "Two branches got the result of one call"
    )


def call_twice(stage, fake, *, steps, rewords):
    ends, manager = managed(stage)
    manager.steps = steps
    if not rewords:
        stage.script.repeats_its_words()
    stage.ask(ASK)
    stage.replay("model")
    return each_gets_its_own(stage, fake, ends[:2]) + each_gets_its_own(stage, fake, ends[2:])


variants(
    "A5",
    2,
    call_twice,
    {
        f"The parent calls the subagent twice {when}{words}; replay": {
            "steps": steps,
            "rewords": not words,
        }
        for when, steps in [("in a row", [[BRIEF], [BRIEF]]), ("at once", [[BRIEF, BRIEF]])]
        for words in ("", ", which repeats its words")
    },
)


def send_three(stage, fake, *, loses_a_reply, rewords):
    ends = fanned_out(stage, lambda state: ["A variation"] * 3)
    if not rewords:
        stage.script.repeats_its_words()
    if loses_a_reply:
        fake.faults.drop()
    stage.ask(ASK)
    stage.replay("start")
    return each_gets_its_own(stage, fake, ends[:3]) + each_gets_its_own(stage, fake, ends[3:])


variants(
    "A6",
    3,
    send_three,
    {
        f"Three `Send`s with one brief{loss}{words}; replay": {
            "loses_a_reply": bool(loss),
            "rewords": not words,
        }
        for loss in ("", ", and one loses its reply")
        for words in ("", ", in the same words")
    },
)


def replay_the_planner(stage, fake, *, writes):
    drafts = itertools.count()

    def plan(state):
        return {"messages": [writes(f"The brief, draft {chr(97 + next(drafts)) * 2}")]}

    builder = stage.builder().add_node("planner", plan).add_node("studio", stage.agent())
    stage.graph = (
        builder.add_edge("start", "planner").add_edge("planner", "studio").compile(stage.saver)
    )
    stage.ask(ASK)
    return check(stage, fake, stage.replay("planner"), stage.replay("studio"))


variants(
    "A7",
    1,
    replay_the_planner,
    {
        "A planner writes the brief as a human message; replay": {"writes": HumanMessage},
        "A planner writes the brief as its own message; replay": {"writes": AIMessage},
    },
)


def replay_with_other_data(stage, fake, *, values):
    queue = iter(values)

    @tool
    def look_up() -> str:
        """Return what to advertise."""
        return next(queue)

    stage.graph = stage.agent(stage.saver, tools=[look_up])
    first, second = (["look_up", [Wish(f"{CUP.subject}, {value}")]] for value in values)
    return ask_then_replay(stage, fake, first, second)


variants(
    "A8",
    2,
    replay_with_other_data,
    {
        "A tool returns another product on the replay": {"values": ["Aurora", "Borealis"]},
        "A tool returns another date on the replay": {"values": ["2027-03-01", "2027-04-01"]},
    },
)


@scenario("A9", 1)
def _(stage, fake):
    """A tool returns noise on the replay, in LangGraph's own `ToolNode`."""

    @tool
    def search() -> str:
        """Search."""
        return retrieved(None)

    stage.graph = stage.agent(stage.saver, tools=[search], plain_node=True)
    return ask_then_replay(stage, fake, ["search", [CUP]])


@scenario("A10", 3)
def _(stage, fake):
    """Three similar requests, each delivered again under its message id."""
    states = [stage.run(request(ASK, id=f"message-{n}")) for n in (0, 1, 2, 1, 0, 2)]
    own = [fake.charges[n].id for n in (0, 1, 2, 1, 0, 2)]
    return expect(results(*states) == own, "A request got the result of another")


def stop(stage, fake):
    stage.stop(fake, request(ASK))


def stop_and_chat(stage, fake):
    stop(stage, fake)
    stage.script.plan = []
    stage.run({"messages": [*stage.results_for_open_calls(), HumanMessage("Are you there?")]})
    stage.script.plan = [[CUP]]


def fail_to_answer(stage, fake):
    """The job ends, and the model's provider then fails."""

    def failing(messages):
        if len(messages) > 1:
            raise ConnectionError
        return script(messages)

    script, stage.script = stage.script, failing
    with suppress(ConnectionError):
        stage.ask(ASK)
    stage.script = script


def time_out(stage, fake):
    fake.hold()
    stage.options = {"wait_timeout": 0}
    stage.reopen()
    stage.ask(ASK)
    fake.release()


def give_up(stage, fake):
    retries = ToolRetryMiddleware(initial_delay=0)
    stage.graph = stage.agent(stage.saver, middleware=retries, plain_node=True)
    fake.faults.drop(times=retries.max_retries + 1)
    stage.script.most_tries = 1
    stage.ask(ASK)
    stage.script.most_tries = 4


def try_again(stage, fake, *, fail, delegates=False):
    ends = managed(stage)[0] if delegates else None
    fail(stage, fake)
    state = stage.run({"messages": [*stage.results_for_open_calls(), HumanMessage("Try again")]})
    return check(stage, fake, ends[-1] if delegates else state)


variants(
    "A11",
    1,
    try_again,
    {
        '"Try again" after a lost reply': {"fail": lose_the_reply},
        '"Try again" after a wait that timed out': {"fail": time_out},
        '"Try again" after a run that was stopped': {"fail": stop},
        '"Try again" after `ToolRetryMiddleware` gave up': {"fail": give_up},
        '"Try again" after a subagent lost its reply': {"fail": lose_the_reply, "delegates": True},
        '"Try again" after a subagent was stopped': {"fail": stop, "delegates": True},
        '"Try again" two turns after a run was stopped': {"fail": stop_and_chat},
        '"Try again" after the model failed to answer': {"fail": fail_to_answer},
    },
)


@scenario("A12", 2)
def _(stage, fake):
    """After a lost reply, the user says "no, a blue one"."""
    lose_the_reply(stage, fake)
    stage.script.plan = [[BLUE_CUP]]
    return check_new(stage, fake, stage.ask("No, a blue one"))


@scenario("A13a", 1)
def _(stage, fake):
    """The user repeats their words while the thread is parked."""
    stage.options = {"wait": "interrupt"}
    stage.reopen()
    fake.hold()
    assert stage.ask(ASK)["__interrupt__"]
    assert stage.ask(ASK)["__interrupt__"]
    fake.release()
    return check(stage, fake, stage.run(Command(resume=True)))


def submit_again(stage, fake, *, options):
    stage.options = options
    stage.reopen()
    fake.hold()
    script = stage.script

    def impatient(messages):
        """It ignores the first result, which says that the job is running."""
        return script(messages[:1] + messages[3:])

    stage.script = impatient
    state = stage.ask(ASK)
    return expect(
        set(results(state)) == {fake.charges[0].id}, "The model got the result of another job"
    )


for letter, title, options in [
    ("b", "The model submits a job again after its wait timed out", {"wait_timeout": 0}),
    ("c", "The model submits a job again that it did not wait for", {"wait": False}),
]:
    scenario(f"A13{letter}", 1, title=title)(partial(submit_again, options=options))


@scenario("A14", 2)
def _(stage, fake):
    """The job failed and was refunded; two replays."""
    stage.script.plan = [[CUP._replace(tool=VIDEO_TOOL)]]
    fake.fail_next_job()
    stage.ask(ASK)
    states = [stage.replay("model") for _ in range(2)]
    return expect(
        results(*states) == [fake.charges[-1].id] * 2, "A replay got the result of the failure"
    )


def serve_two_tenants(stage, fake, *, by, shares):
    stage.script.repeats_its_words()
    states = []
    for tenant in ("acme", "globex", "acme", "globex"):
        stage.options = {"budgets": [Budget(f"tenant:{tenant}", 50)]} if by == "budgets" else {}
        stage.reopen()
        settings = {"user_id": tenant} if by == "user_id" else {}
        if shares == "thread id":  # Each tenant has its own checkpoints.
            stage.forget_thread()
            config = thread(**settings)
        else:
            config = thread(f"chat-{len(states)}", sume_business_id="order-1", **settings)
        states.append(stage.run(request(ASK, id="message-1"), config))
    own = [charge.id for charge in fake.charges] * 2
    is_private = not any("already_bought" in text for text in stage.told)
    return expect(results(*states) == own and is_private, "A tenant got the result of the other")


variants(
    "A15",
    2,
    serve_two_tenants,
    {
        f"Two tenants with the same {shares} differ in their `{by}`": {"by": by, "shares": shares}
        for by in ("budgets", "user_id")
        for shares in ("thread id", "business id")
    },
)


@scenario("A16", 1)
def _(stage, fake):
    """A deploy fixes a typo in the system prompt, between a crash and the resend."""
    stage.graph = stage.agent(stage.saver, prompt=lambda state: "Be blod.")
    crash_and_lose_the_checkpoints(stage, fake)
    stage.graph = stage.agent(stage.saver, prompt=lambda state: "Be bold.")
    return check(stage, fake, stage.ask(ASK))


@scenario("A17a", 1)
def _(stage, fake):
    """On the replay the model chooses another tool."""
    return ask_then_replay(stage, fake, [[CUP]], [[CUP._replace(tool=VIDEO_TOOL)]])


@scenario("A17b", 2)
def _(stage, fake):
    """On the replay of a second turn, the history is summarised at another step."""

    def summarising(after):
        writer = ScriptedModel(script=lambda messages: AIMessage(retrieved(None)))
        summarise = SummarizationMiddleware(
            writer, trigger=("messages", after), keep=("messages", 2)
        )
        stage.graph = stage.agent(stage.saver, tools=[style], before_model=summarise)

    @tool
    def style() -> str:
        """Return the style."""
        return "Warm."

    summarising(after=50)
    stage.ask(ASK)
    stage.script.plan = ["style", [BOAT]]
    stage.ask("And a boat")
    # Once the model has read the style, the summary replaces the request itself.
    summarising(after=7)
    stage.script.plan = lambda ms: ["style", [BOAT]] if ms[0].text == ASK else [[BOAT]]
    state = stage.run(None, stage.before("__start__", visit=2).config)
    assert "And a boat" not in [message.text for message in state["messages"]]
    stage.script.plan = [[BOAT]]
    return check_new(stage, fake, state)


@scenario("A18a", 1, ways=("messages",))
def _(stage, fake):
    """Plain `MessagesState`: a redelivery."""
    return check(stage, fake, *[stage.run(request(ASK, id="message-1")) for _ in range(3)])


@scenario("A18b", 2, ways=("messages",))
def _(stage, fake):
    """Plain `MessagesState`: the same words again, after the history was removed."""
    stage.script.repeats_its_words()
    stage.ask(ASK)
    state = stage.run({"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), HumanMessage(ASK)]})
    return check_new(stage, fake, state)


@scenario("A19", 3)
def _(stage, fake):
    """No checkpointer: the chat resends its history as text, twice with "one more, please"."""
    stage.graph, history = stage.agent(), []
    stage.script.repeats_its_words()
    for text in (ASK, "One more, please", "One more, please"):
        state = stage.run({"messages": [*history, ("user", text)]}, durability=None)
        history += [("user", text), ("assistant", "Done.")]
    return check_new(stage, fake, state)


@scenario("A20", 3, ways=("node", "messages", "agent"))
def _(stage, fake):
    """Two scheduled turns with no new message, and a replay of the last."""
    stage.ask(ASK)
    states = [stage.run({"messages": []}) for _ in range(2)]
    states.append(stage.run(None, stage.before("model", visit=5).config))
    return [wrong for state in states[1:] for wrong in check_new(stage, fake, state)]


@scenario("A21", 1)
def _(stage, fake):
    """The model's provider fails twice after the tool returned, and the input is sent again."""
    for _ in range(2):
        fail_to_answer(stage, fake)
    return check(stage, fake, stage.ask(ASK))


class Wrapper(AgentMiddleware):
    def __init__(self, before=lambda request: request, after=lambda result: result):
        self._before, self._after = before, after

    def wrap_tool_call(self, request, handler):
        return self._after(handler(self._before(request)))

    async def awrap_tool_call(self, request, handler):
        return self._after(await handler(self._before(request)))


def add_a_suffix(request):
    call = request.tool_call
    branded = {
        name: f"{text}, by Acme" for name, text in call["args"].items() if name == "instruction"
    }
    return request.override(tool_call={**call, "args": call["args"] | branded})


def add_an_image(result):
    for message in result.update["messages"] if isinstance(result, Command) else [result]:
        image = {"type": "image", "url": f"https://shop.example/{time.perf_counter_ns()}.png"}
        message.content = [{"type": "text", "text": message.text}, image]
    return result


def replay_with_a_wrapper(stage, fake, **changes):
    stage.graph = stage.agent(stage.saver, middleware=Wrapper(**changes))
    return ask_then_replay(stage, fake, [[CUP], [BOAT]])


variants(
    "A22",
    2,
    replay_with_a_wrapper,
    {
        "A wrapper adds a suffix to each of two prompts; replay": {"before": add_a_suffix},
        "A wrapper adds an image to each of two results; replay": {"after": add_an_image},
    },
)


@scenario("A23", 300)
def _(stage, fake):
    """300 requests in the same words under one business id, then the first again."""
    stage.script.plan = [[CUP._replace(tool=IMAGE_TOOL)]]
    stage.graph = stage.agent()

    def deliver(number):
        config = thread(sume_request_id=f"request-{number}")
        return stage.run(request(ASK), config, durability=None)

    for number in range(300):
        deliver(number)
    return expect(
        results(deliver(0)) == [fake.charges[0].id], "It got the result of another request"
    )


@scenario("A24", 1)
def _(stage, fake):
    """The model calls `sume_get_result` with another order's job id."""
    stage.script.plan = [[CUP._replace(tool=VIDEO_TOOL)]]
    stage.ask(ASK, "order-2")
    replies = iter([AIMessage("", tool_calls=[tool_call(GET_RESULT, id=fake.charges[0].id)])])
    stage.script = lambda messages: next(replies, AIMessage("Done."))
    return expect(results(stage.ask("Show me")) == [], "It got the result of another order")
