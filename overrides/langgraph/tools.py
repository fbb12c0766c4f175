"""`sume_tools` and `sume_tool`: paid methods as tools for a model."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal

from langchain_core.tools import BaseTool

from ..client.base import BaseClient
from ..client.paid_method import PaidMethod
from ..errors import InputError
from ..ledger.budgets import Budget, read_budgets
from ..runtime.call import Usd
from ..runtime.public import public
from ..tools import list_models
from ..tools.execute import generate, get_result, show_models
from ..tools.paid_tool import Cap, PaidTool, fixable_fields, read_choice, read_fixed, read_waiting
from ..tools.schema import GET_RESULT_SCHEMA, has_allowed_model, method_description, read_models
from ..tools.validation import Validator
from .tool import make_tool

if TYPE_CHECKING:
    from sume_client import AsyncSume, Sume

#: The method behind each standard paid tool.
_METHODS = {
    "sume_agent_completion": "agent.completions.create",
    "sume_generate_image": "image_router.generate",
    "sume_generate_video": "video_router.generate",
}
_GET_RESULT = "sume_get_result"
_ALL_TOOLS = (*_METHODS, _GET_RESULT, list_models.NAME)
#: The longest tool name that model providers accept.
_MAX_NAME_LENGTH = 64


@public("sume_client.langgraph")
def sume_tools(
    sume: Sume | AsyncSume,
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
    result_scope: Literal["workspace", "business_id"] = "workspace",
    fixed: Mapping[str, Any] | None = None,
) -> list[BaseTool]:
    """
    Return the standard tools. `sume_tool` describes the arguments that are not listed here.

    Args:
        tools: The names of the tools to make. The default is `sume_agent_completion`,
            `sume_generate_image`, `sume_generate_video` and `sume_get_result`, without a tool that
            runs none of `models`. You can also name `sume_list_models`.
        result_scope: What `sume_get_result` may fetch: any job in the `"workspace"`, or only those
            of the current `"business_id"`.
        fixed: Arguments that you set and the model does not see. Each goes to the tools that have
            a field of that name.
    """
    if not isinstance(sume, BaseClient):
        raise InputError(f"Pass a Sume or an AsyncSume, not a {type(sume).__name__}.")
    session, models, fixed = sume._session, read_models(models), read_fixed(fixed)
    waiting = read_waiting(wait, wait_timeout)
    scope = read_choice(result_scope, "result_scope", ("workspace", "business_id"))
    budgets = budgets if callable(budgets) else read_budgets(budgets)
    names = _tool_names(tools, models)
    fields = {name: fixable_fields(_METHODS[name]) for name in names if name in _METHODS}
    if unknown := sorted(map(str, fixed.keys() - set().union(*fields.values()))):
        raise InputError(f"No tool has the field {', '.join(unknown)}. Correct fixed=.")

    def make(name: str) -> BaseTool:
        if name == _GET_RESULT:
            description = "Get the status and files of a generation by its id. This is free."
            validator = Validator(GET_RESULT_SCHEMA)
            action = partial(get_result, session, validator, waiting, scope)
            return make_tool(name, description, session, validator, action)
        if name == list_models.NAME:
            validator = Validator(list_models.SCHEMA)
            action = partial(show_models, session, validator, models)
            return make_tool(name, list_models.DESCRIPTION, session, validator, action)
        return sume_tool(
            attrgetter(_METHODS[name])(sume),
            generation_spend_cap_usd=generation_spend_cap_usd,
            wait=wait,
            wait_timeout=wait_timeout,
            approve_above_usd=approve_above_usd,
            on_reword=on_reword,
            models=models,
            budgets=budgets,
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
        approve_above_usd=approve_above_usd,
        allow_unpriced=allow_unpriced,
        on_reword=on_reword,
        fixed=fixed,
        models=models,
        budgets=budgets,
        tags=tags,
    )
    description = description or f"{method_description(paid_method.name)} This costs money."
    action = partial(generate, tool)
    return make_tool(tool.name, description, tool.session, tool.validator, action, tool)


def _tool_names(given: Iterable[str] | None, models: tuple[str, ...] | None) -> list[str]:
    if given is None:
        paid = [name for name, method in _METHODS.items() if has_allowed_model(method, models)]
        return [*paid, _GET_RESULT]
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
