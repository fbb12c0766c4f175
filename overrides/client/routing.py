"""Finds the route that `sume.request` means, and decides whether a call to it is paid."""

import functools
import re
from collections.abc import Mapping
from typing import Any, TypedDict
from urllib.parse import unquote

import httpx

from ..errors import InputError, SpendCapError, shown
from ..paid.prepare import read_cap
from ..runtime.call import CAP_FIELD, UNSET, Call, Operation, PaidOptions, Usd, dig
from ..runtime.encoding import PLACEHOLDER
from ..runtime.public import public
from ..runtime.resource import undeclared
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
    #: Whether the route costs money. By default a write does, unless it is known to be free.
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
    is_write = not is_read(method)
    operation = known or Operation(method, path, paid=is_write, may_be_free=is_write)
    # If we do not know the route, the same cap in the body tells us that Sume enforces it.
    may_have_field = not known or known.may_be_free or known.cap_in_body
    cap_in_json = dig(body, CAP_FIELD) if may_have_field and cap is not None else None
    if cap_in_json is not None and read_cap(cap_in_json) == read_cap(cap):
        body, operation = {**body, CAP_FIELD: UNSET}, operation._replace(cap_in_body=True)
    call = Call(
        operation,
        values,
        query=rest.pop("params", None),
        body=UNSET if body is None else body,
        timeout=rest.pop("timeout", None),
    )
    return paid_or_free(call, paid, cap, **rest)


def paid_or_free(
    call: Call, paid: bool | None, cap: Usd | None, *options: Any, **named_options: Any
) -> tuple[Call, PaidOptions | None]:
    """Apply the caller's `paid=`. Return the call, and its options if it is paid."""
    operation = call.operation
    given = PaidOptions(cap, *options, **named_options)  # type: ignore[arg-type]  # see `read_cap`
    if paid is False and operation.may_be_free:
        # A free call carries no key, so nothing makes a resend safe.
        operation = Operation(operation.method, operation.path)
    elif paid is False and operation.paid:
        raise SpendCapError(
            f"{operation} is paid, and paid=False cannot change that. Pass {CAP_FIELD}=."
        )
    elif paid is None and operation.may_be_free and cap is None:
        raise SpendCapError(
            f"{operation} may cost money. Pass {CAP_FIELD}=, the most it may cost, or paid=False "
            "if you know that it is free. Nothing was sent."
        )
    elif paid is not None and paid is not False:
        operation = operation._replace(paid=True)
    if not operation.paid and (cap is not None or any(given)):
        raise InputError(
            f"{operation} is treated as free, so it takes no cap, key, take or business id. "
            f"Leave them out, or {'leave out paid=False' if paid is False else 'pass paid=True'}."
        )
    return call._replace(operation=operation), given if operation.paid else None


def read_reply(response: httpx.Response) -> Any:
    """Return the JSON, or the bytes of a reply that is something else, or `None`."""
    if response.content and "content-type" not in response.headers:
        return response.json()
    return undeclared(response)


def _normalize(method: str, path: str) -> tuple[str, str]:
    """Undo case, escapes and extra slashes as a server might, so they cannot hide a paid route."""
    if not (isinstance(method, str) and isinstance(path, str)):
        raise InputError("Pass the method and the path as text, such as 'GET' and '/v1/jobs'.")
    method, plain = method.strip().upper(), unquote(path.strip())
    segments = [segment for segment in re.split(r"[/\\]", plain) if segment]
    if re.search(r"[?#;{}\x00-\x1f]|://", plain) or {".", ".."} & set(segments):
        raise InputError(
            f"{shown(path)} is not a plain path such as /v1/jobs. Pass a query as params=."
        )
    if not re.fullmatch(r"[A-Z]+", method):
        raise InputError(f"{shown(method)} is not an HTTP method. Pass one such as GET or POST.")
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
