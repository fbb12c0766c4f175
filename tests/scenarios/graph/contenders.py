"""The ways to guard a paid tool that the scenarios are played against."""

import hashlib
import json
from importlib.resources import files
from pathlib import Path

import httpx
from langchain_core.tools import StructuredTool
from langgraph.prebuilt import ToolNode, ToolRuntime

from sume_client import AsyncSume, Sume
from sume_client.langgraph import SumeMiddleware, SumeToolNode, sume_tools

TOOL = "sume_agent_completion"


class Ours:
    has_budgets = has_approvals = True

    def __init__(self, stage):
        setup = stage.setup
        options = {"api_key": setup.api_key, "base_url": setup.base_url, "ledger": setup.ledger}
        # No contender resends by itself, so that a lost reply reaches the graph.
        client = (AsyncSume if setup.is_async else Sume)(
            **options, budget_usd=setup.budget_usd, max_retries=0
        )
        stage.on_exit(client.close)
        self._client = client
        self._terms = {
            "generation_spend_cap_usd": lambda state: stage.cap,
            "approve_above_usd": setup.approve_above_usd,
        }

    def node(self, others):
        return SumeToolNode([*sume_tools(self._client, **self._terms), *others])

    def agent_options(self, others, middleware):
        return {
            "tools": others,
            "middleware": [SumeMiddleware(self._client, **self._terms), *middleware],
        }


class NoKey:
    """A plain tool on httpx. The other rivals add their guard to it."""

    has_budgets = has_approvals = False

    def __init__(self, stage):
        self._stage = stage
        headers = {"Authorization": f"Bearer {stage.setup.api_key}"}
        self._http = httpx.Client(base_url=stage.setup.base_url, headers=headers, trust_env=False)
        stage.on_exit(self._http.close)
        self._tool = StructuredTool.from_function(self.function(), name=TOOL, description="Run.")

    def node(self, others):
        return ToolNode([self._tool, *others])

    def agent_options(self, others, middleware):
        return {"tools": [self._tool, *others], "middleware": middleware}

    def function(self):
        def run(instruction: str, runtime: ToolRuntime, another_take: bool = False):
            body = self.body(instruction)
            return self.buy(body, self.key(body, runtime))

        return run

    def key(self, body, runtime):
        return None

    def body(self, instruction):
        return {"instruction": instruction, "generation_spend_cap_usd": self._stage.cap}

    def buy(self, body, key):
        headers = {"Idempotency-Key": key} if key else {}
        reply = self._http.post("/v1/agent/completions", json=body, headers=headers)
        return self._http.get(reply.raise_for_status().json()["data"]["status_url"]).text


class ToolCallId(NoKey):
    def key(self, body, runtime):
        return runtime.tool_call_id


class Recipe(NoKey):
    """Sume's own advice. The host's label joins the business id, as its user would have it."""

    def key(self, body, runtime):
        order = runtime.config["configurable"]["thread_id"] + (runtime.state.get("sume_take") or "")
        return f"{order}:{hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()}"


class Mycelium(NoKey):
    """The configuration that `mycelium init` writes, with its blanks filled in."""

    def adjust(self, config):
        pass

    def function(self):
        import mycelium
        import yaml

        folder = Path(self._stage.setup.folder)
        template = (files("mycelium") / "templates/mycelium.quickstart.yaml").read_text()
        config = yaml.safe_load(template.replace("subagent_task", TOOL))
        config["transition"] |= {"agent_id": "scenarios", "policy_version": "1"}
        # It waits for a dead worker's lease; a shorter wait ends the same way sooner.
        config["transition"]["poll_timeout"] = 10
        config["action_ledger"]["path"] = str(folder / "mycelium.db")
        self.adjust(config)

        def sume_agent_completion(instruction: str, another_take: bool = False):
            return self.buy(self.body(instruction), None)

        return mycelium.load_config_from_string(yaml.safe_dump(config)).apply(sume_agent_completion)


class MyceliumWithoutDriftCheck(Mycelium):
    """By default it refuses a thread's second call if its arguments differ, even under a new id."""

    def adjust(self, config):
        config["action_ledger"]["on_args_drift"] = "off"


CONTENDERS = {
    "This client": Ours,
    "No key": NoKey,
    "Tool call id": ToolCallId,
    "Recipe": Recipe,
    "Mycelium": Mycelium,
    "Mycelium, drift check off": MyceliumWithoutDriftCheck,
}
