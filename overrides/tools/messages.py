"""Replies to the model. Each is short, says what to do next, and never shows a cap or budget."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from ..errors import (
    APIError,
    BadRequestError,
    BudgetExceededError,
    JobFailedError,
    NotFoundError,
    OutcomeUnknownError,
    SpendCapError,
    SumeError,
)
from ..jobs.result import Result
from ..transport.api import logger
from .records import PENDING, Generation

#: Error codes which mean that this model will not take the request, though another model might.
_PROVIDER_REFUSALS = ("provider_submission_failed", "provider_not_configured")

_MAX_QUESTIONS = 2

NO_PRICE = "Sume gives no price to check against the spend cap. Try another model."
GET_RESULT = "sume_get_result"
TAKEN = "That one was made for another task. Call the paid tool again."
ANSWERED = "Your other call got the earlier one. Only if the user wants one more, call again."
_REPEAT = "You already have this result. For a new version, set another_take."
_RUNNING = "It is running and paid for, so do not submit it again. Use sume_get_result with its id."
_FAILED = "Change the request, or set another_take to pay for another try."
_REUSED = (
    "This was already made for the same request, from the arguments in made_from, and was not "
    "bought again. If you need something different, call again."
)


class ToolReply(NamedTuple):
    content: str
    record: Generation | None = None
    is_error: bool = False


class Refusal(Exception):
    """Nothing was bought, for a reason that the model can act on or pass on to the user."""


class Question(Refusal):
    """An earlier purchase may answer the call, and only the model can tell. Its args are those."""


def question(purchases: Sequence[object], *, can_fetch: bool, asked: int) -> dict[str, Any]:
    """`asked` is the number of questions in a row that the model has left unanswered."""
    take = f"call {GET_RESULT} with its id" if can_fetch else "call its tool with its arguments"
    note = (
        f"Nothing was bought. Is one of these what the user wants now? If yes, {take}, which is "
        "free. If no, repeat your call with another_take set to true, which costs money."
    )
    if asked >= _MAX_QUESTIONS:
        note = "Nothing was bought. Ask the user whether they want one of these, or a new one."
    return {"already_bought": [*purchases], "note": note}


def read_question(text: str) -> list[dict[str, Any]]:
    """Return the purchases that a tool message shows. A wrapper may have added text around it."""
    start = text.find('{"already_bought": [{')
    with suppress(ValueError, TypeError, KeyError):  # Another tool may return something like it.
        found = json.JSONDecoder().raw_decode(text, start)[0] if start >= 0 else {}
        shown = found["already_bought"]
        return [p for p in shown if isinstance(p["id"], str) and {"tool", "arguments"} <= p.keys()]
    return []


@contextmanager
def report_recoverable_errors() -> Iterator[None]:
    """Turn the errors that a model can fix into a `Refusal`. All others stop the run."""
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
        case OutcomeUnknownError():
            return None  # A cap or a budget may have stopped only its resend.
        case SpendCapError(retryable=True):
            return None  # The estimate endpoint is down, so another request would fail too.
        case SpendCapError():
            return "Its price is unknown or over the spend cap. Ask for something cheaper."
        case BudgetExceededError():
            return "The budget has no room for it. Ask for something cheaper, or tell the user."
        case APIError(public_reason="content_policy_rejected"):
            return "Sume refused the content (content_policy_rejected). Change the request."
        case APIError(code="media_unreadable"):
            return "Sume cannot read a file (media_unreadable). Check the URLs, or ask for another."
        case BadRequestError() | NotFoundError():
            return short_message(error)
        case APIError(retryable=False) if error.code in _PROVIDER_REFUSALS:
            return short_message(error)
    return None


def short_message(error: object) -> str:
    return textwrap.shorten(str(error), 400, placeholder=" …")


def describe(
    record: Generation, history: Mapping[str, Any], outcome: Result | JobFailedError | None = None
) -> ToolReply:
    """
    Tell the model about a job, which has no `outcome` while it runs.

    `history` has `is_repeat` if the turn has received the job before, and `made_from` if the call
    got an earlier purchase. A parked graph stores it.
    """
    fields: dict[str, Any] = {"id": record["id"], "status": record["status"]}
    notes = [_REPEAT] if history.get("is_repeat") and record["status"] != PENDING else []
    if outcome is None:
        notes.insert(0, _RUNNING)
    elif isinstance(outcome, JobFailedError):
        fields["reason"], notes = outcome.reason, [_FAILED]
    else:
        fields["artifacts"] = [
            {"type": "poster" if file.is_poster else file.type, "url": file.url}
            for file in outcome.artifacts
        ]
    if history.get("made_from") is not None:
        fields["made_from"], notes = history["made_from"], [_REUSED, *notes]
    if notes:
        fields["note"] = " ".join(notes)
    return ToolReply(json.dumps(fields, ensure_ascii=False), record, "reason" in fields)
