"""The real `ChatOpenAI` and `ChatAnthropic` classes, against a server on loopback."""

import json
import re

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage
from langchain_openai import ChatOpenAI

from tests.replays.providers import serve_providers
from tests.scenarios.graph.harness import staged
from tests.scenarios.graph.models import answers_in_last_turn
from tests.scenarios.graph.stage import request, thread

CASES = [
    *((way, how) for way in ("node", "agent") for how in ("whole", "streaming", "messages mode")),
    ("node", "joined chunks"),
]


@pytest.fixture(scope="module")
def _running_provider():
    with serve_providers() as server:
        yield server


@pytest.fixture
def provider(_running_provider):
    _running_provider.requests.clear()
    return _running_provider


def marks_of(message):
    return {name: v for name, v in message.response_metadata.items() if name.startswith("sume")}


@pytest.mark.parametrize(("way", "how"), CASES)
@pytest.mark.parametrize("model_class", [ChatOpenAI, ChatAnthropic])
def test_a_providers_reworded_replay_is_free_and_no_mark_is_sent(
    model_class, way, how, flavour, provider, tmp_path
):
    """Replays are free, the marks survive a checkpoint, and no mark is sent to the provider."""

    def run(update, config):
        streamed = stage.stream(
            update, config, stream_mode="messages" if how == "messages mode" else "values"
        )
        if how == "messages mode":
            words = [chunk.text for chunk, _ in streamed if isinstance(chunk, AIMessage)]
            assert [word for word in words if word] == ["Do", "ne."]
        [answer] = answers_in_last_turn(stage.graph.get_state(thread()).values["messages"])
        return answer

    with staged(tmp_path, way=way, is_async=flavour == "async") as (stage, fake):
        options = {"streaming": True} if how == "streaming" else {}
        stage.model = model_class(
            model="stub", base_url=provider.url, api_key="none", max_retries=0, **options
        )
        stage.graph = stage.agent(stage.saver, joins_chunks=how == "joined chunks")
        first = run(request("A cup"), thread())
        second = run(request("A cup"), thread())
        # The second turn's context includes the first turn's messages, read from a checkpoint.
        turn_starts = [stage.before("model"), stage.before("model", visit=3)]
        replays = [run(None, checkpoint.config) for checkpoint in turn_starts]
        stored = [c.values["messages"] for c in stage.graph.get_state_history(thread())]

    assert [charge.id for charge in fake.charges] == [first.id, second.id]
    for original, replay in zip((first, second), replays, strict=True):
        assert replay.call["args"] != original.call["args"]
        assert (replay.id, replay.field("made_from")) == (original.id, original.call["args"])

    marks = [marks_of(m) for ms in stored for m in ms if isinstance(m, AIMessage) and m.tool_calls]
    assert marks and all(marks)
    digests = set(
        re.findall(r"[\w+/-]{8,}", json.dumps([list(mark["sume"].values()) for mark in marks]))
    )
    sent = json.dumps([body["messages"] for body in provider.requests])
    assert digests and [digest for digest in digests if digest in sent] == []
    assert {bool(body.get("stream")) for body in provider.requests} == {how != "whole"}
