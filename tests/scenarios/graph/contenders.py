"""The ways to guard a paid tool that the scenarios are played against."""

import hashlib
import inspect
import json
from functools import cached_property
from importlib.resources import files
from pathlib import Path

import httpx
from langchain_core.tools import StructuredTool
from langgraph.prebuilt import ToolNode, ToolRuntime

from sume_client import AsyncSume, Sume
from sume_client.langgraph import SumeMiddleware, SumeToolNode, sume_model, sume_tools

TOOL = "sume_agent_completion"
IMAGE_TOOL = "sume_generate_image"
VIDEO_TOOL = "sume_generate_video"
PATHS = {
    TOOL: "/v1/agent/completions",
    IMAGE_TOOL: "/v1/image-router/generate",
    VIDEO_TOOL: "/v1/video-router/generate",
}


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
        self.client = client
        self._wraps_model = setup.wraps_model
        self._options = {
            "generation_spend_cap_usd": lambda state: stage.cap,
            "approve_above_usd": setup.approve_above_usd,
            "wait_timeout": setup.wait_timeout,
            **({"on_reword": setup.on_reword} if setup.on_reword else {}),
            **stage.options,
        }

    def wrap(self, model):
        return sume_model(model) if self._wraps_model else model

    @cached_property
    def tools(self):
        return sume_tools(self.client, **self._options)

    def node(self, others, *, plain=False, **options):
        return (ToolNode if plain else SumeToolNode)([*self.tools, *others], **options)

    @cached_property
    def agent_parts(self):
        """The tools and the middleware for `create_agent`."""
        return [], [SumeMiddleware(self.client, **self._options)]


class NoKey:
    """Plain tools on httpx. The other rivals add their guard to them."""

    has_budgets = has_approvals = False

    def __init__(self, stage):
        self._stage = stage
        headers = {"Authorization": f"Bearer {stage.setup.api_key}"}
        self._http = httpx.Client(base_url=stage.setup.base_url, headers=headers, trust_env=False)
        stage.on_exit(self._http.close)
        self.tools = [StructuredTool.from_function(f, description="Buy.") for f in self.functions()]

    def wrap(self, model):
        return model

    def node(self, others, *, plain=True, **options):
        return ToolNode([*self.tools, *others], **options)

    @property
    def agent_parts(self):
        return self.tools, []

    def functions(self):
        def sume_agent_completion(
            instruction: str, runtime: ToolRuntime, another_take: bool = False
        ):
            cap = self._stage.cap
            return self.buy(TOOL, runtime, instruction=instruction, generation_spend_cap_usd=cap)

        def sume_generate_image(model: str, prompt: str, runtime: ToolRuntime):
            return self.buy(IMAGE_TOOL, runtime, model=model, prompt=prompt)

        def sume_generate_video(model: str, prompt: str, image_url: str, runtime: ToolRuntime):
            return self.buy(VIDEO_TOOL, runtime, model=model, prompt=prompt, image_url=image_url)

        return [sume_agent_completion, sume_generate_image, sume_generate_video]

    def key(self, body, runtime):
        return None

    def buy(self, tool, runtime, **body):
        key = self.key(body, runtime)
        reply = self._http.post(
            PATHS[tool], json=body, headers={"Idempotency-Key": key} if key else {}
        )
        return self._http.get(reply.raise_for_status().json()["data"]["status_url"]).text


class ToolCallId(NoKey):
    def key(self, body, runtime):
        return runtime.tool_call_id


class Recipe(NoKey):
    """Sume's key recipe: the order id and a hash of the body. A label is added to the order id."""

    def key(self, body, runtime):
        order = runtime.config["configurable"]["thread_id"] + (runtime.state.get("sume_take") or "")
        return f"{order}:{hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()}"


def _without_runtime(function):
    """Mycelium adds a `runtime` parameter itself, and refuses a tool that already has one."""

    def plain(**arguments):
        return function(**arguments, runtime=None)

    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "runtime"]
    plain.__name__ = function.__name__
    plain.__signature__ = inspect.Signature(parameters)
    plain.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return plain


class Mycelium(NoKey):
    """The configuration that `mycelium init` writes, with its blanks filled in."""

    def adjust(self, config):
        pass

    def functions(self):
        import mycelium
        import yaml

        folder = Path(self._stage.setup.folder)
        template = (files("mycelium") / "templates/mycelium.quickstart.yaml").read_text()
        config = yaml.safe_load(template)
        example = config["tools"]["subagent_task"]
        config["tools"] = {name: example | {"callable": f"tools:{name}"} for name in PATHS}
        config["action_ledger"]["tools"] = list(PATHS)
        config["transition"] |= {"agent_id": "scenarios", "policy_version": "1"}
        # It waits for a dead worker's lease; a shorter wait ends the same way sooner.
        config["transition"]["poll_timeout"] = 10
        config["action_ledger"]["path"] = str(folder / "mycelium.db")
        self.adjust(config)
        guard = mycelium.load_config_from_string(yaml.safe_dump(config))
        return [guard.apply(_without_runtime(function)) for function in super().functions()]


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
