"""
Lets pickles from release 0.1.0 load. They name modules that have moved since.

Each old name gets a stand-in module, which imports the new one only when a pickle asks for a class.
"""

from __future__ import annotations

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_PACKAGE = "sume_client.overrides"
_MOVED_MODULES = {
    "fake": "testing",
    "fake.charges": "testing.charges",
    "fake.media": "testing.media",
    "fake.messages": "testing.messages",
    "paid.purchase": "paid.send_errors",
    "wire": "runtime",
    "wire.call": "runtime.call",
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `inspect` and `warnings` look for these in every module
            raise AttributeError(name)
        new_name = _MOVED_MODULES[self.__name__.removeprefix(f"{_PACKAGE}.")]
        return getattr(import_module(f"{_PACKAGE}.{new_name}"), name)


for _old_name in _MOVED_MODULES:
    sys.modules[f"{_PACKAGE}.{_old_name}"] = _MovedModule(f"{_PACKAGE}.{_old_name}")
