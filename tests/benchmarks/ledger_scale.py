"""Lookups, memory and pruning in a large ledger. An argument scales the sizes, as in 0.1."""

import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from sume_client import Sume
from tests.benchmarks import stub
from tests.benchmarks.ledger_data import CLAIMS_PER_ORDER, LOADED_AT, business_id, fill, job_id
from tests.benchmarks.rounds import interleave, seconds_each, show
from tests.support.orders import teaser
from tests.support.servers import Postgres, Redis

ORDERS = itertools.count()
PRUNE_ROUNDS = 5

# Prints how far the command raised the peak memory of its process, in kB.
COMMAND = """
import re, sys
from sume_client import Sume
from sume_client.overrides.cli import main
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
status = main(sys.argv[1:])
print(peak() - before, file=sys.stderr)
sys.exit(status)
"""


def measure(scale=1.0):
    with tempfile.TemporaryDirectory() as folder, stub.serving() as base_url:
        files = (f"sqlite:///{folder}/{name}.db" for name in ("small", "large"))
        rows = _measure_store("SQLite", *files, int(1_000_000 * scale), base_url)
        for name, kind in ("PostgreSQL", Postgres), ("Redis", Redis):
            with kind() as server:
                size = int(100_000 * scale)
                rows += _measure_store(name, server.url(), server.url(), size, base_url)
    return rows


def _measure_store(name, small_url, large_url, size, base_url):
    options = {"api_key": "key", "base_url": base_url, "budget_usd": 5}
    small_size = min(size, 10_000)
    with Sume(ledger=small_url, **options) as small, Sume(ledger=large_url, **options) as large:
        fill(small, small_size)
        fill(large, size)
        os.sync()  # or the kernel would still be writing the load out during the measurements
        lookups = _lookups("small", small, small_size) | _lookups("large", large, size)
        wall = interleave(lookups, 20)
        jobs, orders = (wall["large", what] / wall["small", what] for what in ("job", "order"))
        with_prune, without = _slowest_calls(large, size)
        megabytes, command = _peak_memory(large, large_url, size)
    return [
        (
            f"Finding a job; one business id's claims, at {size:,} claims on {name}",
            f"{jobs:.2f}; {orders:.2f} times the time at {small_size:,}",
            "2 or less",
        ),
        (
            f"Peak memory added by a ledger command, at {size:,} claims on {name}",
            f"{megabytes:.0f} MB (`{command}`)",
            "Under 50 MB",
        ),
        (
            f"The slowest paid call during `prune` on {name}",
            f"{with_prune / without:.1f} times the slowest without ({without * 1e3:.0f} ms)",
            "5 or less",
        ),
    ]


def _lookups(label, sume, size):
    dice = random.Random(0)

    def find_job():
        assert sume.ledger.find(job_id(dice.randrange(size)))

    def find_order():
        found = sume.ledger.claims(business_id=business_id(dice.randrange(size)))
        assert len(found) == CLAIMS_PER_ORDER

    return {
        (label, "job"): seconds_each(find_job, 20),
        (label, "order"): seconds_each(find_order, 20),
    }


def _age_of(number, size):
    """Return the age of a loaded claim, so that `prune` takes those before it."""
    return timedelta(seconds=time.time() - (LOADED_AT - size + number))


def _slowest_calls(sume, size):
    """Each round prunes in one thread while another buys, then buys as often with no prune."""

    def buy():
        began = time.perf_counter()
        teaser(sume, business_id=f"new-{next(ORDERS)}")
        return time.perf_counter() - began

    buy()
    with_prune, without, step = [], [], min(1500, size // 20)
    with ThreadPoolExecutor(1) as threads:
        for number in range(1, PRUNE_ROUNDS + 1):
            pruning, times = threads.submit(sume.ledger.prune, _age_of(number * step, size)), []
            while not pruning.done():
                times.append(buy())
            assert len(pruning.result()) >= step - 1
            with_prune.append(max(times))
            without.append(max(buy() for _ in times))
    return statistics.median(with_prune), statistics.median(without)


def _peak_memory(sume, url, size):
    def added_megabytes(command):
        settings = ["--ledger", url, "--base-url", sume.base_url]
        ran = subprocess.run(
            [sys.executable, "-c", COMMAND, *command.split(), *settings],
            env={**os.environ, "SUME_API_KEY": "key"},
            stdout=subprocess.PIPE if command == "doctor" else subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        # `doctor` fails because the stub is not Sume, but it must still count the claims.
        assert ran.returncode == 0 or b"None of" in (ran.stdout or b""), (command, ran.stderr)
        return int(ran.stderr) / 1000, " ".join(command.split()[:2])

    age = _age_of(min(size // 2, 20_000), size).total_seconds()
    commands = [
        "ledger list",
        "ledger list --format csv",
        "ledger spend --json",
        "ledger list --tag tenant=tenant-7 --json",
        f"ledger show {job_id(size - 1)}",
        "ledger reconcile --business-id order-1",
        f"ledger prune --older-than {age:.0f}s --json",
        "doctor",
    ]
    with ThreadPoolExecutor(2) as threads:
        return max(threads.map(added_megabytes, commands))


if __name__ == "__main__":
    show(measure(*map(float, sys.argv[1:])))
