"""What the SQLite ledger costs, when it is small and when it is large, and what it saves."""

import itertools
import json
import os
import re
import sqlite3
import tempfile
from functools import partial
from pathlib import Path

import httpx

from sume_client import Sume
from tests.benchmarks import stub
from tests.benchmarks.ledger_data import fill
from tests.benchmarks.rounds import interleave, seconds_each, show
from tests.support.orders import teaser

TAKES = itertools.count(1)
CALLS = 20


def measure():
    with tempfile.TemporaryDirectory() as folder, stub.serving() as url:

        def client(ledger):
            return Sume(api_key="key", base_url=url, ledger=ledger, budget_usd=10**6)

        def buy(sume):
            teaser(sume, business_id="a", take=next(TAKES))

        def buying(sume):
            return seconds_each(partial(buy, sume), CALLS)

        def bare(name, between):
            return seconds_each(_bare_claim_and_record(f"{folder}/{name}.db", between), CALLS)

        small, large = (client(f"sqlite:///{folder}/{name}.db") for name in ("small", "large"))
        fill(small, 1_000)
        fill(large, 100_000)
        http = httpx.Client(base_url=url)
        body = {"instruction": "A teaser", "generation_spend_cap_usd": 2}
        wall = interleave(
            {
                "memory": buying(client("memory://")),
                "small": buying(small),
                "large": buying(large),
                "around": bare("around", partial(buy, client("memory://"))),
                "least": seconds_each(
                    _least_ledger(f"{folder}/least.db", partial(buy, client("memory://"))), CALLS
                ),
                "alone": bare("alone", lambda: None),
                "repeat": seconds_each(lambda: teaser(large, business_id="a"), CALLS),
                "trip": seconds_each(lambda: http.post("/v1/agent/completions", json=body), CALLS),
            },
            80,
        )
        written = _bytes_written(partial(buy, small))
        bare_written = _bytes_written(_bare_claim_and_record(f"{folder}/bytes.db", lambda: None))
    small, large, around, least = (
        wall[name] - wall["memory"] for name in ("small", "large", "around", "least")
    )
    return [
        (
            "What SQLite adds to a paid call",
            f"{small / wall['alone']:.2f} times two bare commits back to back "
            f"({wall['alone'] * 1e3:.2f} ms); {small / around:.2f} times what those two add "
            f"around a send ({around * 1e3:.2f} ms)",
            "2.5 or less, back to back",
        ),
        (
            "What the least possible ledger adds: one record and one total, and no index",
            f"{least / wall['alone']:.2f} times two bare commits back to back",
            "None",
        ),
        (
            "What a paid call writes to the SQLite file and its log",
            f"{written / 1000:.0f} kB; two bare commits write {bare_written / 1000:.0f} kB",
            "None",
        ),
        ("The same at 100,000 records", f"{large / small:.2f} times that at 1,000", "0.8 to 1.2"),
        (
            "A repeat answered by the SQLite ledger",
            f"{wall['repeat'] / wall['trip']:.2f} of an httpx round trip "
            f"({wall['trip'] * 1e3:.2f} ms)",
            "Under 0.5",
        ),
    ]


def _bytes_written(work, times=1000):
    """Return the mean for one `work()`, with checkpoints. Linux counts it, and not the sockets."""

    def so_far():
        return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])

    before = so_far()
    for _ in range(times):
        work()
    return (so_far() - before) / times


def _connect(path, tables):
    connection = sqlite3.connect(path, isolation_level=None)
    connection.executescript(
        f"PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; {tables}"
    )
    return connection


def _least_ledger(path, send):
    """Look a key up, claim it within a budget, send, and record. It handles no error."""
    connection = _connect(
        path,
        "CREATE TABLE claims (key TEXT PRIMARY KEY, record TEXT);"
        "CREATE TABLE totals (micros); INSERT INTO totals VALUES (0)",
    )
    record = {f"field_{number}": "x" * 15 for number in range(22)}  # the size of a claim

    def work():
        key = os.urandom(45).hex()
        connection.execute("BEGIN IMMEDIATE")
        connection.execute("SELECT record FROM claims WHERE key = ?", [key]).fetchall()
        connection.execute("UPDATE totals SET micros = micros + 1 WHERE micros < 1e12")
        connection.execute("INSERT INTO claims VALUES (?, ?)", [key, json.dumps(record)])
        connection.execute("COMMIT")
        send()
        accepted = json.dumps(record | {"reply": "x" * 100})
        connection.execute("UPDATE claims SET record = ? WHERE key = ?", [accepted, key])

    return work


def _bare_claim_and_record(path, between):
    """Two commits that reach the disk."""
    connection = _connect(path, "CREATE TABLE claims (key TEXT PRIMARY KEY, receipt TEXT)")

    def work():
        key = f"{next(TAKES):064}"
        connection.execute("INSERT INTO claims VALUES (?, NULL)", [key])
        between()
        connection.execute("UPDATE claims SET receipt = ? WHERE key = ?", ["x" * 100, key])

    return work


if __name__ == "__main__":
    show(measure())
