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
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BaseModel

from codegen import layout, words
from codegen.document import PLACEHOLDER, Json, dump_table, mapping, parse, validate
from codegen.errors import CodegenError
from codegen.layout import Value, models_in
from codegen.routes import Api, Route
from codegen.shapes import kinds, tags_of

FORMAT = 1


def name_api(api: Api, lock: Lock) -> Lock:
    """Write the names into `api`. Return the lock with the new ones added, and none taken out."""
    methods = _name_methods(api.routes, lock.methods)
    api.routes.sort(key=lambda route: route.operation["operationId"])
    _merge_split_models(api, lock.models)
    return Lock(source=lock.source, methods=methods, models=_name_models(api, lock.models))


def _assign(
    values: Mapping[str, Value], locked: Mapping[str, str], reserved: Collection[str]
) -> dict[str, str]:
    """
    Name the arguments of a method or the fields of a model, and return them with the locked ones.

    Names that upstream dropped stay locked, so that an old name never gets a new meaning.
    """
    names = dict(locked)
    taken = set(names.values())
    # `foo_bar` chooses before `fooBar`, so that a valid Python name keeps its spelling.
    for key, value in sorted(values.items(), key=lambda e: words.snake(e[1].name) != e[1].name):
        if key not in names:
            options = words.candidates(words.snake(value.name), reserved)
            names[key] = next(option for option in options if option not in taken)
            taken.add(names[key])
        value.rename(names[key])
    return names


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


def _name_methods(routes: list[Route], locked: Mapping[str, MethodEntry]) -> dict[str, MethodEntry]:
    namer, entries = _Namer(routes, locked), dict(locked)
    for key, route in _with_lock_keys(routes, locked):
        old = locked.get(key)
        name = old.name if old else ".".join(namer.claim(route))
        arguments = _assign(route.arguments, old.arguments if old else {}, words.ARGUMENTS)
        entries[key] = MethodEntry(name=name, path=route.path, arguments=arguments)
        route.operation = {"operationId": name, "tags": [name.partition(".")[0]], **route.operation}
        route.operation["x-sume"] = {"key": key, **route.metadata}
    return dict(sorted(entries.items()))


def _with_lock_keys(
    routes: list[Route], locked: Mapping[str, MethodEntry]
) -> Iterator[tuple[str, Route]]:
    """Give each route a key, even in an invalid document with both `/a/{id}` and `/a/{name}`."""

    def order(route: Route) -> tuple[bool, bool, int, str, str]:
        is_new = route.key not in locked or locked[route.key].path != route.path
        deprecated = "deprecated" in route.operation
        return is_new, deprecated, route.path.count("/"), route.key, route.path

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

#: Names that the modules of models import, so no model may have them.
_IMPORTED = frozenset({"ClassVar", "FilePart", "NotRequired", "TypeAlias", "TypedDict"})


def _name_models(api: Api, locked: Mapping[str, ModelEntry]) -> dict[str, ModelEntry]:
    finder = _Finder(api, locked)
    published: dict[str, list[str]] = {}
    for name in locked:
        if name in finder.found:
            published.setdefault(finder.found[name], []).append(name)

    taken = {*locked, *_IMPORTED}
    names: dict[str, str] = {}
    uses: dict[str, dict[tuple[str, str], int]] = {}
    # Breadth first, so that a shared model is named after its shallowest use.
    queue = deque(_roots(api.routes))
    while queue:
        dotted, owner, step, shape, base = queue.popleft()
        for number, model in _number_variants(models_in(shape)).items():
            uses.setdefault(model, {})[owner, step] = number
            if model in names:
                continue
            if model not in published:
                wanted = _new_name(base, shape, api.models[model], number)
                published[model] = [words.claim_class(wanted, taken)]
            name = names[model] = published[model][0]
            for wire, field in sorted(api.models[model]["properties"].items()):
                queue.append(_Place(dotted, model, wire, field, _nested_name(name, dotted, wire)))

    entries = dict(locked)
    for model in names:
        schema, (_, *aliases) = api.models[model], published[model]
        olds = {name: locked.get(name, ModelEntry(at=[])) for name in published[model]}
        fields = _name_fields(schema, list(olds.values()))
        for name, at in _positions(olds, uses[model], names, finder).items():
            entries[name] = ModelEntry(at=at, tags=tags_of(schema), fields=fields)
        schema |= layout.extended(**layout.extension(schema), aliases=aliases)
    api.rename_models(names)
    return entries


class _Place(NamedTuple):
    """A slot of a route or a field of a model, and the name that a new model there would get."""

    #: The method that leads to it.
    dotted: str
    owner: str
    step: str
    shape: Json
    name: str


def _roots(routes: list[Route]) -> Iterator[_Place]:
    for route in sorted(routes, key=lambda each: each.method != "GET"):
        dotted = route.operation["operationId"]
        for step, slot in route.slots.items():
            name = words.pascal(f"{dotted} {slot.name}")
            yield _Place(dotted, route.metadata["key"], step, slot.schema, name)


def _nested_name(parent: str, dotted: str, wire: str) -> str:
    """Name a field's model. `data` adds no word, and a long name restarts from the method's."""
    stem = parent.removesuffix("Reply").removesuffix("Data").removesuffix("Param")
    last = words.pascal(words.snake(wire))
    if len(stem + last) > words.MAX_LENGTH:
        stem = words.pascal(dotted)
    return stem + last


def _new_name(name: str, shape: Json, model: Json, variant: int) -> str:
    if "array" in kinds(shape):
        name += "Item"
    if variant:
        tags = (words.pascal(tag) for tag in tags_of(model).values() if isinstance(tag, str))
        name += next(filter(None, tags), f"Variant{variant}")[: words.MAX_LENGTH]
    return name + ("Param" if layout.is_input(model) else "")


def _name_fields(model: Json, entries: list[ModelEntry]) -> dict[str, str]:
    old: dict[str, str] = {}
    for entry in entries:
        old |= {w: n for w, n in entry.fields.items() if w not in old and n not in old.values()}
    return _assign({each.wire_name: each for each in layout.fields(model)}, old, words.FIELDS)


def _positions(
    entries: Mapping[str, ModelEntry],
    uses: Mapping[tuple[str, str], int],
    names: Mapping[str, str],
    finder: _Finder,
) -> dict[str, list[Position]]:
    """Share out a model's uses, each with its variant, among its name and its aliases."""
    unclaimed = dict(uses)
    positions: dict[str, list[Position]] = {name: [] for name in entries}
    # Each name keeps the uses that it had, so that it goes back to them if the models split again.
    for name, entry in entries.items():
        for position in entry.at:
            use = finder.owner(position), position.step
            if use in uses:
                positions[name].append(position._replace(variant=uses[use]))
                unclaimed.pop(use, None)
            elif not finder.at(position):
                positions[name].append(position)  # Upstream dropped it, and may bring it back.
    for (owner, step), variant in unclaimed.items():
        positions[next(iter(entries))].append(Position(names.get(owner, owner), step, variant))
    return positions


# Finding published models in a new document


def _merge_split_models(api: Api, locked: Mapping[str, ModelEntry]) -> None:
    """
    Keep a published reply model as one class, where the document now has several objects for it.

    The document may declare a job as a union, or describe it differently on each route. A program
    that expects a `Job` must still get one, so those objects become one model with every field.
    """
    # Combining two objects can put several objects in one of their fields, so repeat.
    while True:
        finder, merged = _Finder(api, locked), dict[str, str]()
        for entry in locked.values():
            models = {each for at in entry.at if at.variant == 0 for each in finder.at(at)}
            replies = [
                each
                for each in models
                if not layout.is_input(api.models[each]) and _tags_match(entry, api.models[each])
            ]
            if len(replies) > 1 and merged.keys().isdisjoint(replies):
                merged |= dict.fromkeys(replies, replies[0])
        if not merged:
            return
        api.rename_models({name: merged.get(name, name) for name in api.models})


def _number_variants(models: list[str]) -> dict[int, str]:
    """Number the variants of a union from 1. An object that is not in a union is number 0."""
    return dict(enumerate(models, start=0 if len(models) == 1 else 1))


class _Finder:
    """Finds the model that each locked name stands for in this document."""

    def __init__(self, api: Api, locked: Mapping[str, ModelEntry]) -> None:
        self._models = api.models
        self._shapes = {name: model["properties"] for name, model in api.models.items()}
        for route in api.routes:
            self._shapes[route.metadata["key"]] = {k: v.schema for k, v in route.slots.items()}
        self.found: dict[str, str] = {}
        # A model is found through the model that holds it, so repeat until nothing is new.
        count = -1
        while count < len(self.found):
            count = len(self.found)
            for name, entry in locked.items():
                if name not in self.found and (model := self._find(entry)):
                    self.found[name] = model

    def owner(self, position: Position) -> str:
        return self.found.get(position.owner, position.owner)

    def at(self, position: Position) -> list[str]:
        return models_in(self._shapes.get(self.owner(position), {}).get(position.step, {}))

    def _find(self, entry: ModelEntry) -> str | None:
        for position in entry.at:
            models = _number_variants(self.at(position))
            if position.variant == 0 and 0 in models:
                return models[0]
            # A variant with a different tag is a different model, even with the same fields.
            ranks = {
                model: (_similarity(entry, self._models[model]), number == position.variant)
                for number, model in models.items()
                if _tags_match(entry, self._models[model])
            }
            if ranks:
                return max(ranks, key=ranks.__getitem__)
        return None


def _tags_match(entry: ModelEntry, model: Json) -> bool:
    return all(entry.tags.get(name, tag) == tag for name, tag in tags_of(model).items())


def _similarity(entry: ModelEntry, model: Json) -> tuple[bool, float]:
    old, new = set(entry.fields), set(model["properties"])
    return entry.tags == tags_of(model), len(old & new) / (len(old | new) or 1)
