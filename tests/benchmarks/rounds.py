"""Contenders take turns, so that a slow moment of the machine's falls on them all."""

import random
import statistics
import time


def interleave(contenders, rounds):
    """Return the median of what each function gives, after one round to warm up."""
    samples = {name: [] for name in contenders}
    dice = random.Random(0)  # so that none always follows the same neighbour
    for _ in range(rounds + 1):
        for name in dice.sample(list(contenders), len(contenders)):
            samples[name].append(contenders[name]())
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
