"""
Callbacks that see what a model or a tool really received.

Middleware that runs inside ours can change a prompt, a call or a result. A callback runs inside
all of them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.runnables import RunnableConfig
from langchain_core.tracers.context import register_configure_hook
from langgraph.types import Command

from ..errors import SumeError
from ..tools.host import Call
from ._compat import resume_values
from .marks import mark_result

_ACTIVE: ContextVar[BaseCallbackHandler | None] = ContextVar("sume_callback", default=None)
register_configure_hook(_ACTIVE, inheritable=False)


@contextmanager
def listening(handler: BaseCallbackHandler) -> Iterator[None]:
    """Add `handler` to every model and tool that runs inside the block."""
    token = _ACTIVE.set(handler)
    try:
        yield
    finally:
        _ACTIVE.reset(token)


class InputRecorder(BaseCallbackHandler):
    """Remembers the input of each chat model that runs."""

    run_inline = True

    def __init__(self) -> None:
        self._inputs: dict[UUID, list[BaseMessage]] = {}
        self._runs: dict[str | None, UUID] = {}

    def input_of(self, reply: BaseMessage) -> list[BaseMessage] | None:
        """Return the input of the model that wrote `reply`, or else of the last model that ran."""
        if reply.id in self._runs:
            return self._inputs.get(self._runs[reply.id])
        return next(reversed(self._inputs.values()), None)

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **kwargs: Any
    ) -> None:
        self._inputs[run_id] = list(messages[0])

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        for generations in response.generations:
            for generation in generations:
                if isinstance(generation, ChatGeneration):
                    self._runs[generation.message.id] = run_id


class ResultMarker(BaseCallbackHandler):
    """Marks the results of `calls`, unless the call was edited or the tool asked a person."""

    run_inline = True

    def __init__(self, calls: Sequence[Call], config: RunnableConfig) -> None:
        self._calls = calls
        self._config = config
        self._runs: set[UUID] = set()

    def on_tool_start(
        self, serialized: dict[str, Any], input_str: str, *, run_id: UUID, **kwargs: Any
    ) -> None:
        if (serialized.get("name"), kwargs.get("inputs")) in self._calls:
            self._runs.add(run_id)

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if run_id in self._runs and not self._may_hold_an_answer():
            for message in _tool_messages(output):
                mark_result(message)

    def _may_hold_an_answer(self) -> bool:
        """A tool that asks a person through `interrupt` returns that person's words."""
        with suppress(SumeError):
            return not all(map(_is_approval, resume_values(self._config).assigned))
        return True


def _is_approval(answer: object) -> bool:
    return isinstance(answer, Mapping) and any(re.search(r":[0-9a-f]{64}", str(k)) for k in answer)


def _tool_messages(output: object) -> Iterator[ToolMessage]:
    if isinstance(output, ToolMessage):
        yield output
    elif isinstance(output, Command):
        update = output.update
        yield from _tool_messages(list(update.values()) if isinstance(update, dict) else update)
    elif isinstance(output, list):
        for item in output:
            yield from _tool_messages(item)
