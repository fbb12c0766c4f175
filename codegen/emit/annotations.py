"""Writes the types that openapi-python-client has parsed as Python annotations."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from openapi_python_client.parser.properties import LiteralEnumProperty, ModelProperty
from openapi_python_client.parser.properties.const import ConstProperty
from openapi_python_client.parser.properties.file import FileProperty
from openapi_python_client.parser.properties.list_property import ListProperty
from openapi_python_client.parser.properties.protocol import PropertyProtocol
from openapi_python_client.parser.properties.union import UnionProperty

from codegen.emit.library_input import MODEL_NAME
from codegen.emit.text import literal


@dataclass(frozen=True)
class Spelling:
    """How types are spelled at one place in the output."""

    mapping: str = "dict"
    sequence: str = "list"
    file: str = "FilePart"
    #: Generated code reaches a model through the `models` package, which loads it on first use.
    model_prefix: str = "_models."


def model_name(model: ModelProperty) -> str | None:
    """Return the public name of a model, or `None` for a map or a request body."""
    return (model.data.model_extra or {}).get(MODEL_NAME)


class Annotations:
    def __init__(self, models: Iterable[ModelProperty]) -> None:
        # A property that refers to an object is a copy, made before the object's fields were read.
        self._objects = {model.class_info.name: model for model in models}

    def fields(self, model: ModelProperty) -> list[PropertyProtocol]:
        model = self._objects[model.class_info.name]
        return [*(model.required_properties or ()), *(model.optional_properties or ())]

    def write(self, prop: PropertyProtocol, spelling: Spelling) -> str:
        match prop:
            case UnionProperty():
                members = (self.write(inner, spelling) for inner in prop.inner_properties)
                return " | ".join(dict.fromkeys(members))
            case ListProperty():
                return f"{spelling.sequence}[{self.write(prop.inner_property, spelling)}]"
            case LiteralEnumProperty():
                return f"Literal[{', '.join(map(literal, sorted(prop.values)))}]"
            case ConstProperty():
                return f"Literal[{literal(prop.value.raw_value)}]"
            case FileProperty():
                return spelling.file
            case ModelProperty() if name := model_name(prop):
                return spelling.model_prefix + name
            case ModelProperty():
                values = self._objects[prop.class_info.name].additional_properties
                inner = self.write(values, spelling) if values else "Any"
                return f"{spelling.mapping}[str, {inner}]"
        return prop.get_type_string(no_optional=True).as_unembedded_code()
