"""`_arguments.json`: a JSON Schema of each paid method's arguments, for the LangGraph tools."""

from __future__ import annotations

import json

from codegen.api.shapes import Array, Choice, Field, Map, Record, Scalar, Shape, Union
from codegen.names.methods import Method
from codegen.spec.document import Json

#: Objects are written in place, because model providers differ on `$ref`. This bounds the copies.
_MAX_OBJECTS = 100
_MAX_DEPTH = 6


def argument_schemas(methods: list[Method]) -> str:
    lines = (
        f"  {json.dumps(method.dotted)}: {json.dumps(_tool(method))}"
        for method in methods
        if method.route.guard.paid
    )
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _tool(method: Method) -> Json:
    route = method.route
    fields = {
        method.arguments[each.key]: Field(each.shape, each.required, each.description)
        for each in route.arguments
    }
    about = " ".join(filter(None, dict.fromkeys([route.summary, route.description])))
    parameters = {**_Writer().object(fields, ()), "additionalProperties": False}
    return {"description": about or str(route), "parameters": parameters}


class _Writer:
    def __init__(self) -> None:
        self._objects = 0

    def object(self, fields: dict[str, Field], above: tuple[Record, ...]) -> Json:
        properties = {}
        for name, field in fields.items():
            schema = self._schema(field.shape, above)
            about = " ".join(filter(None, [field.description, schema.get("description")]))
            properties[name] = {**schema, "description": about} if about else schema
        required = [name for name, field in fields.items() if field.required]
        return {"type": "object", "properties": properties, "required": required}

    def _schema(self, shape: Shape, above: tuple[Record, ...]) -> Json:
        match shape:
            case Scalar(type="any"):
                return {}
            case Scalar(type="file"):
                return {"type": "string", "format": "binary"}
            case Scalar():
                return {"type": shape.type, **dict(shape.limits)}
            case Choice():
                return {"type": shape.type, "enum": list(shape.values)}
            case Array():
                items = self._schema(shape.item, above)
                return {"type": "array", "items": items, **dict(shape.limits)}
            case Map():
                values = self._schema(shape.value, above)
                return {"type": "object", "additionalProperties": values or True}
            case Union():
                return self._union(shape, above)
            case Record():
                self._objects += 1
                if shape in above or len(above) >= _MAX_DEPTH or self._objects > _MAX_OBJECTS:
                    return {"type": "object"}
                return self.object(shape.fields, (*above, shape))

    def _union(self, shape: Union, above: tuple[Record, ...]) -> Json:
        # An open enum is told to the model, and not enforced, so that a new value gets through.
        known = [
            each
            for each in shape.variants
            if isinstance(each, Choice) and Scalar(each.type) in shape.variants
        ]
        options = [self._schema(each, above) for each in shape.variants if each not in known]
        schema = options[0] if len(options) == 1 else {"anyOf": options}
        values = ", ".join(str(value) for each in known for value in each.values)
        return {**schema, "description": f"Known values: {values}."} if values else schema
