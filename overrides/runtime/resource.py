"""The base of generated resources."""

from __future__ import annotations

from typing import ClassVar, Generic, TypeVar

ClientT = TypeVar("ClientT")


class Resource(Generic[ClientT]):
    """A group of methods whose routes share a path."""

    #: Where it is on the client, such as `agent.completions`.
    _name: ClassVar[str]

    def __init__(self, client: ClientT) -> None:
        self._client = client

    def __repr__(self) -> str:
        return f"<sume.{self._name}>"
