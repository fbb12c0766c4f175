"""What programs of the released commit stored and called still works."""

import base64
import pickle
from decimal import Decimal

import sume_client
from sume_client.testing import Charge
from tests.support.orders import teaser, video
from tests.support.released import run_released

PICKLER = """
    import base64, pickle
    import sume_client
    from sume_client.testing import FakeSume, sign_webhook
    from tests.support.orders import teaser, video

    def error_of(call):
        try:
            call()
        except sume_client.SumeError as error:
            return error

    fake = FakeSume()
    sume = fake.client()
    receipt, seen = video(sume, business_id="order"), []
    result = receipt.wait(on_progress=seen.append)
    body = fake.webhook_body(receipt.id)
    entries = [{"model": "kling-4", "prompt": "A mug"}]
    things = {
        "result": result,
        "progress": seen[0],
        "claim": sume.ledger.claims()[0],
        "spend": sume.ledger.spend("order"),
        "job": sume.jobs.get(receipt.id),
        "unset": sume_client.UNSET,
        "event": sume_client.verify_webhook(body, sign_webhook(body, "s"), "s"),
        "item": next(sume.batch(sume.video_router.generate, entries, generation_spend_cap_usd=1)),
        "cap_error": error_of(lambda: video(sume, take=1, generation_spend_cap_usd=0.1)),
        "charge": fake.charges[0],
        "request": fake.submits[0],
        "function": sume_client.verify_webhook,
    }
    sume.upload(b"a", content_type="image/png")
    things["upload"] = fake.uploads[0]
    sume.ledger.set_budget("poor", 0)
    things["budget_error"] = error_of(lambda: teaser(sume, business_id="poor"))
    fake.faults.drop().error("idempotency_conflict")
    things["conflict"] = error_of(lambda: teaser(sume))
    print(base64.b64encode(pickle.dumps(things)).decode())
"""


def test_pickles_of_the_release_load():
    """Whole, with defaults for the fields that are new, and they can be pickled again."""
    things = pickle.loads(base64.b64decode(run_released(PICKLER)))
    things = pickle.loads(pickle.dumps(things))
    assert all(map(repr, things.values()))
    job_id, price = things["result"].id, Decimal("0.8")
    assert type(things["result"].output) is sume_client.Artifact
    assert things["progress"].id == things["event"].job_id == things["charge"].id == job_id
    assert things["job"].to_dict()["data"]["job"]["id"] == job_id
    claim = things["claim"]
    assert (claim.job_id, claim.cost_usd, claim.tags, claim.model) == (job_id, price, {}, None)
    assert things["spend"].settled_usd == things["cap_error"].estimate_usd == price
    assert things["unset"] is sume_client.UNSET and things["function"] is sume_client.verify_webhook
    assert things["item"].result.status == "completed" and not things["item"].already_paid
    assert things["budget_error"].resets_at is None and type(things["charge"]) is Charge
    assert (things["request"].json["model"], things["upload"].size_bytes) == ("kling-4", 1)
    assert isinstance(things["conflict"], sume_client.OutcomeUnknownError)
    assert things["conflict"].status_code == 409


def test_the_releases_purchases_are_repeats(fake, connect, socket_options):
    """From an empty ledger, so it is the keys that match. Its saved receipts resume too."""
    script = """
        import json, sys
        from sume_client import Sume
        from tests.support.orders import teaser, video
        sume = Sume(api_key=sys.argv[1], base_url=sys.argv[2], ledger="memory://")
        print(json.dumps(teaser(sume, business_id="주문 1", take="b").to_dict()))
        print(json.dumps(video(sume, metadata={"a": 1.0}).to_dict()))
    """
    saved = run_released(script, fake.api_key, socket_options["base_url"]).splitlines()
    sume, ids = connect(**socket_options), [charge.id for charge in fake.charges]
    assert [sume.resume(receipt).wait().id for receipt in saved] == ids
    assert [
        teaser(sume, business_id="주문 1", take="b").id,
        video(sume, metadata={"a": 1}).id,
    ] == ids
    assert len(fake.charges) == 2
