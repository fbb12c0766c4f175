"""Turns the method and path given to `sume.request` into the `Call` of a generated method."""

import functools
import re
from collections.abc import Mapping
from typing import Any, TypedDict
from urllib.parse import unquote

import httpx

from ..errors import InputError, SpendCapError
from ..paid.prepare import read_cap
from ..runtime.call import CAP_FIELD, UNSET, Call, Operation, PaidOptions, Usd, dig
from ..runtime.encoding import PLACEHOLDER
from ..runtime.public import public
from ..transport.api import is_read


@public()
class RequestOptions(TypedDict, total=False):
    """
    The keyword arguments of `sume.request`. Those with no comment work as they do on a generated
    method.
    """

    #: The request's body.
    json: object
    #: The query string.
    params: Mapping[str, object] | None
    #: Whether the route costs money. By default, a write to an unknown route does.
    paid: bool | None
    business_id: str | None
    take: int | str
    idempotency_key: str | None
    allow_unpriced: bool
    timeout: float | None


def route(
    method: str, path: str, cap: Usd | None, options: RequestOptions
) -> tuple[Call, PaidOptions | None]:
    """Return the call, and its options if it is paid."""
    if unknown := options.keys() - RequestOptions.__optional_keys__:
        raise TypeError(f"request() got an unexpected keyword argument {min(unknown)!r}")
    rest: dict[str, Any] = dict(options)
    body, paid = rest.pop("json", None), rest.pop("paid", None)
    method, path = _normalize(method, path)
    known, values = _find(method, path)
    operation = known or Operation(method, path, paid=not is_read(method))
    if paid is False and known and known.paid:
        raise SpendCapError(
            f"{known} is paid, and paid=False cannot change that. Pass {CAP_FIELD}=."
        )
    if paid is not None:
        operation = operation._replace(paid=paid is not False)
    # On an unknown route, a caller who also puts the cap in the body tells us that Sume enforces
    # it.
    may_have_field = operation.paid and (not known or known.cap_in_body)
    cap_in_json = dig(body, CAP_FIELD)
    if may_have_field and cap_in_json is not None and read_cap(cap_in_json) == read_cap(cap):
        body, operation = {**body, CAP_FIELD: UNSET}, operation._replace(cap_in_body=True)
    call = Call(
        operation,
        values,
        query=rest.pop("params", None),
        body=UNSET if body is None else body,
        timeout=rest.pop("timeout", None),
    )
    if operation.paid:
        return call, PaidOptions(cap, **rest)  # type: ignore[arg-type]  # `prepare` refuses None
    if cap is not None or any(rest.values()):
        raise InputError(
            f"{operation} is treated as free, so it takes no cap, key, take or business id. "
            "Leave them out, or pass paid=True."
        )
    return call, None


def read_reply(response: httpx.Response) -> Any:
    """Return the JSON, or the bytes of a reply that is something else, or `None`."""
    if "json" in response.headers.get("content-type", "json").lower() and response.content:
        return response.json()
    return response.content or None


def _normalize(method: str, path: str) -> tuple[str, str]:
    """Undo case, escapes and extra slashes as a server might, so they cannot hide a paid route."""
    method, plain = method.strip().upper(), unquote(path.strip())
    segments = [segment for segment in re.split(r"[/\\]", plain) if segment]
    if re.search(r"[?#;{}\x00-\x1f]|://", plain) or {".", ".."} & set(segments):
        raise InputError(f"{path!r} is not a plain path such as /v1/jobs. Pass a query as params=.")
    if not re.fullmatch(r"[A-Z]+", method):
        raise InputError(f"{method!r} is not an HTTP method. Pass one such as GET or POST.")
    return method, "/" + "/".join(segments)


def _find(method: str, path: str) -> tuple[Operation | None, list[str]]:
    for pattern, operation in _patterns(method, path.count("/")):
        if match := pattern.fullmatch(path):
            return operation, list(match.groups())
    return None, []


@functools.cache
def _patterns(method: str, length: int) -> list[tuple[re.Pattern[str], Operation]]:
    """Return the operations that could match. Literal path segments come before placeholders."""
    from sume_client._routes import ROUTES

    found = []
    for operation in sorted(ROUTES, key=lambda op: ["{" in part for part in op.path.split("/")]):
        template = operation.path.rstrip("/") or "/"
        if operation.method == method and template.count("/") == length:
            pattern = "([^/]+)".join(map(re.escape, PLACEHOLDER.split(template)))
            found.append((re.compile(pattern, re.IGNORECASE), operation))
    return found
