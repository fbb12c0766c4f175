import re
import subprocess
import sys
import time
from decimal import Decimal
from pathlib import Path

import httpx
import pytest

import sume_client
from sume_client import UNSET, AuthenticationError, InputError, SpendCapError
from sume_client.overrides.client import quote as quoting
from tests.support.environments import ROOT

CAP = {"generation_spend_cap_usd": 3}
IMAGE = {"model": "flux-2-pro", "prompt": "A cup", **CAP}
VIDEO = {"model": "kling-4", **CAP}
ESTIMATE = "/v1/open/estimate"


def estimates(fake):
    return [request for request in fake.requests if request.path == ESTIMATE]


def distinct(count):
    """Entries that cannot share an estimate."""
    return [{"image_urls": [f"https://a.test/{n}.png"]} for n in range(count)]


def test_a_quote_buys_nothing_and_knows_what_is_paid(fake, sume):
    """The charge equals the quote, and the same call is then free."""
    quote = sume.quote(sume.video_router.generate, **VIDEO)
    assert (quote.basis, quote.already_paid, quote.problems) == ("estimate", False, [])
    assert (fake.submits, sume.ledger.claims()) == ([], [])
    sume.video_router.generate(**VIDEO)
    assert quote.usd == fake.charges[0].usd == Decimal("0.80")
    sent = len(fake.requests)
    again = sume.quote(sume.video_router.generate, **VIDEO)
    assert (again.usd, again.already_paid, len(fake.requests)) == (0, True, sent)
    assert sume.quote(sume.video_router.generate, take=1, **VIDEO).usd == quote.usd


def test_runs_are_quoted_at_their_caps(fake, sume):
    """Sume enforces the cap and has no estimate, so nothing is sent."""
    entries = [{}, {}, {"generation_spend_cap_usd": 0.5}]
    plan = sume.quote_batch(sume.agent.completions.create, entries, instruction="A", **CAP)
    assert [(quote.usd, quote.basis) for quote in plan.items] == [(3, "cap")] * 2 + [(0.5, "cap")]
    assert (plan.total_usd, fake.requests) == (Decimal("6.50"), [])


def test_a_route_with_no_model_is_priced_and_checked(sume):
    """Its catalog row gives both."""
    arguments = {"video_url": "https://a.test/a.mp4", "preset_id": "ink", "resolution": "8K"}
    quote = sume.quote(sume.sume.remix.restyle.v1_0, **arguments, **CAP)
    assert quote.usd == Decimal("0.99")
    assert [problem.partition(":")[0] for problem in quote.problems] == ["resolution"]


def test_the_total_is_what_the_batch_would_buy(fake, sume):
    """A price over the cap and a missing price are problems, and neither is bought or counted."""
    fake.prices["qwen-image-layered"] = None
    entries = [
        {"num_images": 2},
        {"num_images": 2, "take": "b", "generation_spend_cap_usd": 0.05},
        {"model": "qwen-image-layered"},
    ]
    plan = sume.quote_batch(sume.image_router.generate, entries, **IMAGE)
    assert [quote.usd for quote in plan.items] == [Decimal("0.06"), Decimal("0.06"), None]
    assert [quote.entry for quote in plan.items] == entries
    over, unknown = plan.problems
    assert re.match(r"entry 1: generation_spend_cap_usd: .*\$0.06 is over the cap of \$0.05", over)
    assert unknown.startswith("entry 2: model: ")
    list(sume.batch(sume.image_router.generate, entries, **IMAGE))
    assert plan.total_usd == sum(charge.usd for charge in fake.charges)


def test_an_allowed_call_with_no_price_counts_as_its_cap(fake, sume):
    """The total must not suggest that it is free."""
    fake.prices["qwen-image-layered"] = None
    entries = [{"model": "qwen-image-layered", "allow_unpriced": True}]
    plan = sume.quote_batch(sume.image_router.generate, entries, **IMAGE)
    assert (plan.items[0].usd, plan.items[0].basis) == (None, "unpriced")
    assert (plan.total_usd, plan.problems) == (3, [])


IMAGE_PROBLEMS = [
    ({"resolution": "9K"}, "resolution", "'1080p'"),
    ({"resolution": "2k"}, "resolution", "'2K'"),
    ({"resolution": "720p"}, "resolution", "flux-2-pro takes one of 1K, 2K, 4K"),
    ({"num_images": "2"}, "num_images", "integer. It is '2'"),
    ({"num_images": True}, "num_images", "integer"),
    ({"num_images": 11}, "num_images", "10"),
    ({"num_images": 5, "model": "gpt-image-2"}, "num_images", "at most 4"),
    ({"quality": "High", "model": "gpt-image-2"}, "quality", "low, medium, high"),
    ({"aspect_ratio": "16:09"}, "aspect_ratio", "16:9"),
    ({"image_size": {"width": 1}}, "image_size", "height"),
    ({"image_urls": "https://a.test/a.png"}, "image_urls", "list"),
    ({"image_urls": ["https://a.test/a.png", "C:\\a.png"]}, "image_urls", "upload()"),
    ({"mask_url": Path("a.png")}, "mask_url", "upload"),
    ({"model": "Flux-2-Pro "}, "model", "Did you mean 'flux-2-pro'?"),
    ({"model": "kling-4"}, "model", "another method"),
    ({"promt": "A"}, "promt", "Did you mean 'prompt'?"),
    ({"\ufeffprompt": "A"}, "\ufeffprompt", r"'\ufeffprompt'. Did you mean 'prompt'?"),
    ({None: ["a cell past the last column"]}, "None", "no argument"),
    ({"prompt": UNSET}, "prompt", "required"),
    *[({"quality": cell}, "quality", "empty") for cell in ("", " \t", float("nan"))],
    ({"extra_body": {"resolution": "9K"}}, "resolution", "'9K'"),
]
VIDEO_PROBLEMS = [
    *[
        ({"image_url": url}, "image_url", "https")
        for url in ("photos/cup.png", "file:///a.png", "http://a.test/a", "https://a.test/a ")
    ],
    ({"duration": "5"}, "duration", "'auto'"),
    ({"duration": 60}, "duration", "at most 15"),
    ({"duration": 1}, "duration", "at least 2"),
    ({"duration": 5, "model": "veo-3.1"}, "duration", "4, 6, 8"),
    ({"image_url": "https://a.test/a.png", "model": "veo-3.1"}, "image_url", "not support"),
    ({"generate_audio": "TRUE"}, "generate_audio", "boolean"),
]


@pytest.mark.parametrize(
    ("router", "shared", "cases"),
    [("image_router", IMAGE, IMAGE_PROBLEMS), ("video_router", VIDEO, VIDEO_PROBLEMS)],
)
def test_a_wrong_value_is_listed_by_entry_and_field(fake, sume, router, shared, cases):
    """Each entry has exactly one problem, which names its cause."""
    plan = sume.quote_batch(getattr(sume, router).generate, [case[0] for case in cases], **shared)
    for index, (problem, (_, field, cause)) in enumerate(zip(plan.problems, cases, strict=True)):
        assert problem.startswith(f"entry {index}: {field}: ") and cause in problem
    assert fake.submits == []


def test_right_values_are_no_problem(sume):
    """Values are judged as they would be sent, and `extra_body` may hold new fields."""
    entries = [
        {"num_images": 2.0, "output_format": "jpg", "image_urls": ("https://a.test/a.png",)},
        {"num_images": Decimal(2), "image_size": {"width": 5, "height": 5}, "quality": UNSET},
        {"extra_body": {"seed": 7}, "metadata": {"a": [None]}, "business_id": 7, "timeout": 5},
    ]
    assert sume.quote_batch(sume.image_router.generate, entries, **IMAGE).problems == []
    assert sume.quote(sume.video_router.generate, duration="auto", **VIDEO).problems == []


def test_the_recorded_catalog_is_understood(fake, sume, shared_data):
    """Its `request_fields` say what a model needs, and what it must not be given."""
    recorded = httpx.Response(
        200, content=(shared_data / "recorded/open_catalog_subset_200.json").read_bytes()
    ).json()
    fake.faults.rewrite(lambda _: recorded, on="/v1/open/catalog")
    fake.prices["sync-lipsync-3"] = 1
    arguments = {"model": "sync-lipsync-3", "video_url": "https://a.test/a.mp4", "prompt": "A"}
    quote = sume.quote(sume.video_router.generate, **arguments, **CAP)
    assert [problem.partition(":")[0] for problem in quote.problems] == ["duration", "prompt"]


def test_what_would_stop_a_batch_is_a_problem(sume):
    """The other entries are still quoted."""
    entries = ["A cup", {"generation_spend_cap_usd": "1"}, {"business_id": ""}, {}]
    plan = sume.quote_batch(sume.image_router.generate, entries, **IMAGE)
    causes = ["dict", "generation_spend_cap_usd", "business_id"]
    assert all(cause in text for cause, text in zip(causes, plan.problems, strict=True))
    assert plan.total_usd == Decimal("0.03")
    with pytest.raises(InputError, match="list of dicts"):
        sume.quote_batch(sume.image_router.generate, {"prompt": "A"}, **IMAGE)
    with pytest.raises(InputError, match="paid method"):
        sume.quote(sume.jobs.get, **CAP)


def test_a_reused_key_is_a_problem(sume):
    """The key is paid for, but for another request."""
    sume.image_router.generate(idempotency_key="mine", **IMAGE)
    quote = sume.quote(sume.image_router.generate, idempotency_key="mine", num_images=2, **IMAGE)
    assert not quote.already_paid and quote.problems[0].startswith("idempotency_key: ")


def test_sending_stays_lenient(fake, sume):
    """A value that the catalog lacks is counted and bought, and is then no problem any more."""
    arguments = (sume.image_router.generate, [{"resolution": "720p"}])
    plan = sume.quote_batch(*arguments, **IMAGE)
    assert plan.problems and all(item.result for item in sume.batch(*arguments, **IMAGE))
    assert plan.total_usd == fake.charges[0].usd
    assert sume.quote_batch(*arguments, **IMAGE).problems == []


def test_a_quote_does_without_the_catalog_but_not_the_estimate(fake, connect):
    """A total that left out entries during an outage would be too low."""
    sume = connect(max_retries=0)
    fake.faults.error("overloaded", on="/v1/open/catalog", rate=1)
    assert sume.quote(sume.video_router.generate, **VIDEO).usd == Decimal("0.80")
    for code, error in [("overloaded", SpendCapError), ("unauthorized", AuthenticationError)]:
        fake.faults.error(code, on=ESTIMATE)
        with pytest.raises(error):
            sume.quote(sume.video_router.generate, **VIDEO)


def test_unreadable_media_is_that_entrys_problem(fake, sume):
    """The other entries keep their prices."""
    fake.faults.error("media_unreadable", on=ESTIMATE)
    plan = sume.quote_batch(sume.image_router.generate, distinct(2), **IMAGE)
    assert [quote.usd for quote in plan.items] == [None, Decimal("0.03")]
    assert len(plan.problems) == 1 and "media_unreadable" in plan.problems[0]


@pytest.mark.parametrize("model", ["flux-2-pro", "no-such-model"])
def test_entries_share_estimates(fake, sume, model):
    """Identical entries need one, and any number of prompts needs two."""
    entries = [{"prompt": f"Cup {n}"} for n in range(30)] + [{"num_images": 2}] * 30
    sume.quote_batch(sume.image_router.generate, entries, **IMAGE | {"model": model})
    assert len(estimates(fake)) == 3


def test_a_price_that_depends_on_the_prompt_is_asked_for_each(fake, sume):
    """As for a model that is priced by the character."""

    def by_length(reply):
        cents = len(fake.requests[-1].json["input"]["prompt"])
        reply["data"] |= {"usd": cents / 100, "usd_micros": cents * 10_000}

    fake.faults.rewrite(by_length, on=ESTIMATE, times=9)
    entries = [{"prompt": prompt} for prompt in ("aa", "a", "aaaa", "aaa", "aa")]
    plan = sume.quote_batch(sume.image_router.generate, entries, **IMAGE)
    assert [quote.usd * 100 for quote in plan.items] == [2, 1, 4, 3, 2]
    assert len(estimates(fake)) == 4


def test_estimates_follow_the_rate_limit_headers(fake, connect):
    """None is refused, across several quotes too, and room is left for a paid call."""
    fake.write_limit, fake.rate_window_seconds = 20, 1
    sume = connect(max_retries=0)
    for entries in (distinct(10), distinct(26)):
        plan = sume.quote_batch(sume.image_router.generate, entries, **IMAGE)
    sume.image_router.generate(**IMAGE)
    assert (plan.total_usd, fake.rate_limited) == (26 * Decimal("0.03"), [])


def test_without_headers_estimates_keep_to_the_lowest_known_limit(fake, sume, monkeypatch):
    """Scaled down here, to 10 in a window of 0.2 seconds."""
    monkeypatch.setattr(quoting, "DEFAULT_LIMIT", 10)
    monkeypatch.setattr(quoting, "WINDOW_SECONDS", 0.2)
    sume.quote(sume.video_router.generate, **VIDEO)
    times = []
    fake.faults.call(lambda _: times.append(time.monotonic()), on=ESTIMATE, times=99)
    sume.quote_batch(sume.image_router.generate, distinct(20), **IMAGE)
    assert times[-1] - times[0] >= 0.2


def test_a_429_is_waited_out(fake, sume):
    """Another program has used up the limit."""
    fake.faults.error("rate_limited", on=ESTIMATE, retry_after=0.1)
    began = time.monotonic()
    assert sume.quote(sume.video_router.generate, **VIDEO).usd == Decimal("0.80")
    assert time.monotonic() - began >= 0.1


def test_only_a_quote_imports_the_checker(fake, socket_options):
    """It needs pydantic, which a batch and the public names do not."""
    script = """
import sys
from sume_client import BatchQuote, Quote, Sume
sume = Sume(api_key=sys.argv[1], base_url=sys.argv[2])
call = (sume.agent.completions.create, [{"instruction": "A"}])
list(sume.batch(*call, generation_spend_cap_usd=1))
print("pydantic" in sys.modules)
sume.quote_batch(*call, generation_spend_cap_usd=1)
print("pydantic" in sys.modules)
"""
    command = [sys.executable, "-c", script, fake.api_key, socket_options["base_url"]]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert printed.split() == ["False", "True"]


def test_the_manuals_example_is_charged_what_it_quotes(fake, monkeypatch, tmp_path):
    """200 prompts from a CSV file become 200 files, through an interruption and three failures."""
    page = (ROOT / "docs/batches.md").read_text(encoding="utf-8")
    program = re.findall(r"(?ms)^```python\n(.*?)^```$", page)[0]
    program = re.sub(r"(?m)^Path\(.*\n", "", program)  # we have a longer file, as Excel saves it
    monkeypatch.chdir(tmp_path)
    rows = [f'"A cup, design {n}",{"16:9" if n % 2 else ""}' for n in range(200)]
    text = "\r\n".join(["prompt,aspect_ratio", *rows])
    Path("prompts.csv").write_text(text, encoding="utf-8-sig", newline="")
    client = fake.client()
    monkeypatch.setattr(sume_client, "Sume", lambda: client)

    def run(program):
        printed = []
        exec(program, {"print": printed.append})
        return Decimal(printed[0].removeprefix("This will cost $")), printed[1:]

    def interrupt(request):
        raise KeyboardInterrupt

    price = Decimal("0.03")
    fake.faults.skip(on="download", times=50).call(interrupt, on="download", when="before")
    with pytest.raises(KeyboardInterrupt):
        run(program)
    bought = len(fake.charges)
    assert 50 <= bought < 200 and len(estimates(fake)) == 4 + bought
    fake.fail_next_job(times=3)
    total, failures = run(program)
    assert (total, len(failures)) == ((200 - bought) * price, 3)
    assert run(program.replace("**shared)", "retry_failed=True, **shared)")) == (3 * price, [])
    kept = [charge.usd for charge in fake.charges if not charge.refunded]
    assert (len(fake.charges), sum(kept)) == (203, 200 * price)
    downloads = [r for r in fake.requests if r.kind == "download" and r.status == 200]
    assert len(list(Path("out").glob("[!.]*"))) == len(downloads) == 200

    rows = [{"num_images": "2"}, {"model": "flux2-pro"}]
    shared = {"model": "flux-2-pro", "prompt": "A cup", "generation_spend_cap_usd": 1}
    problems = client.quote_batch(client.image_router.generate, rows, **shared).problems
    assert "```text\n{}\n```".format("\n".join(problems)) in page
