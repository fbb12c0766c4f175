"""Writes the named routes and models as the normalized document."""

from __future__ import annotations

from collections.abc import Mapping

from codegen.api.payment import page_item
from codegen.api.routes import Argument, Body, Route
from codegen.api.shapes import FILE, STRING, Array, Choice, Field, Map, Record, Scalar, Shape, Union
from codegen.names.methods import Method
from codegen.names.models import Model
from codegen.names.named_api import NamedApi
from codegen.normalized import layout
from codegen.spec.document import CAP_FIELD, PLACEHOLDER, Json, bare_path

#: How OpenAPI spells each of our styles, for a query parameter that is not a plain value.
_QUERY_STYLES: dict[str, Json] = {
    "spread": {"style": "form", "explode": True},
    ",": {"style": "form", "explode": False},
    " ": {"style": "spaceDelimited", "explode": False},
    "|": {"style": "pipeDelimited", "explode": False},
}


def export(named_api: NamedApi, snapshot_sha256: str) -> Json:
    api, exporter = named_api.api, _Exporter(named_api)
    source = "a reconstruction from public evidence" if api.reconstruction else None
    document: Json = {
        "openapi": "3.1.0",
        "info": {"title": api.title, "version": api.version},
        "x-sume": {
            "format": layout.FORMAT,
            "source": source or named_api.lock.source,
            "reconstruction": api.reconstruction,
            "snapshot_sha256": snapshot_sha256,
        },
        "paths": {},
        "components": {
            "schemas": {model.name: exporter.model(model) for model in named_api.models.values()}
        },
    }
    for method in named_api.methods:
        layout.add_operation(document, method.route.method, _path(method), exporter.method(method))
    return document


def _path(method: Method) -> str:
    """Return the path with our names for its placeholders, so that upstream can rename them."""
    names = (method.arguments[a.key] for a in method.route.arguments if a.location == "path")
    return PLACEHOLDER.sub(lambda _: f"{{{next(names)}}}", bare_path(method.route.path))


def _present(**entries: object) -> Json:
    """Return the entries that have a value, which keeps the document short."""
    return {key: value for key, value in entries.items() if value}


def _extension(**entries: object) -> Json:
    return {"x-sume": present} if (present := _present(**entries)) else {}


class _Exporter:
    def __init__(self, named_api: NamedApi) -> None:
        self._catalogue = named_api

    def model(self, model: Model) -> Json:
        return {
            **_present(description=model.record.description),
            **self._object(model.record.fields, model.fields),
            **_extension(input=model.record.is_input, aliases=model.aliases),
        }

    def method(self, method: Method) -> Json:
        route = method.route
        pages = route.pages and {
            **route.pages.model_dump(mode="json"),
            "item": self._schema(page_item(route.reply.shape, route.pages)),
        }
        return {
            "operationId": method.dotted,
            "tags": [method.resource[0]],
            **_present(
                summary=route.summary, description=route.description, deprecated=route.deprecated
            ),
            "x-sume": {
                "key": method.key,
                **{flag: getattr(route.payment, flag) for flag in layout.FLAGS},
                "reply": route.reply.kind,
                "pages": pages,
            },
            "parameters": [
                self._parameter(each, method.arguments[each.key])
                for each in route.arguments
                if each.location not in ("body", "content")
            ],
            **_present(requestBody=route.body and self._body(method, route.body)),
            "responses": self._responses(route),
        }

    def _parameter(self, argument: Argument, name: str) -> Json:
        wire_name = name if argument.location == "path" else argument.name
        schema = {"schema": self._schema(argument.shape)}
        style = _QUERY_STYLES.get(argument.style, {}) if argument.location == "query" else {}
        return {
            "name": wire_name,
            "in": argument.location,
            "required": argument.required,
            **_present(description=argument.description),
            **({"content": {"application/json": schema}} if argument.style == "json" else schema),
            **style,
            **_extension(
                name=name != wire_name and name, style=argument.style != "plain" and argument.style
            ),
        }

    def _body(self, method: Method, body: Body) -> Json:
        fields, names = {}, {}
        whole: Argument | None = None
        for each in method.route.arguments:
            if each.location == "content":
                whole = each
            elif each.location == "body":
                fields[each.name] = Field(each.shape, each.required, each.description)
                names[each.name] = method.arguments[each.key]
        if method.route.payment.cap_in_body:
            fields[CAP_FIELD] = Field(Scalar("number"))
        schema = self._schema(whole.shape) if whole else self._object(fields, names)
        return {
            **_present(description=whole and whole.description),
            "required": body.required,
            "content": {body.media_type: {"schema": schema}},
            "x-sume": {
                "object": body.is_object,
                **_present(name=whole and method.arguments[whole.key]),
            },
        }

    def _responses(self, route: Route) -> Json:
        reply = route.reply
        shape = {"json": reply.shape, "text": STRING, "stream": FILE}.get(reply.kind)
        responses = {}
        for status, description, has_model in route.responses:
            response: Json = {"description": description}
            if status.startswith("2") and shape is not None and status not in ("204", "205"):
                response["content"] = {reply.media_type: {"schema": self._schema(shape)}}
            elif has_model:
                response["content"] = {"application/json": {"schema": self._schema(route.error)}}
            responses[status] = response
        return responses or {"default": {"description": ""}}

    def _object(self, fields: Mapping[str, Field], names: Mapping[str, str]) -> Json:
        properties = {
            wire_name: {
                **self._schema(field.shape),
                **_present(description=field.description),
                **_extension(name=names.get(wire_name) != wire_name and names.get(wire_name)),
            }
            for wire_name, field in fields.items()
        }
        required = [wire_name for wire_name, field in fields.items() if field.required]
        return {"type": "object", "required": required, "properties": properties}

    def _schema(self, shape: Shape) -> Json:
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
                return {"type": "array", "items": self._schema(shape.item), **dict(shape.limits)}
            case Map():
                return {"type": "object", "additionalProperties": self._schema(shape.value)}
            case Union():
                # Several variants can share one model.
                distinct = {repr(each): each for each in map(self._schema, shape.variants)}
                options = list(distinct.values())
                return options[0] if len(options) == 1 else {"anyOf": options}
            case Record():
                return {"$ref": layout.SCHEMAS + self._catalogue.model(shape).name}
