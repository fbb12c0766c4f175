"""The released commits themselves, for the tests that hold later releases to them."""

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

RELEASES = {"0.1.0": "3f3af36", "0.2.0": "1cdaed7"}


@functools.cache
def _unpacked(commit):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"commit {commit} is not in this checkout; run `git fetch --unshallow`")
    folder = tempfile.TemporaryDirectory(prefix="released-")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder.name, filter="data")
    return folder


def released_tree(release="0.1.0"):
    """Return a folder that holds the files of the release."""
    return Path(_unpacked(RELEASES[release]).name)


def start_released(script, *arguments, release="0.1.0", **popen_options):
    """Start a process that runs `script` with the release's `sume_client` and `tests`."""
    tree = released_tree(release)
    check = f"import sume_client; assert sume_client.__file__.startswith({str(tree)!r})\n"
    return subprocess.Popen(
        [sys.executable, "-c", check + textwrap.dedent(script), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(tree)},
        cwd=tree,
        **{"stdout": subprocess.PIPE, "text": True, **popen_options},
    )


def run_released(script, *arguments, release="0.1.0"):
    """Run `script` as `start_released` does, and return what it printed."""
    process = start_released(script, *arguments, release=release)
    printed, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return printed.strip()
