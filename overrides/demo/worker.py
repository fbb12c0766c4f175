"""A worker process that takes one order, for the demo to kill."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .agents import Connection, open_agent


@contextmanager
def start_worker() -> Iterator[subprocess.Popen[str]]:
    """Start a worker. It does its slow imports, and then waits for `send_order`."""
    command = [sys.executable, "-c", f"from {__name__} import take_order; take_order()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as worker:
        try:
            yield worker
        finally:
            worker.kill()


def send_order(
    worker: subprocess.Popen[str], connection: Connection, order: str, text: str
) -> None:
    """Give the worker its order, and wait until the process has ended."""
    worker.communicate(json.dumps([connection, order, text]))


def take_order() -> None:
    connection, order, text = json.load(sys.stdin)
    with open_agent(Connection(*connection), seed=1) as agent:
        agent.ask(order, text)
