"""
Asks a person before an expensive call is bought.

A host matches answers to questions by order, so a plain yes could reach the wrong call. The ledger
therefore keeps what each question showed, and an answer counts only for those calls and prices.
A host may show only one of several questions, so an answer that names no key counts only for the
question that was really shown.
An answer that cannot be read decides nothing, so the question is asked again.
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
from ..runtime.call import dig
from ..session import Session
from ..transport.api import logger
from ..transport.flow import Flow, block, gather
from .messages import NO_PRICE, Refusal, report_recoverable_errors, short_message
from .paid_tool import PaidTool
from .replays import Context, Take, step_of
from .schema import is_application_only_field

#: The format version of the question, of an `Answer`, and of what the ledger stores.
VERSION = 1
#: Under a key: the prices that it was shown with. Under a question's name: the keys that it listed.
#: Under "answer" and an answer's name: the question that the person was looking at.
KIND = "approvals"

#: `{"version": 1, "max_micros": n}` is a yes up to that price, and `True` is a yes at any price.
#: Anything else is a no, and text is the person's reason for it. Checkpoints store these.
Answer: TypeAlias = dict[str, int] | bool | str
#: By idempotency key.
Answers: TypeAlias = dict[str, Answer]
#: The price in micros that a question showed for each key, or `None` for an unpriced call.
_Shown: TypeAlias = dict[str, int | None]

_HOW = (
    'Resume with {"decisions": [...]}, holding {"type": "approve"} or {"type": "reject"} for each '
    "call. Or resume with {key: True} for each call that may be bought."
)


class Approver(Protocol):
    """Asks a person. The host pauses the task, and later runs it again from its start."""

    @property
    def task(self) -> str:
        """A name that stays the same each time the paused task runs."""

    def given_answers(self) -> list[object]:
        """Return every answer that the task has been given, oldest first."""

    def answered_questions(self) -> list[Any]:
        """Return the questions, ours or not, that the newest answer is for. It blocks."""

    def consume(self, count: int) -> int:
        """Keep `count` answers from other questions. Return how many have been taken in all."""

    def ask(self, question: dict[str, Any]) -> None:
        """Pause the task, by raising. No answer is consumed."""


class _Call(NamedTuple):
    take: Take
    price: Price


class _Reply(NamedTuple):
    """An answer to one of our questions."""

    #: Which of the task's answers it is.
    number: int
    #: `True` or a no, by key. It is empty if the answer cannot be read.
    said: Answers
    shown: _Shown


def price_if_new(take: Take, *, has_no_claim: bool = False) -> Flow[Price | None]:
    """Give the price, or raise if it is not allowed. What is paid or reserved for gives `None`."""
    session, intent = take.terms.session, take.intent
    if take.is_bought:
        return None
    if has_no_claim:
        price: Price | None = yield from find_price(session, intent)
        error: Exception | None = price and cap_error(intent, price)
    else:
        decision = yield from preview(session, intent)
        price, found, error = decision.price, decision.found, decision.error
        if decision.action is Action.LOOK or (
            found and price and price.micros <= found.hold_micros
        ):
            return None
    if error is None:
        return price
    logger.info("A tool call was refused. %s", error)
    if price and price.basis == "unpriced":
        raise Refusal(f"{NO_PRICE} {short_message(price.reason)}") from error
    raise error


def ask(
    context: Context, approver: Approver, tools: Mapping[str, PaidTool], positions: Collection[int]
) -> Flow[Answers]:
    """Give the answers for the calls at `positions`, with one question for all that need it."""
    takes = yield from _takes(context, tools, positions)
    if not takes:
        return {}
    session = takes[0].terms.session
    replies = yield from _replies(approver, takes)
    prices = yield from gather([_try_price(take) for take in takes])
    calls = [_Call(take, price) for take, price in zip(takes, prices, strict=True) if price]
    answers = {call.take.key: _answer(call, replies) for call in calls}
    if pending := [call for call in calls if answers[call.take.key] is None]:
        number = approver.consume(0)
        # Save the earlier questions again, in case their prices came from a task of another name.
        shown = {f"{approver.task}/{reply.number}": reply.shown for reply in replies}
        name, asked = f"{approver.task}/{number}", {c.take.key: _limit(c.price) for c in pending}
        yield from _save_prices(session, shown | {name: asked}, name)
        approver.ask(_question(name, pending, is_again=bool(replies) and not replies[-1].said))
    return {key: answer for key, answer in answers.items() if answer is not None}


def require(
    take: Take, price: Price, approver: Approver, answers: Answers, ask_again: Flow[Answers]
) -> Flow[None]:
    """Raise `Refusal` unless the call may be bought. The host has collected `answers`."""
    if take.terms.approve_above_micros is None:
        return
    replies, answer = (yield from _replies(approver, [take])), answers.get(take.key)
    if answer is None or any(take.key in {*reply.shown, *reply.said} for reply in replies):
        answer = _answer(_Call(take, price), replies)
    elif is_yes(answer) and not _covers(answer, price):
        answer = None
    if answer is None:  # Nobody was asked, or the call was edited, or its price has risen.
        answer = (yield from ask_again).get(take.key)
    if answer is not None and not is_yes(answer):
        reason = f" They said: {short_message(answer)!r}" if answer else ""
        raise Refusal(f"The user did not approve it. Do not ask again unless they want it.{reason}")
    if not _covers(answer, price):
        raise Refusal("Its price could not be confirmed. Make the same call again.")


def is_yes(answer: Answer | None) -> bool:
    return answer is True or isinstance(answer, dict)


def _covers(answer: Answer | None, price: Price) -> bool:
    if isinstance(answer, dict):
        return price.basis != "unpriced" and price.micros <= answer["max_micros"]
    return answer is True


def _yes(max_micros: int | None) -> Answer:
    return True if max_micros is None else {"version": VERSION, "max_micros": max_micros}


def _limit(price: Price) -> int | None:
    return None if price.basis == "unpriced" else price.micros


def _answer(call: _Call, replies: list[_Reply]) -> Answer | None:
    """Return what has been decided about the call at its price, or `None` if a person must say."""
    keys = call.take.intent.keys
    said = [(key, reply) for reply in replies for key in keys if key in reply.said]
    for key, reply in said:
        if reply.said[key] is not True:
            return reply.said[key]  # A no stands, even if the call is now too cheap to ask about.
    # The oldest questions were stored without prices, so their answers apply to the current one.
    yeses = [_yes(reply.shown.get(key, _limit(call.price))) for key, reply in said]
    if said or not any(key in reply.shown for reply in replies for key in keys):
        yeses.append(_yes(call.take.terms.approve_above_micros))
    return next((yes for yes in yeses if _covers(yes, call.price)), None)


def _takes(
    context: Context, tools: Mapping[str, PaidTool], positions: Collection[int]
) -> Flow[list[Take]]:
    """Give each call's take, except for calls that will be refused. Their tool explains why."""
    called = [tools[name] for p in positions if (name := context.calls[p].name) in tools]
    outcomes: dict[int, Take | Refusal] = {}
    for step in dict.fromkeys(step_of(context, tool, tools) for tool in dict.fromkeys(called)):
        if any(terms.approve_above_micros is not None for terms in step.terms.values()):
            outcomes |= yield from step.preview()
    takes = [
        take for position in sorted(positions) if isinstance(take := outcomes.get(position), Take)
    ]
    return [take for take in takes if take.terms.approve_above_micros is not None]


def _try_price(take: Take) -> Flow[Price | None]:
    with suppress(Refusal, AmbiguousRepeatError), report_recoverable_errors():
        return (yield from price_if_new(take))
    return None


def _question(id_: str, pending: list[_Call], *, is_again: bool) -> dict[str, Any]:
    """`action_requests` and `review_configs` are as in LangChain's `HumanInTheLoopMiddleware`."""
    calls, actions = [], []
    for take, price in pending:
        name, fixed = take.terms.tool.name, take.terms.tool.fixed
        # A page receives all of this, and a webhook URL or an `extra_body` can hold a secret.
        public = {k: v for k, v in fixed.items() if not is_application_only_field(k)}
        arguments = take.entry["arguments"] | {k: v for k, v in public.items() if k != "extra_body"}
        usd = None if price.basis == "unpriced" else str(to_usd(price.micros))
        calls.append(
            {
                "key": take.key,
                "tool": name,
                "arguments": arguments,
                "price_usd": usd,
                "basis": price.basis,
            }
        )
        cost = (
            f"This costs up to ${usd}." if usd else "This has no estimate, and may cost any amount."
        )
        again = " The last answer could not be read." if is_again else ""
        # A page shows these to the user, so leave out the application's fixed arguments.
        actions.append({"name": name, "args": take.entry["arguments"], "description": cost + again})
    allowed = {"allowed_decisions": ["approve", "reject"]}
    return {
        "type": "sume_approval",
        "version": VERSION,
        "id": id_,
        "calls": calls,
        "action_requests": actions,
        "review_configs": [{"action_name": action["name"], **allowed} for action in actions],
        "how": _HOW,
    }


def _replies(approver: Approver, takes: list[Take]) -> Flow[list[_Reply]]:
    """Consume and give the answers that name one of these calls, or follow a question of ours."""
    given = {f"{approver.task}/{n}": answer for n, answer in enumerate(approver.given_answers())}
    if not given:
        return []
    keys = {key for take in takes for key in (*take.intent.keys, take.entry["wording"])}
    session = takes[0].terms.session
    ids = [dig(value, "id") for value in (yield from block(approver.answered_questions))]
    names = [*keys, *given, *(f"answer {name}" for name in given)]

    def read(update: DocumentUpdate) -> dict[str, Any]:
        # Note it now, because the host forgets what it showed when the task pauses again.
        if (ours := [name for name in given if name in ids]) and names[-1] not in update.found:
            note = {"version": VERSION, "claim_keys": [*keys], "question": ours[0]}
            update.written[names[-1]] = note
        return update.found | update.written

    found = yield from session.use_ledger(lambda ledger: ledger.update_documents(KIND, names, read))
    for document in found.values():
        check_version(document, VERSION, "an approval")
    prices = {key: found[key] for key in keys & found.keys()}
    replies = []
    for number, (name, answer) in enumerate(given.items()):
        asked = dig(found, f"answer {name}", "question")
        lists = dig(found, asked, "lists") or [] if asked else []
        name = asked or name
        shown = {key: d["prices"][name] for key, d in prices.items() if name in d["prices"]}
        said = _read_decisions(answer, lists) or _read_by_key(answer, keys.union(*lists), shown)
        if lists:
            said = {key: value for key, value in said.items() if key in shown}
        elif not shown:  # Editing the state of a paused thread gives its task a new name.
            shown = {key: prices[key]["latest"] for key in said.keys() & prices.keys()}
        if said or lists:
            replies.append(_Reply(number, said, shown))
    approver.consume(replies[-1].number + 1 if replies else 0)
    return replies


def _read_decisions(answer: object, lists: list[list[str]]) -> Answers:
    """Decisions go by position, so they count only if just one shown list is as long as theirs."""
    decisions = dig(answer, "decisions")
    fitting = [
        keys for keys in lists if isinstance(decisions, list) and len(keys) == len(decisions)
    ]
    if len(fitting) != 1:
        return {}
    said: Answers = {}
    for key, decision in zip(fitting[0], decisions, strict=True):
        kind = str(dig(decision, "type")).strip().lower()
        if kind not in ("approve", "reject"):
            return {}
        said[key] = kind == "approve" or str(dig(decision, "message") or "").strip() or False
    return said


def _read_by_key(answer: object, keys: set[str], shown: _Shown) -> Answers:
    """If the answer names some of our keys, a call that was shown and is left out is denied."""
    given = {str(k).strip(): v for k, v in answer.items()} if isinstance(answer, Mapping) else {}
    said = {key: given[key] for key in keys & given.keys()}
    is_clear = said and all(isinstance(value, bool) for value in said.values())
    return dict.fromkeys(shown, False) | said if is_clear else {}


def _save_prices(session: Session, questions: Mapping[str, _Shown], newest: str) -> Flow[None]:
    """Store what was shown, because an answer has no price and a paused task keeps no state."""
    keys = list({key for shown in questions.values() for key in shown})

    def change(update: DocumentUpdate) -> None:
        for document in update.found.values():
            check_version(document, VERSION, "an approval")
        for key in keys:
            prices = dict(update.found[key]["prices"]) if key in update.found else {}
            for question in (name for name, shown in questions.items() if key in shown):
                # If a question is shown twice, the person may be answering either copy.
                both = (questions[question][key], prices.get(question))
                latest = prices[question] = min((p for p in both if p is not None), default=None)
            document = {"version": VERSION, "claim_keys": [key], "prices": prices, "latest": latest}
            update.written[key] = document
        lists = update.found[newest]["lists"] if newest in update.found else []
        if (listed := list(questions[newest])) not in lists:
            document = {"version": VERSION, "claim_keys": listed, "lists": [*lists, listed]}
            update.written[newest] = document

    return session.use_ledger(lambda ledger: ledger.update_documents(KIND, [*keys, newest], change))
