"""
Asks a person before an expensive call is bought.

A host may match answers to questions by order, so a plain yes could reach the wrong call. An answer
counts only for the key that it names, and only up to the price that the question showed.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, TypeAlias

from ..errors import AmbiguousRepeatError
from ..ledger.documents import DocumentUpdate, check_version
from ..money import to_usd
from ..paid.pricing import find_price
from ..paid.rules import Action, Price, cap_error
from ..paid.submit import preview
from ..session import Session
from ..transport.api import logger
from ..transport.flow import Flow, gather
from .messages import NO_PRICE, Refusal, report_recoverable_errors, short_message
from .paid_tool import PaidTool
from .replays import Context, Take, step_of

#: The format version of the question, of an `Answer`, and of the prices stored in the ledger.
VERSION = 1
KIND = "approvals"

#: `{"version": 1, "max_micros": n}` is a yes up to that price, and `True` is a yes at any price.
#: `False` is a no, and `None` is an answer that was neither. Checkpoints store these.
Answer: TypeAlias = dict[str, int] | bool | None
#: By idempotency key.
Answers: TypeAlias = dict[str, Answer]
#: The price in micros that a question showed for each key, or `None` for an unpriced call.
_Shown: TypeAlias = dict[str, int | None]

UNCONFIRMED = "Its price could not be confirmed. Make the same call again."
_HOW = "Resume with {key: True} for each call that may be bought, and {key: False} for the others."


class Approver(Protocol):
    """Asks a person. The host pauses the task, and later runs it again from its start."""

    @property
    def task(self) -> str:
        """A name that stays the same each time the paused task runs."""

    def given_answers(self) -> list[object]:
        """Return every answer that the task has been given, oldest first."""

    def consume(self, count: int) -> None:
        """Mark `count` answers as used by us, so that no other question receives them."""

    def ask(self, question: dict[str, Any]) -> object:
        """Pause the task, or return an answer that is already waiting."""


class _PricedCall(NamedTuple):
    tool: PaidTool
    arguments: dict[str, Any]
    price: Price

    @property
    def limit(self) -> int | None:
        return None if self.price.basis == "unpriced" else self.price.micros


def price_if_new(take: Take) -> Flow[Price | None]:
    """Give `None` for what has been bought or may have been. That needs no price or approval."""
    if take.is_bought:
        return None
    decision = yield from preview(take.terms.session, take.intent)
    if decision.action is Action.REFUSE and decision.error and decision.price is None:
        raise decision.error
    price, found = decision.price, decision.found
    is_held = found and price and price.micros <= found.hold_micros
    return (
        None
        if price is None or is_held or decision.action is Action.LOOK
        else _checked(take, price)
    )


def checked_price(take: Take) -> Flow[Price]:
    """Give the price, or raise if it is unknown or over the cap."""
    return _checked(take, (yield from find_price(take.terms.session, take.intent)))


def _checked(take: Take, price: Price) -> Price:
    error = cap_error(take.intent, price)
    if error is None:
        return price
    logger.info("A tool call was refused. %s", error)
    if price.basis == "unpriced":
        raise Refusal(f"{NO_PRICE} {short_message(price.reason)}") from error
    raise error


def needs_approval(tool: PaidTool, price: Price) -> bool:
    threshold = tool.approve_above_micros
    return threshold is not None and not covers(_yes(threshold), price)


def covers(answer: Answer, price: Price) -> bool:
    """Whether `answer` is a yes for this price."""
    if isinstance(answer, dict):
        return price.basis != "unpriced" and price.micros <= answer["max_micros"]
    return answer is True


def was_denied(approver: Approver, key: str) -> bool:
    """Whether the person said no. That applies even if the call is now too cheap to ask about."""
    return any(_by_key(answer).get(key) is False for answer in approver.given_answers())


def refuse(answer: Answer) -> Refusal:
    """Return the refusal for an answer that does not cover the price."""
    if answer is False:
        return Refusal("The user did not approve it. Do not ask again unless they want it.")
    if answer is None:
        return Refusal(f"The approval was not a yes or no for this call's key. {_HOW}")
    return Refusal(UNCONFIRMED)


def ask(
    context: Context, approver: Approver, tools: Mapping[str, PaidTool], positions: Collection[int]
) -> Flow[Answers]:
    """Give the answers for the calls at `positions`, with one question for all that need it."""
    takes = yield from _takes(context, tools, positions)
    if not takes:
        return {}
    session = takes[0].terms.session
    keys = {key for take in takes for key in (*take.intent.keys, take.entry["wording"])}
    given = [answer for answer in approver.given_answers() if keys & _by_key(answer).keys()]
    prices = yield from gather([_try_price(take) for take in takes])
    calls = {
        take.key: _PricedCall(take.terms.tool, take.entry["arguments"], price)
        for take, price in zip(takes, prices, strict=True)
        if price
    }

    answers: Answers = {}
    questions: dict[str, _Shown] = {}
    approver.consume(len(given))
    if given and calls:
        found = yield from session.use_ledger(lambda ledger: ledger.get_documents(KIND, keys))
        for number, answer in enumerate(given):
            name = f"{approver.task}/{number}"
            # Release 0.1 stored no prices with a question, so apply its answer to the current
            # prices.
            questions[name] = _shown_prices(found, name) or _pending(calls, {})
            answers = _read(answer, calls, questions[name], keys) | answers
    if pending := _pending(calls, answers):
        yield from _save_prices(session, questions | {f"{approver.task}/{len(given)}": pending})
        answers = _read(approver.ask(_question(calls, pending)), calls, pending, keys) | answers
    if None in answers.values():
        logger.warning("A call was not approved: the answer had no yes or no for its key. %s", _HOW)
    return {key: _yes(call.tool.approve_above_micros) for key, call in calls.items()} | answers


def _takes(
    context: Context, tools: Mapping[str, PaidTool], positions: Collection[int]
) -> Flow[list[Take]]:
    """Give each call's take, except for calls that will be refused. Their tool explains why."""
    called = [tools[name] for p in positions if (name := context.calls[p].name) in tools]
    asking = [tool for tool in dict.fromkeys(called) if tool.approve_above_micros is not None]
    outcomes: dict[int, Take | Refusal] = {}
    for step in dict.fromkeys(step_of(context, tool, tools) for tool in asking):
        outcomes |= yield from step.preview()
    takes = (outcomes.get(position) for position in sorted(positions))
    return [take for take in takes if isinstance(take, Take) and take.terms.tool in asking]


def _try_price(take: Take) -> Flow[Price | None]:
    with suppress(Refusal, AmbiguousRepeatError), report_recoverable_errors():
        return (yield from price_if_new(take))
    return None


def _pending(calls: Mapping[str, _PricedCall], answers: Answers) -> _Shown:
    unanswered = {key: call for key, call in calls.items() if key not in answers}
    return {key: c.limit for key, c in unanswered.items() if needs_approval(c.tool, c.price)}


def _question(calls: Mapping[str, _PricedCall], pending: _Shown) -> dict[str, Any]:
    described = [
        {
            "key": key,
            "tool": calls[key].tool.name,
            "arguments": {**calls[key].arguments, **calls[key].tool.fixed},
            "price_usd": None if micros is None else str(to_usd(micros)),
            "basis": calls[key].price.basis,
        }
        for key, micros in pending.items()
    ]
    return {"type": "sume_approval", "version": VERSION, "calls": described, "how": _HOW}


def _read(
    answer: object, calls: Mapping[str, _PricedCall], shown: _Shown, keys: set[str]
) -> Answers:
    """Return what `answer` decides. A yes decides nothing if the price has risen since."""
    said = _by_key(answer)
    # If the answer names some of our keys, a call that it leaves out is denied.
    default = False if keys & said.keys() else None
    answers: Answers = {key: False for key in calls if said.get(key) is False}
    for key, micros in shown.items():
        value = said.get(key, default)
        if value is not True:
            answers[key] = False if value is False else None
        elif key in calls and covers(_yes(micros), calls[key].price):
            answers[key] = _yes(micros)
    return answers


def _yes(max_micros: int | None) -> Answer:
    return True if max_micros is None else {"version": VERSION, "max_micros": max_micros}


def _by_key(answer: object) -> dict[str, object]:
    return {str(k).strip(): v for k, v in answer.items()} if isinstance(answer, Mapping) else {}


def _save_prices(session: Session, questions: Mapping[str, _Shown]) -> Flow[None]:
    """Store the prices shown, because an answer has no price and a paused task keeps no state."""
    keys = list({key for shown in questions.values() for key in shown})

    def change(update: DocumentUpdate) -> None:
        for key in keys:
            prices = dict(_prices(update.found[key])) if key in update.found else {}
            for question in (name for name, shown in questions.items() if key in shown):
                # If a question is shown twice, the person may be answering either copy.
                both = (questions[question][key], prices.get(question))
                latest = prices[question] = min((p for p in both if p is not None), default=None)
            document = {"version": VERSION, "claim_keys": [key], "prices": prices, "latest": latest}
            update.written[key] = document

    return session.use_ledger(lambda ledger: ledger.update_documents(KIND, keys, change))


def _shown_prices(found: Mapping[str, Mapping[str, Any]], question: str) -> _Shown:
    exact = {key: _prices(d)[question] for key, d in found.items() if question in _prices(d)}
    # Editing the state of a paused thread gives its task a new name.
    return exact or {key: document["latest"] for key, document in found.items()}


def _prices(document: Mapping[str, Any]) -> dict[str, int | None]:
    """Return the prices that one key was shown with, by the name of the question."""
    check_version(document, VERSION, "an approval")
    prices: dict[str, int | None] = document["prices"]
    return prices
