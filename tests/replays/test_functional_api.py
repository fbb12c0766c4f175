"""LangGraph's functional API stores what a `@task` returns, and gives it back after a resume."""

import sqlite3
from contextlib import closing

import pytest
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import entrypoint, task
from langgraph.types import Command, interrupt

from sume_client import AsyncReceipt, InputError, Receipt, Result
from tests.support.released import run_released

THREAD = {"configurable": {"thread_id": "order-1"}}
TERMS = {"generation_spend_cap_usd": 2, "business_id": "order-1"}
OUR_TYPES = [("sume_client", name) for name in ("Receipt", "AsyncReceipt", "Result", "Artifact")]


def buy_a_run(sume):
    return sume.agent.completions.create(instruction="A teaser", **TERMS)


def buy_a_job(sume):
    return sume.video_router.generate(model="kling-4", prompt="A teaser", **TERMS)


def workflow(saver, work):
    """Return a workflow that runs `work` as a task, pauses, and then hands its value to a list."""
    values = []

    @task
    def buy():
        return work()

    @entrypoint(saver)
    def order(_):
        values.append(buy().result())
        interrupt("Go on?")

    return order, values


def before_and_after_a_resume(saver, work):
    order, values = workflow(saver, work)
    order.invoke("start", THREAD)
    order.invoke(Command(resume=True), THREAD)
    before, after = values
    assert after is not before
    return before, after


@pytest.fixture
def sume(fake):
    with fake.client() as client:
        yield client


@pytest.fixture
def sqlite_saver(tmp_path):
    with closing(sqlite3.connect(tmp_path / "threads.db", check_same_thread=False)) as connection:
        yield SqliteSaver(connection)


@pytest.fixture(params=["sqlite", "postgres", "strict, with our types allowed"])
def saver(request, sqlite_saver):
    if request.param == "postgres":
        with PostgresSaver.from_conn_string(request.getfixturevalue("postgres").url()) as saver:
            saver.setup()
            yield saver
        return
    if request.param != "sqlite":
        sqlite_saver.serde = JsonPlusSerializer(allowed_msgpack_modules=OUR_TYPES)
    yield sqlite_saver


@pytest.mark.parametrize("buy", [buy_a_run, buy_a_job])
def test_a_receipt_is_restored(buy, saver, sume, fake):
    """It has the same fields, and `sume.resume` waits for it before and after the resume."""
    before, after = before_and_after_a_resume(saver, lambda: buy(sume))
    assert type(after) is Receipt and after.to_dict() == before.to_dict()
    [charge] = fake.charges
    assert [sume.resume(receipt).wait().id for receipt in (before, after)] == [charge.id] * 2


@pytest.mark.parametrize("buy", [buy_a_run, buy_a_job])
def test_a_result_is_restored(buy, saver, sume, fake):
    """It is equal to the first, with its artifacts and its exact cost."""
    before, after = before_and_after_a_resume(saver, lambda: buy(sume).wait())
    assert type(after) is Result and (after, after.raw) == (before, before.raw)
    assert (after.output.url, after.cost_usd) == (before.output.url, fake.charges[0].usd)


@pytest.mark.parametrize("method", ["wait", "cancel"])
def test_a_restored_receipt_says_how_to_get_its_client_back(method, sqlite_saver, sume):
    """A checkpoint cannot hold a client, so the error names `sume.resume`."""
    _, after = before_and_after_a_resume(sqlite_saver, lambda: buy_a_run(sume))
    with pytest.raises(InputError, match=r"sume\.resume\(receipt\)"):
        getattr(after, method)()


def test_a_checkpoint_does_not_hold_the_api_key(sqlite_saver, sume, fake):
    """The receipt is stored without its client."""
    before, _ = before_and_after_a_resume(sqlite_saver, lambda: buy_a_run(sume))
    stored = b"".join(value for [value] in sqlite_saver.conn.execute("SELECT value FROM writes"))
    assert before.id.encode() in stored and fake.api_key.encode() not in stored


@pytest.mark.parametrize("waits", [False, True], ids=["receipt", "result"])
@pytest.mark.parametrize("buy", [buy_a_run, buy_a_job])
def test_strict_msgpack_restores_dicts_that_can_be_resumed(buy, waits, sqlite_saver, sume, fake):
    """Strict mode restores plain dicts. `sume.resume` takes them as it takes the objects."""
    sqlite_saver.serde = JsonPlusSerializer(allowed_msgpack_modules=None)
    before, after = before_and_after_a_resume(
        sqlite_saver, lambda: buy(sume).wait() if waits else buy(sume)
    )
    assert type(after) is dict
    first, second = (sume.resume(value).wait() for value in (before, after))
    assert first.artifacts == second.artifacts != []
    assert [charge.id for charge in fake.charges] == [second.id]


async def test_an_async_workflow_restores_its_receipt_and_result(fake, tmp_path):
    """An `AsyncReceipt` and its result come back from an async checkpointer."""
    async with (
        fake.async_client() as sume,
        AsyncSqliteSaver.from_conn_string(str(tmp_path / "threads.db")) as saver,
    ):

        @task
        async def buy():
            receipt = await buy_a_job(sume)
            return receipt, await receipt.wait()

        @entrypoint(saver)
        async def order(_):
            receipt, result = await buy()
            interrupt("Go on?")
            return type(receipt) is AsyncReceipt, result, await sume.resume(receipt).wait()

        await order.ainvoke("start", THREAD)
        is_receipt, restored, fetched = await order.ainvoke(Command(resume=True), THREAD)
    assert is_receipt and restored.artifacts == fetched.artifacts and len(fake.charges) == 1


RELEASED_WORKFLOW = """
import sys
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.func import entrypoint, task
from langgraph.types import interrupt
from sume_client import Sume

url, api_key, path = sys.argv[1:]
sume = Sume(api_key=api_key, base_url=url, ledger="memory://")

@task
def buy():
    receipt = sume.video_router.generate(
        model="kling-4", prompt="A teaser", generation_spend_cap_usd=2, business_id="order-1"
    )
    return receipt, receipt.wait()

with SqliteSaver.from_conn_string(path) as saver:

    @entrypoint(saver)
    def order(_):
        buy().result()
        interrupt("Go on?")

    order.invoke("start", {"configurable": {"thread_id": "order-1"}})
"""


@pytest.mark.slow
def test_a_workflow_that_the_release_paused(fake, socket_options, sqlite_saver, tmp_path):
    """Its receipt and result are restored, and the task does not run again."""
    run_released(
        RELEASED_WORKFLOW, socket_options["base_url"], fake.api_key, tmp_path / "threads.db"
    )
    order, values = workflow(sqlite_saver, lambda: pytest.fail("The task ran again."))
    order.invoke(Command(resume=True), THREAD)
    [(receipt, result)] = values
    assert (type(receipt), type(result)) == (Receipt, Result)
    with fake.client(**socket_options) as sume:
        assert sume.resume(receipt).wait().artifacts == result.artifacts
    assert [charge.id for charge in fake.charges] == [receipt.id]
