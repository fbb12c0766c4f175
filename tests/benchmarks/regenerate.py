"""Regenerating Vercel's 4 MB document, beside the stock generator on the same file."""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.codegen import corpus
from tests.codegen.projects import Project

ROUNDS = 3
#: Runs the pipeline, and prints its peak memory plus that of its largest child.
OURS = """
import atexit, resource, runpy

processes = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
atexit.register(lambda: print(sum(resource.getrusage(each).ru_maxrss for each in processes)))
runpy.run_module("codegen", run_name="__main__")
"""


def ours(project, spec):
    started = time.perf_counter()
    output = project.passes("-c", OURS, "--spec", spec)
    seconds = time.perf_counter() - started
    return seconds, int(output.split()[-1]) * (1 if sys.platform == "darwin" else 1024)


def stock(project, spec):
    # Without `literal_enums` it crashes on this document. It finds ruff on the PATH.
    (project.root / "stock.json").write_text(json.dumps({"literal_enums": True}))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = ("--path", spec, "--config", "stock.json", "--output-path", "stock")
    started = time.perf_counter()
    # It skips what it cannot read, so its exit code is no guide. Look for the files instead.
    done = project.python("-m", "openapi_python_client", "generate", *options, PATH=path)
    seconds = time.perf_counter() - started
    assert list((project.root / "stock").glob("*/api/*/*.py")), done.stderr[-2000:]
    return seconds


def measure() -> list[tuple[str, str, str]]:
    what, target = "Regenerating Vercel's document", "No slower than the stock generator"
    if not corpus.SHARED.exists():
        return [(what, "not measured: the document is not beside this checkout", target)]
    mine, theirs, peaks = [], [], []
    with tempfile.TemporaryDirectory() as scratch:
        spec = Path(scratch, "openapi.json")
        spec.write_text(json.dumps(corpus.merged("vercel")))
        for number in range(ROUNDS):
            project = Project(Path(scratch, str(number)))
            seconds, peak = ours(project, spec)
            mine.append(seconds)
            peaks.append(peak)
            theirs.append(stock(project, spec))
    a, b = statistics.median(mine), statistics.median(theirs)
    return [
        (what, f"{a / b:.2f} times the stock generator ({a:.1f} s and {b:.1f} s)", target),
        ("Peak memory for that", f"{max(peaks) / 1e6:.0f} MB", "Under 500 MB"),
    ]


if __name__ == "__main__":
    for row in measure():
        print(" | ".join(row))
