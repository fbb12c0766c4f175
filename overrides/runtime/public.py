"""Makes tracebacks, `repr`, `help` and pickles show the name that users import."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def public(module: str = "sume_client") -> Callable[[T], T]:
    """
    Mark a class or function as exported by `module`. Also list it in `codegen/exports.toml`.

    Python evaluates a class's string annotations in the module that `__module__` names. So a file
    with a public class that has fields must not use `from __future__ import annotations`.
    """

    def mark(exported: T) -> T:
        exported.__module__ = module
        return exported

    return mark
