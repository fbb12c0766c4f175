"""A chat model that follows a script, so that a graph runs with no provider and no key."""

from __future__ import annotations

import random
import uuid
from collections.abc import Callable
from typing import Any, Self

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolCall
from langchain_core.outputs import ChatGeneration, ChatResult

_LIGHTS = ("soft light", "golden hour", "backlit", "overcast", "neon glow", "candlelit", "sunny")
_LOOKS = ("cinematic", "close-up", "wide angle", "minimalist", "vivid", "film grain", "elegant")


class Rewording:
    """
    Writes a prompt for a subject, and like a real model never writes the same prompt twice.

    It adds two phrases of style and shuffles them with the subject's comma-separated phrases.
    """

    def __init__(self, seed: int = 0) -> None:
        self._random = random.Random(seed)
        #: Its keys are the prompts so far, oldest first.
        self.written: dict[str, None] = {}

    def __call__(self, subject: str) -> str:
        phrases = [*subject.split(", "), self._random.choice(_LIGHTS), self._random.choice(_LOOKS)]
        self._random.shuffle(phrases)
        prompt = ", ".join(phrases)
        while prompt in self.written:
            prompt += f", {self._random.choice(_LOOKS)}"
        self.written[prompt] = None
        return prompt


def tool_call(name: str, /, **arguments: Any) -> ToolCall:
    """Return a tool call with a new id. Real providers also give new ids on a replay."""
    return ToolCall(name=name, args=arguments, id=f"call_{uuid.uuid4().hex[:12]}", type="tool_call")


def one_run_a_turn(messages: list[BaseMessage]) -> AIMessage:
    """Pass each human message on to `sume_agent_completion`, then answer with what came back."""
    last = messages[-1]
    if isinstance(last, HumanMessage):
        return AIMessage("", tool_calls=[tool_call("sume_agent_completion", instruction=last.text)])
    return AIMessage(str(last.text))


class ScriptedModel(BaseChatModel):
    """Replies with whatever `script` returns for the messages that it is given."""

    script: Callable[[list[BaseMessage]], AIMessage] = one_run_a_turn

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: object, **options: Any) -> Self:
        return self

    def _generate(self, messages: list[BaseMessage], *args: Any, **options: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self.script(messages))])
