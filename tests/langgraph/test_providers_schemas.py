"""The tools' schemas as each provider's LangChain package would send them. Nothing is sent."""

import copy
import json

import anthropic
import jsonschema
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import ChatOpenAI
from openai.lib._pydantic import _ensure_strict_json_schema

from sume_client.langgraph import sume_tool, sume_tools
from sume_client.overrides.client.checks import method_fields
from sume_client.overrides.demo.model import tool_call
from tests.support.released import run_released

CONFIG = {"configurable": {"thread_id": "order-1"}}
OFFLINE = {"api_key": "unused", "base_url": "http://127.0.0.1:1"}
#: Shapes that Sume's whole document may have, none with a description.
AWKWARD = {
    "fps": {"type": "integer", "enum": [24, 30]},
    "style_ids": {"type": "array", "items": {"type": "string", "maxLength": 9}, "minItems": 2},
    "weights": {"type": "object", "additionalProperties": {"type": "number"}},
    "seed": {},
    "voice": {"anyOf": [{"type": "string", "minLength": 1}, {"type": "null"}]},
    "layers": {
        "type": "array",
        "items": {
            "type": "object",
            "properties": {"logo_url": {"type": "string"}, "x": {"type": "number", "minimum": 0}},
            "required": ["logo_url"],
        },
    },
}


@pytest.fixture
def tools(client, monkeypatch):
    names = ["sume_agent_completion", "sume_generate_image", "sume_generate_video"]
    names += ["sume_get_result", "sume_list_models"]
    options = {"generation_spend_cap_usd": 2}
    made = sume_tools(client, tools=names, **options)
    made.append(sume_tool(client.sume.remix.restyle.v1_0, **options))
    made.append(sume_tool(client.image_router.generate, name="few", models=["a", "b"], **options))
    nested = {"type": "object", "properties": AWKWARD, "required": []}
    for name, schema in {**AWKWARD, "image_size": nested}.items():
        monkeypatch.setitem(method_fields("image_router.generate"), name, schema)
    made.append(sume_tool(client.image_router.generate, name="awkward", **options))
    return {tool.name: tool for tool in made}


def for_openai(tools, strict=True):
    bound = ChatOpenAI(model="gpt-5", **OFFLINE).bind_tools(list(tools.values()), strict=strict)
    return {t["function"]["name"]: t["function"]["parameters"] for t in bound.kwargs["tools"]}


def for_anthropic(tools):
    model = ChatAnthropic(model="claude-sonnet-4-5", **OFFLINE)
    bound = model.bind_tools(list(tools.values()), strict=True)
    return {tool["name"]: tool["input_schema"] for tool in bound.kwargs["tools"]}


def parts(schema):
    yield schema
    inner = [*schema.get("properties", {}).values(), *schema.get("anyOf", [])]
    for each in inner + ([schema["items"]] if "items" in schema else []):
        yield from parts(each)


def blanks(schema):
    """What a strict model writes in each field that it does not use."""
    empty = {"string": "", "array": []}
    return {name: empty.get(field.get("type")) for name, field in schema["properties"].items()}


def test_openais_own_sdk_finds_nothing_to_make_stricter(tools):
    """Every object is closed and has all its fields required. Binding changes no tool."""
    before = for_openai(tools, strict=None)
    for schema in for_openai(tools).values():
        stricter = copy.deepcopy(schema)
        assert _ensure_strict_json_schema(stricter, path=(), root=stricter) == schema
        assert all("type" in part or "anyOf" in part for part in parts(schema))
    assert for_openai(tools, strict=None) == before


def test_anthropics_own_sdk_finds_nothing_unsupported(tools):
    """It would move such a keyword into the description. Some releases drop an enum's type."""
    for schema in for_anthropic(tools).values():
        transformed = anthropic.transform_schema(schema)
        for part in [*parts(schema), *parts(transformed)]:
            if "enum" in part:
                part.pop("type", None)
        assert transformed == schema


def test_h10_the_default_tools_fit_anthropics_strict_limits(client):
    """A request may have 16 parameters with a union type, and 24 that are optional."""
    tools = {tool.name: tool for tool in sume_tools(client, generation_spend_cap_usd=2)}
    # Some releases of langchain-anthropic make every field required, and some send it as it is.
    for schemas in (for_anthropic(tools).values(), [tool.args_schema for tool in tools.values()]):
        every = [part for schema in schemas for part in parts(schema)]
        unions = [part for part in every if "anyOf" in part or isinstance(part["type"], list)]
        optional = [n for p in every for n in p.get("properties", ()) if n not in p["required"]]
        assert 0 < len(unions) <= 16 and len(optional) <= 24


def test_geminis_converter_keeps_every_field_without_a_warning(tools, caplog):
    """Descriptions, enums and what is optional all arrive."""
    model = ChatGoogleGenerativeAI(model="gemini-2.5-flash", **OFFLINE)
    (converted,) = model._format_tools(model.bind_tools(list(tools.values())).kwargs["tools"])
    shown = {each.name: each.parameters for each in converted.function_declarations}
    for name, schema in for_openai(tools, strict=None).items():
        assert shown[name].required == schema["required"]
        assert {field: each.description for field, each in shown[name].properties.items()} == {
            field: each["description"] for field, each in schema["properties"].items()
        }
    video = shown["sume_generate_video"].properties
    assert "720p" in video["resolution"].enum and video["duration"].type == "INTEGER"
    assert shown["few"].properties["model"].enum == ["a", "b"]
    assert caplog.records == []


def test_every_field_has_a_description(tools):
    """Where the document has none, it is made from the name and the limits."""
    schemas = for_openai(tools)
    objects = [part for schema in schemas.values() for part in parts(schema)]
    assert all(f["description"] for part in objects for f in part.get("properties", {}).values())
    fields = schemas["awkward"]["properties"]
    assert fields["fps"]["description"] == "The fps. One of [24, 30]."
    assert fields["style_ids"]["description"].startswith("The style ids. Minimum items: 2.")


@pytest.mark.parametrize("convert", [for_openai, for_anthropic])
def test_t9_a_strict_model_can_ask_for_text_to_image(tools, fake, convert):
    """It must write every field, and a blank leaves a field out."""
    schema, wanted = convert(tools)["sume_generate_image"], {"model": "flux-2-pro", "prompt": "A"}
    arguments = blanks(schema) | wanted
    jsonschema.validate(arguments, schema)
    for each in (arguments, wanted):
        assert tools["sume_generate_image"].invoke(each, CONFIG).count("completed") == 1
    assert [charge.body for charge in fake.charges] == [wanted]


def test_what_a_strict_schema_cannot_say_is_still_sent_and_enforced(tools, fake):
    """An object with free keys arrives as JSON text, and the limits hold."""
    schema = for_openai(tools)["awkward"]
    nested = schema["properties"]["image_size"]["anyOf"][0]

    def arguments(**change):
        given = {"weights": '{"a": 1}', "layers": [{"logo_url": "u", "x": None}], **change}
        call = {"model": "flux-2-pro", "prompt": "A", "image_size": blanks(nested) | given}
        return blanks(schema) | call

    jsonschema.validate(arguments(), schema)
    for name, wrong in {"fps": 25, "style_ids": ["a"], "weights": "{"}.items():
        assert f"image_size.{name}" in tools["awkward"].invoke(arguments(**{name: wrong}), CONFIG)
    for each in (arguments(), arguments(weights={"a": 1})):
        tools["awkward"].invoke(each, CONFIG)
    (charge,) = fake.charges
    assert charge.body["image_size"] == {"weights": {"a": 1}, "layers": [{"logo_url": "u"}]}


def test_the_same_arguments_give_the_keys_of_the_release(tools, fake):
    """Also when a strict model adds a null for every other field."""
    image = {"model": " Flux-2-Pro", "prompt": "A cup\n"}
    calls = [
        ("sume_agent_completion", {"instruction": 7}),
        ("sume_generate_image", image),
        ("sume_generate_image", image | {"num_images": "2", "resolution": "2k", "mask_url": ""}),
        ("sume_generate_image", image | {"image_size": {"width": "512", "height": 512.0}}),
        ("sume_generate_image", image | {"image_size": " square_hd", "aspect_ratio": "AUTO"}),
        ("sume_generate_video", {"model": "kling-4", "duration": "Auto", "resolution": "4k"}),
        ("sume_generate_video", {"model": "kling-4", "duration": "5", "generate_audio": "no"}),
        ("sume_generate_video", {"model": "wan-3.0", "reference_image_urls": [" https://a.test"]}),
    ]
    script = """
        import json, sys
        from sume_client.langgraph import sume_tools
        from sume_client.testing import FakeSume
        fake = FakeSume()
        tools = {tool.name: tool for tool in sume_tools(fake.client(), generation_spend_cap_usd=2)}
        for name, arguments in json.loads(sys.argv[1]):
            tools[name].invoke(arguments, {"configurable": {"thread_id": "order-1"}})
            print(fake.charges[-1].idempotency_key)
    """
    released = run_released(script, json.dumps(calls)).split()
    for name, arguments in calls:
        for each in (arguments, dict.fromkeys(tools[name].args) | arguments):
            tools[name].invoke(tool_call(name, **each), CONFIG)
    assert [charge.idempotency_key for charge in fake.charges] == released
