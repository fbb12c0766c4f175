"""Writes the public modules and the API reference, with the names listed in `exports.toml`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TypeAlias

from codegen.emit.annotations import Spelling
from codegen.emit.generator import PACKAGE, Generator
from codegen.emit.handwritten import OVERRIDES, Definition, HandwrittenApi

REFERENCE = "docs/reference.md"

#: `exports.toml`: for each public module, the hand-written modules and the names that they define.
Exports: TypeAlias = dict[str, dict[str, list[str]]]

#: The module and the hand-written base class of each generated client.
_CLIENTS = {"Sume": ("client.sync", "SyncClient"), "AsyncSume": ("client.aio", "AsyncClient")}


def write_public_modules(generator: Generator, exports: Exports, version: str) -> None:
    for module, sources in _sources(exports).items():
        if module == PACKAGE:
            sources |= dict.fromkeys(_CLIENTS, f"{PACKAGE}._client")
        context = {"module": module, "sources": dict(sorted(sources.items())), "version": version}
        name = module.partition(".")[2] or "__init__"
        generator.write(f"{name}.py", generator.render("public_module.py.jinja", **context))
    generator.write("__main__.py", generator.render("main.py.jinja"))
    generator.write("py.typed", "")


def render_reference(generator: Generator, exports: Exports, overrides: Path) -> str:
    sources = _sources(exports)
    api = HandwrittenApi(overrides, {name for names in sources.values() for name in names})
    definitions: dict[str, dict[str, Definition]] = {module: {} for module in sources}
    for name, (module, base) in _CLIENTS.items():
        definitions[PACKAGE][name] = api.describe(f"{OVERRIDES}.{module}", base, name)
    for module, names in sources.items():
        # Each async class comes right after the sync one.
        for name in sorted(names, key=lambda each: (each.removeprefix("Async").lower(), len(each))):
            definitions[module][name] = api.describe(names[name], name)
    text = generator.render(
        "reference.md.jinja", definitions=definitions, spelling=Spelling(model_prefix="")
    )
    return re.sub(r"\n{3,}", "\n\n", text).rstrip() + "\n"


def _sources(exports: Exports) -> dict[str, dict[str, str]]:
    """Return the module that defines each name of each public module."""
    return {
        public: {name: f"{OVERRIDES}.{module}" for module, each in modules.items() for name in each}
        for public, modules in exports.items()
    }
