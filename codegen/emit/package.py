"""Every generated file, as text, by its path from the project's root."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from codegen.emit.generator import Generator, Scope
from codegen.emit.methods import MethodView
from codegen.emit.models import ModelView, build_modules
from codegen.emit.resources import build_tree
from codegen.emit.tools import argument_schemas
from codegen.names.catalogue import Catalogue

PACKAGE = "sume_client"
REFERENCE = "docs/reference.md"


@dataclass(frozen=True)
class Inputs:
    """What rendering needs beside the API."""

    version: str
    #: `exports.toml`: for each public module, the hand-written modules and their names.
    exports: dict[str, dict[str, list[str]]]
    snapshot_sha256: str


def render(catalogue: Catalogue, inputs: Inputs) -> dict[str, str]:
    generator = Generator(catalogue)
    faces = _faces(inputs.exports)
    files = {
        f"{PACKAGE}/{name}": text
        for part in (_api(catalogue, generator, inputs), _public(faces, generator, inputs))
        for name, text in part
    }
    return {**files, REFERENCE: _reference(catalogue, generator, faces)}


def _faces(exports: dict[str, dict[str, list[str]]]) -> dict[str, dict[str, str]]:
    """Return the module that defines each name of each public module."""
    faces = {
        face: {
            name: f"{PACKAGE}.overrides.{module}"
            for module, names in modules.items()
            for name in names
        }
        for face, modules in exports.items()
    }
    faces[PACKAGE] |= dict.fromkeys(["AsyncSume", "Sume"], f"{PACKAGE}._client")
    return {face: dict(sorted(sources.items())) for face, sources in faces.items()}


def _public(
    faces: dict[str, dict[str, str]], generator: Generator, inputs: Inputs
) -> Iterator[tuple[str, str]]:
    for face, sources in faces.items():
        name = face.partition(".")[2] or "__init__"
        context = {"face": face, "sources": sources, "version": inputs.version}
        yield f"{name}.py", generator.render("face.py.jinja", **context)
    yield "__main__.py", generator.render("main.py.jinja")
    yield "py.typed", ""


def _api(catalogue: Catalogue, generator: Generator, inputs: Inputs) -> Iterator[tuple[str, str]]:
    render = generator.render
    groups = build_tree(catalogue.methods, generator)
    yield "_client.py", render("sume.py.jinja", groups=groups)
    yield "resources/__init__.py", render("resources_init.py.jinja")
    for name, group in groups.items():
        yield f"resources/_{name}.py", render("resources.py.jinja", group=group)

    modules = build_modules(catalogue, generator)
    yield "models/__init__.py", render("models_face.py.jinja", modules=modules, catalogue=catalogue)
    for name, views in modules.items():
        yield f"models/{name}.py", render("models.py.jinja", views=views)

    methods = [view for group in groups.values() for each in group.walk() for view in each.methods]
    yield "_routes.py", render("routes.py.jinja", views=methods)
    yield "_snapshot.py", render("snapshot.py.jinja", catalogue=catalogue, inputs=inputs)
    yield "_arguments.json", argument_schemas(catalogue.methods)


def _reference(catalogue: Catalogue, generator: Generator, faces: dict[str, dict[str, str]]) -> str:
    scope = Scope(prefix="")
    models = sorted(catalogue.models.values(), key=lambda each: each.name)
    return generator.render(
        "reference.md.jinja",
        api=catalogue.api,
        faces=faces,
        methods=[MethodView.build(method, generator, scope) for method in catalogue.methods],
        models=[ModelView.build(model, generator, scope) for model in models],
    )
