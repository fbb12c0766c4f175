"""Encodes a `Call` as the bytes to send. Equal calls give equal bytes, in every media type."""

import datetime
import enum
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import httpx
import rfc8785

from ..errors import InputError, shown
from .call import UNSET, Call, Operation

MAX_DEPTH = 64
MAX_BYTES = 16 * 2**20
#: How the media types of JSON end.
JSON_TYPES = ("/json", "+json")
PLACEHOLDER = re.compile(r"\{[^{}]*\}")

_SAFE_IN_PATH = "/:@!$&'()*+,;="
_CLIENT_HEADERS = {"authorization", "x-api-key", "idempotency-key", "host", "content-length"}
_TOO_LARGE = (
    f"The request is larger than {MAX_BYTES >> 20} MiB. Send media with `upload`, and pass its URL."
)


class Encoded(NamedTuple):
    """A request that is complete except for its host and API key."""

    operation: Operation
    path: str
    query: str
    headers: dict[str, str]
    content: bytes
    timeout: float | None

    @property
    def is_json(self) -> bool:
        return "json" in self.headers.get("Content-Type", "")


def encode(call: Call) -> Encoded:
    headers = _headers(call.headers) if call.headers else {}
    content = b""
    if (body := whole_body(call)) is not UNSET:
        content, headers["Content-Type"] = _content(body, call)
    query = _form(call.query) if call.query else ""
    return Encoded(call.operation, _path(call), query, headers, content, call.timeout)


def whole_body(call: Call) -> object:
    """Return the body with the fields of `extra_body` added or replaced. JSON is made plain."""
    is_json, body = call.media_type.endswith(JSON_TYPES), call.body
    if is_json and body is not UNSET:
        body = plain(body, body_of=call)
    if not call.extra_body:
        return body
    body = {} if body is UNSET else body
    if not isinstance(body, Mapping) or not isinstance(call.extra_body, Mapping):
        raise InputError("extra_body can be given only as a dict, and only if the body is a dict.")
    body = {**body, **call.extra_body}
    return plain(body) if is_json else body


def plain(given: Any, what: str = "body", body_of: Call | None = None) -> Any:
    """Return plain JSON, without the fields that are `UNSET`. No text is copied."""
    room = MAX_BYTES

    def copy(value: Any, path: tuple[str | int, ...]) -> Any:
        nonlocal room
        room -= len(value) if isinstance(value, str | list | tuple | dict) else 1
        if room < 0:
            raise InputError(_TOO_LARGE)
        if isinstance(value, enum.Enum) and value is not UNSET:
            return copy(value.value, path)
        if value is None or isinstance(value, str | int | float):
            return value
        if len(path) >= MAX_DEPTH:
            raise InputError(
                f"The request is nested more than {MAX_DEPTH} levels deep, or contains itself. "
                "Flatten it."
            )
        if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
            return {
                copy(name, path): copy(item, (*path, name))
                for name, item in value.items()
                if item is not UNSET and not (item is None and _leaves_out(body_of, (*path, name)))
            }
        if isinstance(value, list | tuple):
            return [copy(item, (*path, index)) for index, item in enumerate(value)]
        if isinstance(value, Decimal) and value.is_finite():
            # A whole number becomes an int, so that a very large one is refused and not rounded.
            whole = value == value.to_integral_value() and value.adjusted() < 30
            return int(value) if whole else float(value)
        if isinstance(value, datetime.date):
            return value.isoformat()
        if hasattr(value, "to_dict") and not hasattr(fields := value.to_dict(), "to_dict"):
            return copy(fields, path)
        if is_uuid(value):
            return str(value)
        place = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in path)
        raise InputError(
            f"{what}{place} holds a {type(value).__name__} that JSON cannot hold. Pass text, a "
            "finite number, a list or a dict. A dict's keys must be strings. For a file, pass the "
            "URL that `upload` returns."
        )

    return copy(given, ())


def _leaves_out(call: Call | None, path: tuple[str | int, ...]) -> bool:
    """Whether the field at `path` in the call's body is optional, and cannot be null."""
    if call is None or call.keep_nulls:
        return False
    table = _null_rules()
    # A rule says whether a field's null is sent, and which objects it holds, in place or by name.
    rules: list[Any] = [(True, ["bodies"])]
    for name in (str(call.operation), *(step for step in path if isinstance(step, str))):
        objects = (table[e] if isinstance(e, str) else e for _, held in rules for e in held)
        rules = [rule for each in objects if (rule := each.get(name, each.get("*")))]
    return bool(rules) and not any(sends_null for sends_null, _ in rules)


@functools.cache
def _null_rules() -> Any:
    import pkgutil  # slow to import, and needed only for a `None`

    return json.loads(pkgutil.get_data("sume_client", "_nulls.json") or b"")


def is_uuid(value: object) -> bool:
    import uuid  # slow to import, and seldom needed

    return isinstance(value, uuid.UUID)


def canonical(value: Any) -> bytes:
    """Return the canonical bytes of plain JSON."""
    try:
        content = rfc8785.dumps(value)
    except ValueError:
        raise InputError(
            "The request has no exact JSON form. Remove NaN, infinities and lone surrogates, and "
            "pass integers of 2**53 or more as text."
        ) from None
    if len(content) > MAX_BYTES:
        raise InputError(_TOO_LARGE)
    return content


@functools.lru_cache(maxsize=256)
def _literal_parts(template: str) -> tuple[str, ...]:
    return tuple(quote(part, _SAFE_IN_PATH) for part in PLACEHOLDER.split(template))


def _path(call: Call) -> str:
    path, *literals = _literal_parts(call.operation.path)
    for value, literal in zip(call.path, literals, strict=True):
        text = "" if value is None else _text(plain(value, "path")).strip()
        # Quoting leaves dots alone, and some proxies unquote a slash before they route.
        if not text or not {".", ".."}.isdisjoint(re.split(r"[/\\]", text)):
            raise InputError(
                f"{shown(value)} would change the route of {call.operation}. Pass an id from Sume."
            )
        path += quote(text, safe="") + literal
    return path


def _text(value: Any) -> str:
    encoded = canonical(value)  # raises InputError for NaN, lone surrogates and the like
    return value if isinstance(value, str) else encoded.decode()


def _pairs(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key in sorted(value):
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
        if name.lower() in _CLIENT_HEADERS:
            raise InputError(f"The client sets the {name} header itself. Leave it out.")
        headers[name] = _header_value(name, _text(joined(value, ",")).strip())
    return headers


def _header_value(name: str, text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        raise InputError(f"The {name} header can hold only printable ASCII. Encode its value.")
    return text


def _content(body: Any, call: Call) -> tuple[bytes, str]:
    if call.media_type.endswith(JSON_TYPES):
        return canonical(body), call.media_type
    if call.media_type == "application/x-www-form-urlencoded":
        return _form(body).encode(), call.media_type
    if call.media_type == "multipart/form-data" and isinstance(body, Mapping):
        objects = {name: each for name, each in body.items() if isinstance(each, Mapping)}
        return _multipart({**body, **plain(objects, body_of=call)})
    return _read(body), call.media_type


def _read(content: Any) -> bytes:
    if hasattr(content, "read"):
        content = _read_file(content)
    if isinstance(content, bytes | bytearray | memoryview):
        return bytes(content)
    return _text(plain(content)).encode()


def _read_file(file: Any) -> object:
    try:
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0)  # so that repeating a call with the same open file sends the same bytes
        content = file.read()
    except Exception as error:  # It is the caller's object, so it can raise anything.
        raise InputError(
            f"A file in the request cannot be read: {error!r}. Open it with open(path, 'rb')."
        ) from error
    if not isinstance(content, str | bytes | bytearray | memoryview):
        raise InputError(
            f"A file in the request gave {type(content).__name__} instead of bytes. Pass its "
            "bytes, or a file that is neither async nor non-blocking."
        )
    return content


def _multipart(fields: Mapping[Any, Any]) -> tuple[bytes, str]:
    parts = [
        (name, _part(item))
        for name, value in sorted({_text(plain(n)): each for n, each in fields.items()}.items())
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
    """Return the file name, content and media type of one part. A plain field has only content."""
    if isinstance(value, bytes | bytearray | memoryview) or hasattr(value, "read"):
        path = getattr(value, "name", None)
        # The name can also be a file descriptor, which would differ on each run.
        path = path if isinstance(path, str | bytes | os.PathLike) else "upload"
        value = (os.path.basename(os.fsdecode(path)), value)
    if not isinstance(value, tuple):
        return None, _read(value), None
    match (*value, None) if len(value) == 2 else value:
        case (str() | None as name, content, str() | None as media_type):
            # The type is never guessed from the name, because machines guess differently.
            media_type = _header_value("Content-Type", media_type or "application/octet-stream")
            return name and _text(name), _read(content), media_type
    raise InputError("Pass a file as its content, (name, content) or (name, content, media type).")


# Generated code applies these to a parameter whose OpenAPI style is not the default.


def joined(value: Any, separator: str) -> object:
    """Write a list or an object as one value: `a,b` or `name,a`."""
    if isinstance(value, Mapping):
        value = [part for pair in plain(value).items() if pair[1] is not None for part in pair]
    return separator.join(map(_text, plain(value))) if isinstance(value, list | tuple) else value


def spread(name: str, value: object) -> Mapping[str, Any]:
    """Write each field of an object as a parameter of its own."""
    return value if isinstance(value, Mapping) else {name: value}


def as_json(value: object) -> object:
    """Write a parameter whose value is a JSON text."""
    return value if value is UNSET or value is None else canonical(plain(value)).decode()


def cookies(values: Mapping[str, object]) -> object:
    """Write the `Cookie` header."""
    pairs = _pairs("", plain(values, "cookies"))
    return "; ".join(f"{name}={quote(text, safe=',')}" for name, text in pairs) or UNSET
