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
from .refusals import Refusal, invalid
from .runs import status_url
from .settings import Settings
from .views import links

_VALID = re.compile(r"[\x20-\x7e]{1,255}")

Slot = tuple[str, ...]


class StillInFlight(Exception):
    """The key's first request has not been answered yet. Ask again in a moment."""


@dataclass(slots=True)
class _Memory:
    fingerprint: bytes
    outcome: Job | Refusal
    since: float


class Keys:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._settings = settings
        self._clock = clock
        self._memories: dict[Slot, _Memory] = {}
        self._in_flight: set[Slot] = set()
        self._unanswered: dict[Request, Slot] = {}

    def recall(self, caller: Caller, request: Request) -> Job | None:
        """The job that this request bought before. Raises what the key forbids."""
        slot = self._slot(caller, request)
        if slot is None:
            return None
        memory = self._memories.get(slot)
        if slot in self._in_flight:
            code = self._settings.duplicate_in_flight
            if code == "wait":
                raise StillInFlight
            names_job = self._settings.conflict_names == "everything"
            if code == "idempotency_conflict" and names_job and memory is not None:
                raise self._conflict(memory.outcome, request)
            raise Refusal(code, "This key is still being processed.")
        if memory is None or self._lapsed(memory):
            return None
        if memory.fingerprint != self._fingerprint(request):
            raise self._conflict(memory.outcome, request)
        if isinstance(memory.outcome, Refusal):
            raise replace(memory.outcome)
        return memory.outcome

    def remember(self, caller: Caller, request: Request, outcome: Job | Refusal) -> None:
        """Bind the key, which is in flight until `answered`."""
        if (slot := self._slot(caller, request)) is not None:
            self._memories[slot] = _Memory(self._fingerprint(request), outcome, self._clock.now())
            self._in_flight.add(slot)
            self._unanswered[request] = slot

    def answered(self, request: Request) -> None:
        if (slot := self._unanswered.pop(request, None)) is not None:
            self._in_flight.remove(slot)

    def forget(self) -> None:
        self._memories.clear()

    def _slot(self, caller: Caller, request: Request) -> Slot | None:
        key = request.idempotency_key
        if key is None:
            return None
        if not _VALID.fullmatch(key):
            raise invalid({"Idempotency-Key": "must be 1 to 255 printable ASCII characters"})
        scopes = {"workspace": "", "api_key": caller.api_key, "route": request.path}
        return caller.workspace.name, scopes[self._settings.key_scope], key

    def _lapsed(self, memory: _Memory) -> bool:
        lifetime = self._settings.key_lifetime_seconds
        if lifetime is not None and self._clock.now() - memory.since >= lifetime:
            return True
        if isinstance(memory.outcome, Refusal):
            return not self._settings.refusal_keeps_key
        return memory.outcome.status == "failed" and not self._settings.failed_job_keeps_key

    def _conflict(self, first: Job | Refusal, request: Request) -> Refusal:
        refusal = Refusal("idempotency_conflict", "This key was used with another request.")
        names = self._settings.conflict_names
        if isinstance(first, Refusal) or names == "nothing" or (first.is_run and names == "jobs"):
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
