"""What the tools read in a graph, at the step that follows the model's last message."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig

from ..errors import InputError
from ..tools.attachments import Attachment
from ..tools.decision import Branch
from ..tools.messages import GET_RESULT, Refusal, read_question
from ..tools.paid_tool import PaidTool, Scope
from ..tools.records import Request, digest, merge, read_record
from . import _compat
from .request import (
    Conversation,
    as_messages,
    optional_name,
    read_mark,
    read_turn,
    records_in,
    since_turn_start,
    starts_turn,
    state_fields,
)

_LOCK = threading.Lock()


class StepCall(NamedTuple):
    """One call in the model's last message, as it will run."""

    name: str
    arguments: Any
    #: These three are as in `Entry`.
    input: str | None
    holder: str
    callers: list[str]


class GraphContext:
    @classmethod
    def of(
        cls,
        state: Any,
        config: RunnableConfig,
        tools: Mapping[str, PaidTool],
        calls: Sequence[ToolCall] = (),
        key: str | None = None,
    ) -> GraphContext:
        """Return the context that all the calls of the step share. `calls` are about to run."""
        place, fields = _compat.Place(config), state_fields(state)
        name = tuple(place.path[:-1] if place.is_sent_call else place.path)
        with _LOCK:
            found: GraphContext | None = place.root.memory.get(name)
            if not found or found.last_message is not _last(fields.get(found.messages_key)):
                key = (
                    _find_messages_key(fields, calls) if isinstance(state, list) or not key else key
                )
                found = place.root.memory[name] = cls(state, config, tools, key)
            for call in calls:
                if call["id"] not in found._positions:
                    found._add(call)
        return found

    def __init__(
        self, state: Any, config: RunnableConfig, tools: Mapping[str, PaidTool], key: str
    ) -> None:
        #: As the graph gave it, or `None` if a tool is invoked outside a `ToolNode`.
        self.state, self.fields, self.tools = state, state_fields(state), tools
        self.messages_key, self.last_message = key, _last(self.fields.get(key))
        messages = as_messages(self.fields.get(key))
        last = max((i for i, m in enumerate(messages) if isinstance(m, AIMessage)), default=0)
        self._earlier, self._step = messages[:last], messages[last:]
        self._reply = _last_reply(self._step)
        self.mark = read_mark(self._reply)
        self.conversation = Conversation(self._earlier, config, key, self._reply)
        self.place = self.conversation.place
        #: The `Step` of each ledger and business id.
        self.steps: dict[object, Any] = {}

        #: For each graph around this one: its messages in this turn, and the calls that led here.
        self._outer = [
            (since_turn_start(as_messages(_compat.read_channel(outer, self.conversation.key))), ids)
            for outer, ids in self.place.callers
        ]
        #: The run of each holder in this run of the outermost graph.
        self._holders: dict[str, _compat.Run] = self.place.root.memory.setdefault("holders", {})
        self._positions: dict[str | None, list[int]] = {}
        self._started: dict[int, _compat.Run] = {}
        #: By position, because ids can repeat. A call changes if a wrapper or a reviewer edits it.
        self.calls: list[StepCall] = []
        for call in self._reply.tool_calls:
            self._add(call)
        answered = {m.tool_call_id for m in self._step if isinstance(m, ToolMessage)}
        #: The positions of the model's calls that have no result yet.
        self.unanswered = self.positions_of(
            call for call in self._reply.tool_calls if call["id"] not in answered
        )

    def start(self, call: ToolCall, config: RunnableConfig) -> int:
        """Note that `call` is the one that runs, maybe after an edit. Return its position."""
        positions, run = self._positions[call["id"]], _compat.Place(config).run
        unchanged = [p for p in positions if self.calls[p][:2] == (call["name"], call["args"])]
        # Calls can have the same id and arguments. An agent sends each to a task, in order.
        # Otherwise each takes a position that no call has, or whose call has failed.
        index = _compat.send_index(config) if self.place.is_sent_call else None
        sent = [] if index is None else self.unanswered[index : index + 1]
        with _LOCK:
            started = {p for p in positions if p in self._started and self._started[p].is_sound}
            position = min(unchanged or positions, key=lambda p: (p not in sent, p in started))
            self._started[position] = run
        known = self.calls[position]
        if position not in unchanged:
            # A wrapper's change is the application's habit. A reviewer's is a new request.
            is_reviewed = not all(map(_is_approval, _compat.resume_values(config).assigned))
            changed = known._replace(name=call["name"], arguments=call["args"])
            self.calls[position] = changed._replace(input=None) if is_reviewed else changed
        self._holders[known.holder] = run
        return position

    def positions_of(self, calls: Iterable[ToolCall]) -> list[int]:
        return sorted({position for call in calls for position in self._positions[call["id"]]})

    def shown_purchase(self, call: StepCall) -> Mapping[str, Any] | None:
        """If the call answers a question by an id, return the purchase as it was shown."""
        if call.name != GET_RESULT or not isinstance(call.arguments, Mapping):
            return None
        return self.branch.shown.get(str(call.arguments.get("id")).strip().lower())

    def business_id(self, default: str | None) -> str:
        if self.state is None and _compat.is_graph_task(self.conversation.config):
            raise InputError(
                "A Sume tool was invoked by a node of your own, so it cannot see the business id "
                "or the takes in the state. Run it in a SumeToolNode, or call the client instead."
            )
        conversation = self.conversation
        for given in (
            conversation.business_id,
            self.fields.get("business_id"),
            conversation.inherited("business_id"),
            default or conversation.thread,
        ):
            if name := optional_name(given, "business_id"):
                return name
        raise (Refusal if self.state is None else InputError)(
            "A Sume tool needs a business id, which keeps one order apart from another. Run the "
            "graph with a thread_id or a sume_business_id in its config."
        )

    @cached_property
    def request(self) -> Request:
        conversation = self.conversation
        request_id = self.mark.get("request") if self.mark else conversation.request_id
        return conversation.request(request_id or conversation.noted.get("request"))

    @cached_property
    def scope(self) -> Scope:
        conversation, state = self.conversation, self.state
        # Whoever resumes a turn may be a service with a user id of its own.
        customer = conversation.noted.get("customer", [])
        if self.place.is_new_input or "sume_turn" not in self.fields:
            customer = conversation.customer(self.fields)
        labels = self.fields.get("sume_take"), conversation.inherited("sume_take")
        label = next(filter(None, (optional_name(each, "sume_take") for each in labels)), None)
        if self.place.callers and isinstance(state, dict):
            state = _SubagentState(state, conversation.inherited)
        return Scope(state, self.place.parents, customer, label)

    def branch_now(self) -> Branch:
        """A neighbour may have started or failed since `branch` was read."""
        alive = {name for name, run in [*self._holders.items()] if run.is_sound}
        return self.branch._replace(holders=alive)

    @cached_property
    def attachments(self) -> list[Attachment]:
        return [each for some in self.conversation.attachments.values() for each in some]

    @property
    def questions(self) -> int:
        """How many questions in a row the model has just been asked."""
        asked = map(bool, _questions_by_step(since_turn_start(self._earlier)))
        return [*asked, False].index(False)

    @cached_property
    def branch(self) -> Branch:
        conversation, in_messages = self.conversation, records_in(self._earlier)
        in_channel = filter(None, map(read_record, self.fields.get("sume_generations") or []))
        # A step that runs again when it is half answered must number its takes as it did before.
        this_step = {r["key"] for r in records_in(self._step)} - {r["key"] for r in in_messages}
        records = merge(list(in_channel), [in_messages])
        starts = [message for message in self._earlier if starts_turn(message)]
        turn = read_turn(self.fields.get("sume_turn")).get("name") or (starts and starts[-1].id)
        turns = [since_turn_start(self._earlier), *(turn for turn, _ in self._outer)]
        before = conversation.messages[: conversation.position + 1]
        earlier, unfinished = conversation.earlier_turns()
        questions = next(_questions_by_step(self._earlier), [])
        return Branch(
            records={r["key"]: r for r in records if r["key"] not in this_step},
            turn=turn or str(len(starts)),
            first_take=conversation.noted.get("first_take", 0),
            first_step=self.place.root.first_step,
            is_new_input=self.place.is_new_input,
            answered=frozenset(n for t in turns for n, is_done in _calls_in(t).items() if is_done),
            unanswered=frozenset(n for n, is_done in _calls_in(before).items() if not is_done),
            earlier=earlier,
            unfinished=unfinished,
            shown={purchase["id"].lower(): purchase for each in questions for purchase in each},
            asked=len(questions),
            text=conversation.text,
        )

    def _add(self, call: ToolCall) -> None:
        position, place = len(self.calls), self.place
        edit = _compat.reviewer_edits(self.fields).get(call["id"])
        marked = self.mark.get("calls", [])
        # A person can edit a call only while the graph is paused.
        is_fresh = tuple(marked) in place.root.memory
        is_models = not edit and (is_fresh or digest(call["name"], call["args"]) in marked)
        input = self.mark.get("input", "") if is_models else None
        # Each `Send` can have a copy of one message. Otherwise the message's id names the step.
        graph, _, task = place.task.namespace.rpartition("|")
        step = task if place.is_sent_state else self._reply.id or place.path[:-1]
        holder = digest(graph, step, self.request["names"][0], position)
        self._holders.setdefault(holder, place.run)
        asked_in = [(_last_reply(turn).id, id_) for turn, ids in self._outer for id_ in ids]
        callers = [f"{m}/{id_}" for m, id_ in (*asked_in, (self._reply.id, call["id"])) if m]
        runs = edit or call
        self.calls.append(StepCall(runs["name"], runs["args"], input, holder, callers))
        self._positions.setdefault(call["id"], []).append(position)


class _SubagentState(dict[str, Any]):
    """An option that is a function finds a parent's field if the subagent's state lacks it."""

    def __init__(self, own: Mapping[str, Any], inherited: Callable[[str], Any]) -> None:
        super().__init__(own)
        self._inherited = inherited

    def __missing__(self, name: str) -> Any:
        if (value := self._inherited(name)) is None:
            raise KeyError(name)
        return value

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self or self._inherited(name) is not None else default


def _find_messages_key(fields: Mapping[str, Any], calls: Sequence[ToolCall]) -> str:
    """A stock `ToolNode` does not tell its tools its `messages_key`, so look for their calls."""
    ids = {call["id"] for call in calls}

    def likelihood(name: str) -> tuple[bool, bool, bool]:
        value = fields.get(name)
        messages = value if isinstance(value, list) else []
        steps = [found for m in messages if (found := getattr(m, "tool_calls", None))]
        has_ours = bool(steps) and any(call["id"] in ids for call in steps[-1])
        is_last = has_ours and bool(getattr(messages[-1], "tool_calls", None))
        return has_ours, is_last, bool(steps)

    return max(("messages", *fields), key=likelihood)


def _last(messages: Sequence[object] | None) -> object:
    return messages[-1] if messages else None


def _last_reply(messages: Sequence[BaseMessage]) -> AIMessage:
    replies = (message for message in reversed(messages) if isinstance(message, AIMessage))
    return next(replies, AIMessage("", id=None))


def _calls_in(messages: Iterable[BaseMessage]) -> dict[str, bool]:
    """Return whether each tool call got its result, by its name in `Entry.callers`."""
    calls: dict[str, bool] = {}
    reply, ours, unread = AIMessage(""), set(), list[str]()
    for message in messages:
        if isinstance(message, AIMessage):
            reply, unread = message, []
            calls |= {f"{reply.id}/{call['id']}": False for call in reply.tool_calls}
            ours = {call["id"] for call in reply.tool_calls if call["name"].startswith("sume_")}
        elif isinstance(message, ToolMessage):
            name = f"{reply.id}/{message.tool_call_id}"
            # An application closes a stopped call with a message of its own, which has no record.
            is_stand_in = message.tool_call_id in ours and not message.artifact
            has_failed = message.status == "error" or _compat.has_given_up(message)
            calls[name] = not (has_failed or is_stand_in)
            # A subagent's call never has a record. Its stand-in gets no reply. Nor does the result
            # with which some graphs end, but that one names its tool, and no model was to follow.
            if not message.name or "loops" in read_mark(reply):
                unread.append(name)
        elif starts_turn(message):
            calls |= dict.fromkeys(unread, False)
    return calls


def _questions_by_step(messages: Sequence[BaseMessage]) -> Iterator[list[list[dict[str, Any]]]]:
    """Yield each step's questions, as the purchases that they show. The latest step comes first."""
    questions = []
    for message in reversed(messages):
        if isinstance(message, ToolMessage) and (shown := read_question(message.text)):
            questions.append(shown)
        elif isinstance(message, AIMessage) and message.tool_calls:
            yield questions
            questions = []


def _is_approval(answer: object) -> bool:
    """Whether a resume value only says yes or no, by key or as a list of decisions."""
    match answer:
        case {"decisions": [*decisions]}:
            return not any("edited_action" in each for each in decisions if isinstance(each, dict))
    return isinstance(answer, Mapping) and any(re.search(r":[0-9a-f]{64}", str(k)) for k in answer)
