"""Tool calls, as a model makes them and as a reviewer edits them."""

import inspect

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware

from sume_client.overrides.demo.model import tool_call

needs_per_call_review = pytest.mark.skipif(
    "interrupt_mode" not in inspect.signature(HumanInTheLoopMiddleware).parameters,
    reason="this LangChain has no per-call review",
)


def run(instruction="A teaser", **more):
    return tool_call("sume_agent_completion", instruction=instruction, **more)


def image(**arguments):
    return tool_call(
        "sume_generate_image", **{"model": "gpt-image-2", "prompt": "A cup"} | arguments
    )


def video(**arguments):
    return tool_call("sume_generate_video", **{"model": "seedance-2.5"} | arguments)


def get_result(id_):
    return tool_call("sume_get_result", id=id_)


def edit(call):
    """The decision with which a reviewer replaces a call by `call`."""
    return {"type": "edit", "edited_action": {"name": call["name"], "args": call["args"]}}


def ids(messages):
    return [message.artifact["id"] for message in messages]
