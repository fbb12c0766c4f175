"""The plain data of a receipt."""

from __future__ import annotations

import base64
import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import httpx

from ..errors import InputError
from ..ledger.records import Claim
from ..runtime.call import UNSET, Operation, dig
from ..transport.failures import as_text, read_json
from ..transport.settings import tidy
from .result import Result

VERSION = 1


@dataclass(kw_only=True)
class JobHandle:
    #: The job's or run's id. Empty if the route answers with its result and makes no job.
    id: str
    #: Where Sume reports the status of the job or run.
    status_url: str | None = None
    #: The key that the call was sent with.
    idempotency_key: str | None = None
    #: The call was a repeat, so it cost nothing. Sume or the ledger answered it.
    idempotency_hit: bool = False
    #: Sume's whole reply.
    raw: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def is_job(self) -> bool:
        """Whether `/v1/jobs` knows it. A run can be read only through its `status_url`."""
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


def read_success(response: httpx.Response) -> Any:
    """Return the JSON to keep for a paid call's 2xx reply, or `UNSET` if it cannot be read."""
    body = read_json(response.content)
    if body is not None or response.status_code == 204:
        return body
    content_type = response.headers.get("content-type", "")
    if not content_type or re.search("json|html|text/plain", content_type, re.IGNORECASE):
        return UNSET  # cut short, or a proxy's page
    # The reply is the product itself, such as audio. It was paid for, so the ledger keeps it too.
    return {"content_type": content_type, "base64": base64.b64encode(response.content).decode()}


def is_receipt(operation: Operation, body: Any) -> bool:
    """Whether what `read_success` returned shows that Sume accepted the call."""
    if body is UNSET:
        return False
    if _read_id(body):
        return True
    if operation.makes_job:  # a media file cannot be a proxy's error page, so it counts too
        return bool(re.match("(?i)(audio|image|video)/", str(dig(body, "content_type"))))
    return not dig(body, "error") or dig(body, "data") is not None


def from_claim(claim: Claim) -> JobHandle:
    """Return the receipt that the ledger holds, as a repeat."""
    # Release 0.1.0 stored the reply's text unchanged, so it can start with a byte order mark.
    handle = from_reply(read_json(tidy(claim.reply or "")), claim.sent_key)
    handle.id, handle.idempotency_hit = claim.job_id or handle.id, True
    return handle


def from_reply(reply: Any, key: str) -> JobHandle:
    """Read a paid call's reply. Any part of it may be missing."""
    raw = reply if isinstance(reply, dict) else {} if reply is None else {"data": reply}
    return JobHandle(
        id=_read_id(raw),
        status_url=as_text(dig(raw, "data", "status_url")) or as_text(raw.get("status_url")),
        idempotency_key=key,
        idempotency_hit=any(place.get("idempotency_hit") is True for place in _places(raw)),
        raw=raw,
    )


def _places(reply: Any) -> list[dict[str, Any]]:
    places = dig(reply, "data", "job"), dig(reply, "data"), reply
    return [place for place in places if isinstance(place, dict)]


def _read_id(reply: Any) -> str:
    if dig(reply, "error") and dig(reply, "data") is None and "status" not in reply:
        return ""  # an error under the wrong status code; its id is not a job's
    for place in _places(reply):
        for found in place.get("id"), place.get("job_id"):
            if as_text(found) or type(found) is int:
                return str(found)
    # In a reply about a job, `request_id` is the job's id. In other replies it is the request's id.
    request_id = as_text(dig(reply, "data", "request_id")) or ""
    return "" if request_id.startswith("req_") else request_id


def from_saved(saved: str | Mapping[str, Any] | JobHandle | Result) -> JobHandle:
    """
    Read a job's id, a receipt, a result, what `to_dict` returned, or a dict with a run's `run_id`
    and `status_url` (the state of the key recipe in docs/migrating.md). JSON text works too.
    """
    if isinstance(saved, JobHandle | Result):
        saved = vars(saved)
    if isinstance(saved, str):
        given = tidy(saved)
        saved = read_json(given) if given.startswith("{") else {"id": given}
    if isinstance(saved, Mapping) and all(as_text(saved.get(n)) for n in ("run_id", "status_url")):
        saved = {"id": tidy(saved["run_id"]), "status_url": tidy(saved["status_url"])}
    if not isinstance(saved, Mapping) or not as_text(saved.get("id")):
        raise InputError(
            "resume takes a job's id, what receipt.to_dict() returned, or a dict with a run's "
            "run_id and status_url."
        )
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
