import asyncio
import inspect
import subprocess
import sys
import threading

import pytest
from langchain_core.messages import HumanMessage
from langchain_core.runnables.config import var_child_runnable_config
from langchain_tests.integration_tests import ToolsIntegrationTests
from langchain_tests.unit_tests import ToolsUnitTests
from langgraph.prebuilt import ToolNode

from sume_client.langgraph import SumeToolNode, sume_tools
from tests.langgraph.calls import image, run


def test_the_async_client_serves_both_kinds_of_invoke(make_chat, fake, socket_options):
    """`AsyncSume` works under `invoke` and `ainvoke`, as `Sume` does in the other tests."""
    sume = fake.async_client(**socket_options)
    chat = make_chat(sume=sume)
    assert [chat.turn(run())[0].status for _ in range(2)] == ["success"] * 2
    assert len(fake.charges) == 2
    asyncio.run(sume.close())


def test_calls_run_side_by_side(make_chat, fake, socket_options):
    """No submit is answered until both have arrived."""
    both = threading.Barrier(2)
    fake.faults.call(lambda request: both.wait(30), times=2)
    with fake.client(**socket_options, max_retries=0) as sume:
        told = make_chat(sume=sume).turn([run("One"), run("Two")])
    assert [message.status for message in told] == ["success"] * 2 and not both.broken


def test_receipts_and_progress_are_streamed(chat, fake, flavour):
    """The custom stream has the receipt before the wait, then what each poll saw."""
    fake.job_polls, call = 1, image()
    chat.steps = [[call]]
    arguments = ({"messages": [HumanMessage("Please")]}, chat.config)

    async def collect():
        return [event async for event in chat.graph.astream(*arguments, stream_mode="custom")]

    if flavour == "async":
        receipt, *progress = asyncio.run(collect())
    else:
        receipt, *progress = chat.graph.stream(*arguments, stream_mode="custom")
    [charge] = fake.charges
    assert (receipt["type"], receipt["idempotency_key"]) == ("sume_receipt", charge.idempotency_key)
    assert [(event["type"], event["status"]) for event in progress] == [
        ("sume_progress", "processing"),
        ("sume_progress", "completed"),
    ]
    assert {(e["id"], e["tool_call_id"]) for e in (receipt, *progress)} == {(charge.id, call["id"])}


def test_sume_tool_node_has_the_signature_of_tool_node():
    assert inspect.signature(SumeToolNode) == inspect.signature(ToolNode)
    assert "handle_tool_errors" in inspect.signature(SumeToolNode).parameters


def test_only_the_middleware_imports_langchain():
    """The tools, the node and the state need only LangGraph."""
    program = (
        "import sys; from sume_client.langgraph import SumeState, SumeToolNode, sume_tools;"
        "print('langchain' in sys.modules, 'langgraph' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False True\n"


EXAMPLES = {
    "sume_agent_completion": run()["args"],
    "sume_generate_image": image()["args"],
    "sume_generate_video": {"model": "kling-4", "duration": 5},
    "sume_get_result": None,
}


class EachTool:
    """LangChain's standard suites, in a thread, so that the tools really buy."""

    @pytest.fixture(autouse=True, params=EXAMPLES)
    def _in_a_thread(self, request, client):
        tools = sume_tools(client, generation_spend_cap_usd=2)
        self._tool = next(tool for tool in tools if tool.name == request.param)
        self._example = EXAMPLES[request.param] or {
            "id": client.image_router.generate(
                **image()["args"], generation_spend_cap_usd=1, business_id="order-1"
            ).id
        }
        token = var_child_runnable_config.set({"configurable": {"thread_id": "order-1"}})
        yield
        var_child_runnable_config.reset(token)

    @property
    def tool_constructor(self):
        return self._tool

    @property
    def tool_invoke_params_example(self):
        return self._example


class TestStandardUnit(EachTool, ToolsUnitTests):
    pass


class TestStandardIntegration(EachTool, ToolsIntegrationTests):
    @pytest.fixture(autouse=True)
    def _reached_sume(self, request, fake):
        yield
        assert "invoke" not in request.node.name or any(r.kind == "poll" for r in fake.requests)
