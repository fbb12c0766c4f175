"""What the tools do. These are flows, so `invoke` and `ainvoke` both work with either client."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from ..errors import (
    AmbiguousRepeatError,
    BadRequestError,
    InputError,
    JobFailedError,
    LedgerError,
    NotFoundError,
    OutcomeUnknownError,
    SpendCapError,
    SumeError,
    WaitTimeoutError,
)
from ..jobs.handle import JobHandle, from_claim
from ..jobs.polling import wait
from ..jobs.result import Progress
from ..ledger.records import Claim, budget_name
from ..paid.rules import Price
from ..paid.submit import buy
from ..session import Session
from ..transport.flow import Flow
from . import approval, messages
from .decision import ids_of, is_another_payer
from .list_models import describe_price_refusal, list_models
from .messages import Question, Refusal, ToolReply, report_recoverable_errors
from .paid_tool import PaidTool, Policy, Waiting, payer_of
from .records import PENDING, SUBMITTED, make_record, to_handle
from .replays import Context, Step, Take, shown_purchase, step_of
from .validation import Validator

#: The `fields` of an `AmbiguousRepeatError` if the key is another customer's.
_PAYER = {"budgets", "tags"}

#: Sends an event, given its type and its fields, to whoever watches the run.
Announce = Callable[[str, Mapping[str, Any]], None]


class ToolUse(NamedTuple):
    """One call of a tool, as the host passes it in."""

    context: Context
    #: Which of `context.calls` it is.
    position: int
    approver: approval.Approver
    #: The approvals that the host collected before it ran the step's tools.
    answers: approval.Answers
    #: If this call needs approval, one question covers the calls at the positions in `ask_with`.
    #: `tools` has the paid tools by name.
    ask_with: Collection[int]
    tools: Mapping[str, PaidTool]
    announce: Announce
    #: Whether the model can call `sume_get_result`.
    can_fetch: bool

    @property
    def arguments(self) -> Any:
        return self.context.calls[self.position].arguments


def generate(tool: PaidTool, use: ToolUse, waiting: Waiting | None = None) -> Flow[ToolReply]:
    """Buy what the call asks for, unless it has been bought, and wait if the tool waits."""
    step, waiting = step_of(use.context, tool, use.tools), waiting or tool.waiting
    try:
        take, handle = yield from _choose_and_buy(step, use)
    except Question as doubt:
        asked = use.context.questions
        question = messages.question(doubt.args, can_fetch=use.can_fetch, asked=asked)
        use.announce("sume_undecided", {"id": None, **question})
        return ToolReply(json.dumps(question, ensure_ascii=False), is_error=True)

    turn, known = step.branch.turn, step.branch.records.get(take.key)
    is_known = bool(known and known.get("turn") == turn)
    is_repeat = bool(known and is_known and known["status"] != PENDING)
    made_from = take.entry["arguments"] if take.entry["reused"] else None
    receipt = ("id", "idempotency_key", "idempotency_hit", "status_url")
    use.announce("sume_receipt", {name: getattr(handle, name) for name in receipt})
    if made_from is not None:
        use.announce("sume_reused", {"id": handle.id, "made_from": made_from})

    if waiting.host_timeout is not None:
        reply = messages.unfinished(make_record(handle, PENDING), is_repeat=False)
        reply = messages.awaited(reply, waiting.host_timeout, is_repeat, made_from)
    elif waiting.timeout is None:
        reply = messages.unfinished(make_record(handle, SUBMITTED), is_repeat=is_repeat)
    else:
        session, timeout = take.terms.session, waiting.timeout
        reply = yield from follow(session, handle, timeout, use.announce, is_repeat=is_repeat)
    if record := reply.record:
        record.update({"key": take.key, "take": take.entry["take"], "turn": turn})
        if made_from is not None:
            record["reused"] = True
        if known and not is_known:
            record["delivery"] = known.get("delivery", 1) + 1
    return messages.with_origin(reply, made_from)


def get_result(
    policy: Policy, validator: Validator, waiting: Waiting, scope: str, use: ToolUse
) -> Flow[ToolReply]:
    """Fetch a generation by its id. `scope` is "workspace" or "business_id"."""
    wanted = validator.read(use.arguments)["id"]
    branch, session = use.context.branch, policy.session_for(use.context.scope)
    shown = shown_purchase(branch, use.context.calls[use.position])
    if shown and shown["tool"] in use.tools:  # The call answers a question.
        polling = waiting._replace(timeout=waiting.timeout or 0)
        return (yield from generate(use.tools[shown["tool"]], use, polling))
    known = next((r for r in branch.records.values() if r["id"].lower() == wanted.lower()), None)
    handle = to_handle(known) if known else JobHandle(id=wanted)
    # The reply is the same for a missing job and for someone else's, so it reveals nothing.
    no_such_job = f"Sume has no job {wanted!r:.80}. Use an id that a tool gave."
    if scope == "business_id":
        business_id, job_id = use.context.business_id(session.business_id), handle.id
        claim = yield from session.use_ledger(lambda ledger: ledger.find_by_job(job_id))
        is_allowed = (
            claim and claim.business_id == business_id and (known or _is_ours(claim, session))
        )
        if not (is_allowed if claim else known):
            return ToolReply(no_such_job, is_error=True)
        handle = from_claim(claim) if claim else handle
    try:
        reply = yield from follow(session, handle, waiting.timeout or 0, use.announce)
    except (BadRequestError, InputError, NotFoundError):
        if known:
            raise
        return ToolReply(no_such_job, is_error=True)
    if known and "take" in known and reply.record:
        reply.record.update({"take": known["take"], "turn": branch.turn})
    if waiting.host_timeout is not None and reply.record and reply.record["status"] == PENDING:
        return messages.awaited(reply, waiting.host_timeout)
    return reply


def _is_ours(claim: Claim, session: Session) -> bool:
    ours = payer_of((budget.name for budget in session.budgets), session.tags)
    theirs = payer_of(map(budget_name, claim.budget_periods), claim.tags)
    return ids_of(theirs) <= ids_of(ours) and not is_another_payer(ours, theirs)


def show_models(
    session: Session, validator: Validator, models: Collection[str] | None, use: ToolUse
) -> Flow[ToolReply]:
    arguments = validator.read(use.arguments)
    return ToolReply((yield from list_models(session, arguments, models=models)))


def follow(
    session: Session,
    handle: JobHandle,
    timeout: float,
    announce: Announce,
    *,
    is_repeat: bool = False,
) -> Flow[ToolReply]:
    """Poll for up to `timeout` seconds, and describe the outcome. With 0, poll once."""

    def report(progress: Progress) -> None:
        announce("sume_progress", asdict(progress))

    try:
        result = yield from wait(session, handle, timeout, report)
    except WaitTimeoutError:
        return messages.unfinished(make_record(handle, PENDING), is_repeat=False)
    except JobFailedError as error:
        handle.idempotency_key = error.idempotency_key
        return messages.failed(make_record(handle, error.status), error)
    handle.idempotency_key = result.idempotency_key
    record = make_record(handle, result.status, result)
    return messages.finished(record, result, is_repeat=is_repeat)


def _choose_and_buy(step: Step, use: ToolUse) -> Flow[tuple[Take, JobHandle]]:
    def is_approved(take: Take) -> bool:
        never_asks = take.terms.approve_above_micros is None
        return never_asks or approval.is_yes(use.answers.get(take.key))

    # A take is reserved only once it is approved. If another worker has bought something for the
    # same request meanwhile, the next pass gives another take.
    while True:
        take = yield from step.choose(use.position, is_approved)
        try:
            with report_recoverable_errors():
                price = yield from _approved_price(take, use)
                if take.is_new and price is None:  # It was bought before the lists knew of it.
                    take = take._replace(entry=take.entry | {"reused": True})
                if take.is_bought or (yield from step.reserve(take)):
                    return take, (yield from buy(take.terms.session, take.intent, price=price))
        except (Refusal, SumeError) as error:
            if not isinstance(error, OutcomeUnknownError | LedgerError):
                yield from step.release(take)
            is_unreadable = getattr(error.__cause__, "code", None) == "media_unreadable"
            if isinstance(error, AmbiguousRepeatError) and {*error.fields} <= _PAYER:
                if handle := (yield from _fetch_if_ours(take)):
                    return take, handle
                step.give_up(take)
            elif not (isinstance(error, Refusal) and is_unreadable and step.upload_again(take)):
                raise


def _fetch_if_ours(take: Take) -> Flow[JobHandle | None]:
    """The client takes other budgets for another payer, but the customer's ids may be the same."""
    session, keys = take.terms.session, take.intent.keys
    claims = yield from session.use_ledger(lambda ledger: ledger.find_many(keys))
    if claims and all(_is_ours(claim, session) for claim in claims.values()):
        return (yield from buy(session, take.intent._replace(budgets=())))
    return None


def _approved_price(take: Take, use: ToolUse) -> Flow[Price | None]:
    """Give the price, or `None` if it is already paid for. Raises unless it may be bought."""
    (tool, session, *_), key = take.terms, take.key
    # The approval step has just found that it has no claim, so skip that lookup.
    is_new = key in use.answers and take.is_new
    try:
        price = yield from approval.price_if_new(take, has_no_claim=is_new)
    except SpendCapError as error:
        yield from session.report("refused", take.intent.claim, error)
        if error.estimate_usd is None:
            raise
        advice = describe_price_refusal(session, take.intent, error, tool.validator)
        raise Refusal((yield from advice)) from error

    def ask() -> Flow[approval.Answers]:
        if use.context.scope.state is None:
            raise Refusal("It needs approval, so the tool must run in a ToolNode.")
        tools = {**use.tools, tool.name: tool}
        return (yield from approval.ask(use.context, use.approver, tools, use.ask_with))

    if price:
        yield from approval.require(take, price, use.approver, use.answers, ask())
    return price
