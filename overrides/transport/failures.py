"""What went wrong with a send, what to do about it, and whether it can have cost anything."""

from __future__ import annotations

import json
import math
import time
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import httpx

from .. import errors
from ..runtime.call import Operation, dig

_BY_STATUS: dict[int, type[errors.APIError]] = {
    400: errors.BadRequestError,
    401: errors.AuthenticationError,
    402: errors.InsufficientFundsError,
    403: errors.PermissionDeniedError,
    404: errors.NotFoundError,
    409: errors.ConflictError,
    410: errors.NotFoundError,
    413: errors.BadRequestError,
    415: errors.BadRequestError,
    422: errors.BadRequestError,
    429: errors.RateLimitError,
}
_BY_CODE: dict[str | None, type[errors.APIError]] = {
    "api_key_spend_limit_exceeded": errors.SpendLimitError,
    "idempotency_conflict": errors.IdempotencyConflictError,
    "queue_full": errors.QueueFullError,
}
#: The 502s and 503s by which Sume says that nothing was bought.
_NOTHING_BOUGHT = {
    "database_busy",
    "deploy_draining",
    "overloaded",
    "provider_capacity_exceeded",
    "provider_not_configured",
    "provider_submission_failed",
}
#: These are raised before the first byte of a request is written.
_NEVER_SENT = (
    httpx.ConnectError,
    httpx.ConnectTimeout,
    httpx.PoolTimeout,
    httpx.ProxyError,
    httpx.UnsupportedProtocol,
)

_THEN_AGAIN = (
    "then make the same call again. If Sume still refuses, it holds this refusal against the "
    "key: pass a new take= (in a graph, sume_take), or a new idempotency_key= if you chose it."
)
_REMEDIES: dict[object, str] = {
    "media_unreadable": (
        "Check the media URLs. If one came from `upload`, call upload(..., refresh=True): the new "
        "URL makes new requests, so every call that uses the file is bought again."
    ),
    "open_key_route_not_allowed": "A dashboard key cannot use this route; use a developer key.",
    "job_not_completed": "Wait for the job first: sume.resume(id).wait().",
    errors.BadRequestError: "Correct the request.",
    errors.AuthenticationError: (
        "Check SUME_API_KEY. Keys for api.open.sume.com look the same and do not work here."
    ),
    errors.InsufficientFundsError: f"Top up the balance, {_THEN_AGAIN}",
    errors.SpendLimitError: f"Raise the key's limit or wait for it to reset, {_THEN_AGAIN}",
    errors.PermissionDeniedError: "Use a key that may do this.",
    errors.NotFoundError: "Check the id or the model, and that it is this workspace's.",
    errors.IdempotencyConflictError: (
        "If you chose the key, it was first used for another request: repeat that one, or choose "
        "a new key. If not, this request may be in flight elsewhere: make the same call later."
    ),
    errors.ConflictError: "Look at the job's status before trying again.",
    errors.UnexpectedReplyError: "Check the base URL and any proxy; redirects are not followed.",
}


class SendFailure(NamedTuple):
    error: errors.APIError | errors.APIConnectionError
    #: The send certainly had no effect: it never connected, or Sume itself refused it.
    had_no_effect: bool
    #: Sending it again may help.
    retryable: bool
    retry_after: float | None = None


def read_json(content: bytes | str) -> Any:
    """Return the JSON in `content`, or `None`."""
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return None


def as_text(value: object) -> str | None:
    return value if isinstance(value, str) and value else None


def as_seconds(value: Any) -> float | None:
    """Read a hint of Sume's, which may be a number, its text or nonsense."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number < math.inf else None


def no_reply(operation: Operation, cause: httpx.RequestError) -> SendFailure:
    never_sent = isinstance(cause, _NEVER_SENT)
    what = "could not connect" if never_sent else "got no reply"
    error = errors.APIConnectionError(
        f"{operation} {what} ({type(cause).__name__}: {cause}). Check the network and the base URL."
    )
    error.__cause__ = cause
    return SendFailure(error, had_no_effect=never_sent, retryable=True)


def unreadable(operation: Operation, response: httpx.Response) -> SendFailure:
    """A success that was cut short, or that came from something other than Sume."""
    error = errors.UnexpectedReplyError(
        f"{operation} answered {response.status_code} with a body that cannot be read. "
        f"{_REMEDIES[errors.UnexpectedReplyError]}",
        status_code=response.status_code,
        request_id=response.headers.get("x-sume-request-id"),
        retryable=True,
    )
    return SendFailure(error, had_no_effect=False, retryable=True)


def error_reply(operation: Operation, response: httpx.Response, api_key: str) -> SendFailure:
    status = response.status_code
    content = response.content
    if len(api_key) >= 8:  # a shorter stand-in is no secret, and would match ordinary words
        content = content.replace(api_key.encode(), b"[API key]")
    body = dig(read_json(content), "error")
    code = as_text(dig(body, "code"))
    details = dig(body, "details") if isinstance(dig(body, "details"), dict) else {}
    retryable = dig(body, "retryable")
    if not isinstance(retryable, bool):
        retryable = status in (408, 429) or status >= 500
    kind = _BY_CODE.get(code) or _BY_STATUS.get(status) or _by_range(status)
    retryable = retryable and kind is not errors.IdempotencyConflictError
    remedy = _REMEDIES.get(code) or _REMEDIES.get(kind)
    remedy = remedy or ("Try again later." if retryable else "Try another model, or ask Sume.")
    error = kind(
        f"{operation} answered {status} {_reason(code, body)} {remedy}",
        status_code=status,
        code=code,
        request_id=as_text(dig(body, "request_id")) or response.headers.get("x-sume-request-id"),
        details=details,
        retryable=retryable,
        retry_after=_retry_after(response, body),
        public_reason=as_text(dig(body, "public_reason")),
        job_id=as_text(details.get("job_id")) or as_text(dig(details, "job", "id")),
    )
    return SendFailure(error, _is_refusal(operation, status, code), retryable, error.retry_after)


def _by_range(status: int) -> type[errors.APIError]:
    if status >= 500:
        return errors.ServerError
    return errors.APIError if status >= 400 else errors.UnexpectedReplyError


def _is_refusal(operation: Operation, status: int, code: str | None) -> bool:
    if status == 409 and operation.paid:
        # Any other 409 may mean that a twin of this request is being bought right now.
        return code == "idempotency_conflict"
    if status in (502, 503):
        return code in _NOTHING_BOUGHT
    return code is not None and 400 <= status < 500


def _reason(code: str | None, body: Any) -> str:
    if code is None:
        return "without an error of Sume's, perhaps from a proxy."
    reasons = [as_text(dig(body, "message")) or "no reason given"]
    fields = dig(body, "details", "errors")
    for field in fields[:5] if isinstance(fields, list) else ():
        reasons.append(f"{dig(field, 'path') or 'body'}: {dig(field, 'message')}")
    return f"{code}: {'; '.join(reason.rstrip('.') for reason in reasons)}."


def _retry_after(response: httpx.Response, body: Any) -> float | None:
    header = response.headers.get("retry-after", "")
    if (delay := as_seconds(header)) is not None:
        return delay
    try:
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    except ValueError:
        return as_seconds(dig(body, "retry_after_seconds"))
