"""
Finds the request that a turn answers.

Only the outermost graph's conversation holds what people wrote. A subagent's brief and a planner's
text are a model's words.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice, pairwise
from math import inf
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    ToolMessage,
    convert_to_messages,
)
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.runtime import get_runtime

from ..errors import InputError
from ..paid.prepare import unsigned
from ..tools.attachments import Attachment, by_message
from ..tools.decision import STEPS_BETWEEN_RUNS
from ..tools.records import PENDING, Generation, Request, digest, read_record
from ..transport.settings import read_name
from ._compat import (
    Place,
    earlier_checkpoints,
    has_given_up,
    has_next_task,
    read_channel,
    was_queued_before,
)

#: The key in a reply's `response_metadata` under which `model.mark` stores its digests.
MARK = "sume"
MARK_VERSION = 2
TURN_VERSION = 2
#: What follows the version in a stored turn. `Conversation.facts` explains them.
_TURN_FIELDS = (
    "name",
    "customer",
    "request",
    "business_id",
    "retries",
    "first_take",
    "message",
    "scheduled",
)
#: The settings and state fields that name a customer. Agent Server sets the last.
_CUSTOMER_FIELDS = ("user_id", "tenant_id", "langgraph_auth_user_id")
#: A message's name is this many digits for its id, and then as many for its content.
_HALF = 10
#: `_outline` reads about this many characters of a text.
_SAMPLES = 4096
#: How many checkpoints back to look for the start of a replayed turn.
_MAX_STEPS = 50


class Conversation:
    """The outermost conversation, as some code inside a graph sees it."""

    def __init__(
        self,
        own: Sequence[BaseMessage],
        config: RunnableConfig,
        key: str = "messages",
        reply: AIMessage | None = None,
    ) -> None:
        """`own` are the innermost graph's messages before `reply`. It keeps them under `key`."""
        self._replies = [*since_turn_start(own), *([reply] if reply else [])]
        self.own, self.config, self.place = own, config, Place(config)
        self.messages, self.key = own, key
        if self.place.callers or self.place.is_sent_state:
            for name in dict.fromkeys(("messages", key, *state_fields(self.place.root.opening))):
                outer = read_channel(self.place.outermost, name)
                if isinstance(outer, list) and any(isinstance(m, HumanMessage) for m in outer):
                    self.messages, self.key = as_messages(outer), name
                    break
        self._opening = as_messages(state_fields(self.place.root.opening).get(self.key))
        if not any(map(starts_turn, self.messages)) and any(map(starts_turn, self._opening)):
            self.messages = self._opening  # The request has been summarised since the run began.
        #: The model numbers the attachments that it can still see.
        self._visible = [*self.messages, *own]
        if any(is_summary(m) and m not in self._opening for m in self.messages):
            kept = {message.id for message in self.messages}  # Put back what this run summarised.
            self.messages = [*(m for m in self._opening if m.id not in kept), *self.messages]
        self._starts = [i for i, message in enumerate(self.messages) if starts_turn(message)]
        #: What `facts` returned when the turn began, in the graph around this one and in this one.
        self._outer_facts = read_turn(self.inherited("sume_turn"))
        own_facts = read_turn(read_channel(config, "sume_turn"))
        format_1 = read_channel(config, "sume_turn_start") or {}
        self.noted = {**format_1, **own_facts} if own_facts else self._outer_facts

    def facts(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """
        Return what a resume or a replay of this turn could not find out again. It blocks.

        Checkpoints store it. Besides the run's settings, it may have `retries`, from
        `_count_retries`; `message`, if the request is not the last message; and `scheduled`, which
        keeps a turn with no message apart from the turn before it.
        """
        retries_before = 0 if self.place.callers else self.noted.get("retries", 0)
        # A subagent of a resumed run goes on with its parent's facts.
        self.noted = {} if self.place.is_new_input else self._outer_facts
        found: dict[str, Any] = {
            "retries": self._count_retries(retries_before),
            "request": self.request_id,
            "business_id": self.business_id or self._earlier_business_id(),
            "customer": self.customer(fields),
        }
        if not self.place.is_new_input:
            found |= {
                name: value
                for name, value in self.noted.items()
                if name not in ("name", "first_take")
            }
        elif self._starts and self.position != self._starts[-1]:
            found["message"] = [self._name(self._starts[-1]), self.name, self._is_redelivery]
        elif self._is_scheduled():
            found["scheduled"] = self.place.root.first_step
        return {name: value for name, value in found.items() if value not in (None, [])}

    def setting(self, name: str) -> str | None:
        return optional_name(self.config.get("configurable", {}).get(name), name)

    @property
    def request_id(self) -> str | None:
        given = self.setting("sume_request_id")
        return digest(given) if given else self.noted.get("request")

    @property
    def business_id(self) -> str | None:
        return self.setting("sume_business_id") or self.noted.get("business_id")

    def inherited(self, name: str) -> Any:
        """Return a state field of the nearest graph around this one that has set it."""
        values = (read_channel(config, name) for config, _ in reversed(self.place.callers))
        return next((value for value in values if value not in (None, "")), None)

    def customer(self, fields: Mapping[str, Any]) -> list[str]:
        context = getattr(get_runtime(), "context", None) if self.place.run.namespace else None
        sources = state_fields(context), fields, self.config.get("configurable", {})
        given = {name: v for each in sources for name, v in each.items() if v is not None}
        values = {name: given.get(name, self.inherited(name)) for name in _CUSTOMER_FIELDS}
        return [digest(k, str(v).strip()) for k, v in values.items() if v not in (None, "")]

    @property
    def thread(self) -> str | None:
        given = self.place.outermost.get("configurable", {}).get("thread_id")
        return optional_name(given, "thread_id") or self.setting("thread_id")

    @property
    def name(self) -> str:
        """The name of the request's message."""
        if self._starts:
            return self._name(self.position)
        return self._hint or digest([self.digest(message) for message in self.messages[:1]])

    @property
    def text(self) -> str:
        """The words of the request, and those of a subagent's brief."""
        briefs = [message for message in self.own if isinstance(message, HumanMessage)]
        request = [self.messages[self.position]] if self._starts else []
        return " ".join(message.text for message in (*request, *briefs[-1:]))

    @property
    def attachments(self) -> dict[object, list[Attachment]]:
        return by_message(self._visible)

    @property
    def is_brief(self) -> bool:
        """Whether the innermost graph was given a model's words, and not the request."""
        return bool(self._starts) and all(m.id != self.messages[self.position].id for m in self.own)

    @property
    def first_answer(self) -> Sequence[BaseMessage]:
        """If the request has come again under its old id, the messages that first answered it."""
        following = (i for i in self._starts if i > self.position)
        return self.messages[self.position + 1 : next(following, 0)]

    def request(self, request_id: str | None) -> Request:
        names, aliases, history, words, text = [self.name], [], "", self.name, None
        if self._starts:
            history, words = self._histories[self.attempts[-1]]
            names = [self._name(position) for position in self.attempts]
            is_a_request = self._is_redelivery and self.messages[self._starts[-1]].type == "human"
            if self._starts[-1] != self.position and not is_a_request:
                aliases.append(self._name(self._starts[-1]))
            is_sent = bool(self._sent) or not self.place.is_new_input
            if is_sent and isinstance(self.messages[self.position], HumanMessage):
                text = self.name[_HALF:]
        if step := self.noted.get("scheduled"):
            names, words = [digest(names, step)], digest(words, step)
        return Request(
            names=names,
            aliases=aliases,
            id=request_id,
            text=text,
            history=history,
            words=words,
            payer=[],  # The tools know it.
            thread=self.thread,
            step=self.place.step,
        )

    def earlier_turns(self) -> tuple[frozenset[str], frozenset[str]]:
        """Return the names and words of the earlier requests, and of those that were cut short."""

        def names(positions: Sequence[int]) -> frozenset[str]:
            return frozenset(n for i in positions for n in (self._name(i), self._histories[i][1]))

        # If a summary has replaced the request of a turn that was cut short, its marks name it.
        first, marked = min(self._unfinished, default=self.position), set[str]()
        if self._starts and self.messages[first].type == "human":
            turn = since_turn_start(self.messages[:first])
            marks = map(read_mark, turn if _is_cut_short(turn) else ())
            marked = {mark["message"] for mark in marks if "message" in mark}
        earlier = [i for i in self._starts if i < self.position]
        return names(earlier) | marked, names(self._unfinished) | marked

    @cached_property
    def attempts(self) -> list[int]:
        """The same words after an unfinished turn are the same request. The latest comes first."""
        attempts = [self.position] if self._starts else []
        for earlier in self._unfinished:
            if self.digest(self.messages[earlier]) != self.digest(self.messages[self.position]):
                break
            attempts.append(earlier)
        return attempts

    def digest(self, message: BaseMessage, *, is_exact: bool = False) -> str:
        """Marks store these. Unless `is_exact`, a URL that is signed again changes nothing."""
        if isinstance(message, AIMessage):
            calls = [(call["name"], call["args"]) for call in message.tool_calls]
            return digest("ai", message.text.strip(), calls)
        if isinstance(message.content, str):
            return digest(message.type, message.content.replace("\r\n", "\n").strip())
        # A block can hold a large image, so each run hashes it once.
        blocks, memory = [*map(_without_generated_id, message.content)], self.place.root.memory
        if (name := (message.id, _outline(blocks))) not in memory:
            exact, bare = digest(message.type, blocks), unsigned(blocks)
            memory[name] = exact if bare == blocks else digest(message.type, bare), exact
        return str(memory[name][is_exact])

    @cached_property
    def position(self) -> int:
        """Where the request is. A message that comes again replaces the original in its place."""
        if not self._starts:
            return -1
        opening = [_id_of(message) for message in self._opening if starts_turn(message)][-1:]
        if not self.place.is_new_input:
            wanted = [(self._hint or "")[:_HALF], *opening]
        else:
            people = [_id_of(m) for m in self._sent if isinstance(m, HumanMessage) and m.id]
            wanted = [*people[-1:], *opening] if self._sent else []
        positions = {_id_of(self.messages[i]): i for i in self._starts}
        return next((positions[each] for each in wanted if each in positions), self._starts[-1])

    @cached_property
    def _sent(self) -> list[BaseMessage]:
        return as_messages(state_fields(self.place.root.input).get(self.key))

    @property
    def _hint(self) -> str | None:
        """The name that an earlier step of this turn found."""
        for message in reversed(self._replies):
            if (mark := read_mark(message)).get("v") == MARK_VERSION:
                return str(mark["message"])
        last, name, _ = self.noted.get("message", (None, None, None))
        return name if not self._starts or last == self._name(self._starts[-1]) else None

    @property
    def _is_redelivery(self) -> bool:
        """Whether the messages after the request were there before its turn began."""
        if self.place.is_new_input:
            return any(m.id == self.messages[self._starts[-1]].id for m in self._opening)
        return bool(self.noted.get("message", [False])[-1])

    def _name(self, position: int) -> str:
        message = self.messages[position]
        identity = _id_of(message) if message.id else self._histories[position][1][:_HALF]
        return identity + self.digest(message)[:_HALF]

    @cached_property
    def _histories(self) -> dict[int, tuple[str, str]]:
        """For each start of a turn, a digest of those before it, and one that includes it."""
        found, history = {}, ""
        for i in self._starts:
            found[i] = history, (history := digest(history, self.digest(self.messages[i])))
        return found

    @cached_property
    def _unfinished(self) -> list[int]:
        """The positions of the requests just before this one that were cut short, latest first."""
        found: list[int] = []
        retries = self.noted.get("retries")
        for start, turn in self._turns_before():
            is_known = len(found) < (retries or 0)
            if not (is_known or _is_cut_short(turn, default=retries is None and not turn)):
                break
            found.append(start)
        return found

    def _turns_before(self) -> list[tuple[int, Sequence[BaseMessage]]]:
        """Return each earlier request's position and what followed it, latest first."""
        people = [i for i in self._starts if self.messages[i].type == "human"]
        people = people[: bisect(people, self.position)]
        return [(start, self.messages[start + 1 : end]) for start, end in pairwise(people)][::-1]

    def _count_retries(self, before: int) -> int | None:
        """Count the runs just before this one that were cut short. `None` if unknown."""
        if not self._starts or self.position != self._starts[-1]:
            return None
        for start, turn in self._turns_before()[:1]:
            count = max(before + 1, int(self._outer_facts.get("retries", 0)))
            if _is_cut_short(turn):
                return count
            is_same = self.digest(self.messages[start]) == self.digest(self.messages[self.position])
            # A graph can end with its tools, or go on after a reply. Its checkpoint knows which.
            is_unclear = is_same or not any(map(is_final_reply, turn))
            if is_unclear and (saved := self._end_of_the_last_run()):
                # The same words, sent before the answer was there, are an impatient resend.
                if has_next_task(saved) or (is_same and was_queued_before(self.config, saved)):
                    return count
                return None if turn else 0
        return None

    def _is_scheduled(self) -> bool:
        """Whether a run with no new message follows a turn that ended without a final reply."""
        turn = since_turn_start(self._opening)
        is_over = bool(turn) and not _is_cut_short(turn)
        return is_over and not self._sent and self.messages[-1].id == turn[-1].id

    def _earlier_business_id(self) -> str | None:
        """A checkpoint's config lacks the settings of its run, but its metadata has them."""
        if self.place.is_new_input:
            return None
        for saved in islice(earlier_checkpoints(self.place), _MAX_STEPS):
            metadata: Mapping[str, Any] = saved.metadata
            if "sume_business_id" in metadata or metadata.get("source") == "input":
                return optional_name(metadata.get("sume_business_id"), "sume_business_id")
        return None

    def _end_of_the_last_run(self) -> CheckpointTuple | None:
        # A new run's own checkpoints may not be saved yet. A replay's input was saved long ago.
        last = self.place.root.first_step - STEPS_BETWEEN_RUNS if self.place.is_new_input else -inf
        for saved in islice(earlier_checkpoints(self.place), _MAX_STEPS):
            if saved.metadata["step"] <= last:
                return saved
            if saved.metadata["source"] == "input":
                last = saved.metadata["step"]
        return None


def state_fields(state: Any) -> Mapping[str, Any]:
    if isinstance(state, list):
        return {"messages": state}
    if isinstance(state, Mapping):
        return state
    names = getattr(state, "__dict__", None) or getattr(state, "__slots__", ())
    return {name: getattr(state, name, None) for name in names}


def as_messages(value: Any) -> list[BaseMessage]:
    """Return no messages for a value that holds something else."""
    given = value if isinstance(value, list) else [value] if value else []
    with suppress(NotImplementedError, ValueError, TypeError):
        messages = convert_to_messages(given)
        for item, message in zip(given, messages, strict=True):
            if item is not message and not (isinstance(item, Mapping) and item.get("id")):
                message.id = None  # LangChain has made one up, and would make another next time.
        return messages
    return []


def optional_name(value: object, name: str) -> str | None:
    # A `str` channel with a reducer starts as "".
    return None if value is None or value == "" else read_name(value, name)


def read_mark(message: BaseMessage) -> Mapping[str, Any]:
    mark = message.response_metadata.get(MARK)
    if isinstance(mark, dict) and mark.get("v") not in range(1, MARK_VERSION + 1):
        raise InputError("A newer release marked this thread. Upgrade sume-typed-client.")
    return mark if isinstance(mark, dict) else {}


def stored_turn(name: str, facts: Mapping[str, Any]) -> str | list[Any]:
    """Every checkpoint copies the turn, so it is kept short: a list, or its name if that is all."""
    values = [{**facts, "name": name}.get(field) for field in _TURN_FIELDS]
    while values[-1] is None:
        values.pop()
    return [TURN_VERSION, *values] if facts else name


def read_turn(turn: str | list[Any] | None) -> dict[str, Any]:
    version, *values = turn if isinstance(turn, list) and turn else [TURN_VERSION, turn or None]
    if version != TURN_VERSION:
        raise InputError("A newer release began this turn. Upgrade sume-typed-client.")
    return {k: v for k, v in zip(_TURN_FIELDS, values, strict=False) if v is not None}


def records_in(messages: Iterable[BaseMessage]) -> list[Generation]:
    found = (read_record(m.artifact) for m in messages if isinstance(m, ToolMessage))
    return list(filter(None, found))


def is_summary(message: BaseMessage) -> bool:
    return message.additional_kwargs.get("lc_source") == "summarization"


def is_final_reply(message: BaseMessage) -> bool:
    return isinstance(message, AIMessage) and not message.tool_calls


def starts_turn(message: BaseMessage) -> bool:
    """A turn follows a person's message, or the last turn's reply if it has no message."""
    is_a_persons = isinstance(message, HumanMessage) and not is_summary(message)
    return is_a_persons or is_final_reply(message)


def since_turn_start(messages: Sequence[BaseMessage]) -> Sequence[BaseMessage]:
    starts = (i for i in reversed(range(len(messages))) if starts_turn(messages[i]))
    return messages[next(starts, -1) + 1 :]


def _is_cut_short(turn: Sequence[BaseMessage], *, default: bool = False) -> bool:
    """Whether the model was still to run again. `default` is for a turn that made no call."""
    replies = [message for message in turn if isinstance(message, AIMessage)]
    if not replies:
        return default
    if not replies[-1].tool_calls:
        return has_given_up(replies[-1])
    results = {m.tool_call_id: read_record(m.artifact) for m in turn if isinstance(m, ToolMessage)}
    # A call that has no result counts as pending.
    records = (results.get(c["id"] or "", {"status": PENDING}) for c in replies[-1].tool_calls)
    is_waiting = any(record and record["status"] == PENDING for record in records)
    return is_waiting or "loops" in read_mark(replies[-1])


def _id_of(message: BaseMessage) -> str:
    return digest(message.id)[:_HALF]


def _without_generated_id(block: object) -> object:
    """LangChain gives a content block a random id when it is created."""
    if isinstance(block, dict) and str(block.get("id")).startswith("lc_"):
        return {name: value for name, value in block.items() if name != "id"}
    return block


def _outline(value: object) -> object:
    """Tell the versions of one message apart without reading all of a large text."""
    if isinstance(value, dict | list):
        return tuple(map(_outline, value.values() if isinstance(value, dict) else value))
    text = value if isinstance(value, str | bytes) else repr(value)
    return len(text), text[:: len(text) // _SAMPLES + 1]
