"""
Adapts the normalized document to the limits of openapi-python-client.

The library drops an operation that has two fields with one Python name, a header that is not a
scalar, or a media type that it does not know. It also names a class after the position of each enum
and map, and such names can collide. The copy made here avoids all of that. It is only parsed for
its types: the names and texts in the output come from the normalized document itself.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence

from openapi_python_client.config import ClassOverride
from openapi_python_client.strings import PythonIdentifier

from codegen.names import words
from codegen.normalized import layout
from codegen.normalized.layout import Value, content_of, extension
from codegen.spec.document import Json

#: Marks a component that is one of our models, and holds its public name.
MODEL_NAME = "x-model"

_KNOWN_MEDIA_TYPES = (
    "application/json",
    "application/x-www-form-urlencoded",
    "multipart/form-data",
)
#: Well below the longest file name that any system allows.
_MAX_MODULE_NAME = 80


def parsed_names(values: Sequence[Value]) -> list[str]:
    """Return the name under which the library knows each value: its own, or a placeholder."""
    identifiers = [str(PythonIdentifier(each.wire_name, "field_")) for each in values]
    counts = Counter(identifiers)

    def is_safe(value: Value, identifier: str) -> bool:
        is_plain = re.fullmatch(r"(?!placeholder)[A-Za-z][\w-]*", value.wire_name, re.ASCII)
        return value.location == "path" or (is_plain is not None and counts[identifier] == 1)

    return [
        value.wire_name if is_safe(value, identifier) else f"placeholder_{number}"
        for number, (value, identifier) in enumerate(zip(values, identifiers, strict=True))
    ]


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
            schema = self._object(layout.fields(model))
            self._schemas[name] = {**schema, "title": title, MODEL_NAME: name}

        modules, paths = set(), {}
        for method, path, operation in layout.operations(normalized):
            module = _module_name(operation["operationId"], modules)
            self.operations[module] = method, path, operation
            # The fragment keeps apart the operations that share a path and a method.
            verb = "post" if method == "QUERY" else method.lower()
            paths[f"{ascii(path)[1:-1]}#{module}"] = {verb: self._operation(module, operation)}

        self.document = {
            "openapi": "3.1.0",
            "info": {"title": "Sume", "version": "0"},
            "paths": paths,
            "components": {"schemas": self._schemas},
        }

    def _operation(self, module: str, operation: Json) -> Json:
        arguments = layout.arguments(operation)
        adapted: Json = {"operationId": module, "tags": operation["tags"], "parameters": []}
        body: Json = {"type": "object", "properties": {}}
        for name, each in zip(parsed_names(arguments), arguments, strict=True):
            schema = self._schema(each.schema)
            if each.location == "content":
                body = schema
            elif each.location == "body":
                body["properties"][name] = schema
            else:
                is_scalar = schema.get("type") in ("string", "integer", "number", "boolean")
                is_allowed = each.location != "header" or (is_scalar and "format" not in schema)
                place = each.location if is_allowed else "cookie"
                parameter = {"name": name, "in": place, "required": each.required, "schema": schema}
                adapted["parameters"].append(parameter)

        if "requestBody" in operation:
            media_type = content_of(operation["requestBody"])[0]
            known = media_type if media_type in _KNOWN_MEDIA_TYPES else "application/octet-stream"
            body = self._component(body) if "properties" in body else body
            adapted["requestBody"] = {"content": {known: {"schema": body}}}

        # An error raises an exception, so only the successful reply needs a type.
        pages = extension(operation)["pages"]
        reply = self._schema(pages["item"] if pages else layout.reply_of(operation)[1])
        success = {"description": "", "content": {"application/json": {"schema": reply}}}
        return {**adapted, "responses": {"2XX": success}}

    def _object(self, fields: list[Value]) -> Json:
        schemas = (self._schema(each.schema) for each in fields)
        return {
            "type": "object",
            "properties": dict(zip(parsed_names(fields), schemas, strict=True)),
        }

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
        return {"$ref": layout.SCHEMAS + name}


def _module_name(wanted: str, taken: set[str]) -> str:
    """Return an unused name that the library will not change. A duplicate overwrites a file."""
    names = (PythonIdentifier(each, "") for each in words.candidates(wanted[:_MAX_MODULE_NAME]))
    name = next(each for each in names if each not in taken)
    taken.add(name)
    return str(name)
