"""Runs the service on loopback, with a simulated Sume and a scripted model. It spends no money."""

import argparse
import json
import tempfile
from contextlib import suppress

import uvicorn
from langchain_core.messages import AIMessage, BaseMessage

from sume_client.overrides.demo.model import ScriptedModel, tool_call
from sume_client.testing import FakeSume

from .app import create_app

USAGE = """
Ask for a video, and read the thread again after {seconds:g} seconds:

    curl {url}/tenants/acme/threads/1 -H 'idempotency-key: message-1' --json '{{"text": "A fox"}}'
    curl {url}/tenants/acme/threads/1
    curl {url}/tenants/acme/spend
"""


def one_video_a_message(messages: list[BaseMessage]) -> AIMessage:
    """Stands in for a chat model."""
    last = messages[-1]
    if last.type == "human":
        call = tool_call("sume_generate_video", model="kling-4", prompt=last.text)
        return AIMessage("", tool_calls=[call])
    if getattr(last, "status", None) == "error":
        return AIMessage(f"Sorry. {last.text}")
    files = json.loads(last.text).get("artifacts")
    return AIMessage(f"Here is your video: {files[0]['url']}" if files else "It is not ready yet.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.service", description=__doc__)
    parser.add_argument("--postgres", metavar="URL", help="default: SQLite, in a temporary folder")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--job-seconds", type=float, default=10, help="how long a video takes")
    options = parser.parse_args()

    url = f"http://127.0.0.1:{options.port}"
    fake = FakeSume(job_seconds=options.job_seconds)
    fake.webhooks.send_to(f"{url}/webhooks/sume")
    with tempfile.TemporaryDirectory() as folder, fake.webhooks.running():
        database_url = options.postgres or f"sqlite:///{folder}/service.db"
        app = create_app(
            # In production: AsyncSume(ledger=database_url)
            fake.async_client(ledger=database_url),
            ScriptedModel(script=one_video_a_message),
            database_url=database_url,
            webhook_url="https://shop.example/webhooks/sume",
            webhook_secret=fake.webhook_secret,
        )
        print(USAGE.format(url=url, seconds=options.job_seconds), flush=True)
        with suppress(KeyboardInterrupt):  # some versions of uvicorn raise it after Ctrl-C
            uvicorn.run(app, host="127.0.0.1", port=options.port)


if __name__ == "__main__":
    main()
