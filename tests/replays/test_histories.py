"""
Random histories of one thread, played with a rewording model and compared with a simple count.

The count: each thing that a person asked for is paid for once, and its request always ends with
the same results. For a longer run, set SUME_HISTORIES to the number of histories.
"""

import os
import random
from dataclasses import dataclass, field

import pytest
from langchain_core.messages import HumanMessage

from sume_client import ReplyLostError
from tests.scenarios.graph.agents import clock, results, retrieved
from tests.scenarios.graph.harness import staged
from tests.scenarios.graph.models import BOAT, CUP, FOX, WISHES, Wish
from tests.scenarios.graph.stage import thread
from tests.scenarios.graph.teams import fanned_out, managed

#: The same subjects come again and again, which makes requests easy to mix up.
ORDERS = {"One picture": [CUP], "Two pictures": [BOAT, FOX], "Two alike and one": [CUP, CUP, FOX]}
ACTIONS = ["ask", "fail_and_recover", "change_course", "replay", "edit", "regenerate", "redeliver"]
SHAPES = ["direct", "subagents", "sends"]


@dataclass(eq=False)
class Request:
    text: str
    wishes: list
    message_id: str | None = None
    request_id: str | None = None
    results: set = field(default_factory=set)

    @property
    def input(self):
        return {"messages": [HumanMessage(self.text, id=self.message_id)]}

    @property
    def config(self):
        return thread(sume_request_id=self.request_id) if self.request_id else thread()


@dataclass
class Run:
    request: Request
    #: The requests of its branch before it, and the checkpoint before its model or its `Send`s.
    earlier: list
    start: object


class History:
    """Each public method plays one action, and checks the charges and the results."""

    def __init__(self, stage, fake, dice, shape):
        self._stage, self._fake, self._dice, self._shape = stage, fake, dice, shape
        self._runs, self._branch, self._asked, self._said = [], [], [], set()
        self._abandoned, self._ends = 0, []
        prompt = self._draw("prompt", [None, clock, retrieved])
        if self._draw("repeats its words", [False, False, True]):
            stage.script.repeats_its_words()
        if shape == "direct":
            stage.graph = stage.agent(stage.saver, prompt=prompt)
            return
        stage.script.plan = self._wish_in_the_brief
        if shape == "subagents":
            self._ends, self._manager = managed(stage, rewrites=True, prompt=prompt)
        else:
            self._ends = fanned_out(stage, lambda state: self._briefs, attempts=1, prompt=prompt)

    def ask(self):
        request = self._new_request()
        self._play(request, request.input, request.config)

    def fail_and_recover(self):
        request = self._new_request()
        self._prepare(request, one_at_a_time=True)
        if self._draw("failure", ["lost reply", "stop"]) == "stop":
            self._stage.stop(self._fake, request.input, request.config)
        else:
            self._lose_a_reply(request)
        how = self._draw("recovery", ["resume", "resend", "try again"])
        if how == "resume":
            self._play(request, None, thread(), is_resumed=True)
            return
        if how == "try again":
            request.message_id = request.request_id = None
            request.text = self._unused("Try again")
        elif request.message_id:  # The message keeps its place, so the model goes on from there.
            request.message_id += "-again"
        messages = [*self._stage.results_for_open_calls(), *request.input["messages"]]
        self._play(request, {"messages": messages}, request.config)

    def change_course(self):
        """A reply is lost, and the user asks for something else."""
        self._abandoned += 1
        request = Request(self._unused("A tower"), [Wish(f"tower {self._abandoned}, old stones")])
        self._prepare(request)
        self._lose_a_reply(request)
        request = self._new_request()
        messages = [*self._stage.results_for_open_calls(), *request.input["messages"]]
        self._play(request, {"messages": messages}, request.config)

    def redeliver(self):
        if named := [each for each in self._branch if each.message_id or each.request_id]:
            request = self._draw("request", named)
            self._play(request, request.input, request.config)

    def replay(self):
        run = self._fork()
        self._play(run.request, None, self._with_id(run, run.request.request_id), run.start)

    def regenerate(self):
        run = self._fork()
        request = Request(run.request.text, run.request.wishes, None, f"again-{len(self._runs)}")
        self._play(request, None, self._with_id(run, request.request_id), run.start)

    def edit(self):
        run = self._draw("run", [r for r in self._runs if r.request not in r.earlier])
        self._branch, message = run.earlier, run.start.values["messages"][-1]
        text = self._draw("text", [*ORDERS])
        request = Request(f"{text}, edit {len(self._runs)}", ORDERS[text])
        update = {"messages": [message.model_copy(update={"content": request.text})]}
        config = self._stage.graph.update_state(run.start.config, update)
        self._play(request, None, config, self._stage.graph.get_state(config))

    def _fork(self):
        run = self._draw("run", self._runs)
        self._branch = run.earlier
        return run

    def _with_id(self, run, request_id):
        """A checkpoint's config has no request id. The replay of a Regenerate needs its own."""
        is_needed = request_id and request_id.startswith("again")
        more = {"sume_request_id": request_id} if is_needed else {}
        return {"configurable": run.start.config["configurable"] | more}

    def _new_request(self):
        text, name = self._draw("text", [*ORDERS]), f"id-{len(self._runs)}"
        ids = self._draw("ids", [{}, {"message_id": name}, {"request_id": name}])
        return Request(self._unused(text), ORDERS[text], **ids)

    def _unused(self, text):
        """After a fork, the same words at the same point would be a replay."""
        before = self._stage.graph.get_state(thread()).values.get("messages", [])
        said = tuple(message.text for message in before if isinstance(message, HumanMessage))
        while (said, text) in self._said:
            text += "!"
        return text

    def _lose_a_reply(self, request):
        self._fake.faults.drop()
        with pytest.raises(ReplyLostError):
            self._stage.run(request.input, request.config)

    def _prepare(self, request, *, one_at_a_time=False):
        """The model orders its calls differently each time, and may use two messages."""
        if one_at_a_time:  # The test must know which purchase the failure hits.
            request.wishes = request.wishes[:1]
        wishes = self._dice.sample(request.wishes, len(request.wishes))
        split = self._draw("calls in the first message", range(1, len(wishes) + 1))
        self._briefs = [wish.subject for wish in wishes]
        if self._shape == "direct":
            later = [wish._replace(another_take=wish in wishes[:split]) for wish in wishes[split:]]
            self._stage.script.plan = [wishes[:split], later]
        elif self._shape == "subagents":
            self._manager.steps = [
                step for step in (self._briefs[:split], self._briefs[split:]) if step
            ]

    def _wish_in_the_brief(self, messages):
        [brief] = [m.text.replace(", please", "") for m in messages if isinstance(m, HumanMessage)]
        return [[next((wish for wish in WISHES if wish.subject == brief), Wish(brief))]]

    def _play(self, request, update, config, start=None, *, is_resumed=False):
        if not is_resumed:
            self._prepare(request)
        self._ends.clear()
        state = self._stage.run(update, config)
        said = tuple(m.text for m in state["messages"] if isinstance(m, HumanMessage))
        self._said |= {(said[:position], text) for position, text in enumerate(said)}
        got = set(results(*(self._ends or [state])))
        if request not in self._asked:
            assert all(got.isdisjoint(other.results) for other in self._asked)
            self._asked.append(request)
            request.results = got
        assert got == request.results
        bought = {charge.id: charge.body for charge in self._fake.charges}
        subjects = [wish.subject for id_ in got for wish in WISHES if wish.is_in(bought[id_])]
        assert sorted(subjects) == sorted(wish.subject for wish in request.wishes)
        assert len(bought) == sum(len(each.wishes) for each in self._asked) + self._abandoned
        self._runs.append(Run(request, self._branch, start or self._start_of_the_last_run()))
        self._branch = [*self._branch, request]

    def _start_of_the_last_run(self):
        graph, found = self._stage.graph, None
        checkpoint = graph.get_state(thread())
        while "__start__" not in checkpoint.next:
            found = checkpoint if {"model", "start"} & {*checkpoint.next} else found
            checkpoint = graph.get_state(checkpoint.parent_config)
        return found

    def _draw(self, what, choices):
        choice = self._dice.choice(choices)
        print(f"  {what}: {choice!r:.150}")
        return choice


@pytest.mark.parametrize("seed", range(int(os.environ.get("SUME_HISTORIES", 24))))
def test_each_request_is_paid_for_once_and_keeps_its_own_results(seed, tmp_path):
    dice = random.Random(seed)
    graph = {"way": "agent" if seed & 1 else "node", "is_async": bool(seed & 2)}
    with staged(tmp_path, ledger="memory://", rewords=True, seed=seed, **graph) as (stage, fake):
        history = History(stage, fake, dice, SHAPES[seed % 3])
        for action in ["ask", *dice.choices(ACTIONS, k=8)]:
            print(action)  # pytest shows the history if the test fails.
            getattr(history, action)()
