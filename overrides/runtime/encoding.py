"""A `Call` as the bytes that go out. Equal calls give equal bytes, whatever the media type."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import httpx

from ..errors import InputError
from .call import UNSET, Call, Operation
from .canonical import canonical, plain

PLACEHOLDER = re.compile(r"\{[^{}]*\}")
_PATH_MARKS = "/:@!$&'()*+,;="
_OUR_HEADERS = {"authorization", "x-api-key", "idempotency-key", "host", "content-length"}


class Encoded(NamedTuple):
    """A request that lacks only its origin and credentials."""

    operation: Operation
    path: str
    query: str
    headers: dict[str, str]
    content: bytes
    timeout: float | None


def encode(call: Call) -> Encoded:
    headers = _headers(call.headers) if call.headers else {}
    content = b""
    if (body := whole_body(call)) is not UNSET:
        content, headers["Content-Type"] = _content(body, call.media_type)
    query = _form(call.query) if call.query else ""
    return Encoded(call.operation, _path(call), query, headers, content, call.timeout)


def whole_body(call: Call) -> object:
    """Return the body with `extra_body` laid over it."""
    if not call.extra_body:
        return call.body
    body = call.body.to_dict() if hasattr(call.body, "to_dict") else call.body
    if body is UNSET:
        body = {}
    if not isinstance(body, Mapping) or not isinstance(call.extra_body, Mapping):
        raise InputError("Fields can be added only as a dict, and only to a body that is one.")
    return {**body, **call.extra_body}


def _path(call: Call) -> str:
    literals = [quote(part, _PATH_MARKS) for part in PLACEHOLDER.split(call.operation.path)]
    path = literals[0]
    for value, literal in zip(call.path, literals[1:], strict=True):
        text = "" if value is None else _text(plain(value, "path")).strip()
        # Quoting leaves dots alone, and some proxies unquote a slash before they route.
        if not text or not {".", ".."}.isdisjoint(re.split(r"[/\\]", text)):
            raise InputError(
                f"{value!r} would change the route of {call.operation}. Pass the id that Sume gave."
            )
        path += quote(text, safe="") + literal
    return path


def _text(value: Any) -> str:
    encoded = canonical(value)  # also refuses what no part of a request can carry
    return value if isinstance(value, str) else encoded.decode()


def _pairs(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key in sorted(value, key=str):
            yield from _pairs(f"{name}[{key}]" if name else key, value[key])
    elif isinstance(value, list):
        for item in value:
            yield from _pairs(name, item)
    elif value is not None:
        yield name, _text(value)


def _form(fields: object) -> str:
    return urlencode(list(_pairs("", plain(fields, "query"))), quote_via=quote)


def _headers(given: Mapping[str, object]) -> dict[str, str]:
    headers = {}
    for name, value in plain(given, "headers").items():
        if value is None:
            continue
        if name.lower() in _OUR_HEADERS:
            raise InputError(f"The client sets the {name} header itself. Leave it out.")
        text = ",".join(map(_text, value if isinstance(value, list) else [value])).strip()
        if not (text.isascii() and text.isprintable()):
            raise InputError(f"The {name} header can hold only printable ASCII. Encode its value.")
        headers[name] = text
    return headers


def _content(body: Any, media_type: str) -> tuple[bytes, str]:
    essence = media_type.partition(";")[0].strip().lower()
    if essence.endswith(("/json", "+json")):
        return canonical(plain(body)), media_type
    if essence == "application/x-www-form-urlencoded" and not isinstance(body, str | bytes):
        return _form(body).encode(), media_type
    if essence == "multipart/form-data" and isinstance(body, Mapping):
        return _multipart(body)
    return _read(body), media_type


def _read(content: Any) -> bytes:
    if hasattr(content, "read"):
        if content.seekable():
            content.seek(0)  # or a repeat with the same open file would be another request
        content = content.read()
    return (
        bytes(content) if isinstance(content, bytes | bytearray) else _text(plain(content)).encode()
    )


def _multipart(fields: Mapping[str, Any]) -> tuple[bytes, str]:
    parts = [
        (name, _part(item))
        for name, value in sorted(fields.items())
        for item in (value if isinstance(value, list) else [value])
        if item is not UNSET and item is not None
    ]
    # A random boundary would give each repeat a new idempotency key.
    digest = hashlib.sha256()
    for _, (_, content, _) in parts:
        digest.update(content)
    media_type = f"multipart/form-data; boundary={digest.hexdigest()}"
    request = httpx.Request("POST", "/", files=parts, headers={"Content-Type": media_type})
    return request.read(), media_type


def _part(value: Any) -> tuple[str | None, bytes, str | None]:
    if isinstance(value, tuple):
        name, content, media_type = (*value, None)[:3]
    elif isinstance(value, bytes) or hasattr(value, "read"):
        name = os.path.basename(str(getattr(value, "name", "upload")))
        content, media_type = value, None
    else:
        return None, _read(value), None
    # Never guessed from the name, since machines guess differently.
    return name, _read(content), media_type or "application/octet-stream"
