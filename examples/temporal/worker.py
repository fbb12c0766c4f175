"""Set SUME_API_KEY, SUME_LEDGER_URL and TEMPORAL_ADDRESS, and run `python worker.py`."""

import asyncio
import os
from typing import Any

from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from activities import TIMEOUT, collect, submit


@workflow.defn
class OrderVideo:
    @workflow.run
    async def run(self, order_id: str, prompt: str) -> dict[str, Any]:
        receipt = await workflow.execute_activity(
            submit, args=[order_id, prompt], start_to_close_timeout=TIMEOUT
        )
        return await workflow.execute_activity(collect, receipt, start_to_close_timeout=TIMEOUT)


async def main() -> None:
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"])
    worker = Worker(client, task_queue="shop", workflows=[OrderVideo], activities=[submit, collect])
    await worker.run()


if __name__ == "__main__":
    asyncio.run(main())
