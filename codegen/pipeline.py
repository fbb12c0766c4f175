"""overlay → normalise → name → generate → verify in staging → swap → report"""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from codegen import drift, staging, swap
from codegen.api.reader import read_api
from codegen.api.routes import CAP_FIELD, Api
from codegen.emit import package
from codegen.errors import Refusal
from codegen.names.catalogue import Catalogue, name_api
from codegen.spec import document
from codegen.spec.overlay import Overlay, key_of
from codegen.spec.source import Source
from codegen.tree import LOCK, SNAPSHOT, Tree


class Outcome(NamedTuple):
    report: str
    #: The files that were changed, or that would be.
    changed: list[str]


def regenerate(
    tree: Tree,
    source: Source | None,
    *,
    check: bool = False,
    progress: Callable[[str], object] = lambda step: None,
) -> Outcome:
    """Generate from `source`, or from the snapshot. Until the swap, nothing in the tree changes."""
    overlay, lock = tree.overlay(), tree.lock()
    progress("Reading the document")
    old = tree.snapshot()
    spec = document.load(source.content) if source else old
    snapshot = document.dump(spec)
    if source and spec != old:
        lock = lock.model_copy(update={"source": source.origin})

    progress(f"Normalising {len(spec['paths'])} paths")
    api = read_api(spec, overlay)
    _check_needs(api, overlay)

    progress(f"Naming {len(api.routes)} operations and their models")
    catalogue = name_api(api, lock)
    previous = catalogue if spec == old else name_api(read_api(old, overlay), lock)
    report = drift.report(previous, catalogue)

    files = _build(tree, catalogue, snapshot, progress)
    changed = swap.differences(files, tree.root)
    if changed and not check:
        progress("Swapping it in")
        swap.swap(files, tree.root)
    return Outcome(report, changed)


def _build(
    tree: Tree, catalogue: Catalogue, snapshot: str, progress: Callable[[str], object]
) -> dict[str, bytes]:
    progress(f"Generating {len(catalogue.methods)} methods and {len(catalogue.models)} models")
    digest = hashlib.sha256(snapshot.encode()).hexdigest()
    texts = package.render(catalogue, package.Inputs(tree.version(), tree.exports(), digest))
    with tempfile.TemporaryDirectory(prefix="sume-staging-") as scratch:
        folder = Path(scratch).resolve()
        progress(f"Formatting {len(texts)} files")
        files = staging.stage(texts, tree, folder)
        progress("Importing every module in staging")
        staging.verify(folder, [method.dotted for method in catalogue.methods])
    return {**files, SNAPSHOT: snapshot.encode(), LOCK: catalogue.lock.dump().encode()}


def _check_needs(api: Api, overlay: Overlay) -> None:
    routes = {route.key: route for route in api.routes}
    missing = []
    for name, fields in overlay.needs.items():
        if (route := routes.get(key_of(name))) is None:
            missing.append(name)
            continue
        present = {argument.name for argument in route.arguments if argument.location == "body"}
        present |= {CAP_FIELD} if route.guard.cap_in_body else set()
        missing += [f"`{field}` in {name}" for field in fields if field not in present]
    if missing:
        raise Refusal(
            f"The document lacks what the hand-written code needs: {'; '.join(missing)}. "
            "If a route is live but undocumented, put it under `additions` in codegen/overlay.yaml."
        )
