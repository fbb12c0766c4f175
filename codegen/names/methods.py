"""Names a route's method from its HTTP method and path: `GET /v1/jobs/{id}` is `jobs.get`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from codegen.api.routes import Route
from codegen.errors import CodegenError
from codegen.names import words
from codegen.names.lock import MethodEntry
from codegen.spec.document import PLACEHOLDER

Path = tuple[str, ...]

_VERBS = {"POST": "create", "PUT": "replace", "PATCH": "update"}


@dataclass(frozen=True, eq=False)
class Method:
    #: Its key in the lock.
    key: str
    route: Route
    resource: Path
    name: str
    #: The Python name of each argument, by the argument's key.
    arguments: Mapping[str, str]

    @property
    def dotted(self) -> str:
        return ".".join((*self.resource, self.name))


def name_methods(
    routes: list[Route], locked: Mapping[str, MethodEntry]
) -> tuple[list[Method], dict[str, MethodEntry]]:
    """Return the methods, and the lock's entries with the new ones among them."""
    namer = _Namer(routes, locked)
    methods, entries = [], dict(locked)
    for key, route in _with_lock_keys(routes, locked):
        old = locked.get(key)
        *resource, name = old.name.split(".") if old else namer.claim(route)
        wanted = {argument.key: argument.name for argument in route.arguments}
        arguments = words.assign(wanted, old.arguments if old else {}, words.ARGUMENTS)
        method = Method(key, route, tuple(resource), name, arguments)
        methods.append(method)
        entries[key] = MethodEntry(name=method.dotted, path=route.path, arguments=arguments)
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
