"""
The layout of the normalized document, and how to read it.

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
from typing import NamedTuple

from codegen.document import CAP_FIELD, Json, bare_path, mapping, parse
from codegen.errors import CodegenError

FILE = "codegen/openapi.normalized.json"
FORMAT = 1
FLAGS = ("paid", "cap_in_body", "resendable", "makes_job", "may_be_free")
DROPPED_NOTE = "Deprecated: Sume's document no longer has it."
SCHEMAS = "#/components/schemas/"


class Value(NamedTuple):
    """An argument of a method, or a field of a model."""

    #: A parameter's `in`, `body` for a field of an object, or `content` for a whole request body.
    location: str
    #: Its name in the request or reply.
    wire_name: str
    #: Its name in Python.
    name: str
    schema: Json
    required: bool
    description: str
    style: str = "plain"


def load(content: bytes) -> Json:
    document = mapping(parse(content, FILE))
    if (version := extension(document).get("format")) != FORMAT:
        raise CodegenError(f"{FILE} has format {version}, and this pipeline reads format {FORMAT}.")
    return document


def extension(node: Json) -> Json:
    return mapping(node.get("x-sume"))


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
    return [
        Value(
            "body",
            wire_name,
            extension(field).get("name", wire_name),
            field,
            wire_name in schema["required"],
            field.get("description", ""),
        )
        for wire_name, field in schema["properties"].items()
    ]


def arguments(operation: Json) -> list[Value]:
    """Return a method's own arguments: those of the path, then the body, then the others."""
    parameters = [
        Value(
            each["in"],
            each["name"],
            extension(each).get("name", each["name"]),
            content_of(each)[1],
            each["required"],
            each.get("description", ""),
            extension(each).get("style", "plain"),
        )
        for each in operation["parameters"]
    ]
    in_path = [each for each in parameters if each.location == "path"]
    others = [each for each in parameters if each.location != "path"]
    return [*in_path, *body_arguments(operation), *others]


def body_arguments(operation: Json) -> list[Value]:
    if (body := operation.get("requestBody")) is None:
        return []
    schema = content_of(body)[1]
    if name := extension(body).get("name"):
        # An object with no declared fields may be empty, so the caller can leave it out.
        required = body["required"] and not extension(body)["object"]
        return [Value("content", "body", name, schema, required, body.get("description", ""))]
    # The client puts the cap in the body itself.
    hidden = CAP_FIELD if extension(operation)["cap_in_body"] else None
    return [each for each in fields(schema) if each.wire_name != hidden]


def allows_null(schema: Json) -> bool:
    is_anything = schema.keys().isdisjoint({"type", "anyOf", "$ref"})
    return is_anything or any(each.get("type") == "null" for each in schema.get("anyOf", [schema]))


def references(node: object) -> Iterator[Json]:
    """Yield every object under `node` that has a `$ref`."""
    if isinstance(mapping(node).get("$ref"), str):
        yield mapping(node)
    for child in node if isinstance(node, list) else mapping(node).values():
        if isinstance(child, dict | list):
            yield from references(child)


def model_name(reference: Json) -> str:
    return str(reference["$ref"]).removeprefix(SCHEMAS)
