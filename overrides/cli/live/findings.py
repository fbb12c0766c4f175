"""The assumptions, and what became of each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias

from ...errors import (
    APIError,
    AuthenticationError,
    InsufficientFundsError,
    OutcomeUnknownError,
    PermissionDeniedError,
    SumeError,
    TransferError,
)
from ..output import explain

Status: TypeAlias = Literal["held", "failed", "untested"]

FREE = {
    "job_list": "The key can list jobs, as data.jobs",
    "error_code": "An unknown job is a 404 with an error code",
    "balance": "/v1/open/balance gives the balance in micros",
    "catalog": "/v1/open/catalog prices a text-to-image model",
    "estimate": "/v1/open/estimate gives a price in micros",
}
PAID = {
    "receipt": "A submit gives a job id, not marked as a repeat",
    "key_in_list": "The job list shows the job with its key",
    "result": "Polling the job leads to an image",
    "download": "The image downloads without the API key",
    "cost": "The final cost is given, and is within the estimate",
    "replay": "The same key and body give the same job",
    "replay_flag": "That reply is marked idempotency_hit",
    "conflict": "The same key with another body is a 409 idempotency_conflict",
    "conflict_job": "That error names the first job",
    "one_job": "The three submits made one job",
}
#: Listed so that a clean report does not claim too much.
OUT_OF_REACH = {
    "key_lifetime": "Sume remembers a key for key_retention",
    "refusals": "A coded refusal costs nothing",
    "runs": "An Agent Completion keeps to its cap and can be followed",
    "uploads": "An uploaded file can be used in a request",
    "webhooks": "Webhooks are signed as verify_webhook expects",
}


class Findings(dict[str, tuple[Status, str]]):
    """The status of each assumption, and what was seen."""

    def held(self, name: str) -> bool:
        return name in self and self[name][0] == "held"

    def judge(self, name: str, held: bool, seen: str) -> None:
        self[name] = "held" if held else "failed", seen

    def skip(self, names: Iterable[str], why: str) -> None:
        for name in names:
            self.setdefault(name, ("untested", why))

    @contextmanager
    def testing(self, name: str) -> Iterator[None]:
        """Record an error as the finding, and go on."""
        try:
            yield
        except OutcomeUnknownError as error:  # whose advice is for a ledger that is kept
            lost = f"It may have been bought: look for {error.idempotency_key} in the dashboard."
            self[name] = "untested", f"{lost} {explain(error.__cause__ or error)}"
        except SumeError as error:
            self[name] = "failed" if is_evidence(error) else "untested", explain(error)


def is_evidence(error: SumeError) -> bool:
    """Whether it tells how Sume works, and not merely about the network, the key or the day."""
    if isinstance(error, AuthenticationError | InsufficientFundsError | PermissionDeniedError):
        return False
    if isinstance(error, APIError):
        return not error.retryable and (error.status_code or 0) < 500
    return isinstance(error, TransferError)
