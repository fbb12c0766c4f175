"""A long batch starts as soon as a short one, and a refusal costs about as much as a call."""

import itertools
from contextlib import suppress

from sume_client import Budget, BudgetExceededError
from sume_client.testing import FakeSume
from tests.benchmarks.rounds import interleave, seconds_each, show
from tests.support.orders import video


def measure():
    return [_first_item(), _refusals()]


def _first_item():
    def of_length(length):
        entries = [{"prompt": f"Cup {n}"} for n in range(length)]

        def first_item():
            sume, shared = FakeSume().client(), {"model": "kling-4", "generation_spend_cap_usd": 1}
            assert next(sume.batch(sume.video_router.generate, entries, **shared)).result

        return seconds_each(first_item, 1)

    wall = interleave({length: of_length(length) for length in (500, 50_000)}, 15)
    figure = f"{wall[50_000] / wall[500]:.2f} times that of 500 ({wall[500] * 1e3:.0f} ms)"
    return "Time to the first item of a batch of 50,000", figure, "Does not grow"


def _refusals():
    """Each round has a new client, so it includes that client's one poll of the 1,000 jobs."""

    def one_round():
        fake, takes = FakeSume(), itertools.count()
        fake.hold()
        sume = fake.client(budgets=[Budget("full", 800)])

        def call():
            with suppress(BudgetExceededError):
                video(sume, take=next(takes))

        bought, first = seconds_each(call, 1000)(), seconds_each(call, 1)()
        refused = seconds_each(call, 999)()
        assert len(fake.charges) == 1000
        return refused / bought, first

    ratio, first = sorted(one_round() for _ in range(3))[1]
    figure = f"{ratio:.2f} times a call, after a first one that polls them in {first:.1f} s"
    return "A refusal by a budget that holds 1,000 running jobs", figure, "About 1"


if __name__ == "__main__":
    show(measure())
