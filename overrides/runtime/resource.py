"""The base class of the generated resources, such as `sume.jobs`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import ClassVar, Generic, TypeVar, cast

from .call import Call

ClientT = TypeVar("ClientT")


class Resource(Generic[ClientT]):
    """A group of methods whose routes share a path."""

    #: Where it is on the client, such as `agent.completions`.
    _name: ClassVar[str]
    #: For each paid method, the submodule that has its `build` function.
    _paid_modules: ClassVar[Mapping[str, str]] = {}

    def __init__(self, client: ClientT) -> None:
        self._client = client

    def __repr__(self) -> str:
        return f"<sume.{self._name}>"

    def _builder(self, method: str) -> Callable[..., Call]:
        """Return the function that turns a paid method's own arguments into a `Call`."""
        module = import_module(f"{type(self).__module__}.{self._paid_modules[method]}")
        return cast(Callable[..., Call], module.build)
