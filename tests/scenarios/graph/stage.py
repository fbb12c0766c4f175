"""A checkpointed graph around one contender, and what applications do to such a graph."""

import asyncio
import inspect
import itertools
import multiprocessing
import sqlite3
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from langchain_core.messages import HumanMessage, ToolMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Command

import sume_client
from sume_client import PermissionDeniedError
from sume_client.overrides.demo.model import ScriptedModel, one_run_a_turn
from tests.scenarios.graph import graphs
from tests.scenarios.graph.contenders import CONTENDERS
from tests.scenarios.graph.models import RewordingScript
from tests.support.awaited import Loop

# Real processes, forked from a server process that has already done the slow imports.
PROCESSES = multiprocessing.get_context("forkserver")
_SLOW = ["langchain.agents", "httpcore", "anyio._backends._asyncio", "psycopg", "redis", "requests"]
# The server imports from the current folder, which may hold another client than the one tested.
if Path(sume_client.__file__).parents[1] == Path.cwd():
    _SLOW += ["tests.scenarios.graph.scenarios", "tests.scenarios.graph.replays"]
PROCESSES.set_forkserver_preload(_SLOW)
# It is faster, and a write still survives the death of its process.
_NO_FSYNC = "PRAGMA synchronous = OFF"


@dataclass(frozen=True)
class Setup:
    """Everything that another process needs to build the same stage."""

    contender: str
    #: A hand-built graph on `SumeState` ("node") or `MessagesState` ("messages"), or "agent".
    way: str
    is_async: bool
    base_url: str
    api_key: str
    folder: str
    ledger: str
    #: A PostgreSQL URL for the checkpoints. By default they are in SQLite.
    postgres: str | None = None
    budget_usd: int | None = None
    approve_above_usd: int | None = None
    wait_timeout: float = 1800
    on_reword: str | None = None
    #: Whether a hand-built graph wraps its model in `sume_model`.
    wraps_model: bool = True
    #: Whether the model is a `RewordingScript`. The next two fields are its arguments.
    rewords: bool = False
    reads_made_from: bool = True
    seed: int = 0


class Stage(ExitStack):
    def __init__(self, setup):
        super().__init__()
        self.setup = setup
        self.cap = 2
        #: More options for our tools. Call `reopen` after changing them.
        self.options = {}
        self.script = one_run_a_turn
        if setup.rewords:
            self.script = RewordingScript(reads_made_from=setup.reads_made_from, seed=setup.seed)
        self._worker_seeds = itertools.count(setup.seed + 1)
        #: The content of every tool message that a run has ended with.
        self.told = []

    def __enter__(self):
        self._loop = self.enter_context(Loop()) if self.setup.is_async else None
        self.saver = self._async_saver() if self._loop else self._sync_saver()
        self.model = ScriptedModel(script=lambda messages: self.script(messages))
        self.reopen()
        return self

    def reopen(self):
        """Make a new client, new tools and a new graph, as a deploy does."""
        self.contender = CONTENDERS[self.setup.contender](self)
        self.graph = self.agent(self.saver)

    def on_exit(self, close):
        self.callback(lambda: self.done(close()))

    def agent(self, saver=None, **options):
        """Build the loop of model and tools. `options` are the fields of `graphs.Extras`."""
        build = graphs.agent if self.setup.way == "agent" else graphs.hand_built
        return build(self, saver, graphs.Extras(**options))

    def builder(self):
        return graphs.builder(self.setup.way)

    def run(self, update, config=None, *, durability="sync", **options):
        invoke = self.graph.ainvoke if self._loop else self.graph.invoke
        state = self.done(invoke(update, config or thread(), durability=durability, **options))
        self.told += [m.text for m in state["messages"] if isinstance(m, ToolMessage)]
        return state

    def stream(self, update, config=None, **options):
        """Run the graph, and return the list of what it streamed."""

        async def collect():
            return [item async for item in self.graph.astream(*arguments, **options)]

        arguments = (update, config or thread())
        return self.done(collect()) if self._loop else [*self.graph.stream(*arguments, **options)]

    def stop(self, fake, update, config=None):
        """Stop a run while its job is running. The job then ends, and the ledger learns that."""

        async def cancel():
            run = asyncio.create_task(
                self.graph.ainvoke(update, config or thread(), durability="sync")
            )
            fake.faults.call(
                lambda request: run.get_loop().call_soon_threadsafe(run.cancel), on="poll"
            )
            with suppress(asyncio.CancelledError):
                await run

        if self._loop:
            fake.hold()
            self.done(cancel())
            fake.release()
        else:  # A sync run cannot be cancelled, so it ends with an error at its first poll.
            fake.faults.html(403, on="poll")
            with suppress(PermissionDeniedError):
                self.run(update, config)
        assert self.done(self.contender.client.ledger.reconcile()).settled

    def results_for_open_calls(self):
        """Providers refuse a call that has no result, so applications add one."""
        messages = self.graph.get_state(thread()).values["messages"]
        calls = {call["id"] for message in messages for call in getattr(message, "tool_calls", [])}
        closed = {message.tool_call_id for message in messages if isinstance(message, ToolMessage)}
        return [ToolMessage("Cancelled.", tool_call_id=id_) for id_ in calls - closed]

    def ask(self, text, thread_id="order-1"):
        return self.run(request(text), thread(thread_id))

    def resume(self, answer):
        return self.run(Command(resume=answer))

    def before(self, node, visit=1):
        """Return the checkpoint from which `node` ran for the first time, or the `visit`th."""
        return [s for s in self.graph.get_state_history(thread()) if node in s.next][-visit]

    def run_changed(self, checkpoint, update):
        """Fork at `checkpoint` with `update` applied to the state."""
        return self.run(None, self.graph.update_state(checkpoint.config, update))

    def replay(self, node):
        return self.run(None, self.before(node).config)

    def fork(self, **arguments):
        """Continue from before the tools, with the model's call edited."""
        checkpoint = self.before("tools")
        message = checkpoint.values["messages"][-1]
        calls = [{**call, "args": arguments} for call in message.tool_calls]
        edited = message.model_copy(update={"tool_calls": calls})
        return self.run_changed(checkpoint, {"messages": [edited]})

    def forget_thread(self):
        self.done(
            (self.saver.adelete_thread if self._loop else self.saver.delete_thread)("order-1")
        )

    def spawn(self, work, *arguments):
        """Start `work(stage, *arguments)` in a new process, on a stage like this one."""
        setup = replace(self.setup, seed=next(self._worker_seeds))
        process = PROCESSES.Process(target=_work_on, args=(setup, work, arguments))
        process.start()
        self.callback(process.kill)
        return process

    def slow_down_checkpoints(self, seconds):
        """Make every write of the checkpointer start `seconds` late."""

        def delayed(write):
            def late(*arguments, **options):
                time.sleep(seconds)
                return write(*arguments, **options)

            async def async_late(*arguments, **options):
                await asyncio.sleep(seconds)
                return await write(*arguments, **options)

            return async_late if self._loop else late

        for name in ("aput", "aput_writes") if self._loop else ("put", "put_writes"):
            setattr(self.saver, name, delayed(getattr(self.saver, name)))

    def done(self, result):
        return self._loop.run(result) if inspect.isawaitable(result) else result

    def _sync_saver(self):
        if self.setup.postgres:
            from langgraph.checkpoint.postgres import PostgresSaver

            saver = self.enter_context(PostgresSaver.from_conn_string(self.setup.postgres))
        else:
            connection = sqlite3.connect(self._checkpoints, timeout=60, check_same_thread=False)
            connection.execute(_NO_FSYNC)
            saver = SqliteSaver(self.enter_context(closing(connection)))
        saver.setup()
        return saver

    def _async_saver(self):
        if self.setup.postgres:
            from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

            opening = AsyncPostgresSaver.from_conn_string(self.setup.postgres)
        else:
            opening = AsyncSqliteSaver.from_conn_string(self._checkpoints)
        saver = self.done(opening.__aenter__())
        self.on_exit(lambda: opening.__aexit__(None, None, None))
        if not self.setup.postgres:
            self.done(saver.conn.execute("PRAGMA busy_timeout = 60000"))
            self.done(saver.conn.execute(_NO_FSYNC))
        self.done(saver.setup())
        return saver

    @property
    def _checkpoints(self):
        return f"{self.setup.folder}/checkpoints.db"


def thread(thread_id="order-1", **more):
    return {"configurable": {"thread_id": thread_id, **more}}


def request(text, **fields):
    return {"messages": [HumanMessage(text, **fields)]}


def ended_well(*processes):
    for process in processes:
        process.join(120)
    if failed := [process.exitcode for process in processes if process.exitcode != 0]:
        raise ChildProcessError(f"Workers ended with {failed}")


def _work_on(setup, work, arguments):
    with Stage(setup) as stage:
        work(stage, *arguments)
