"""
The only module that uses private parts of LangGraph and LangChain.

If a part that protects money is missing, this raises before anything is bought.
"""

# No postponed annotations here: LangGraph injects `config` and `runtime` by their annotations.

import inspect
from collections.abc import Awaitable, Callable, Mapping
from importlib.metadata import version
from typing import Any, NamedTuple

from langchain_core.messages import ToolCall
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import StructuredTool
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.runtime import Runtime

from ..errors import SumeError


class ResumeValues(NamedTuple):
    #: The values that `interrupt` returns in this task, in order.
    assigned: list[object]
    #: A value from `Command(resume=...)` that no `interrupt` has taken yet, or `None`.
    waiting: object


def resume_values(config: RunnableConfig) -> ResumeValues:
    if not is_graph_task(config):
        return ResumeValues([], None)
    try:
        scratchpad = config["configurable"]["__pregel_scratchpad"]
        assigned, waiting = list(scratchpad.resume), scratchpad.get_null_resume(False)
    except (KeyError, AttributeError, TypeError) as error:
        raise _unsupported("__pregel_scratchpad") from error
    # LangGraph still shows the waiting value after an `interrupt` has taken it.
    is_taken = any(value is waiting for value in assigned)
    if is_taken or (waiting in assigned and not _came_with_this_run(scratchpad)):
        return ResumeValues(assigned, None)
    return ResumeValues(assigned, waiting)


def drop_old_resume_value(config: RunnableConfig) -> None:
    """Keep the next `interrupt` from returning a value that has already answered a question."""
    if is_graph_task(config) and resume_values(config).waiting is None:
        config["configurable"]["__pregel_scratchpad"].get_null_resume(True)


def _came_with_this_run(scratchpad: Any) -> bool:
    """
    Whether the resume value is from a new `Command(resume=...)`, or left over from an earlier one.

    If a task pauses again, the checkpoint keeps the first value, and `invoke(None)` would pass it
    on as a new answer. A new value is the last pending write. A leftover is loaded before the
    task's own writes.
    """
    try:
        found = inspect.getclosurevars(scratchpad.get_null_resume).nonlocals
        if (write := found["null_resume_write"]) is None:
            return _came_with_this_run(found["parent_scratchpad"])
        return found["pending_writes"][-1] is write
    except (AttributeError, LookupError, TypeError):
        return False  # The question is asked again, and can still be answered by its id.


def is_graph_task(config: RunnableConfig) -> bool:
    return "langgraph_node" in config.get("metadata", {})


def send_index(config: RunnableConfig) -> int | None:
    """Return which of a step's `Send`s started this task. An agent sends one for each call."""
    match config.get("metadata", {}).get("langgraph_path"):
        case ("__pregel_push", int(index), *_):
            return index
    return None


def keeps_channel_history(config: RunnableConfig) -> bool:
    """Whether the checkpointer is known to restore a `DeltaChannel`. A subclass may not."""
    checkpointer = config.get("configurable", {}).get("__pregel_checkpointer")
    return "get_delta_channel_history" in vars(type(checkpointer))


def reviewer_edits(state: Mapping[str, Any]) -> Mapping[str | None, Mapping[str, Any]]:
    """
    Return the calls that `HumanInTheLoopMiddleware` will swap in, by the id of the original.

    Without them a person may be asked twice, but a tool still checks the call that it runs.
    """
    return state.get("hitl_edited_tool_calls") or {}


class StepInput(NamedTuple):
    state: Any
    messages_key: str
    calls: list[ToolCall]


class WrappedToolNode(ToolNode):
    """A `ToolNode` whose subclass runs code before and after each step."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name in ("_func", "_afunc", "_parse_input", "_extract_state", "_messages_key"):
            if not (hasattr(ToolNode, name) or name in vars(self)):
                raise _unsupported(f"ToolNode.{name}")

    def _run_step(
        self, step: StepInput, config: RunnableConfig, run_tools: Callable[[RunnableConfig], Any]
    ) -> Any:
        raise NotImplementedError

    async def _arun_step(
        self,
        step: StepInput,
        config: RunnableConfig,
        run_tools: Callable[[RunnableConfig], Awaitable[Any]],
    ) -> Any:
        raise NotImplementedError

    def _func(self, input: Any, config: RunnableConfig, runtime: Runtime) -> Any:
        run = super()._func
        return self._run_step(self._read(input, config), config, lambda c: run(input, c, runtime))

    async def _afunc(self, input: Any, config: RunnableConfig, runtime: Runtime) -> Any:
        run, step = super()._afunc, self._read(input, config)
        return await self._arun_step(step, config, lambda c: run(input, c, runtime))

    def _read(self, input: Any, config: RunnableConfig) -> StepInput:
        calls, _ = self._parse_input(input)
        return StepInput(self._extract_state(input, config), self._messages_key, calls)


class RawInputTool(StructuredTool):
    """A tool whose function gets `call` and `runtime`, and checks the call's arguments itself."""

    def __init__(self, **fields: Any) -> None:
        if not hasattr(StructuredTool, "_parse_input"):
            raise _unsupported("StructuredTool._parse_input")
        super().__init__(**fields)

    def _parse_input(
        self, tool_input: str | dict[str, Any], tool_call_id: str | None
    ) -> dict[str, Any]:
        """Keep the model's arguments apart, so that none is mistaken for one of LangChain's."""
        arguments: Any = dict(tool_input) if isinstance(tool_input, dict) else tool_input
        injected = arguments.get("runtime") if isinstance(arguments, dict) else None
        runtime = arguments.pop("runtime") if isinstance(injected, ToolRuntime) else None
        call = ToolCall(name=self.name, args=arguments, id=tool_call_id)
        return {"call": call, "runtime": runtime}


def _unsupported(member: str) -> SumeError:
    return SumeError(
        f"sume-typed-client needs {member}, which it cannot find in langgraph "
        f"{version('langgraph')}. Nothing was bought. Upgrade sume-typed-client, or install an "
        "earlier LangGraph."
    )
