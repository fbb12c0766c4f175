"""Reads an operation's path, query, header and cookie parameters."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from urllib.parse import parse_qsl

from codegen.api import content
from codegen.api.context import Context
from codegen.api.routes import Argument, Location, Style
from codegen.api.shapes import ANY, NULL, STRING, Array, Map, Record, Shape, union, variants
from codegen.spec.document import PLACEHOLDER, Json, bare_path, mapping, resolve, text_of

#: An operation's parameters by location and name. A header's name is in lower case.
Declared = dict[tuple[Location, str], Json]

_LOCATIONS: tuple[Location, ...] = ("path", "query", "header", "cookie")
_SEPARATORS: dict[str, Style] = {"spaceDelimited": " ", "pipeDelimited": "|"}
#: The client sets these, so no caller may.
_TRANSPORT_HEADERS = ("accept", "content-length", "content-type", "host")
_OWN_HEADERS = ("authorization", "idempotency-key", "x-api-key", *_TRANSPORT_HEADERS)


def declare(context: Context, path: str, operation: Json, place: str) -> Declared:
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


def placeholders(context: Context, path: str, declared: Declared, place: str) -> Iterator[Argument]:
    # Follow the path itself, because a placeholder may be undeclared or a parameter unused.
    for position, name in enumerate(PLACEHOLDER.findall(bare_path(path))):
        argument = _argument(context, "path", name, declared.get(("path", name), {}), place)
        kept = [each for each in variants(argument.shape) if each not in (ANY, NULL)]
        yield replace(argument, shape=union(kept or [STRING]), required=True, position=position)


def options(context: Context, declared: Declared, place: str) -> Iterator[Argument]:
    """Yield the parameters outside the path, except credentials and what the client sets."""
    schemes = mapping(mapping(context.document.get("components")).get("securitySchemes"))
    ours = {("header", name) for name in _OWN_HEADERS} | {
        (text_of(scheme.get("in")), text_of(scheme.get("name")).lower())
        for scheme in map(mapping, schemes.values())
    }
    for (location, name), parameter in declared.items():
        if location != "path" and (location, name.lower()) not in ours:
            yield _argument(context, location, text_of(parameter["name"]), parameter, place)


def _query_in_path(path: str) -> Declared:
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
    context: Context, location: Location, name: str, parameter: Json, place: str
) -> Argument:
    media_type, media = content.pick(mapping(parameter.get("content")))
    schema = (media or parameter).get("schema")
    shape = context.inputs.shape(schema, f"{place} {location}.{name}")
    has_default = "default" in (resolve(context.document, schema) or {})
    return Argument(
        location,
        name,
        shape,
        required=parameter.get("required") is True and not has_default,
        description=text_of(parameter.get("description") or mapping(schema).get("description")),
        style="json" if content.is_json(media_type) else _style(location, parameter, shape),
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
