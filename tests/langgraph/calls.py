"""Tool calls, as a model makes them."""

from sume_client.overrides.demo.model import tool_call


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
