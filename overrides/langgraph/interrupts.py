"""Asks for approval through LangGraph's `interrupt`."""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphInterrupt
from langgraph.types import interrupt

from ..tools.records import digest
from ._compat import answered_interrupts, drop_old_resume_value, pause, resume_values

#: A `ToolNode` runs its tools on threads, and `interrupt` is not thread-safe.
_LOCK = threading.Lock()


class InterruptApprover:
    """Implements `tools.approval.Approver` for one run of one graph task."""

    def __init__(self, config: RunnableConfig) -> None:
        self._config = config
        self._consumed = 0
        self._answered: list[Any] | None = None

    @property
    def task(self) -> str:
        return digest(self._config.get("configurable", {}).get("checkpoint_ns"))

    def given_answers(self) -> list[object]:
        with _LOCK:
            assigned, waiting = resume_values(self._config)
        return assigned if waiting is None else [*assigned, waiting]

    def answered_questions(self) -> list[Any]:
        if self._answered is None:
            self._answered = answered_interrupts(self._config, self.given_answers()[-1])
        return self._answered

    def consume(self, count: int) -> int:
        # LangGraph matches answers to `interrupt` calls by their order. Without these calls,
        # another tool's `interrupt` would get our answer.
        with _LOCK:
            while self._consumed < count:
                self._consumed += 1
                drop_old_resume_value(self._config)
                with suppress(GraphInterrupt):
                    interrupt(None)
            return len(resume_values(self._config).assigned)

    def ask(self, question: dict[str, Any]) -> None:
        with _LOCK:
            pause(self._config, question)
