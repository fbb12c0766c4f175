"""Finds records with the same structure, so that an inline schema and a `$ref` give one model."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass, replace

from codegen.api.routes import Route
from codegen.api.shapes import (
    Array,
    Field,
    Map,
    Record,
    Shape,
    Union,
    fields_of,
    is_tag,
    opened,
    records_in,
    union,
)


@dataclass(frozen=True)
class Sharing:
    """Maps each record to the shared record that represents all those with its structure."""

    _shared: dict[Record, Record]

    def __getitem__(self, record: Record) -> Record:
        return self._shared[record]

    def within(self, shape: Shape) -> list[Record]:
        return list(dict.fromkeys(self[record] for record in records_in(shape)))

    def combine(self, replies: Container[Record]) -> None:
        """Replace several shared reply records with one that has the fields of them all."""
        members = [record for record, shared in self._shared.items() if shared in replies]
        fields = {
            # Tags that differ become an enum, and a reply's enum accepts new values.
            name: field if is_tag(field.shape) else replace(field, shape=opened(field.shape))
            for name, field in fields_of(union(members)).items()
        }
        description = _common_text(each.description for each in members)
        self._shared.update(dict.fromkeys(members, Record(False, description, fields)))


def share(routes: Iterable[Route]) -> Sharing:
    kinds = _classify(_reachable(shape for route in routes for shape in route.slots.values()))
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
