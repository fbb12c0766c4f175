"""Imports modules on first use, so that startup stays fast however large the API is."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def lazy_exports(
    module: str, sources: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return a `__getattr__` and a `__dir__` for `module`, given where each name is defined."""
    namespace = vars(sys.modules[module])

    def load(name: str) -> Any:
        if name not in sources:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        source = import_module(sources[name])
        is_submodule = sources[name] == f"{module}.{name}"
        namespace[name] = source if is_submodule else getattr(source, name)
        return namespace[name]

    return load, lambda: sorted({*namespace, *sources})


class LazyModule:
    """A placeholder for a module, which imports it when one of its names is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            # Tools such as `inspect` and `copy` look for these. That must not cause an import.
            raise AttributeError(name)
        return vars(self).setdefault(name, getattr(import_module(self._name), name))


def require_extra(module: str, extra: str, *packages: str) -> None:
    """Fail the import of `module` now, rather than at the first use of one of its names."""
    for package in packages:
        if find_spec(package) is None:
            raise ModuleNotFoundError(
                f"{module} needs {package}, which is not installed. "
                f"Install the `{extra}` extra: pip install 'sume-typed-client[{extra}]'",
                name=package,
            )
