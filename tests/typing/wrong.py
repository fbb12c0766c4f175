"""
A user's program in which each marked line must fail both type checkers. It is never run.

The mark is a word that the checker's message must hold, so that no line fails for another reason.
"""

import sume_client
from sume_client import AsyncSume, Sume


def without_the_cap(sume: Sume) -> None:
    sume.agent.completions.create(instruction="A teaser")  # fails: generation_spend_cap_usd
    sume.image_router.generate(model="m", prompt="A cup")  # fails: generation_spend_cap_usd
    sume.video_router.generate(model="m")  # fails: generation_spend_cap_usd
    sume.video_router.generate(model="m", generation_spend_cap_usd=None)  # fails: None
    sume.video_router.generate(model="m", generation_spend_cap_usd="2")  # fails: Decimal


def misspelled(sume: Sume) -> None:
    video, image = sume.video_router.generate, sume.image_router.generate
    video(model="m", promt="A cup", generation_spend_cap_usd=1)  # fails: promt
    image(model="", prompt="", image_size={"widht": 1}, generation_spend_cap_usd=1)  # fails: Param
    image(model="m", prompt="p", image_urls="u", generation_spend_cap_usd=1)  # fails: image_urls
    sume.jobs.list(status="faild")  # fails: faild
    print(sume.jobs.get("job_1").data.job.statsu)  # fails: statsu
    print(sume.jbos)  # fails: jbos
    print(sume_client.Sumee)  # fails: Sumee
    print(sume_client.models.Jbo)  # fails: Jbo


async def awaited(sume: AsyncSume) -> None:
    await sume.agent.completions.create(instruction="A teaser")  # fails: generation_spend_cap_usd
    await sume.jobs.get("job_1", timout=1)  # fails: timout
    print(sume.jobs.get("job_1").data)  # fails: data
