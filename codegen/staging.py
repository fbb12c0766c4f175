"""Formats and checks the new package in a temporary folder, before it replaces the old one."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from pathlib import Path

from codegen.emit import sync
from codegen.emit.generator import PACKAGE
from codegen.errors import CodegenError
from codegen.tree import Tree

#: Lint rules that a document's own text can break: a long URL, a curly quote, a key called `l`.
_RULES_FOR_NOQA = "E501,E741,E743,RUF001,RUF002,UP013"
_SYNC_CLIENT = f"{PACKAGE}/overrides/{sync.TARGET}"


def format_package(tree: Tree, folder: Path) -> dict[str, bytes]:
    """Complete and format the package in `folder`, and return the files to commit."""
    found = sorted(path for path in (folder / PACKAGE).rglob("*") if path.is_file())
    paths = {path.relative_to(folder).as_posix(): path for path in found}
    # Ruff needs the project's settings and layout to give the same result as in the project.
    (folder / "pyproject.toml").write_bytes(tree.read("pyproject.toml"))
    # Copied, because `sume_client/overrides` is not a symlink in some clones.
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(tree.root / "overrides", folder / PACKAGE / "overrides", ignore=ignore)
    sync.write_sync_client(folder / PACKAGE / "overrides")
    paths[f"overrides/{sync.TARGET}"] = folder / _SYNC_CLIENT

    # Without these two options, ruff leaves the unused imports of an `__init__.py`.
    in_init_files = ["--unsafe-fixes", "--config=lint.ignore-init-module-imports=false"]
    _ruff(folder, "check", "--fix-only", "--select=F401,I,RUF022", *in_init_files)
    _ruff(folder, "format", "--config=format.line-ending='lf'")
    _add_noqa_headers(folder)
    return {name: path.read_bytes() for name, path in paths.items()}


def verify(folder: Path, methods: list[str]) -> None:
    """Import everything in a fresh interpreter, which must find the staged package first."""
    probe = Path(__file__).with_name("probe.py")
    _run("The new client does not work", ["-I", "-B", str(probe)], folder, json.dumps(methods))


def _add_noqa_headers(folder: Path) -> None:
    """Silence rules for whole files, because a `noqa` on a line can change its formatting."""
    found = _ruff(
        folder, "check", "--exit-zero", "--output-format=json", f"--select={_RULES_FOR_NOQA}"
    )
    codes: dict[Path, set[str]] = {}
    for finding in json.loads(found):
        codes.setdefault(Path(finding["filename"]), set()).add(finding["code"])
    for path, each in codes.items():
        directive = f"\n# ruff: noqa: {', '.join(sorted(each))}\n"
        path.write_bytes(path.read_bytes().replace(b"\n", directive.encode(), 1))


def _ruff(folder: Path, *arguments: str) -> bytes:
    common = ["--no-cache", "--no-respect-gitignore", f"--exclude={PACKAGE}/overrides", PACKAGE]
    command = ["-m", "ruff", *arguments, *common, _SYNC_CLIENT]
    return _run("Ruff failed on the new client", command, folder)


def _run(failure: str, arguments: list[str], folder: Path, stdin: str = "") -> bytes:
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, input=stdin.encode(), capture_output=True
    )
    if done.returncode:
        output = (done.stderr or done.stdout).decode(errors="replace").strip()
        raise CodegenError(f"{failure}: {output[-2000:]}")
    return done.stdout
