"""The assumptions that `live` tests, and the result for each."""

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
    UnexpectedReplyError,
)
from ..output import explain

Status: TypeAlias = Literal["held", "failed", "untested"]

FREE = {
    "job_list": "The key can list jobs, and they are in data.jobs",
    "error_code": "An unknown job is a 404 with an error code",
    "balance": "/v1/open/balance gives the balance in millionths of a dollar",
    "catalog": "/v1/open/catalog prices a text-to-image model",
    "estimate": "/v1/open/estimate gives a price in millionths of a dollar",
}
PAID = {
    "receipt": "A first submit returns a job id and is not marked as a repeat",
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
#: Always reported as untested, so that a report with no failures does not seem to cover them.
NOT_TESTABLE = {
    "key_lifetime": "Sume remembers a key for key_retention",
    "refusals": "A request that is refused with an error code costs nothing",
    "runs": "An Agent Completion stays within its cap and can be polled",
    "uploads": "An uploaded file can be used in a request",
    "webhooks": "Webhooks are signed as verify_webhook expects",
}


class Findings(dict[str, tuple[Status, str]]):
    """The status of each assumption, and a sentence about what was observed."""

    def held(self, name: str) -> bool:
        return name in self and self[name][0] == "held"

    def record(self, name: str, held: bool, detail: str) -> None:
        self[name] = "held" if held else "failed", detail

    def skip(self, names: Iterable[str], why: str) -> None:
        for name in names:
            self.setdefault(name, ("untested", why))

    @contextmanager
    def testing(self, name: str) -> Iterator[None]:
        """If the block raises a `SumeError`, record it as the result for `name` and continue."""
        try:
            yield
        except OutcomeUnknownError as error:
            # The error's own advice is to resolve the claim, but this ledger is only in memory.
            lost = f"It may have been bought: look for {error.idempotency_key} in the dashboard."
            cause = error.__cause__ or error
            self[name] = (
                "failed" if _lacks_receipt(cause) else "untested",
                f"{lost} {explain(cause)}",
            )
        except SumeError as error:
            self[name] = "failed" if disproves_assumption(error) else "untested", explain(error)


def _lacks_receipt(error: BaseException) -> bool:
    """Whether Sume answered a submit with a success that is not a receipt."""
    return isinstance(error, UnexpectedReplyError) and 200 <= (error.status_code or 0) < 300


def disproves_assumption(error: SumeError) -> bool:
    """Whether the error shows how Sume works. A bad key or an outage shows nothing."""
    if isinstance(error, AuthenticationError | InsufficientFundsError | PermissionDeniedError):
        return False
    if isinstance(error, APIError):
        return not error.retryable and (error.status_code or 0) < 500
    return isinstance(error, TransferError)
