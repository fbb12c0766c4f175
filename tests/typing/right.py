"""A user's program that both type checkers must accept. It is never run."""

from collections.abc import AsyncIterator, Iterator
from decimal import Decimal
from typing import assert_type

from sume_client import AsyncReceipt, AsyncSume, Receipt, Result, Sume, SumeError, models
from sume_client.testing import FakeSume


def paid(sume: Sume, model_from_a_setting: str) -> None:
    receipt = sume.agent.completions.create(
        instruction="A teaser", generation_spend_cap_usd=2, business_id="order-42", take="retry"
    )
    assert_type(receipt, Receipt)
    assert_type(receipt.wait(), Result)
    sume.image_router.generate(
        model=model_from_a_setting,
        prompt="A cup",
        image_size={"width": 512, "height": 512},
        generation_spend_cap_usd=Decimal("0.25"),
    )
    sume.video_router.generate(
        model="newer-than-the-document",
        duration="auto",
        image_url=sume.upload("cup.png"),
        extra_body={"newer_than_the_document": True},
        generation_spend_cap_usd=0.5,
    )


def adopted(sume: Sume, bought: Receipt) -> None:
    create = sume.agent.completions.create
    assert_type(sume.adopt(create, id=bought.id, status_url=bought.status_url), Receipt)
    assert_type(sume.adopt(create, bought), Receipt)
    assert_type(sume.adopt(create, bought.wait()), Receipt)


def free(sume: Sume) -> None:
    job = sume.jobs.get("job_1").data.job
    assert_type(job, models.Job)
    assert_type(job.id, str)
    if job.result:
        assert_type(job.result.artifacts[0].url, str)
    assert_type(sume.jobs.list(status="failed"), Iterator[models.Job])


async def awaited(sume: AsyncSume) -> None:
    receipt = await sume.agent.completions.create(
        instruction="A teaser", generation_spend_cap_usd=2
    )
    assert_type(receipt, AsyncReceipt)
    assert_type((await sume.jobs.get("job_1")).data.job, models.Job)
    assert_type(sume.jobs.list(), AsyncIterator[models.Job])


def faces(error: SumeError) -> None:
    assert_type(error.idempotency_key, str | None)
    assert_type(FakeSume().client(), Sume)
    with Sume() as sume:
        assert_type(sume, Sume)
