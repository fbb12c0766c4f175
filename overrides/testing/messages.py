"""Requests, replies and Sume's errors."""

import hashlib
import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal
from urllib.parse import parse_qsl

from httpx import Response

from ..runtime.public import public

JSON = dict[str, Any]
Kind = Literal["submit", "poll", "upload", "download", "other"]
_JSON_TYPE = "application/json; charset=utf-8"


@public("sume_client.testing")
@dataclass(slots=True, kw_only=True, eq=False)
class Request:
    """One request that reached the fake. Header names are in lower case."""

    method: str
    origin: str
    target: str = field(repr=False)
    path: str = field(init=False)
    query_string: str = field(init=False, repr=False)
    headers: dict[str, str] = field(repr=False)
    media_origin: str = field(repr=False)
    """The address of the media host for this caller."""
    body: bytes = field(default=b"", repr=False)
    """Empty for an upload. Only its `size_bytes` and `sha256` are kept."""
    size_bytes: int = field(default=0, repr=False)
    _digest: Any = field(default=None, repr=False)
    kind: Kind = "other"
    status: int | None = None
    """The status of the reply, if one was sent."""
    in_flight: bool = field(default=True, repr=False)

    def __post_init__(self) -> None:
        self.path, _, self.query_string = self.target.partition("?")
        self._digest = hashlib.sha256() if self.is_for_media_host else None

    def _receive(self, chunk: bytes) -> None:
        """Take the next part of the body. A whole upload is never in memory."""
        self.size_bytes += len(chunk)
        if self._digest is None:
            self.body += chunk
        else:
            self._digest.update(chunk)

    @property
    def sha256(self) -> str | None:
        return None if self._digest is None else str(self._digest.hexdigest())

    @property
    def url(self) -> str:
        return self.origin + self.target

    @property
    def host(self) -> str:
        """The host, with its port if the URL has one."""
        return self.origin.partition("://")[2]

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.query_string, keep_blank_values=True))

    @property
    def json(self) -> Any:
        return json.loads(self.body) if self.body else None

    @property
    def idempotency_key(self) -> str | None:
        return self.headers.get("idempotency-key")

    @property
    def api_key(self) -> str | None:
        """The key in either of the two headers that can carry one."""
        authorization = self.headers.get("authorization")
        if authorization is None:
            return self.headers.get("x-api-key")
        return authorization.rpartition(" ")[2]

    @property
    def is_for_media_host(self) -> bool:
        return self.origin == self.media_origin


def json_reply(status: int, document: object) -> Response:
    # httpx's own `json=` refuses text that is not valid Unicode, which a test may send.
    content = json.dumps(document, separators=(",", ":"))
    return Response(status, headers={"content-type": _JSON_TYPE}, content=content)


def data_reply(data: JSON, status: int = 200) -> Response:
    return json_reply(status, {"data": data})


def timestamp(moment: float | None) -> str | None:
    if moment is None:
        return None
    text = datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds")
    return text.replace("+00:00", "Z")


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
_RETRYABLE = {"idempotency_in_progress", "job_not_completed", "internal_error"}
_RETRYABLE |= {*_CODES_BY_STATUS[429], *_CODES_BY_STATUS[503]} - {"provider_not_configured"}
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
    status: int = 0
    retryable: bool | None = None
    retry_after: float | None = None

    def __post_init__(self) -> None:
        if not self.status and self.code not in _STATUS:
            raise ValueError(f"{self.code!r} is not a known Sume error code. Pass status= too.")
        self.status = self.status or _STATUS[self.code]
        if self.retryable is None:
            self.retryable = self.code in _RETRYABLE

    def fields(self, request_id: str, retry_after: float = 0) -> JSON:
        if self.retry_after is not None:
            retry_after = self.retry_after
        default = ("request", "fix_request") if self.status < 500 else ("service", "retry")
        category, next_action = _ADVICE.get(self.status, default)
        error: JSON = {
            "code": self.code,
            "message": self.message,
            "request_id": request_id,
            "category": category,
            "stage": category,
            "retryable": self.retryable,
            "retry_after_seconds": retry_after if self.retryable else None,
            "public_reason": "authentication_required"
            if self.code == "unauthorized"
            else self.code,
            "next_action": next_action,
        }
        if self.details is not None:
            error["details"] = self.details
        return error

    def reply(self, request_id: str, retry_after: float) -> Response:
        error = self.fields(request_id, retry_after)
        reply = json_reply(self.status, {"error": error})
        if self.retryable:
            reply.headers["retry-after"] = f"{error['retry_after_seconds']:.12g}"
        return reply


def invalid(problems: dict[str, str], code: str = "invalid_request") -> HttpError:
    """A 400 that says what is wrong with each field."""
    errors = [
        {"path": name, "message": f"{name} {problem}.".lstrip(), "type": "custom"}
        for name, problem in problems.items()
    ]
    return HttpError(code, " ".join(error["message"] for error in errors), {"errors": errors})
