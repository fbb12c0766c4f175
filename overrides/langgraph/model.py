"""
Marks a model's reply with a few digests: of its calls, of its input and of the request.

They show the tools whether a person has edited a call, and whether a replay had the same input. A
mark is in `response_metadata`, which providers never receive. Checkpoints store it.
"""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.runnables.config import merge_configs
from langchain_core.tracers.context import register_configure_hook

from ..errors import InputError
from ..runtime.public import public
from ..tools.attachments import by_message, labelled, unlabelled
from ..tools.records import digest, read_record
from ._compat import Place
from .format_1 import input_digests
from .request import (
    MARK,
    MARK_VERSION,
    Conversation,
    as_messages,
    is_summary,
    since_turn_start,
    state_fields,
)

#: Dates, times of day and Unix times.
_CLOCK = re.compile(
    r"\d{4}-\d\d-\d\d|\d?\d:\d\d(:\d\d([.,]\d+)?)?( ?[AP]M)?|\d{10,}(\.\d+)?"
    r"|(Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day, (\w+ \d\d?,|\d\d? \w+) \d{4}"
)
_RECORDER: ContextVar[BaseCallbackHandler | None] = ContextVar("sume_recorder", default=None)
register_configure_hook(_RECORDER, inheritable=False)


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
        return run.marked(self.model.invoke(run.input, run.config, **kwargs))

    async def ainvoke(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        run = _Run(input, config)
        return run.marked(await self.model.ainvoke(run.input, run.config, **kwargs))

    def stream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessage]:
        run = _Run(input, config)
        yield from map(run.add, self.model.stream(run.input, run.config, **kwargs))
        yield from run.last_chunks()

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessage]:
        run = _Run(input, config)
        async for chunk in self.model.astream(run.input, run.config, **kwargs):
            yield run.add(chunk)
        for chunk in run.last_chunks():
            yield chunk


class _Run:
    """One call of the wrapped model."""

    def __init__(self, input: Any, config: RunnableConfig | None) -> None:
        self._recorder = InputRecorder()
        self._chunks: list[AIMessageChunk] = []
        self.config = ensure_config(config)
        self.input = with_labels(input, self.config)
        merged = merge_configs(self.config, {"callbacks": [self._recorder]})
        self.config["callbacks"] = merged["callbacks"]

    def marked(self, reply: object) -> AIMessage:
        if not isinstance(reply, AIMessage):
            raise InputError(
                "sume_model needs a Runnable that returns an AIMessage, but this one returned a "
                f"{type(reply).__name__}. Wrap the model itself, and add any parser after it."
            )
        return with_metadata(reply, self._mark(reply))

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
            given = self.input
            messages = given.to_messages() if isinstance(given, PromptValue) else as_messages(given)
        return mark(reply, messages, self.config)


class InputRecorder(BaseCallbackHandler):
    """Remembers the input of each chat model that runs, after all middleware has changed it."""

    run_inline = True

    def __init__(self) -> None:
        self._inputs: dict[UUID, list[BaseMessage]] = {}
        self._runs: dict[str | None, UUID] = {}

    @contextmanager
    def listening(self) -> Iterator[Self]:
        token = _RECORDER.set(self)
        try:
            yield self
        finally:
            _RECORDER.reset(token)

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


def with_metadata(reply: AIMessage, metadata: dict[str, Any]) -> AIMessage:
    return reply.model_copy(update={"response_metadata": {**reply.response_metadata, **metadata}})


def mark(
    reply: AIMessage,
    model_input: Sequence[BaseMessage] | None,
    config: RunnableConfig,
    looping_tools: Collection[str] = (),
) -> dict[str, Any]:
    """Return the reply's new metadata. After `looping_tools` the model is sure to run again."""
    if not (reply.tool_calls and model_input):
        return {}
    model_input = [*map(unlabelled, model_input)]
    conversation = _conversation(model_input, config)
    found: dict[str, Any] = {
        "v": MARK_VERSION,
        "calls": [digest(call["name"], call["args"]) for call in reply.tool_calls],
        "message": conversation.name,
        "input": _input_digest(model_input, conversation),
    }
    found["context"], prompt = input_digests(model_input, conversation)
    if request := conversation.request_id:
        found |= {"request": request, "prompt": prompt}
    conversation.place.root.memory[tuple(found["calls"])] = "written in this run"
    if all(call["name"] in looping_tools for call in reply.tool_calls):
        found["loops"] = 1
    return {MARK: found}


def with_labels(model_input: Any, config: RunnableConfig) -> Any:
    """Tell the model the name of each attachment, in any list of messages in its input."""
    if isinstance(model_input, dict):
        return {name: with_labels(value, config) for name, value in model_input.items()}
    given = model_input if isinstance(model_input, list) else []
    messages = [message for message in given if isinstance(message, BaseMessage)]
    if not any(by_message(messages).values()):
        return model_input
    attached = _conversation(messages, config).attachments
    return [labelled(m, attached) if isinstance(m, HumanMessage) else m for m in given]


def _conversation(model_input: Sequence[BaseMessage], config: RunnableConfig) -> Conversation:
    """The graph's messages are those in the node's state that the model was shown some of."""
    ids = {message.id for message in model_input} - {None}
    lists = (v for v in state_fields(Place(config).task.input).values() if isinstance(v, list))
    own = next((v for v in lists if any(getattr(m, "id", None) in ids for m in v)), model_input)
    return Conversation(as_messages([*own]), config)


def _input_digest(model_input: Sequence[BaseMessage], conversation: Conversation) -> str:
    """Digest the instructions, and what other tools have returned in this turn, without clocks."""
    in_state = {message.id for message in conversation.own}
    added = [m for m in model_input if isinstance(m, HumanMessage) and m.id not in in_state]
    rules = [m for m in model_input if isinstance(m, SystemMessage)]
    turn = since_turn_start([m for m in model_input if m.id in in_state or m.type == "tool"])
    results = [m for m in turn if isinstance(m, ToolMessage) and m.status != "error"]
    data = [m for m in results if not read_record(m.artifact)]

    def without_clocks(message: BaseMessage) -> str:
        blocks = message.content if isinstance(message.content, list) else []
        media = [block for block in blocks if isinstance(block, dict) and "text" not in block]
        text = " ".join(_CLOCK.sub("", message.text).split())
        return digest(text, conversation.digest(message.model_copy(update={"content": media})))

    return digest(sorted({without_clocks(m) for m in (*rules, *added, *data) if not is_summary(m)}))
