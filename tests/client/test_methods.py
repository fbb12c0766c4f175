"""The generated methods, as a user meets them."""

from decimal import Decimal

import pytest

from sume_client import InputError, NotFoundError, SpendCapError
from tests.support.orders import teaser, video


def test_only_what_was_given_is_sent(fake, sume):
    """No default of the document's is filled in."""
    sume.image_router.generate(model="gpt-image-2", prompt="é", generation_spend_cap_usd=1)
    assert fake.submits[0].body == '{"model":"gpt-image-2","prompt":"é"}'.encode()


def test_a_cap_in_the_body_is_part_of_the_run(fake, sume):
    """Equal amounts are one run, whatever their type, and another amount is another."""
    for cap in (2, 2.0, Decimal("2.00"), Decimal("2.5")):
        teaser(sume, generation_spend_cap_usd=cap)
    assert [charge.body["generation_spend_cap_usd"] for charge in fake.charges] == [2, 2.5]


def test_extra_body_is_sent_and_priced(fake, sume):
    """A dearer model cannot slip past the estimate that way."""
    video(sume, extra_body={"duration": 5})
    assert fake.charges[0].body["duration"] == 5
    with pytest.raises(SpendCapError, match="over the cap"):
        video(sume, extra_body={"model": "veo-3.1"})


@pytest.mark.parametrize("order", [teaser, video])
def test_extra_body_cannot_change_the_cap(fake, sume, order):
    """Nothing is sent."""
    for cap in (99, None):
        with pytest.raises(SpendCapError, match="not inside the body"):
            order(sume, extra_body={"generation_spend_cap_usd": cap})
    assert fake.requests == []


def test_a_remix_has_a_short_name(fake, sume):
    """`sume.remix` and `sume.sume.remix` make the same purchase, and so do the lite ones."""
    request = {
        "video_url": "https://media.example.test/a.mp4",
        "image_urls": ["https://media.example.test/a.png"],
        "generation_spend_cap_usd": 3,
    }
    for short, long in ((sume.remix, sume.sume.remix), (sume.remix_lite, sume.sume.remix_lite)):
        first, second = (each.object_swap.v1_0(**request) for each in (short, long))
        assert first.idempotency_key == second.idempotency_key
    assert len(fake.charges) == 2


@pytest.mark.parametrize(
    "arguments",
    [
        {"business_id": ""},
        {"business_id": "a\r\nX-Evil: 1"},
        {"business_id": "x" * 256},
        {"take": 1.5},
        {"take": True},
        {"take": None},
        {"idempotency_key": "é"},
        {"idempotency_key": " "},
        {"allow_unpriced": "false"},
        {"timeout": -1},
    ],
    ids=str,
)
def test_a_bad_term_is_named(fake, sume, arguments):
    """Nothing is sent or recorded."""
    with pytest.raises(InputError, match=next(iter(arguments))):
        video(sume, **arguments)
    assert (fake.requests, sume.ledger.claims()) == ([], [])


def test_a_key_does_not_stick_to_later_requests(fake, sume):
    """Only the paid call has one."""
    sume.jobs.get(video(sume, idempotency_key="mine").id)
    assert [request.idempotency_key for request in fake.requests] == [None, "mine", None]


def test_job_routes_give_typed_models(fake, sume):
    """The envelope is kept, and so is a status that is new to us."""
    receipt = video(sume)
    assert sume.jobs.status(receipt.id).data.sume_status == "completed"
    assert sume.jobs.result(f" {receipt.id}\n").data.result.artifacts[0].type == "video"
    fake.faults.rewrite(lambda reply: reply["data"]["job"].update(status="paused"), on="any")
    assert sume.jobs.get(receipt.id).data.job.status == "paused"


@pytest.mark.parametrize("job_id", ["..", ".", "", None, "../me", "a/../../me", "..\\me"])
def test_an_id_cannot_change_the_route(fake, sume, job_id):
    """It is refused."""
    with pytest.raises(InputError, match="would change the route"):
        sume.jobs.get(job_id)
    assert fake.requests == []


def test_an_id_stays_text(fake, sume):
    """Its slashes and marks are quoted."""
    with pytest.raises(NotFoundError):
        sume.jobs.get("a/status?b#c%")
    assert fake.requests[0].url.endswith("/v1/jobs/a%2Fstatus%3Fb%23c%25")


def test_a_list_follows_the_cursor_lazily(fake, sume):
    """A page is asked for when its first job is."""
    ids = {video(sume, take=take).id for take in range(5)}
    before = len(fake.requests)
    jobs = sume.jobs.list(limit=2)
    first = next(jobs)
    assert len(fake.requests) == before + 1
    assert {job.id for job in (first, *jobs)} == ids
    assert len(fake.requests) == before + 3


def test_a_list_stops_when_the_cursor_repeats(fake, sume, caplog):
    """It warns, and gives no job twice."""
    ids = [video(sume, take=take).id for take in range(2)]
    page = {"data": {"jobs": [{"id": job_id} for job_id in ids], "next_cursor": ids[0]}}
    fake.faults.rewrite(lambda _: page, on="GET /v1/jobs", rate=1)
    assert [job.id for job in sume.jobs.list()] == ids
    assert "repeated a cursor" in caplog.text
