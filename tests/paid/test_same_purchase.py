"""What makes two calls the same purchase, with no option set."""

import json
import unicodedata
from datetime import timedelta

import pytest

from sume_client import (
    AmbiguousRepeatError,
    BadRequestError,
    Budget,
    IdempotencyConflictError,
    InputError,
    OutcomeUnknownError,
    SpendCapError,
)
from tests.support.orders import teaser, video
from tests.support.released import RELEASES, run_released

ORDER = {"business_id": "order-42"}
DELIVERIES = [
    {"webhook_url": "https://shop.test/a"},
    {"webhook_url": "https://shop.test/b", "mode": "webhook"},
    {"mode": "sync", "wait_timeout_seconds": 1},
    {},
]
SIGNED = {
    "s3": "X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=K{n}%2Fs3&X-Amz-Date=2026{n}"
    "&X-Amz-Expires={n}&X-Amz-SignedHeaders=host&X-Amz-Security-Token=t{n}&X-Amz-Signature=s{n}",
    "s3, older": "AWSAccessKeyId=K{n}&Expires={n}&Signature=s{n}&x-amz-security-token=t{n}",
    "google": "x-goog-algorithm=GOOG4&x-goog-credential=K{n}&x-goog-date={n}&x-goog-signature={n}",
    "google, older": "GoogleAccessId=K{n}&Expires={n}&Signature=s{n}",
    "azure": "sv=2025-0{n}-05&st={n}&se={n}&sr=b&sp=r&skoid={n}&skt={n}&ske={n}&sig=s{n}%3D",
    "cloudfront": "Policy=p{n}&Signature=s{n}&Key-Pair-Id=K{n}",
}


def signed(n, kind="s3", path="cup.png", version="1"):
    return f"https://files.test/{path}?versionId={version}&{SIGNED[kind].format(n=n)}"


def tenant(sume, name, *, budget=True, tag=True):
    return sume.with_options(
        budgets=[Budget(f"tenant:{name}", 500, per="month", tz="Asia/Seoul")] * budget,
        tags={"tenant": name} if tag else {},
    )


@pytest.mark.parametrize("first", ["receipt", "lost reply", "lost ledger"])
def test_d3_an_order_with_another_delivery_is_one_purchase(fake, connect, any_ledger, first):
    sume = connect(ledger=any_ledger, max_retries=0)
    if first == "lost reply":
        fake.faults.drop()
        with pytest.raises(OutcomeUnknownError):
            video(sume, **ORDER, **DELIVERIES[0])
    else:
        video(sume if first == "receipt" else connect(), **ORDER, **DELIVERIES[0])
    ids = {video(sume, **ORDER, **delivery).id for delivery in DELIVERIES[1:]}
    [charge] = fake.charges
    assert (ids, sume.ledger.spend("order-42").total_usd) == ({charge.id}, charge.usd)


@pytest.mark.parametrize("has_ledger", [True, False])
@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("webhook_url", ["https://shop.test/a", "https://shop.test/b"]),
        ("image_url", [signed(1), signed(2)]),
        ("metadata", [{"trace": 1}, {"trace": 2}]),
    ],
)
def test_with_no_business_id_only_the_caller_can_tell(fake, connect, field, values, has_ledger):
    """The refusal names both ways out, and each of them works."""
    sume = connect()
    first = video(sume, **{field: values[0]})
    sume = sume if has_ledger else connect()
    with pytest.raises(
        AmbiguousRepeatError, match=r"business_id= or take=.*ignore_in_key"
    ) as caught:
        video(sume, **{field: values[1]})
    assert (caught.value.fields, len(fake.charges)) == ((field,), 1)
    assert video(sume, **{field: values[0]}).id == first.id
    assert video(sume, take=1, **{field: values[1]}).id == fake.charges[1].id


@pytest.mark.parametrize(
    ("field", "values"),
    [("image_url", [signed(1), signed(2)]), ("metadata", [{"trace": 1}, {"trace": 2}])],
)
def test_ignore_in_key_gets_the_first_job(fake, connect, sqlite_ledger, field, values):
    first = video(connect(ledger=sqlite_ledger), **{field: values[0]})
    ignoring = connect(ledger=sqlite_ledger, ignore_in_key=[field])
    assert (video(ignoring, **{field: values[1]}).id, len(fake.submits)) == (first.id, 1)


def test_mode_and_wait_never_make_a_new_purchase(fake, sume):
    assert len({video(sume, **delivery).id for delivery in DELIVERIES[2:]}) == 1


def test_a_mode_that_is_not_about_delivery_is_hashed(fake, sume):
    fake.add_route("/v1/kling/3.0/motion-control", catalog_id="motion")
    for mode in "std", "pro":
        path, body = "/v1/kling/3.0/motion-control", {"mode": mode}
        sume.request("POST", path, json=body, generation_spend_cap_usd=5, **ORDER)
    assert len(fake.charges) == 2


@pytest.mark.parametrize("kind", SIGNED)
def test_d4_a_url_that_is_signed_again_is_the_same_file(fake, sume, kind):
    """At any depth. Another path or version is another file."""

    def order(url):
        nested = {"model_params": {"masks": [{"url": url}]}}
        return video(sume, **ORDER, image_url=url, reference_image_urls=[url], **nested).id

    assert order(signed(1, kind)) == order(signed(2, kind))
    assert fake.submits[0].json["image_url"] == signed(1, kind)
    order(signed(1, kind, path="mug.png"))
    order(signed(1, kind, version="2"))
    assert len(fake.charges) == 3


@pytest.mark.parametrize("query", ["Expires={}", "sig={}", "Signature={}", "X-Amz-Date={}"])
def test_a_query_that_only_resembles_a_signature_is_hashed(fake, sume, query):
    for n in 1, 2:
        video(sume, **ORDER, image_url=f"https://files.test/render?{query.format(n)}")
    assert len(fake.charges) == 2


@pytest.mark.parametrize("has_ledger", [True, False])
@pytest.mark.parametrize(("order", "field"), [(video, "prompt"), (teaser, "instruction")])
def test_d5_spelling_makes_no_new_purchase(fake, connect, order, field, has_ledger):
    clean, sume = "A café\ncup", connect()
    spellings = [clean.replace("\n", end) for end in ("\r\n", "\r", "\n")]
    spellings += [unicodedata.normalize("NFD", clean), f"{clean} ", f"\ufeff {clean}\r\n"]
    ids = {order(sume if has_ledger else connect(), **{field: text}).id for text in spellings}
    assert [(charge.id, charge.body[field]) for charge in fake.charges] == [(*ids, clean)]
    assert order(sume, **{field: "A café cup"}).id not in ids


@pytest.mark.parametrize("second", [{"metadata": {"trace": 2}}, {}])
def test_d6_other_metadata_is_refused(fake, connect, any_ledger, second):
    sume = connect(ledger=any_ledger)
    video(sume, **ORDER, metadata={"trace": 1})
    with pytest.raises(AmbiguousRepeatError) as caught:
        video(sume, **ORDER, **second)
    assert (caught.value.fields, len(fake.submits)) == (("metadata",), 1)


def test_an_own_key_names_its_order_as_a_business_id_does(fake, sume):
    ids = {video(sume, idempotency_key="mine", **delivery).id for delivery in DELIVERIES}
    with pytest.raises(IdempotencyConflictError):
        video(sume, idempotency_key="mine", metadata={"trace": 2})
    assert ids == {charge.id for charge in fake.charges}


def test_a_corrected_delivery_is_bought_if_sume_stored_the_refusal(fake, sume):
    """Sume then answers the key with a conflict that names no job."""
    fake.faults.error("invalid_request").error("idempotency_conflict")
    with pytest.raises(BadRequestError):
        video(sume, **ORDER, **DELIVERIES[0])
    assert [video(sume, **ORDER, **DELIVERIES[1]).id] == [charge.id for charge in fake.charges]


@pytest.mark.parametrize("order", [ORDER, {}])
@pytest.mark.parametrize("differs", [{}, {"budget": False}, {"tag": False}])
@pytest.mark.parametrize("first", ["receipt", "lost reply", "pruned"])
def test_d7_no_tenant_gets_anothers_job(fake, connect, any_ledger, order, differs, first):
    sume = connect(ledger=any_ledger, budgets=[Budget("everyone", 2000, per="day")], max_retries=0)
    acme, bolt = tenant(sume, "acme", **differs), tenant(sume, "bolt", **differs)
    if first == "lost reply":
        fake.faults.drop()
        with pytest.raises(OutcomeUnknownError):
            video(acme, **order)
    else:
        video(acme, **order).wait()
    if first == "pruned":
        assert sume.ledger.prune(timedelta(0))
    with pytest.raises(AmbiguousRepeatError, match="tenant in the business id") as caught:
        video(bolt, **order, prompt="A cup ")
    assert caught.value.job_id is None and len(fake.submits) == 1
    assert "tenant:acme" not in str(caught.value.args) and "job_" not in str(caught.value)
    assert not sume.quote(bolt.video_router.generate, **QUOTED, **order).already_paid
    assert video(bolt, business_id="bolt/order-42").id == fake.charges[1].id


QUOTED = {"model": "kling-4", "prompt": "A cup", "generation_spend_cap_usd": 1}


def test_a_budget_or_tag_that_was_added_is_not_another_payer(fake, sume):
    assert video(sume).id == video(tenant(sume, "acme")).id
    assert video(tenant(sume, "acme"), take=1).id == video(sume, take=1).id


def test_d8_none_is_as_if_left_out(fake, connect):
    sume = connect(ignore_in_key=None, budgets=None)
    assert video(sume, duration=None).id == video(sume).id
    assert "duration" not in fake.submits[0].json


def test_a_null_that_the_last_release_sent_is_still_found(fake, connect, socket_options, tmp_path):
    """In case Sume accepted it."""
    script = """
        import httpx, sys
        from sume_client import Sume
        accept = httpx.MockTransport(lambda _: httpx.Response(202, json={"data": {"id": "job_1"}}))
        sume = Sume(api_key=sys.argv[1], base_url=sys.argv[2], ledger=sys.argv[3], transport=accept)
        order = {"model": "kling-4", "prompt": "A cup", "duration": None, "allow_unpriced": True}
        sume.video_router.generate(**order, generation_spend_cap_usd=1)
    """
    ledger = f"sqlite:///{tmp_path}/ledger.db"
    run_released(script, fake.api_key, socket_options["base_url"], ledger, release="0.2.0")
    assert video(connect(ledger=ledger, **socket_options), duration=None).id == "job_1"


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize("value", [nested(10_000), 10**5000], ids=["deep", "huge"])
def test_an_absurd_value_gets_our_own_error(fake, sume, value):
    attempts = [
        lambda: video(sume, take=value),
        lambda: video(sume, business_id=value),
        lambda: video(sume, generation_spend_cap_usd=value),
        lambda: video(sume, allow_unpriced=value),
        lambda: video(sume, metadata={"a": value}),
        lambda: sume.with_options(tags={"a": value}),
        lambda: sume.with_options(budgets=[value]),
        lambda: sume.ledger.set_budget("a", value),
        lambda: sume.ledger.claims(state=value),
        lambda: Budget("a", value),
        lambda: Budget("a", 1, per=value),
        lambda: Budget("a", 1, tz=value),
    ]
    for attempt in attempts:
        with pytest.raises((InputError, SpendCapError)):
            attempt()
    assert fake.requests == []


RELEASED_CALLS = [
    {},
    {"prompt": "A cup\r\n"},
    {"metadata": {"row": 1}},
    {"metadata": {"row": 2}},
    {"webhook_url": "https://shop.test/a", **ORDER},
    {"webhook_url": "https://shop.test/b", **ORDER},
    {"image_url": signed(1), "mode": "async", **ORDER},
    {"image_url": signed(2), "metadata": {"row": 1}, "idempotency_key": "mine"},
]


@pytest.mark.parametrize("release", RELEASES)
def test_each_call_of_a_release_still_gets_its_job(
    fake, connect, socket_options, durable_ledger, release
):
    """Also one whose reply was lost, and also after the API key has changed."""
    script = """
        import contextlib, json, sys
        from sume_client import OutcomeUnknownError, Sume
        sume = Sume(api_key=sys.argv[1], base_url=sys.argv[2], ledger=sys.argv[3], max_retries=0)
        for call in json.loads(sys.argv[4]):
            with contextlib.suppress(OutcomeUnknownError):
                sume.video_router.generate(**call)
    """
    fake.key_scope = "api_key"
    fake.faults.skip(times=5).drop()
    calls = json.dumps([QUOTED | call for call in RELEASED_CALLS])
    where = socket_options["base_url"], durable_ledger
    run_released(script, fake.api_key, *where, calls, release=release)
    bought = [charge.id for charge in fake.charges]
    assert len(bought) == len(RELEASED_CALLS)

    for api_key in fake.api_key, fake.add_key():
        sume = connect(api_key=api_key, ledger=durable_ledger, **socket_options)
        assert [video(sume, **call).wait().id for call in RELEASED_CALLS] == bought
    assert video(sume, **ORDER, image_url=signed(3)).id == bought[6]
    assert len(fake.charges) == len(bought)
    assert sume.ledger.spend("order-42").total_usd == 3 * fake.charges[0].usd


@pytest.mark.parametrize("ignored", [[], ["metadata"], ["project_id"]])
def test_a_batch_of_the_last_release_is_continued(
    fake, connect, socket_options, sqlite_ledger, ignored
):
    """Its entries now differ only in what the key leaves out. Each keeps its own job."""
    entries = [{"metadata": {"row": 1}}, {}, {"metadata": {"row": 2}}, {}, {"prompt": "A cup "}]
    entries += [{"project_id": "a"}, {"metadata": {"row": 2}}, {}]
    script = """
        import json, sys
        from sume_client import Sume
        entries, shared, options = map(json.loads, sys.argv[1:])
        sume = Sume(**options)
        items = sume.batch(sume.video_router.generate, entries, **shared)
        print(*[item.result.id for item in sorted(items, key=lambda item: item.index)])
    """
    options = {"api_key": fake.api_key, "ledger": sqlite_ledger, "ignore_in_key": ignored}
    options |= socket_options
    arguments = map(json.dumps, (entries, QUOTED, options))
    bought = run_released(script, *arguments, release="0.2.0").split()

    def run(sume, **shared):
        items = sume.batch(sume.video_router.generate, entries, **QUOTED, **shared)
        return [item.result.id for item in sorted(items, key=lambda item: item.index)]

    sume = connect(**options)
    assert run(sume) == run(sume) == bought and len(fake.charges) == len(entries)


def batch(sume, entries, **shared):
    items = sume.batch(sume.video_router.generate, entries, **QUOTED, **shared)
    return [item.error or item.result.id for item in sorted(items, key=lambda item: item.index)]


@pytest.mark.parametrize("options", [{}, {"ignore_in_key": ["project_id"]}])
def test_entries_that_are_the_same_purchase_are_takes_however_they_are_spelt(
    fake, connect, options
):
    sume = connect(**options)
    first = [{"image_url": signed(1), "prompt": "A cup\r\n"}, *[{"image_url": signed(1)}] * 2]
    again = [{"image_url": signed(n), **DELIVERIES[n % 2]} for n in (2, 3, 3)]
    assert batch(sume, first, **ORDER) == batch(sume, again, **ORDER)
    assert len(fake.charges) == 3


def test_entries_that_differ_in_an_ignored_field_are_takes(fake, connect):
    sume, entries = connect(ignore_in_key=["project_id"]), [{"project_id": "a"}, {}, {}]
    assert batch(sume, entries) == batch(sume, entries) and len(fake.charges) == 3


def test_entries_that_differ_only_in_metadata_need_their_own_takes(fake, sume):
    """Numbering them would buy row 1 again when row 0 is put before it."""
    rows = [{"metadata": {"row": n}} for n in range(2)]
    [problem] = sume.quote_batch(sume.video_router.generate, rows, **QUOTED).problems
    assert problem.startswith("entry 1:") and "metadata" in problem
    [bought] = batch(sume, rows[1:])
    refused, again = batch(sume, rows)
    assert (type(refused), again, len(fake.charges)) == (AmbiguousRepeatError, bought, 1)
    assert batch(sume, [rows[0] | {"take": "row 0"}, rows[1]]) == [fake.charges[1].id, bought]


def test_with_an_empty_ledger_a_call_that_dropped_its_metadata_is_refused(fake, connect):
    """Sume's conflict shows that the first call had something that this one lacks."""
    video(connect(), metadata={"user": "alice"})
    with pytest.raises(AmbiguousRepeatError):
        video(connect())


def test_a_pruned_calls_own_conflict_is_not_ambiguous(fake, sume):
    """The ledger still knows that its metadata is the same, so it is the delivery that differs."""
    first = video(sume, **ORDER, metadata={"a": 1}, **DELIVERIES[0]).wait()
    sume.ledger.prune(timedelta(0))
    assert video(sume, **ORDER, metadata={"a": 1}, **DELIVERIES[1]).id == first.id


def test_a_lost_job_of_the_last_release_can_be_closed(fake, connect, socket_options, sqlite_ledger):
    """Today's key leads to that job too, so both claims are closed."""
    script = """
        import json, sys
        from sume_client import Sume
        sume = Sume(api_key=sys.argv[1], base_url=sys.argv[2], ledger=sys.argv[3])
        sume.video_router.generate(**json.loads(sys.argv[4]))
    """
    call = QUOTED | ORDER | DELIVERIES[0]
    where = socket_options["base_url"], sqlite_ledger
    run_released(script, fake.api_key, *where, json.dumps(call), release="0.2.0")
    sume = connect(ledger=sqlite_ledger, **socket_options)
    fake.forget_job(video(sume, **call).id)
    sume.ledger.resolve(fake.charges[0].id, nothing_bought=True)
    assert video(sume, **call).wait().id == fake.charges[1].id
