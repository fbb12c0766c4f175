"""
The layout of the normalized document. Every step reads and writes the API in this one form.

It is valid OpenAPI 3.1. Each model is a component under its public name, each `operationId` is a
method's dotted name, and what OpenAPI cannot say is in `x-sume` objects:

* On an operation: `key` (its entry in the names lock), `paid`, `cap_in_body`, `resendable`,
  `makes_job`, `may_be_free`, `reply` (how the reply is read), `pages`, and `method` for a QUERY
  written as a POST.
* On a parameter or a field: `name`, if its Python name differs, and `style`.
* On a request body: `object`, and `name` if the whole body is one argument.
* On a model: `input` (it is part of a request) and `aliases`.
* On any of them: `dropped`, if Sume's document no longer has it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from codegen.document import CAP_FIELD, FORMS, Json, bare_path, is_json, mapping, parse
from codegen.errors import CodegenError

FILE = "codegen/openapi.normalized.json"
FORMAT = 1
FLAGS = ("paid", "cap_in_body", "resendable", "makes_job", "may_be_free")
DROPPED_NOTE = "Deprecated: Sume's document no longer has it."
_SCHEMAS = "#/components/schemas/"
_NOTES = ("description", "deprecated", "x-sume")


class Value(NamedTuple):
    """An argument of a method, or a field of a model."""

    #: A parameter's `in`, `body` for a field of an object, or `content` for a whole request body.
    location: str
    #: Its name in the request or reply.
    wire_name: str
    required: bool
    #: Its parameter, field or request body in the document.
    node: Json

    @property
    def name(self) -> str:
        """Its name in Python."""
        return str(extension(self.node).get("name", self.wire_name))

    @property
    def schema(self) -> Json:
        """Its shape, without what is said about the value."""
        schema = self.node if self.location == "body" else content_of(self.node)[1]
        return {key: value for key, value in schema.items() if key not in _NOTES}

    @property
    def description(self) -> str:
        return str(self.node.get("description", ""))

    def rename(self, name: str) -> None:
        if self.location == "path":
            self.node["name"] = name  # The path uses our name too, so that upstream can change its.
        elif name != self.name:
            self.node.setdefault("x-sume", {})["name"] = name


def load(content: bytes) -> Json:
    document = mapping(parse(content, FILE))
    if (version := extension(document).get("format")) != FORMAT:
        raise CodegenError(f"{FILE} has format {version}, and this pipeline reads format {FORMAT}.")
    return document


def extension(node: Json) -> Json:
    return mapping(node.get("x-sume"))


def present(**entries: object) -> Json:
    """Return the entries that have a value, which keeps the document short."""
    return {key: value for key, value in entries.items() if value}


def extended(**entries: object) -> Json:
    return {"x-sume": found} if (found := present(**entries)) else {}


def is_input(model: Json) -> bool:
    return "input" in extension(model)


def operations(document: Json) -> Iterator[tuple[str, str, Json]]:
    """Yield the HTTP method, the path and the operation of each route."""
    for path, item in document["paths"].items():
        for method, operation in item.items():
            yield extension(operation).get("method", method.upper()), bare_path(path), operation


def add_operation(document: Json, method: str, path: str, operation: Json) -> None:
    if method == "QUERY":  # OpenAPI 3.1 has no place for this method.
        operation["x-sume"]["method"], method, path = method, "POST", f"{path}#query"
    # Two operations can share a path, for example when only their query strings differ.
    while method.lower() in document["paths"].get(path, ()):
        path += "#"
    document["paths"].setdefault(path, {})[method.lower()] = operation


def models(document: Json) -> dict[str, Json]:
    return mapping(document["components"]["schemas"])


def content_of(node: Json) -> tuple[str, Json]:
    """Return the media type and the schema of a request body, a response or a parameter."""
    media_type, media = next(iter(node.get("content", {"": node}).items()))
    return media_type, media.get("schema", {})


def reply_of(operation: Json) -> tuple[str, Json]:
    """Return the media type and the schema of a successful reply."""
    responses = operation["responses"].items()
    found = (each for status, each in responses if status.startswith("2") and "content" in each)
    return content_of(next(found, {}))


def fields(schema: Json) -> list[Value]:
    properties = schema["properties"].items()
    return [Value("body", name, name in schema["required"], each) for name, each in properties]


def arguments(operation: Json) -> list[Value]:
    """Return a method's own arguments: those of the path, then the body, then the others."""
    parameters = [Value(p["in"], p["name"], p["required"], p) for p in operation["parameters"]]
    in_path = [each for each in parameters if each.location == "path"]
    others = [each for each in parameters if each.location != "path"]
    return [*in_path, *body_arguments(operation), *others]


def body_arguments(operation: Json) -> list[Value]:
    if (body := operation.get("requestBody")) is None:
        return []
    media_type, schema = content_of(body)
    if "name" in extension(body):
        # An object with no declared fields may be empty, so the caller can leave it out.
        required = body["required"] and not extension(body)["object"]
        name = "body" if is_json(media_type) or media_type in FORMS else "content"
        return [Value("content", name, required, body)]
    # The client puts the cap in the body itself.
    hidden = CAP_FIELD if extension(operation)["cap_in_body"] else None
    return [each for each in fields(schema) if each.wire_name != hidden]


def reference(name: str) -> Json:
    return {"$ref": _SCHEMAS + name}


def model_name(reference: Json) -> str:
    return str(reference["$ref"]).removeprefix(_SCHEMAS)


def models_in(node: Json | list[Any]) -> list[str]:
    """Return the models that anything under `node` refers to, each once."""
    if isinstance(node, dict) and isinstance(node.get("$ref"), str):
        return [model_name(node)]
    children = node.values() if isinstance(node, dict) else node
    found = (models_in(child) for child in children if isinstance(child, dict | list))
    return list(dict.fromkeys(name for names in found for name in names))
