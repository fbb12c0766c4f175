"""Combines one keyword across all the parts of a schema. `normalize` explains parts."""

from __future__ import annotations

import math
from typing import Any

from codegen.api.shapes import ANY, NULL, Array, Choice, Limits, Map, Scalar, Shape, union
from codegen.spec.document import Json, mapping, sequence, text_of

OBJECT_KEYS = ("properties", "additionalProperties", "patternProperties")
_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")


class Untypable(Exception):
    """No Python type fits the schema. The message is the reason, for the report."""


def types(parts: list[Json]) -> list[str]:
    allowed: list[str] | None = None
    for part in parts:
        declared = part.get("type")
        if declared is None or declared == "any":
            continue
        names = [
            str(each).strip().lower() if each else "null"
            for each in sequence(declared) or [declared]
        ]
        if unknown := [name for name in names if name not in _TYPES]:
            raise Untypable(f"JSON Schema has no type {unknown[0]!r}")
        allowed = names if allowed is None else _common(allowed, names)
    if allowed is not None:
        return allowed
    if any(key in part for part in parts for key in OBJECT_KEYS):
        return ["object"]
    if any("items" in part or "prefixItems" in part for part in parts):
        return ["array"]
    return ["string"] if any(map(is_binary, parts)) else ["any"]


def _common(first: list[str], second: list[str]) -> list[str]:
    common = [name for name in first if name in second]
    numeric = all({"integer", "number"} & set(names) for names in (first, second))
    return [*common, "integer"] if numeric and not {"integer", "number"} & set(common) else common


def enum(parts: list[Json]) -> list[Any] | None:
    values: list[Any] | None = None
    for part in parts:
        listed = [part["const"]] if "const" in part else sequence(part.get("enum"))
        if listed:
            values = listed if values is None else [each for each in values if each in listed]
    return values


def enum_shape(values: list[Any]) -> Shape:
    return union(map(_value_shape, values))


def _value_shape(value: Any) -> Shape:
    """`Literal` takes strings, booleans and integers. Other values give just their type."""
    match value:
        case str():
            return Choice("string", (value,))
        case bool():
            return Choice("boolean", (value,))
        case int():
            # JSON cannot carry an integer above 2**53 exactly, and mypy cannot read some of them.
            return Choice("integer", (value,)) if abs(value) <= 2**53 else Scalar("integer")
        case float():
            return Scalar("number")
        case list():
            return Array(ANY)
        case dict():
            return Map(ANY)
    return NULL


def properties(parts: list[Json]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for part in parts:
        for name, schema in mapping(part.get("properties")).items():
            found.setdefault(name, []).append(schema)
    return found


def items(parts: list[Json]) -> list[list[Any]]:
    """Return the alternatives for an item. A tuple is read as a list of any of its members."""
    members = [
        [member]
        for part in parts
        for member in sequence(part.get("prefixItems")) + sequence(part.get("items"))
    ]
    rest = [part["items"] for part in parts if isinstance(part.get("items"), dict)]
    return members if members and not rest else [*members, rest]


def is_binary(part: Json) -> bool:
    raw = part.get("contentMediaType") == "application/octet-stream"
    return part.get("format") == "binary" or (raw and "contentEncoding" not in part)


def limits(parts: list[Json], *keywords: str) -> Limits:
    found = {key: part[key] for part in parts for key in keywords if key in part}
    return tuple(
        (key, value)
        for key, value in found.items()
        if type(value) is int or (type(value) is float and math.isfinite(value))
    )


def description(parts: list[Json]) -> str:
    text = next(filter(None, (text_of(part.get("description")) for part in parts)), "")
    deprecated = any(part.get("deprecated") is True for part in parts)
    return f"Deprecated. {text}".strip() if deprecated else text
