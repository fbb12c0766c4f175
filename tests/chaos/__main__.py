"""Buy many things from the fake while everything goes wrong, then audit the charges."""

import argparse
import sys
import time

from tests.chaos.plan import KILLS, Settings
from tests.chaos.run import run
from tests.chaos.stores import STORES
from tests.support.servers import NotInstalled


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--store", choices=STORES, action="append", help="default: each in turn")
    for name in "seed", "intents", "workers", "rounds", "kills_per_step", "delays_per_kind":
        default = getattr(Settings, name)
        option = f"--{name.replace('_', '-')}"
        parser.add_argument(option, type=int, default=default, help=f"default: {default}")
    parser.add_argument(
        "--without",
        choices=["guard", "budget", "retention", "send-check", "rotation", "delivery"],
        help="turn off one protection, to see the audit fail. guard: use plain httpx. budget: set "
        "no budgets. retention: trust keys for a day. send-check: do not check the time again "
        "just before sending. rotation: give each API key its own records. delivery: make the key "
        "from the whole request",
    )
    options = vars(parser.parse_args(argv))
    stores, settings = options.pop("store") or STORES, Settings(**options)
    if min(settings.intents, settings.workers, settings.rounds) < 1:
        parser.error("--intents, --workers and --rounds must be 1 or more")
    failures = 0
    for store in stores:
        heading = f"{settings.intents:,} intents, {settings.workers} workers, seed {settings.seed}"
        print(f"{store}: {heading}", flush=True)
        began = time.monotonic()
        try:
            report = run(store, settings)
        except NotInstalled as reason:
            parser.error(f"{reason}. Install it, or choose with --store")
        print(
            *describe(report, settings.intents),
            f"  {time.monotonic() - began:.0f} s\n",
            sep="\n",
            flush=True,
        )
        failures += len(report.failed)
    return 1 if failures else 0


def describe(report, intents):
    for step in KILLS:
        yield f"  {report.outcomes[step]:>7,} kills {step}"
    for what, count in report.outcomes.most_common():
        if what not in KILLS:
            yield f"  {count:>7,} calls ended in {what}"
    for what, count in sorted(report.events.items()):
        yield f"  {count:>7,} {what}"
    needed = len(report.needed_operator)
    yield f"  {needed:>7,} intents needed an operator ({needed / intents:.2%})"
    for check in report.findings:
        if found := report.failed.get(check):
            yield f"   FAILED {check}: {len(found):,} found, such as {'; '.join(found[:3])}"
        else:
            yield f"     held {check}"


if __name__ == "__main__":
    sys.exit(main())
