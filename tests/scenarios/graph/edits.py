"""E1 to E11: somebody wants something else from the rewording model, so it must be bought."""

import inspect
from functools import partial

from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, RemoveMessage
from langchain_core.tools import tool

from sume_client.overrides.demo.model import tool_call
from tests.scenarios.graph.contenders import TOOL
from tests.scenarios.graph.harness import Table
from tests.scenarios.graph.models import BOAT, CUP, Wish, answers_in_last_turn
from tests.scenarios.graph.replays import ASK, check, lose_the_reply
from tests.scenarios.graph.stage import request, thread

EDITS = Table(ways=("node", "agent"))
scenario = partial(EDITS.add, rewords=True)
#: A small edit, which is the hardest kind to tell from a rewording.
EDITED = f"{CUP.subject}, at dusk"


def check_new(stage, fake, state):
    """Also check that the last result is the newest purchase."""
    ids = [answer.id for answer in answers_in_last_turn(state["messages"]) if answer.id]
    is_old = ids[-1:] != [fake.charges[-1].id]
    return check(stage, fake, state) + (["An old result came back"] if is_old else [])


def edit_last_message(stage, checkpoint, text):
    edited = checkpoint.values["messages"][-1].model_copy(update={"content": text})
    return stage.run_changed(checkpoint, {"messages": [edited]})


@scenario("E1a", 2)
def _(stage, fake):
    """A person edits the call's arguments in a fork."""
    stage.ask(ASK)
    return check_new(stage, fake, stage.fork(instruction=EDITED))


@scenario("E1b", 2)
def _(stage, fake):
    """The same, in a new message."""
    stage.ask(ASK)
    checkpoint = stage.before("tools")
    old = RemoveMessage(checkpoint.values["messages"][-1].id)
    new = AIMessage("", tool_calls=[tool_call(TOOL, instruction=EDITED)])
    return check_new(stage, fake, stage.run_changed(checkpoint, {"messages": [old, new]}))


def edit_in_review(stage, fake, *, mode, ours_first):
    def decide(decision):
        return stage.resume({"decisions": [decision]} if mode == "batched" else decision)

    options = {} if mode == "batched" else {"interrupt_mode": mode}
    review = HumanInTheLoopMiddleware({TOOL: True}, **options)
    stage.graph = stage.agent(stage.saver, middleware=review, ours_first=ours_first)
    stage.ask(ASK)
    decide({"type": "approve"})
    assert stage.replay("model")["__interrupt__"]
    action = {"name": TOOL, "args": {"instruction": EDITED}}
    return check_new(stage, fake, decide({"type": "edit", "edited_action": action}))


_HAS_MODES = "interrupt_mode" in inspect.signature(HumanInTheLoopMiddleware).parameters
for letter, mode, ours_first, title in [
    ("a", "batched", True, "Approved, then replayed and edited in `HumanInTheLoopMiddleware`"),
    ("b", "batched", False, "The same, with that middleware listed before ours"),
    ("c", "per_call", True, "The same, in its per-call mode"),
    ("d", "per_call", False, "The same, in its per-call mode and listed before ours"),
]:
    if mode == "batched" or _HAS_MODES:
        scenario(f"E2{letter}", 2, None if ours_first else ("agent",), title=title)(
            partial(edit_in_review, mode=mode, ours_first=ours_first)
        )


@tool
def style_guide() -> str:
    """Return the brand's style guide."""
    return "Use warm colours."


def fork_with_an_edit(stage, fake, *, edit, ours_first):
    def build(rule):
        stage.graph = stage.agent(
            stage.saver,
            tools=[style_guide],
            prompt=lambda state: f"{rule} The season is {state['season']}.",
            ours_first=ours_first,
        )

    build("Be bold.")
    stage.script.plan = ["style_guide", [CUP]]
    stage.run({**request(ASK), "season": "spring"})
    start = stage.before("model")
    if edit != "the user's message":  # The model follows what it reads.
        stage.script.plan = ["style_guide", [Wish(EDITED)]]
    match edit:
        case "the user's message":
            state = edit_last_message(stage, start, f"{ASK}, at dusk")
        case "the system prompt":
            build("Be calm.")
            state = stage.replay("model")
        case "state that the prompt shows":
            state = stage.run_changed(start, {"season": "autumn"})
        case "a tool's result":
            state = edit_last_message(stage, stage.before("model", visit=2), "Use cold colours.")
    return check_new(stage, fake, state)


_EDITED_PARTS = [
    "the user's message",
    "the system prompt",
    "state that the prompt shows",
    "a tool's result",
]
for name, ours_first, more in [("E3", False, ""), ("E4", True, "; the prompt is added after ours")]:
    for letter, edit in zip("abcd", _EDITED_PARTS, strict=True):
        scenario(name + letter, 2, title=f"A fork edits {edit}{more}")(
            partial(fork_with_an_edit, edit=edit, ours_first=ours_first)
        )


@scenario("E5", 2)
def _(stage, fake):
    """The user asks for the same thing in a new turn."""
    stage.ask(ASK)
    return check_new(stage, fake, stage.ask(ASK))


def set_a_label(stage, fake, *, node):
    stage.ask(ASK)
    return check_new(stage, fake, stage.run_changed(stage.before(node), {"sume_take": "again"}))


for letter, node in [("a", "model"), ("b", "tools")]:
    scenario(f"E6{letter}", 2, title=f"The application sets a new label before the {node}")(
        partial(set_a_label, node=node)
    )


@scenario("E7a", 2)
def _(stage, fake):
    """The same message id with other text."""
    stage.run(request(ASK, id="message-1"))
    return check_new(stage, fake, stage.run(request(f"{ASK}, at dusk", id="message-1")))


def send_two_request_ids(stage, fake, *, has_checkpointer):
    stage.graph = stage.agent(stage.saver if has_checkpointer else None)
    for request_id in ("request-1", "request-2"):
        state = stage.run(request(ASK), thread(sume_request_id=request_id), durability=None)
    return check_new(stage, fake, state)


scenario("E7b", 2, title="Two request ids with the same text")(
    partial(send_two_request_ids, has_checkpointer=True)
)
scenario("E7c", 2, title="The same, with no checkpointer")(
    partial(send_two_request_ids, has_checkpointer=False)
)


def ask_for_something_else(stage, fake, *, times_out, on_replay):
    if times_out:
        fake.hold()
    if on_replay:
        stage.ask(ASK)
    stage.script.plan = [[CUP], [BOAT]]
    return check_new(stage, fake, stage.replay("model") if on_replay else stage.ask(ASK))


for name, released, title in [
    ("E8", 2, "The model sees the result and asks for something else"),
    ("E9", 3, "The model asks for something else as well, but only on the replay"),
]:
    act = partial(ask_for_something_else, on_replay=name == "E9")
    scenario(f"{name}a", 2, released=released, title=title)(partial(act, times_out=False))
    scenario(
        f"{name}b", 2, released=released, title="The same, after its wait timed out", wait_timeout=0
    )(partial(act, times_out=True))


@scenario("E10", 3)
def _(stage, fake):
    """A person edits the call, and the model then asks for something else."""
    stage.ask(ASK)
    stage.script.plan = [[CUP], [BOAT]]
    return check_new(stage, fake, stage.fork(instruction=EDITED))


@scenario("E11", 2)
def _(stage, fake):
    """The reply is lost, and the user's next message asks for something else."""
    lose_the_reply(stage, fake)
    stage.script.plan = [[BOAT]]
    return check_new(stage, fake, stage.ask("No, make it a boat"))
