"""
A shape is a JSON Schema in normal form, with no `allOf`, titles or defaults. It is one of these:

* A plain `type`, with limits such as `maximum`. They go into the tools' schemas.
* An `enum` of one type, with sorted values. In a union with its plain type, it is an open enum.
* A list with `items`, or a map with `additionalProperties`.
* A `$ref` to a model, which is an object with declared fields.
* A union, as `anyOf`, with no nested unions and no repeats.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

from codegen import layout
from codegen.document import Json
from codegen.layout import Value, model_name, models_in, present

ANY: Json = {}
FILE: Json = {"type": "string", "format": "binary"}
NULL: Json = {"type": "null"}
STRING: Json = {"type": "string"}
#: No value satisfies it.
NEVER: Json = {"anyOf": []}


def map_of(values: Json) -> Json:
    return {"type": "object", "additionalProperties": values}


def variants(shape: Json) -> list[Json]:
    return list(shape.get("anyOf", [shape]))


def kind(variant: Json) -> str:
    """Name a variant's type. A map is an `object`."""
    if "$ref" in variant:
        return "model"
    if "enum" in variant:
        return f"{variant['type']} enum"
    return "file" if "format" in variant else str(variant.get("type", "any"))


def kinds(shape: Json) -> set[str]:
    return set(map(kind, variants(shape)))


def allows_null(shape: Json) -> bool:
    return bool(kinds(shape) & {"any", "null"})


def is_tag(shape: Json) -> bool:
    """A tag is an enum with one value. It identifies a variant of a union."""
    return len(shape.get("enum", ())) == 1


def tags_of(model: Json) -> dict[str, str | bool | int]:
    return {name: each["enum"][0] for name, each in model["properties"].items() if is_tag(each)}


def union(shapes: Iterable[Json]) -> Json:
    flat = [each for shape in shapes for each in variants(shape)]
    if ANY in flat:
        return ANY
    alike: dict[Hashable, Json] = {}
    for variant in (*_enums(flat), *(each for each in flat if "enum" not in each)):
        key = _outline(variant, {})
        alike[key] = _wider(alike[key], variant) if key in alike else variant
    ordered = sorted(alike.values(), key=lambda shape: shape == NULL)
    return ordered[0] if len(ordered) == 1 else {"anyOf": ordered}


def _wider(first: Json, second: Json) -> Json:
    """Merge two shapes that differ only in their limits, keeping the wider limits."""
    wider = {key: value for key, value in first.items() if key in second}
    for key, value in wider.items():
        if key.startswith(("min", "max")):
            wider[key] = (min if key.startswith("min") else max)(value, second[key])
        elif key in ("items", "additionalProperties"):
            wider[key] = union([value, second[key]])
    return wider


def _enums(shapes: list[Json]) -> Iterator[Json]:
    """Merge enums into one for each of their types. True and false together are a boolean."""
    enums = [each for each in shapes if "enum" in each]
    for name in ("string", "integer", "boolean"):
        if values := sorted({v for each in enums if each["type"] == name for v in each["enum"]}):
            is_any_boolean = name == "boolean" and len(values) == 2
            yield {"type": name} if is_any_boolean else {"type": name, "enum": values}


def _outline(shape: Json, groups: Mapping[str, int]) -> Hashable:
    """Return the same for shapes that differ only in their limits, or in models of one group."""
    match shape:
        case {"$ref": reference}:
            return groups.get(model_name(shape), reference)
        case {"items": inner} | {"additionalProperties": inner}:
            return shape["type"], _outline(inner, groups)
        case {"anyOf": options}:
            outlines = frozenset(_outline(each, groups) for each in options)
            return next(iter(outlines)) if len(outlines) == 1 else outlines
    return kind(shape), *shape.get("enum", ())


def opened(shape: Json) -> Json:
    """Let the enums of a shape take values that they do not list."""
    match shape:
        case {"type": "boolean"}:
            return {"type": "boolean"}
        case {"enum": _}:
            return union([shape, {"type": shape["type"]}])
        case {"items": items}:
            return {**shape, "items": opened(items)}
        case {"additionalProperties": values}:
            return map_of(opened(values))
        case {"anyOf": options}:
            return union(map(opened, options))
    return shape


def renamed(node: Any, names: Mapping[str, str]) -> Any:
    """Copy any part of a document, giving other names to the models that it refers to."""
    match node:
        case {"$ref": str()}:
            return node | layout.reference(names.get(model_name(node), model_name(node)))
        case {"anyOf": list(options), **notes}:
            # Several variants may now be one model.
            return union(renamed(options, names)) | notes
        case dict():
            return {key: renamed(value, names) for key, value in node.items()}
        case list():
            return [renamed(item, names) for item in node]
    return node


class Models(dict[str, Json]):
    """The schema of each model, by its name."""

    def object(self, shape: Json) -> Json:
        """Return the schema of an object. For a union of objects, merge the fields of them all."""
        members = [self[model_name(each)] for each in variants(shape) if "$ref" in each]
        return _one_object(members, lambda texts: next(filter(None, texts), ""))

    def fields(self, shape: Json) -> dict[str, Value]:
        return {each.wire_name: each for each in layout.fields(self.object(shape))}

    def at(self, shape: Json, *names: str) -> Json:
        for name in names:
            field = self.fields(shape).get(name)
            shape = field.schema if field else ANY
        return shape

    def renamed(self, names: Mapping[str, str]) -> Models:
        """Keep the models that `names` has. Those that get the same name become one."""
        groups: dict[str, list[Json]] = {}
        for old, new in names.items():
            groups.setdefault(new, []).append(self[old])
        return Models(renamed({name: _merge(group) for name, group in groups.items()}, names))

    def shared_names(self, roots: list[Json]) -> dict[str, str]:
        """Give one name to all the models of one structure, whether inline or behind a `$ref`."""
        first: dict[int, str] = {}
        groups = self._classify(self._reachable(roots))
        return {name: first.setdefault(group, name) for name, group in groups.items()}

    def _reachable(self, roots: list[Json]) -> dict[str, list[str]]:
        """Return every model that is used, with the models that hold it."""
        holders: dict[str, list[str]] = {name: [] for name in models_in(roots)}
        queue = list(holders)
        for name in queue:
            for inner in models_in(self[name]["properties"]):
                if inner not in holders:
                    queue.append(inner)
                holders.setdefault(inner, []).append(name)
        return holders

    def _classify(self, holders: dict[str, list[str]]) -> dict[str, int]:
        """Number the distinct structures. Models can be recursive, so split groups until stable."""
        groups = dict.fromkeys(holders, 0)
        sizes = [len(groups)]
        to_check = list(holders)
        while to_check:
            parts: dict[Hashable, list[str]] = {}
            for name in to_check:
                parts.setdefault((groups[name], _signature(self[name], groups)), []).append(name)
            moved = []
            # The largest part goes last. It keeps its number if no other model still has it.
            for part in sorted(parts.values(), key=len):
                if len(part) < sizes[groups[part[0]]]:
                    sizes[groups[part[0]]] -= len(part)
                    groups |= dict.fromkeys(part, len(sizes))
                    sizes.append(len(part))
                    moved += part
            # A model needs another check only if it holds a model that has just moved.
            to_check = list(dict.fromkeys(holder for name in moved for holder in holders[name]))
        return groups


def _signature(model: Json, groups: Mapping[str, int]) -> Hashable:
    fields = ((name, _outline(each, groups)) for name, each in model["properties"].items())
    return layout.is_input(model), frozenset(model["required"]), frozenset(fields)


def _merge(group: list[Json]) -> Json:
    """Make the model that stands for a group. Its texts and limits are true of every member."""
    if len(group) == 1:
        return group[0]
    description = _common_text([each.get("description", "") for each in group])
    model = {**present(description=description), **_one_object(group, _common_text)}
    if layout.is_input(group[0]):
        return model | layout.extended(input=True)
    # Tags that differ become an enum, and a reply's enum accepts new values.
    for field in layout.fields(model):
        if not is_tag(field.schema):
            notes = present(description=field.description)
            model["properties"][field.wire_name] = opened(field.schema) | notes
    return model


def _one_object(members: list[Json], choose_text: Callable[[list[str]], str]) -> Json:
    found: dict[str, list[Value]] = {}
    for field in (field for member in members for field in layout.fields(member)):
        found.setdefault(field.wire_name, []).append(field)
    properties, required = {}, []
    for name, fields in found.items():
        text = choose_text([each.description for each in fields])
        properties[name] = union(each.schema for each in fields) | present(description=text)
        if sum(each.required for each in fields) == len(members):
            required.append(name)
    return {"type": "object", "required": required, "properties": properties}


def _common_text(texts: list[str]) -> str:
    distinct = set(texts) - {""}
    return distinct.pop() if len(distinct) == 1 else ""
