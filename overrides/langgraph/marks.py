"""
Marks distinguish the messages of the model and its tools from those of people and the application.

A mark is a few digests in a message's `response_metadata`, which providers never receive. The
message is *intact* while it still matches its mark. Checkpoints hold marks, so this is a stored
format.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.runnables import RunnableConfig

from ..tools.host import Call
from ..tools.matching import digest
from ..transport.settings import read_name

MARK = "sume"
VERSION = 1


def read_mark(message: BaseMessage) -> dict[str, Any] | None:
    mark = message.response_metadata.get(MARK)
    return mark if isinstance(mark, dict) and mark.get("v") == VERSION else None


def is_intact(message: BaseMessage) -> bool:
    mark = read_mark(message)
    return mark is not None and mark["content"] == _content_digest(message)


def mark_result(message: ToolMessage) -> None:
    """Mark a tool's result, in place."""
    mark = {"v": VERSION, "content": _content_digest(message)}
    message.response_metadata = {**message.response_metadata, MARK: mark}


def reply_mark(
    reply: AIMessage,
    model_input: Sequence[BaseMessage],
    config: RunnableConfig,
    looping_tools: Collection[str] = (),
) -> dict[str, Any]:
    """
    Return the metadata that marks a model's reply.

    `looping_tools` are the tools after which the model is known to be called again.
    """
    context, prompt, message_id = _read_input(model_input, looping_tools)
    mark: dict[str, Any] = {"v": VERSION, "content": _content_digest(reply), "context": context}
    if reply.tool_calls:
        mark["calls"] = [digest(call["name"], call["args"]) for call in reply.tool_calls]
        mark["prompt"] = prompt
        if request := request_digest(config):
            mark["request"] = request
        elif message_id:
            mark["message"] = digest(message_id)
    return {MARK: mark}


def request_digest(config: RunnableConfig) -> str | None:
    given = config.get("configurable", {}).get("sume_request_id")
    return None if given is None else digest(read_name(given, "sume_request_id"))


def which_are_from_model(message: BaseMessage, calls: Sequence[Call]) -> list[bool]:
    """Say for each of `calls` whether it is one that the model wrote in `message`."""
    marked = (read_mark(message) or {}).get("calls", [])
    digests = [digest(*call) for call in calls]
    in_place = [marked[i : i + 1] == [each] for i, each in enumerate(digests)]
    # A call that only changed position, because a person removed or reordered calls, is not edited.
    moved = Counter(marked) - Counter(d for d, same in zip(digests, in_place, strict=True) if same)
    for position, each in enumerate(digests):
        if not in_place[position] and moved[each]:
            moved[each] -= 1
            in_place[position] = True
    return in_place


def is_summary(message: BaseMessage) -> bool:
    return message.additional_kwargs.get("lc_source") == "summarization"


def is_final_reply(message: BaseMessage) -> bool:
    return isinstance(message, AIMessage) and not message.tool_calls


def _read_input(
    model_input: Sequence[BaseMessage], looping_tools: Collection[str]
) -> tuple[str, str, str | None]:
    """Return the `context`, `prompt` and `message_id` that `tools.host.ModelInput` describes."""
    messages = [message for message in model_input if not is_summary(message)]
    # A message from the graph's state has an id. One that is added for a single call has none.
    requests = [i for i, m in enumerate(messages) if isinstance(m, HumanMessage) and m.id]
    first = last = requests[-1] if requests else 0
    for earlier in reversed(requests[:-1]):
        is_same = _content_digest(messages[earlier]) == _content_digest(messages[last])
        if not is_same or _is_finished(messages[earlier + 1 : first], looping_tools):
            break
        first = earlier

    history, prompt = [], []
    for position, message in enumerate(messages):
        # Applications add results for the calls that an unfinished attempt left unanswered.
        is_leftover = first < position < last and isinstance(message, ToolMessage)
        if not (is_leftover or is_intact(message)):
            history.append(_content_digest(message))
            if position >= last or not message.id or isinstance(message, SystemMessage):
                prompt.append(history[-1])
    if not requests and len(messages) < len(model_input):
        # The request itself has been summarised. The model's previous reply still knows it.
        marks = (read_mark(m) for m in reversed(messages) if isinstance(m, AIMessage))
        summaries = [_content_digest(m) for m in model_input if is_summary(m)]
        prompt += next(([mark["context"]] for mark in marks if mark), summaries)

    prompt_digest = digest(list(dict.fromkeys(prompt)))
    context = digest(list(dict.fromkeys(history)), prompt_digest)
    return context, prompt_digest, messages[first].id if requests else None


def _is_finished(turn: Sequence[BaseMessage], looping_tools: Collection[str]) -> bool:
    if turn and isinstance(turn[-1], ToolMessage) and turn[-1].name not in looping_tools:
        return True  # A graph may end with its tools.
    return any(map(is_final_reply, turn))


def _content_digest(message: BaseMessage) -> str:
    if isinstance(message, AIMessage):
        calls = [(call["name"], call["args"]) for call in message.tool_calls]
        return digest("ai", message.text.strip(), calls)
    content = message.content
    if isinstance(content, str):
        return digest(message.type, content.replace("\r\n", "\n").strip())
    return digest(message.type, [_without_generated_id(block) for block in content])


def _without_generated_id(block: object) -> object:
    """LangChain gives a content block a random id when it is created."""
    if isinstance(block, dict) and str(block.get("id")).startswith("lc_"):
        return {name: value for name, value in block.items() if name != "id"}
    return block
