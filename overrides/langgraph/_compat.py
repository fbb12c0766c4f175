"""
The only module that uses private parts of LangGraph and LangChain.

If a part that protects money is missing, this raises before anything is bought.
"""

# No postponed annotations here: LangGraph injects `config` and `runtime` by their annotations.

import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from datetime import datetime
from importlib.metadata import version
from typing import Any, NamedTuple, NoReturn
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, ToolCall
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import set_config_context, var_child_runnable_config
from langchain_core.tools import StructuredTool
from langchain_core.tracers.context import register_configure_hook
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.runtime import Runtime
from langgraph.types import Command, interrupt

from ..errors import SumeError
from ..session import Session
from ..transport.flow import Flow

_GAVE_UP = re.compile(r"Model call (failed after|limits exceeded)|('.+' t|T)ool call limit reached")


@dataclass(eq=False)
class Run:
    """A graph, node, tool or other Runnable that is running in this process."""

    parent: "Run | None" = None
    input: Any = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    #: The config of the code that started it.
    caller: RunnableConfig | None = None
    #: Its tool call's id, or else the lowest number that no earlier child of its parent has.
    name: str | int = 0
    children: set[str | int] = field(default_factory=set)
    has_failed: bool = False
    #: For a graph: the input and the step of its first task.
    opening: Any = None
    first_step: int = 0
    #: What the code inside it shares.
    memory: dict[object, Any] = field(default_factory=dict)
    #: For a task that runs tools beside ours: what the graphs that they call inherit.
    passed_down: Any = None

    @property
    def namespace(self) -> str:
        """Names the task that it is in. It is empty outside any task."""
        return str(self.metadata.get("langgraph_checkpoint_ns", ""))

    @property
    def is_task(self) -> bool:
        return self.parent is not None and self.namespace != self.parent.namespace

    @property
    def is_sound(self) -> bool:
        return not any(run.has_failed for run in self.lineage())

    def lineage(self) -> list["Run"]:
        return [*self.parent.lineage(), self] if self.parent else [self]


class _Watcher(BaseCallbackHandler):
    """A subagent's config does not show who called it, or with what input. Callbacks do."""

    run_inline = ignore_llm = ignore_chat_model = ignore_retriever = ignore_custom_event = True

    def __init__(self) -> None:
        self.runs: dict[UUID | None, Run] = {}

    def on_chain_start(self, serialized: Any, input: Any, /, *, run_id: UUID, **more: Any) -> None:  # type: ignore[override]
        parent = self.runs.get(more.get("parent_run_id"))
        metadata = more.get("metadata") or {}
        run = self.runs[run_id] = Run(parent, input, metadata, var_child_runnable_config.get())
        if parent and not run.is_task:
            unused = (number for number in itertools.count() if number not in parent.children)
            run.name = more.get("tool_call_id") or next(unused)
            parent.children.add(run.name)
        elif parent and parent.opening is None and metadata.get("langgraph_node") != "__start__":
            parent.opening, parent.first_step = input, metadata.get("langgraph_step", 0)

    def on_chain_end(self, output: Any, /, *, run_id: UUID, **more: Any) -> None:  # type: ignore[override]
        if run := self.runs.pop(run_id, None):
            messages = output.get("messages") if isinstance(output, dict) else None
            if isinstance(messages, list) and any(map(has_given_up, messages[-1:])):
                run.has_failed = True  # Like a subagent that raises, it has handed nothing over.

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **more: Any) -> None:
        # An interrupt, or a hand-over to the parent graph, travels as an exception too.
        if (run := self.runs.pop(run_id, None)) and not isinstance(error, GraphBubbleUp):
            run.has_failed = True
            if run.parent:  # Its retry gets the same name.
                run.parent.children.discard(run.name)

    on_tool_start, on_tool_end, on_tool_error = on_chain_start, on_chain_end, on_chain_error  # type: ignore[assignment]


_WATCHER = _Watcher()
register_configure_hook(ContextVar("sume_watcher", default=_WATCHER), inheritable=True)


class Place:
    """Where some code runs: in which run of the outermost graph, and inside which tasks."""

    def __init__(self, config: RunnableConfig) -> None:
        run = _WATCHER.runs.get(getattr(config.get("callbacks"), "parent_run_id", None))
        if run is None or not any(each.is_task for each in run.lineage()):
            run = Run(Run(), metadata=config.get("metadata", {}))
        self.run, lineage = run, run.lineage()
        tasks = [i for i, each in enumerate(lineage) if each.is_task] or [1]
        self.root, self.task = lineage[tasks[0] - 1], lineage[tasks[-1]]
        #: The step of the outermost graph.
        self.step: int = lineage[tasks[0]].metadata.get("langgraph_step", 0)
        #: For each task around the innermost, from the outside in: its config, and its tool calls.
        self.callers = [
            (lineage[j - 1].caller or {}, [r.name for r in lineage[i:j] if isinstance(r.name, str)])
            for i, j in itertools.pairwise(tasks)
        ]
        #: Whether a `Send` gave the task one tool call, as an agent does, or a state of its own.
        given, is_sent = self.task.input, send_index(config) is not None
        is_call = "tool_call" in given if isinstance(given, dict) else isinstance(given, list)
        self.is_sent_call, self.is_sent_state = is_sent and is_call, is_sent and not is_call
        #: Whether other tasks may be working on the same request.
        self.has_neighbours = bool(self.callers) or self.is_sent_state
        self.parents = [run.passed_down for run in lineage[: tasks[-1]] if run.passed_down]
        self.outermost = self.callers[0][0] if self.callers else config
        checkpoints = config.get("configurable", {}).get("checkpoint_map") or {}
        #: As in `tools.records.Entry`. It ends with the innermost task and its checkpoint.
        self.path: list[str] = []
        for each in lineage[tasks[0] : tasks[-1] + 1]:
            graph, _, task = each.namespace.rpartition("|")
            self.path += [f"@{checkpoints.get(graph)}", task] if each.is_task else [f"#{each.name}"]

    @property
    def is_new_input(self) -> bool:
        """`False` for a resume or a replay."""
        return not isinstance(self.root.input, Command | None)


def has_given_up(message: object) -> bool:
    """Whether it is the notice with which LangChain's middleware ends an unfinished turn."""
    return isinstance(message, BaseMessage) and bool(_GAVE_UP.match(message.text))


def read_channel(config: RunnableConfig, name: str) -> Any:
    """Read the state of the graph whose task has `config`. `None` if it has no such channel."""
    with suppress(KeyError):
        return config["configurable"]["__pregel_read"]([name], False).get(name)


def earlier_checkpoints(place: Place) -> Iterator[CheckpointTuple]:
    """Yield the saved checkpoints of the outermost graph's branch, newest first. It blocks."""
    given = place.outermost.get("configurable", {})
    thread = {"thread_id": given.get("thread_id"), "checkpoint_ns": ""}
    start = {"checkpoint_id": place.root.metadata.get("checkpoint_id")}
    saver, config = given.get("__pregel_checkpointer"), {"configurable": thread | start}
    with suppress(NotImplementedError):  # An async checkpointer may have no sync methods.
        while saver and config and (saved := saver.get_tuple(config)):
            yield saved
            config = saved.parent_config


def was_queued_before(config: RunnableConfig, saved: CheckpointTuple) -> bool:
    """Whether Agent Server received this run's request before that checkpoint was saved."""
    received = config.get("configurable", {}).get("__request_start_time_ms__")
    saved_at = datetime.fromisoformat(saved.checkpoint["ts"]).timestamp()
    return isinstance(received, int | float) and received / 1000 < saved_at


def has_next_task(saved: CheckpointTuple) -> bool:
    values = saved.checkpoint["channel_values"]
    return bool(values.get("__pregel_tasks")) or any(n.startswith("branch:to:") for n in values)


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
    # LangGraph still shows the waiting value after an `interrupt` has taken it. If a task pauses
    # again, the checkpoint keeps the value, so `invoke(None)` would pass it on as a new answer.
    is_taken = any(value is waiting for value in assigned)
    inputs = (run.input for run in Place(config).run.lineage())
    if is_taken or not any(isinstance(i, Command) and i.resume == waiting for i in inputs):
        return ResumeValues(assigned, None)
    return ResumeValues(assigned, waiting)


def drop_old_resume_value(config: RunnableConfig) -> None:
    """Keep the next `interrupt` from returning a value that has already answered a question."""
    if is_graph_task(config) and resume_values(config).waiting is None:
        config["configurable"]["__pregel_scratchpad"].get_null_resume(True)


def pause(config: RunnableConfig, value: object) -> NoReturn:
    """Interrupt the task, and leave its answers for whichever `interrupt` they are meant for."""
    configurable = config["configurable"]
    apart = replace(
        configurable["__pregel_scratchpad"],
        interrupt_counter=itertools.count().__next__,
        get_null_resume=lambda consume=False: None,
    )
    configurable = {**configurable, "__pregel_scratchpad": apart}
    with set_config_context({**config, "configurable": configurable}) as context:
        while True:  # It first returns each answer that the task already has.
            context.run(interrupt, value)


def answered_interrupts(config: RunnableConfig, answer: object) -> list[Any]:
    """Return what the person was shown, if this run brings `answer` to it. It blocks."""
    place = Place(config)
    resumes = [run.input.resume for run in place.run.lineage() if isinstance(run.input, Command)]
    saved = next(earlier_checkpoints(place), None) if resumes else None
    writes = (saved and saved.pending_writes) or ()
    return [
        each.value
        for _, channel, interrupts in writes
        for each in (interrupts if channel == "__interrupt__" else ())
        if any(answer == (r.get(each.id, r) if isinstance(r, dict) else r) for r in resumes)
    ]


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


class WrappedToolNode(ToolNode):
    """A `ToolNode` whose subclass runs code around each step, and can run a flow before it."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("_func", "_afunc", "_parse_input", "_extract_state"):
            if not hasattr(ToolNode, name):
                raise _unsupported(f"ToolNode.{name}")

    def _around(
        self, state: Any, config: RunnableConfig, calls: list[ToolCall], messages_key: str
    ) -> AbstractContextManager[tuple[Session | None, Flow[object]]]:
        raise NotImplementedError

    def _func(self, input: Any, config: RunnableConfig, runtime: Runtime) -> Any:
        state, (calls, _) = self._extract_state(input, config), self._parse_input(input)
        with self._around(state, config, calls, self._messages_key) as (session, first):
            if session:
                session.runner.run(first)
            return super()._func(input, config, runtime)

    async def _afunc(self, input: Any, config: RunnableConfig, runtime: Runtime) -> Any:
        state, (calls, _) = self._extract_state(input, config), self._parse_input(input)
        with self._around(state, config, calls, self._messages_key) as (session, first):
            if session:
                await session.async_runner.run(first)
            return await super()._afunc(input, config, runtime)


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
