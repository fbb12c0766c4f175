"""
Hands the normalized document to openapi-python-client, and reads back the types that it parsed.

The library drops an operation that has two fields with one Python name, a header that is not a
scalar, or a media type that it does not know. It also names a class after the position of each enum
and map, and such names can collide. So it gets each argument and field under a number, and each
argument as a query parameter. The names and texts in the output come from the normalized document.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass

from openapi_python_client.config import ClassOverride
from openapi_python_client.parser.properties import LiteralEnumProperty, ModelProperty
from openapi_python_client.parser.properties.const import ConstProperty
from openapi_python_client.parser.properties.file import FileProperty
from openapi_python_client.parser.properties.list_property import ListProperty
from openapi_python_client.parser.properties.protocol import PropertyProtocol
from openapi_python_client.parser.properties.union import UnionProperty
from openapi_python_client.strings import PythonIdentifier

from codegen import layout, words
from codegen.document import Json
from codegen.emit.text import literal
from codegen.layout import Value

#: Marks a component that is one of our models, and holds its public name.
_MODEL_NAME = "x-model"
#: Well below the longest file name that any system allows.
_MAX_MODULE_NAME = 80


class LibraryInput:
    def __init__(self, normalized: Json) -> None:
        #: The HTTP method, path and normalized operation, by the name of the operation's module.
        self.operations: dict[str, tuple[str, str, Json]] = {}
        #: The name of each model's module, by the library's name for the class.
        self.class_overrides: dict[str, ClassOverride] = {}
        self._schemas: dict[str, Json] = {}
        self._unnamed: dict[str, str] = {}

        modules: set[str] = set()
        for number, (name, model) in enumerate(layout.models(normalized).items()):
            title, module = f"Model{number}", _module_name("_".join(words.words(name)), modules)
            self.class_overrides[title] = ClassOverride(module_name=module)
            schema = {"type": "object", "properties": self._numbered(layout.fields(model))}
            self._schemas[name] = {**schema, "title": title, _MODEL_NAME: name}

        modules = set()
        paths: Json = {}
        for method, path, operation in layout.operations(normalized):
            module = _module_name(operation["operationId"], modules)
            self.operations[module] = method, path, operation
            paths[f"/{len(paths)}"] = {"get": self._operation(module, operation)}

        self.document = {
            "openapi": "3.1.0",
            "info": {"title": "Sume", "version": "0"},
            "paths": paths,
            "components": {"schemas": self._schemas},
        }

    def _operation(self, module: str, operation: Json) -> Json:
        arguments = self._numbered(layout.arguments(operation)).items()
        # An error raises an exception, so only the successful reply needs a type.
        pages = layout.extension(operation)["pages"]
        reply = {"schema": self._schema(pages["item"] if pages else layout.reply_of(operation)[1])}
        return {
            "operationId": module,
            "tags": operation["tags"],
            "parameters": [{"name": n, "in": "query", "schema": each} for n, each in arguments],
            "responses": {"2XX": {"description": "", "content": {"application/json": reply}}},
        }

    def _numbered(self, values: list[Value]) -> Json:
        return {f"value_{number}": self._schema(each.schema) for number, each in enumerate(values)}

    def _schema(self, schema: Json) -> Json:
        match schema:
            case {"$ref": reference}:
                return {"$ref": reference}
            case {"anyOf": options}:
                return {"anyOf": [self._schema(each) for each in options]}
            case {"type": "boolean", "enum": [value]}:
                return {"const": value}
            case {"enum": values}:
                return self._component({"type": schema["type"], "enum": values})
            case {"items": items}:
                return {"type": "array", "items": self._schema(items)}
            case {"additionalProperties": values}:
                values = self._schema(values)
                return self._component({"type": "object", "additionalProperties": values})
        return {key: schema[key] for key in ("type", "format") if key in schema}

    def _component(self, schema: Json) -> Json:
        """Move a schema to the components, under a name that no model can have."""
        name = self._unnamed.setdefault(json.dumps(schema), f"unnamed-{len(self._unnamed)}")
        self._schemas[name] = schema
        return layout.reference(name)


def _module_name(wanted: str, taken: set[str]) -> str:
    """Return an unused name that the library will not change. A duplicate overwrites a file."""
    names = (PythonIdentifier(each, "") for each in words.candidates(wanted[:_MAX_MODULE_NAME]))
    name = next(each for each in names if each not in taken)
    taken.add(name)
    return str(name)


def model_name(model: ModelProperty) -> str | None:
    """Return the public name of a model, or `None` for a map."""
    return (model.data.model_extra or {}).get(_MODEL_NAME)


def types_by_name(
    values: list[Value], parsed: Iterable[PropertyProtocol]
) -> dict[str, PropertyProtocol]:
    """Return the type that the library parsed for each value, by the value's Python name."""
    numbered = {str(each.python_name): each for each in parsed}
    return {each.name: numbered[f"value_{number}"] for number, each in enumerate(values)}


@dataclass(frozen=True)
class Spelling:
    """How types are written at one place in the output."""

    #: Every object, by its class. A type that refers to one has a copy, made before it was read.
    objects: dict[str, ModelProperty]
    mapping: str = "dict"
    sequence: str = "list"
    file: str = "FilePart"
    #: Generated code reaches a model through the `models` package, which loads it on first use.
    model_prefix: str = "_models."

    def write(self, prop: PropertyProtocol) -> str:
        match prop:
            case UnionProperty():
                return " | ".join(dict.fromkeys(map(self.write, prop.inner_properties)))
            case ListProperty():
                return f"{self.sequence}[{self.write(prop.inner_property)}]"
            case LiteralEnumProperty():
                return f"Literal[{', '.join(map(literal, sorted(prop.values)))}]"
            case ConstProperty():
                return f"Literal[{literal(prop.value.raw_value)}]"
            case FileProperty():
                return self.file
            case ModelProperty() if name := model_name(prop):
                return self.model_prefix + name
            case ModelProperty():
                values = self.objects[prop.class_info.name].additional_properties
                return f"{self.mapping}[str, {self.write(values) if values else 'Any'}]"
        return prop.get_type_string(no_optional=True).as_unembedded_code()
