"""A chat model that follows a script, so that a graph runs with no provider and no key."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import Any, Self

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolCall
from langchain_core.outputs import ChatGeneration, ChatResult


def tool_call(name: str, /, **arguments: Any) -> ToolCall:
    """Like a real provider, give every call a new id, on a replay too."""
    return ToolCall(name=name, args=arguments, id=f"call_{uuid.uuid4().hex[:12]}", type="tool_call")


def one_run_a_turn(messages: list[BaseMessage]) -> AIMessage:
    """Pass each human message on to `sume_agent_completion`, then answer with what came back."""
    last = messages[-1]
    if isinstance(last, HumanMessage):
        return AIMessage("", tool_calls=[tool_call("sume_agent_completion", instruction=last.text)])
    return AIMessage(str(last.text))


class ScriptedModel(BaseChatModel):
    script: Callable[[list[BaseMessage]], AIMessage] = one_run_a_turn

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: object, **options: Any) -> Self:
        return self

    def _generate(self, messages: list[BaseMessage], *args: Any, **options: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self.script(messages))])
