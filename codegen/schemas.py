"""
Turns JSON Schema, in any of OpenAPI's dialects, into shapes.

A schema is read as a list of *parts* that all apply at once: itself, what its `$ref` points at,
and the members of its `allOf`. A union is read once for each variant, with that variant added
to the parts. So one rule covers `allOf`, `$ref` with siblings, and fields beside a `oneOf`.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, Literal

from codegen import layout
from codegen.document import Json, lookup, mapping, resolve, sequence, text_of
from codegen.errors import CodegenError
from codegen.layout import extended, present
from codegen.routes import Api, Note
from codegen.shapes import ANY, FILE, NEVER, NULL, is_tag, map_of, opened, union, variants

# Unions and references can make a short document expand almost without end.
MAX_NESTING = 24
MAX_STEPS = 20_000
MAX_VARIANTS = 300
MAX_MODELS = 100_000

_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
_OBJECT_KEYS = ("properties", "additionalProperties", "patternProperties")
_UNIONS = ("oneOf", "anyOf")
_SHAPING_KEYS = (*_OBJECT_KEYS, *_UNIONS, "type", "enum", "const", "items", "allOf", "$ref")
_ONLY_NULL: Json = {"enum": [None]}
#: Fields whose allowed values change from week to week in Sume's document.
_CHANGING_ENUMS = ("model", "model_id", "models")


class Untypable(Exception):
    """No Python type fits the schema. The message is the reason, for the report."""


class Reader:
    """Reads the schemas of one document, and adds their models and its notes to `api`."""

    def __init__(self, document: Json, api: Api) -> None:
        self.document, self.models, self._notes = document, api.models, api.notes
        self._unfilled: deque[tuple[Json, list[Json], str]] = deque()
        #: Parts that we add. They must stay alive, because a model is known by its parts' ids.
        self._implied_parts: dict[tuple[object, ...], Json] = {}
        self._steps = 0

    def note(self, place: str, reason: str) -> None:
        self._notes.append(Note(place, reason))

    def follow(self, value: Any, place: str) -> Json:
        target = resolve(self.document, value)
        if target is None:
            self.note(place, f"left untyped: the target of $ref {value['$ref']} is missing")
        return target or {}

    def shape(self, schema: Any, place: str, use: Literal["input", "multipart", "reply"]) -> Json:
        """Read a schema. An object that has two of these uses gets two models."""
        self._use, self._is_input = use, use != "reply"
        shape = self._read_within_limits([schema], place)
        # Models are filled from a queue, so that no chain of references can exhaust the stack.
        while self._unfilled:
            self._fill(*self._unfilled.popleft())
        return shape if self._is_input else opened(shape)

    def _read_within_limits(self, schemas: Sequence[Any], place: str) -> Json:
        self._steps, queued = 0, len(self._unfilled)
        try:
            return self._read_nested(schemas, place, ())
        except OverflowError:
            # Discard the variants read so far. Nothing uses them, and filling them is slow.
            while len(self._unfilled) > queued:
                self._unfilled.pop()
                self.models.popitem()
            merged = self._merge_variants(schemas, place) if self._is_input else None
            return merged or self._use_plain_json(place, "it has too many variants or levels")

    def _merge_variants(self, schemas: Sequence[Any], place: str) -> Json | None:
        """Read a request's variants as one object, so that its fields and its cap are not lost."""
        try:
            certain, possible = self._parts(schemas), self._parts(schemas, ("allOf", *_UNIONS))
        except Untypable:
            return None
        fields, common = _properties(possible), _properties(certain)
        if not fields or any(part.get("type", "object") != "object" for part in possible):
            return None
        self.note(place, "one object, because it has too many variants")
        others = {name: {"anyOf": each} for name, each in fields.items() if name not in common}
        identity = tuple(id(part) for part in possible if "properties" in part)
        implied = self._implied_parts.setdefault(identity, {"properties": others})
        return self._object([*certain, implied], place, ())

    def _read_nested(self, schemas: Sequence[Any], place: str, parents: tuple[object, ...]) -> Json:
        """Read a field, an item or a map's value. A mistake in it affects only that value."""
        try:
            parts = self._parts(schemas)
            identity = frozenset(id(part) for part in parts if "$ref" not in part)
            if parts and identity in parents:
                raise Untypable("it contains itself with no object in between")
            shape = self._read(parts, place, (*parents, identity))
        except Untypable as error:
            return self._use_plain_json(place, str(error))
        if len(variants(shape)) > MAX_VARIANTS:
            raise OverflowError
        return self._use_plain_json(place, "nothing satisfies it") if shape == NEVER else shape

    def _use_plain_json(self, place: str, reason: str) -> Json:
        self.note(place, f"plain JSON, because {reason}")
        return ANY

    def _parts(self, schemas: Sequence[Any], through: Sequence[str] = ("allOf",)) -> list[Json]:
        parts: dict[int, Json] = {}
        stack = list(reversed(schemas))
        while stack:
            schema = stack.pop()
            if schema is None or isinstance(schema, bool) or id(schema) in parts:
                continue
            if not isinstance(schema, dict):
                raise Untypable("its schema is not an object")
            parts[id(schema)] = schema
            for keyword in through:
                stack.extend(reversed(sequence(schema.get(keyword))))
            if isinstance(reference := schema.get("$ref"), str):
                if resolve(self.document, schema) is None:
                    raise Untypable(f"the target of $ref {reference} is missing")
                stack.append(lookup(self.document, reference))
        return list(parts.values())

    def _read(self, parts: list[Json], place: str, parents: tuple[object, ...]) -> Json:
        self._steps += len(parts) + 1
        if self._steps > MAX_STEPS or len(parents) > MAX_NESTING:
            raise OverflowError
        if any(part.get("not") == {} for part in parts):
            return NEVER
        if branches := self._branches(parts):
            shape = union(self._read(branch, place, (*parents, None)) for branch in branches)
        elif (values := _enum(parts)) is not None:
            shape = union(map(_value_shape, values))
        else:
            shape = union(self._typed(name, parts, place, parents) for name in _types(parts))
        nullable = any(part.get("nullable") is True or part.get("x-nullable") for part in parts)
        return union([shape, NULL]) if nullable else shape

    def _branches(self, parts: list[Json]) -> list[list[Json]]:
        """Return the parts once for each variant of the first union not yet expanded."""
        known = {id(part) for part in parts}
        for part in parts:
            for keyword in _UNIONS:
                options = sequence(part.get(keyword))
                if not any(map(_gives_a_type, options)):
                    continue  # It adds no type, as in `anyOf: [{required: [a]}, ...]`.
                targets = (resolve(self.document, option) for option in options)
                if not known.isdisjoint(map(id, chain(options, targets))):
                    continue  # A variant of this union is already among the parts.
                return [
                    self._parts([*parts, option, *self._implied_by(part, option)])
                    for option in options
                    if isinstance(option, dict)
                ]
        return []

    def _implied_by(self, parent: Json, option: Json) -> Iterator[Json]:
        """Yield what a variant means without saying it: null, or its discriminator's value."""
        if option.get("nullable") is True and not _gives_a_type(option):
            yield _ONLY_NULL  # OpenAPI 3.0 has no null type, and this is how tools write it.
        discriminator = mapping(parent.get("discriminator"))
        name, reference = discriminator.get("propertyName"), option.get("$ref")
        if not isinstance(name, str) or not isinstance(reference, str):
            return
        declared = _enum(self._parts(_properties(self._parts([option])).get(name, [])))
        component = reference.rpartition("/")[2]
        targets = mapping(discriminator.get("mapping"))
        values = [value for value, target in targets.items() if target in (reference, component)]
        if declared is not None:
            values = [value for value in values or [component] if value in declared]
            if len(values) in (0, len(declared)):
                return
        values = values or [component]
        part = {"required": [name], "properties": {name: {"enum": values}}}
        yield self._implied_parts.setdefault((name, *values), part)

    def _typed(self, name: str, parts: list[Json], place: str, parents: tuple[object, ...]) -> Json:
        match name:
            case "object":
                return self._object(parts, place, parents)
            case "array":
                item = union(
                    self._read_nested(each, f"{place}[]", parents) for each in _items(parts)
                )
                return {"type": name, "items": item, **_limits(parts, "minItems", "maxItems")}
            case "string" if self._is_input and any(_is_file(p, self._use) for p in parts):
                return FILE
            case "string":
                return {"type": name, **_limits(parts, "minLength", "maxLength")}
            case "integer" | "number":
                return {"type": name, **_limits(parts, "minimum", "maximum")}
            case "boolean" | "null":
                return {"type": name}
        return ANY

    def _object(self, parts: list[Json], place: str, parents: tuple[object, ...]) -> Json:
        extras = [part["additionalProperties"] for part in parts if "additionalProperties" in part]
        if not _properties(parts):
            patterns = [
                each for p in parts for each in mapping(p.get("patternProperties")).values()
            ]
            options = [[pattern] for pattern in patterns] + ([extras] if any(extras) else [])
            return map_of(
                union(self._read_nested(each, f"{place}{{}}", parents) for each in options or [[]])
            )
        identity = [id(part) for part in parts if "properties" in part or "required" in part]
        name = f"{self._use} {identity}"  # until it gets its public name
        if name not in self.models:
            if len(self.models) >= MAX_MODELS:
                raise CodegenError(f"The document's schemas make more than {MAX_MODELS:,} models.")
            about = present(description=_description([p for p in parts if "properties" in p]))
            empty = {"type": "object", "required": [], "properties": {}}
            self.models[name] = about | empty | extended(input=self._is_input)
            self._unfilled.append((self.models[name], parts, place))
        # A TypedDict is closed, so an object that allows other fields also takes any mapping.
        is_open = self._is_input and extras and False not in extras
        return union([layout.reference(name), *([map_of(ANY)] if is_open else [])])

    def _fill(self, model: Json, parts: list[Json], place: str) -> None:
        required = [name for part in parts for name in sequence(part.get("required"))]
        unwanted = "readOnly" if self._is_input else "writeOnly"
        for name, schemas in _properties(parts).items():
            own = [mapping(each) for each in schemas]
            own += [resolve(self.document, each) or {} for each in own]
            is_forbidden = False in schemas or any(each.get("not") == {} for each in own)
            if is_forbidden or any(each.get(unwanted) is True for each in own):
                continue
            shape = self._read_within_limits(schemas, f"{place}.{name}")
            # A reply may hold a value that is newer than the document, unless it is a tag.
            if name in _CHANGING_ENUMS if self._is_input else not is_tag(shape):
                shape = opened(shape)
            model["properties"][name] = shape | present(description=_description(own))
            # Some tools mark a field with a default as required, though a caller may leave it out.
            has_default = self._is_input and any("default" in each for each in own)
            if name in required and not has_default:
                model["required"].append(name)


def _gives_a_type(schema: Any) -> bool:
    return any(key in mapping(schema) for key in _SHAPING_KEYS)


# Each function below combines one keyword across all the parts of a schema.


def _types(parts: list[Json]) -> list[str]:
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
    if any(key in part for part in parts for key in _OBJECT_KEYS):
        return ["object"]
    if any("items" in part or "prefixItems" in part for part in parts):
        return ["array"]
    return ["string"] if any(map(_is_file, parts)) else ["any"]


def _common(first: list[str], second: list[str]) -> list[str]:
    common = [name for name in first if name in second]
    numeric = all({"integer", "number"} & set(names) for names in (first, second))
    return [*common, "integer"] if numeric and not {"integer", "number"} & set(common) else common


def _enum(parts: list[Json]) -> list[Any] | None:
    values: list[Any] | None = None
    for part in parts:
        listed = [part["const"]] if "const" in part else sequence(part.get("enum"))
        if listed:
            values = listed if values is None else [each for each in values if each in listed]
    return values


def _value_shape(value: Any) -> Json:
    """`Literal` takes strings, booleans and integers. Other values give just their type."""
    match value:
        case str():
            return {"type": "string", "enum": [value]}
        case bool():
            return {"type": "boolean", "enum": [value]}
        case int():
            # JSON cannot carry an integer above 2**53 exactly, and mypy cannot read some of them.
            return {"type": "integer", **present(enum=abs(value) <= 2**53 and [value])}
        case float():
            return {"type": "number"}
        case list():
            return {"type": "array", "items": ANY}
        case dict():
            return map_of(ANY)
    return NULL


def _properties(parts: list[Json]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for part in parts:
        for name, schema in mapping(part.get("properties")).items():
            found.setdefault(name, []).append(schema)
    return found


def _items(parts: list[Json]) -> list[list[Any]]:
    """Return the alternatives for an item. A tuple is read as a list of any of its members."""
    members = [
        [member]
        for part in parts
        for member in sequence(part.get("prefixItems")) + sequence(part.get("items"))
    ]
    rest = [part["items"] for part in parts if isinstance(part.get("items"), dict)]
    return members if members and not rest else [*members, rest]


def _is_file(part: Json, use: str = "multipart") -> bool:
    """In a JSON body, a `contentMediaType` such as `text/html` only describes a string."""
    media_type = "contentEncoding" not in part and part.get("contentMediaType")
    is_raw = bool(media_type) if use == "multipart" else media_type == "application/octet-stream"
    return part.get("format") == "binary" or is_raw


def _limits(parts: list[Json], *keywords: str) -> Json:
    found = {key: part[key] for part in parts for key in keywords if key in part}
    return {
        key: value
        for key, value in found.items()
        if type(value) is int or (type(value) is float and math.isfinite(value))
    }


def _description(parts: list[Json]) -> str:
    text = next(filter(None, (text_of(part.get("description")) for part in parts)), "")
    deprecated = any(part.get("deprecated") is True for part in parts)
    return f"Deprecated. {text}".strip() if deprecated else text
