import copy
import json

import pytest
from langchain_core.utils.function_calling import convert_to_openai_tool

from sume_client import InputError, SpendCapError
from sume_client.langgraph import sume_tool, sume_tools
from sume_client.overrides.client.checks import method_schemas
from sume_client.overrides.demo.model import tool_call
from tests.langgraph.calls import image, video

CONFIG = {"configurable": {"thread_id": "order-1"}}
APPLICATION_ONLY = {
    "generation_spend_cap_usd": 99,
    "take": 7,
    "business_id": "other",
    "idempotency_key": "mine",
    "extra_body": {"num_images": 9},
    "allow_unpriced": True,
    "timeout": 1,
    "webhook_url": "https://example.test/hook",
    "mode": "webhook",
    "model_params": {"n": 9},
    "metadata": {"a": 1},
    "project_id": "p",
    "wait_timeout_seconds": 1,
    "config": {"configurable": {"thread_id": "other"}},
    "self": 1,
}


@pytest.fixture
def tools(client):
    return {tool.name: tool for tool in sume_tools(client, generation_spend_cap_usd=2)}


@pytest.fixture
def use(tools):
    return lambda call: tools[call["name"]].invoke(call, CONFIG)


@pytest.fixture
def document(monkeypatch):
    """The image router's generated schema, for a test to change as a regeneration would."""
    method = copy.deepcopy(method_schemas()["image_router.generate"])
    monkeypatch.setitem(method_schemas(), "image_router.generate", method)
    return method["parameters"]


def test_the_model_is_shown_only_the_fields_it_may_set(tools):
    """The schemas have the generated fields and `another_take`, and no application-only field."""
    shown = {n: convert_to_openai_tool(t)["function"]["parameters"] for n, t in tools.items()}
    assert {name: schema["required"] for name, schema in shown.items()} == {
        "sume_agent_completion": ["instruction"],
        "sume_generate_image": ["model", "prompt"],
        "sume_generate_video": ["model"],
        "sume_get_result": ["id"],
    }
    assert {"duration", "another_take"} < shown["sume_generate_video"]["properties"].keys()
    assert not {*APPLICATION_ONLY, "runtime"} & {
        name for s in shown.values() for name in s["properties"]
    }


@pytest.mark.parametrize("name", [*APPLICATION_ONLY, "runtime"])
def test_the_model_cannot_set_application_only_fields(use, fake, name):
    """Such an argument is refused by name, and nothing is sent."""
    message = use(image(**{name: APPLICATION_ONLY.get(name, {"state": {}})}))
    assert (message.status, fake.requests) == ("error", [])
    assert name in message.text


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"prompt": "  "}, "prompt: Field required"),
        ({"num_images": 11}, "num_images"),
        ({"num_images": True}, "num_images"),
        ({"resolution": "huge"}, "'1080p'"),
        ({"image_urls": "https://example.test/a.png"}, "image_urls"),
        ({"image_size": {"width": 1}}, "height"),
        ({"image_size": {"width": 2**60, "height": 1}}, "2**53"),
        ({"another_take": "perhaps"}, "another_take"),
    ],
)
def test_a_bad_argument_is_named(chat, fake, given, cause):
    """The model gets a short error that names the cause, and its sibling call goes ahead."""
    bad, good = chat.turn([image(**given), image()])
    assert (bad.status, good.status, len(fake.submits)) == ("error", "success", 1)
    assert cause in bad.text and len(bad.text) < 400


def test_spellings_of_a_request_are_one_purchase(use, fake):
    """Spaces, letter case, numbers as text and blanks for unused fields change nothing."""
    use(video(prompt="A cup", duration=5, resolution="720p", generate_audio=True))
    untidy = {"model": " Seedance-2.5", "prompt": "A cup\n", "resolution": "720P", "duration": "5"}
    blanks = {"image_url": "", "video_url": None, "reference_image_urls": []}
    assert use(video(**untidy, **blanks, generate_audio="True")).status == "success"
    assert len(fake.charges) == 1


@pytest.mark.parametrize("word", ["null", "None", " NULL ", "undefined", "[]"])
def test_h9_a_word_for_nothing_leaves_an_optional_field_out(use, fake, word):
    """Whatever the field's type. A required field keeps it, because it may be meant."""
    names = ["aspect_ratio", "mask_url", "resolution", "num_images", "image_size", "another_take"]
    for urls in (word, [word], [""]):
        use(image(prompt=word, image_urls=urls, **dict.fromkeys(names, word)))
    assert [c.body for c in fake.charges] == [{"model": "gpt-image-2", "prompt": word.strip()}]


def test_a_listed_value_called_none_is_sent(document, client, fake):
    """It is a choice, and not a blank."""
    document["properties"]["background"]["enum"].append("none")
    tool = sume_tool(client.image_router.generate, generation_spend_cap_usd=1)
    tool.invoke(image(background="None"), CONFIG)
    assert fake.requests[0].json["input"]["background"] == "none"


def test_h9_json_text_is_read_as_the_object_or_list(use, fake):
    """Even where text is allowed too. A prompt stays text, and broken JSON is never sent."""
    fields = {"image_size": {"width": 512, "height": 512}, "image_urls": ["https://a.test/a.png"]}
    for each in ({name: f" {json.dumps(value)}" for name, value in fields.items()}, fields):
        use(image(prompt='{"subject": "cup"}', **each))
    for broken in ("{'width': 512, 'height': 512}", '{"width": 512}', '{"a":' * 10_000):
        assert "image_size" in use(image(image_size=broken)).text
    [charge] = fake.charges
    assert charge.body == {"model": "gpt-image-2", "prompt": '{"subject": "cup"}', **fields}


def test_cleaning_keeps_meaningful_values(use, fake):
    """False, both cases of an enum value and a model newer than the document all get through."""
    fake.prices["kling-9"] = 1
    bodies = [
        {"model": "kling-9", "resolution": "4k", "generate_audio": False},
        {"model": "kling-4", "resolution": "4K", "duration": "auto"},
    ]
    for body in bodies:
        use(video(**body))
    assert [charge.body for charge in fake.charges] == bodies


def test_the_schema_follows_the_document(document, client):
    """A new field is shown with its description cut short; a new webhook or amount is not."""
    document["properties"] |= {
        "style": {"type": "string", "description": "word " * 500, "x-known-values": ["ink", "oil"]},
        "Callback_URL": {"type": "string"},
        "max_cost_usd": {"type": "number"},
    }
    shown = sume_tool(client.image_router.generate, generation_spend_cap_usd=1).args
    assert "Callback_URL" not in shown and "max_cost_usd" not in shown
    assert "… Known values: ink, oil." in shown["style"]["description"]
    assert len(shown["style"]["description"]) < 300


def test_a_whole_body_cannot_carry_a_webhook(document, client, fake):
    """Where the body is one argument, application-only fields are refused inside it."""
    document |= {"properties": {"body": {"type": "object"}}, "required": ["body"]}
    tool = sume_tool(client.image_router.generate, generation_spend_cap_usd=1)
    assert "webhook_url" in tool.invoke({"body": {"webhook_url": "https://a.test"}}, CONFIG)
    assert fake.requests == []


def test_a_required_application_only_field_must_be_fixed(document, client):
    """The tool is not made, and the error names the remedy."""
    document["required"].append("project_id")
    with pytest.raises(InputError, match=r"fixed=\{'project_id'"):
        sume_tool(client.image_router.generate, generation_spend_cap_usd=1)


def test_fixed_arguments_are_sent_and_hidden(client, fake):
    """The application sets a field, and the model can neither see nor change it."""
    fixed = {"model": "wan-3.0", "project_id": "spring"}
    tool = sume_tool(client.video_router.generate, generation_spend_cap_usd=1, fixed=fixed)
    assert "model" not in tool.args
    assert tool.invoke(video(), CONFIG).status == "error"
    tool.invoke({"prompt": "A cup"}, CONFIG)
    assert [charge.body for charge in fake.charges] == [{**fixed, "prompt": "A cup"}]


@pytest.mark.parametrize("allowed", [False, True])
def test_an_unpriced_route_needs_allow_unpriced(client, fake, allowed):
    """Any paid method becomes a tool, and one with no price buys only with `allow_unpriced`."""
    fake.prices["sume-remix-restyle"] = None
    method = client.sume.remix.restyle.v1_0
    tool = sume_tool(method, generation_spend_cap_usd=1, allow_unpriced=allowed)
    call = tool_call("sume_remix_restyle_v1_0", video_url="https://a.test/a.mp4", preset_id="ink")
    assert tool.name == call["name"]
    assert ("no price" in tool.invoke(call, CONFIG).text) is not allowed
    assert len(fake.charges) == allowed


@pytest.mark.parametrize("cap", [0, -1, float("nan"), True, None, "2"])
def test_a_bad_cap_is_refused_at_once(client, cap):
    """No tool is made without a usable cap."""
    with pytest.raises(SpendCapError):
        sume_tools(client, generation_spend_cap_usd=cap)


@pytest.mark.parametrize(
    "option",
    [
        {"approve_above_usd": "1"},
        {"allow_unpriced": "no"},
        {"wait": 30},
        {"wait_timeout": -1},
        {"fixed": {"take": 1}},
        {"name": "make video"},
    ],
)
def test_a_bad_option_is_refused_at_once(client, option):
    """The error names the option."""
    with pytest.raises(InputError, match=next(iter(option))):
        sume_tool(client.video_router.generate, generation_spend_cap_usd=1, **option)


def test_only_clients_and_paid_methods_make_tools(client, fake):
    """A free method, or something that is no client, is refused."""
    with pytest.raises(InputError, match="paid method"):
        sume_tool(client.jobs.get, generation_spend_cap_usd=1)
    with pytest.raises(InputError, match="AsyncSume"):
        sume_tools(fake, generation_spend_cap_usd=1)


def test_outside_a_graph_a_tool_refuses_what_needs_state(tools, client, fake):
    """It does not guess a business id, a take or an approval."""
    assert "business id" in tools["sume_generate_image"].invoke(image()).text
    assert "ToolNode" in tools["sume_generate_image"].invoke(image(another_take=True), CONFIG).text
    gated = sume_tool(client.image_router.generate, generation_spend_cap_usd=1, approve_above_usd=0)
    assert "approval" in gated.invoke(image(), CONFIG).text
    assert fake.submits == []
