"""The tools, state, approvals and marks, for `langchain.agents.create_agent`."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, NotRequired

from langchain.agents.middleware.types import (
    AgentMiddleware,
    AgentState,
    ModelRequest,
    ModelResponse,
    OmitFromInput,
    PrivateStateAttr,
    ToolCallRequest,
)
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables.config import run_in_executor
from langchain_core.tools import BaseTool
from langgraph.config import get_config
from langgraph.runtime import Runtime

from ..ledger.budgets import Budget
from ..runtime.call import Usd
from ..runtime.public import public
from ..tools.paid_tool import Cap
from ..tools.records import Generation
from ..transport.flow import Flow, T
from .approval import ANSWERS_CHANNEL, Approver
from .context import GraphContext
from .execute import paid_tools
from .model import InputRecorder, mark, with_labels, with_metadata
from .state import GENERATIONS, SumeInputs, highest, latest, sume_start_turn
from .tools import approval_session, pass_down, sume_tools
from .wait import Parking

if TYPE_CHECKING:
    from sume_client import AsyncSume, Sume


@public("sume_client.langgraph")
class SumeAgentState(AgentState[Any], SumeInputs):
    """The state of an agent that has `SumeMiddleware`: `AgentState` and `SumeState`'s channels."""

    # No input can write these, so a chat page cannot forge a record, a turn or an approval.
    sume_generations: NotRequired[Annotated[list[Generation], OmitFromInput, GENERATIONS]]
    sume_turn: NotRequired[Annotated[str | list[Any] | None, PrivateStateAttr, latest]]
    sume_turn_start: NotRequired[Annotated[dict[str, Any] | None, PrivateStateAttr, latest]]
    sume_next_take: NotRequired[Annotated[int | None, OmitFromInput, highest]]
    #: The approvals for the step that is about to run.
    sume_approvals: NotRequired[Annotated[dict[str, Any], PrivateStateAttr]]


@public("sume_client.langgraph")
class SumeMiddleware(Parking, AgentMiddleware[SumeAgentState, Any]):
    """
    Gives an agent the tools of `sume_tools` and the channels of `SumeState`.

    It takes the arguments of `sume_tools`, and does the work of `sume_model` and `SumeToolNode`.
    Pass tools from `sume_tool` as `extra_tools`, so that one interrupt covers their approvals too.
    An extra tool replaces a standard tool of the same name.
    """

    state_schema = SumeAgentState

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """
        If a subclass overrides only the sync or the async form of a hook, disable the other form.

        Otherwise `invoke` or `ainvoke` would silently skip the override.
        """
        super().__init_subclass__(**kwargs)
        for hook in "wrap_model_call", "wrap_tool_call":
            names = hook, f"a{hook}"
            inherited = [n for n in names if getattr(cls, n) is getattr(SumeMiddleware, n)]
            if len(inherited) == 1:
                setattr(cls, inherited[0], getattr(AgentMiddleware, inherited[0]))

    def __init__(
        self,
        sume: "Sume | AsyncSume",
        *,
        generation_spend_cap_usd: Cap,
        wait: bool | Literal["interrupt"] = True,
        wait_timeout: float = 1800,
        approve_above_usd: Usd | None = None,
        extra_tools: Sequence[BaseTool] = (),
        on_reword: Literal["reuse", "buy"] = "reuse",
        tools: Iterable[str] | None = None,
        models: Iterable[str] | None = None,
        budgets: Iterable[Budget] | Callable[[Any], Iterable[Budget]] | None = None,
        tags: Mapping[str, str] | Callable[[Any], Mapping[str, str]] | None = None,
        result_scope: Literal["workspace", "business_id"] = "business_id",
        fixed: Mapping[str, Any] | None = None,
    ) -> None:
        standard = sume_tools(
            sume,
            generation_spend_cap_usd=generation_spend_cap_usd,
            wait=wait,
            wait_timeout=wait_timeout,
            approve_above_usd=approve_above_usd,
            on_reword=on_reword,
            tools=tools,
            models=models,
            budgets=budgets,
            tags=tags,
            result_scope=result_scope,
            fixed=fixed,
        )
        self.tools = list({tool.name: tool for tool in (*standard, *extra_tools)}.values())
        has_parking_tool = any(tool.options.parks for tool in paid_tools(self.tools).values())
        if has_parking_tool or not isinstance(wait, bool):
            self._park_with(sume._session)

    def before_agent(self, state: SumeAgentState, runtime: Runtime[Any]) -> dict[str, Any]:
        """Start a new turn."""
        return sume_start_turn(state)

    async def abefore_agent(self, state: SumeAgentState, runtime: Runtime[Any]) -> dict[str, Any]:
        """Start a new turn, in a thread because that may read a checkpoint."""
        return await run_in_executor(None, self.before_agent, state, runtime)

    def wrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], ModelResponse[Any]],
    ) -> ModelResponse[Any]:
        """Mark the model's reply."""
        with InputRecorder().listening() as recorder:
            return self._marked(handler(_labelled(request)), request, recorder)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        """Mark the model's reply."""
        with InputRecorder().listening() as recorder:
            return self._marked(await handler(_labelled(request)), request, recorder)

    def after_model(self, state: SumeAgentState, runtime: Runtime[Any]) -> dict[str, Any] | None:
        """Ask for the step's approvals."""
        session = approval_session(self.tools, get_config())
        return session.runner.run(self._ask(state)) if session else None

    async def aafter_model(
        self, state: SumeAgentState, runtime: Runtime[Any]
    ) -> dict[str, Any] | None:
        """Ask for the step's approvals."""
        session = approval_session(self.tools, get_config())
        return await session.async_runner.run(self._ask(state)) if session else None

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], T]
    ) -> T:
        """Pass the budgets, tags and approval threshold on to a subagent."""
        pass_down(self.tools, request.state, request.runtime.config)
        return handler(request)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[T]]
    ) -> T:
        """Pass the budgets, tags and approval threshold on to a subagent."""
        pass_down(self.tools, request.state, request.runtime.config)
        return await handler(request)

    def _marked(
        self, response: ModelResponse[Any], request: ModelRequest[Any], recorder: InputRecorder
    ) -> ModelResponse[Any]:
        looping = {t.name for t in request.tools if isinstance(t, BaseTool) and not t.return_direct}

        def marked(message: BaseMessage) -> BaseMessage:
            if not isinstance(message, AIMessage):
                return message
            model_input = recorder.input_of(message)
            return with_metadata(message, mark(message, model_input, get_config(), looping))

        return replace(response, result=[*map(marked, response.result)])

    def _ask(self, state: SumeAgentState) -> Flow[dict[str, Any] | None]:
        """Ask once for the whole step. Later, each call is a task with its own interrupt."""
        context = GraphContext.of(state, get_config(), paid_tools(self.tools), key="messages")
        answers = yield from Approver(context, get_config()).ask_first(context.unanswered)
        return {ANSWERS_CHANNEL: answers} if answers or state.get(ANSWERS_CHANNEL) else None


def _labelled(request: ModelRequest[Any]) -> ModelRequest[Any]:
    return request.override(messages=with_labels(request.messages, get_config()))
