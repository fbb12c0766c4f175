"""Building the package in a scratch folder, and proving it there."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from codegen.emit.package import PACKAGE
from codegen.errors import Refusal
from codegen.tree import Tree

#: What a document's own text can cause: a long URL, a curly quote, a key called `l` or `list`.
_EXCUSED = "E501,E741,E743,RUF001,RUF002,UP013"


def stage(files: Mapping[str, str], tree: Tree, folder: Path) -> dict[str, bytes]:
    """Write and format the files, and return them as they are to be committed."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    # With the project's settings and layout, ruff gives what it would give in the project.
    (folder / "pyproject.toml").write_bytes(tree.read("pyproject.toml"))
    # Copied, because `sume_client/overrides` is no symlink in some clones.
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(tree.root / "overrides", folder / PACKAGE / "overrides", ignore=ignore)

    _ruff(folder, "check", "--fix-only", "--select=F401,I,RUF022")
    _ruff(folder, "format", "--config=format.line-ending='lf'")
    _excuse(folder)
    return {name: (folder / name).read_bytes() for name in files}


def verify(folder: Path, methods: list[str]) -> None:
    """Import everything in a fresh interpreter, which must find the staged package first."""
    probe = Path(__file__).with_name("probe.py")
    _run("The new client does not work", ["-I", "-B", str(probe)], folder, json.dumps(methods))


def _excuse(folder: Path) -> None:
    """Excuse whole files, because a `noqa` on a line can change how that line is formatted."""
    found = _ruff(folder, "check", "--exit-zero", "--output-format=json", f"--select={_EXCUSED}")
    codes: dict[Path, set[str]] = {}
    for finding in json.loads(found):
        codes.setdefault(Path(finding["filename"]), set()).add(finding["code"])
    for path, each in codes.items():
        directive = f"\n# ruff: noqa: {', '.join(sorted(each))}\n"
        path.write_bytes(path.read_bytes().replace(b"\n", directive.encode(), 1))


def _ruff(folder: Path, *arguments: str) -> bytes:
    common = ["--no-cache", "--no-respect-gitignore", f"--exclude={PACKAGE}/overrides", PACKAGE]
    return _run("Ruff refused the new client", ["-m", "ruff", *arguments, *common], folder)


def _run(failure: str, arguments: list[str], folder: Path, stdin: str = "") -> bytes:
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, input=stdin.encode(), capture_output=True
    )
    if done.returncode:
        output = (done.stderr or done.stdout).decode(errors="replace").strip()
        raise Refusal(f"{failure}: {output[-2000:]}")
    return done.stdout
