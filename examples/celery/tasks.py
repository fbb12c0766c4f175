"""
Takes an order from submit to a stored video on Celery. No worker waits for Sume.

Set SUME_API_KEY, SUME_LEDGER_URL, CELERY_BROKER_URL and CELERY_RESULT_BACKEND. Then, here:

    celery --app tasks worker
    python -c "import tasks; print(tasks.order_video('acme/order-42', 'A cup').get())"
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from celery import Celery, Task
from celery.result import AsyncResult

from sume_client import Budget, Sume, SumeError

POLL_SECONDS = 15.0
REDELIVER_SECONDS = 600
MAX_RETRIES = 1000

app = Celery("videos")
app.conf.update(
    # Deliver a task again if its worker dies. Both tasks are safe to repeat.
    task_acks_late=True,
    task_reject_on_worker_lost=True,
    broker_transport_options={"visibility_timeout": REDELIVER_SECONDS},
)
# Every worker needs the same ledger. It holds the orders and the budget's total.
sume = Sume(ledger=os.environ["SUME_LEDGER_URL"], budgets=[Budget("campaign", 40)])


@contextmanager
def retrying(task: Task[Any, Any]) -> Iterator[None]:
    try:
        yield
    except SumeError as error:
        if not error.retryable:
            raise
        # Redis would deliver a second copy of a task that waits for longer than its timeout.
        countdown = min(error.retry_after or POLL_SECONDS, REDELIVER_SECONDS / 2)
        raise task.retry(exc=error, countdown=countdown) from error


@app.task(bind=True, max_retries=MAX_RETRIES)
def submit(task: Task[Any, Any], order_id: str, prompt: str) -> dict[str, Any]:
    with retrying(task):
        receipt = sume.with_options(business_id=order_id).video_router.generate(
            model="kling-4", prompt=prompt, generation_spend_cap_usd=1
        )
    return receipt.to_dict()


@app.task(bind=True, max_retries=MAX_RETRIES)
def collect(task: Task[Any, Any], receipt: dict[str, Any]) -> dict[str, Any]:
    with retrying(task):
        result = sume.resume(receipt).poll()
        if result is None:
            raise task.retry(countdown=POLL_SECONDS)
        path = sume.download(result.output, "videos")
    return {"file": str(path), "result": result.to_dict()}


def order_video(order_id: str, prompt: str) -> AsyncResult[dict[str, Any]]:
    return (submit.s(order_id, prompt) | collect.s()).delay()
