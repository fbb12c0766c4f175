"""
Turns a call's arguments into request bytes and an idempotency key. It does no I/O.

    key    = prefix ":" digest
    digest = hex SHA-256 of RFC 8785 [1, method, path, query, business id, take], LF, the body

The hashed body leaves out what a retry may change: how the result is delivered, `metadata`, and the
signature of a presigned URL. Keys are stored, so a call must always find its earlier keys.
"""

import hashlib
import json
import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from ..errors import InputError, SpendCapError, shown
from ..ledger.budgets import Budget
from ..ledger.records import Claim, changed, make_key
from ..money import MAX_USD, to_micros
from ..runtime.call import CAP_FIELD, UNSET, Call, PaidOptions
from ..runtime.encoding import JSON_TYPES, Encoded, canonical, encode, whole_body
from ..session import Session
from ..transport.settings import read_name, read_seconds, tidy

KEY_VERSION = 1
#: The smallest safety margin, in seconds, that is left for a request to reach Sume.
MIN_MARGIN = 300.0

#: Their line endings, Unicode form and outer spaces are tidied before they are sent.
_TEXT_FIELDS = ("prompt", "instruction")
_NEVER_HASHED = {"wait_timeout_seconds", "webhook_url", "metadata"}
#: Other routes may use `mode` for something that changes the product, such as "pro".
_DELIVERY_MODES = ("async", "sync", "subscribe", "webhook")
#: For each kind of presigned URL: query parameters that identify it, and all that signing adds.
_SIGNATURES = (
    (  # S3 and Google Cloud Storage
        [{"x-amz-signature"}, {"x-goog-signature"}],
        "x-(amz|goog)-(algorithm|credential|date|expires|region-set|security-token|signature"
        "|signedheaders)",
    ),
    (  # their older form, and CloudFront
        [{"signature", signer} for signer in ("awsaccesskeyid", "googleaccessid", "key-pair-id")],
        "signature|expires|policy|hash-algorithm|awsaccesskeyid|googleaccessid|key-pair-id"
        "|x-amz-security-token",
    ),
    (  # Azure
        [{"sig", "sv"}],
        "sig|sv|st|se|sp|sr|si|ss|srt|spr|sip|sdd|skoid|sktid|skt|ske|sks|skv|saoid|suoid|scid",
    ),
)
#: For a list of text, small integers and nulls, this is RFC 8785 JSON, and it is faster.
_compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Form(NamedTuple):
    """One way in which a call is sent and stored."""

    request: Encoded
    #: The record that the ledger holds for it, before it has a price or a state.
    claim: Claim


class Forms(NamedTuple):
    """
    Every form under which a call may have been bought. Earlier releases sent and hashed the body as
    it was given, and `ignore_in_key` may have been turned on since the call was first made.
    """

    released: Form
    released_ignoring: Form
    not_ignoring: Form
    current: Form


class Intent(NamedTuple):
    """A paid call that is checked, encoded and has its key. It is bought at most once."""

    forms: Forms
    #: The body that is sent, for the estimate.
    body: object
    cap_micros: int
    allow_unpriced: bool
    budgets: tuple[Budget, ...]
    #: The client's `ignore_in_key`.
    ignored: frozenset[str]
    #: How many seconds after its first send a resend may still start.
    resend_window: float

    @property
    def request(self) -> Encoded:
        return self.forms.current.request

    @property
    def claim(self) -> Claim:
        return self.forms.current.claim

    @property
    def key(self) -> str:
        return self.claim.key

    @property
    def keys(self) -> list[str]:
        """Every key under which the ledger may hold it."""
        return list({form.claim.key: None for form in self.forms})


def prepare(session: Session, call: Call, options: PaidOptions) -> Intent:
    """Check everything that can be checked without I/O, and make the key."""
    cap_micros = read_cap(options.cap)
    business_id, take, own_key = _read_options(session, call, options)

    body = whole_body(call._replace(keep_nulls=True))
    fields = body if isinstance(body, Mapping) else {}
    if fields.get(CAP_FIELD, UNSET) is not UNSET:
        raise SpendCapError(f"Pass the cap as the argument {CAP_FIELD}=, and not inside the body.")
    cap = float(options.cap) if isinstance(options.cap, Decimal) else options.cap
    cap_field = {CAP_FIELD: cap} if call.operation.cap_in_body else {}

    def with_body(body: dict[str, Any]) -> Encoded:
        return request._replace(content=canonical(body | cap_field))

    def identify(hashed: Encoded) -> dict[str, Any]:
        digest = request_digest(hashed, business_id, take)
        key = own_key or make_key(business_id, digest)
        return {"key": key, "sent_key": key, "digest": digest}

    def with_key(hashed: dict[str, Any], details: dict[str, str] | None) -> Claim:
        return changed(claim, **identify(with_body(hashed)), details=details)

    given = body if isinstance(body, dict) and call.media_type.endswith(JSON_TYPES) else None
    if given is None:
        request = encode(call._replace(body=body, extra_body=cap_field))
    else:  # the body is plain already
        request = encode(call._replace(body=UNSET, extra_body=None))
        request.headers["Content-Type"] = call.media_type
        request = with_body(given)
    claim = Claim(
        **identify(request),
        route=f"{request.operation.method} {request.path}",
        business_id=business_id,
        take=take,
        fingerprint=session.api.fingerprint,
        model=fields["model"] if isinstance(fields.get("model"), str) else None,
        tags=dict(session.tags),
    )
    released, current = Form(request, claim), Form(request, changed(claim, details={}))
    forms = Forms(released, released, current, current)

    if given is not None:
        without_nulls: Any = whole_body(call) if b"null" in request.content else given
        body = without_nulls | _tidied_text(without_nulls)
        hashed, ignored = _hashed_fields(body), session.ignore_in_key
        if hashed != given or not ignored.isdisjoint(given):
            sent, kept = with_body(body), _without(hashed, ignored)
            forms = Forms(
                released,
                Form(request, with_key(_without(given, ignored), None)),
                Form(sent, with_key(hashed, _details(body, hashed))),
                Form(sent, with_key(kept, _details(body, kept))),
            )

    timeout = session.api.total_timeout(call.timeout)
    return Intent(
        forms,
        body,
        cap_micros,
        options.allow_unpriced,
        session.budgets,
        session.ignore_in_key,
        resend_window(session.key_retention, timeout),
    )


def request_digest(request: Encoded, business_id: str | None, take: str) -> str:
    head = [KEY_VERSION, request.operation.method, request.path, request.query, business_id, take]
    digest = hashlib.sha256(f"{_compact_json(head)}\n".encode())
    digest.update(request.content)
    return digest.hexdigest()


def resend_window(key_retention: float, request_timeout: float) -> float:
    """Return how long after the first send a resend may start: the retention minus a margin."""
    return key_retention - min(max(request_timeout, MIN_MARGIN), key_retention / 2)


def read_cap(cap: object) -> int:
    """Return the cap in micros, which are millionths of a dollar."""
    micros = to_micros(cap)
    if not micros or float(cap) == 0:  # type: ignore[arg-type]
        raise SpendCapError(
            f"A paid call needs {CAP_FIELD}=, the most it may cost: an int, float or Decimal "
            f"above 0 and up to {MAX_USD:,}, not {shown(cap)}. Nothing was sent."
        )
    return micros


def _read_options(
    session: Session, call: Call, options: PaidOptions
) -> tuple[str | None, str, str | None]:
    """Return the business id, the take and the caller's own key."""
    business_id = session.business_id
    if options.business_id is not None:
        business_id = read_name(options.business_id, "business_id")
    if business_id is None and session.ledger.budget_micros is not None:
        raise InputError("The client has a budget_usd, so a paid call needs a business_id=.")
    if not isinstance(options.allow_unpriced, bool):
        raise InputError(
            f"allow_unpriced must be True or False, not {shown(options.allow_unpriced)}."
        )
    if call.timeout is not None:
        read_seconds(call.timeout, "timeout")
    take, given_key = read_name(options.take, "take"), options.idempotency_key
    if given_key is None:
        return business_id, take, None
    if take != "0":
        raise InputError("A take cannot change your own idempotency_key. Pass one or the other.")
    own_key = given_key.strip() if isinstance(given_key, str) else ""
    if not re.fullmatch(r"[ -~]{1,255}", own_key):
        raise InputError(
            "idempotency_key must be 1 to 255 printable ASCII characters. Leave it out to have "
            "one made from the request."
        )
    return business_id, take, own_key


def _tidied_text(body: dict[str, Any]) -> dict[str, str]:
    return {
        name: unicodedata.normalize("NFC", tidy(text).replace("\r\n", "\n").replace("\r", "\n"))
        for name in _TEXT_FIELDS
        if isinstance(text := body.get(name), str)
    }


def _hashed_fields(body: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value if name in _TEXT_FIELDS else unsigned(value)
        for name, value in body.items()
        if name not in _NEVER_HASHED and not (name == "mode" and value in _DELIVERY_MODES)
    }


def unsigned(value: Any) -> Any:
    """Return plain JSON without the signature and expiry of any presigned URL in it."""
    if isinstance(value, dict):
        return {name: unsigned(item) for name, item in value.items()}
    if isinstance(value, list):
        return [unsigned(item) for item in value]
    if not (isinstance(value, str) and "?" in value):
        return value
    if not (url := re.fullmatch(r"(?i)(https?://[^\s?#]+)\?([^\s#]*)(#\S*)?", value)):
        return value
    parameters = [(pair.partition("=")[0].lower(), pair) for pair in url[2].split("&")]
    names = {name for name, _ in parameters}
    for marks, added in _SIGNATURES:
        if any(mark <= names for mark in marks):
            query = "&".join(pair for name, pair in parameters if not re.fullmatch(added, name))
            return url[1] + (query and f"?{query}") + (url[3] or "")
    return value


def _without(fields: dict[str, Any], names: frozenset[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _details(body: dict[str, Any], hashed: dict[str, Any]) -> dict[str, str]:
    """Hash each field that the key does not cover. The values may be secret, or large."""
    return {
        name: hashlib.sha256(canonical(value)).hexdigest()[:16]
        for name, value in body.items()
        if hashed.get(name, UNSET) != value
    }
