"""
Idempotency keys. Their format is stored data: a change would buy every old call again.

    key    = prefix ":" digest
    digest = hex SHA-256 of RFC 8785 [1, method, path, query, business id, take], LF, the body

If Sume keeps replaying a refusal for a key, the call's next keys end in `.1`, `.2` and so on.
"""

from __future__ import annotations

import hashlib
import json
import re

from ..errors import InputError
from ..runtime.encoding import Encoded
from .records import Claim

VERSION = 1

_LATER_KEY = r"([\w.-]+:[0-9a-f]{64})\.\d+"  # compiled on first use, for a faster import
_UNREADABLE = re.compile(r"[^A-Za-z0-9._-]")
#: For a list of text, small integers and nulls, this is RFC 8785 JSON, and it is faster.
_compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def request_digest(request: Encoded, business_id: str | None, take: str) -> str:
    head = [VERSION, request.operation.method, request.path, request.query, business_id, take]
    digest = hashlib.sha256(f"{_compact_json(head)}\n".encode())
    digest.update(request.content)
    return digest.hexdigest()


def make_key(business_id: str | None, digest: str) -> str:
    prefix = _UNREADABLE.sub("_", business_id[:64]) if business_id else "sume"
    return f"{prefix}:{digest}"


def later_key(key: str, step: int) -> str:
    return f"{key}.{step}" if step else key


def first_key(key: str) -> str:
    later = re.fullmatch(_LATER_KEY, key)
    return later[1] if later else key


def read_own_key(given: object) -> str:
    key = given.strip() if isinstance(given, str) else ""
    if not re.fullmatch(r"[ -~]{1,255}", key):
        raise InputError(
            "idempotency_key must be 1 to 255 printable ASCII characters. Leave it out to have "
            "one made from the request."
        )
    return key


def has_own_key(claim: Claim) -> bool:
    """Whether the caller chose the key. Such a key does not identify the request."""
    return claim.key != make_key(claim.business_id, claim.digest)
