"""The example service, started by its own command and used over HTTP."""

import os
import signal
import subprocess
import sys
import time

import httpx
import pytest

from tests.support.environments import ROOT
from tests.support.servers import free_port


def eventually(read):
    deadline = time.monotonic() + 25  # less than the example's pause between sweeps
    while not (value := read()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return value


@pytest.fixture(params=["sqlite", "postgres"])
def service(request, fake, tmp_path):
    """The environment names another fake as Sume, and the service must leave it alone."""
    port, log = free_port(), tmp_path / "log"
    command = [sys.executable, "-m", "examples.service", f"--port={port}", "--job-seconds=2"]
    if request.param == "postgres":
        command += ["--postgres", request.getfixturevalue("postgres").url()]
    with fake.serve() as url, log.open("w") as output:
        env = {**os.environ, "SUME_API_KEY": fake.api_key, "SUME_API_BASE_URL": url}
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=output, stderr=output)
        try:
            while "Uvicorn running" not in log.read_text():
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client:
                yield client
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(30)
            finally:
                process.kill()
    assert (process.returncode, fake.requests) == (0, [])
    assert "Traceback" not in log.read_text()


def test_the_service_parks_answers_by_webhook_and_keeps_each_tenants_budget(service):
    """Two videos of $0.80 fit in a tenant's $2, and a third does not. A repeat is free."""

    def ask(tenant, thread):
        path, headers = f"/tenants/{tenant}/threads/{thread}", {"Idempotency-Key": "message-1"}
        return service.post(path, json={"text": "A fox"}, headers=headers).json()

    assert len(ask("acme", 1)["waiting_for"]) == 1
    ask("acme", 2)
    assert "budget" in ask("acme", 3)["answer"]
    ask("globex", 1)
    for path in ("acme/threads/1", "acme/threads/2", "globex/threads/1"):
        answer = eventually(lambda path=path: service.get(f"/tenants/{path}").json()["answer"])
        assert answer.startswith("Here is your video: http")
    assert ask("globex", 1)["answer"] == answer  # the same HTTP request again is free
    spent = [service.get(f"/tenants/{name}/spend").json()["usd"] for name in ("acme", "globex")]
    assert spent == ["1.60", "0.80"]
    assert service.post("/webhooks/sume", content=b"{}").status_code == 401
    assert service.get("/tenants/acme/threads/9").status_code == 404
