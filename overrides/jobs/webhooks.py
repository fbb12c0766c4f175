"""Webhook events, and the check that Sume sent them."""

import hmac
import re
import time
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeAlias

import pydantic

from ..errors import InputError, WebhookVerificationError
from ..runtime.public import public
from ..transport.settings import read_json, read_seconds, tidy
from .result import Artifact, read_artifacts

TIMESTAMP = "x-sume-webhook-timestamp"
SIGNATURE = "x-sume-webhook-signature"
#: An event has a few kilobytes. Anybody can post a body, so it is measured before it is copied.
MAX_BYTES = 16 * 2**20


@public()
class SupportsItems(Protocol):
    """A dict, or any web framework's headers."""

    def items(self) -> Iterable[tuple[Any, Any]]: ...


#: A request's headers, its WSGI environment, Django's `META`, or ASGI's list of pairs.
WebhookHeaders: TypeAlias = SupportsItems | Iterable[Sequence[Any]] | None


@public()
class WebhookEvent(pydantic.BaseModel):
    """A verified event. Sume may deliver it several times, so deduplicate on `job_id`."""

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
        """Set a field of an unexpected type to `None`. `body` still has the original value."""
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
    headers: WebhookHeaders,
    secret: str | Sequence[str],
    *,
    tolerance: float = 300,
    now: float | None = None,
) -> WebhookEvent:
    """
    Return the event, or raise `WebhookVerificationError`.

    `body` is the request's raw body. `headers` is a mapping, a list of pairs as in ASGI, or
    Django's `request.META`. `secret` may be a list while you rotate it. An event is refused if it
    was signed more than `tolerance` seconds before or after `now`, which is Unix time.
    """
    if not isinstance(body, bytes | bytearray | memoryview | str):
        raise InputError("Pass the request's raw body: parsed JSON is not what was signed.")
    if len(body) > MAX_BYTES:
        raise WebhookVerificationError("The body is larger than 16 MiB, so it is not Sume's event.")
    content = body.encode(errors="replace") if isinstance(body, str) else bytes(body)
    secrets = list(secret) if isinstance(secret, list | tuple) else [secret]
    if not secrets or not all(isinstance(each, str) and tidy(each) for each in secrets):
        raise InputError("The webhook secret is missing or blank. Pass Sume's secret as a string.")
    tolerance = read_seconds(tolerance, "tolerance", zero=True)

    received = _read_headers(headers)
    timestamp = ",".join(received[TIMESTAMP])
    offered = re.findall(r"sume-v1=([0-9a-f]{64})\b", ",".join(received[SIGNATURE]).lower())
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
            f"The event's timestamp differs from this machine's clock by {age:.0f} s, and the "
            f"tolerance is {tolerance:g} s. It is a replay, or the clock is wrong."
        )
    fields = read_json(content)
    return WebhookEvent.model_validate(
        {**(fields if isinstance(fields, dict) else {}), "body": content}
    )


def _read_headers(headers: WebhookHeaders) -> dict[str, set[str]]:
    """Return the values of the timestamp and signature headers."""
    found: dict[str, set[str]] = {TIMESTAMP: set(), SIGNATURE: set()}
    try:
        pairs: Any = headers.items() if headers and hasattr(headers, "items") else headers
        for name, value in pairs or ():
            # WSGI and Django turn x-sume-a into HTTP_X_SUME_A.
            header = _decoded(name).lower().replace("_", "-").removeprefix("http-")
            if header in found:
                values = value if isinstance(value, list | tuple) else [value]
                found[header].update(_decoded(each).strip() for each in values)
    except (TypeError, ValueError):
        raise InputError(
            "headers must be a mapping or a list of (name, value) pairs. Pass request.headers."
        ) from None
    return found


def _decoded(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)
