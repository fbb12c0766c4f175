"""`names.lock`: every name that has been published, and what it stands for."""

from __future__ import annotations

import json
import keyword
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict

from codegen.errors import CodegenError
from codegen.spec import syntax
from codegen.spec.document import mapping

FORMAT = 1


def _identifier(name: str) -> str:
    if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name) or name[0] == "_":
        raise ValueError(f"{name!r} cannot be a public name")
    return name


def _dotted(name: str) -> str:
    if "." not in name:
        raise ValueError(f"{name!r} should be a resource and a method, as `jobs.get` is")
    return ".".join(map(_identifier, name.split(".")))


Identifier = Annotated[str, AfterValidator(_identifier)]


class Position(NamedTuple):
    #: A route's key, or the name of the model that holds this one.
    owner: str
    #: One of the route's slots, or a field's wire name.
    step: str
    #: Which variant of the union there, counting from 1, or 0 if there is no union.
    variant: int


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class MethodEntry(_Entry):
    name: Annotated[str, AfterValidator(_dotted)]
    #: As the document spells it. It tells apart two routes that differ only in a placeholder.
    path: str
    arguments: dict[str, Identifier] = {}


class ModelEntry(_Entry):
    #: Where the model is used. If these places later get different structures, the first one keeps
    #: the name.
    at: list[Position]
    #: With the fields, these identify a variant after its union has been reordered.
    tags: dict[str, str | bool | int] = {}
    fields: dict[str, Identifier] = {}


class Lock(_Entry):
    #: Where the snapshot came from, unless it is our reconstruction.
    source: str = "a local file"
    methods: dict[str, MethodEntry] = {}
    #: Oldest first. When two get the same structure, the older is the class and the newer an alias.
    models: dict[Identifier, ModelEntry] = {}

    @classmethod
    def load(cls, content: bytes) -> Lock:
        data = dict(mapping(syntax.parse(content, "The names lock")))
        if (version := data.pop("format", None)) != FORMAT:
            raise CodegenError(
                f"The names lock has format {version}, and this pipeline reads {FORMAT}."
            )
        return syntax.validate(cls, data, "The names lock")

    def dump(self) -> str:
        """Write one entry to a line, so that a diff shows which names changed."""

        def table(entries: dict[str, MethodEntry] | dict[str, ModelEntry]) -> str:
            lines = (
                f"    {json.dumps(key)}: {json.dumps(entry.model_dump(exclude_defaults=True))}"
                for key, entry in entries.items()
            )
            return "{\n" + ",\n".join(lines) + "\n  }"

        return (
            f'{{\n  "format": {FORMAT},\n  "source": {json.dumps(self.source)},\n'
            f'  "methods": {table(self.methods)},\n  "models": {table(self.models)}\n}}\n'
        )
