"""The errors of a paid call that say what may have been bought, and what to do next."""

from __future__ import annotations

import shlex

from ..errors import (
    IdempotencyConflictError,
    OutcomeUnknownError,
    ReplyLostError,
    SumeError,
)
from ..ledger.records import Claim
from ..runtime.call import Operation


class _ConflictInDoubtError(IdempotencyConflictError, OutcomeUnknownError):
    """A 409 on retry. Our earlier attempt may have caused it and been charged."""


def key_conflict_error(claim: Claim) -> IdempotencyConflictError:
    return IdempotencyConflictError(
        f"The key {claim.key} was first used for another request to {claim.route}, so nothing was "
        "sent. Repeat that request, or use a new key.",
        status_code=409,
        code="idempotency_conflict",
        job_id=claim.job_id,
    )


def outcome_unknown_error(
    operation: Operation, claim: Claim, cause: SumeError, *, retryable: bool = False
) -> OutcomeUnknownError:
    message = (
        f"{operation} may have been bought, so its claim stays open and its budget stays reserved. "
        "Making the same call again is safe; a new take or key is not. If that does not help, "
        f"{how_to_resolve(claim)} The last error: "
    )
    if isinstance(cause, IdempotencyConflictError):  # without its advice to choose a new key
        return _ConflictInDoubtError(f"{message}409 {cause.code}.", **vars(cause))
    kind = ReplyLostError if retryable and operation.resendable else OutcomeUnknownError
    return kind(f"{message}{cause}", idempotency_key=claim.sent_key, job_id=cause.job_id)


def how_to_resolve(claim: Claim) -> str:
    command = f"sume-client ledger resolve {shlex.quote(claim.key)}"
    if claim.key.startswith("-"):  # it would be read as an option
        command = f"sume-client ledger resolve --key={shlex.quote(claim.key)}"
    return f"run `{command} --job JOB_ID` or `{command} --nothing-bought`."
