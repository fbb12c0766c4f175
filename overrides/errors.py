"""
Everything the client raises:

* SumeError
  * InputError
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

from __future__ import annotations

from decimal import Decimal
from typing import Any


class SumeError(RuntimeError):
    """The base of every error. LangGraph's default retry policy leaves a `RuntimeError` alone."""

    def __init__(
        self, message: str, *, idempotency_key: str | None = None, job_id: str | None = None
    ) -> None:
        super().__init__(message)
        self.idempotency_key = idempotency_key
        self.job_id = job_id

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, self.__dict__


class InputError(SumeError, ValueError):
    """An argument or a setting cannot be used. Nothing was sent."""


class SpendCapError(SumeError):
    """The cap is missing or invalid, or the call is not shown to fit it. Nothing was bought."""

    #: Sume's estimate, if that is what was over the cap.
    estimate_usd: Decimal | None = None


class BudgetExceededError(SumeError):
    """The business id's budget has no room for the call. Nothing was bought."""


class LedgerError(SumeError):
    """The ledger cannot be read or written, so the call was not sent."""


class LedgerWarning(RuntimeWarning):
    """Sume accepted a call and the ledger could not record it. The receipt is good."""


class APIConnectionError(SumeError, ConnectionError):
    """No reply came. LangGraph's default retry policy retries a `ConnectionError`."""


class APIError(SumeError):
    """Sume, or a proxy before it, answered with an error. Only Sume's own have a `code`."""

    def __init__(
        self,
        message: str,
        *,
        status_code: int | None = None,
        code: str | None = None,
        request_id: str | None = None,
        details: dict[str, Any] | None = None,
        retryable: bool = False,
        retry_after: float | None = None,
        public_reason: str | None = None,
        idempotency_key: str | None = None,
        job_id: str | None = None,
    ) -> None:
        super().__init__(message, idempotency_key=idempotency_key, job_id=job_id)
        self.status_code = status_code
        self.code = code
        self.request_id = request_id
        self.details = details or {}
        self.retryable = retryable
        self.retry_after = retry_after
        self.public_reason = public_reason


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


class QueueFullError(RateLimitError):
    """429: the workspace's queue has no room."""


class ServerError(APIError):
    """5xx."""


class UnexpectedReplyError(APIError):
    """A redirect, or a success that cannot be read."""


class OutcomeUnknownError(SumeError):
    """The call may have been bought. Its claim stays open and keeps its budget."""


class ReplyLostError(OutcomeUnknownError, APIConnectionError):
    """The call may have been bought, and making the same call again is the safe way to learn."""


class JobFailedError(SumeError):
    """The job or run ended as failed or cancelled."""

    def __init__(
        self,
        message: str,
        *,
        status: str = "failed",
        code: str | None = None,
        reason: str | None = None,
        idempotency_key: str | None = None,
        job_id: str | None = None,
    ) -> None:
        super().__init__(message, idempotency_key=idempotency_key, job_id=job_id)
        self.status = status
        self.code = code
        self.reason = reason


class WaitTimeoutError(SumeError):
    """The wait ended first. The job goes on and is still billed."""


class TransferError(SumeError):
    """A file could not be uploaded or downloaded."""


class WebhookVerificationError(SumeError):
    """The request is not a fresh event signed with the secret."""
