"""The steps of a run, in order. Only the last one, the swap, changes the project's files."""

from __future__ import annotations

import hashlib
import sys
import tempfile
import time
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

from codegen import document, drift, layout, staging
from codegen.document import Json, Source
from codegen.emit.generator import Generator
from codegen.emit.reference import REFERENCE, render_reference, write_public_modules
from codegen.emit.sync import derive
from codegen.errors import CodegenError
from codegen.names import Lock, name_api
from codegen.normalized import export, keep_published
from codegen.overlay import Overlay, key_of
from codegen.reader import read_api
from codegen.routes import Api

SNAPSHOT = "codegen/snapshot.json"
LOCK = "codegen/names.lock"

_STARTED = time.monotonic()


@dataclass(frozen=True)
class Tree:
    """The project's files that a run reads."""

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


#: The content of each file, by its path from the project's root.
Files: TypeAlias = dict[str, bytes]


class Outcome(NamedTuple):
    report: str
    #: The files that were changed, or that would be.
    changed: list[str]


def progress(step: str) -> None:
    print(f"[{time.monotonic() - _STARTED:5.1f} s] {step}", file=sys.stderr, flush=True)


def regenerate(
    tree: Tree, source: Source | None, *, remove: Sequence[str] = (), check: bool = False
) -> Outcome:
    """Run every step, starting from `source`, or from the snapshot if it is `None`."""
    inputs, report = _normalize(tree, source, remove)
    files = inputs | _generate(tree, inputs[layout.FILE])
    return Outcome(report, _install(tree, files, check))


def generate_only(tree: Tree, *, check: bool = False) -> Outcome:
    """Generate from the committed normalized document, exactly as it is."""
    return Outcome("", _install(tree, _generate(tree, tree.read(layout.FILE)), check))


def _normalize(tree: Tree, source: Source | None, remove: Sequence[str]) -> tuple[Files, str]:
    """Return the new snapshot, lock and normalized document, and the drift report."""
    overlay, lock = tree.overlay(), tree.lock()
    progress("Reading the document")
    old_spec = tree.snapshot()
    spec = document.load(source.content) if source else old_spec
    snapshot = document.dump(spec).encode()
    if source and spec != old_spec:
        lock = lock.model_copy(update={"source": source.origin})

    progress(f"Normalizing {len(spec['paths'])} paths")
    api = read_api(spec, overlay)
    _check_needs(api, overlay)

    progress(f"Naming {len(api.routes)} operations and their models")
    new_lock = name_api(api, lock)
    normalized = export(api, lock.source, hashlib.sha256(snapshot).hexdigest())
    kept = keep_published(normalized, layout.load(tree.read(layout.FILE)), overlay, remove)

    previous = api
    if spec != old_spec:
        name_api(previous := read_api(old_spec, overlay), lock)
    files = {
        SNAPSHOT: snapshot,
        LOCK: new_lock.dump().encode(),
        layout.FILE: document.dump(normalized).encode(),
    }
    return files, drift.report(previous, api, kept)


def _generate(tree: Tree, normalized: bytes) -> Files:
    """Write the package in a temporary folder, check it there, and return its files."""
    exports = tree.exports()
    with tempfile.TemporaryDirectory(prefix="sume-staging-") as scratch:
        folder = Path(scratch).resolve()
        (source := folder / "openapi.normalized.json").write_bytes(normalized)
        generator = Generator(source, folder)
        progress(f"Generating {len(generator.methods)} methods and {len(generator.models)} models")
        generator.write_package()
        write_public_modules(generator, exports, tree.version())
        overrides = staging.copy_sources(tree.root, folder)
        generator.write("_sync.py", derive(overrides))
        reference = render_reference(generator, exports, overrides)

        progress("Formatting the package")
        files = staging.format_package(folder)
        progress("Importing every module in staging")
        staging.verify(folder, [method.dotted for method in generator.methods])
    return {**files, REFERENCE: reference.encode()}


def _install(tree: Tree, files: Files, check: bool) -> list[str]:
    changed = staging.differences(files, tree.root)
    if changed and not check:
        progress("Replacing the generated files")
        staging.swap(files, tree.root)
    return changed


def _check_needs(api: Api, overlay: Overlay) -> None:
    routes = {route.key: route for route in api.routes}
    missing = []
    for name, fields in overlay.needs.items():
        if (route := routes.get(key_of(name))) is None:
            missing.append(name)
            continue
        body = layout.content_of(route.operation.get("requestBody", {}))[1].get("properties", {})
        missing += [f"`{field}` in {name}" for field in fields if field not in body]
    if missing:
        raise CodegenError(
            f"The document lacks what the hand-written code needs: {'; '.join(missing)}. "
            "If a route is live but undocumented, put it under `additions` in codegen/overlay.yaml."
        )
