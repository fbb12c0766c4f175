"""A `ToolNode` that asks for a step's approvals at once, and never hides an unknown outcome."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.runnables import RunnableConfig

from ..runtime.public import public
from ..tools.approval import Answers, ask
from ..transport.flow import Flow
from ._compat import StepInput, WrappedToolNode
from .callbacks import listening
from .context import GraphContext
from .tool import SharedStep, approval_session, paid_tools, result_marker


@public("sume_client.langgraph")
class SumeToolNode(WrappedToolNode):
    """
    A replacement for `ToolNode`, with the same arguments. It runs Sume's tools and any others.

    It asks for all of a step's approvals in one interrupt, before any tool runs. If one of Sume's
    tools has an error that the model cannot fix, it is raised whatever `handle_tool_errors` says.
    """

    def _run_step(
        self, step: StepInput, config: RunnableConfig, run_tools: Callable[[RunnableConfig], Any]
    ) -> Any:
        with self._running(step, config) as (context, shared):
            if session := approval_session(paid_tools(self.tools_by_name.values())):
                shared.answers = session.runner.run(self._ask(step, context, shared))
            return run_tools(shared.added_to(config))

    async def _arun_step(
        self,
        step: StepInput,
        config: RunnableConfig,
        run_tools: Callable[[RunnableConfig], Awaitable[Any]],
    ) -> Any:
        with self._running(step, config) as (context, shared):
            if session := approval_session(paid_tools(self.tools_by_name.values())):
                shared.answers = await session.async_runner.run(self._ask(step, context, shared))
            return await run_tools(shared.added_to(config))

    @contextmanager
    def _running(
        self, step: StepInput, config: RunnableConfig
    ) -> Iterator[tuple[GraphContext, SharedStep]]:
        context = GraphContext(step.state, config, step.calls, step.messages_key)
        shared = SharedStep.of(config)
        shared.messages_key = step.messages_key
        with listening(result_marker(context, self.tools_by_name.values())):
            yield context, shared
        # A model that is told "it failed" rewords the request, which can be a second purchase.
        for error in shared.errors.values():
            raise error

    def _ask(self, step: StepInput, context: GraphContext, shared: SharedStep) -> Flow[Answers]:
        tools = paid_tools(self.tools_by_name.values())
        return ask(context, shared.approver, tools, context.positions_of(step.calls))
