"""The two steps of an order. Both are safe to repeat, and neither waits for Sume's job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError

from sume_client import AsyncSume, Budget, SumeError

POLL = timedelta(seconds=15)
TIMEOUT = timedelta(minutes=5)  # after this, the step of a worker that died is run again
sume = AsyncSume(ledger=os.environ["SUME_LEDGER_URL"], budgets=[Budget("campaign", 40)])


@contextmanager
def retrying() -> Iterator[None]:
    try:
        yield
    except SumeError as error:
        name, delay = type(error).__name__, timedelta(seconds=error.retry_after or 0) or POLL
        raise ApplicationError(
            *error.args, type=name, non_retryable=not error.retryable, next_retry_delay=delay
        ) from error


@activity.defn
async def submit(order_id: str, prompt: str) -> dict[str, Any]:
    with retrying():
        receipt = await sume.with_options(business_id=order_id).video_router.generate(
            model="kling-4", prompt=prompt, generation_spend_cap_usd=1
        )
    return receipt.to_dict()


@activity.defn
async def collect(receipt: dict[str, Any]) -> dict[str, Any]:
    with retrying():
        result = await sume.resume(receipt).poll()
        if result is None:  # a retry frees the worker, and adds nothing to the workflow's history
            raise ApplicationError("The job is still running.", next_retry_delay=POLL)
        path = await sume.download(result.output, "videos")
    return {"file": str(path), "result": result.to_dict()}
