"""Virtual environments that hold only what a user would install."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], check=True)


def environment(folder, *requirements):
    """Return the Python of a new environment in `folder`."""
    uv("venv", "--python", sys.executable, folder)
    python = Path(folder, "bin", "python")
    fresh = ["--refresh-package", "sume-typed-client"]
    uv("pip", "install", "--python", python, "--compile-bytecode", *fresh, *requirements)
    return python
