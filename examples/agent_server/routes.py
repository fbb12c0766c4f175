"""The webhook route and the sweep, which resume parked threads. They run inside the server."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from langgraph.pregel.remote import RemoteGraph
from langgraph_sdk import get_client
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sume_client import AsyncSume, WebhookVerificationError
from sume_client.langgraph import SumeResumer

SWEEP_SECONDS = float(os.environ.get("SWEEP_SECONDS", 30))

sume = AsyncSume()
# With no URL, the client calls this server from the inside, and needs no login.
resumer = SumeResumer(sume, RemoteGraph("agent", client=get_client(api_key=None)))


async def receive_webhook(request: Request) -> Response:
    """Record the job's cost, reply to Sume, and then resume the threads that waited."""
    try:
        body, secret = await request.body(), os.environ["SUME_WEBHOOK_SECRET"]
        delivery = await sume.handle_webhook(body, request.headers, secret)
    except WebhookVerificationError:
        return Response("The signature is not valid.", 401)
    return Response(status_code=204, background=BackgroundTask(resumer.ahandle, delivery.event))


async def keep_sweeping() -> None:
    """Resume the threads whose webhook was lost or came too early."""
    while True:
        await asyncio.sleep(SWEEP_SECONDS)
        try:
            await resumer.asweep()
        except Exception:  # The ledger is down. `asweep` logs a single thread's error itself.
            logging.getLogger(__name__).exception("The sweep failed.")


@asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[None]:
    async with sume:
        sweeper = asyncio.create_task(keep_sweeping())
        yield
        sweeper.cancel()
        await asyncio.wait([sweeper])


app = Starlette(
    routes=[Route("/webhooks/sume", receive_webhook, methods=["POST"])], lifespan=lifespan
)
