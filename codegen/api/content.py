"""Reads an operation's request body and its responses."""

from __future__ import annotations

from typing import Any

from codegen.api.context import Context
from codegen.api.routes import Argument, Body, Reply, Response
from codegen.api.shapes import (
    ANY,
    FILE,
    NULL,
    STRING,
    Map,
    Record,
    Shape,
    fields_of,
    union,
    variants,
)
from codegen.spec.document import CAP_FIELD, Json, mapping, text_of

_JSON = "application/json"
_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")


def read_body(context: Context, value: Any, place: str) -> tuple[Body | None, list[Argument]]:
    """An object's fields become arguments. Any other body is one argument."""
    if not value:
        return None, []
    declared = context.follow(value, place)
    offered = mapping(declared.get("content"))
    media_type, media = pick(offered or {_JSON: {}})
    if len(offered) > 1:
        context.note(place, f"sent as {media_type}, of {len(offered)} media types")
    required, about = declared.get("required") is True, text_of(declared.get("description"))
    shape = context.inputs.shape(media.get("schema"), place)

    if media_type == "*/*" and shape not in (ANY, FILE, STRING):
        media_type = _JSON
    if not is_json(media_type) and media_type not in _FORMS:
        shape = union([STRING, FILE]) if media_type.startswith("text/") else FILE
        media_type = "application/octet-stream" if "*" in media_type else media_type
        whole = Argument("content", "content", shape, True, about)
        return Body(media_type, is_object=False, required=True), [whole]

    kinds = [type(each) for each in variants(shape) if each != NULL]
    fields = fields_of(shape)
    has_cap = CAP_FIELD in fields
    is_object = set(kinds) <= {Record, Map} or media_type in _FORMS or has_cap
    body = Body(media_type, is_object, required, has_cap)
    if not is_object or Record not in kinds:
        # An object with no declared fields may be empty, so it is never a required argument.
        return body, [Argument("content", "body", shape, required and not is_object, about)]
    if kinds.count(Record) > 1:
        context.note(place, "a union of objects, so the fields of all of them are arguments")
    # Many documents leave `required` off a body that is required, so trust only `false`.
    optional = declared.get("required") is False
    return body, [
        Argument("body", name, field.shape, field.required and not optional, field.description)
        for name, field in fields.items()
    ]


def read_reply(context: Context, method: str, responses: dict[str, Json], place: str) -> Reply:
    successes = {status: each for status, each in responses.items() if status.startswith("2")}
    if method == "HEAD" or (successes and set(successes) <= {"204", "205"}):
        return Reply("nothing")
    offered = [mapping(response.get("content")) for response in successes.values()]
    picked = [pick(content) for content in offered if content]
    media_type, _ = pick(dict(picked))
    if others := {_base_type(each) for content in offered for each in content} - {media_type}:
        context.note(place, f"read as {media_type}, not {', '.join(sorted(others))}")
    if media_type in ("", "*/*"):
        return Reply("undeclared")
    if not is_json(media_type):
        is_text = media_type.startswith("text/") and media_type != "text/event-stream"
        return Reply("text" if is_text else "stream", media_type=media_type)
    schemas = [media.get("schema") for name, media in picked if is_json(name)]
    shapes = [context.outputs.shape(schema, place) for schema in schemas]
    return Reply("json", union(shapes if all(offered) else [*shapes, NULL]), media_type)


def read_error(context: Context, responses: dict[str, Json], place: str) -> Shape:
    """Only the first error that has a JSON body gets a model."""
    schemas = list(_error_schemas(responses).values())
    return context.outputs.shape(schemas[0], place) if schemas else ANY


def list_responses(responses: dict[str, Json]) -> tuple[Response, ...]:
    schemas = _error_schemas(responses)
    first = list(schemas.values())[:1]
    return tuple(
        Response(
            status.replace("DEFAULT", "default"),
            text_of(response.get("description")),
            has_error_model=status in schemas and schemas[status] in first,
        )
        for status, response in responses.items()
    )


def _error_schemas(responses: dict[str, Json]) -> dict[str, Any]:
    picked = {status: pick(mapping(each.get("content"))) for status, each in responses.items()}
    return {
        status: media.get("schema")
        for status, (media_type, media) in picked.items()
        if status.startswith(("4", "5", "DEFAULT")) and is_json(media_type)
    }


def pick(content: Json) -> tuple[str, Json]:
    """Choose among media types: JSON, then a form, then the first."""

    def rank(option: tuple[str, Json]) -> tuple[bool, ...]:
        return option[0] != _JSON, not is_json(option[0]), option[0] not in _FORMS

    options = [(_base_type(name), mapping(media)) for name, media in content.items()]
    return min(options, key=rank, default=("", {}))


def is_json(media_type: str) -> bool:
    # `application/stream+json` is a stream of JSON values, despite its suffix.
    return media_type.endswith(("/json", "+json")) and not media_type.endswith("/stream+json")


def _base_type(media_type: str) -> str:
    return media_type.partition(";")[0].strip().lower()
