"""An action in the shape of a LangChain tool."""

# No postponed annotations here: LangChain finds the injected argument by its annotation.

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import pydantic
from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command

from ..errors import SumeError
from ..session import Session
from ..transport.flow import Flow
from .actions import Use
from .approval import Answers
from .branch import Branch
from .offer import Offer
from .replies import Refusal, Reply, refused
from .validation import Validator

#: The channel in which `SumeMiddleware` leaves a step's answers for the tools.
ANSWERS_CHANNEL = "sume_approvals"


@dataclass
class Handover:
    """What `SumeToolNode` and its tools share during one step. It travels in the config."""

    namespace: str | None
    answers: Answers = field(default_factory=dict)
    #: By call id, the errors that must stop the graph even if the node's handler swallows them.
    errors: dict[str | None, SumeError] = field(default_factory=dict)

    def into(self, config: RunnableConfig) -> RunnableConfig:
        return {**config, "configurable": {**config.get("configurable", {}), "__sume_step": self}}

    @classmethod
    def of(cls, config: RunnableConfig) -> Self:
        """Return this step's, or a new one. A graph inside a tool inherits its caller's config."""
        configurable = config.get("configurable", {})
        given, namespace = configurable.get("__sume_step"), configurable.get("checkpoint_ns")
        return given if isinstance(given, cls) and given.namespace == namespace else cls(namespace)


class SumeTool(StructuredTool):
    validator: Validator = pydantic.Field(exclude=True, repr=False)
    offer: Offer | None = pydantic.Field(exclude=True, repr=False)

    def get_input_schema(self, config: RunnableConfig | None = None) -> type[pydantic.BaseModel]:
        model: type[pydantic.BaseModel] = self.validator.model
        return model

    def _parse_input(
        self, tool_input: str | dict[str, Any], tool_call_id: str | None
    ) -> dict[str, Any]:
        """Keep the model's arguments apart, so that none can pass for one of LangChain's."""
        arguments: Any = dict(tool_input) if isinstance(tool_input, dict) else tool_input
        is_injected = isinstance(arguments, dict) and isinstance(
            arguments.get("runtime"), ToolRuntime
        )
        runtime = arguments.pop("runtime") if is_injected else None
        return {
            "call": ToolCall(name=self.name, args=arguments, id=tool_call_id),
            "runtime": runtime,
        }


def make_tool(
    name: str,
    description: str,
    session: Session,
    validator: Validator,
    action: Callable[[Use], Flow[Reply]],
    offer: Offer | None = None,
) -> BaseTool:
    def run(call: ToolCall, runtime: ToolRuntime[Any, Any]) -> object:
        return session.runner.run(_answer(action, call, runtime))

    async def arun(call: ToolCall, runtime: ToolRuntime[Any, Any]) -> object:
        return await session.async_runner.run(_answer(action, call, runtime))

    return SumeTool(
        name=name,
        description=description,
        args_schema=validator.schema,
        func=run,
        coroutine=arun,
        validator=validator,
        offer=offer,
    )


def offers_of(tools: Iterable[BaseTool]) -> Mapping[str, Offer]:
    return {tool.name: tool.offer for tool in tools if isinstance(tool, SumeTool) and tool.offer}


def _answer(
    action: Callable[[Use], Flow[Reply]], call: ToolCall, runtime: ToolRuntime[Any, Any] | None
) -> Flow[object]:
    branch = Branch(runtime and runtime.state, ensure_config())
    handover = Handover.of(branch.config)
    handover.errors.pop(call["id"], None)  # a wrapper is trying again
    use = Use(
        call,
        branch,
        offers=offers_of(runtime.tools if runtime else ()),
        answers=handover.answers or branch.get(ANSWERS_CHANNEL) or {},
        write=runtime.stream_writer if runtime else lambda event: None,
    )
    try:
        reply = yield from action(use)
    except Refusal as refusal:
        reply = refused(refusal)
    except SumeError as error:
        handover.errors[call["id"]] = error
        raise
    return _output(reply, call, branch)


def _output(reply: Reply, call: ToolCall, branch: Branch) -> object:
    if call["id"] is None:
        return reply.content
    message = ToolMessage(
        reply.content,
        artifact=reply.record,
        name=call["name"],
        tool_call_id=call["id"],
        status="error" if reply.is_error else "success",
    )
    # The message always carries the record, for an update to an undeclared channel just vanishes.
    if reply.record is None or not branch.keeps_records:
        return message
    return Command(update={branch.messages_key: [message], "sume_generations": [reply.record]})
