"""The plain data of a receipt."""

from __future__ import annotations

import base64
import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any

import httpx

from ..ledger.records import Claim
from ..runtime.call import Operation, dig
from ..transport.settings import as_text, read_json, tidy

#: The format of `Receipt.to_dict()` and `Result.to_dict()`. `resume` reads both.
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
        return {"version": VERSION, **asdict(self)}


def read_receipt(
    operation: Operation, response: httpx.Response, key: str
) -> tuple[JobHandle, str] | None:
    """Read a paid call's 2xx reply. Return it with the JSON text to store, if it is a receipt."""
    content = response.content
    if (body := read_json(content)) is not None or response.status_code == 204:
        # `read_json` goes by the bytes and not by the declared charset, so this must too.
        text = content.decode(json.detect_encoding(content), "replace")
    else:
        content_type = response.headers.get("content-type", "")
        if not content_type or re.search("json|html|text/plain", content_type, re.IGNORECASE):
            return None  # cut short, or a proxy's page
        # The reply is the product itself, such as audio. It was paid for, so the ledger keeps it.
        body = {"content_type": content_type, "base64": base64.b64encode(content).decode()}
        text = json.dumps(body)
    handle = from_reply(body, key)
    return (handle, text) if is_receipt(operation, handle) else None


def is_receipt(operation: Operation, handle: JobHandle) -> bool:
    """Whether a 2xx reply shows that Sume accepted the call."""
    if handle.id:
        return True
    if operation.makes_job:  # a media file cannot be a gateway's page, so it counts on any route
        return bool(re.match("(?i)(audio|image|video)/", str(handle.raw.get("content_type"))))
    return not handle.raw.get("error") or handle.raw.get("data") is not None


def from_claim(claim: Claim) -> JobHandle:
    """Return the receipt that the ledger holds, as a repeat."""
    # An older record has the reply's text unchanged, so it can start with a byte order mark.
    handle = from_reply(read_json(tidy(claim.reply or "")), claim.sent_key)
    handle.id, handle.idempotency_hit = claim.job_id or handle.id, True
    return handle


def from_reply(reply: Any, key: str) -> JobHandle:
    """Read a paid call's reply. Any part of it may be missing."""
    raw = reply if isinstance(reply, dict) else {} if reply is None else {"data": reply}
    data = raw.get("data")
    places = [place for place in (dig(data, "job"), data, raw) if isinstance(place, dict)]
    return JobHandle(
        id=_read_id(raw, places),
        status_url=as_text(dig(data, "status_url")) or as_text(raw.get("status_url")),
        idempotency_key=key,
        idempotency_hit=any(place.get("idempotency_hit") is True for place in places),
        raw=raw,
    )


def _read_id(reply: dict[str, Any], places: list[dict[str, Any]]) -> str:
    if reply.get("error") and reply.get("data") is None and "status" not in reply:
        return ""  # an error under the wrong status code; its id is not a job's
    for place in places:
        for found in place.get("id"), place.get("job_id"):
            if as_text(found) or type(found) is int:
                return str(found)
    # In a reply about a job, `request_id` is the job's id. In other replies it is the request's id.
    request_id = as_text(dig(reply, "data", "request_id")) or ""
    return "" if request_id.startswith("req_") else request_id
