"""
The normalised document that openapi-python-client is given.

It holds only forms that the generator is known to read whole: one way to say null, no titles,
defaults or `allOf`, and every object and enum hoisted under a name that cannot clash.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from codegen.api.guard import page_item
from codegen.api.shapes import Array, Choice, Field, Map, Record, Scalar, Shape, Union
from codegen.names.catalogue import Catalogue
from codegen.names.methods import Method
from codegen.spec.document import Json

#: Marks the components that stand for a class, with its name. The others are plain mappings.
CLASS_NAME = "x-class"
#: The property of a method's component that types what it returns. No argument can be called so.
RETURNS = "return"


class Components:
    """One component for each model, and one for the signature of each method."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._schemas: dict[str, Json] = {}
        self._names: dict[Hashable, str] = {}
        for model in catalogue.models.values():
            fields = {model.fields[wire]: field for wire, field in model.record.fields.items()}
            self._schemas[self.name(model)] = {**self._object(fields), CLASS_NAME: model.name}
        for method in catalogue.methods:
            self._schemas[self.name(method)] = self._object(_signature(method))

    def name(self, thing: Hashable) -> str:
        return self._names.setdefault(thing, f"Component{len(self._names)}")

    def document(self) -> Json:
        return {
            "openapi": "3.1.0",
            "info": {"title": "Sume", "version": "0"},
            # The generator writes a module for each operation. Our methods are grouped by path.
            "paths": {},
            "components": {"schemas": self._schemas},
        }

    def _object(self, fields: Mapping[str, Field]) -> Json:
        return {
            "type": "object",
            "required": [name for name, field in fields.items() if field.required],
            "properties": {name: self._schema(field.shape) for name, field in fields.items()},
        }

    def _schema(self, shape: Shape) -> Json:
        match shape:
            case Scalar(type="any"):
                return {}
            case Scalar(type="file"):
                return {"type": "string", "format": "binary"}
            case Scalar():
                return {"type": shape.type}
            case Choice(type="boolean"):
                return {"const": shape.values[0]}
            case Choice():
                return self._hoist(shape, {"type": shape.type, "enum": list(shape.values)})
            case Array():
                return {"type": "array", "items": self._schema(shape.item)}
            case Map():
                values = self._schema(shape.value)
                return self._hoist(shape, {"type": "object", "additionalProperties": values})
            case Union():
                return {"anyOf": [self._schema(variant) for variant in shape.variants]}
            case Record():
                return self._reference(self._catalogue.model(shape))

    def _hoist(self, shape: Shape, schema: Json) -> Json:
        self._schemas[self.name(shape)] = schema
        return self._reference(shape)

    def _reference(self, thing: Hashable) -> Json:
        return {"$ref": f"#/components/schemas/{self.name(thing)}"}


def _signature(method: Method) -> dict[str, Field]:
    route = method.route
    fields = {method.arguments[a.key]: Field(a.shape, a.required) for a in route.arguments}
    returned = page_item(route.reply.shape, route.pages) if route.pages else route.reply.shape
    return {**fields, RETURNS: Field(returned, required=True)}
