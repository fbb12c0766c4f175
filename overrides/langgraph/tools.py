"""Makes the tools, and the node that runs them in a hand-built graph."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal

from langchain_core.messages import ToolCall
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool

from ..client.base import BaseClient
from ..client.paid_method import PaidMethod
from ..errors import InputError, SumeError
from ..ledger.budgets import Budget
from ..runtime.call import Usd
from ..runtime.public import public
from ..session import Session
from ..tools import list_models
from ..tools.messages import GET_RESULT
from ..tools.paid_tool import Cap, Options, PaidTool, fixable_fields, read_choice, read_fixed
from ..tools.schema import GET_RESULT_SCHEMA, has_allowed_model, method_description
from ..tools.validation import Validator
from ..transport.flow import Flow
from ._compat import Place, WrappedToolNode
from .approval import Approver
from .context import GraphContext
from .execute import Action, SumeTool, generate, get_result, paid_tools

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
    session, cap, fixed = session_of(sume), generation_spend_cap_usd, read_fixed(fixed)
    options = Options(
        session, cap, wait, wait_timeout, approve_above_usd, on_reword, models, budgets, tags
    )
    scope = read_choice(result_scope, "result_scope", ("workspace", "business_id"))
    names = _tool_names(tools, options.models)
    fields = {name: fixable_fields(_METHODS[name]) for name in names if name in _METHODS}
    if unknown := sorted(map(str, fixed.keys() - set().union(*fields.values()))):
        raise InputError(f"No tool has the field {', '.join(unknown)}. Correct fixed=.")

    def make(name: str) -> BaseTool:
        if name in _METHODS:
            method = PaidMethod(attrgetter(_METHODS[name])(sume))
            own = {field: value for field, value in fixed.items() if field in fields[name]}
            return _paid_tool(PaidTool(method, name, options, own, allow_unpriced=False))
        if name == GET_RESULT:
            validator = Validator(GET_RESULT_SCHEMA)
            action: Action = partial(get_result, options, validator, scope)
            description = "Get the status and files of a generation by its id. This is free."
        else:
            validator, description = Validator(list_models.SCHEMA), list_models.DESCRIPTION
            action = lambda use: list_models.list_models(  # noqa: E731
                session, validator.read(use.call["args"]), options.models
            )
        return SumeTool.of(action, options, validator, name=name, description=description)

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
    paid, cap = PaidMethod(method), generation_spend_cap_usd
    options = Options(
        paid.session, cap, wait, wait_timeout, approve_above_usd, on_reword, models, budgets, tags
    )
    tool = PaidTool(paid, _name(name, paid.name), options, fixed, allow_unpriced)
    return _paid_tool(tool, description)


def _paid_tool(tool: PaidTool, description: str | None = None) -> BaseTool:
    description = description or f"{method_description(tool.method.name)} This costs money."
    fields = {"name": tool.name, "description": description, "paid": tool}
    return SumeTool.of(partial(generate, tool), tool.options, tool.validator, **fields)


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


def approval_session(tools: Iterable[BaseTool], config: RunnableConfig) -> Session | None:
    """Return a session that can ask for approvals, or `None` if no call can need one."""
    parents, all_options = Place(config).parents, (t.options for t in paid_tools(tools).values())
    return next((o.session for o in all_options if o.approval_threshold(parents) is not None), None)


def pass_down(tools: Iterable[BaseTool], state: object, config: RunnableConfig) -> None:
    """Give the options of the first of our tools to the subagents that the other tools call."""
    found = ((tool.options, state) for tool in tools if isinstance(tool, SumeTool))
    Place(config).task.passed_down = next(found, None)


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
    ) -> Iterator[tuple[Session | None, Flow[object]]]:
        tools = self.tools_by_name.values()
        context = GraphContext.of(state, config, paid_tools(tools), calls, messages_key)
        approver, errors = Approver(context, config), dict[int, SumeError]()
        Place(config).task.memory |= {"approver": approver, "errors": errors}
        pass_down(tools, state, config)
        yield approval_session(tools, config), approver.ask_first(context.positions_of(calls))
        # A model that is told "it failed" rewords the request, which can be a second purchase.
        for error in errors.values():
            raise error
