"""Names a model from its position: the object at `data` in `jobs.get`'s reply is `JobsGetData`."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from codegen.api.shapes import Array, Record, Shape, variants
from codegen.api.sharing import Sharing
from codegen.names import words
from codegen.names.finder import ModelFinder, number_variants
from codegen.names.lock import ModelEntry, Position
from codegen.names.methods import Method

#: A use of a model: the route's key or the record that holds it, the step, and the variant.
_Use = tuple[str | Record, str, int]

#: Names that the modules of models import, so no model may have them.
_IMPORTED = frozenset({"ClassVar", "FilePart", "NotRequired", "TypeAlias", "TypedDict"})


@dataclass(eq=False)
class Model:
    record: Record
    name: str
    #: Other published names, of models that now have the same structure as this one.
    aliases: list[str] = field(default_factory=list)
    #: The Python name of each field, by its JSON name.
    fields: dict[str, str] = field(default_factory=dict)


class _Place(NamedTuple):
    """A slot of a route or a field of a model, and the name that a new model there would get."""

    method: Method
    owner: str | Record
    step: str
    shape: Shape
    name: str


def name_models(
    methods: list[Method], sharing: Sharing, locked: Mapping[str, ModelEntry]
) -> tuple[dict[Record, Model], dict[str, ModelEntry]]:
    """Return the models, and the lock's entries with the new ones among them."""
    finder = ModelFinder(methods, sharing, locked)
    published: dict[Record, list[str]] = {}
    for name in locked:
        if name in finder.records:
            published.setdefault(finder.records[name], []).append(name)

    taken = {*locked, *_IMPORTED}
    models: dict[Record, Model] = {}
    uses: dict[Record, list[_Use]] = {}
    # Breadth first, so that a shared model is named after its shallowest use.
    queue = deque(_roots(methods))
    while queue:
        method, owner, step, shape, base = queue.popleft()
        for number, record in number_variants(sharing.within(shape)).items():
            uses.setdefault(record, []).append((owner, step, number))
            if record in models:
                continue
            wanted = _new_name(base, shape, record, number)
            name, *aliases = published.get(record) or [words.claim_class(wanted, taken)]
            models[record] = Model(record, name, aliases)
            for wire, each in sorted(record.fields.items()):
                queue.append(
                    _Place(method, record, wire, each.shape, _nested_name(name, method, wire))
                )

    entries = dict(locked)
    for record, model in models.items():
        entries |= _entries(model, uses[record], models, finder, locked)
    return models, entries


def _roots(methods: list[Method]) -> Iterator[_Place]:
    for method in sorted(methods, key=lambda each: (each.route.method != "GET", each.dotted)):
        for slot, shape in method.route.slots.items():
            name = words.pascal(f"{method.dotted} {method.arguments.get(slot, slot)}")
            yield _Place(method, method.key, slot, shape, name)


def _nested_name(parent: str, method: Method, wire: str) -> str:
    """Name a field's model. `data` adds no word, and a long name restarts from the method's."""
    stem = parent.removesuffix("Reply").removesuffix("Data").removesuffix("Param")
    last = words.pascal(words.snake(wire))
    if len(stem + last) > words.MAX_LENGTH:
        stem = words.pascal(method.dotted)
    return stem + last


def _new_name(name: str, shape: Shape, record: Record, variant: int) -> str:
    if any(isinstance(each, Array) for each in variants(shape)):
        name += "Item"
    if variant:
        tags = (words.pascal(tag) for tag in record.tags.values() if isinstance(tag, str))
        name += next(filter(None, tags), f"Variant{variant}")[: words.MAX_LENGTH]
    return name + ("Param" if record.is_input else "")


def _entries(
    model: Model,
    uses: list[_Use],
    models: dict[Record, Model],
    finder: ModelFinder,
    locked: Mapping[str, ModelEntry],
) -> dict[str, ModelEntry]:
    """Name the model's fields, and write its entry and those of its aliases."""
    record, names = model.record, [model.name, *model.aliases]
    old: dict[str, str] = {}
    for entry in (locked[name] for name in names if name in locked):
        old |= {w: n for w, n in entry.fields.items() if w not in old and n not in old.values()}
    model.fields = words.assign({wire: wire for wire in record.fields}, old, words.FIELDS)

    # Each name keeps the uses that it had, so that it goes back to them if the models split again.
    variant = {(owner, step): index for owner, step, index in uses}
    unclaimed = dict(variant)
    positions: dict[str, list[Position]] = {name: [] for name in names}
    for name in names:
        for position in locked[name].at if name in locked else ():
            use = finder.owner(position), position.step
            if use in variant:
                positions[name].append(position._replace(variant=variant[use]))
                unclaimed.pop(use, None)
            elif not finder.at(position):
                positions[name].append(position)  # Upstream dropped it, and may bring it back.
    for (owner, step), index in unclaimed.items():
        label = owner if isinstance(owner, str) else models[owner].name
        positions[model.name].append(Position(label, step, index))
    return {
        name: ModelEntry(at=at, tags=record.tags, fields=model.fields)
        for name, at in positions.items()
    }
