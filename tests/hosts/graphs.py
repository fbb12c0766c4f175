"""More agents for the tests' Agent Server. It loads this file from a copy of the example."""

import json
import os
from dataclasses import dataclass

from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langgraph.config import get_config
from langgraph.runtime import get_runtime

from sume_client import AsyncSume, Budget
from sume_client.langgraph import SumeMiddleware
from sume_client.overrides.demo.model import Rewording, ScriptedModel, tool_call

# A ledger of their own keeps the example's resumer away from their threads.
sume = AsyncSume(ledger=os.environ["SUME_LEDGER_URL"] + ".others")
reword, outages = Rewording(), set()


@dataclass
class Brand:
    name: str = ""
    colours: list[str] | None = None


def script(messages):
    """Orders what the user first asked for, takes a purchase that it is shown, and reports."""
    last = messages[-1]
    if last.type == "human":
        prompt = reword(next(m.text for m in messages if m.type == "human"))
        call = tool_call("sume_generate_video", model="kling-4", prompt=prompt)
        return AIMessage("", tool_calls=[call])
    if not last.text.startswith("{"):
        return AIMessage(last.text)
    result = json.loads(last.text)
    if shown := result.get("already_bought"):
        return AIMessage("", tool_calls=[tool_call("sume_get_result", id=shown[0]["id"])])
    settings = get_config()["configurable"]
    if settings.get("outage") and settings["thread_id"] not in outages:
        outages.add(settings["thread_id"])
        raise RuntimeError("The provider is down.")
    brand = get_runtime().context or Brand()
    return AIMessage(json.dumps({**result, "brand": vars(brand), "tier": settings.get("tier")}))


def one_video(state):
    settings = get_config()["configurable"]
    return [Budget(settings.get("sume_business_id") or settings["thread_id"], 1, per="month")]


def make(**options):
    middleware = SumeMiddleware(sume, generation_spend_cap_usd=1, **options)
    return create_agent(ScriptedModel(script=script), middleware=[middleware], context_schema=Brand)


waiting = make()
budgeted = make(budgets=one_video)
parking = make(wait="interrupt")
