"""Runs this project on loopback, with a simulated Sume and a scripted model. It spends no money."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from sume_client.overrides.demo.model import Rewording, ScriptedModel, tool_call
from sume_client.testing import FakeSume

#: The server sends nothing to LangChain, and does not look for a newer version.
OFFLINE = {
    "LANGSMITH_TRACING": "false",
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "OTEL_ENABLED": "false",
}
#: With a key in one of these, it would report its usage all the same.
NOT_PASSED_ON = ("LANGSMITH_", "LANGCHAIN_", "LANGGRAPH_", "OTEL_", "LSD_", "DD_", "SUME_")

reword = Rewording()


def one_video_a_message(messages: list[BaseMessage]) -> AIMessage:
    """Stands in for a chat model."""
    last = messages[-1]
    if last.type == "human":
        subject = re.sub(r"\[attachment:\d+\]", "", last.text)
        attached = re.findall(r"attachment:\d+", last.text)
        photo = {"image_url": attached[-1]} if attached else {}
        call = tool_call("sume_generate_video", model="kling-4", prompt=reword(subject), **photo)
        return AIMessage("", tool_calls=[call])
    if getattr(last, "status", None) == "error":
        return AIMessage(f"Sorry. {last.text}")
    files = json.loads(last.text).get("artifacts")
    return AIMessage(f"Here is your video: {files[0]['url']}" if files else "It is not ready yet.")


model = ScriptedModel(script=one_video_a_message)


def copy_project(folder: Path) -> Path:
    """The server writes files beside its project, so it gets a copy. That has no real settings."""
    ignore = shutil.ignore_patterns(".*", "__pycache__")
    return Path(shutil.copytree(Path(__file__).parent, folder / "project", ignore=ignore))


@contextmanager
def serve(
    project: Path, fake: FakeSume, sume_url: str, port: int, **popen_options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `langgraph dev` against `fake`, which is served at `sume_url`."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(NOT_PASSED_ON)} | OFFLINE
    env |= {
        "SUME_API_KEY": fake.api_key,
        "SUME_API_BASE_URL": sume_url,
        "SUME_LEDGER_URL": f"sqlite:///{project}/ledger.db",
        "SUME_WEBHOOK_SECRET": str(fake.webhook_secret),
        "SUME_WEBHOOK_URL": "https://shop.example/webhooks/sume",
        "CHAT_MODEL": "scripted",
        "USER_TOKENS": env.get("USER_TOKENS", "ann:ann-token,bob:bob-token"),
    }
    fake.webhooks.send_to(f"http://127.0.0.1:{port}/webhooks/sume")
    command = [sys.executable, "-m", "langgraph_cli", "dev", "--no-browser", "--no-reload"]
    command += ["--host=127.0.0.1", f"--port={port}", "--n-jobs-per-worker=10"]
    with subprocess.Popen(command, cwd=project, env=env, **popen_options) as server:
        try:
            yield server
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=2024)
    parser.add_argument("--job-seconds", type=float, default=10, help="how long a video takes")
    options = parser.parse_args()
    print(f"Open the graph 'agent' at http://127.0.0.1:{options.port} in a chat page or the SDK,")
    print("with the header 'Authorization: Bearer ann-token'.", flush=True)
    fake = FakeSume(job_seconds=options.job_seconds)
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory() as folder,
        fake.serve() as sume_url,
        serve(copy_project(Path(folder)), fake, sume_url, options.port) as server,
        fake.webhooks.running(),
    ):
        sys.exit(server.wait())


if __name__ == "__main__":
    main()
