"""`ToolNode`, with one question for a step's approvals and no way to hide an unknown outcome."""

# No postponed annotations here: LangGraph injects `config` and `runtime` by their annotations.

from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.prebuilt import ToolNode
from langgraph.runtime import Runtime

from ..public import public
from ..transport.flow import Flow
from .approval import Answers, ask, asking_session
from .branch import Branch
from .tool import Handover, offers_of


@public("sume_client.langgraph")
class SumeToolNode(ToolNode):
    """
    A drop-in for `ToolNode`, for Sume's tools and any others.

    It asks for all of a step's approvals in one interrupt, before any tool runs. An error of
    Sume's tools that the model cannot mend is raised whatever `handle_tool_errors` says.
    """

    def _func(self, input: Any, config: RunnableConfig, runtime: Runtime) -> Any:
        handover = Handover.of(config)
        if session := asking_session(offers_of(self.tools_by_name.values())):
            handover.answers = session.runner.run(self._ask(input, config))
        return _checked(super()._func(input, handover.into(config), runtime), handover)

    async def _afunc(self, input: Any, config: RunnableConfig, runtime: Runtime) -> Any:
        handover = Handover.of(config)
        if session := asking_session(offers_of(self.tools_by_name.values())):
            handover.answers = await session.async_runner.run(self._ask(input, config))
        return _checked(await super()._afunc(input, handover.into(config), runtime), handover)

    def _ask(self, input: Any, config: RunnableConfig) -> Flow[Answers]:
        calls, _ = self._parse_input(input)
        branch = Branch(self._extract_state(input, config), config)
        return ask(branch, offers_of(self.tools_by_name.values()), calls)


def _checked(output: Any, handover: Handover) -> Any:
    # Told "it failed", a model would reword the request, and that is a second purchase.
    for error in handover.errors.values():
        raise error
    return output
