"""A process that resumes threads which another process has parked."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from langgraph.checkpoint.postgres import PostgresSaver

from sume_client import Sume
from sume_client.langgraph import SumeResumer
from sume_client.overrides.demo.model import ScriptedModel
from tests.parking.studio import Director, build, sqlite_saver


def die(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)


@dataclass
class Deployment:
    """What all the processes share. With a PostgreSQL ledger, the checkpoints are there too."""

    api_key: str
    base_url: str
    ledger: str
    folder: Path
    shape: str = "agent"
    breakpoints: dict | None = None
    options: dict = field(default_factory=dict)

    @contextmanager
    def open(self, before_answer=lambda: None):
        def answer():
            before_answer()
            with (self.folder / "answers").open("a") as answers:
                answers.write("x")

        with ExitStack() as stack:
            sume = Sume(api_key=self.api_key, base_url=self.base_url, ledger=self.ledger)
            stack.enter_context(sume)
            if self.ledger.startswith("postgres"):
                saver = stack.enter_context(PostgresSaver.from_conn_string(self.ledger))
            else:
                saver = sqlite_saver(self.folder / "checkpoints.db", stack)
            saver.setup()
            model = ScriptedModel(script=Director(answer))
            yield sume, build(self.shape, sume, model, saver, self.breakpoints, **self.options)

    @property
    def answers(self):
        path = self.folder / "answers"
        return len(path.read_text()) if path.exists() else 0


def receive_twice(deployment, delivery, secret, barrier, resumed):
    """Take two copies of a webhook at once, in step with the other process."""
    with deployment.open() as (sume, graph), ThreadPoolExecutor(2) as threads:
        resumer = SumeResumer(sume, graph, on_error=lambda _, error: resumed.put([repr(error)]))

        def receive(_):
            event = sume.handle_webhook(*delivery, secret).event
            barrier.wait(60)
            resumed.put(resumer.handle(event))

        list(threads.map(receive, range(2)))


def resume_and_die(deployment, moment, durability):
    # On a slow machine, the model can start before the stream has reported that step.
    dies_in_model = moment in ("in the model", "between steps")
    with deployment.open(die if dies_in_model else lambda: None) as (sume, graph):

        def invoke(update, config):
            if moment == "before the graph":
                die()
            steps = graph.stream(
                update, config, durability=durability, stream_mode="tasks", subgraphs=True
            )
            for _, task in steps:
                if moment == "between steps" and task["name"] == "model":
                    die()
            die()

        for _ in range(10):  # on a slow machine, a sweep's one look at the job can time out
            SumeResumer(sume, graph, invoke=invoke, lease_seconds=0.2).sweep()
