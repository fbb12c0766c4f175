"""A checkpointed graph around one contender, and the things that hosts do to such a graph."""

import inspect
import multiprocessing
import sqlite3
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.messages import HumanMessage, ToolMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import Command, RetryPolicy

import sume_client
from sume_client.langgraph import SumeState, sume_start_turn
from sume_client.overrides.demo.model import ScriptedModel, one_run_a_turn
from tests.scenarios.graph.contenders import CONTENDERS
from tests.support.awaited import Loop

# Real processes, forked from one that has paid for the slow imports.
PROCESSES = multiprocessing.get_context("forkserver")
_SLOW = ["langchain.agents", "httpcore", "anyio._backends._asyncio", "psycopg", "redis", "requests"]
# That one imports from the current folder, where there may be another client than the one tested.
if Path(sume_client.__file__).parents[1] == Path.cwd():
    _SLOW.append("tests.scenarios.graph.scenarios")
PROCESSES.set_forkserver_preload(_SLOW)


@dataclass(frozen=True)
class Setup:
    """All that another process needs to build the same stage."""

    contender: str
    #: "node" (on `SumeState`), "messages" (the node on `MessagesState`) or "agent".
    way: str
    is_async: bool
    base_url: str
    api_key: str
    folder: str
    ledger: str
    #: A PostgreSQL URL, else the checkpoints are in SQLite.
    postgres: str | None = None
    budget_usd: int | None = None
    approve_above_usd: int | None = None


class Stage(ExitStack):
    def __init__(self, setup):
        super().__init__()
        self.setup = setup
        self.cap = 2
        self.script = one_run_a_turn
        #: The content of every tool message that a run has ended with.
        self.told = []

    def __enter__(self):
        self._loop = self.enter_context(Loop()) if self.setup.is_async else None
        self.saver = self._async_saver() if self._loop else self._sync_saver()
        self.contender = CONTENDERS[self.setup.contender](self)
        self.model = ScriptedModel(script=lambda messages: self.script(messages))
        self.graph = self.agent(self.saver)
        return self

    def on_exit(self, close):
        self.callback(lambda: self._done(close()))

    def agent(self, saver=None, *, tools=(), retry=False, before_model=None):
        """The model and the tools in a loop. `before_model` is a middleware."""
        if self.setup.way == "agent":
            retries = ToolRetryMiddleware(initial_delay=0, on_failure="error")
            middleware = [m for m in (retry and retries, before_model) if m]
            options = self.contender.agent_options(list(tools), middleware)
            return create_agent(self.model, checkpointer=saver, **options)
        builder = self.builder()
        builder.add_node("model", lambda state: {"messages": self.model.invoke(state["messages"])})
        policy = RetryPolicy(initial_interval=0, jitter=False) if retry else None
        builder.add_node("tools", self.contender.node(tools), retry_policy=policy)
        builder.add_conditional_edges("model", tools_condition)
        entry = "model"
        if before_model:
            entry = "before"
            builder.add_node(entry, lambda state: before_model.before_model(state, None))
            builder.add_edge(entry, "model")
        return builder.add_edge("start", entry).add_edge("tools", entry).compile(saver)

    def builder(self):
        """A graph with its entry node, "start"."""
        is_plain = self.setup.way == "messages"
        builder = StateGraph(MessagesState if is_plain else SumeState)
        builder.add_node("start", (lambda state: None) if is_plain else sume_start_turn)
        return builder.add_edge(START, "start")

    def run(self, update, config=None, **options):
        invoke = self.graph.ainvoke if self._loop else self.graph.invoke
        state = self._done(invoke(update, config or thread(), durability="sync", **options))
        self.told += [m.text for m in state["messages"] if isinstance(m, ToolMessage)]
        return state

    def ask(self, text, thread_id="order-1"):
        return self.run({"messages": [HumanMessage(text)]}, thread(thread_id))

    def resume(self, answer):
        return self.run(Command(resume=answer))

    def before(self, node):
        """The first checkpoint from which `node` runs next."""
        return [s for s in self.graph.get_state_history(thread()) if node in s.next][-1]

    def replay(self, node):
        return self.run(None, self.before(node).config)

    def fork(self, **arguments):
        """Go on from before the tools, with the model's call edited."""
        checkpoint = self.before("tools")
        message = checkpoint.values["messages"][-1]
        calls = [{**call, "args": arguments} for call in message.tool_calls]
        edited = message.model_copy(update={"tool_calls": calls})
        return self.run(None, self.graph.update_state(checkpoint.config, {"messages": [edited]}))

    def spawn(self, work, *arguments):
        """Start `work(stage, *arguments)` in a new process, on a stage like this one."""
        process = PROCESSES.Process(target=_work_on, args=(self.setup, work, arguments))
        process.start()
        self.callback(process.kill)
        return process

    def _done(self, result):
        return self._loop.run(result) if inspect.isawaitable(result) else result

    def _sync_saver(self):
        if self.setup.postgres:
            from langgraph.checkpoint.postgres import PostgresSaver

            saver = self.enter_context(PostgresSaver.from_conn_string(self.setup.postgres))
        else:
            connection = sqlite3.connect(self._checkpoints, timeout=60, check_same_thread=False)
            saver = SqliteSaver(self.enter_context(closing(connection)))
        saver.setup()
        return saver

    def _async_saver(self):
        if self.setup.postgres:
            from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

            opening = AsyncPostgresSaver.from_conn_string(self.setup.postgres)
        else:
            opening = AsyncSqliteSaver.from_conn_string(self._checkpoints)
        saver = self._done(opening.__aenter__())
        self.on_exit(lambda: opening.__aexit__(None, None, None))
        if not self.setup.postgres:
            self._done(saver.conn.execute("PRAGMA busy_timeout = 60000"))
        self._done(saver.setup())
        return saver

    @property
    def _checkpoints(self):
        return f"{self.setup.folder}/checkpoints.db"


def thread(thread_id="order-1"):
    return {"configurable": {"thread_id": thread_id}}


def _work_on(setup, work, arguments):
    with Stage(setup) as stage:
        work(stage, *arguments)
