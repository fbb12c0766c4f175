"""Checks that a document is OpenAPI 3, and reads its parts without failing on mistakes."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote

from codegen.errors import CodegenError
from codegen.spec import syntax

Json: TypeAlias = dict[str, Any]

CAP_FIELD = "generation_spend_cap_usd"
METHODS = ("get", "post", "put", "patch", "delete", "head", "options", "trace", "query")
PLACEHOLDER = re.compile(r"\{([^{}]*)\}")

_DATA_KEYS = frozenset({"example", "examples", "default", "enum", "const"})
_NAMED_MAPS = frozenset({"properties", "schemas", "responses", "parameters", "requestBodies"})


def load(content: bytes) -> Json:
    document = syntax.parse(content, "The document")
    if isinstance(document, dict) and "swagger" in document:
        raise CodegenError("The document is Swagger 2. Convert it to OpenAPI 3 first.")
    if not isinstance(document, dict) or "openapi" not in document:
        raise CodegenError("The document is not OpenAPI: it has no `openapi` field.")
    if str(document["openapi"]).strip().partition(".")[0] != "3":
        raise CodegenError(
            f"The document is OpenAPI {document['openapi']!r}, and we read only 3.x."
        )
    if not mapping(document.get("paths")):
        raise CodegenError("The document has no paths.")
    for reference in _references(document):
        if not reference.startswith("#"):
            raise CodegenError(
                f"The document has a remote $ref, {reference!r}, which we do not follow. "
                "Bundle it into one file first."
            )
    return document


def dump(document: Json) -> str:
    """Write a document, always in the same layout so that its diffs stay readable."""
    return json.dumps(document, indent=2) + "\n"


def route_key(method: str, path: str) -> str:
    """Identify a route, ignoring placeholder names and a final slash: `GET /v1/jobs/{}`."""
    return f"{method.upper()} {PLACEHOLDER.sub('{}', path).rstrip('/') or '/'}"


def bare_path(path: str) -> str:
    """Drop a `?query` or `#label`. Documents add those to give one path several operations."""
    return "/" + re.split(r"[?#]", path)[0].removeprefix("/")


def with_full_paths(document: Json) -> Json:
    """If `/v1` is only in the server's URL, add it to each path, where the client expects it."""
    urls = [text_of(mapping(server).get("url")) for server in sequence(document.get("servers"))]
    paths = {path: item for path, item in document["paths"].items() if not path.startswith("x-")}
    in_server = any(url.rstrip("/").endswith("/v1") for url in urls)
    if not in_server or any(path.startswith("/v1/") for path in paths):
        return document
    return {**document, "paths": {f"/v1{path}": item for path, item in paths.items()}}


def operations(document: Json) -> Iterator[tuple[str, str, Json]]:
    """Yield each method, path and operation, with what it inherits from the path."""
    for path, entry in sorted(document["paths"].items()):
        if path.startswith("x-"):
            continue
        item = resolve(document, entry)
        if item is None:
            raise CodegenError(f"The path {path!r} is a $ref whose target is missing.")
        item = {**item, **mapping(entry)}
        for method, value in item.items():
            if method.lower() in METHODS:
                operation = resolve(document, value) or {}
                parameters = sequence(item.get("parameters")) + sequence(
                    operation.get("parameters")
                )
                servers = operation.get("servers") or item.get("servers")
                inherited = {"parameters": parameters, "servers": servers}
                yield method.upper(), path, operation | inherited


def lookup(document: Json, reference: str) -> Any:
    """Return what a local `$ref` points at, or `None`."""
    value: Any = document
    steps = unquote(reference).split("/")
    if steps[0] != "#":
        return None
    for step in steps[1:]:
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            value = mapping(value).get(step.replace("~1", "/").replace("~0", "~"))
    return value


def resolve(document: Json, value: Any) -> Json | None:
    """Follow `$ref`s to an object. Return `None` if a target is missing or they form a cycle."""
    seen = set()
    while isinstance(reference := mapping(value).get("$ref"), str):
        value = lookup(document, reference)
        if value is None or reference in seen:
            return None
        seen.add(reference)
    return mapping(value)


def mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def sequence(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def text_of(value: Any) -> str:
    return value.strip() if isinstance(value, str) else ""


def _references(value: Any, *, keys_are_names: bool = False) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _references(item)
    for key, item in mapping(value).items():
        if key == "$ref" and isinstance(item, str):
            yield item
        elif keys_are_names:
            yield from _references(item)
        elif key not in _DATA_KEYS and not key.startswith("x-"):
            yield from _references(item, keys_are_names=key in _NAMED_MAPS)
