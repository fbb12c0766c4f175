"""Turns a failed send into an error with advice, and says whether it may have cost money."""

from __future__ import annotations

import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import httpx

from .. import errors
from ..runtime.call import Operation, dig
from .exchange import ReplyTooLargeError, SendStoppedError
from .settings import as_seconds, as_text, read_json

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
    "concurrency_limit_reached": errors.QueueFullError,
    "idempotency_conflict": errors.IdempotencyConflictError,
    "queue_full": errors.QueueFullError,
}
#: With a 502 or a 503, these codes mean that nothing was bought.
_NOTHING_BOUGHT = {
    "api_key_auth_unavailable",
    "database_busy",
    "deploy_draining",
    "overloaded",
    "provider_capacity_exceeded",
    "provider_not_configured",
    "provider_submission_failed",
    "replica_not_ready",
}
#: These pass by themselves, whatever their status is and even if the reply says otherwise.
_TEMPORARY = {"concurrency_limit_reached", "media_read_unavailable"}

_THEN_AGAIN = (
    "then make the same call again. If Sume still refuses, it has stored this refusal for the "
    "idempotency key: pass a new take= (in a graph, sume_take), or a new idempotency_key= if you "
    "chose the key."
)
_REMEDIES: dict[object, str] = {
    "media_unreadable": (
        "Check the media URLs. If one came from `upload`, call upload(..., refresh=True): that "
        "gives a new URL, so every call that uses the file is bought again."
    ),
    "open_key_route_not_allowed": "A dashboard key cannot use this route; use a developer key.",
    "job_not_completed": "Wait for the job first: sume.resume(id).wait().",
    errors.BadRequestError: "Correct the request.",
    errors.AuthenticationError: (
        "Check SUME_API_KEY. Keys for api.open.sume.com look the same and do not work here."
    ),
    errors.InsufficientFundsError: f"Top up the balance, {_THEN_AGAIN}",
    errors.SpendLimitError: f"Raise the key's limit or wait for it to reset, {_THEN_AGAIN}",
    errors.PermissionDeniedError: "Use an API key that has permission for this.",
    errors.NotFoundError: "Check the id or the model, and that it belongs to this workspace.",
    errors.IdempotencyConflictError: (
        "If you chose the key, it was first used for another request: repeat that one, or choose "
        "a new key. If not, this request may be in flight elsewhere: make the same call later."
    ),
    errors.ConflictError: "Look at the job's status before trying again.",
    errors.UnexpectedReplyError: "Check the base URL and any proxy; redirects are not followed.",
}


class SendFailure(NamedTuple):
    error: errors.SumeError
    #: Nothing can have been bought: the request never left this machine, or Sume itself refused it.
    had_no_effect: bool
    #: Sending the request again may help.
    retryable: bool
    retry_after: float | None = None


def _is_transient(error: Exception) -> bool:
    """Whether a transport's error comes from the network, so that a retry may help."""
    if isinstance(error, errors.SumeError) or _is_caused_by(error, ssl.SSLCertVerificationError):
        return False
    return isinstance(error, httpx.RequestError | OSError | SendStoppedError)


def _advice_for(error: Exception) -> str:
    """Say what the user can do about a transport's error."""
    if _is_caused_by(error, ssl.SSLCertVerificationError):
        return "If a proxy signs the certificate, set SSL_CERT_FILE to its CA certificate."
    if isinstance(error, httpx.ProxyError):
        return "Check HTTPS_PROXY, ALL_PROXY and NO_PROXY."
    if isinstance(error, httpx.TimeoutException):
        return "Check the network, or raise timeout=."
    if _is_transient(error):
        return "Check the network and any proxy."
    return "Check the transport= that the client was given, if any."


def _is_caused_by(error: BaseException | None, kind: type[Exception]) -> bool:
    for _ in range(10):  # a chain of causes can be a loop
        if error is None or isinstance(error, kind):
            break
        error = error.__cause__ or error.__context__
    return isinstance(error, kind)


def no_reply(operation: Operation, cause: Exception, *, may_have_sent: bool) -> SendFailure:
    """Describe an exception that was raised while a request was sent or its reply was read."""
    if isinstance(cause, errors.SumeError):
        return SendFailure(cause, had_no_effect=not may_have_sent, retryable=False)
    if isinstance(cause, ReplyTooLargeError):
        return unreadable(operation, cause.response, f"but {cause}", retryable=False)
    what, advice = "got no reply", _advice_for(cause)
    if not may_have_sent:
        what, advice = "could not connect", f"Check the base URL. {advice}"
    if isinstance(cause, SendStoppedError):
        what, advice = "was stopped", "Make the same call again."
    error = errors.APIConnectionError(
        f"{operation} {what} ({type(cause).__name__}: {cause}). {advice}",
        retryable=_is_transient(cause),
    )
    error.__cause__ = cause
    return SendFailure(error, had_no_effect=not may_have_sent, retryable=error.retryable)


def failed_transfer(
    what: str, problem: str, advice: str = "Try again later.", *, retryable: bool = True
) -> errors.TransferError:
    return errors.TransferError(
        f"{what} failed ({problem}). Transfers are free. {advice}", retryable=retryable
    )


@contextmanager
def transferring(what: str) -> Iterator[None]:
    """Report a transport's error. Its text is left out, as it may contain a presigned URL."""
    try:
        yield
    except errors.SumeError:
        raise
    except Exception as error:
        problem, retryable = type(error).__name__, _is_transient(error)
        failure = failed_transfer(what, problem, _advice_for(error), retryable=retryable)
        raise failure from (None if retryable else error)


def unreadable(
    operation: Operation,
    response: httpx.Response,
    problem: str = "with a body that cannot be read",
    *,
    retryable: bool = True,
) -> SendFailure:
    """Describe a success whose body is incomplete, or did not come from Sume."""
    error = errors.UnexpectedReplyError(
        f"{operation} answered {response.status_code} {problem}. "
        f"{_REMEDIES[errors.UnexpectedReplyError]}",
        status_code=response.status_code,
        request_id=response.headers.get("x-sume-request-id"),
        retryable=retryable,
    )
    return SendFailure(error, had_no_effect=False, retryable=retryable)


def error_reply(operation: Operation, response: httpx.Response, api_key: str) -> SendFailure:
    status = response.status_code
    content = response.content
    if len(api_key) >= 8:  # a shorter key is only a placeholder, and would match ordinary words
        content = content.replace(api_key.encode(), b"[API key]")
    body = dig(read_json(content), "error")
    code = as_text(dig(body, "code"))
    details = dig(body, "details") if isinstance(dig(body, "details"), dict) else {}
    retryable = dig(body, "retryable")
    if not isinstance(retryable, bool):
        retryable = (status in (408, 429) or status >= 500) and code != "provider_not_configured"
    kind = _BY_CODE.get(code) or _BY_STATUS.get(status) or _by_range(status)
    retryable = (retryable or code in _TEMPORARY) and kind is not errors.IdempotencyConflictError
    remedy = _REMEDIES.get(code) or _REMEDIES.get(kind)
    remedy = remedy or ("Try again later." if retryable else "Try another model, or ask Sume.")
    error = kind(
        f"{operation} answered {status} {_reason(code, body)} {remedy}",
        status_code=status,
        code=code,
        request_id=as_text(dig(body, "request_id")) or response.headers.get("x-sume-request-id"),
        details=details,
        # A job can take minutes, so the client does not resend for it. A later call succeeds.
        retryable=retryable or code == "job_not_completed",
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
        # Any other 409 may mean that an identical request is being bought right now.
        return code == "idempotency_conflict"
    if status in (502, 503):
        return code in _NOTHING_BOUGHT
    return code is not None and 400 <= status < 500


def _reason(code: str | None, body: Any) -> str:
    if code is None:
        return "without a Sume error code, so it may come from a proxy."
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
        date = parsedate_to_datetime(header)
        # An HTTP date is in UTC, also in the old format that names no time zone.
        return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
    except (ValueError, OverflowError):
        return as_seconds(dig(body, "retry_after_seconds"))
