"""Reads a document's operations as routes. No operation is ever left out."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl

from codegen.document import (
    CAP_FIELD,
    PLACEHOLDER,
    Json,
    bare_path,
    mapping,
    operations,
    resolve,
    text_of,
    with_full_paths,
)
from codegen.overlay import Overlay, Rule, key_of
from codegen.routes import (
    Api,
    Argument,
    Body,
    Location,
    Note,
    Reply,
    Route,
    Style,
    apply_rule,
    find_pages,
    infer_payment,
)
from codegen.schemas import Normalizer
from codegen.shapes import (
    ANY,
    FILE,
    NULL,
    STRING,
    Array,
    Map,
    Record,
    Shape,
    fields_of,
    union,
    variants,
)

_STATUS = re.compile(r"[1-5](\d\d|XX)|default", re.IGNORECASE | re.ASCII)


def read_api(document: Json, overlay: Overlay) -> Api:
    document = with_full_paths(document)
    context = _Context(overlay.apply(document))
    declared = [_read(context, *operation) for operation in operations(context.document)]
    declared = list(_without_common_signs(document, overlay, declared))
    info = mapping(document.get("info"))
    reconstruction = info.get("x-reconstruction") is True
    return Api(
        title=text_of(info.get("title")),
        version=str(info.get("version", "")),
        reconstruction=reconstruction,
        routes=[_apply_rule(each, overlay.rule(each.key)) for each in declared],
        notes=list(dict.fromkeys(context.notes)),
        unneeded_entries=list(_unneeded_entries(document, overlay, declared, reconstruction)),
    )


def _read(context: _Context, method: str, path: str, operation: Json) -> Route:
    """Read an operation as the document declares it, before any rule of the overlay."""
    place = f"{method} {path}"
    if operation["servers"]:
        context.note(place, "it names servers of its own, but is sent to the base URL")
    declared = _declare(context, path, operation, place)
    body, fields = _read_body(context, operation.get("requestBody"), f"{place} body")
    arguments = [
        *_placeholders(context, path, declared, place),
        *fields,
        *_options(context, declared, place),
    ]
    responses = {
        status.strip().upper(): context.follow(response, f"{place} {status}")
        for status, response in sorted(mapping(operation.get("responses")).items())
        if _STATUS.fullmatch(status.strip())
    }
    reply = _read_reply(context, method, responses, f"{place} reply")
    keyed = ("header", "idempotency-key") in declared
    return Route(
        method=method,
        path=path,
        summary=text_of(operation.get("summary")),
        description=text_of(operation.get("description")),
        deprecated=operation.get("deprecated") is True,
        arguments=tuple(arguments),
        body=body,
        reply=reply,
        error=_read_error(context, responses, f"{place} error"),
        pages=find_pages(path, arguments, reply.shape),
        payment=infer_payment(method, path, body, reply, set(responses), keyed=keyed),
    )


def _without_common_signs(document: Json, overlay: Overlay, routes: list[Route]) -> Iterator[Route]:
    """
    On an edit or a deletion, ignore signs of payment that the known free writes all have too.

    A repeated paid call is answered from the ledger. If an edit had to be paid, changing a value
    back to an earlier one would send nothing.
    """
    called = set(map(key_of, overlay.needs)) - set(map(key_of, overlay.lacking(document)))
    free = [each for each in routes if each.key in called and overlay.rule(each.key).paid is False]
    common = set.intersection(*(set(each.payment.reasons) for each in free)) if free else set()
    for route in routes:
        if route.method != "POST" and common.issuperset(route.payment.reasons):
            route = replace(route, payment=replace(route.payment, paid=False, reasons=()))
        yield route


def _apply_rule(route: Route, rule: Rule) -> Route:
    payment = apply_rule(route.payment, route.method, rule)
    # The client puts the cap in the body, so it is not one of the method's arguments.
    cap = f"body:{CAP_FIELD}" if payment.cap_in_body else None
    arguments = tuple(each for each in route.arguments if each.key != cap)
    # Each page of a paid route would be another purchase.
    pages = None if payment.paid else rule.pages or route.pages
    return replace(route, payment=payment, arguments=arguments, pages=pages)


def _unneeded_entries(
    document: Json, overlay: Overlay, declared: list[Route], reconstruction: bool
) -> Iterator[Note]:
    lacking = overlay.lacking(document)
    for name in overlay.additions:
        if name not in lacking:
            yield Note(name, "the document has it now")
    # A rule is still needed if only our own reconstruction agrees with it.
    for route in () if reconstruction else declared:
        if (rule := overlay.rule(route.key)) != Rule():
            ruled, plain = _apply_rule(route, rule), _apply_rule(route, Rule())
            if (ruled.payment, ruled.pages) == (plain.payment, plain.pages):
                yield Note(str(route), "the document says the same as the rule")


class _Context:
    """What the readers of parameters, bodies and replies share."""

    def __init__(self, document: Json) -> None:
        self.document = document
        self.notes: list[Note] = []
        self.inputs = Normalizer(document, self.notes, is_input=True)
        self.multipart = Normalizer(document, self.notes, is_input=True, multipart=True)
        self.outputs = Normalizer(document, self.notes, is_input=False)

    def note(self, place: str, reason: str) -> None:
        self.notes.append(Note(place, reason))

    def follow(self, value: Any, place: str) -> Json:
        target = resolve(self.document, value)
        if target is None:
            self.note(place, f"left untyped: the target of $ref {value['$ref']} is missing")
        return target or {}


# Parameters

#: An operation's parameters by location and name. A header's name is in lower case.
_Declared = dict[tuple[Location, str], Json]

_LOCATIONS: tuple[Location, ...] = ("path", "query", "header", "cookie")
_SEPARATORS: dict[str, Style] = {"spaceDelimited": " ", "pipeDelimited": "|"}
#: The client sets these, so no caller may.
_TRANSPORT_HEADERS = ("accept", "content-length", "content-type", "host")
_OWN_HEADERS = ("authorization", "idempotency-key", "x-api-key", *_TRANSPORT_HEADERS)


def _declare(context: _Context, path: str, operation: Json, place: str) -> _Declared:
    declared = _query_in_path(path)
    for each in operation["parameters"]:
        parameter = context.follow(each, f"{place} parameter")
        where, name = text_of(parameter.get("in")).lower(), text_of(parameter.get("name"))
        location = next((each for each in _LOCATIONS if each == where), None)
        if name and location:
            declared[location, name.lower() if location == "header" else name] = parameter
        elif parameter:
            context.note(
                f"{place} parameter", f"{name!r} is left out: it has no name or no valid `in`"
            )
    return declared


def _placeholders(
    context: _Context, path: str, declared: _Declared, place: str
) -> Iterator[Argument]:
    # Follow the path itself, because a placeholder may be undeclared or a parameter unused.
    for position, name in enumerate(PLACEHOLDER.findall(bare_path(path))):
        argument = _argument(context, "path", name, declared.get(("path", name), {}), place)
        kept = [each for each in variants(argument.shape) if each not in (ANY, NULL)]
        yield replace(argument, shape=union(kept or [STRING]), required=True, position=position)


def _options(context: _Context, declared: _Declared, place: str) -> Iterator[Argument]:
    """Yield the parameters outside the path, except credentials and what the client sets."""
    schemes = mapping(mapping(context.document.get("components")).get("securitySchemes"))
    ours = {("header", name) for name in _OWN_HEADERS} | {
        (text_of(scheme.get("in")), text_of(scheme.get("name")).lower())
        for scheme in map(mapping, schemes.values())
    }
    for (location, name), parameter in declared.items():
        if location != "path" and (location, name.lower()) not in ours:
            yield _argument(context, location, text_of(parameter["name"]), parameter, place)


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


def _argument(
    context: _Context, location: Location, name: str, parameter: Json, place: str
) -> Argument:
    media_type, media = _pick(mapping(parameter.get("content")))
    schema = (media or parameter).get("schema")
    shape = context.inputs.shape(schema, f"{place} {location}.{name}")
    has_default = "default" in (resolve(context.document, schema) or {})
    return Argument(
        location,
        name,
        shape,
        required=parameter.get("required") is True and not has_default,
        description=text_of(parameter.get("description") or mapping(schema).get("description")),
        style="json" if _is_json(media_type) else _style(location, parameter, shape),
    )


def _style(location: Location, parameter: Json, shape: Shape) -> Style:
    kinds = {type(each) for each in variants(shape)}
    if not kinds & {Array, Map, Record}:
        return "plain"
    if location != "query":
        return ","
    style = str(parameter.get("style", "form"))
    if style == "deepObject":
        return "plain"
    if parameter.get("explode", style == "form"):
        return "spread" if kinds & {Map, Record} else "plain"
    return _SEPARATORS.get(style, ",")


# Bodies and replies

_JSON = "application/json"
_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")


def _read_body(context: _Context, value: Any, place: str) -> tuple[Body | None, list[Argument]]:
    """An object's fields become arguments. Any other body is one argument."""
    if not value:
        return None, []
    declared = context.follow(value, place)
    offered = mapping(declared.get("content"))
    media_type, media = _pick(offered or {_JSON: {}})
    if len(offered) > 1:
        context.note(place, f"sent as {media_type}, of {len(offered)} media types")
    required, about = declared.get("required") is True, text_of(declared.get("description"))
    normalizer = context.multipart if media_type == "multipart/form-data" else context.inputs
    shape = normalizer.shape(media.get("schema"), place)

    if media_type == "*/*" and shape not in (ANY, FILE, STRING):
        media_type = _JSON
    if not _is_json(media_type) and media_type not in _FORMS:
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


def _read_reply(context: _Context, method: str, responses: dict[str, Json], place: str) -> Reply:
    successes = {status: each for status, each in responses.items() if status.startswith("2")}
    if method == "HEAD" or (successes and set(successes) <= {"204", "205"}):
        return Reply("nothing")
    offered = [mapping(response.get("content")) for response in successes.values()]
    picked = [_pick(content) for content in offered if content]
    media_type, _ = _pick(dict(picked))
    if others := {_base_type(each) for content in offered for each in content} - {media_type}:
        context.note(place, f"read as {media_type}, not {', '.join(sorted(others))}")
    if media_type in ("", "*/*"):
        return Reply("undeclared")
    if not _is_json(media_type):
        is_text = media_type.startswith("text/") and media_type != "text/event-stream"
        return Reply("text" if is_text else "stream", media_type=media_type)
    schemas = [media.get("schema") for name, media in picked if _is_json(name)]
    shapes = [context.outputs.shape(schema, place) for schema in schemas]
    return Reply("json", union(shapes if all(offered) else [*shapes, NULL]), media_type)


def _read_error(context: _Context, responses: dict[str, Json], place: str) -> Shape:
    """Only the first error that has a JSON body gets a model."""
    for status, response in responses.items():
        media_type, media = _pick(mapping(response.get("content")))
        if status.startswith(("4", "5", "DEFAULT")) and _is_json(media_type):
            return context.outputs.shape(media.get("schema"), place)
    return ANY


def _pick(content: Json) -> tuple[str, Json]:
    """Choose among media types: JSON, then a form, then the first."""

    def rank(option: tuple[str, Json]) -> tuple[bool, ...]:
        return option[0] != _JSON, not _is_json(option[0]), option[0] not in _FORMS

    options = [(_base_type(name), mapping(media)) for name, media in content.items()]
    return min(options, key=rank, default=("", {}))


def _is_json(media_type: str) -> bool:
    # `application/stream+json` is a stream of JSON values, despite its suffix.
    return media_type.endswith(("/json", "+json")) and not media_type.endswith("/stream+json")


def _base_type(media_type: str) -> str:
    return media_type.partition(";")[0].strip().lower()
