"""What the tools do. These are flows, so `invoke` and `ainvoke` both work with either client."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from ..errors import (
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
from ..paid.pricing import Price
from ..paid.submit import buy
from ..session import Session
from ..transport.flow import Flow
from . import approval, messages, replays
from .host import Approver, Context, History
from .list_models import describe_price_refusal, list_models
from .messages import Refusal, ToolReply, report_recoverable_errors
from .paid_tool import OrderMaker, PaidTool, Waiting, read_arguments
from .records import PENDING, SUBMITTED, Generation, make_record, to_handle
from .repeats import finished_keys
from .replays import Choice
from .validation import Validator

#: Sends an event, given its type and its fields, to whoever watches the run.
Announce = Callable[[str, Mapping[str, Any]], None]


class ToolUse(NamedTuple):
    """One call of a tool, as the host passes it in."""

    context: Context
    #: Which of `context.calls` it is.
    position: int
    approver: Approver
    #: The approvals that the host collected before it ran the step's tools.
    answers: approval.Answers
    #: If this call needs approval, one question covers the calls at the positions in `ask_with`.
    #: `tools` has the paid tools by name.
    ask_with: Collection[int]
    tools: Mapping[str, PaidTool]
    announce: Announce

    @property
    def arguments(self) -> Any:
        return self.context.calls[self.position].executed.arguments


def generate(tool: PaidTool, use: ToolUse) -> Flow[ToolReply]:
    """Buy what the call asks for, unless it has been bought, and wait if the tool waits."""
    maker, history = OrderMaker(tool, use.context), use.context.history
    choice, handle = yield from _choose_and_buy(maker, use)
    order = choice.order
    receipt = ("id", "idempotency_key", "idempotency_hit", "status_url")
    use.announce("sume_receipt", {name: getattr(handle, name) for name in receipt})
    if choice.is_reused:
        use.announce("sume_reused", {"id": handle.id, "made_from": order.arguments})

    known = next((record for record in history.records if record["key"] == order.key), None)
    is_redelivery = bool(known and choice.is_reused and known.get("turn") != history.turn)
    is_repeat = order.key in finished_keys(history) and not is_redelivery
    made_from = order.arguments if choice.is_reused else None
    if tool.waiting.host_timeout is not None:
        reply = messages.unfinished(make_record(handle, PENDING), is_repeat=False)
        reply = messages.awaited(reply, tool.waiting.host_timeout, is_repeat, made_from)
    elif tool.waiting.timeout is None:
        reply = messages.unfinished(make_record(handle, SUBMITTED), is_repeat=is_repeat)
    else:
        timeout = tool.waiting.timeout
        reply = yield from follow(maker.session, handle, timeout, use.announce, is_repeat=is_repeat)
    if reply.record:
        _describe_purchase(reply.record, choice, known, history)
    return messages.with_origin(reply, made_from)


def get_result(
    session: Session, validator: Validator, waiting: Waiting, scope: str, use: ToolUse
) -> Flow[ToolReply]:
    """Fetch a generation by its id. `scope` is "workspace" or "business_id"."""
    wanted = read_arguments(validator, use.arguments)["id"]
    history = use.context.history
    known = next((r for r in history.records if r["id"].lower() == wanted.lower()), None)
    handle = to_handle(known) if known else JobHandle(id=wanted)
    # The reply is the same for a missing job and for someone else's, so it reveals nothing.
    no_such_job = f"Sume has no job {wanted!r:.80}. Use an id that a tool gave."
    if scope == "business_id":
        business_id, job_id = use.context.business_id, handle.id
        claim = yield from session.use_ledger(lambda ledger: ledger.find_by_job(job_id))
        if not (claim.business_id == business_id if claim else known):
            return ToolReply(no_such_job, is_error=True)
        handle = from_claim(claim) if claim else handle
    try:
        reply = yield from follow(session, handle, waiting.timeout or 0, use.announce)
    except (BadRequestError, InputError, NotFoundError):
        if known:
            raise
        return ToolReply(no_such_job, is_error=True)
    if known and "take" in known and reply.record:
        reply.record.update({"take": known["take"], "turn": history.turn})
    if waiting.host_timeout is not None and reply.record and reply.record["status"] == PENDING:
        return messages.awaited(reply, waiting.host_timeout)
    return reply


def show_models(
    session: Session, validator: Validator, models: Collection[str] | None, use: ToolUse
) -> Flow[ToolReply]:
    arguments = read_arguments(validator, use.arguments)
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


def _choose_and_buy(maker: OrderMaker, use: ToolUse) -> Flow[tuple[Choice, JobHandle]]:
    prices: dict[str, Price | None] = {}

    def is_approved(key: str) -> bool:
        never_asks = maker.tool.approve_above_micros is None
        return never_asks or key in prices or bool(use.answers.get(key))

    # A choice is reserved only after it is approved. Meanwhile another worker may have bought
    # something that this call should reuse, so the next pass can give a different choice.
    while True:
        choice = (yield from replays.reserve(maker, use.position, is_approved))[use.position]
        if isinstance(choice, Refusal):
            raise choice
        key = choice.order.key
        try:
            with report_recoverable_errors():
                if key not in prices:
                    prices[key] = yield from _approved_price(maker, choice, use)
                if choice.is_reserved:
                    price = prices[key]
                    hold = price.micros if price else None
                    handle = yield from buy(maker.session, choice.order.intent, hold_micros=hold)
                    return choice, handle
        except (Refusal, SumeError) as error:
            if not isinstance(error, OutcomeUnknownError | LedgerError):
                yield from replays.release(maker, choice)
            raise


def _approved_price(maker: OrderMaker, choice: Choice, use: ToolUse) -> Flow[Price | None]:
    """Give the price, or `None` if it is already paid for. Raises unless it may be bought."""
    tool, key = maker.tool, choice.order.key
    # Skip the ledger lookup if we can. The approval step found no claim, and the purchase list
    # would show any claim that was made since then.
    is_new = key in use.answers and choice.list_name and not choice.is_claimed
    find_price = approval.checked_price if is_new else approval.price_if_new
    try:
        price = yield from find_price(maker, choice)
    except SpendCapError as error:
        if error.estimate_usd is None:
            raise
        advice = describe_price_refusal(maker.session, choice.order.intent, error, tool.validator)
        raise Refusal((yield from advice)) from error
    if price is None or tool.approve_above_micros is None:
        return price
    answers = {key: False} if approval.was_denied(use.approver, key) else use.answers
    if key in answers and not answers[key]:
        raise approval.refuse(answers[key])
    if approval.covers(answers.get(key), price) or not approval.needs_approval(tool, price):
        return price

    # Nobody was asked, or the call was edited, or its price has risen.
    if use.context.state is None:
        raise Refusal("It needs approval, so the tool must run in a ToolNode.")
    tools = {**use.tools, tool.name: tool}
    answers = yield from approval.ask(use.context, use.approver, tools, use.ask_with)
    if key not in answers:
        raise Refusal(approval.UNCONFIRMED)
    if not approval.covers(answers[key], price):
        raise approval.refuse(answers[key])
    return price


def _describe_purchase(
    record: Generation, choice: Choice, known: Generation | None, history: History
) -> None:
    """Add what later calls need to know. `known` is the branch's older record of it, if any."""
    record.update({"key": choice.order.key, "take": choice.order.take, "turn": history.turn})
    if choice.is_reused:
        record["reused"] = True
    if choice.list_name:
        record["purchase_list"] = choice.list_name
        if choice.request:
            record["request"] = choice.request
        if known and known.get("turn") != history.turn:
            record["delivery"] = known.get("delivery", 1) + 1
