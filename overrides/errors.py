"""
Everything the client raises:

* SumeError
  * InputError
    * AmbiguousRepeatError
  * SpendCapError
  * BudgetExceededError
  * LedgerError
  * APIConnectionError
  * APIError
    * BadRequestError
    * AuthenticationError
    * InsufficientFundsError
    * PermissionDeniedError
      * SpendLimitError
    * NotFoundError
    * ConflictError
      * IdempotencyConflictError
    * RateLimitError
      * QueueFullError
    * ServerError
    * UnexpectedReplyError
  * OutcomeUnknownError
    * ReplyLostError (also an APIConnectionError)
  * JobFailedError
  * WaitTimeoutError
  * TransferError
  * WebhookVerificationError
"""

import json
import reprlib
from collections.abc import Callable, Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any

#: How to restore the fields whose types JSON does not have.
_FROM_JSON: dict[str, Callable[[Any], object]] = {
    "estimate_usd": Decimal,
    "needed_usd": Decimal,
    "remaining_usd": Decimal,
    "resets_at": datetime.fromisoformat,
    "fields": tuple,
}

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel = 3
_BRIEF.maxstring = _BRIEF.maxother = 80


def shown(value: object) -> str:
    """Quote a caller's value for a message. Unlike `repr`, this is short and never fails."""
    try:
        return _BRIEF.repr(value)[:200]
    except ValueError:  # Python refuses to write a number of thousands of digits
        return f"<{type(value).__name__}, too large to show>"


class SumeError(RuntimeError):
    """The base of every error. LangGraph's default retry policy does not retry a `RuntimeError`."""

    #: Whether the same call may succeed later, with nobody acting.
    retryable: bool = False
    #: How many seconds to wait before that call, if it is known.
    retry_after: float | None = None

    def __init__(
        self,
        message: str,
        saved: Mapping[str, Any] | None = None,
        *,
        idempotency_key: str | None = None,
        job_id: str | None = None,
        retryable: bool | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.idempotency_key = idempotency_key
        self.job_id = job_id
        self.retryable = self.retryable if retryable is None else retryable
        self.retry_after = retry_after
        for name, value in (saved or {}).items():
            restore = _FROM_JSON.get(name)
            vars(self)[name] = restore(value) if restore and value is not None else value

    @property
    def args(self) -> tuple[Any, ...]:
        """
        The message, and the fields as plain JSON. `type(error)(*error.args)` makes the error
        again, which is how a task queue carries it.
        """
        return str(self), json.loads(json.dumps(vars(self), default=str, skipkeys=True))

    @args.setter
    def args(self, args: tuple[Any, ...]) -> None:  # some libraries reword an error this way
        BaseException.__init__(self, *args[:1])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self),), vars(self)


class InputError(SumeError, ValueError):
    """An argument or a setting cannot be used. Nothing was sent."""


class AmbiguousRepeatError(InputError):
    """The call may be a retry of an earlier one, or a new purchase. Nothing was sent."""

    #: What differs from the earlier call, such as `metadata` or `tags.tenant`.
    fields: tuple[str, ...] = ()


class SpendCapError(SumeError):
    """The cap is missing or invalid, or the price is over it or unknown. Nothing was bought."""

    #: Sume's estimate, if that is what was over the cap.
    estimate_usd: Decimal | None = None


class BudgetExceededError(SumeError):
    """A budget has no room for the call. Nothing was bought."""

    #: The name of the `Budget` that is full, or the business id.
    budget: str | None = None
    #: What the call would have reserved.
    needed_usd: Decimal | None = None
    #: What the budget has left.
    remaining_usd: Decimal | None = None
    #: When the budget's next period starts, or `None` if it never resets.
    resets_at: datetime | None = None


class LedgerError(SumeError):
    """The ledger cannot be read or written, so the call was not sent."""


class LedgerWarning(RuntimeWarning):
    """Sume accepted a call and the ledger could not record it. The receipt is valid."""


class APIConnectionError(SumeError, ConnectionError):
    """No reply came. LangGraph's default retry policy retries a `ConnectionError`."""

    retryable = True


class APIError(SumeError):
    """Sume or a proxy answered with an error. Only Sume's own errors have a `code`."""

    def __init__(
        self,
        message: str,
        saved: Mapping[str, Any] | None = None,
        *,
        status_code: int | None = None,
        code: str | None = None,
        request_id: str | None = None,
        details: dict[str, Any] | None = None,
        retryable: bool | None = None,
        retry_after: float | None = None,
        public_reason: str | None = None,
        idempotency_key: str | None = None,
        job_id: str | None = None,
    ) -> None:
        self.status_code = status_code
        self.code = code
        self.request_id = request_id
        self.details = details or {}
        self.public_reason = public_reason
        super().__init__(
            message,
            saved,
            idempotency_key=idempotency_key,
            job_id=job_id,
            retryable=retryable,
            retry_after=retry_after,
        )


class BadRequestError(APIError):
    """400, 413, 415 or 422: the request itself is wrong."""


class AuthenticationError(APIError):
    """401: the API key is not accepted."""


class InsufficientFundsError(APIError):
    """402: the balance does not cover the call."""


class PermissionDeniedError(APIError):
    """403: the API key may not do this."""


class SpendLimitError(PermissionDeniedError):
    """403: the API key has reached the spend limit that is set for it at Sume."""


class NotFoundError(APIError):
    """404 or 410."""


class ConflictError(APIError):
    """409: see `code`."""


class IdempotencyConflictError(ConflictError):
    """The key belongs to another request, whose job is `job_id`."""


class RateLimitError(APIError):
    """429."""

    retryable = True


class QueueFullError(RateLimitError):
    """The workspace's queue is full, or it runs as many jobs as it may."""


class ServerError(APIError):
    """5xx."""

    retryable = True


class UnexpectedReplyError(APIError):
    """The reply is a redirect, or is a 2xx reply that cannot be read."""


class OutcomeUnknownError(SumeError):
    """The call may have been bought. Its claim stays open, and its budget stays reserved."""


class ReplyLostError(OutcomeUnknownError, APIConnectionError):
    """The call may have been bought. Make the same call again to find out safely."""

    retryable = True


class JobFailedError(SumeError):
    """The job or run ended as failed or cancelled."""

    def __init__(
        self,
        message: str,
        saved: Mapping[str, Any] | None = None,
        *,
        status: str = "failed",
        code: str | None = None,
        reason: str | None = None,
        idempotency_key: str | None = None,
        job_id: str | None = None,
    ) -> None:
        self.status = status
        self.code = code
        self.reason = reason
        super().__init__(message, saved, idempotency_key=idempotency_key, job_id=job_id)


class WaitTimeoutError(SumeError):
    """The wait timed out. The job goes on and is still billed."""

    retryable = True


class TransferError(SumeError):
    """A file could not be uploaded or downloaded."""


class WebhookVerificationError(SumeError):
    """The webhook's signature is wrong or missing, or its timestamp is too old."""


# Tracebacks and pickles show the name that users import.
for _error in list(globals().values()):
    if isinstance(_error, type) and issubclass(_error, Exception):
        _error.__module__ = "sume_client"
