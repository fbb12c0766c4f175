"""`models=`, `sume_list_models`, and the advice that comes with a refusal for price."""

import json
import re

import pytest

from sume_client import InputError
from sume_client.langgraph import sume_tool, sume_tools
from sume_client.overrides.demo.model import tool_call
from tests.langgraph.calls import image, video

CONFIG = {"configurable": {"thread_id": "order-1"}}
ALL = ["sume_generate_image", "sume_generate_video", "sume_list_models"]


@pytest.fixture
def make(client):
    def make(cap=2, **options):
        return {t.name: t for t in sume_tools(client, generation_spend_cap_usd=cap, **options)}

    return make


@pytest.fixture
def ask(make):
    return lambda call, **options: make(tools=ALL, **options)[call["name"]].invoke(call, CONFIG)


@pytest.fixture
def recorded_catalog(fake, shared_data):
    recorded = json.loads((shared_data / "recorded/open_catalog_subset_200.json").read_bytes())
    fake.faults.rewrite(lambda _: recorded, on="/v1/open/catalog")


def test_each_tool_shows_its_own_allowed_models(make):
    """A model that is newer than the document is shown in both, and spelling does not matter."""
    tools = make(models=[" Flux-2-Pro", "kling-4", "brand-new", "flux-2-pro"])
    assert tools["sume_generate_image"].args["model"]["enum"] == ["flux-2-pro", "brand-new"]
    assert tools["sume_generate_video"].args["model"]["enum"] == ["kling-4", "brand-new"]
    assert "gpt-image-2" not in json.dumps(tools["sume_generate_image"].args)


def test_another_model_is_refused(make_chat, fake):
    """The model is told which ones it may use."""
    chat = make_chat(models=["flux-2-pro", "kling-4"])
    refused, bought = chat.turn([image(model="gpt-image-2"), image(model="FLUX-2-pro")])
    assert (refused.status, bought.status) == ("error", "success") and "flux-2-pro" in refused.text
    assert [submit.json["model"] for submit in fake.submits] == ["flux-2-pro"]


def test_a_tool_with_no_allowed_model_is_not_offered(make, client):
    """Asking for it by name is an error."""
    assert "sume_generate_video" not in make(models=["flux-2-pro"])
    with pytest.raises(InputError, match="none of the models"):
        sume_tool(client.video_router.generate, generation_spend_cap_usd=1, models=["flux-2-pro"])


@pytest.mark.parametrize("models", ["flux-2-pro", [], [""], [None], 7])
def test_models_must_be_a_list_of_ids(make, models):
    """One id without a list would allow its letters."""
    with pytest.raises(InputError, match="models"):
        make(models=models)


def test_the_list_is_free_and_shows_only_allowed_models(ask, fake):
    """Cheapest first, and of one kind if the model asks for that."""
    models = ["veo-3.1", "wan-3.0", "flux-2-pro"]

    def listed(**arguments):
        text = ask(tool_call("sume_list_models", **arguments), models=models).text
        return [line.split()[0] for line in text.splitlines()]

    assert listed(kind=" Video") == ["wan-3.0", "veo-3.1"]
    assert listed(kind=None) == ["flux-2-pro", "wan-3.0", "veo-3.1"]
    assert "image, video" in ask(tool_call("sume_list_models", kind="music")).text
    assert "restyle" not in ask(tool_call("sume_list_models")).text
    assert fake.submits == []


def test_the_list_has_prices_durations_resolutions_and_constraints(ask, recorded_catalog):
    """As Sume's recorded catalog gives them."""
    text = ask(tool_call("sume_list_models", kind="video")).text
    assert text.startswith(
        "veo-3.1 (video) | price: $0.20 to $0.40 per second | duration in seconds: 4, 6, 8 | "
        "resolutions: 720p, 1080p | constraints: text-to-video only"
    )
    assert len(text) < 450


def test_a_missing_catalog_stops_nothing(ask, fake):
    """The list says so, and a refusal still has its estimate."""
    fake.faults.error("overloaded", on="/v1/open/catalog", rate=1)
    assert "cannot be read" in ask(tool_call("sume_list_models")).text
    assert "$2.00" in ask(video(model="veo-3.1"), cap=1).text


@pytest.mark.parametrize(
    ("call", "options", "estimate", "advice"),
    [
        (video(model="veo-3.1"), {"cap": 0.87}, "2.00", {"model": "wan-3.0"}),
        (
            video(model="veo-3.1"),
            {"cap": 0.87, "models": ["veo-3.1", "kling-4", "flux-2-pro"]},
            "2.00",
            {"model": "kling-4"},
        ),
        (image(num_images=4), {"cap": 0.07}, "0.20", {"num_images": 1}),
        (image(num_images=4), {"cap": 0.04}, "0.20", {"model": "flux-2-pro", "num_images": 1}),
    ],
)
def test_a_refusal_names_a_choice_that_is_then_bought(ask, fake, call, options, estimate, advice):
    """The estimate is the only amount in it, so the cap stays hidden."""
    text = ask(call, **options).text
    assert re.findall(r"\$([\d.]+\d)", text) == [estimate] and str(options["cap"]) not in text
    assert text.endswith(f"with {', '.join(f'{k}={v!r}' for k, v in advice.items())}.")
    assert ask(tool_call(call["name"], **call["args"] | advice), **options).status == "success"
    assert len(fake.charges) == 1


def test_a_refusal_names_no_choice_that_would_fail(ask, client, fake):
    """Not one over the cap, one that cannot use the input, or a change to a fixed field."""
    fake.prices["veo-3.1"] = 0.1
    assert "No cheaper" in ask(video(), cap=0.05).text
    assert "No cheaper" in ask(video(image_url="https://a.test/a.png"), cap=0.2).text
    method, fixed = client.video_router.generate, {"model": "kling-4"}
    tool = sume_tool(method, generation_spend_cap_usd=0.6, fixed=fixed)
    assert "No cheaper" in tool.invoke({}, CONFIG)


def test_a_refusal_can_name_a_cheaper_tier(ask, fake, recorded_catalog):
    """The catalog's cheapest option for the same model, checked with an estimate."""

    def by_quality(reply):
        if fake.requests[-1].json["input"].get("quality") != "low":
            reply["data"] |= {"usd": "0.2110", "usd_micros": 211_000}

    fake.faults.rewrite(by_quality, on="/v1/open/estimate", times=9)
    text = ask(image(resolution="1K"), cap=0.1).text
    assert "$0.22" in text and text.endswith("with quality='low'.")
