"""A video agent that asks before it spends over $0.50, and holds no worker while a job runs."""

import os
from typing import Any

from langchain.agents import create_agent
from langgraph.config import get_config

from sume_client import AsyncSume, Budget
from sume_client.langgraph import SumeMiddleware

MONTHLY_BUDGET_USD = 2


def budgets(state: Any) -> list[Budget]:
    # auth.py puts the owner on every run, so a page cannot choose it. The login itself will not
    # do, because a parked thread is resumed by the server and not by its user.
    owner = get_config()["metadata"]["owner"]
    return [Budget(f"user:{owner}", MONTHLY_BUDGET_USD, per="month")]


model: Any = os.environ["CHAT_MODEL"]
if model == "scripted":  # Only simulate.py asks for this. Delete both in your copy.
    from simulate import model

middleware = SumeMiddleware(
    AsyncSume(),
    generation_spend_cap_usd=1,
    approve_above_usd=0.5,
    wait="interrupt",
    tools=["sume_generate_image", "sume_generate_video", "sume_get_result"],
    budgets=budgets,
    fixed={"webhook_url": os.environ["SUME_WEBHOOK_URL"]},
)
agent = create_agent(model, middleware=[middleware])  # The server adds the checkpointer.
