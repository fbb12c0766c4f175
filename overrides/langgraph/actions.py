"""What the tools do, as flows, so that `invoke` and `ainvoke` work with either client."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from langchain_core.messages import ToolCall

from ..errors import BadRequestError, InputError, JobFailedError, NotFoundError, WaitTimeoutError
from ..jobs.handle import JobHandle
from ..jobs.polling import wait
from ..jobs.result import Progress
from ..paid.pricing import Price
from ..paid.submit import buy
from ..session import Session
from ..transport.flow import Flow
from . import approval, replies
from .branch import Branch
from .offer import Offer, Order
from .records import PENDING, SUBMITTED, make_record, to_handle
from .replies import Reply, mendable
from .takes import used_up
from .validation import Validator


class Use(NamedTuple):
    """One use of a tool."""

    call: ToolCall
    branch: Branch
    #: What the paid tools beside it offer, by name.
    offers: Mapping[str, Offer]
    #: What the node or the middleware has already asked about.
    answers: approval.Answers
    #: Writes to the custom stream.
    write: Callable[[dict[str, Any]], None]

    def announce(self, kind: str, **facts: object) -> None:
        self.write({"type": kind, "tool_call_id": self.call["id"], **facts})


def generate(offer: Offer, timeout: float | None, use: Use) -> Flow[Reply]:
    """Buy what the call asks for, and wait for it unless `timeout` is `None`."""
    order = offer.order(use.branch, use.call)
    with mendable():
        price = yield from approval.quote_if_new(offer, order)
        if price:
            yield from _get_approval(offer, order, price, use)
        handle = yield from buy(offer.session, order.intent, hold_micros=price and price.micros)
    use.announce(
        "sume_receipt",
        id=handle.id,
        idempotency_key=handle.idempotency_key,
        idempotency_hit=handle.idempotency_hit,
        status_url=handle.status_url,
    )
    is_repeat = order.intent.key in used_up(use.branch.records_before_step)
    if timeout is None:
        reply = replies.unfinished(make_record(handle, SUBMITTED), is_repeat=is_repeat)
    else:
        reply = yield from _follow(offer.session, handle, timeout, use, is_repeat=is_repeat)
    if reply.record:
        reply.record.update({"take": order.take, "turn": use.branch.turn})
    return reply


def get_result(session: Session, validator: Validator, timeout: float, use: Use) -> Flow[Reply]:
    wanted = validator.read(use.call["args"])["id"]
    known = next((r for r in use.branch.records if r["id"].lower() == wanted.lower()), None)
    handle = to_handle(known) if known else JobHandle(id=wanted)
    try:
        reply = yield from _follow(session, handle, timeout, use)
    except (BadRequestError, InputError, NotFoundError):
        if known:
            raise
        return Reply(f"Sume has no job {wanted!r:.80}. Use an id that a tool gave.", is_error=True)
    if known and "take" in known and reply.record:
        reply.record.update({"take": known["take"], "turn": use.branch.turn})
    return reply


def _get_approval(offer: Offer, order: Order, price: Price, use: Use) -> Flow[None]:
    key, answers = order.intent.key, use.answers
    if key in approval.denied(use.branch):
        answers = {key: False}
    if key not in answers and not approval.needs_approval(offer, price):
        return
    if key not in answers:
        if use.branch.state is None:
            raise replies.Refusal("It needs approval, so the tool must run in a ToolNode.")
        # In the message's order, and this call as it stands, since a wrapper may have edited it.
        calls = {call["id"]: call for call in (*use.branch.open_calls, use.call)}
        offers = {**use.offers, offer.name: offer}
        answers = yield from approval.ask(use.branch, offers, list(calls.values()))
    if key not in answers:
        # Its price changed in between, or another worker bought it. Either way nobody said yes.
        raise replies.Refusal("Its price could not be confirmed. Make the same call again.")
    approval.check(answers[key])


def _follow(
    session: Session, handle: JobHandle, timeout: float, use: Use, *, is_repeat: bool = False
) -> Flow[Reply]:
    def report(progress: Progress) -> None:
        use.announce("sume_progress", **asdict(progress))

    try:
        result = yield from wait(session, handle, timeout, report)
    except WaitTimeoutError:
        return replies.unfinished(make_record(handle, PENDING), is_repeat=False)
    except JobFailedError as error:
        handle.idempotency_key = error.idempotency_key
        return replies.failed(make_record(handle, error.status), error)
    handle.idempotency_key = result.idempotency_key
    return replies.finished(make_record(handle, result.status, result), result, is_repeat=is_repeat)
