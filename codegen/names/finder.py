"""Finds, in a new document, the object that each published model name stands for."""

from __future__ import annotations

from collections.abc import Mapping

from codegen.api.shapes import Record
from codegen.api.sharing import Sharing
from codegen.names.lock import ModelEntry, Position
from codegen.names.methods import Method


def merge_split_models(
    methods: list[Method], sharing: Sharing, locked: Mapping[str, ModelEntry]
) -> None:
    """
    Keep a published reply model as one class, where the document now has several objects for it.

    The document may declare a job as a union, or describe it differently on each route. A program
    that expects a `Job` must still get one, so those objects become one model with every field.
    """
    changed = True
    # Combining two objects can put several objects in one of their fields, so repeat.
    while changed:
        changed, finder = False, ModelFinder(methods, sharing, locked)
        for entry in locked.values():
            positions = [position for position in entry.at if position.variant == 0]
            records = {record for position in positions for record in finder.at(position)}
            replies = {each for each in records if not each.is_input and _tags_match(entry, each)}
            if len(replies) > 1:
                sharing.combine(replies)
                changed = True


def number_variants(records: list[Record]) -> dict[int, Record]:
    """Number the variants of a union from 1. An object that is not in a union is number 0."""
    return dict(enumerate(records, start=0 if len(records) == 1 else 1))


class ModelFinder:
    """Finds the record that each locked name stands for in this document."""

    def __init__(
        self, methods: list[Method], sharing: Sharing, locked: Mapping[str, ModelEntry]
    ) -> None:
        self._slots = {method.key: method.route.slots for method in methods}
        self._sharing = sharing
        self.records: dict[str, Record] = {}
        # A model is found through the model that holds it, so repeat until nothing is new.
        count = -1
        while count < len(self.records):
            count = len(self.records)
            for name, entry in locked.items():
                if name not in self.records and (record := self._find(entry)):
                    self.records[name] = record

    def owner(self, position: Position) -> str | Record:
        return self.records.get(position.owner, position.owner)

    def _find(self, entry: ModelEntry) -> Record | None:
        for position in entry.at:
            records = number_variants(self.at(position))
            if position.variant == 0 and 0 in records:
                return records[0]
            # A variant with a different tag is a different model, even with the same fields.
            ranks = {
                record: (_similarity(entry, record), number == position.variant)
                for number, record in records.items()
                if _tags_match(entry, record)
            }
            if ranks:
                return max(ranks, key=ranks.__getitem__)
        return None

    def at(self, position: Position) -> list[Record]:
        owner = self.owner(position)
        if isinstance(owner, Record):
            shapes = {name: each.shape for name, each in owner.fields.items()}
        else:
            shapes = self._slots.get(owner, {})
        return self._sharing.within(shapes[position.step]) if position.step in shapes else []


def _tags_match(entry: ModelEntry, record: Record) -> bool:
    return all(entry.tags.get(name, tag) == tag for name, tag in record.tags.items())


def _similarity(entry: ModelEntry, record: Record) -> tuple[bool, float]:
    old, new = set(entry.fields), set(record.fields)
    return entry.tags == record.tags, len(old & new) / (len(old | new) or 1)
