"""Formats and checks the new package in a temporary folder, then swaps in all of it or none."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from codegen.emit.generator import PACKAGE
from codegen.errors import CodegenError

_LINK = "overrides"


def copy_sources(root: Path, folder: Path) -> Path:
    """Give the package in `folder` the project's settings and layout. Return its `overrides`."""
    shutil.copy(root / "pyproject.toml", folder)
    # Copied, because `sume_client/overrides` is not a symlink in some clones.
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(root / "overrides", folder / PACKAGE / _LINK, ignore=ignore)


def format_package(folder: Path) -> dict[str, bytes]:
    """Format the package in `folder`, and return its files as they will be committed."""
    # Without these two options, ruff leaves the unused imports of an `__init__.py`.
    in_init_files = ["--unsafe-fixes", "--config=lint.ignore-init-module-imports=false"]
    _ruff(folder, "check", "--fix-only", "--select=F401,I,RUF022", *in_init_files)
    _ruff(folder, "format", "--config=format.line-ending='lf'")
    return {name: (folder / name).read_bytes() for name in sorted(_generated(folder))}


def verify(folder: Path, methods: list[str]) -> None:
    """Import everything in a fresh interpreter, which must find the staged package first."""
    probe = Path(__file__).with_name("probe.py")
    _run("The new client does not work", ["-I", "-B", str(probe)], folder, json.dumps(methods))


def _ruff(folder: Path, *arguments: str) -> None:
    common = ["--no-cache", "--no-respect-gitignore", f"--exclude={PACKAGE}/overrides", PACKAGE]
    _run("Ruff failed on the new client", ["-m", "ruff", *arguments, *common], folder)


def _run(failure: str, arguments: list[str], folder: Path, stdin: str = "") -> None:
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, input=stdin.encode(), capture_output=True
    )
    if done.returncode:
        output = (done.stderr or done.stdout).decode(errors="replace").strip()
        raise CodegenError(f"{failure}: {output[-2000:]}")


def differences(files: Mapping[str, bytes], root: Path) -> list[str]:
    """List the files that a swap would add, change or remove."""
    present = {name for name in files if (root / name).is_file()} | set(_generated(root))
    return sorted(
        name
        for name in present | set(files)
        # Git on Windows may have checked the files out with CRLF.
        if name not in present
        or (root / name).read_bytes().replace(b"\r\n", b"\n") != files.get(name)
    )


def swap(files: Mapping[str, bytes], root: Path) -> None:
    targets = [PACKAGE, *(name for name in files if not name.startswith(f"{PACKAGE}/"))]
    try:
        # On the same disk as the targets, so that a rename replaces each one in a single step.
        with _uninterrupted(), tempfile.TemporaryDirectory(prefix=".swap-", dir=root) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            for name, content in files.items():
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                (new / name).write_bytes(content)
            with ExitStack() as undo:
                # Move the link instead of making a new one: some clones have a file in its place.
                _move(root / PACKAGE / _LINK, new / PACKAGE / _LINK, undo)
                for name in targets:
                    _move(root / name, old / name, undo)
                    _move(new / name, root / name, undo)
                undo.pop_all()
    except OSError as error:
        raise CodegenError(f"Cannot replace the generated files: {error}.") from None


def _generated(root: Path) -> Iterator[str]:
    for entry in (root / PACKAGE).glob("*"):
        if entry.name != _LINK:
            for path in (entry, *entry.rglob("*")):
                is_ignored = "__pycache__" in path.parts or path.name.startswith(".")
                if path.is_file() and not is_ignored:
                    yield path.relative_to(root).as_posix()


def _move(source: Path, target: Path, undo: ExitStack) -> None:
    if os.path.lexists(source):
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
        undo.callback(target.rename, source)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ignore Ctrl-C during the swap, which is quicker to finish than to undo."""
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                restore.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        yield
