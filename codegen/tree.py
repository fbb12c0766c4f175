"""Reads the project's files that a run depends on."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass
from pathlib import Path

from codegen.errors import CodegenError
from codegen.names.lock import Lock
from codegen.spec import document
from codegen.spec.document import Json
from codegen.spec.overlay import Overlay

SNAPSHOT = "codegen/snapshot.json"
LOCK = "codegen/names.lock"


@dataclass(frozen=True)
class Tree:
    root: Path = Path(__file__).resolve().parents[1]

    def read(self, name: str) -> bytes:
        try:
            return (self.root / name).read_bytes()
        except OSError as error:
            raise CodegenError(
                f"Cannot read {name}: {error.strerror}. Restore it from git."
            ) from None

    def snapshot(self) -> Json:
        content = self.read(SNAPSHOT)
        try:
            return document.load(content)
        except CodegenError as error:
            raise CodegenError(f"{SNAPSHOT} is damaged, so restore it from git. {error}") from None

    def overlay(self) -> Overlay:
        return Overlay.load(self.read("codegen/overlay.yaml"))

    def lock(self) -> Lock:
        return Lock.load(self.read(LOCK))

    def exports(self) -> dict[str, dict[str, list[str]]]:
        return self._toml("codegen/exports.toml")

    def version(self) -> str:
        return str(self._toml("pyproject.toml")["project"]["version"])

    def _toml(self, name: str) -> Json:
        try:
            return tomllib.loads(self.read(name).decode("utf-8-sig"))
        except ValueError as error:
            raise CodegenError(f"{name} is not valid TOML: {error}.") from None
