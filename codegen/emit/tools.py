"""`_arguments.json`: a JSON Schema of each paid method's arguments, for tools and quotes."""

from __future__ import annotations

import json
from collections.abc import Mapping

from codegen.normalized import layout
from codegen.normalized.layout import Value
from codegen.spec.document import Json

#: Each object is copied to where it is used, because some model providers do not follow `$ref`.
#: These limit the number and depth of the copies.
_MAX_OBJECTS = 100
_MAX_DEPTH = 6
_ANNOTATIONS = ("description", "deprecated", "x-sume")


def argument_schemas(document: Json) -> str:
    tools = {
        operation["operationId"]: _tool(f"{method} {path}", operation, layout.models(document))
        for method, path, operation in layout.operations(document)
        if layout.extension(operation)["paid"]
    }
    lines = (f"  {json.dumps(name)}: {json.dumps(tools[name])}" for name in sorted(tools))
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _tool(route: str, operation: Json, models: Json) -> Json:
    arguments = {each.name: each for each in layout.arguments(operation)}
    texts = dict.fromkeys([operation.get("summary"), operation.get("description")])
    parameters = {**_Writer(models).object(arguments, ()), "additionalProperties": False}
    return {"description": " ".join(filter(None, texts)) or route, "parameters": parameters}


class _Writer:
    def __init__(self, models: Json) -> None:
        self._models = models
        self._objects = 0

    def object(self, fields: Mapping[str, Value], parents: tuple[str, ...]) -> Json:
        properties = {}
        for name, field in fields.items():
            schema = self._schema(field.schema, parents)
            about = " ".join(filter(None, [field.description, schema.get("description")]))
            properties[name] = {**schema, "description": about} if about else schema
        required = [name for name, field in fields.items() if field.required]
        return {"type": "object", "properties": properties, "required": required}

    def _schema(self, schema: Json, parents: tuple[str, ...]) -> Json:
        schema = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
        match schema:
            case {"$ref": _}:
                return self._model(layout.model_name(schema), parents)
            case {"anyOf": options}:
                return self._union(options, parents)
            case {"items": items}:
                return {**schema, "items": self._schema(items, parents)}
            case {"additionalProperties": values}:
                return {**schema, "additionalProperties": self._schema(values, parents) or True}
        return schema

    def _model(self, name: str, parents: tuple[str, ...]) -> Json:
        self._objects += 1
        if name in parents or len(parents) >= _MAX_DEPTH or self._objects > _MAX_OBJECTS:
            return {"type": "object"}
        fields = {each.wire_name: each for each in layout.fields(self._models[name])}
        return self.object(fields, (*parents, name))

    def _union(self, variants: list[Json], parents: tuple[str, ...]) -> Json:
        # An enum beside its plain type lists values without restricting them. Those values go in
        # the description, so that the chat model sees them and a newer value is still accepted.
        plain = {
            each.get("type") for each in variants if each.keys().isdisjoint({"enum", "format"})
        }
        known = [each for each in variants if "enum" in each and each["type"] in plain]
        options = [self._schema(each, parents) for each in variants if each not in known]
        schema = options[0] if len(options) == 1 else {"anyOf": options}
        values = ", ".join(str(value) for each in known for value in each["enum"])
        return {**schema, "description": f"Known values: {values}."} if values else schema
