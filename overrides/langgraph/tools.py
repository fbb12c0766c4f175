"""Paid methods as tools for a model."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from langchain_core.tools import BaseTool

from ..client.base import BaseClient
from ..client.paid_method import PaidMethod
from ..errors import InputError
from ..public import public
from ..runtime.call import Usd
from ..transport.settings import read_seconds
from .actions import generate, get_result
from .arguments import describe, object_of
from .offer import Cap, Offer
from .tool import make_tool
from .validation import Validator

if TYPE_CHECKING:
    from sume_client import AsyncSume, Sume

_USUAL = {
    "agent.completions.create": "sume_agent_completion",
    "image_router.generate": "sume_generate_image",
    "video_router.generate": "sume_generate_video",
}
#: What model providers accept.
_LONGEST_NAME = 64


@public("sume_client.langgraph")
def sume_tools(
    sume: Sume | AsyncSume,
    *,
    generation_spend_cap_usd: Cap,
    wait: bool = True,
    wait_timeout: float = 1800,
    approve_above_usd: Usd | None = None,
) -> list[BaseTool]:
    """
    Return `sume_agent_completion`, `sume_generate_image`, `sume_generate_video` and
    `sume_get_result`. The arguments are those of `sume_tool`.
    """
    if not isinstance(sume, BaseClient):
        raise InputError(f"Pass a Sume or an AsyncSume, not a {type(sume).__name__}.")
    paid = [
        sume_tool(
            attrgetter(method)(sume),
            generation_spend_cap_usd=generation_spend_cap_usd,
            wait=wait,
            wait_timeout=wait_timeout,
            approve_above_usd=approve_above_usd,
        )
        for method in _USUAL
    ]
    validator = Validator(object_of({"id": {"type": "string"}}, ["id"]))
    getter = make_tool(
        "sume_get_result",
        "Get the status and files of a generation by its id. This is free.",
        sume._session,
        validator,
        partial(get_result, sume._session, validator, _timeout(wait, wait_timeout) or 0),
    )
    return [*paid, getter]


@public("sume_client.langgraph")
def sume_tool(
    method: Callable[..., Any],
    *,
    generation_spend_cap_usd: Cap,
    wait: bool = True,
    wait_timeout: float = 1800,
    approve_above_usd: Usd | None = None,
    allow_unpriced: bool = False,
    fixed: Mapping[str, Any] | None = None,
    name: str | None = None,
    description: str | None = None,
) -> BaseTool:
    """
    Make a tool of a paid method, such as `sume.video_router.generate`.

    Args:
        generation_spend_cap_usd: The most that one call may cost, or a function of the state
            that returns it. A new cap can be a new run, so it must not depend on what was spent.
        wait: Whether to wait for the files. Otherwise the model gets the id.
        wait_timeout: Seconds after which the model gets the id instead.
        approve_above_usd: A dearer call, or an unpriced one, waits for a yes through `interrupt`.
        allow_unpriced: Buy a call that Sume cannot price, whatever it costs.
        fixed: Arguments that the host sets and the model does not see.
        name: Else one made from the method's.
        description: Else the method's.
    """
    paid = PaidMethod(method)
    offer = Offer(
        paid,
        _name(name, paid.name),
        cap=generation_spend_cap_usd,
        approve_above_usd=approve_above_usd,
        allow_unpriced=allow_unpriced,
        fixed=fixed or {},
    )
    return make_tool(
        offer.name,
        description or f"{describe(paid.name)} This costs money.",
        paid.session,
        offer.validator,
        partial(generate, offer, _timeout(wait, wait_timeout)),
        offer,
    )


def _timeout(wait: bool, wait_timeout: float) -> float | None:
    if not isinstance(wait, bool):
        raise InputError(f"wait must be True or False, not {wait!r}. Seconds go in wait_timeout.")
    return read_seconds(wait_timeout, "wait_timeout", zero=True) if wait else None


def _name(given: str | None, method: str) -> str:
    made = "sume_" + method.removeprefix("sume.").replace(".", "_")
    name = _USUAL.get(method, made) if given is None else given.strip()
    if not re.fullmatch(rf"[A-Za-z0-9_-]{{1,{_LONGEST_NAME}}}", name):
        raise InputError(
            f"Models cannot call a tool named {name!r}. Pass a name= of up to {_LONGEST_NAME} "
            "letters, digits, hyphens and underscores."
        )
    return name
