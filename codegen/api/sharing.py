"""Finding the records that are alike, so that an inline schema and a `$ref` give one model."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace

from codegen.api.routes import Route
from codegen.api.shapes import Array, Map, Record, Shape, Union, records_in


@dataclass(frozen=True)
class Sharing:
    """Maps each record to the one that stands for all that are like it."""

    _shared: dict[Record, Record]

    def __getitem__(self, record: Record) -> Record:
        return self._shared[record]

    def within(self, shape: Shape) -> list[Record]:
        return list(dict.fromkeys(self[record] for record in records_in(shape)))


def share(routes: Iterable[Route]) -> Sharing:
    records = _reachable(shape for route in routes for shape in route.slots.values())
    # Records can be recursive, so start with all alike and split until nothing more splits.
    kinds = dict.fromkeys(records, 0)
    count = 0
    while True:
        numbers: dict[Hashable, int] = {}
        kinds = {
            record: numbers.setdefault(_signature(record, kinds), len(numbers))
            for record in records
        }
        if len(numbers) == count:
            break
        count = len(numbers)

    groups: dict[int, list[Record]] = {}
    for record, kind in kinds.items():
        groups.setdefault(kind, []).append(record)
    merged = {kind: _merge(group) for kind, group in groups.items()}
    return Sharing({record: merged[kind] for record, kind in kinds.items()})


def _reachable(shapes: Iterable[Shape]) -> list[Record]:
    found = list(dict.fromkeys(record for shape in shapes for record in records_in(shape)))
    seen = set(found)
    for record in found:
        for field in record.fields.values():
            for inner in records_in(field.shape):
                if inner not in seen:
                    seen.add(inner)
                    found.append(inner)
    return found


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
    """Keep a description only if it is true of every use."""

    def agreed(texts: Iterable[str]) -> str:
        distinct = set(texts) - {""}
        return distinct.pop() if len(distinct) == 1 else ""

    first = group[0]
    fields = {
        name: replace(field, description=agreed(each.fields[name].description for each in group))
        for name, field in first.fields.items()
    }
    return Record(first.is_input, agreed(each.description for each in group), fields)
