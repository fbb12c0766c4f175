"""`sume_model`, which makes reworded replays free in a hand-built graph."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, convert_to_messages
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.runnables.config import merge_configs

from ..errors import InputError
from ..runtime.public import public
from .callbacks import InputRecorder
from .marks import reply_mark


@public("sume_client.langgraph")
def sume_model(model: Runnable[Any, Any]) -> Runnable[Any, AIMessage]:
    """
    Wrap a model, so that a replay is free even if the model words its tool calls differently.

    `model` is any Runnable that returns an `AIMessage`, such as `model.bind_tools(tools)` or
    `prompt | model`. The wrapper only adds a few digests to the reply's `response_metadata`.
    `SumeMiddleware` does this by itself.
    """
    if not isinstance(model, Runnable):
        raise InputError(
            "sume_model takes a chat model or another Runnable, such as model.bind_tools(tools), "
            f"not a {type(model).__name__}."
        )
    return MarkingModel(model)


class MarkingModel(Runnable[Any, AIMessage]):
    def __init__(self, model: Runnable[Any, Any]) -> None:
        self.model = model

    def bind_tools(self, *args: Any, **kwargs: Any) -> MarkingModel:
        return MarkingModel(self.model.bind_tools(*args, **kwargs))  # type: ignore[attr-defined]

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> AIMessage:
        run = _Run(input, config)
        return run.marked(self.model.invoke(input, run.config, **kwargs))

    async def ainvoke(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        run = _Run(input, config)
        return run.marked(await self.model.ainvoke(input, run.config, **kwargs))

    def stream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessage]:
        run = _Run(input, config)
        yield from map(run.add, self.model.stream(input, run.config, **kwargs))
        yield from run.last_chunks()

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessage]:
        run = _Run(input, config)
        async for chunk in self.model.astream(input, run.config, **kwargs):
            yield run.add(chunk)
        for chunk in run.last_chunks():
            yield chunk


class _Run:
    """One call of the wrapped model."""

    def __init__(self, input: Any, config: RunnableConfig | None) -> None:
        self._input = input
        self._recorder = InputRecorder()
        self._chunks: list[AIMessageChunk] = []
        self.config = ensure_config(config)
        merged = merge_configs(self.config, {"callbacks": [self._recorder]})
        self.config["callbacks"] = merged["callbacks"]

    def marked(self, reply: object) -> AIMessage:
        if not isinstance(reply, AIMessage):
            raise InputError(
                "sume_model needs a Runnable that returns an AIMessage, but this one returned a "
                f"{type(reply).__name__}. Wrap the model itself, and add any parser after it."
            )
        metadata = {**reply.response_metadata, **self._mark(reply)}
        return reply.model_copy(update={"response_metadata": metadata})

    def add(self, chunk: object) -> AIMessage:
        if not isinstance(chunk, AIMessageChunk):
            return self.marked(chunk)  # A model that cannot stream gives its whole reply.
        self._chunks.append(chunk)
        return chunk

    def last_chunks(self) -> Iterator[AIMessageChunk]:
        """The mark is computed from the whole reply, so it is sent last, in an empty chunk."""
        if self._chunks:
            reply = self._chunks[0] + self._chunks[1:]
            yield AIMessageChunk(content="", id=reply.id, response_metadata=self._mark(reply))

    def _mark(self, reply: AIMessage) -> dict[str, Any]:
        messages = self._recorder.input_of(reply)
        if messages is None:  # The Runnable calls no LangChain chat model.
            messages = _as_messages(self._input)
        return {} if messages is None else reply_mark(reply, messages, self.config)


def _as_messages(input: object) -> list[BaseMessage] | None:
    """
    Convert text, a list or a prompt to messages.

    Any other input gives `None`. Its reply then gets no mark, so no purchase is reused for it.
    """
    if isinstance(input, str | list | PromptValue):
        with suppress(NotImplementedError, ValueError):
            return convert_to_messages([input] if isinstance(input, str) else input)
    return None
