"""
A script that checks the package in the current folder. It reads the methods' names from stdin.

It runs in its own interpreter, and imports nothing from `codegen`.
"""

from __future__ import annotations

import json
import pkgutil
import sys
from collections.abc import Iterator
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any, get_type_hints


def problems(package: Path, methods: list[str]) -> Iterator[str]:
    client = import_module(package.name)
    if Path(str(client.__file__)).parent != package:
        yield "another sume_client was imported instead of the staged one"
        return
    # This leaves out `overrides`, which has no `__init__.py`.
    for _, name, _ in pkgutil.walk_packages([str(package)], f"{package.name}."):
        try:
            import_module(name)
        except Exception as error:
            # The pipeline does not need the extra, so it may not be installed.
            if not (name.endswith(".langgraph") and "`langgraph` extra" in str(error)):
                yield f"{name} does not import: {error!r}"
    for name in client.models.__all__:
        get_type_hints(getattr(client.models, name))
    for cls in (client.Sume, client.AsyncSume):
        yield from _method_problems(cls, methods)


def _method_problems(cls: Any, methods: list[str]) -> Iterator[str]:
    (base,) = cls.__bases__
    # With its settings given, it reads no variable and opens no ledger. It never connects.
    settings = {"api_key": "sume_live_probe", "base_url": "http://127.0.0.1", "ledger": "memory://"}
    for name in {method.partition(".")[0] for method in methods} & set(dir(base(**settings))):
        yield f"`{name}` would hide a hand-written member: reserve it in codegen/words.py"
    sume = cls(**settings)
    for method in methods:
        get_type_hints(reduce(getattr, method.split("."), sume))


if __name__ == "__main__":
    sys.path.insert(0, str(Path.cwd()))
    sys.exit(next(problems(Path.cwd() / "sume_client", json.load(sys.stdin)), None))
