"""Contenders take turns, so that a slow moment of the machine's falls on them all."""

import statistics
import time


def interleave(contenders, rounds):
    """Return the median of what each function gives, after one round to warm up."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, measure in contenders.items():
            samples[name].append(measure())
    return {name: statistics.median(values[1:]) for name, values in samples.items()}


def seconds_each(work, times):
    """Return a function that gives the wall time of one `work()`, as the mean of `times`."""

    def measure():
        began = time.perf_counter()
        for _ in range(times):
            work()
        return (time.perf_counter() - began) / times

    return measure


def show(rows):
    print("| What | Measured | Target |\n|---|---|---|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
