"""
Random histories of one thread, played with a rewording model and compared with a simple count.

The count: a question is paid for once. A question is the user's text, its request id, the label,
and the turn that came before it. For a longer run, set SUME_HISTORIES to the number of histories.
"""

import os
import random
from dataclasses import dataclass, replace

import pytest

from tests.scenarios.graph.harness import staged
from tests.scenarios.graph.models import (
    BOAT,
    CUP,
    FOX,
    KITE,
    TRAM,
    answers_in_last_turn,
    wrong_results,
)
from tests.scenarios.graph.stage import request, thread

WISHES_FOR = {"One picture": [CUP], "Two pictures": [BOAT, FOX], "Three": [TRAM, KITE, CUP]}
TEXTS = list(WISHES_FOR)
ACTIONS = ["ask", "replay_model", "replay_tools", "edit_text", "edit_call", "relabel", "redeliver"]


@dataclass(frozen=True)
class Turn:
    text: str
    #: The turn before it, not counting redeliveries.
    parent: "Turn | None"
    label: str | None
    message_id: str | None = None
    request_id: str | None = None
    #: The prompt that a person wrote into one of its calls.
    edited_call: str | None = None

    @property
    def question(self):
        before = self.parent and (self.parent.question, self.parent.edited_call)
        return (before, self.text, self.label, self.request_id)

    @property
    def words(self):
        # A replay from the first checkpoint has lost its request id. So the same words at the same
        # point with no id count as a replay, and a history must not use them for a new question.
        return f"{self.text}, from the queue" if self.request_id else self.text

    @property
    def config(self):
        return thread(sume_request_id=self.request_id) if self.request_id else thread()

    def and_earlier(self):
        return [self, *(self.parent.and_earlier() if self.parent else [])]


@dataclass(frozen=True)
class Run:
    """A turn that was played, with the checkpoints that a fork can start from."""

    turn: Turn
    #: If it was a redelivery: the newest turn of the branch.
    after: Turn | None
    before_model: object
    before_tools: object


class History:
    """Each public method plays one action, and updates the expected number of charges."""

    def __init__(self, stage, fake, dice):
        self._stage, self._fake, self._dice = stage, fake, dice
        self._runs, self._head = [], None
        self._results_of = {}
        self._edited_calls = 0

    def ask(self):
        name = self._draw("named by", [None, "message_id", "request_id"])
        ids = {name: f"id-{len(self._runs)}"} if name else {}
        turn = Turn(self._draw("text", TEXTS), self._head, self._head and self._head.label, **ids)
        self._play(turn, None, request(turn.words, id=turn.message_id), turn.config)

    def redeliver(self):
        turns = [
            turn
            for turn in self._head.and_earlier()
            if (turn.message_id or turn.request_id)
            and turn.label == self._head.label
            and not turn.edited_call
        ]
        if turns:
            turn = turns[self._draw("turns back", range(len(turns)))]
            self._play(turn, self._head, request(turn.words, id=turn.message_id), turn.config)

    def replay_model(self):
        run = self._choose(self._runs)
        self._play(run.turn, run.after, None, run.before_model.config, run.before_model)

    def replay_tools(self):
        run = self._choose(self._runs)
        self._run(run.turn, run.after, None, run.before_tools.config)

    def edit_text(self):
        run = self._choose_a_first_delivery()
        turn = replace(run.turn, text=self._draw("new text", TEXTS))
        message = run.before_model.values["messages"][-1].model_copy(update={"content": turn.words})
        self._fork(run, turn, {"messages": [message]})

    def relabel(self):
        run = self._choose_a_first_delivery()
        turn = replace(run.turn, label=self._draw("label", "ab"))
        self._fork(run, turn, {"sume_take": turn.label})

    def edit_call(self):
        """Change the first call of a message, which costs one charge. Its neighbours are free."""
        run = self._choose_a_first_delivery()
        message = run.before_tools.values["messages"][-1]
        first, *others = message.tool_calls
        self._edited_calls += 1
        prompt = f"{first['args']['instruction']}, version {self._edited_calls}"
        calls = [{**first, "args": {"instruction": prompt}}, *others]
        update = {"messages": [message.model_copy(update={"tool_calls": calls})]}
        self._stage.script.plan = []
        state = self._stage.run_changed(run.before_tools, update)
        self._head = replace(run.turn, edited_call=prompt)
        self._check_charges()
        new = self._fake.charges[-1]
        assert new.body["instruction"] == prompt
        assert _results(state) - self._results_of[run.turn.question] == {new.id}

    def _choose(self, runs):
        return runs[self._draw("run", range(len(runs)))]

    def _draw(self, what, choices):
        choice = self._dice.choice(choices)
        print(f"  {what}: {choice}")
        return choice

    def _choose_a_first_delivery(self):
        return self._choose([run for run in self._runs if not run.after])

    def _fork(self, run, turn, update):
        config = self._stage.graph.update_state(run.before_model.config, update)
        self._play(turn, None, None, config, self._stage.graph.get_state(config))

    def _play(self, turn, after, update, config, before_model=None):
        """Run from before the model, and remember the checkpoints."""
        self._run(turn, after, update, config)
        graph, checkpoints = self._stage.graph, []
        checkpoint = graph.get_state(thread())
        while "__start__" not in checkpoint.next and not _is_same(checkpoint, before_model):
            checkpoints.append(checkpoint)
            checkpoint = graph.get_state(checkpoint.parent_config)
        first_before = {node: checkpoint for checkpoint in checkpoints for node in checkpoint.next}
        before_model = before_model or first_before["model"]
        self._runs.append(Run(turn, after, before_model, first_before["tools"]))

    def _run(self, turn, after, update, config):
        # The model orders its calls differently each time, and may split them over two messages.
        wishes = self._dice.sample(WISHES_FOR[turn.text], len(WISHES_FOR[turn.text]))
        split = self._draw("calls in the first message", range(1, len(wishes) + 1))
        plan = self._stage.script.plan = [wishes[:split], wishes[split:]]
        state = self._stage.run(update, config)
        self._head = after or turn
        assert wrong_results(state, plan, self._fake.charges) == []
        expected = self._results_of.setdefault(turn.question, _results(state))
        if after and turn.message_id:
            # LangGraph replaces the message in place, so nothing shows which request came again.
            # If two requests of the branch had the same subject, either result may come back.
            earlier = (self._results_of[each.question] for each in after.and_earlier())
            assert _results(state) <= set().union(*earlier)
        else:
            assert _results(state) == expected
        self._check_charges()

    def _check_charges(self):
        asked_for = sum(len(WISHES_FOR[text]) for _, text, _, _ in self._results_of)
        assert len(self._fake.charges) == asked_for + self._edited_calls


def _results(state):
    return {answer.id for answer in answers_in_last_turn(state["messages"]) if answer.id}


def _is_same(checkpoint, other):
    ids = [c and c.config["configurable"]["checkpoint_id"] for c in (checkpoint, other)]
    return ids[0] == ids[1]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SUME_HISTORIES", 24))))
def test_each_question_is_paid_for_once(seed, tmp_path):
    """After every action the charges match the count, and each question has its own results."""
    dice = random.Random(seed)
    graph = {"way": "agent" if seed & 1 else "node", "is_async": bool(seed & 2)}
    model = {"rewords": True, "reads_made_from": bool(seed & 4), "seed": seed}
    with staged(tmp_path, ledger="memory://", **graph, **model) as (stage, fake):
        history = History(stage, fake, dice)
        for action in ["ask", *dice.choices(ACTIONS, [2, 1, 1, 1, 1, 1, 2], k=8)]:
            print(action)  # pytest shows the history if the test fails.
            getattr(history, action)()
