"""
Gets an OpenAPI document from a URL or a file, parses it, and reads its parts.

Parsing has limits on size and depth. Reading a part does not fail on a mistake in the document.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar
from urllib.parse import unquote

import httpx
from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import CollectionNode

from codegen.errors import CodegenError, Unreachable

MAX_BYTES = 64 * 2**20


class Source(NamedTuple):
    content: bytes
    #: Where it came from, with no credentials and no local path, because this is committed.
    origin: str


def live_url() -> str:
    return os.environ.get("SUME_OPENAPI_URL", "").strip() or "https://api.sume.com/reference/json"


def read(location: str) -> Source:
    location = location.strip()
    if location.lower().startswith(("http://", "https://")):
        return _fetch(location)
    try:
        with Path(location).expanduser().open("rb") as file:
            return Source(_collect([file.read(MAX_BYTES + 1)]), "a local file")
    except OSError as error:
        raise CodegenError(f"Cannot read {location}: {error.strerror}.") from None


def _fetch(location: str) -> Source:
    try:
        url = httpx.URL(location)
    except httpx.InvalidURL as error:
        raise CodegenError(f"The document's URL is not valid: {error}.") from None
    origin = str(url.copy_with(userinfo=b"", query=None, fragment=None))
    timeout = httpx.Timeout(60, connect=10)
    try:
        with httpx.stream("GET", url, timeout=timeout, follow_redirects=True) as response:
            if not response.is_success:
                raise CodegenError(
                    f"{origin} answered {response.status_code}, not with a document."
                )
            return Source(_collect(response.iter_bytes()), origin)
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
        raise Unreachable(f"Cannot reach {origin}: {error}.") from None
    except httpx.HTTPError as error:
        raise CodegenError(f"The download from {origin} failed: {error}.") from None


def _collect(chunks: Iterable[bytes]) -> bytes:
    content = bytearray()
    for chunk in chunks:
        content += chunk
        if len(content) > MAX_BYTES:
            raise CodegenError(f"The document is larger than the limit of {MAX_BYTES >> 20} MB.")
    return bytes(content)


ModelT = TypeVar("ModelT", bound=BaseModel)

MAX_DEPTH = 128
#: YAML aliases let a few lines stand for billions of values.
MAX_VALUES = 3_000_000


def parse(content: bytes, what: str) -> Any:
    """Detect the format from the content, because suffixes and media types are unreliable."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise CodegenError(f"{what} is not UTF-8 text. Unpack it, or save it as UTF-8.") from None
    first = text.lstrip()[:1]
    if not first:
        raise CodegenError(f"{what} is empty.")
    if first == "<":
        raise CodegenError(f"{what} is an HTML or XML page, not JSON or YAML.")
    try:
        value = _json(text, what) if first in "{[" else _yaml(text, what)
        return _plain(value, depth=0)
    except RecursionError:
        raise CodegenError(f"{what} is nested more than {MAX_DEPTH} levels deep.") from None


def validate(model: type[ModelT], data: Any, what: str) -> ModelT:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        place = " > ".join(map(str, problem["loc"])) or "the top"
        raise CodegenError(f"{what} is wrong at {place}: {problem['msg']}.") from None


def _json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise CodegenError(f"{what} is not valid JSON, and may be truncated: {error}.") from None


class _Constructor(SafeConstructor):
    """Builds only the types that JSON has. For example, a date stays text."""


for _tag in ("timestamp", "binary", "value"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", SafeConstructor.construct_yaml_str)
_Constructor.add_constructor("tag:yaml.org,2002:set", SafeConstructor.construct_yaml_map)


def _yaml(text: str, what: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        node = yaml.compose(text)
        if _count(node, {}) > MAX_VALUES:
            raise CodegenError(f"{what} expands to more than the limit of {MAX_VALUES:,} values.")
        return node and yaml.constructor.construct_document(node)
    except MarkedYAMLError as error:
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise CodegenError(f"{what} is not valid YAML{place}: {error.problem}.") from None
    except (YAMLError, ValueError, TypeError) as error:
        raise CodegenError(f"{what} is not valid YAML: {' '.join(str(error).split())}.") from None


def _count(node: Any, counted: dict[int, int]) -> int:
    """Count the values that a node would expand to, without expanding it."""
    if id(node) not in counted:
        members = node.value if isinstance(node, CollectionNode) else ()
        pairs = (member if isinstance(member, tuple) else (member,) for member in members)
        counted[id(node)] = 1 + sum(_count(each, counted) for pair in pairs for each in pair)
    return counted[id(node)]


def _plain(value: Any, depth: int) -> Any:
    """Expand aliases and make every key a string, so that YAML gives just what JSON would."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        return {
            key if isinstance(key, str) else json.dumps(key): _plain(item, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    return value


Json: TypeAlias = dict[str, Any]

CAP_FIELD = "generation_spend_cap_usd"
METHODS = ("get", "post", "put", "patch", "delete", "head", "options", "trace", "query")
PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")


def load(content: bytes) -> Json:
    document = parse(content, "The document")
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
    return document


def dump(document: Json) -> str:
    """Write a document, always in the same layout so that its diffs stay readable."""
    return json.dumps(document, indent=2) + "\n"


def dump_table(table: Json, indent: str = "") -> str:
    """Write one entry to a line, so that a diff shows which entries changed."""
    lines = (f"{indent}  {json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def route_key(method: str, path: str) -> str:
    """Identify a route, ignoring placeholder names and a final slash: `GET /v1/jobs/{}`."""
    return f"{method.upper()} {PLACEHOLDER.sub('{}', path).rstrip('/') or '/'}"


def bare_path(path: str) -> str:
    """Drop a `?query` or `#label`. Documents add those to give one path several operations."""
    return "/" + re.split(r"[?#]", path)[0].removeprefix("/")


def is_json(media_type: str) -> bool:
    # `application/stream+json` is a stream of JSON values, despite its suffix.
    return media_type.endswith(("/json", "+json")) and not media_type.endswith("/stream+json")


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
    if not reference.startswith("#"):
        raise CodegenError(
            f"The document has a remote $ref, {reference!r}, which we do not follow. "
            "Bundle it into one file first."
        )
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
