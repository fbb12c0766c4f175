"""`overlay.yaml`: what we know about Sume that its document does not say."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel

from codegen.document import METHODS, Json, operations, parse, resolve, route_key, validate


def _normalize_route(route: str) -> str:
    method, _, path = " ".join(route.split()).partition(" ")
    if method.lower() not in METHODS or not path.startswith("/"):
        raise ValueError("write a route as `POST /v1/some/path`")
    return f"{method.upper()} {path}"


RouteName = Annotated[str, AfterValidator(_normalize_route)]


def key_of(route: str) -> str:
    return route_key(*route.split(" ", 1))


class Pages(BaseModel, extra="forbid", frozen=True):
    """Where a list's reply keeps its items and cursor, and which query field takes the cursor."""

    items: tuple[str, ...]
    cursor: tuple[str, ...]
    parameter: str


# A misspelled `paid` must be an error, or a paid route could be treated as free.
class Rule(BaseModel, extra="forbid", frozen=True):
    paid: bool | None = None
    resendable: bool | None = None
    makes_job: bool | None = None
    pages: Pages | None = None


class Overlay(BaseModel, extra="forbid", frozen=True):
    rules: dict[RouteName, Rule] = {}
    #: The routes that hand-written code calls, each with the body fields that it must have.
    needs: dict[RouteName, list[str]] = {}
    additions: dict[RouteName, dict[str, Any]] = {}

    @classmethod
    def load(cls, content: bytes) -> Overlay:
        return validate(cls, parse(content, "The overlay"), "The overlay")

    def rule(self, key: str) -> Rule:
        return next((rule for name, rule in self.rules.items() if key_of(name) == key), Rule())

    def lacking(self, document: Json) -> list[str]:
        """Return the additions that the document does not have."""
        present = {route_key(method, path) for method, path, _ in operations(document)}
        return [route for route in self.additions if key_of(route) not in present]

    def apply(self, document: Json) -> Json:
        paths = dict(document["paths"])
        with_rules = {key_of(route) for route in self.rules}
        # The path is part of a paid call's key, so a route with a rule gets no final slash.
        for method, path, _ in operations(document):
            if route_key(method, path) in with_rules and path.rstrip("/") not in paths:
                paths[path.rstrip("/")] = paths.pop(path)
        for route in self.lacking(document):
            method, path = route.split(" ", 1)
            item = resolve(document, paths.get(path)) or {}
            paths[path] = {**item, method.lower(): self.additions[route]}
        return {**document, "paths": paths}
