"""The tools, the state and the approvals, for `langchain.agents.create_agent`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, NotRequired

from langchain.agents.middleware.types import AgentMiddleware, AgentState, PrivateStateAttr
from langchain_core.tools import BaseTool
from langgraph.config import get_config
from langgraph.runtime import Runtime

from ..public import public
from ..runtime.call import Usd
from ..transport.flow import Flow
from .approval import Answers, ask, asking_session
from .branch import Branch
from .offer import Cap
from .state import SumeChannels, sume_start_turn
from .tool import ANSWERS_CHANNEL, offers_of
from .tools import sume_tools

if TYPE_CHECKING:
    from sume_client import AsyncSume, Sume


class SumeAgentState(AgentState[Any], SumeChannels):
    #: The answers for the step that is about to run. Private, so that no input can approve.
    sume_approvals: NotRequired[Annotated[Answers, PrivateStateAttr]]


@public("sume_client.langgraph")
class SumeMiddleware(AgentMiddleware[SumeAgentState, Any]):
    """
    Gives an agent the tools of `sume_tools`, whose arguments it takes, and `SumeState`'s channels.

    Pass tools from `sume_tool` as `extra_tools`, so that they share a step's one interrupt. One
    that has the name of a usual tool replaces it.
    """

    state_schema = SumeAgentState

    def __init__(
        self,
        sume: "Sume | AsyncSume",
        *,
        generation_spend_cap_usd: Cap,
        wait: bool = True,
        wait_timeout: float = 1800,
        approve_above_usd: Usd | None = None,
        extra_tools: Sequence[BaseTool] = (),
    ) -> None:
        usual = sume_tools(
            sume,
            generation_spend_cap_usd=generation_spend_cap_usd,
            wait=wait,
            wait_timeout=wait_timeout,
            approve_above_usd=approve_above_usd,
        )
        self.tools = list({tool.name: tool for tool in (*usual, *extra_tools)}.values())
        self._offers = offers_of(self.tools)
        self._session = asking_session(self._offers)

    def before_agent(self, state: SumeAgentState, runtime: Runtime[Any]) -> dict[str, Any]:
        return sume_start_turn(state)

    def after_model(self, state: SumeAgentState, runtime: Runtime[Any]) -> dict[str, Any] | None:
        return self._session.runner.run(self._ask(state)) if self._session else None

    async def aafter_model(
        self, state: SumeAgentState, runtime: Runtime[Any]
    ) -> dict[str, Any] | None:
        return await self._session.async_runner.run(self._ask(state)) if self._session else None

    def _ask(self, state: SumeAgentState) -> Flow[dict[str, Any] | None]:
        """Ask here, because the agent runs each call as a task, with an interrupt of its own."""
        branch = Branch(state, get_config())
        answers = yield from ask(branch, self._offers, branch.open_calls)
        return {ANSWERS_CHANNEL: answers} if answers or branch.get(ANSWERS_CHANNEL) else None
