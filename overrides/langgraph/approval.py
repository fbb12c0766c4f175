"""
Asks a person before an expensive call is bought.

LangGraph matches answers to questions by order, and may show only one of several questions, so a
plain yes could reach the wrong call. The ledger therefore keeps what each question showed, and an
answer counts only for those calls and prices. An answer that cannot be read decides nothing, so the
question is asked again.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphInterrupt
from langgraph.types import interrupt

from ..errors import AmbiguousRepeatError
from ..ledger.documents import DocumentUpdate, check_version
from ..money import to_usd
from ..paid.pricing import find_price
from ..paid.rules import Action, Price, cap_error
from ..paid.submit import preview
from ..runtime.call import dig
from ..session import Session
from ..tools.messages import NO_PRICE, Refusal, report_recoverable_errors, short_message
from ..tools.paid_tool import PaidTool
from ..tools.records import digest
from ..tools.schema import is_application_only_field
from ..transport.api import logger
from ..transport.flow import Flow, block, gather
from ._compat import answered_interrupts, drop_old_resume_value, pause, resume_values
from .context import GraphContext
from .step import Take, step_of

#: The channel in which `SumeMiddleware` leaves a step's answers for the tools.
ANSWERS_CHANNEL = "sume_approvals"
#: A `ToolNode` runs its tools on threads, and `interrupt` is not thread-safe.
_LOCK = threading.Lock()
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


class Approver:
    """Asks about the calls of one graph task. LangGraph pauses it, and later runs it again."""

    def __init__(self, context: GraphContext, config: RunnableConfig) -> None:
        self._context, self._config = context, config
        #: A name that stays the same each time the paused task runs.
        self._task = digest(config.get("configurable", {}).get("checkpoint_ns"))
        self._consumed = 0
        #: The ids of the questions, ours or not, that the newest answer is for.
        self._answered: list[Any] | None = None
        #: Those that were collected before the step's tools ran.
        self.answers: Answers = context.fields.get(ANSWERS_CHANNEL) or {}

    def ask_first(self, positions: Collection[int]) -> Flow[Answers]:
        """Collect the answers before any tool runs."""
        self.answers = yield from self._ask(positions)
        return self.answers

    def require(self, position: int, take: Take, price: Price) -> Flow[None]:
        """Raise `Refusal` unless the call may be bought."""
        if take.terms.approve_above_micros is None:
            return
        replies, answer = (yield from self._replies([take])), self.answers.get(take.key)
        if answer is None or any(take.key in {*reply.shown, *reply.said} for reply in replies):
            answer = _answer(take, price, replies)
        elif is_yes(answer) and not _covers(answer, price):
            answer = None
        if answer is None:  # Nobody was asked, or the call was edited, or its price has risen.
            if self._context.state is None:
                raise Refusal("It needs approval, so the tool must run in a ToolNode.")
            # After the middleware has asked, each call is a task and asks only for itself.
            others = [] if self._context.fields.get(ANSWERS_CHANNEL) else self._context.unanswered
            answer = (yield from self._ask({position, *others}, take.terms.tool)).get(take.key)
        if answer is not None and not is_yes(answer):
            reason = f" They said: {short_message(answer)!r}" if answer else ""
            raise Refusal(
                f"The user did not approve it. Do not ask again unless they want it.{reason}"
            )
        if not _covers(answer, price):
            raise Refusal("Its price could not be confirmed. Make the same call again.")

    def _ask(self, positions: Collection[int], *running: PaidTool) -> Flow[Answers]:
        """Give the answers for the calls at `positions`, with one question for all that need it."""
        takes = yield from _takes(self._context, positions, running)
        replies = yield from self._replies(takes)
        prices = yield from gather([_try_price(take) for take in takes])
        calls = [(take, price) for take, price in zip(takes, prices, strict=True) if price]
        answers = {take.key: _answer(take, price, replies) for take, price in calls}
        if pending := [(take, price) for take, price in calls if answers[take.key] is None]:
            name = f"{self._task}/{self._consume(0)}"
            # Save the earlier questions again, in case their prices came from another task.
            shown = {f"{self._task}/{reply.number}": reply.shown for reply in replies}
            shown[name] = {take.key: _limit(price) for take, price in pending}
            yield from _save_prices(takes[0].terms.session, shown, name)
            is_again = bool(replies) and not replies[-1].said
            with _LOCK:
                pause(self._config, _question(name, pending, is_again=is_again))
        return {key: answer for key, answer in answers.items() if answer is not None}

    def _replies(self, takes: list[Take]) -> Flow[list[_Reply]]:
        """Consume and give the answers that name one of these calls, or follow our question."""
        if not takes:
            return []
        with _LOCK:
            assigned, waiting = resume_values(self._config)
        answers = assigned if waiting is None else [*assigned, waiting]
        if not answers:
            return []
        if self._answered is None:
            questions = yield from block(lambda: answered_interrupts(self._config, answers[-1]))
            self._answered = [dig(question, "id") for question in questions]
        session, answered = takes[0].terms.session, self._answered
        given = {f"{self._task}/{number}": answer for number, answer in enumerate(answers)}
        keys = {key for take in takes for key in (*take.intent.keys, take.entry["wording"])}
        names = [*keys, *given, *(f"answer {name}" for name in given)]

        def read(update: DocumentUpdate) -> dict[str, Any]:
            # Note it now, because LangGraph forgets what it showed when the task pauses again.
            ours = [name for name in given if name in answered]
            if ours and names[-1] not in update.found:
                note = {"version": VERSION, "claim_keys": [*keys], "question": ours[0]}
                update.written[names[-1]] = note
            return update.found | update.written

        found = yield from session.use_ledger(
            lambda ledger: ledger.update_documents(KIND, names, read)
        )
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
        self._consume(replies[-1].number + 1 if replies else 0)
        return replies

    def _consume(self, count: int) -> int:
        """
        Keep the first `count` answers from other tools, whose `interrupt` would get them next.
        Return how many answers have been taken in all.
        """
        with _LOCK:
            while self._consumed < count:
                self._consumed += 1
                drop_old_resume_value(self._config)
                with suppress(GraphInterrupt):
                    interrupt(None)
            return len(resume_values(self._config).assigned)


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


def _answer(take: Take, price: Price, replies: list[_Reply]) -> Answer | None:
    """Return what has been decided about the call at its price, or `None` if a person must say."""
    keys = take.intent.keys
    said = [(key, reply) for reply in replies for key in keys if key in reply.said]
    for key, reply in said:
        if reply.said[key] is not True:
            return reply.said[key]  # A no stands, even if the call is now too cheap to ask about.
    # The oldest questions were stored without prices, so their answers apply to the current one.
    yeses = [_yes(reply.shown.get(key, _limit(price))) for key, reply in said]
    if said or not any(key in reply.shown for reply in replies for key in keys):
        yeses.append(_yes(take.terms.approve_above_micros))
    return next((yes for yes in yeses if _covers(yes, price)), None)


def _takes(
    context: GraphContext, positions: Collection[int], running: Iterable[PaidTool]
) -> Flow[list[Take]]:
    """Give each call's take, except for calls that will be refused. Their tool explains why."""
    called = filter(None, (context.tools.get(context.calls[p].name) for p in positions))
    outcomes: dict[int, Take | Refusal] = {}
    for step in dict.fromkeys(
        step_of(context, tool) for tool in dict.fromkeys([*running, *called])
    ):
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


def _question(id_: str, pending: list[tuple[Take, Price]], *, is_again: bool) -> dict[str, Any]:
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
