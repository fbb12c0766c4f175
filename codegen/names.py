"""
Chooses public names from the HTTP method, path and position, and records them in `names.lock`.

`GET /v1/jobs/{id}` is `jobs.get`, and the object at `data` in its reply is `JobsGetData`. A name
that the lock has is never changed, and never given to anything else.
"""

from __future__ import annotations

import json
import keyword
import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BaseModel

from codegen import words
from codegen.document import PLACEHOLDER, dump_table, mapping, parse, validate
from codegen.errors import CodegenError
from codegen.routes import Api, Route
from codegen.shapes import Array, Record, Shape, Sharing, share, variants

FORMAT = 1


@dataclass(frozen=True)
class NamedApi:
    api: Api
    methods: list[Method]
    models: dict[Record, Model]
    sharing: Sharing
    #: The old lock with the new names added. Nothing is ever taken out of it.
    lock: Lock

    def model(self, record: Record) -> Model:
        return self.models[self.sharing[record]]


def name_api(api: Api, lock: Lock) -> NamedApi:
    sharing = share(shape for route in api.routes for shape in route.slots.values())
    methods, method_entries = name_methods(api.routes, lock.methods)
    merge_split_models(methods, sharing, lock.models)
    models, model_entries = name_models(methods, sharing, lock.models)
    lock = Lock(source=lock.source, methods=method_entries, models=model_entries)
    return NamedApi(api, methods, models, sharing, lock)


# The lock


def _identifier(name: str) -> str:
    if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name) or name[0] == "_":
        raise ValueError(f"{name!r} cannot be a public name")
    return name


def _dotted(name: str) -> str:
    if "." not in name:
        raise ValueError(f"{name!r} should be a resource and a method, as `jobs.get` is")
    return ".".join(map(_identifier, name.split(".")))


Identifier = Annotated[str, AfterValidator(_identifier)]


class Position(NamedTuple):
    #: A route's key, or the name of the model that holds this one.
    owner: str
    #: One of the route's slots, or a field's wire name.
    step: str
    #: Which variant of the union there, counting from 1, or 0 if there is no union.
    variant: int


class MethodEntry(BaseModel, extra="forbid", frozen=True):
    name: Annotated[str, AfterValidator(_dotted)]
    #: As the document spells it. It tells apart two routes that differ only in a placeholder.
    path: str
    arguments: dict[str, Identifier] = {}


class ModelEntry(BaseModel, extra="forbid", frozen=True):
    #: Where the model is used. If these places later get different structures, the first one keeps
    #: the name.
    at: list[Position]
    #: With the fields, these identify a variant after its union has been reordered.
    tags: dict[str, str | bool | int] = {}
    fields: dict[str, Identifier] = {}


class Lock(BaseModel, extra="forbid", frozen=True):
    #: Where the snapshot came from, unless it is our reconstruction.
    source: str = "a local file"
    methods: dict[str, MethodEntry] = {}
    #: Oldest first. When two get the same structure, the older is the class and the newer an alias.
    models: dict[Identifier, ModelEntry] = {}

    @classmethod
    def load(cls, content: bytes) -> Lock:
        data = dict(mapping(parse(content, "The names lock")))
        if (version := data.pop("format", None)) != FORMAT:
            raise CodegenError(
                f"The names lock has format {version}, and this pipeline reads {FORMAT}."
            )
        return validate(cls, data, "The names lock")

    def dump(self) -> str:
        data = self.model_dump(exclude_defaults=True)
        methods, models = (dump_table(data.get(key, {}), "  ") for key in ("methods", "models"))
        return (
            f'{{\n  "format": {FORMAT},\n  "source": {json.dumps(self.source)},\n'
            f'  "methods": {methods},\n  "models": {models}\n}}\n'
        )


# Methods

Path = tuple[str, ...]

_VERBS = {"POST": "create", "PUT": "replace", "PATCH": "update"}


@dataclass(frozen=True, eq=False)
class Method:
    #: Its key in the lock.
    key: str
    route: Route
    #: Its resource and its own name, such as `jobs.get`.
    dotted: str
    #: The Python name of each argument, by the argument's key.
    arguments: Mapping[str, str]


def name_methods(
    routes: list[Route], locked: Mapping[str, MethodEntry]
) -> tuple[list[Method], dict[str, MethodEntry]]:
    """Return the methods, and the lock's entries with the new ones among them."""
    namer = _Namer(routes, locked)
    methods, entries = [], dict(locked)
    for key, route in _with_lock_keys(routes, locked):
        old = locked.get(key)
        name = old.name if old else ".".join(namer.claim(route))
        wanted = {argument.key: argument.name for argument in route.arguments}
        arguments = words.assign(wanted, old.arguments if old else {}, words.ARGUMENTS)
        methods.append(Method(key, route, name, arguments))
        entries[key] = MethodEntry(name=name, path=route.path, arguments=arguments)
    return sorted(methods, key=lambda each: each.dotted), dict(sorted(entries.items()))


def _with_lock_keys(
    routes: list[Route], locked: Mapping[str, MethodEntry]
) -> Iterator[tuple[str, Route]]:
    """Give each route a key, even in an invalid document with both `/a/{id}` and `/a/{name}`."""

    def order(route: Route) -> tuple[bool, bool, int, str, str]:
        is_new = route.key not in locked or locked[route.key].path != route.path
        return is_new, route.deprecated, route.path.count("/"), route.key, route.path

    seen = set()
    for route in sorted(routes, key=order):
        long_key = f"{route.key} as {route.path}"
        key = long_key if route.key in seen or long_key in locked else route.key
        seen.add(key)
        yield key, route


class _Namer:
    def __init__(self, routes: list[Route], locked: Mapping[str, MethodEntry]) -> None:
        names = [tuple(entry.name.split(".")) for entry in locked.values()]
        self._methods = set(names)
        self._resources = {name[:end] for name in names for end in range(1, len(name))}
        if len(self._methods) < len(names) or self._methods & self._resources:
            clash = next(n for n in names if names.count(n) > 1 or n in self._resources)
            raise CodegenError(f"The names lock gives {'.'.join(clash)} two meanings. Rename one.")
        # A published shortcut, such as `sume.remix`, keeps its meaning too.
        nested = {name[1] for name in names if name[0] == words.SHORTCUT_GROUP and len(name) > 2}
        self._shortcuts = {(name,) for name in nested} - self._resources
        literals = [_literals(route.path) for route in routes]
        self._with_items = {_literals(route.path) for route in routes if _is_item(route.path)}
        self._uses = Counter(path[:end] for path in literals for end in range(1, len(path) + 1))

    def claim(self, route: Route) -> Path:
        *segments, last = self._preferred_name(route)
        resource: Path = ()
        taken = self._methods | self._shortcuts
        for segment in segments:
            reserved = words.MEMBERS if resource else words.CLIENT_MEMBERS
            options = ((*resource, each) for each in words.candidates(segment, reserved))
            resource = next(each for each in options if each not in taken)
            self._resources.add(resource)
        options = ((*resource, each) for each in words.candidates(last, words.MEMBERS))
        name = next(n for n in options if n not in self._methods and n not in self._resources)
        self._methods.add(name)
        return name

    def _preferred_name(self, route: Route) -> Path:
        literals = _literals(route.path)
        is_item = _is_item(route.path)
        is_plural = re.search(r"[^sui]s$", literals[-1]) is not None
        is_collection = not is_item and (is_plural or literals in self._with_items)
        # The last word is the method, as in `jobs.cancel`, unless other routes lie under it.
        is_action = not is_item and not is_collection and route.method in ("GET", "POST")
        if is_action and len(literals) > 1 and self._uses[literals] == 1:
            return literals
        if route.method == "GET" and is_collection:
            return (*literals, "list")
        return (*literals, _VERBS.get(route.method, route.method.lower()))


def _is_item(path: str) -> bool:
    return path.rstrip("/").endswith("}")


def _literals(path: str) -> Path:
    # A dot before a letter separates two names, as in `user.create`. One in `1.0` does not.
    pieces = re.split(r"[/:#?]|\.(?=[A-Za-z])", PLACEHOLDER.sub("/", path))
    names = [words.snake(piece, prefix="v") for piece in pieces if words.words(piece)]
    return tuple(names[1:] if names[:1] == ["v1"] else names) or ("root",)


# Models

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


# Finding published models in a new document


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
