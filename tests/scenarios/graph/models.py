"""A script for a model that rewords its calls, and a check of the results that it got."""

import json
import re
from itertools import takewhile
from typing import NamedTuple

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from sume_client.overrides.demo.model import Rewording, tool_call
from tests.scenarios.graph.contenders import IMAGE_TOOL, TOOL, VIDEO_TOOL

GET_RESULT = "sume_get_result"


class Wish(NamedTuple):
    """Something that the model wants to have made."""

    #: Comma-separated phrases. Every wording of the wish contains them all, in any order.
    subject: str
    tool: str = TOOL
    another_take: bool = False
    #: For a video: the wish whose image it starts from.
    source: "Wish | None" = None

    def is_in(self, arguments):
        prompt = arguments.get("instruction") or arguments.get("prompt") or ""
        return all(phrase in prompt for phrase in self.subject.split(", "))


CUP = Wish("a red ceramic cup, steaming coffee")
BOAT = Wish("a wooden sailing boat, calm lake")
FOX = Wish("a young arctic fox, deep snow")
TRAM = Wish("a yellow city tram, cobbled street")
KITE = Wish("a striped paper kite, windy beach")
WISHES = [CUP, BOAT, FOX, TRAM, KITE]


class Answer(NamedTuple):
    """A tool call, and the text of the tool message that answered it."""

    call: dict
    text: str

    @property
    def id(self):
        """The id of the job or run. `None` if nothing was bought."""
        return self.field("id")

    @property
    def asked_for(self):
        """The call's arguments, or those of the purchase that it took by its id."""
        return (
            self.field("made_from") or {} if self.call["name"] == GET_RESULT else self.call["args"]
        )

    def field(self, name):
        if name == "id" and '"already_bought"' in self.text:
            return None
        # Other middleware may put a notice before the JSON.
        found = re.search(rf'"{name}":\s*', self.text)
        return found and json.JSONDecoder().raw_decode(self.text, found.end())[0]


def answers_in_last_turn(messages):
    """Return the answers since the last human message or the model's previous final reply."""
    calls, answers = {}, []
    for position, message in enumerate(messages, start=1):
        if isinstance(message, ToolMessage):
            answers.append(Answer(calls[message.tool_call_id], message.text))
        elif isinstance(message, AIMessage) and message.tool_calls:
            calls |= {call["id"]: call for call in message.tool_calls}
        elif isinstance(message, HumanMessage) or position < len(messages):
            answers = []
    return answers


class RewordingScript:
    """
    Works through `plan`, one step for each message, and words every call in a new way.

    `plan` can also be a function of the messages. A step is a list of wishes, or the name of a free
    tool. The model asks again for a wish that
    got no result. If it `reads_made_from`, it also notices a result that shows something else,
    and answers a question by taking the purchase that fits or by setting `another_take`.
    """

    def __init__(self, *, reads_made_from, seed=0):
        self.plan = [[CUP]]
        #: How often it asks for one thing in one turn before it gives up.
        self.most_tries = 4
        self._reads_made_from = reads_made_from
        self._reword = Rewording(seed)

    def repeats_its_words(self):
        """Identical calls are the hardest to tell apart when each must be bought."""
        self._reword = str

    def __call__(self, messages):
        # A request that is delivered again under its old message id ends with the old reply.
        is_new_turn = isinstance(messages[-1], AIMessage)
        answers = [] if is_new_turn else answers_in_last_turn(messages)
        results = {answer.id: answer for answer in answers if answer.id}
        received = {}
        for step in self.plan(messages) if callable(self.plan) else self.plan:
            if isinstance(step, str):
                if not any(answer.call["name"] == step for answer in answers):
                    return AIMessage("", tool_calls=[tool_call(step)])
                continue
            for wish in step:
                if result := next((r for r in results.values() if self._shows(r, wish)), None):
                    received[wish] = results.pop(result.id)
            missing = [
                w for w in step if w not in received and _tries(w, answers) < self.most_tries
            ]
            if missing:
                shown = _just_shown(messages) if self._reads_made_from else {}
                was_asked = bool(shown)
                calls = [self._call(wish, received, shown, was_asked) for wish in missing]
                return AIMessage("", tool_calls=calls)
        return AIMessage("Done.")

    def _shows(self, result, wish):
        made_from = self._reads_made_from and result.field("made_from")
        is_right_tool = result.call["name"] in (wish.tool, GET_RESULT)
        return is_right_tool and wish.is_in(made_from or result.asked_for)

    def _call(self, wish, received, shown, was_asked):
        for id_, purchase in shown.items():
            if wish.is_in(purchase["arguments"]):
                return tool_call(GET_RESULT, id=shown.pop(id_)["id"])
        prompt = self._reword(wish.subject)
        more = {"another_take": True} if wish.another_take or was_asked else {}
        if wish.tool == IMAGE_TOOL:
            return tool_call(wish.tool, model="gpt-image-2", prompt=prompt, **more)
        if wish.tool == VIDEO_TOOL:
            more |= {"image_url": received[wish.source].field("url")} if wish.source else {}
            return tool_call(wish.tool, model="kling-4", prompt=prompt, **more)
        return tool_call(wish.tool, instruction=prompt, **more)


def _just_shown(messages):
    """Return the purchases in the questions that end `messages`, by id."""
    results = takewhile(lambda message: isinstance(message, ToolMessage), reversed(messages))
    shown = (Answer({}, result.text).field("already_bought") or [] for result in results)
    return {purchase["id"]: purchase for purchases in shown for purchase in purchases}


def _tries(wish, answers):
    return sum(a.call["name"] == wish.tool and wish.is_in(a.call["args"]) for a in answers)


def wrong_results(state, plan, charges):
    """Say what is wrong, unless the last turn got one result of the right subject for each wish."""
    bought = {charge.id: charge.body for charge in charges}
    results = [answer for answer in answers_in_last_turn(state["messages"]) if answer.id]
    wishes = [wish for step in plan if not isinstance(step, str) for wish in step]
    wrong = [
        f"The call {result.call['args']} got the result of {bought[result.id]}"
        for result in results
        if not any(w.is_in(result.asked_for) and w.is_in(bought[result.id]) for w in wishes)
    ]
    if (count := len({result.id for result in results})) != len(wishes):
        wrong.append(f"The model wanted {len(wishes)} results and got {count}")
    return wrong
