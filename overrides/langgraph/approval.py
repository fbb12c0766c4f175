"""
Asking a person before a dear call is bought.

LangGraph hands resume values out by position, so a bare yes can reach another call than the one
it was meant for. Here an answer counts only for the key that it names.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from langchain_core.messages import ToolCall
from langgraph.errors import GraphInterrupt
from langgraph.types import interrupt

from ..money import to_usd
from ..paid.pricing import Price, check_price
from ..session import Session
from ..transport.api import logger
from ..transport.flow import Flow, gather
from .branch import Branch
from .offer import Offer, Order
from .replies import Refusal, mendable

VERSION = 1

#: By key: yes, no, or `None` for an answer that was neither.
Answers: TypeAlias = dict[str, bool | None]

_HOW = "Resume with {key: True} for each call that may be bought, and {key: False} for the others."
#: The tools of a stock `ToolNode` run on threads, and `interrupt` is not safe across them.
_ASKING = threading.Lock()


def quote_if_new(offer: Offer, order: Order) -> Flow[Price | None]:
    """What has been bought, or may have been, needs neither a price nor an approval."""
    claim = yield from offer.session.use_ledger(lambda ledger: ledger.find(order.intent.key))
    if claim and claim.state != "refused":
        return None
    return (yield from check_price(offer.session, order.intent))


def needs_approval(offer: Offer, price: Price) -> bool:
    limit = offer.approve_above_micros
    return limit is not None and (price.micros > limit or price.basis == "unpriced")


def asking_session(offers: Mapping[str, Offer]) -> Session | None:
    """Return the session whose runners run `ask`, or `None` if no offer needs approvals."""
    asking = (offer for offer in offers.values() if offer.approve_above_micros is not None)
    return next((offer.session for offer in asking), None)


def ask(branch: Branch, offers: Mapping[str, Offer], calls: Sequence[ToolCall]) -> Flow[Answers]:
    """Give the answers for those of a step's calls that need one, from a single interrupt."""
    orders = []
    for call in calls:
        if (offer := offers.get(call["name"])) and offer.approve_above_micros is not None:
            with suppress(Refusal):  # the tool will say so itself
                orders.append((offer, offer.order(branch, call)))
    if not orders:
        return {}
    questions = yield from gather([_question(offer, order) for offer, order in orders])
    pending = [question for question in questions if question]
    keys = {order.intent.key for _, order in orders}
    answer = _resume_value(branch, pending, keys)
    answers = _read(answer, [question["key"] for question in pending], keys)
    return {**answers, **dict.fromkeys(keys & denied(branch), False)}


def denied(branch: Branch) -> set[str]:
    """The keys that got a no, which stands even if the call has since become too cheap to ask."""
    scratchpad = _scratchpad(branch)
    answers = [*_given(branch), scratchpad and scratchpad.get_null_resume(False)]
    return {key for answer in answers for key, value in _by_key(answer).items() if value is False}


def check(answer: bool | None) -> None:
    if answer is False:
        raise Refusal("The user did not approve it. Do not ask again unless they want it.")
    if answer is not True:
        raise Refusal(f"The approval was not a yes or no for this call's key. {_HOW}")


def _question(offer: Offer, order: Order) -> Flow[dict[str, Any] | None]:
    with suppress(Refusal), mendable():
        price = yield from quote_if_new(offer, order)
        if price and needs_approval(offer, price):
            return {
                "key": order.intent.key,
                "tool": offer.name,
                "arguments": order.arguments,
                "price_usd": None if price.basis == "unpriced" else str(to_usd(price.micros)),
                "basis": price.basis,
            }
    return None


def _resume_value(branch: Branch, pending: list[dict[str, Any]], keys: set[str]) -> object:
    question = {"type": "sume_approval", "version": VERSION, "calls": pending, "how": _HOW}
    with _ASKING:
        for given in _given(branch):
            if keys & _by_key(given).keys():
                # Use up its position, even with nothing left to ask, or another tool's
                # `interrupt` would take it for a yes of its own.
                with suppress(GraphInterrupt):
                    interrupt(question)
                return given
        return interrupt(question) if pending else None


def _given(branch: Branch) -> list[object]:
    """The resume values that this task has had. Without them, the question is only asked again."""
    return list(getattr(_scratchpad(branch), "resume", []))


def _scratchpad(branch: Branch) -> Any:
    return branch.config.get("configurable", {}).get("__pregel_scratchpad")


def _by_key(answer: object) -> dict[str, object]:
    return {str(k).strip(): v for k, v in answer.items()} if isinstance(answer, Mapping) else {}


def _read(answer: object, asked: list[str], keys: set[str]) -> Answers:
    said = _by_key(answer)
    # A call that is left out of a proper answer is a no.
    values = {key: said.get(key, False if keys & said.keys() else None) for key in asked}
    answers = {key: value if isinstance(value, bool) else None for key, value in values.items()}
    if None in answers.values():
        logger.warning("A call was not approved, for the answer is no yes or no by key. %s", _HOW)
    return answers
