"""Replaces the generated files with the new ones. Either all are replaced or none is."""

from __future__ import annotations

import os
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from codegen.emit.generator import PACKAGE
from codegen.errors import CodegenError

_LINK = "overrides"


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
