"""Reads what the tools need from a graph's state, whatever its shape."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    ToolCall,
    ToolMessage,
    convert_to_messages,
)
from langchain_core.runnables import RunnableConfig
from langgraph.prebuilt import ToolRuntime

from ..errors import InputError
from ..tools.host import Call, History, ModelInput, StepCall
from ..tools.messages import Refusal
from ..tools.records import Generation, merge, read_record
from ..transport.settings import read_name
from . import _compat
from .marks import is_final_reply, is_summary, read_mark, which_are_from_model

#: Which running call has which position, for calls that have the same id and arguments. The key is
#: the node's run and the position. An entry disappears when that run ends.
_POSITIONS: WeakValueDictionary[tuple[int, int], ToolRuntime[Any, Any]] = WeakValueDictionary()
_POSITIONS_LOCK = threading.Lock()


class GraphContext:
    """Implements `tools.host.Context` for the step that follows the model's last message."""

    def __init__(
        self,
        state: Any,
        config: RunnableConfig,
        calls: Sequence[ToolCall] = (),
        messages_key: str | None = None,
    ) -> None:
        """`calls` are the calls that are about to run, if the caller knows them."""
        #: As the graph gave it, or `None` if a tool is invoked outside a `ToolNode`.
        self.state = state
        self.config = config
        self.fields = state_fields(state)
        if messages_key is None or isinstance(state, list):
            messages_key = _find_messages_key(self.fields, calls)
        self.messages_key = messages_key
        messages = convert_to_messages(self.fields.get(messages_key) or [])
        last = max((i for i, m in enumerate(messages) if isinstance(m, AIMessage)), default=0)
        self._earlier, self._step = messages[:last], messages[last:]
        self._reply = next((m for m in self._step if isinstance(m, AIMessage)), AIMessage(""))

        self._written = list(self._reply.tool_calls)
        ids = {call["id"] for call in self._written}
        self._written += [call for call in calls if call["id"] not in ids]
        edits = _compat.reviewer_edits(self.fields)
        self._executed = [_as_call(edits.get(call["id"], call)) for call in self._written]

    def start(self, call: ToolCall, runtime: ToolRuntime[Any, Any] | None) -> int:
        """Note that `call` is the one that runs, maybe after an edit. Return its position."""
        positions = self.positions_of([call])
        unchanged = [p for p in positions if self._executed[p] == _as_call(call)]
        position = self._choose_position(unchanged or positions, runtime)
        self._executed[position] = _as_call(call)
        return position

    def positions_of(self, calls: Iterable[ToolCall]) -> list[int]:
        ids = {call["id"] for call in calls}
        return [position for position, call in enumerate(self._written) if call["id"] in ids]

    @property
    def unanswered(self) -> list[int]:
        answered = {m.tool_call_id for m in self._step if isinstance(m, ToolMessage)}
        return [p for p, call in enumerate(self._written) if call["id"] not in answered]

    @property
    def business_id(self) -> str:
        if self.state is None and _compat.is_graph_task(self.config):
            raise InputError(
                "A Sume tool was invoked by a node of your own, so it cannot see the business id "
                "or the takes in the state. Run it in a SumeToolNode, or call the client instead."
            )
        thread_id = self.config.get("configurable", {}).get("thread_id")
        in_state = _optional_name(self.fields.get("business_id"), "business_id")
        if name := in_state or _optional_name(thread_id, "thread_id"):
            return name
        raise (Refusal if self.state is None else InputError)(
            "A Sume tool needs a business id, which keeps one order apart from another. Run the "
            "graph with a thread_id, or declare and set business_id in its state."
        )

    @property
    def label(self) -> str | None:
        return _optional_name(self.fields.get("sume_take"), "sume_take")

    @cached_property
    def calls(self) -> list[StepCall]:
        from_model = which_are_from_model(self._reply, self._executed)
        return list(map(StepCall, map(_as_call, self._written), self._executed, from_model))

    @cached_property
    def history(self) -> History:
        in_messages = _records_in(self._earlier)
        in_channel = filter(None, map(read_record, self.fields.get("sume_generations") or []))
        # A step that runs again when it is half answered must number its takes as it did before.
        this_step = {r["key"] for r in _records_in(self._step)} - {r["key"] for r in in_messages}
        records = [r for r in merge(list(in_channel), [in_messages]) if r["key"] not in this_step]
        return History(records, self._turn, self._turn_start.get("first_take", 0))

    @cached_property
    def model_input(self) -> ModelInput | None:
        mark = read_mark(self._reply)
        if mark is None or "prompt" not in mark:
            return None
        requests = [m for m in self._earlier if isinstance(m, HumanMessage) and not is_summary(m)]
        has_id = "message" in mark or "request" in mark
        return ModelInput(
            context=mark["context"],
            prompt=mark["prompt"],
            message_id=mark.get("message"),
            request_id=mark.get("request") or self._turn_start.get("request"),
            repeats_conversation=has_id and self._turn_start.get("follows") == mark["context"],
            failed_contexts=self._failed_contexts(),
            user_text=requests[-1].text if requests else "",
        )

    @property
    def _turn(self) -> str:
        if stamp := self.fields.get("sume_turn"):
            return str(stamp)
        human = [message for message in self._earlier if isinstance(message, HumanMessage)]
        return (human and human[-1].id) or str(len(human))

    @property
    def _turn_start(self) -> Mapping[str, Any]:
        return self.fields.get("sume_turn_start") or {}

    def _failed_contexts(self) -> list[str]:
        """Find the steps with an error message that no tool wrote, such as a retry wrapper's."""
        contexts, has_failed = [], False
        for message in reversed(self._earlier):
            if isinstance(message, HumanMessage) or is_final_reply(message):
                break
            mark = read_mark(message)
            if isinstance(message, ToolMessage):
                has_failed |= message.status == "error" and mark is None
            elif isinstance(message, AIMessage):
                contexts += [mark["context"]] if mark and has_failed else []
                has_failed = False
        return contexts

    def _choose_position(self, positions: list[int], runtime: ToolRuntime[Any, Any] | None) -> int:
        """Give each of several calls that look the same a position of its own."""
        if len(positions) == 1 or runtime is None:
            return positions[0]
        # In an agent, each call is a task of its own, and they are sent in order.
        index = _compat.send_index(self.config)
        sent = [] if index is None else self.unanswered[index : index + 1]
        run = id(runtime.execution_info or runtime.state)
        with _POSITIONS_LOCK:
            for position in sorted(positions, key=lambda position: position not in sent):
                if _POSITIONS.setdefault((run, position), runtime) is runtime:
                    return position
        return positions[0]


def state_fields(state: Any) -> Mapping[str, Any]:
    if isinstance(state, list):
        return {"messages": state}
    if isinstance(state, Mapping):
        return state
    names = getattr(state, "__dict__", None) or getattr(state, "__slots__", ())
    return {name: getattr(state, name) for name in names}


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


def _as_call(call: Mapping[str, Any]) -> Call:
    return Call(call["name"], call["args"])


def _records_in(messages: Iterable[BaseMessage]) -> list[Generation]:
    found = (read_record(m.artifact) for m in messages if isinstance(m, ToolMessage))
    return list(filter(None, found))


def _optional_name(value: object, name: str) -> str | None:
    # A `str` channel with a reducer starts as "".
    return None if value is None or value == "" else read_name(value, name)
