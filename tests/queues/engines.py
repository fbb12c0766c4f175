"""Real Celery and Temporal, each running a copy of its example, behind one small interface."""

import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from sume_client import SumeError
from tests.support.awaited import Loop
from tests.support.environments import ROOT
from tests.support.servers import free_port

WORKERS = 3
#: Only a test that is about to fail waits this long.
PATIENCE_SECONDS = 300
#: Tells the fake which process to kill.
PID_HEADER = "x-worker-pid"

# These run the examples unchanged, but for shorter waits and the header.
CELERY_WORKER = f"""
import os, sys, celery.signals, tasks

@celery.signals.worker_process_init.connect
def name_this_process(**_):
    tasks.sume = tasks.sume.with_options(default_headers={{"{PID_HEADER}": str(os.getpid())}})

tasks.POLL_SECONDS = 3
tasks.app.conf.worker_lost_wait = 0.1
tasks.app.conf.broker_transport_options["visibility_timeout"] = int(sys.argv[1])
tasks.app.worker_main("worker --concurrency {WORKERS} --without-mingle --without-gossip".split())
"""
TEMPORAL_WORKER = f"""
import asyncio, datetime, functools, os, activities

activities.sume = activities.sume.with_options(default_headers={{"{PID_HEADER}": str(os.getpid())}})
activities.POLL = datetime.timedelta(seconds=3)
activities.TIMEOUT = datetime.timedelta(seconds=10)

import worker

# Fewer slots than orders, so a step that waited for its job would stop the other orders.
worker.Worker = functools.partial(worker.Worker, max_concurrent_activities=4)
asyncio.run(worker.main())
"""


class Failure(NamedTuple):
    """What the engine tells its caller about one of our errors."""

    name: str
    message: str
    fields: dict


class Engine:
    """Runs inside a `with` block. A worker that dies is replaced while a test waits."""

    def __init__(self, folder, environment):
        self.folder = Path(shutil.copytree(ROOT / "examples" / self.name, folder / self.name))
        self._environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
        self._log = self.folder / "log"
        self._workers = []

    def __enter__(self):
        with ExitStack() as self._stack:
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._stack.close()
        print(self._log.read_text()[-5000:])  # pytest shows it if the test failed

    def wait_until(self, condition):
        """Return the first true value of `condition()`."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (value := condition()):
            assert time.monotonic() < deadline, "The workers did not get there."
            for worker in [each for each in self._workers if each.poll() is not None]:
                assert worker.returncode == -signal.SIGKILL, "A worker stopped by itself."
                self._workers.remove(worker)
                self._workers.append(self._start_worker())
            time.sleep(0.2)
        return value

    def outcome(self, order):
        """Wait for what the example returns, or for its `Failure`."""
        return self.wait_until(lambda: self._outcome(order))

    def _spawn(self, *command):
        with self._log.open("a") as log:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=self._environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._stack.enter_context(_killed_with_its_children(process))
        return process


class Celery(Engine):
    """One worker with a pool of processes, and Redis as the broker and the result backend."""

    name = "celery"
    visibility_timeout = 600

    def __init__(self, folder, environment, redis_url):
        pytest.importorskip("celery")
        urls = {"CELERY_BROKER_URL": redis_url, "CELERY_RESULT_BACKEND": redis_url}
        super().__init__(folder, environment | urls)

    def _start(self):
        # Celery reads these variables whenever it connects.
        patch = self._stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in self._environment.items():
            patch.setenv(name, value)
        example = runpy.run_path(self.folder / "tasks.py", run_name="tasks")
        self._stack.callback(example["app"].close)
        self._stack.callback(example["sume"].close)
        self.order = example["order_video"]
        self._workers = [self._start_worker()]

    def _start_worker(self):
        return self._spawn(sys.executable, "-c", CELERY_WORKER, str(self.visibility_timeout))

    def _outcome(self, order):
        return (self._failure(order.result) or order.result) if order.ready() else None

    def retried_error(self, order):
        """The error after which the submit waits for its next attempt, if it does."""
        return self._failure(order.parent.result)

    def _failure(self, error):
        if isinstance(error, Exception):
            assert isinstance(error, SumeError)
            return Failure(type(error).__name__, *error.args)
        return None


class Temporal(Engine):
    """The development server, and a process for each worker."""

    name = "temporal"

    def __init__(self, folder, environment):
        pytest.importorskip("temporalio")
        if not shutil.which("temporal"):
            pytest.skip("temporal is not installed")
        self._port = free_port()
        self._address = f"127.0.0.1:{self._port}"
        settings = {"TEMPORAL_ADDRESS": self._address, "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        super().__init__(folder, environment | settings)
        self._orders = 0

    def _start(self):
        options = f"--headless --ip 127.0.0.1 --port {self._port} --log-level error"
        options += " --disable-config-file --disable-config-env"
        options += " --dynamic-config-value frontend.enableServerVersionCheck=false"
        self._server = self._spawn("temporal", "server", "start-dev", *options.split())
        self._run = self._stack.enter_context(Loop()).run
        self._client = self.wait_until(self._connect)
        self._workers = [self._start_worker() for _ in range(WORKERS)]

    def _connect(self):
        from temporalio.client import Client

        assert self._server.poll() is None, self._log.read_text()
        if "Temporal Server:" in self._log.read_text():  # it says so once it is ready
            return self._run(Client.connect(self._address))
        return None

    def _start_worker(self):
        return self._spawn(sys.executable, "-c", TEMPORAL_WORKER)

    def order(self, *arguments):
        """Each has its own workflow id, so Temporal does not notice that an order is repeated."""
        self._orders += 1
        options = {"id": f"delivery-{self._orders}", "task_queue": "shop"}
        return self._run(self._client.start_workflow("OrderVideo", args=arguments, **options))

    def _outcome(self, order):
        from temporalio.client import WorkflowFailureError

        if self._run(order.describe()).close_time is None:
            return None
        try:
            return self._run(order.result())
        except WorkflowFailureError as error:
            return self._failure(error.cause.cause)

    def retried_error(self, order):
        """The error after which the submit waits for its next attempt, if it does."""
        for activity in self._run(order.describe()).raw_description.pending_activities:
            if activity.last_failure.HasField("application_failure_info"):
                converter = self._client.data_converter
                return self._failure(self._run(converter.decode_failure(activity.last_failure)))
        return None

    def _failure(self, error):
        return Failure(error.type, error.message, *error.details)


@contextmanager
def _killed_with_its_children(process):
    try:
        yield
    finally:
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()
