"""What the model is told. It is short, it says what to do next, and it never gives the cap away."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..errors import (
    APIError,
    BadRequestError,
    BudgetExceededError,
    JobFailedError,
    NotFoundError,
    SpendCapError,
    SumeError,
)
from ..jobs.result import Result
from ..transport.api import logger
from .records import Generation

#: Sume's ways to say that this model will not take this request, while another might.
_PROVIDER_REFUSALS = ("provider_submission_failed", "provider_not_configured")
_REPEAT = "You already had this one. For a new version, set another_take."


class Reply(NamedTuple):
    content: str
    record: Generation | None = None
    is_error: bool = False


class Refusal(Exception):
    """Nothing was bought, for a reason that the model can act on or pass on to the user."""


def refused(refusal: Refusal) -> Reply:
    return Reply(f"Nothing was bought. {refusal}", is_error=True)


@contextmanager
def mendable() -> Iterator[None]:
    """Turn the errors that a model can mend into a `Refusal`. All others stop the graph."""
    try:
        yield
    except SumeError as error:
        advice = _advice(error)
        if advice is None:
            raise
        logger.info("A tool call was refused. %s", error)
        raise Refusal(advice) from error


def _advice(error: SumeError) -> str | None:
    match error:
        case SpendCapError(__cause__=APIError(retryable=True)):
            return None  # an outage, which no other request would mend
        case SpendCapError(estimate_usd=None):
            cause = f" {brief(error.__cause__)}" if error.__cause__ else ""
            return f"Sume gives no price to check against the spend cap. Try another model.{cause}"
        case SpendCapError():
            return "Its price is over the spend cap. Ask for a cheaper model, or less output."
        case BudgetExceededError():
            return "The budget has no room for it. Ask for something cheaper, or tell the user."
        case APIError(public_reason="content_policy_rejected"):
            return "Sume refused the content (content_policy_rejected). Change the request."
        case BadRequestError() | NotFoundError():
            return brief(error)
        case APIError(retryable=False) if error.code in _PROVIDER_REFUSALS:
            return brief(error)
    return None


def brief(error: BaseException) -> str:
    return textwrap.shorten(str(error), 400, placeholder=" …")


def finished(record: Generation, result: Result, *, is_repeat: bool) -> Reply:
    files = [
        {"type": "poster" if file.is_poster else file.type, "url": file.url}
        for file in result.artifacts
    ]
    note = {"note": _REPEAT} if is_repeat else {}
    return Reply(_json(record, artifacts=files, **note), record)


def unfinished(record: Generation, *, is_repeat: bool) -> Reply:
    note = "It goes on and is paid for, so do not submit it again. Use sume_get_result with its id."
    return Reply(_json(record, note=f"{note} {_REPEAT}" if is_repeat else note), record)


def failed(record: Generation, error: JobFailedError) -> Reply:
    note = "Change the request, or set another_take to pay for another try."
    return Reply(_json(record, reason=error.reason, note=note), record, is_error=True)


def _json(record: Generation, **more: object) -> str:
    return json.dumps({"id": record["id"], "status": record["status"], **more}, ensure_ascii=False)
