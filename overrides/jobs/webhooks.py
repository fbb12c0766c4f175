"""Webhook events, and the proof that Sume sent them."""

import hmac
import re
import time
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import pydantic

from ..errors import InputError, WebhookVerificationError
from ..public import public
from ..transport.failures import read_json
from ..transport.settings import read_seconds, tidy
from .reading import read_artifacts
from .result import Artifact

TIMESTAMP = "x-sume-webhook-timestamp"
SIGNATURE = "x-sume-webhook-signature"


class Headers(Protocol):
    """A dict, or any framework's headers."""

    def items(self) -> Iterable[tuple[Any, Any]]: ...


@public()
class WebhookEvent(pydantic.BaseModel):
    """A verified event. Delivery repeats, so deduplicate on `job_id`."""

    model_config = pydantic.ConfigDict(extra="allow", frozen=True)

    #: `job.completed`, `job.failed`, `job.canceled`, or a type that is newer than this release.
    event: str | None = None
    job_id: str | None = None
    request_id: str | None = None
    #: `OK` or `ERROR`.
    status: str | None = None
    payload: dict[str, Any] | None = None
    error: dict[str, Any] | str | None = None
    #: The body as it was signed.
    body: bytes = pydantic.Field(b"", repr=False, exclude=True)

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _lenient(cls, value: object, validate: pydantic.ValidatorFunctionWrapHandler) -> object:
        """What Sume signed is not refused for its shape: `body` still has it all."""
        try:
            return validate(value)
        except pydantic.ValidationError:
            return None

    @property
    def artifacts(self) -> list[Artifact]:
        """Outputs first, then posters."""
        return read_artifacts({"result": self.payload}, is_job=True)


@public()
def verify_webhook(
    body: bytes | str,
    headers: Headers,
    secret: str | Sequence[str],
    *,
    tolerance: float = 300,
    now: float | None = None,
) -> WebhookEvent:
    """
    Return the event, or raise `WebhookVerificationError`.

    `body` is the request's raw body. `secret` may be a list while you rotate it. An event signed
    more than `tolerance` seconds from `now`, which is Unix time, is refused.
    """
    if not isinstance(body, bytes | bytearray | str):
        raise InputError("Pass the request's raw body: parsed JSON is not what was signed.")
    content = body.encode() if isinstance(body, str) else bytes(body)
    secrets = list(secret) if isinstance(secret, list | tuple) else [secret]
    if not secrets or not all(isinstance(each, str) and tidy(each) for each in secrets):
        raise InputError("The webhook secret is missing or blank. Pass the one from Sume.")
    tolerance = read_seconds(tolerance, "tolerance", zero=True)

    timestamp = _header(headers, TIMESTAMP)
    offered = re.findall(r"sume-v1=([0-9a-f]{64})\b", _header(headers, SIGNATURE).lower())
    if not offered or not re.fullmatch(r"[0-9]{1,15}", timestamp):
        raise WebhookVerificationError(
            f"The request lacks a valid {TIMESTAMP} or {SIGNATURE} header. Pass all its headers."
        )
    signed = f"{timestamp}.".encode() + content
    expected = [hmac.digest(tidy(str(each)).encode(), signed, "sha256").hex() for each in secrets]
    if not any(hmac.compare_digest(ours, theirs) for ours in expected for theirs in offered):
        raise WebhookVerificationError(
            "The signature does not match. Check the secret, and pass the body exactly as it came."
        )
    age = abs((time.time() if now is None else now) - int(timestamp))
    if not age <= tolerance:
        raise WebhookVerificationError(
            f"The event was signed {age:.0f} s from now, and the tolerance is {tolerance:g} s. "
            "It is a replay, or this machine's clock is wrong."
        )
    fields = read_json(content)
    return WebhookEvent.model_validate(
        {**(fields if isinstance(fields, dict) else {}), "body": content}
    )


def _header(headers: Headers, wanted: str) -> str:
    return ",".join(
        _decoded(value).strip()
        for name, value in headers.items()
        if _decoded(name).lower() == wanted
    )


def _decoded(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)
