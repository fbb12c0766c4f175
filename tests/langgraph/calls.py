"""Tool calls, as a model makes them and as a reviewer edits them."""

import inspect
import json

from langchain.agents.middleware import HumanInTheLoopMiddleware

from sume_client.overrides.demo.model import tool_call

# The oldest supported LangChain has only the batched mode.
_HAS_MODES = "interrupt_mode" in inspect.signature(HumanInTheLoopMiddleware).parameters


def per_call_reviews(*ways):
    """Return the cases `(way, "per_call")`, if the installed LangChain has that mode."""
    return [(way, "per_call") for way in ways if _HAS_MODES]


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


def shown(message):
    """The ids of the purchases that a tool message asks the model about."""
    return [purchase["id"] for purchase in json.loads(message.text)["already_bought"]]
