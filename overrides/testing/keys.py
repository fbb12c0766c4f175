"""What the fake remembers of each `Idempotency-Key`."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, replace

from .accounts import Caller
from .clock import Clock
from .jobs import Job
from .messages import Request
from .refusals import HttpError, invalid
from .runs import status_url
from .settings import Settings
from .views import links

_VALID = re.compile(r"[\x20-\x7e]{1,255}")

ScopedKey = tuple[str, ...]
"""The workspace, the scope (see `key_scope`) and the key."""


class StillInFlight(Exception):
    """The first request with this key has not been answered yet. Try again shortly."""


@dataclass(slots=True)
class _KeyRecord:
    fingerprint: bytes
    outcome: Job | HttpError
    since: float


class Keys:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._settings = settings
        self._clock = clock
        self._records: dict[ScopedKey, _KeyRecord] = {}
        self._in_flight: set[ScopedKey] = set()
        self._waiting: set[Request] = set()
        self._unanswered: dict[Request, ScopedKey] = {}

    def find_job(self, caller: Caller, request: Request) -> Job | None:
        """Return the job that this key already bought, if any. Raise if the key is refused."""
        scoped_key = self._scoped_key(caller, request)
        if scoped_key is None:
            return None
        record = self._records.get(scoped_key)
        if scoped_key in self._in_flight:
            code = self._settings.duplicate_in_flight
            if code == "wait":
                self._waiting.add(request)
                raise StillInFlight
            names_job = self._settings.conflict_names == "everything"
            if code == "idempotency_conflict" and names_job and record is not None:
                raise self._conflict(record.outcome, request)
            raise HttpError(code, "This key is still being processed.")
        if record is None or self._has_expired(record, request):
            return None
        if record.fingerprint != self._fingerprint(request):
            raise self._conflict(record.outcome, request)
        if isinstance(record.outcome, HttpError):
            raise replace(record.outcome)
        return record.outcome

    def remember(self, caller: Caller, request: Request, outcome: Job | HttpError) -> None:
        """Store the key's outcome. The key counts as in flight until `mark_answered`."""
        if (scoped_key := self._scoped_key(caller, request)) is not None:
            self._records[scoped_key] = _KeyRecord(
                self._fingerprint(request), outcome, self._clock.now()
            )
            self._in_flight.add(scoped_key)
            self._unanswered[request] = scoped_key

    def mark_answered(self, request: Request) -> None:
        self._waiting.discard(request)
        if (scoped_key := self._unanswered.pop(request, None)) is not None:
            self._in_flight.remove(scoped_key)

    def forget(self) -> None:
        self._records.clear()

    def _scoped_key(self, caller: Caller, request: Request) -> ScopedKey | None:
        key = request.idempotency_key
        if key is None:
            return None
        if not _VALID.fullmatch(key):
            raise invalid({"Idempotency-Key": "must be 1 to 255 printable ASCII characters"})
        scopes = {"workspace": "", "api_key": caller.api_key, "route": request.path}
        return caller.workspace.name, scopes[self._settings.key_scope], key

    def _has_expired(self, record: _KeyRecord, request: Request) -> bool:
        # The key does not expire for a duplicate that is waiting: it was recognised when it
        # arrived.
        lifetime = None if request in self._waiting else self._settings.key_lifetime_seconds
        if lifetime is not None and self._clock.now() - record.since >= lifetime:
            return True
        if isinstance(record.outcome, HttpError):
            return not self._settings.refusal_keeps_key
        return record.outcome.status == "failed" and not self._settings.failed_job_keeps_key

    def _conflict(self, first: Job | HttpError, request: Request) -> HttpError:
        refusal = HttpError("idempotency_conflict", "This key was used with another request.")
        names = self._settings.conflict_names
        if isinstance(first, HttpError) or names == "nothing" or (first.is_run and names == "jobs"):
            return refusal
        details = {"job_id": first.id, "job_type": first.type, "job_status": first.status}
        if first.is_run:
            details["status_url"] = status_url(first, request, self._settings)
        else:
            urls = links(first, request)
            details |= {name: urls[name] for name in ("status_url", "result_url")}
        return replace(refusal, details=details)

    def _fingerprint(self, request: Request) -> bytes:
        number = _by_value if self._settings.compare_numbers_by_value else float
        body = json.loads(request.body, parse_float=number)
        return hashlib.sha256(json.dumps([request.path, body], sort_keys=True).encode()).digest()


def _by_value(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
