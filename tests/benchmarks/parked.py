"""
What parked threads hold, and what a sweep costs.

An agent parks each thread on one video, with a SQLite checkpointer and ledger. The fake runs in
another process and holds every job, so the threads, sockets and CPU time counted are the client's.
Sockets are counted in /proc, so this needs Linux.
"""

import itertools
import multiprocessing
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx

from sume_client import Sume
from sume_client.langgraph import SumeResumer
from sume_client.overrides.demo.model import ScriptedModel
from sume_client.testing import FakeSume
from tests.benchmarks.rounds import interleave, show
from tests.parking.studio import ASK, Director, build, sqlite_saver, thread, video
from tests.support.orders import teaser


def serve(pipe):
    fake = FakeSume()
    fake.hold()
    with fake.serve() as url:
        pipe.send({"api_key": fake.api_key, "base_url": url})
        # Take a new read limit, and say how many requests have had a 429.
        while limit := pipe.recv():
            fake.read_limit = limit
            pipe.send(len(fake.rate_limited))


@contextmanager
def fake_in_another_process():
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    process = processes.Process(target=serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()

    def limit_reads(limit):
        ours.send(limit)
        return ours.recv()

    with ours:
        yield ours.recv(), limit_reads
        ours.send(None)
    process.join()


def threads_and_sockets():
    targets = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # the listing's own descriptor
            targets.append(os.readlink(descriptor))
    return threading.active_count(), sum(target.startswith("socket:") for target in targets)


class Service:
    """An agent with a checkpointer and a ledger of its own."""

    def __init__(self, stack, options):
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self._options = {**options, "ledger": f"sqlite:///{folder}/ledger.db"}
        self.sume = sume = stack.enter_context(Sume(**self._options))
        director = Director()
        director.first = lambda: [video("A red fox")]
        saver = sqlite_saver(f"{folder}/checkpoints.db", stack)
        self._agent = build("agent", sume, ScriptedModel(script=director), saver)
        self._errors = []
        self._resumer = SumeResumer(sume, self._agent, on_error=lambda *e: self._errors.append(e))
        self._names = (f"{Path(folder).name}-{number}" for number in itertools.count())

    def park(self, count):
        for name in itertools.islice(self._names, count):
            assert "__interrupt__" in self._agent.invoke({"messages": [ASK]}, thread(name))
        return self

    def add_claims(self, count):
        ids = (f"run_{number}" for number in itertools.count())
        accept = httpx.MockTransport(lambda _: httpx.Response(202, json={"id": next(ids)}))
        with Sume(**self._options, transport=accept) as sume:
            for take in range(count):
                teaser(sume, take=take)
        return self

    def sweep_seconds(self, times=1):
        began = time.process_time()
        for _ in range(times):
            assert (self._resumer.sweep(), self._errors) == ([], [])
        return (time.process_time() - began) / times


def sweep_under_a_read_limit(parked):
    """The limit is just under one read a thread: for 5,000, Sume's lowest known, 4,800 a minute."""
    limit, looks = parked * 96 // 100, []
    with fake_in_another_process() as (options, limit_reads), ExitStack() as stack:
        service = Service(stack, options).park(parked)
        other = teaser(service.sume)
        limit_reads(limit)
        sweep = stack.enter_context(ThreadPoolExecutor()).submit(service.sweep_seconds)
        began = time.perf_counter()
        while not wait([sweep], timeout=1).done:
            start = time.perf_counter()
            with suppress(StopLooking):
                other.wait(on_progress=stop_looking)
            looks.append(time.perf_counter() - start)
        sweep.result()
        return (
            f"429s in a sweep of {parked:,} parked threads, with {limit:,} reads a minute",
            f"{limit_reads(limit)}. It took {time.perf_counter() - began:.0f} s, and a poll by "
            f"another wait at most {max(looks, default=0):.1f} s",
            "0",
        )


class StopLooking(Exception):
    pass


def stop_looking(progress):
    raise StopLooking


def measure(few=10, many=1_000, claims=10_000, crowd=5_000):
    some = many // 10
    with ExitStack() as stack:
        options, _ = stack.enter_context(fake_in_another_process())
        new_service = partial(Service, stack, options)
        busy = new_service().park(few)
        before = threads_and_sockets()
        busy.park(many - few)
        after = threads_and_sockets()
        took = interleave(
            {
                "few": partial(new_service().park(few).sweep_seconds, 10),
                "large": partial(new_service().park(few).add_claims(claims).sweep_seconds, 10),
                "some": new_service().park(some).sweep_seconds,
                "many": busy.sweep_seconds,
            },
            5,
        )
    return [
        (
            f"Python threads and sockets held by {many:,} parked threads",
            f"{after[0]} and {after[1]}; with {few} parked, {before[0]} and {before[1]}",
            f"no more than with {few}",
        ),
        (
            f"CPU of a sweep of {few} parked threads, with {claims:,} other claims in the ledger",
            f"{took['large'] / took['few']:.2f} times that with none",
            "1.5 or less",
        ),
        (
            f"CPU of a sweep of {many:,} parked threads",
            f"{took['many'] / took['some']:.1f} times that of {some:,}",
            "15 or less",
        ),
        sweep_under_a_read_limit(crowd),
    ]


if __name__ == "__main__":
    show(measure())
