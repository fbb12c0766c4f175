"""The plain data of a receipt."""

from __future__ import annotations

import base64
import copy
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import httpx

from ..errors import InputError
from ..runtime.call import dig
from ..transport.failures import as_text, read_json
from ..transport.settings import tidy

VERSION = 1


@dataclass(kw_only=True)
class JobHandle:
    #: The job's or run's id. Empty only if Sume's reply named none; `raw` has that reply.
    id: str
    status_url: str | None = None
    idempotency_key: str | None = None
    #: This is a repeat, answered by Sume or by the ledger, and it cost nothing.
    idempotency_hit: bool = False
    #: Sume's reply, whole.
    raw: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def is_job(self) -> bool:
        """Whether the job routes know it. A run is known only to its `status_url`."""
        if self.status_url is None or dig(self.raw, "data", "job", "id") == self.id:
            return True
        return self.status_url.endswith(f"/v1/jobs/{self.id}/status")

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON, which `resume` takes in any process."""
        return {
            "version": VERSION,
            "id": self.id,
            "status_url": self.status_url,
            "idempotency_key": self.idempotency_key,
            "idempotency_hit": self.idempotency_hit,
            "raw": copy.deepcopy(self.raw),
        }


def read_success(response: httpx.Response) -> tuple[Any, str] | None:
    """Return a paid call's reply as JSON and as its text, unless it is cut short or a proxy's."""
    body = read_json(response.content)
    if body is not None or response.status_code == 204:
        return body, response.text
    content_type = response.headers.get("content-type", "")
    if not content_type or re.search("json|html|text/plain", content_type, re.IGNORECASE):
        return None
    # The goods themselves, such as audio. They were paid for, so the ledger keeps them too.
    body = {"content_type": content_type, "base64": base64.b64encode(response.content).decode()}
    return body, json.dumps(body)


def from_reply(reply: Any, key: str, *, repeat: bool = False) -> JobHandle:
    """Read a paid call's reply, of which no part is sure to be there."""
    raw = reply if isinstance(reply, dict) else {} if reply is None else {"data": reply}
    places = [dig(raw, "data", "job"), dig(raw, "data"), raw]
    ids = [dig(place, name) for place in places for name in ("id", "job_id")]
    # In a job's envelope this is the job's id. Elsewhere it is the request's.
    if not (request_id := as_text(dig(raw, "data", "request_id")) or "").startswith("req_"):
        ids.append(request_id)
    return JobHandle(
        id=next((str(found) for found in ids if as_text(found) or type(found) is int), ""),
        status_url=as_text(dig(raw, "data", "status_url")) or as_text(raw.get("status_url")),
        idempotency_key=key,
        idempotency_hit=repeat or any(dig(place, "idempotency_hit") is True for place in places),
        raw=raw,
    )


def from_saved(saved: str | Mapping[str, Any]) -> JobHandle:
    """Read a job's id, or what `to_dict` returned, as it is or as JSON text."""
    if isinstance(saved, str):
        given = tidy(saved)
        saved = read_json(given) if given.startswith("{") else {"id": given}
    if not isinstance(saved, Mapping) or not as_text(saved.get("id")):
        raise InputError("resume takes a job's id, or what receipt.to_dict() returned.")
    if saved.get("version", VERSION) not in range(1, VERSION + 1):
        raise InputError(
            f"The receipt has format {saved['version']!r}, and this release reads up to {VERSION}. "
            "Upgrade sume-typed-client."
        )
    return JobHandle(
        id=saved["id"],
        status_url=as_text(saved.get("status_url")),
        idempotency_key=as_text(saved.get("idempotency_key")),
        idempotency_hit=saved.get("idempotency_hit") is True,
        raw=saved["raw"] if isinstance(saved.get("raw"), dict) else {},
    )
