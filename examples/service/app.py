"""
A video agent behind HTTP. It holds no worker while a job runs, and each tenant has a budget.

It has no login. Put your own in front of the /tenants routes.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import BackgroundTasks, Body, FastAPI, Header, HTTPException, Request
from langchain.agents import AgentState, create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from sume_client import AsyncSume, Budget, WebhookVerificationError
from sume_client.langgraph import SumeMiddleware, SumeResumer

logger = logging.getLogger(__name__)

MONTHLY_BUDGET_USD = 2


class TenantState(AgentState[Any]):
    tenant: str


def budget_of(tenant: str) -> Budget:
    return Budget(f"tenant:{tenant}", MONTHLY_BUDGET_USD, per="month")


def config_of(tenant: str, thread: str) -> RunnableConfig:
    # The thread id is also the business id, so tenants never share a purchase.
    return {"configurable": {"thread_id": f"{tenant}/{thread}"}}


@asynccontextmanager
async def open_checkpointer(database_url: str) -> AsyncIterator[BaseCheckpointSaver[Any]]:
    if database_url.startswith("sqlite:///"):
        path = database_url.removeprefix("sqlite:///") + ".checkpoints"
        async with AsyncSqliteSaver.from_conn_string(path) as sqlite:
            yield sqlite
    else:
        options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
        pool: AsyncConnectionPool[Any] = AsyncConnectionPool(
            database_url, kwargs=options, open=False
        )
        async with pool:
            postgres = AsyncPostgresSaver(pool)
            await postgres.setup()
            yield postgres


async def keep_sweeping(resumer: SumeResumer, seconds: float) -> None:
    """Resume the threads whose webhook was lost or came too early."""
    while True:
        try:
            await resumer.asweep()
        except Exception:  # The ledger is down. `asweep` logs a single thread's error itself.
            logger.exception("The sweep failed.")
        await asyncio.sleep(seconds)


def create_app(
    sume: AsyncSume,
    model: BaseChatModel,
    *,
    database_url: str,
    webhook_url: str,
    webhook_secret: str,
    sweep_seconds: float = 30,
) -> FastAPI:
    """Give `sume` a ledger that all replicas share."""
    middleware = SumeMiddleware(
        sume,
        generation_spend_cap_usd=1,
        wait="interrupt",
        tools=["sume_generate_video", "sume_get_result"],
        budgets=lambda state: [budget_of(state["tenant"])],
        fixed={"webhook_url": webhook_url},
    )

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
        async with sume, open_checkpointer(database_url) as checkpointer:
            agent = create_agent(
                model, middleware=[middleware], state_schema=TenantState, checkpointer=checkpointer
            )
            resumer = SumeResumer(sume, agent)
            sweeper = asyncio.create_task(keep_sweeping(resumer, sweep_seconds))
            yield {"agent": agent, "resumer": resumer}
            sweeper.cancel()
            await asyncio.wait([sweeper])

    app = FastAPI(title="Video agent", lifespan=lifespan)

    @app.post("/tenants/{tenant}/threads/{thread}")
    async def send_message(
        request: Request,
        tenant: str,
        thread: str,
        text: Annotated[str, Body(embed=True)],
        idempotency_key: Annotated[str, Header()],
    ) -> dict[str, Any]:
        """Run the agent until it answers or parks. A repeat with the same key buys nothing."""
        config = config_of(tenant, thread)
        config["configurable"]["sume_request_id"] = idempotency_key
        await request.state.agent.ainvoke({"messages": [("user", text)], "tenant": tenant}, config)
        return await read_thread(request, tenant, thread)

    @app.get("/tenants/{tenant}/threads/{thread}")
    async def read_thread(request: Request, tenant: str, thread: str) -> dict[str, Any]:
        """Show the answer, or the jobs that the thread waits for."""
        state = await request.state.agent.aget_state(config_of(tenant, thread))
        if not state.values:
            raise HTTPException(404, "There is no such thread.")
        last = state.values["messages"][-1]
        return {
            "waiting_for": [job for each in state.interrupts for job in each.value["jobs"]],
            "answer": last.text if last.type == "ai" and not last.tool_calls else None,
        }

    @app.get("/tenants/{tenant}/spend")
    async def read_spend(tenant: str) -> dict[str, str]:
        """Show what the tenant has spent or reserved this month."""
        spend = await sume.ledger.spend(budget_of(tenant))
        return {"usd": str(spend.total_usd)}

    @app.post("/webhooks/sume", status_code=204)
    async def receive_webhook(request: Request, background: BackgroundTasks) -> None:
        """Record the job's cost, reply to Sume, and then resume the threads that waited."""
        try:
            body = await request.body()
            delivery = await sume.handle_webhook(body, request.headers, webhook_secret)
        except WebhookVerificationError as error:
            raise HTTPException(401, "The signature is not valid.") from error
        background.add_task(request.state.resumer.ahandle, delivery.event)

    return app
