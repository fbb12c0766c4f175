"""What the templates print for one model: a TypedDict for a request, an attrs class for a reply."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from codegen.emit.generator import Generator, Scope
from codegen.names import words
from codegen.names.catalogue import Catalogue
from codegen.names.models import Model

#: Well within the longest file name of any system. Models whose homes share a name share a module.
_MAX_MODULE_NAME = 80


class FieldView(NamedTuple):
    name: str
    wire: str
    annotation: str
    required: bool
    description: str


@dataclass(frozen=True)
class ModelView:
    model: Model
    fields: list[FieldView]

    @classmethod
    def build(cls, model: Model, generator: Generator, scope: Scope) -> ModelView:
        properties = generator.properties(model)
        scope = replace(scope, mapping="Mapping") if model.record.is_input else scope
        fields = []
        for wire, field in model.record.fields.items():
            prop = properties[model.fields[wire]]
            annotation = generator.annotation(prop, scope)
            fields.append(
                FieldView(model.fields[wire], wire, annotation, prop.required, field.description)
            )
        return cls(model, fields)

    @property
    def wire_names(self) -> dict[str, str]:
        return {field.name: field.wire for field in self.fields if field.name != field.wire}

    @property
    def keys_are_names(self) -> bool:
        """Whether a TypedDict can be written as a class. Its keys are the wire's names."""
        return all(
            wire.isascii()
            and wire.isidentifier()
            and wire[0].islower()
            and wire not in words.FIELDS
            for wire in self.model.record.fields
        )


def build_modules(catalogue: Catalogue, generator: Generator) -> dict[str, list[ModelView]]:
    """Give each method's models a module, so that a call loads little more than it uses."""
    modules: dict[str, list[Model]] = {}
    for model in sorted(catalogue.models.values(), key=lambda each: each.name):
        name = "_" + model.home.dotted.replace(".", "_")[:_MAX_MODULE_NAME].lower()
        modules.setdefault(name, []).append(model)
    return {
        name: [
            ModelView.build(model, generator, Scope(local={each.name for each in models}))
            for model in models
        ]
        for name, models in sorted(modules.items())
    }
