"""Wraps one of the flows in `tools.execute` as a LangChain tool."""

# No postponed annotations here: LangChain finds the injected argument by its annotation.

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import pydantic
from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command

from ..errors import SumeError
from ..session import Session
from ..tools.approval import Answers
from ..tools.execute import ToolUse
from ..tools.messages import Refusal, ToolReply, refused
from ..tools.paid_tool import PaidTool
from ..tools.validation import Validator
from ..tools.waiting import note_wait
from ..transport.flow import Flow
from ._compat import RawInputTool
from .callbacks import ResultMarker
from .context import GraphContext
from .interrupts import InterruptApprover
from .marks import mark_result
from .state import record_update

#: The channel in which `SumeMiddleware` leaves a step's answers for the tools.
ANSWERS_CHANNEL = "sume_approvals"


@dataclass
class SharedStep:
    """What `SumeToolNode` and its tools share during one step. It travels in the config."""

    namespace: str | None
    approver: InterruptApprover
    messages_key: str | None = None
    answers: Answers = field(default_factory=dict)
    #: By position, the errors that must stop the graph even if the node's handler catches them.
    errors: dict[int, SumeError] = field(default_factory=dict)

    def added_to(self, config: RunnableConfig) -> RunnableConfig:
        return {**config, "configurable": {**config.get("configurable", {}), "__sume_step": self}}

    @classmethod
    def of(cls, config: RunnableConfig) -> Self:
        """
        Return the `SharedStep` in `config` if it belongs to this step, or else a new one.

        It can belong to another step, because a graph inside a tool inherits its caller's config.
        """
        configurable = config.get("configurable", {})
        given, namespace = configurable.get("__sume_step"), configurable.get("checkpoint_ns")
        if isinstance(given, cls) and given.namespace == namespace:
            return given
        return cls(namespace, InterruptApprover(config))


class SumeTool(RawInputTool):
    validator: Validator = pydantic.Field(exclude=True, repr=False)
    #: `None` for a free tool.
    paid: PaidTool | None = pydantic.Field(exclude=True, repr=False)

    def get_input_schema(self, config: RunnableConfig | None = None) -> type[pydantic.BaseModel]:
        model: type[pydantic.BaseModel] = self.validator.model
        return model


def make_tool(
    name: str,
    description: str,
    session: Session,
    validator: Validator,
    action: Callable[[ToolUse], Flow[ToolReply]],
    paid: PaidTool | None = None,
) -> BaseTool:
    def run(call: ToolCall, runtime: ToolRuntime[Any, Any]) -> object:
        return session.runner.run(_run(action, call, runtime))

    async def arun(call: ToolCall, runtime: ToolRuntime[Any, Any]) -> object:
        return await session.async_runner.run(_run(action, call, runtime))

    return SumeTool(
        name=name,
        description=description,
        args_schema=validator.schema,
        func=run,
        coroutine=arun,
        validator=validator,
        paid=paid,
    )


def paid_tools(tools: Iterable[BaseTool]) -> dict[str, PaidTool]:
    return {tool.name: tool.paid for tool in tools if isinstance(tool, SumeTool) and tool.paid}


def approval_session(tools: Mapping[str, PaidTool]) -> Session | None:
    """Return a session that can run `approval.ask`, or `None` if no tool needs approvals."""
    asking = (tool for tool in tools.values() if tool.approve_above_micros is not None)
    return next((tool.session for tool in asking), None)


def result_marker(context: GraphContext, tools: Iterable[BaseTool]) -> ResultMarker:
    """Return the callback that marks the results of other tools. Ours mark their own."""
    ours = {tool.name for tool in tools if isinstance(tool, SumeTool)}
    calls = [call.executed for call in context.calls if call.is_from_model]
    return ResultMarker([call for call in calls if call.name not in ours], context.config)


def _run(
    action: Callable[[ToolUse], Flow[ToolReply]],
    call: ToolCall,
    runtime: ToolRuntime[Any, Any] | None,
) -> Flow[object]:
    config = ensure_config()
    step = SharedStep.of(config)
    context = GraphContext(runtime and runtime.state, config, [call], step.messages_key)
    position = context.start(call, runtime)

    def announce(kind: str, fields: Mapping[str, Any]) -> None:
        if runtime:
            runtime.stream_writer({"type": kind, "tool_call_id": call["id"], **fields})

    # After the middleware has asked, each call runs as a task of its own and asks only for itself.
    from_middleware = context.fields.get(ANSWERS_CHANNEL)
    use = ToolUse(
        context,
        position,
        step.approver,
        answers=step.answers or from_middleware or {},
        ask_with={position} if from_middleware else {position, *context.unanswered},
        tools=paid_tools(runtime.tools if runtime else ()),
        announce=announce,
    )
    step.errors.pop(position, None)  # A wrapper is retrying the call.
    try:
        reply = yield from action(use)
    except Refusal as refusal:
        reply = refused(refusal)
    except SumeError as error:
        step.errors[position] = error
        raise
    if call["id"] is None and runtime is None:
        return reply.content  # The tool was invoked with plain arguments.
    return _output(reply, call, context, position)


def _output(reply: ToolReply, call: ToolCall, context: GraphContext, position: int) -> object:
    message = ToolMessage(
        reply.content,
        artifact=reply.record,
        name=call["name"],
        tool_call_id=call["id"] or "",
        status="error" if reply.is_error else "success",
        response_metadata=note_wait(reply, call["id"]),
    )
    if context.calls[position].is_from_model:
        mark_result(message)
    # The message always carries the record, because LangGraph drops an update to a channel that
    # the graph has not declared. It also rejects a `Command` for a call with no id.
    if reply.record is None or "sume_generations" not in context.fields or call["id"] is None:
        return message
    return Command(update={context.messages_key: [message], **record_update(reply.record)})
