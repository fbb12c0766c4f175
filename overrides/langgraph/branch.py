"""What one branch of a thread has been handed so far, read from any shape of state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    ToolCall,
    ToolMessage,
    convert_to_messages,
)
from langchain_core.runnables import RunnableConfig

from ..transport.settings import read_name
from .records import Generation, merge, read_record


class Branch:
    def __init__(self, state: Any, config: RunnableConfig) -> None:
        #: As the graph gave it, or `None` where a tool is invoked outside a `ToolNode`.
        self.state = state
        self.config = config
        self._fields = _fields(state)
        self.messages_key = _messages_key(self._fields)
        messages = convert_to_messages(self._fields.get(self.messages_key) or [])
        asked = max((i for i, m in enumerate(messages) if isinstance(m, AIMessage)), default=0)
        self._history, self._step = messages[:asked], messages[asked:]

    def get(self, name: str) -> Any:
        return self._fields.get(name)

    @property
    def business_id(self) -> str | None:
        thread_id = self.config.get("configurable", {}).get("thread_id")
        return _name(self.get("business_id"), "business_id") or _name(thread_id, "thread_id")

    @property
    def label(self) -> str | None:
        return _name(self.get("sume_take"), "sume_take")

    @cached_property
    def turn(self) -> str:
        if stamp := self.get("sume_turn"):
            return str(stamp)
        human = [message for message in self._history if isinstance(message, HumanMessage)]
        return (human and human[-1].id) or str(len(human))

    @property
    def keeps_records(self) -> bool:
        return "sume_generations" in self._fields

    @property
    def calls(self) -> list[ToolCall]:
        """The calls of the model's last message."""
        return next((m.tool_calls for m in self._step if isinstance(m, AIMessage)), [])

    @property
    def open_calls(self) -> list[ToolCall]:
        answered = {m.tool_call_id for m in self._step if isinstance(m, ToolMessage)}
        return [call for call in self.calls if call["id"] not in answered]

    @cached_property
    def records(self) -> list[Generation]:
        kept = filter(None, map(read_record, self.get("sume_generations") or []))
        return merge(list(kept), [_records_in(self._history)])

    @cached_property
    def records_before_step(self) -> list[Generation]:
        """A step that is entered again, half answered, must number its calls as it did before."""
        answers = {record["key"] for record in _records_in(self._step)}
        answers -= {record["key"] for record in _records_in(self._history)}
        return [record for record in self.records if record["key"] not in answers]


def _fields(state: Any) -> Mapping[str, Any]:
    if isinstance(state, list):
        return {"messages": state}
    if isinstance(state, Mapping):
        return state
    names = getattr(state, "__dict__", None) or getattr(state, "__slots__", ())
    return {name: getattr(state, name) for name in names}


def _messages_key(fields: Mapping[str, Any]) -> str:
    """A `ToolNode` does not tell its tools its `messages_key`, so look for the calls."""

    def has_calls(value: Any) -> bool:
        return isinstance(value, list) and any(getattr(m, "tool_calls", None) for m in value)

    return next((name for name in ("messages", *fields) if has_calls(fields.get(name))), "messages")


def _records_in(messages: Iterable[BaseMessage]) -> list[Generation]:
    found = (read_record(m.artifact) for m in messages if isinstance(m, ToolMessage))
    return list(filter(None, found))


def _name(value: object, name: str) -> str | None:
    # A `str` channel with a reducer starts as "".
    return None if value is None or value == "" else read_name(value, name)
