"""Wraps the flows of `tools.execute` as LangChain tools, and runs them in a `ToolNode`."""

# No postponed annotations here: LangChain finds the injected argument by its annotation.

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal, Self

import pydantic
from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command

from ..client.base import BaseClient
from ..client.paid_method import PaidMethod
from ..errors import InputError, SumeError
from ..ledger.budgets import Budget
from ..runtime.call import Usd
from ..runtime.public import public
from ..session import Session
from ..tools import list_models
from ..tools.approval import Answers, ask
from ..tools.execute import ToolUse, generate, get_result, show_models
from ..tools.messages import GET_RESULT, Refusal, ToolReply, refused
from ..tools.paid_tool import (
    Cap,
    PaidTool,
    Policy,
    fixable_fields,
    read_choice,
    read_fixed,
    read_waiting,
)
from ..tools.schema import GET_RESULT_SCHEMA, has_allowed_model, method_description, read_models
from ..tools.validation import Validator
from ..tools.waiting import note_wait
from ..transport.flow import Flow
from ._compat import Place, RawInputTool, WrappedToolNode
from .interrupts import InterruptApprover
from .state import GraphContext, record_update

if TYPE_CHECKING:
    from sume_client import AsyncSume, Sume

#: The method behind each standard paid tool.
_METHODS = {
    "sume_agent_completion": "agent.completions.create",
    "sume_generate_image": "image_router.generate",
    "sume_generate_video": "video_router.generate",
}
_ALL_TOOLS = (*_METHODS, GET_RESULT, list_models.NAME)
#: The longest tool name that model providers accept.
_MAX_NAME_LENGTH = 64
#: The channel in which `SumeMiddleware` leaves a step's answers for the tools.
ANSWERS_CHANNEL = "sume_approvals"


@public("sume_client.langgraph")
def sume_tools(
    sume: "Sume | AsyncSume",
    *,
    generation_spend_cap_usd: Cap,
    wait: bool | Literal["interrupt"] = True,
    wait_timeout: float = 1800,
    approve_above_usd: Usd | None = None,
    on_reword: Literal["reuse", "buy"] = "reuse",
    tools: Iterable[str] | None = None,
    models: Iterable[str] | None = None,
    budgets: Iterable[Budget] | Callable[[Any], Iterable[Budget]] | None = None,
    tags: Mapping[str, str] | Callable[[Any], Mapping[str, str]] | None = None,
    result_scope: Literal["workspace", "business_id"] = "business_id",
    fixed: Mapping[str, Any] | None = None,
) -> list[BaseTool]:
    """
    Return the standard tools. `sume_tool` describes the arguments that are not listed here.

    Args:
        tools: The names of the tools to make. The default is `sume_agent_completion`,
            `sume_generate_image`, `sume_generate_video` and `sume_get_result`, without a tool that
            runs none of `models`. You can also name `sume_list_models`.
        result_scope: What `sume_get_result` may fetch: only the jobs of the current
            `"business_id"`, or any job in the `"workspace"`.
        fixed: Arguments that you set and the model does not see. Each goes to the tools that have
            a field of that name.
    """
    session, models, fixed = session_of(sume), read_models(models), read_fixed(fixed)
    waiting = read_waiting(wait, wait_timeout)
    scope = read_choice(result_scope, "result_scope", ("workspace", "business_id"))
    policy = Policy(session, approve_above_usd, budgets, tags)
    names = _tool_names(tools, models)
    fields = {name: fixable_fields(_METHODS[name]) for name in names if name in _METHODS}
    if unknown := sorted(map(str, fixed.keys() - set().union(*fields.values()))):
        raise InputError(f"No tool has the field {', '.join(unknown)}. Correct fixed=.")

    def make(name: str) -> BaseTool:
        free = partial(SumeTool.of, name=name, policy=policy)
        if name == GET_RESULT:
            description = "Get the status and files of a generation by its id. This is free."
            validator = Validator(GET_RESULT_SCHEMA)
            action = partial(get_result, policy, validator, waiting, scope)
            return free(action, description=description, validator=validator)
        if name == list_models.NAME:
            validator = Validator(list_models.SCHEMA)
            action = partial(show_models, session, validator, models)
            return free(action, description=list_models.DESCRIPTION, validator=validator)
        return sume_tool(
            attrgetter(_METHODS[name])(sume),
            generation_spend_cap_usd=generation_spend_cap_usd,
            wait=wait,
            wait_timeout=wait_timeout,
            approve_above_usd=approve_above_usd,
            on_reword=on_reword,
            models=models,
            budgets=policy.budgets,
            tags=tags,
            fixed={field: value for field, value in fixed.items() if field in fields[name]},
        )

    return [make(name) for name in names]


@public("sume_client.langgraph")
def sume_tool(
    method: Callable[..., Any],
    *,
    generation_spend_cap_usd: Cap,
    wait: bool | Literal["interrupt"] = True,
    wait_timeout: float = 1800,
    approve_above_usd: Usd | None = None,
    allow_unpriced: bool = False,
    fixed: Mapping[str, Any] | None = None,
    name: str | None = None,
    description: str | None = None,
    on_reword: Literal["reuse", "buy"] = "reuse",
    models: Iterable[str] | None = None,
    budgets: Iterable[Budget] | Callable[[Any], Iterable[Budget]] | None = None,
    tags: Mapping[str, str] | Callable[[Any], Mapping[str, str]] | None = None,
) -> BaseTool:
    """
    Make a tool from a paid method, such as `sume.video_router.generate`.

    Args:
        generation_spend_cap_usd: The most that one call may cost, or a function of the state that
            returns it. A run with a new cap is a new purchase, so the cap must not depend on what
            has been spent.
        wait: `True` waits for the files. `False` gives the model the id at once. `"interrupt"`
            pauses the graph until the job ends, and needs a `sume_wait` node after the tools.
        wait_timeout: After this many seconds of waiting, the model gets the id instead.
        approve_above_usd: Calls that cost more than this, or have no estimate, pause for approval.
        allow_unpriced: Buy a call that Sume cannot price, whatever it costs.
        fixed: Arguments that you set and the model does not see.
        name: The default is made from the method's name.
        description: The default is the method's description.
        on_reword: What a replayed call gets if the model words it differently. `"reuse"` gives it
            the earlier purchase, and needs `sume_model` or `SumeMiddleware`. `"buy"` buys it.
        models: The only values that the model may pass as `model`.
        budgets: Budgets to add to the client's, or a function of the state that returns them.
        tags: Tags to store on each claim, or a function of the state that returns them.
    """
    paid_method = PaidMethod(method)
    tool = PaidTool(
        paid_method,
        _name(name, paid_method.name),
        cap=generation_spend_cap_usd,
        waiting=read_waiting(wait, wait_timeout),
        policy=Policy(paid_method.session, approve_above_usd, budgets, tags),
        allow_unpriced=allow_unpriced,
        on_reword=on_reword,
        fixed=fixed,
        models=models,
    )
    description = description or f"{method_description(paid_method.name)} This costs money."
    parts = {"validator": tool.validator, "policy": tool.policy, "paid": tool}
    return SumeTool.of(partial(generate, tool), name=tool.name, description=description, **parts)


def session_of(sume: object) -> Session:
    if not isinstance(sume, BaseClient):
        raise InputError(f"Pass a Sume or an AsyncSume, not a {type(sume).__name__}.")
    return sume._session


def _tool_names(given: Iterable[str] | None, models: tuple[str, ...] | None) -> list[str]:
    if given is None:
        paid = [name for name, method in _METHODS.items() if has_allowed_model(method, models)]
        return [*paid, GET_RESULT]
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(f"tools must be a list of tool names, not {given!r:.80}.")
    return list(
        dict.fromkeys(read_choice(name, "Each name in tools", _ALL_TOOLS) for name in given)
    )


def _name(given: str | None, method: str) -> str:
    standard = {method: name for name, method in _METHODS.items()}
    default = standard.get(method, "sume_" + method.removeprefix("sume.").replace(".", "_"))
    name = default if given is None else given.strip()
    if not re.fullmatch(rf"[A-Za-z0-9_-]{{1,{_MAX_NAME_LENGTH}}}", name):
        raise InputError(
            f"Models cannot call a tool named {name!r}. Pass a name= of up to {_MAX_NAME_LENGTH} "
            "letters, digits, hyphens and underscores."
        )
    return name


@dataclass
class SharedStep:
    """What `SumeToolNode` and its tools share during one run of its task."""

    approver: InterruptApprover
    messages_key: str | None = None
    answers: Answers = field(default_factory=dict)
    #: By position, the errors that must stop the graph even if the node's handler catches them.
    errors: dict[int, SumeError] = field(default_factory=dict)


class SumeTool(RawInputTool):
    validator: Validator = pydantic.Field(exclude=True, repr=False)
    policy: Policy = pydantic.Field(exclude=True, repr=False)
    #: `None` for a free tool.
    paid: PaidTool | None = pydantic.Field(default=None, exclude=True, repr=False)

    @classmethod
    def of(cls, action: Callable[[ToolUse], Flow[ToolReply]], **fields: Any) -> Self:
        def run(call: ToolCall, runtime: ToolRuntime[Any, Any]) -> object:
            return session.runner.run(_run(action, call, runtime))

        async def arun(call: ToolCall, runtime: ToolRuntime[Any, Any]) -> object:
            return await session.async_runner.run(_run(action, call, runtime))

        session: Session = fields["policy"].session
        return cls(args_schema=fields["validator"].schema, func=run, coroutine=arun, **fields)

    def get_input_schema(self, config: RunnableConfig | None = None) -> type[pydantic.BaseModel]:
        model: type[pydantic.BaseModel] = self.validator.model
        return model


def paid_tools(tools: Iterable[BaseTool]) -> dict[str, PaidTool]:
    return {tool.name: tool.paid for tool in tools if isinstance(tool, SumeTool) and tool.paid}


def approval_session(tools: Iterable[BaseTool], config: RunnableConfig) -> Session | None:
    """Return a session that can run `approval.ask`, or `None` if no call can need approval."""
    own = [tool.policy for tool in paid_tools(tools).values()]
    policies = [*own, *(policy for policy, _ in Place(config).parents)]
    asks = any(policy.approve_above_micros is not None for policy in policies)
    return own[0].session if own and asks else None


def pass_down(tools: Iterable[BaseTool], state: object, config: RunnableConfig) -> None:
    """Give the policy of the first of our tools to the subagents that the other tools call."""
    policies = ((tool.policy, state) for tool in tools if isinstance(tool, SumeTool))
    Place(config).task.passed_down = next(policies, None)


def _run(
    action: Callable[[ToolUse], Flow[ToolReply]],
    call: ToolCall,
    runtime: ToolRuntime[Any, Any] | None,
) -> Flow[object]:
    config = ensure_config()
    step = Place(config).task.memory.get(SharedStep) or SharedStep(InterruptApprover(config))
    context = GraphContext.of(runtime and runtime.state, config, [call], step.messages_key)
    position = context.start(call, config)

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
        can_fetch=any(tool.name == GET_RESULT for tool in (runtime.tools if runtime else ())),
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
    return _output(reply, call, context)


def _output(reply: ToolReply, call: ToolCall, context: GraphContext) -> object:
    message = ToolMessage(
        reply.content,
        artifact=reply.record,
        name=call["name"],
        tool_call_id=call["id"] or "",
        status="error" if reply.is_error else "success",
        response_metadata=note_wait(reply, call["id"]),
    )
    # The message always carries the record, because LangGraph drops an update to a channel that
    # the graph has not declared. It also rejects a `Command` for a call with no id.
    if reply.record is None or "sume_generations" not in context.fields or call["id"] is None:
        return message
    return Command(update={context.messages_key: [message], **record_update(reply.record)})


@public("sume_client.langgraph")
class SumeToolNode(WrappedToolNode):
    """
    A replacement for `ToolNode`, with the same arguments. It runs Sume's tools and any others.

    It asks for all of a step's approvals in one interrupt, before any tool runs. If one of Sume's
    tools has an error that the model cannot fix, it is raised whatever `handle_tool_errors` says.
    """

    @contextmanager
    def _around(
        self, state: Any, config: RunnableConfig, calls: list[ToolCall], messages_key: str
    ) -> Iterator[tuple[Session | None, Flow[None]]]:
        def ask_first() -> Flow[None]:
            positions = context.positions_of(calls)
            step.answers = yield from ask(context, step.approver, paid_tools(tools), positions)

        tools = self.tools_by_name.values()
        context = GraphContext.of(state, config, calls, messages_key)
        step = SharedStep(InterruptApprover(config), messages_key)
        Place(config).task.memory[SharedStep] = step
        pass_down(tools, state, config)
        yield approval_session(tools, config), ask_first()
        # A model that is told "it failed" rewords the request, which can be a second purchase.
        for error in step.errors.values():
            raise error
