"""Rewrites upstream's operations in the normalized layout. No operation is ever left out."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl

from codegen import layout
from codegen.document import (
    CAP_FIELD,
    FORMS,
    PLACEHOLDER,
    Json,
    bare_path,
    is_json,
    mapping,
    operations,
    resolve,
    text_of,
    with_full_paths,
)
from codegen.layout import extended, present
from codegen.overlay import Overlay, Rule, key_of
from codegen.routes import Api, Note, Route, apply_rule, infer_payment, paging
from codegen.schemas import Reader
from codegen.shapes import ANY, FILE, NULL, STRING, kinds, union, variants

_STATUS = re.compile(r"[1-5](\d\d|XX)|default", re.IGNORECASE | re.ASCII)


def read_api(document: Json, overlay: Overlay) -> Api:
    """The result has no public names yet."""
    document = with_full_paths(document)
    info = mapping(document.get("info"))
    reconstruction = info.get("x-reconstruction") is True
    api = Api(text_of(info.get("title")), str(info.get("version", "")), reconstruction)
    reader = Reader(overlay.apply(document), api)
    api.routes = [_read(reader, *operation) for operation in operations(reader.document)]

    added = overlay.lacking(document)
    unused = [name for name in overlay.additions if name not in added]
    api.unneeded_entries = [Note(name, "the document has it now") for name in unused]
    _ignore_common_signs(api.routes, overlay, added)
    for route in api.routes:
        _apply_rule(api, route, overlay.rule(route.key))
    roots = [slot.schema for route in api.routes for slot in route.slots.values()]
    api.rename_models(api.models.shared_names(roots))
    return api


def _read(reader: Reader, method: str, path: str, operation: Json) -> Route:
    """Read an operation as the document declares it, before any rule of the overlay."""
    place = f"{method} {path}"
    if operation["servers"]:
        reader.note(place, "it names servers of its own, but is sent to the base URL")
    declared = _declare(reader, path, operation, place)
    body = _read_body(reader, operation.get("requestBody"), f"{place} body")
    parameters = [
        *_placeholders(reader, path, declared, place),
        *_options(reader, declared, place),
    ]
    responses = {
        status.strip().upper(): reader.follow(response, f"{place} {status}")
        for status, response in sorted(mapping(operation.get("responses")).items())
        if _STATUS.fullmatch(status.strip())
    }
    read_as, reply = _read_reply(reader, method, responses, f"{place} reply")
    error = _read_error(reader, responses, f"{place} error")
    normalized = {
        **present(
            summary=text_of(operation.get("summary")),
            description=text_of(operation.get("description")),
            deprecated=operation.get("deprecated") is True,
        ),
        "x-sume": {**dict.fromkeys(layout.FLAGS, False), "reply": read_as},
        "parameters": parameters,
        **present(requestBody=body),
        "responses": {
            "2XX": {"description": "The reply.", **reply},
            "default": {"description": "An error.", **_content(_JSON, error)},
        },
    }
    route = Route(method, path, normalized, signs=[])
    infer_payment(route, reader.models, responses, keyed=("header", "idempotency-key") in declared)
    return route


def _ignore_common_signs(routes: list[Route], overlay: Overlay, added: list[str]) -> None:
    """
    On an edit or a deletion, ignore signs of payment that the known free writes all have too.

    A repeated paid call is answered from the ledger. If an edit had to be paid, changing a value
    back to an earlier one would send nothing.
    """
    called = set(map(key_of, overlay.needs)) - set(map(key_of, added))
    free = [each for each in routes if each.key in called and overlay.rule(each.key).paid is False]
    common = set.intersection(*(set(each.signs) for each in free)) if free else set()
    for route in routes:
        if route.method != "POST" and common.issuperset(route.signs):
            route.signs, route.metadata["paid"] = [], False


def _apply_rule(api: Api, route: Route, rule: Rule) -> None:
    def under(rule: Rule) -> Json:
        pages = paging(route, api.models, rule)
        return apply_rule(route.metadata | {"pages": pages}, route.method, rule)

    ruled, plain = under(rule), under(Rule())
    route.metadata.update(ruled)
    # A rule is still needed if only our own reconstruction agrees with it.
    if rule != Rule() and ruled == plain and not api.reconstruction:
        api.unneeded_entries.append(Note(str(route), "the document says the same as the rule"))
    if ruled["cap_in_body"]:
        # The client puts the cap in the body, whatever upstream asks of the field.
        body = layout.content_of(route.operation["requestBody"])[1]
        body["properties"][CAP_FIELD] = {"type": "number"}
        body["required"] = [name for name in body["required"] if name != CAP_FIELD]


# Parameters

#: An operation's parameters by location and name. A header's name is in lower case.
_Declared = dict[tuple[str, str], Json]

_LOCATIONS = ("path", "query", "header", "cookie")
_SEPARATORS = {"form": ",", "spaceDelimited": " ", "pipeDelimited": "|"}
#: The client sets these, so no caller may.
_TRANSPORT_HEADERS = ("accept", "content-length", "content-type", "host")
_OWN_HEADERS = ("authorization", "idempotency-key", "x-api-key", *_TRANSPORT_HEADERS)


def _declare(reader: Reader, path: str, operation: Json, place: str) -> _Declared:
    declared = _query_in_path(path)
    for each in operation["parameters"]:
        parameter = reader.follow(each, f"{place} parameter")
        location, name = text_of(parameter.get("in")).lower(), text_of(parameter.get("name"))
        if name and location in _LOCATIONS:
            declared[location, name.lower() if location == "header" else name] = parameter
        elif parameter:
            reader.note(
                f"{place} parameter", f"{name!r} is left out: it has no name or no valid `in`"
            )
    return declared


def _placeholders(reader: Reader, path: str, declared: _Declared, place: str) -> Iterator[Json]:
    # Follow the path itself, because a placeholder may be undeclared or a parameter unused.
    for name in PLACEHOLDER.findall(bare_path(path)):
        yield _parameter(reader, "path", name, declared.get(("path", name), {}), place)


def _options(reader: Reader, declared: _Declared, place: str) -> Iterator[Json]:
    """Yield the parameters outside the path, except credentials and what the client sets."""
    schemes = mapping(mapping(reader.document.get("components")).get("securitySchemes"))
    ours = {("header", name) for name in _OWN_HEADERS} | {
        (text_of(scheme.get("in")), text_of(scheme.get("name")).lower())
        for scheme in (reader.follow(each, "securitySchemes") for each in schemes.values())
    }
    for (location, name), parameter in declared.items():
        if location != "path" and (location, name.lower()) not in ours:
            yield _parameter(reader, location, text_of(parameter["name"]), parameter, place)


def _query_in_path(path: str) -> _Declared:
    """Declare the query that some documents write into a path: `/search?kind=all&q={q}`."""
    query = path.partition("#")[0].partition("?")[2]
    return {
        ("query", name): {
            "name": name,
            "required": True,
            "schema": {"type": "string"} if PLACEHOLDER.search(value) else {"const": value},
        }
        for name, value in parse_qsl(query, keep_blank_values=True)
    }


def _parameter(reader: Reader, location: str, name: str, declared: Json, place: str) -> Json:
    media_type, media = _pick(mapping(declared.get("content")))
    schema = (media or declared).get("schema")
    shape = reader.shape(schema, f"{place} {location}.{name}", "input")
    has_default = "default" in (resolve(reader.document, schema) or {})
    required = declared.get("required") is True and not has_default
    if location == "path":
        shape = union([each for each in variants(shape) if each not in (ANY, NULL)] or [STRING])
    about = text_of(declared.get("description") or mapping(schema).get("description"))
    parameter = {"name": name, "in": location, "required": required or location == "path"}
    parameter |= present(description=about)
    if is_json(media_type):
        return parameter | _content(_JSON, shape) | extended(style="json")
    return parameter | {"schema": shape} | _style(location, declared, shape)


def _style(location: str, declared: Json, shape: Json) -> Json:
    """Say how a list or an object is written, in OpenAPI's words and in ours."""
    is_object = bool(kinds(shape) & {"object", "model"})
    style = str(declared.get("style", "form"))
    if not is_object and "array" not in kinds(shape):
        return {}
    if location != "query":
        return extended(style=",")
    if style == "deepObject":
        return {}
    if declared.get("explode", style == "form"):
        return {"style": "form", "explode": True, **extended(style="spread")} if is_object else {}
    style = style if style in _SEPARATORS else "form"
    return {"style": style, "explode": False, **extended(style=_SEPARATORS[style])}


# Bodies and replies

_JSON = "application/json"


def _read_body(reader: Reader, value: Any, place: str) -> Json | None:
    """An object's fields become arguments. Any other body is one argument."""
    if not value:
        return None
    declared = reader.follow(value, place)
    offered = mapping(declared.get("content"))
    media_type, media = _pick(offered or {_JSON: {}})
    if len(offered) > 1:
        reader.note(place, f"sent as {media_type}, of {len(offered)} media types")
    about = present(description=text_of(declared.get("description")))
    is_multipart = media_type == "multipart/form-data"
    shape = reader.shape(media.get("schema"), place, "multipart" if is_multipart else "input")

    if media_type == "*/*" and kinds(shape) not in ({"any"}, {"file"}, {"string"}):
        media_type = _JSON
    if not is_json(media_type) and media_type not in FORMS:
        shape = union([STRING, FILE]) if media_type.startswith("text/") else FILE
        media_type = "application/octet-stream" if "*" in media_type else media_type
        whole = {"x-sume": {"object": False, "name": "content"}}
        return about | {"required": True} | _content(media_type, shape) | whole

    required = {"required": declared.get("required") is True}
    schema = reader.models.object(shape)
    models = sum("$ref" in each for each in variants(shape))
    has_cap = CAP_FIELD in schema["properties"]
    is_object = kinds(shape) <= {"model", "object", "null"} or media_type in FORMS or has_cap
    if not is_object or not models:
        whole = {"x-sume": {"object": is_object, "name": "body"}}
        return about | required | _content(media_type, shape) | whole
    if models > 1:
        reader.note(place, "a union of objects, so the fields of all of them are arguments")
    # Many documents leave `required` off a body that is required, so trust only `false`.
    if declared.get("required") is False:
        schema["required"] = []
    return required | _content(media_type, schema) | extended(object=True)


def _read_reply(
    reader: Reader, method: str, responses: dict[str, Json], place: str
) -> tuple[str, Json]:
    """Return how the reply is read, and its content."""
    successes = {status: each for status, each in responses.items() if status.startswith("2")}
    if method == "HEAD" or (successes and set(successes) <= {"204", "205"}):
        return "nothing", {}
    offered = [mapping(response.get("content")) for response in successes.values()]
    picked = [_pick(content) for content in offered if content]
    media_type, _ = _pick(dict(picked))
    if others := {_base_type(each) for content in offered for each in content} - {media_type}:
        reader.note(place, f"read as {media_type}, not {', '.join(sorted(others))}")
    if media_type in ("", "*/*"):
        return "undeclared", {}
    if not is_json(media_type):
        is_text = media_type.startswith("text/") and media_type != "text/event-stream"
        return "text" if is_text else "stream", _content(media_type, STRING if is_text else FILE)
    schemas = [media.get("schema") for name, media in picked if is_json(name)]
    shapes = [reader.shape(schema, place, "reply") for schema in schemas]
    return "json", _content(media_type, union(shapes if all(offered) else [*shapes, NULL]))


def _read_error(reader: Reader, responses: dict[str, Json], place: str) -> Json:
    """Only the first error that has a JSON body gets a model."""
    for status, response in responses.items():
        media_type, media = _pick(mapping(response.get("content")))
        if status.startswith(("4", "5", "DEFAULT")) and is_json(media_type):
            return reader.shape(media.get("schema"), place, "reply")
    return ANY


def _content(media_type: str, shape: Json) -> Json:
    return {"content": {media_type: {"schema": shape}}}


def _pick(content: Json) -> tuple[str, Json]:
    """Choose among media types: JSON, then a form, then the first."""

    def rank(option: tuple[str, Json]) -> tuple[bool, ...]:
        return option[0] != _JSON, not is_json(option[0]), option[0] not in FORMS

    options = [(_base_type(name), mapping(media)) for name, media in content.items()]
    return min(options, key=rank, default=("", {}))


def _base_type(media_type: str) -> str:
    return media_type.partition(";")[0].strip().lower()
