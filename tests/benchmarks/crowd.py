"""Many submits at once."""

import asyncio
import itertools
import time

import httpx

from sume_client import AsyncSume
from tests.benchmarks import stub
from tests.benchmarks.rounds import interleave, show
from tests.support.orders import teaser


def measure():
    takes = itertools.count()

    async def ours(count):
        async with AsyncSume(api_key="key", base_url=url, ledger="memory://") as sume:
            await asyncio.gather(*(teaser(sume, take=next(takes)) for _ in range(count)))

    async def default_httpx(count):
        # With its default timeout, most of these would fail while they wait for the pool.
        async with httpx.AsyncClient(base_url=url, timeout=600) as client:
            await asyncio.gather(*(client.post("/v1/a", json={"a": 1}) for _ in range(count)))

    def timed(clock, crowd, count):
        began = clock()
        asyncio.run(crowd(count))
        return clock() - began

    with stub.serving() as url:
        took = interleave(
            {
                "ours": lambda: timed(time.perf_counter, ours, 1_000),
                "httpx": lambda: timed(time.perf_counter, default_httpx, 1_000),
                "few": lambda: timed(time.process_time, ours, 100) / 100,
                "many": lambda: timed(time.process_time, ours, 1_000) / 1_000,
            },
            3,
        )
    return [
        (
            "1,000 concurrent submits",
            f"{took['ours'] / took['httpx']:.3f} of default httpx's {took['httpx']:.1f} s",
            "0.1 or less",
        ),
        (
            "CPU a call, 1,000 at once",
            f"{took['many'] / took['few']:.2f} times that of 100",
            "1.5 or less",
        ),
    ]


if __name__ == "__main__":
    show(measure())
