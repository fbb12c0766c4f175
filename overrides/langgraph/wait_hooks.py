"""The wait node as hooks. `SumeMiddleware` gets them only if a tool has `wait="interrupt"`."""

# No postponed annotations here: LangGraph injects `runtime` by its annotation.

from functools import cache
from typing import Any

from langchain.agents.middleware.types import AgentMiddleware
from langgraph.runtime import Runtime

from ..errors import InputError
from ..session import Session
from .wait import wait_for_jobs


class WaitHooks(AgentMiddleware[Any, Any]):
    _wait_session: Session

    def before_model(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any] | None:
        """Park the agent until its jobs have ended."""
        session = self._wait_session
        return session.runner.run(wait_for_jobs(session, state, "messages"))

    async def abefore_model(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any] | None:
        """Park the agent until its jobs have ended."""
        session = self._wait_session
        return await session.async_runner.run(wait_for_jobs(session, state, "messages"))


def add_wait_node(middleware: AgentMiddleware[Any, Any], session: Session) -> None:
    """
    Give this one middleware the `WaitHooks`, by changing its class to a subclass that has them.

    `create_agent` adds a node for each hook that a middleware's class defines. If `SumeMiddleware`
    defined these, agents that never park would get an extra node and an extra step too.
    """
    kind: type = type(middleware)
    middleware.__class__ = _with_wait_hooks(kind)
    vars(middleware)["_wait_session"] = session


@cache
def _with_wait_hooks(kind: type[Any]) -> type[Any]:
    if issubclass(kind, WaitHooks):
        return kind
    for hook in ("before_model", "abefore_model"):
        if getattr(kind, hook) is not getattr(AgentMiddleware, hook):
            raise InputError(
                f'wait="interrupt" needs the {hook} hook, which {kind.__name__} overrides. '
                "Move that hook to a middleware of its own."
            )
    return type(kind.__name__, (kind, WaitHooks), {"__module__": kind.__module__})
