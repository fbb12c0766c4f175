"""The calls that most tests make, and a way to make them from another process."""

import json
import subprocess
import sys
import textwrap


def teaser(sume, **arguments):
    """An Agent Completion, which the fake charges at its cap."""
    defaults = {"instruction": "A teaser", "generation_spend_cap_usd": 2}
    return sume.agent.completions.create(**{**defaults, **arguments})


def video(sume, **arguments):
    """A job that the fake prices at $0.80."""
    defaults = {"model": "kling-4", "prompt": "A cup", "generation_spend_cap_usd": 1}
    return sume.video_router.generate(**{**defaults, **arguments})


def start(script, flavour, **options):
    """Start a process that runs `script` with a client named `sume`, on loopback."""
    options.pop("transport", None)
    program = f"""
import json, sys
from sume_client import AsyncSume, Sume
from tests.support.awaited import Awaited, Loop
from tests.support.orders import teaser, video
with Loop() as loop:
    options = json.loads(sys.argv[1])
    sume = Awaited(AsyncSume(**options), loop) if {flavour == "async"} else Sume(**options)
{textwrap.indent(textwrap.dedent(script), "    ")}
"""
    return subprocess.Popen(
        [
            sys.executable,
            "-c",
            f"import sys; sys.path[:] = {sys.path!r}\n{program}",
            json.dumps(options),
        ],
        stdout=subprocess.PIPE,
        text=True,
    )


def output(process):
    printed, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return printed.strip()
