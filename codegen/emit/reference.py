"""
Writes the public modules and the API reference, with the names listed in `exports.toml`.

griffe reads the hand-written source and imports nothing, so this works while the package is broken.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

import griffe

from codegen.emit.generator import PACKAGE, Generator
from codegen.errors import CodegenError

REFERENCE = "docs/reference.md"

#: `exports.toml`: for each public module, the hand-written modules and the names that they define.
Exports: TypeAlias = dict[str, dict[str, list[str]]]

#: The hand-written base class of each generated client.
_CLIENTS = {"Sume": "client.sync.SyncClient", "AsyncSume": "client.aio.AsyncClient"}
_SIGNATURE_WIDTH = 96


def write_public_modules(generator: Generator, exports: Exports, version: str) -> None:
    for module, defined in _sources(exports).items():
        sources = {name: f"{PACKAGE}.overrides.{source}" for name, source in defined.items()}
        if module == PACKAGE:
            sources |= dict.fromkeys(exports[module]["client.sync"], f"{PACKAGE}._sync")
            sources |= dict.fromkeys(_CLIENTS, f"{PACKAGE}._client")
        context = {"module": module, "sources": dict(sorted(sources.items())), "version": version}
        name = module.partition(".")[2] or "__init__"
        generator.write(f"{name}.py", generator.render("public_module.py.jinja", **context))


def render_reference(generator: Generator, exports: Exports, overrides: Path) -> str:
    sources = _sources(exports)
    api = HandwrittenApi(overrides, {name for names in sources.values() for name in names})
    definitions: dict[str, dict[str, Definition]] = {module: {} for module in sources}
    definitions[PACKAGE] = {name: api.describe(base, name) for name, base in _CLIENTS.items()}
    for module, names in sources.items():
        # Each async class comes right after the sync one.
        for name in sorted(names, key=lambda each: (each.removeprefix("Async").lower(), len(each))):
            definitions[module][name] = api.describe(f"{names[name]}.{name}", name)
    spelling = replace(generator.spelling, model_prefix="")
    text = generator.render("reference.md.jinja", definitions=definitions, spelling=spelling)
    return re.sub(r"\n{3,}", "\n\n", text).rstrip() + "\n"


def _sources(exports: Exports) -> dict[str, dict[str, str]]:
    """Return the module that defines each name of each public module."""
    return {
        public: {name: module for module, names in modules.items() for name in names}
        for public, modules in exports.items()
    }


class Definition(NamedTuple):
    name: str
    #: How to call it. For a field, its type. For an alias or a constant, its assignment.
    code: str
    doc: str
    #: Its exported base classes. The members of any other base are listed as its own.
    bases: Sequence[str] = ()
    fields: Sequence[Definition] = ()
    methods: Sequence[Definition] = ()


class HandwrittenApi:
    def __init__(self, folder: Path, exported: Container[str]) -> None:
        loader = griffe.GriffeLoader(
            search_paths=[folder.parent],
            allow_inspection=False,
            # With no extensions, griffe does not make up an `__init__` for a dataclass.
            extensions=griffe.Extensions(),
        )
        self._package = loader.load(folder.name, try_relative_path=False)
        self._exported = exported

    def describe(self, path: str, name: str) -> Definition:
        """Describe what is at a dotted path under `overrides/`, and call it `name`."""
        try:
            found = self._package[path]
            found = found.final_target if found.is_alias else found
        except (KeyError, griffe.AliasResolutionError):
            raise CodegenError(
                f"overrides/ has no `{path}`. Correct codegen/exports.toml, or the module's syntax."
            ) from None
        if found.is_class:
            return self._class(found, name)
        if found.is_function:
            return Definition(name, _signature(found, name), _doc(found))
        value = str(found.value).strip("'")  # An alias may be written in quotes.
        return Definition(name, f"{name} = {value}", _doc(found))

    def _class(self, cls: griffe.Class, name: str) -> Definition:
        bases = [str(base) for base in cls.bases if str(base) in self._exported]
        members = self._members(cls)
        code, doc, types = "", _doc(cls), {}
        if isinstance(init := members.get("__init__"), griffe.Function):
            types = {each.name: each.annotation for each in init.parameters}
            if "session" not in types:  # Otherwise only the client creates such an object.
                code = _signature(init, name).removesuffix(" -> None")
                doc = f"{doc}\n\n{_doc(init)}".strip()
        fields, methods = [], []
        for each in (each for each in members.values() if not each.name.startswith("_")):
            if isinstance(each, griffe.Function):
                methods.append(Definition(each.name, _signature(each, each.name), _doc(each)))
            elif isinstance(each, griffe.Attribute) and _is_field(each):
                # `self.a = a` has the type of the parameter.
                annotation = each.annotation or types.get(str(each.value)) or ""
                fields.append(Definition(each.name, str(annotation), _doc(each)))
        return Definition(name, code, doc, bases, fields, methods)

    def _members(self, cls: griffe.Class) -> dict[str, griffe.Object | griffe.Alias]:
        """Return the members of a class, after those of its bases that are not exported."""
        members: dict[str, griffe.Object | griffe.Alias] = {}
        for base in reversed(cls.resolved_bases):
            if base.name not in self._exported and isinstance(base, griffe.Class):
                members |= self._members(base)
        return members | cls.members


def _is_field(attribute: griffe.Attribute) -> bool:
    return bool(attribute.annotation) or "class-attribute" not in attribute.labels


def _doc(item: griffe.Object) -> str:
    """Return the docstring, or the `#:` comment above a field or an alias."""
    if item.docstring:
        return item.docstring.value
    above = (line.strip() for line in reversed(item.module.lines[: (item.lineno or 1) - 1]))
    comment = list(itertools.takewhile(lambda line: line.startswith("#:"), above))
    return " ".join(line[2:].strip() for line in reversed(comment))


def _signature(function: griffe.Function, name: str) -> str:
    """Write a signature without `self`, with one parameter on each line if it is long."""
    start = f"{'async ' if 'async' in function.labels else ''}{name}("
    end = f") -> {function.returns}"
    inside = function.signature(return_type=False).partition("(")[2][:-1].removeprefix("/, ")
    if len(start + inside + end) <= _SIGNATURE_WIDTH:
        return start + inside + end
    parameters = re.split(r", (?=[*/]|\w+: )", inside)
    return "\n".join([start, *(f"    {each}," for each in parameters), end])
