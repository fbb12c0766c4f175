"""Runs the benchmarks that are named, or all, and prints one table."""

import importlib
import sys

from tests.benchmarks.rounds import show

ALL = (
    "peers",
    "ledger",
    "ledger_servers",
    "ledger_scale",
    "keys",
    "crowd",
    "batches",
    "transfers",
    "regenerate",
    "state_size",
    "parked",
    "rivals",
)

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(ALL):
        sys.exit(f"There is no benchmark {min(unknown)!r}. Choose from: {', '.join(ALL)}.")
    modules = [importlib.import_module(f"tests.benchmarks.{name}") for name in sys.argv[1:] or ALL]
    show([row for module in modules for row in module.measure()])
