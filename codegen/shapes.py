"""A shape is the normal form of a schema, with no names, `$ref`, `allOf`, titles or defaults."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, TypeGuard

#: Keywords such as `maximum`. They go into the tools' schemas, and do not change a type.
Limits: TypeAlias = tuple[tuple[str, float], ...]
Value: TypeAlias = str | int | bool


@dataclass(frozen=True)
class Scalar:
    type: Literal["string", "integer", "number", "boolean", "null", "file", "any"]
    limits: Limits = dataclasses.field(default=(), compare=False)


@dataclass(frozen=True)
class Choice:
    """An enum, with sorted values. In a union with its plain type, it is an open enum."""

    type: Literal["string", "integer", "boolean"]
    values: tuple[Value, ...]


@dataclass(frozen=True)
class Array:
    item: Shape
    limits: Limits = dataclasses.field(default=(), compare=False)


@dataclass(frozen=True)
class Map:
    """An object with no declared fields."""

    value: Shape


@dataclass(frozen=True)
class Union:
    """Has no nested unions and no repeats. If it has no variants, no value satisfies it."""

    variants: tuple[Shape, ...]


@dataclass(frozen=True)
class Field:
    shape: Shape
    required: bool = False
    description: str = ""


@dataclass(eq=False)
class Record:
    """An object with declared fields. Records can form cycles, so they compare by identity."""

    is_input: bool
    description: str = ""
    fields: dict[str, Field] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def tags(self) -> dict[str, Value]:
        return {
            name: each.shape.values[0] for name, each in self.fields.items() if is_tag(each.shape)
        }


Shape: TypeAlias = Scalar | Choice | Array | Map | Union | Record

ANY = Scalar("any")
FILE = Scalar("file")
NULL = Scalar("null")
STRING = Scalar("string")
NEVER = Union(())


def variants(shape: Shape) -> tuple[Shape, ...]:
    return shape.variants if isinstance(shape, Union) else (shape,)


def union(shapes: Iterable[Shape]) -> Shape:
    alike: dict[Shape, Shape] = {}
    for variant in (each for shape in shapes for each in variants(shape)):
        alike[variant] = _wider(alike[variant], variant) if variant in alike else variant
    if ANY in alike:
        return ANY
    flat = alike.values()
    merged = _enums([shape for shape in flat if isinstance(shape, Choice)])
    others = [shape for shape in flat if not isinstance(shape, Choice)]
    ordered = sorted(dict.fromkeys([*merged, *others]), key=lambda shape: shape == NULL)
    return ordered[0] if len(ordered) == 1 else Union(tuple(ordered))


def _wider(first: Shape, second: Shape) -> Shape:
    """Merge two shapes that differ only in their limits, keeping the wider limits."""
    if isinstance(first, Array) and isinstance(second, Array):
        first = replace(first, item=union([first.item, second.item]))
    if not (isinstance(first, Scalar | Array) and isinstance(second, Scalar | Array)):
        return first
    other = dict(second.limits)
    limits = tuple(
        (key, (min if key.startswith("min") else max)(value, other[key]))
        for key, value in first.limits
        if key in other
    )
    return replace(first, limits=limits)


def _enums(choices: list[Choice]) -> Iterator[Shape]:
    """Merge enums into one for each of their types. True and false together are a boolean."""
    for kind in ("string", "integer", "boolean"):
        if values := sorted({v for each in choices if each.type == kind for v in each.values}):
            is_any_boolean = kind == "boolean" and len(values) == 2
            yield Scalar(kind) if is_any_boolean else Choice(kind, tuple(values))


def is_tag(shape: Shape) -> TypeGuard[Choice]:
    """A tag is an enum with one value. It identifies a variant of a union."""
    return isinstance(shape, Choice) and len(shape.values) == 1


def opened(shape: Shape) -> Shape:
    """Let the enums of a shape take values that they do not list."""
    match shape:
        case Choice(type="boolean"):
            return Scalar("boolean")
        case Choice():
            return union([shape, Scalar(shape.type)])
        case Array():
            return Array(opened(shape.item), shape.limits)
        case Map():
            return Map(opened(shape.value))
        case Union():
            return union(map(opened, shape.variants))
    return shape


def records_in(shape: Shape) -> Iterator[Record]:
    """Yield the outermost records of a shape."""
    match shape:
        case Record():
            yield shape
        case Array(item=inner) | Map(value=inner):
            yield from records_in(inner)
        case Union():
            for variant in shape.variants:
                yield from records_in(variant)


def fields_of(shape: Shape) -> dict[str, Field]:
    """Return the fields of an object. For a union of objects, merge the fields of them all."""
    records = [each for each in variants(shape) if isinstance(each, Record)]
    fields = {}
    for name in dict.fromkeys(name for record in records for name in record.fields):
        found = [record.fields[name] for record in records if name in record.fields]
        fields[name] = Field(
            union(each.shape for each in found),
            required=len(found) == len(records) and all(each.required for each in found),
            description=next((each.description for each in found if each.description), ""),
        )
    return fields


def describe(shape: Shape) -> str:
    """Name a shape's type for a reader, leaving out its fields and values."""
    match shape:
        case Scalar():
            return shape.type
        case Choice():
            return f"{shape.type} enum"
        case Array():
            return f"list of ({describe(shape.item)})"
        case Map():
            return f"map of ({describe(shape.value)})"
        case Union():
            return " or ".join(sorted({describe(variant) for variant in shape.variants}))
        case Record():
            return "object"


class Sharing(dict[Record, Record]):
    """Maps each record to the shared record that represents all those with its structure."""

    def within(self, shape: Shape) -> list[Record]:
        return list(dict.fromkeys(self[record] for record in records_in(shape)))

    def combine(self, replies: Container[Record]) -> None:
        """Replace several shared reply records with one that has the fields of them all."""
        members = [record for record, shared in self.items() if shared in replies]
        fields = {
            # Tags that differ become an enum, and a reply's enum accepts new values.
            name: field if is_tag(field.shape) else replace(field, shape=opened(field.shape))
            for name, field in fields_of(union(members)).items()
        }
        description = _common_text(each.description for each in members)
        self.update(dict.fromkeys(members, Record(False, description, fields)))


def share(shapes: Iterable[Shape]) -> Sharing:
    """Group records by their structure, so that an inline schema and a `$ref` give one model."""
    kinds = _classify(_reachable(shapes))
    groups: dict[int, list[Record]] = {}
    for record, kind in kinds.items():
        groups.setdefault(kind, []).append(record)
    merged = {kind: _merge(group) for kind, group in groups.items()}
    return Sharing({record: merged[kind] for record, kind in kinds.items()})


def _reachable(shapes: Iterable[Shape]) -> dict[Record, list[Record]]:
    """Return every record, with the records that hold it."""
    holders: dict[Record, list[Record]] = {
        record: [] for shape in shapes for record in records_in(shape)
    }
    queue = list(holders)
    for record in queue:
        for field in record.fields.values():
            for inner in records_in(field.shape):
                if inner not in holders:
                    queue.append(inner)
                holders.setdefault(inner, []).append(record)
    return holders


def _classify(holders: dict[Record, list[Record]]) -> dict[Record, int]:
    """Number the distinct structures. Records can be recursive, so split groups until stable."""
    kinds = dict.fromkeys(holders, 0)
    sizes = [len(kinds)]
    to_check = list(holders)
    while to_check:
        groups: dict[Hashable, list[Record]] = {}
        for record in to_check:
            groups.setdefault((kinds[record], _signature(record, kinds)), []).append(record)
        moved = []
        # The largest group goes last. It keeps its kind (number) if no other record still has it.
        for group in sorted(groups.values(), key=len):
            if len(group) < sizes[kinds[group[0]]]:
                sizes[kinds[group[0]]] -= len(group)
                kinds |= dict.fromkeys(group, len(sizes))
                sizes.append(len(group))
                moved += group
        # A record needs another check only if it holds a record that has just moved.
        to_check = list(dict.fromkeys(holder for record in moved for holder in holders[record]))
    return kinds


def _signature(record: Record, kinds: dict[Record, int]) -> Hashable:
    fields = record.fields.items()
    return record.is_input, frozenset(
        (name, field.required, _outline(field.shape, kinds)) for name, field in fields
    )


def _outline(shape: Shape, kinds: dict[Record, int]) -> Hashable:
    match shape:
        case Record():
            return kinds[shape]
        case Array(item=inner) | Map(value=inner):
            return isinstance(shape, Array), _outline(inner, kinds)
        case Union():
            outlines = frozenset(_outline(variant, kinds) for variant in shape.variants)
            return outlines if len(outlines) > 1 else next(iter(outlines))
    return shape


def _merge(group: list[Record]) -> Record:
    """Make the record that stands for a group. Its texts and limits are true of every member."""
    first, fields = group[0], {}
    for name, field in first.fields.items():
        members = [each.fields[name] for each in group]
        # Tools check a request against its limits, so take the widest ones.
        shape = union(each.shape for each in members) if first.is_input else field.shape
        fields[name] = Field(shape, field.required, _common_text(m.description for m in members))
    return Record(first.is_input, _common_text(each.description for each in group), fields)


def _common_text(texts: Iterable[str]) -> str:
    distinct = set(texts) - {""}
    return distinct.pop() if len(distinct) == 1 else ""
