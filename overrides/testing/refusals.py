"""Sume's error codes, and the replies that carry them."""

from __future__ import annotations

from dataclasses import dataclass

from .messages import JSON, Reply, json_reply

_CODES_BY_STATUS = {
    400: ["invalid_request", "bad_request", "unknown_parameter", "media_unreadable"],
    401: ["unauthorized"],
    402: ["insufficient_funds", "insufficient_credits"],
    403: ["insufficient_scope", "open_key_route_not_allowed", "api_key_spend_limit_exceeded"],
    404: ["not_found", "model_not_found"],
    409: [
        "idempotency_conflict",
        "idempotency_in_progress",  # Invented by the fake, for a duplicate that is still in flight.
        "job_not_completed",
        "job_failed",
        "job_canceled",
        "job_generation_already_started",
        "job_not_cancelable",
    ],
    410: ["draft_expired"],
    413: ["payload_too_large", "asset_too_large"],
    415: ["unsupported_media_type"],
    429: ["rate_limited", "queue_full", "concurrency_limit_reached"],
    500: ["internal_error"],
    502: ["provider_submission_failed"],
    503: [
        "provider_capacity_exceeded",
        "database_busy",
        "deploy_draining",
        "overloaded",
        "replica_not_ready",
        "api_key_auth_unavailable",
        "media_read_unavailable",  # Its real status is not known.
        "provider_not_configured",
    ],
}
_STATUS = {code: status for status, codes in _CODES_BY_STATUS.items() for code in codes}
_RETRYABLE = {
    "idempotency_in_progress",
    "job_not_completed",
    "rate_limited",
    "queue_full",
    "internal_error",
    "provider_capacity_exceeded",
    "database_busy",
    "deploy_draining",
    "overloaded",
    "concurrency_limit_reached",
    "replica_not_ready",
    "api_key_auth_unavailable",
    "media_read_unavailable",
}
# Category and next action. Only the values for 401 were recorded. The others are invented.
_ADVICE = {
    401: ("auth", "authenticate"),
    402: ("billing", "add_funds"),
    403: ("auth", "check_permissions"),
    429: ("capacity", "retry"),
}


@dataclass(eq=False)
class HttpError(Exception):
    """Raise this in the fake to answer with an error. `code` sets the defaults of other fields."""

    code: str
    message: str
    details: JSON | None = None
    status: int | None = None
    retryable: bool | None = None
    retry_after: float | None = None
    public_reason: str | None = None

    def __post_init__(self) -> None:
        if self.status is None and self.code not in _STATUS:
            raise ValueError(f"{self.code!r} is not a known Sume error code. Pass status= too.")

    @property
    def status_code(self) -> int:
        return self.status or _STATUS[self.code]

    def fields(self, request_id: str, retry_after: float = 0) -> JSON:
        retryable = self.code in _RETRYABLE if self.retryable is None else self.retryable
        if self.retry_after is not None:
            retry_after = self.retry_after
        default = ("request", "fix_request") if self.status_code < 500 else ("service", "retry")
        category, next_action = _ADVICE.get(self.status_code, default)
        error: JSON = {
            "code": self.code,
            "message": self.message,
            "request_id": request_id,
            "category": category,
            "stage": category,
            "retryable": retryable,
            "retry_after_seconds": retry_after if retryable else None,
            "public_reason": self.public_reason or self.code,
            "next_action": next_action,
        }
        if self.details is not None:
            error["details"] = self.details
        return error

    def reply(self, request_id: str, retry_after: float) -> Reply:
        error = self.fields(request_id, retry_after)
        reply = json_reply(self.status_code, {"error": error})
        if error["retryable"]:
            reply.headers["retry-after"] = f"{error['retry_after_seconds']:.12g}"
        return reply


def invalid(problems: dict[str, str], code: str = "invalid_request") -> HttpError:
    """A 400 that says what is wrong with each field."""
    errors = [
        {"path": name, "message": f"{name} {problem}.".lstrip(), "type": "custom"}
        for name, problem in problems.items()
    ]
    return HttpError(code, " ".join(error["message"] for error in errors), {"errors": errors})
