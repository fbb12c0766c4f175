"""What the generated methods do with `None`, and with arguments past a limit."""

import tracemalloc

import pytest

from sume_client import InputError, SumeError
from tests.runtime.unsendable import UNSENDABLE
from tests.support.orders import video

CAP = {"generation_spend_cap_usd": 2}


def test_none_is_the_same_purchase_as_leaving_the_field_out(fake, sume):
    """Whichever comes first, and through `request` too."""
    body = {"model": "kling-4", "prompt": "A mug"}
    first = sume.video_router.generate(**body, duration=None, metadata=None, **CAP)
    second = sume.video_router.generate(**body, **CAP)
    third = sume.request("POST", "/v1/video-router/generate", json={**body, "mode": None}, **CAP)
    assert first.id == second.id == third.id
    assert [each.json for each in fake.submits] == [body]


def test_a_quote_has_no_problem_with_none_for_an_optional_field(sume):
    quote = sume.quote(sume.video_router.generate, model="kling-4", duration=None, **CAP)
    assert not quote.problems


@pytest.mark.parametrize("field", ["prompt", "reference_image_urls"])
def test_text_past_the_limit_is_refused_before_it_is_copied(fake, sume, field):
    """One long text, or many that are each under the limit."""
    video(sume)  # loads the modules
    value = " é\r\n" * 2**23 if field == "prompt" else ["a" * 2**23] * 30
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="larger than 16 MiB"):
            video(sume, **{field: value})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**22
    assert len(fake.submits) == 1


@pytest.mark.parametrize("value", UNSENDABLE.values(), ids=UNSENDABLE)
@pytest.mark.parametrize(
    "call",
    [
        lambda sume, value: video(sume, prompt=value),
        lambda sume, value: video(sume, model=value),
        lambda sume, value: video(sume, metadata={"a": value}),
        lambda sume, value: video(sume, extra_body={"a": value}),
        lambda sume, value: sume.jobs.get(value),
        lambda sume, value: list(sume.jobs.list(limit=value)),
        lambda sume, value: sume.request(value, "/v1/jobs"),
        lambda sume, value: sume.request("GET", value),
        lambda sume, value: sume.request("GET", "/v1/jobs", params=value),
        lambda sume, value: sume.request("PUT", "/v1/new", json=value, paid=False),
    ],
    ids=["prompt", "model", "nested", "extra", "id", "query", "method", "path", "params", "json"],
)
def test_deep_nesting_and_huge_numbers_are_refused(fake, sume, call, value):
    with pytest.raises(SumeError) as refusal:
        call(sume, value)
    assert len(str(refusal.value)) < 500
    assert fake.requests == []


@pytest.mark.parametrize("value", UNSENDABLE.values(), ids=UNSENDABLE)
def test_a_quote_lists_deep_nesting_and_huge_numbers_as_problems(sume, value):
    quote = sume.quote(sume.video_router.generate, model="kling-4", duration=value, **CAP)
    assert [problem.partition(":")[0] for problem in quote.problems] == ["duration"]
