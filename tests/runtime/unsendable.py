"""Values that make careless code raise `RecursionError` or `ValueError`."""

from functools import reduce

HUGE = 10**5000
UNSENDABLE = {
    "deep list": reduce(lambda inner, _: [inner], range(10_000), []),
    "deep dict": reduce(lambda inner, _: {"a": inner}, range(10_000), {}),
    "huge number": HUGE,
    "huge number in a list": [HUGE],
    "huge number as a key": {HUGE: 1},
}
