"""The JSON files in the package, which tell hand-written code about each method's arguments."""

from __future__ import annotations

from collections.abc import Mapping

from codegen import layout
from codegen.document import Json, dump_table
from codegen.layout import Value
from codegen.shapes import allows_null, kind

#: Each object is copied to where it is used, because some model providers do not follow `$ref`.
#: These limit the number and depth of the copies.
_MAX_OBJECTS = 100
_MAX_DEPTH = 6


def argument_schemas(document: Json) -> str:
    """`_arguments.json`: a JSON Schema of each paid method's arguments, for tools and quotes."""
    tools = {
        operation["operationId"]: _tool(f"{method} {path}", operation, layout.models(document))
        for method, path, operation in layout.operations(document)
        if layout.extension(operation)["paid"]
    }
    return dump_table(dict(sorted(tools.items()))) + "\n"


def null_rules(document: Json) -> str:
    """
    `_nulls.json`: for each field of a request's object, whether `None` is sent as null, and which
    objects it holds. The object called "bodies" has a field for each route.
    """
    bodies = {
        f"{method} {path}": [True, _objects(layout.content_of(operation["requestBody"])[1])]
        for method, path, operation in layout.operations(document)
        if "requestBody" in operation
    }
    models = layout.models(document).items()
    inputs = {name: _objects(m)[0] for name, m in models if layout.is_input(m)}
    return dump_table({"bodies": bodies, **dict(sorted(inputs.items()))}) + "\n"


def _objects(schema: Json) -> list[Json | str]:
    """Return the objects that a value may be, or be a list of. A model is given by its name."""
    match schema:
        case {"$ref": _}:
            return [layout.model_name(schema)]
        case {"anyOf": options}:
            return [each for option in options for each in _objects(option)]
        case {"items": items}:
            return _objects(items)
        case {"properties": fields, "required": required}:
            sent = {n for n, each in fields.items() if n in required or allows_null(each)}
            return [{name: [name in sent, _objects(each)] for name, each in fields.items()}]
        case {"additionalProperties": values} if inner := _objects(values):
            return [{"*": [True, inner]}]
    return []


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
            properties[name] = schema | layout.present(description=field.description)
        required = [name for name, field in fields.items() if field.required]
        return {"type": "object", "properties": properties, "required": required}

    def _schema(self, schema: Json, parents: tuple[str, ...]) -> Json:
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
        # An enum beside its plain type lists values without restricting them. They go in
        # `x-known-values`, so that a chat model can see them and a newer one is still accepted.
        types = set(map(kind, variants))
        known = [each for each in variants if "enum" in each and each["type"] in types]
        options = [self._schema(each, parents) for each in variants if each not in known]
        schema = options[0] if len(options) == 1 else {"anyOf": options}
        values = [value for each in known for value in each["enum"]]
        return {**schema, "x-known-values": values} if values else schema
