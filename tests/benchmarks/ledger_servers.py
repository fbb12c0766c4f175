"""Round trips and concurrency on PostgreSQL and Redis, behind a proxy that adds 20 ms."""

import itertools
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from sume_client import Budget, Sume
from sume_client.testing import FakeSume
from tests.benchmarks import stub
from tests.benchmarks.rounds import interleave, show
from tests.support.orders import teaser, video
from tests.support.proxy import Proxy
from tests.support.servers import Postgres, Redis

DELAY = 0.02
CALLERS = 64
SHARED = Budget("everyone", 10**8, per="day")
ORDERS = itertools.count()


def measure():
    rows = []
    for name, kind in ("PostgreSQL", Postgres), ("Redis", Redis):
        with kind() as server:
            first, repeat = _round_trips(server.url())
            rates = _calls_a_second(server.url())
        one = rates["one"]
        rows += [
            (
                f"Round trips for a budgeted router call; for a repeat ({name})",
                f"{first}; {repeat}",
                "At most 6; at most 2",
            ),
            (
                f"{CALLERS} callers against one, {name} 20 ms away",
                f"{rates['many'] / one:.1f} times {one:.1f} calls a second; "
                f"{rates['sharing'] / one:.1f} times if they share one `Budget`",
                "At least 12; at least 4",
            ),
        ]
    return rows


def _round_trips(url):
    options, counts = {"budget_usd": 5, "budgets": [SHARED]}, []
    with Proxy(url) as proxy, FakeSume().client(ledger=proxy.url, **options) as sume:
        for order in "connects", "new", "new":
            before = proxy.round_trips
            video(sume, business_id=order)
            counts.append(proxy.round_trips - before)
    return counts[1:]


def _calls_a_second(url):
    with (
        _far_away(url) as far_url,
        stub.serving() as base_url,
        Sume(api_key="key", base_url=base_url, ledger=far_url, budget_usd=5) as sume,
        ThreadPoolExecutor(CALLERS) as threads,
    ):

        def rate(client, callers):
            def caller(_):
                for _ in range(5):
                    teaser(client, business_id=next(ORDERS))

            began = time.perf_counter()
            list(threads.map(caller, range(callers)))
            return callers * 5 / (time.perf_counter() - began)

        contenders = {
            "one": lambda: rate(sume, 1),
            "many": lambda: rate(sume, CALLERS),
            "sharing": lambda: rate(sume.with_options(budgets=[SHARED]), CALLERS),
        }
        return interleave(contenders, 3)


@contextmanager
def _far_away(url):
    """Run the proxy in another process, so that it does not share the callers' interpreter."""
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    process = context.Process(target=_serve, args=(url, there))
    process.start()
    try:
        yield here.recv()
    finally:
        process.kill()
        process.join()


def _serve(url, pipe):
    with Proxy(url, DELAY) as proxy:
        pipe.send(proxy.url)
        pipe.recv()


if __name__ == "__main__":
    show(measure())
