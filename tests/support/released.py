"""The released commit itself, for the tests that hold later releases to it."""

import functools
import io
import os
import subprocess
import sys
import tarfile
import tempfile
import textwrap
from pathlib import Path

import pytest

from tests.support.environments import ROOT

RELEASE = "3f3af36"


@functools.cache
def _unpacked():
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"commit {RELEASE} is not in this checkout; run `git fetch --unshallow`")
    folder = tempfile.TemporaryDirectory(prefix="released-")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder.name, filter="data")
    return folder


def released_tree():
    """Return a folder that holds the files of the release."""
    return Path(_unpacked().name)


def start_released(script, *arguments, **popen_options):
    """Start a process that runs `script` with the release's `sume_client` and `tests`."""
    tree = released_tree()
    check = f"import sume_client; assert sume_client.__file__.startswith({str(tree)!r})\n"
    return subprocess.Popen(
        [sys.executable, "-c", check + textwrap.dedent(script), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(tree)},
        cwd=tree,
        **{"stdout": subprocess.PIPE, "text": True, **popen_options},
    )


def run_released(script, *arguments):
    """Run `script` as `start_released` does, and return what it printed."""
    process = start_released(script, *arguments)
    printed, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return printed.strip()
