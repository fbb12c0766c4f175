"""Our channels in a graph's state, the updates that fill them, and what the tools read there."""

import re
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, NotRequired, TypeVar

from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.channels.delta import DeltaChannel
from langgraph.graph.message import add_messages
from typing_extensions import TypedDict

from ..errors import InputError
from ..jobs.handle import JobHandle
from ..jobs.receipt import AsyncReceipt, Receipt
from ..jobs.result import Result
from ..runtime.public import public
from ..tools.attachments import Attachment
from ..tools.decision import Branch
from ..tools.messages import Refusal, read_question
from ..tools.paid_tool import Scope
from ..tools.records import (
    PENDING,
    SUBMITTED,
    Generation,
    Request,
    digest,
    make_record,
    merge,
    read_record,
)
from ..tools.replays import Step, StepCall
from . import _compat
from .request import (
    Conversation,
    as_messages,
    optional_name,
    read_mark,
    since_turn_start,
    starts_turn,
    state_fields,
)

T = TypeVar("T")

#: The version of the facts in `sume_turn`.
VERSION = 2
#: Each snapshot copies every record. With LangGraph's default of 100, snapshots would soon take
#: more space than the records themselves.
GENERATIONS: DeltaChannel[list[Generation]] = DeltaChannel(merge, snapshot_frequency=500)
_LOCK = threading.Lock()


def latest(old: T, new: T) -> T:
    """A channel needs a reducer, or parallel subgraphs that write its value back would raise."""
    return new


def highest(old: int | None, new: int | None) -> int:
    return max(old or 0, new or 0)


class SumeInputs(TypedDict):
    #: Your id for the order, used in keys and budgets. The default is the thread id.
    business_id: NotRequired[Annotated[str | None, latest]]
    #: Your label. With a new one, the same request is bought again.
    sume_take: NotRequired[Annotated[str | int | None, latest]]


@public("sume_client.langgraph")
class SumeState(SumeInputs):
    """`MessagesState`, with records that trimming and summarising cannot erase."""

    messages: Annotated[list[AnyMessage], add_messages]
    #: The current turn's name, or a dict of its name and what `sume_start_turn` found. They share a
    #: channel because each channel adds to every checkpoint.
    sume_turn: NotRequired[Annotated[str | dict[str, Any] | None, latest]]
    #: Where older checkpoints have what `sume_start_turn` found.
    sume_turn_start: NotRequired[Annotated[dict[str, Any] | None, latest]]
    #: One more than the highest take so far. Only set if the checkpointer might lose records.
    sume_next_take: NotRequired[Annotated[int | None, highest]]
    #: One record for each generation.
    sume_generations: NotRequired[Annotated[list[Generation], GENERATIONS]]


@public("sume_client.langgraph")
def sume_start_turn(state: object) -> dict[str, Any]:
    """
    Start a new turn. Use it as the entry node of a graph whose state is `SumeState`.

    In a new turn, asking again for the same thing is a new purchase.
    """
    fields = state_fields(state)
    own = as_messages(fields.get("messages"))
    found = Conversation(own, ensure_config()).facts(fields)
    if first_take := _first_safe_take(fields.get("sume_generations"), fields.get("sume_next_take")):
        found["first_take"] = first_take
    # Random, because a counter would restart whenever a history is passed in without its state.
    name = secrets.token_hex(6)
    update = {"sume_turn": {**found, "name": name, "version": VERSION} if found else name}
    return {**update, "sume_turn_start": None} if fields.get("sume_turn_start") else update


def _first_safe_take(records: list[Generation] | None, next_take: int | None) -> int | None:
    """
    Return the first take that is sure to be unused if records were lost, or else `None`.

    A checkpointer that keeps only the latest checkpoint loses records, because it cannot restore a
    `DeltaChannel`.
    """
    most = max((record.get("take", -1) for record in records or []), default=-1)
    return next_take if next_take and most + 1 < next_take else None


def record_update(record: Generation) -> dict[str, Any]:
    """Return the state update for a tool's record."""
    # `sume_next_take` adds bytes to every checkpoint, so set it only if records can get lost.
    uses_take = "take" in record and record["status"] != PENDING
    if uses_take and not _compat.keeps_channel_history(ensure_config()):
        return {"sume_generations": [record], "sume_next_take": record["take"] + 1}
    return {"sume_generations": [record]}


@public("sume_client.langgraph")
def sume_record(outcome: Receipt | AsyncReceipt | Result) -> dict[str, list[Generation]]:
    """Return the `SumeState` update for a receipt or a result, as a few fields of plain JSON."""
    if isinstance(outcome, JobHandle):
        return {"sume_generations": [make_record(outcome, SUBMITTED)]}
    if not isinstance(outcome, Result):
        raise InputError(
            f"sume_record takes a receipt or a result, not a {type(outcome).__name__}. With "
            "AsyncSume, await the call first."
        )
    handle = JobHandle(
        id=outcome.id, status_url=outcome.status_url, idempotency_key=outcome.idempotency_key
    )
    return {"sume_generations": [make_record(handle, outcome.status, outcome)]}


class GraphContext:
    """Implements `tools.replays.Context` for the step that follows the model's last message."""

    @classmethod
    def of(
        cls,
        state: Any,
        config: RunnableConfig,
        calls: Sequence[ToolCall] = (),
        key: str | None = None,
    ) -> "GraphContext":
        """Return the context that all the calls of the step share. `calls` are about to run."""
        place, fields = _compat.Place(config), state_fields(state)
        name = tuple(place.path[:-1] if place.is_sent_call else place.path)
        with _LOCK:
            found: GraphContext | None = place.root.memory.get(name)
            if not found or found.last_message is not _last(fields.get(found.messages_key)):
                found = place.root.memory[name] = cls(state, config, calls, key)
            for call in calls:
                if call["id"] not in found._positions:
                    found._add(call)
        return found

    def __init__(
        self, state: Any, config: RunnableConfig, calls: Sequence[ToolCall], key: str | None
    ) -> None:
        #: As the graph gave it, or `None` if a tool is invoked outside a `ToolNode`.
        self.state, self.config, self.fields = state, config, state_fields(state)
        if key is None or isinstance(state, list):
            key = _find_messages_key(self.fields, calls)
        self.messages_key, self.last_message = key, _last(self.fields.get(key))
        messages = as_messages(self.fields.get(key))
        last = max((i for i, m in enumerate(messages) if isinstance(m, AIMessage)), default=0)
        self._earlier, self._step = messages[:last], messages[last:]
        self._reply = _last_reply(self._step)
        self._mark = read_mark(self._reply)
        self._conversation = conversation = Conversation(self._earlier, config, key, self._reply)
        self._place = place = conversation.place
        self.path, self.has_neighbours = place.path, bool(place.callers or place.is_sent_state)
        self.steps: dict[object, Step] = {}

        #: For each graph around this one: its messages in this turn, and the calls that led here.
        self._outer = [
            (since_turn_start(as_messages(_compat.read_channel(outer, conversation.key))), ids)
            for outer, ids in place.callers
        ]
        #: The run of each holder in this run of the outermost graph.
        self._holders: dict[str, _compat.Run] = place.root.memory.setdefault("holders", {})
        self._positions: dict[str | None, list[int]] = {}
        self._started: dict[int, _compat.Run] = {}
        self._written: list[ToolCall] = []
        self.calls: list[StepCall] = []
        for call in self._reply.tool_calls:
            self._add(call)

    def start(self, call: ToolCall, config: RunnableConfig) -> int:
        """Note that `call` is the one that runs, maybe after an edit. Return its position."""
        positions, run = self._positions[call["id"]], _compat.Place(config).run
        unchanged = [p for p in positions if self.calls[p][:2] == (call["name"], call["args"])]
        # Calls can have the same id and arguments. An agent sends each to a task, in order.
        # Otherwise each takes a position that no call has, or whose call has failed.
        index = _compat.send_index(config) if self._place.is_sent_call else None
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

    @cached_property
    def unanswered(self) -> list[int]:
        answered = {m.tool_call_id for m in self._step if isinstance(m, ToolMessage)}
        return [p for p, call in enumerate(self._written) if call["id"] not in answered]

    def business_id(self, default: str | None) -> str:
        if self.state is None and _compat.is_graph_task(self.config):
            raise InputError(
                "A Sume tool was invoked by a node of your own, so it cannot see the business id "
                "or the takes in the state. Run it in a SumeToolNode, or call the client instead."
            )
        conversation = self._conversation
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
        conversation = self._conversation
        request_id = self._mark.get("request") if self._mark else conversation.request_id
        return conversation.request(request_id or conversation.noted.get("request"))

    @cached_property
    def scope(self) -> Scope:
        conversation, state = self._conversation, self.state
        # Whoever resumes a turn may be a service with a user id of its own.
        customer = conversation.noted.get("customer", [])
        if self._place.is_new_input or "sume_turn" not in self.fields:
            customer = conversation.customer(self.fields)
        labels = self.fields.get("sume_take"), conversation.inherited("sume_take")
        label = next(filter(None, (optional_name(each, "sume_take") for each in labels)), None)
        if self._place.callers and isinstance(state, dict):
            state = _SubagentState(state, conversation.inherited)
        return Scope(state, self._place.parents, customer, label)

    @property
    def branch(self) -> Branch:
        alive = {name for name, run in [*self._holders.items()] if run.is_sound}
        return self._branch._replace(holders=alive)

    @cached_property
    def attachments(self) -> list[Attachment]:
        return [each for some in self._conversation.attachments.values() for each in some]

    @property
    def questions(self) -> int:
        asked = [bool(shown) for shown in _shown_by_step(since_turn_start(self._earlier))]
        return [*asked, False].index(False)

    def turn_receiving(self, message: BaseMessage | None) -> str | None:
        """
        Return the turn that gets a late result in place of `message`.

        It is `None` if the request has come again, because the model may then ask for it again.
        """
        conversation = self._conversation
        since = conversation.messages[min(conversation.attempts, default=0) :]
        is_same = any(m.id == message.id for m in since) if message else conversation.attempts[1:]
        return None if is_same else self._branch.turn

    def older_scope(self) -> tuple[str | None, str | None]:
        own = self.fields.get("business_id") or self._conversation.setting("thread_id")
        label = self.fields.get("sume_take")
        return optional_name(own, "business_id"), optional_name(label, "sume_take")

    @property
    def is_new_brief(self) -> bool:
        return self._place.is_new_input and self._conversation.is_brief

    def older_lists(self, tool: str) -> list[str]:
        conversation, branch, scope = self._conversation, self._branch, self.older_scope()
        if not self._mark:
            return []
        request = digest(scope, self.request["id"], self._mark.get("prompt"))
        same = [r for r in branch.records.values() if r.get("request") == request]
        same += _records_in(conversation.first_answer)
        earlier = {key for key, r in branch.records.items() if key and r.get("turn") != branch.turn}
        situation = (scope, tool, sorted(earlier - {r["key"] for r in same}), branch.first_take)
        contexts = self._mark["context"] if self._mark["v"] > 1 else [self._mark["context"]]
        names = [digest(situation, context) for context in contexts]
        return names + [r["purchase_list"] for r in same if "purchase_list" in r]

    @cached_property
    def _branch(self) -> Branch:
        conversation, in_messages = self._conversation, _records_in(self._earlier)
        in_channel = filter(None, map(read_record, self.fields.get("sume_generations") or []))
        # A step that runs again when it is half answered must number its takes as it did before.
        this_step = {r["key"] for r in _records_in(self._step)} - {r["key"] for r in in_messages}
        records = merge(list(in_channel), [in_messages])
        starts = [message for message in self._earlier if starts_turn(message)]
        turn = self.fields.get("sume_turn") or (starts and starts[-1].id) or len(starts)
        turns = [since_turn_start(self._earlier), *(turn for turn, _ in self._outer)]
        before = conversation.messages[: max(conversation.position, 0)]
        earlier, unfinished = conversation.earlier_turns()
        return Branch(
            records={r["key"]: r for r in records if r["key"] not in this_step},
            turn=turn["name"] if isinstance(turn, dict) else str(turn),
            first_take=conversation.noted.get("first_take", 0),
            first_step=self._place.root.first_step,
            is_new_input=self._place.is_new_input,
            answered=frozenset(n for t in turns for n, is_done in _calls_in(t).items() if is_done),
            unanswered=frozenset(n for n, is_done in _calls_in(before).items() if not is_done),
            earlier=earlier,
            unfinished=unfinished,
            shown=next(_shown_by_step(self._earlier), {}),
            text=conversation.text,
        )

    def _add(self, call: ToolCall) -> None:
        position, place = len(self.calls), self._place
        edit = _compat.reviewer_edits(self.fields).get(call["id"])
        marked = self._mark.get("calls", [])
        # A person can edit a call only while the graph is paused.
        is_fresh = tuple(marked) in place.root.memory
        is_models = not edit and (is_fresh or digest(call["name"], call["args"]) in marked)
        input = self._mark.get("input", "") if is_models else None
        # Each `Send` can have a copy of one message. Otherwise the message's id names the step.
        graph, _, task = place.task.namespace.rpartition("|")
        step = task if place.is_sent_state else self._reply.id or self.path[:-1]
        holder = digest(graph, step, self.request["names"][0], position)
        self._holders.setdefault(holder, place.run)
        asked_in = [(_last_reply(turn).id, id_) for turn, ids in self._outer for id_ in ids]
        callers = [f"{m}/{id_}" for m, id_ in (*asked_in, (self._reply.id, call["id"])) if m]
        runs = edit or call
        self.calls.append(StepCall(runs["name"], runs["args"], input, holder, callers))
        self._written.append(call)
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


def _records_in(messages: Iterable[BaseMessage]) -> list[Generation]:
    found = (read_record(m.artifact) for m in messages if isinstance(m, ToolMessage))
    return list(filter(None, found))


def _last(messages: Sequence[object] | None) -> object:
    return messages[-1] if messages else None


def _last_reply(messages: Sequence[BaseMessage]) -> AIMessage:
    replies = (message for message in reversed(messages) if isinstance(message, AIMessage))
    return next(replies, AIMessage("", id=None))


def _calls_in(messages: Iterable[BaseMessage]) -> dict[str, bool]:
    """Return whether each tool call got its result, by its name in `Entry.callers`."""
    calls: dict[str, bool] = {}
    reply, ours = None, set()
    for message in messages:
        if isinstance(message, AIMessage):
            reply = message.id
            calls |= {f"{reply}/{call['id']}": False for call in message.tool_calls}
            ours = {call["id"] for call in message.tool_calls if call["name"].startswith("sume_")}
        elif isinstance(message, ToolMessage):
            # An application closes a stopped call with a message of its own, which has no record.
            is_stand_in = message.tool_call_id in ours and not message.artifact
            calls[f"{reply}/{message.tool_call_id}"] = message.status != "error" and not is_stand_in
    return calls


def _shown_by_step(messages: Sequence[BaseMessage]) -> Iterator[dict[str, Mapping[str, Any]]]:
    """Yield the purchases that each step's questions showed, by id. The latest step comes first."""
    shown: dict[str, Mapping[str, Any]] = {}
    for message in reversed(messages):
        if isinstance(message, ToolMessage):
            shown |= {purchase["id"].lower(): purchase for purchase in read_question(message.text)}
        elif isinstance(message, AIMessage) and message.tool_calls:
            yield shown
            shown = {}


def _is_approval(answer: object) -> bool:
    """Whether a resume value only says yes or no, by key or as a list of decisions."""
    match answer:
        case {"decisions": [*decisions]}:
            return not any("edited_action" in each for each in decisions if isinstance(each, dict))
    return isinstance(answer, Mapping) and any(re.search(r":[0-9a-f]{64}", str(k)) for k in answer)
