"""Runs one call of a tool. It is a flow, so `invoke` and `ainvoke` work with either client."""

# No postponed annotations here: LangChain finds the injected argument by its annotation.

import json
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from typing import Any, Self

import pydantic
from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command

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
from ..ledger.records import Claim, budget_name
from ..paid.rules import Price
from ..paid.submit import buy
from ..session import Session
from ..tools.decision import ids_of, is_another_payer
from ..tools.list_models import describe_price_refusal
from ..tools.messages import (
    GET_RESULT,
    Question,
    Refusal,
    ToolReply,
    describe,
    question,
    report_recoverable_errors,
)
from ..tools.paid_tool import Options, PaidTool, payer_of
from ..tools.records import PENDING, SUBMITTED, make_record, to_handle
from ..tools.validation import Validator
from ..transport.flow import Flow
from ._compat import Place, RawInputTool
from .approval import Approver, is_yes, price_if_new
from .context import GraphContext
from .state import record_update
from .step import Step, Take, step_of

#: The name and the version of the note that asks the wait node to collect a job.
AWAITED, AWAITED_VERSION = "sume_wait", 1
#: The `fields` of an `AmbiguousRepeatError` if the key is another customer's.
_PAYER = {"budgets", "tags"}

#: Sends an event, given its type and its fields, to whoever watches the run.
Announce = Callable[[str, Mapping[str, Any]], None]


class ToolUse:
    """One call of one of our tools."""

    def __init__(self, call: ToolCall, runtime: ToolRuntime[Any, Any] | None) -> None:
        self.call, self._runtime, config = call, runtime, ensure_config()
        tools = runtime.tools if runtime else []
        self.can_fetch = any(tool.name == GET_RESULT for tool in tools)
        self.context = GraphContext.of(runtime and runtime.state, config, paid_tools(tools), [call])
        #: Which of `context.calls` it is.
        self.position = self.context.start(call, config)
        # `SumeToolNode` leaves these two for its tools.
        memory = Place(config).task.memory
        self.approver: Approver = memory.get("approver") or Approver(self.context, config)
        self._errors: dict[int, SumeError] = memory.get("errors", {})

    def announce(self, kind: str, fields: Mapping[str, Any]) -> None:
        if self._runtime:
            self._runtime.stream_writer({"type": kind, "tool_call_id": self.call["id"], **fields})

    def run(self, action: "Action") -> Flow[object]:
        """Give what the tool returns to LangChain."""
        self._errors.pop(self.position, None)  # A wrapper is retrying the call.
        try:
            content, record, is_error = yield from action(self)
        except Refusal as refusal:
            content, record, is_error = f"Nothing was bought. {refusal}", None, True
        except SumeError as error:
            self._errors[self.position] = error
            raise
        call_id = self.call["id"]
        if call_id is None and self._runtime is None:
            return content  # The tool was invoked with plain arguments.
        # Either note is enough to wait, because a wrapper may drop the metadata or the record.
        note = record and "wait" in record and {**record["wait"], "record": dict(record)}
        message = ToolMessage(
            content,
            artifact=record,
            name=self.call["name"],
            tool_call_id=call_id or "",
            status="error" if is_error else "success",
            response_metadata={AWAITED: note} if note else {},
        )
        # The message always carries the record, because LangGraph drops an update to a channel that
        # the graph has not declared. It also rejects a `Command` for a call with no id.
        if record is None or "sume_generations" not in self.context.fields or call_id is None:
            return message
        return Command(update={self.context.messages_key: [message], **record_update(record)})


Action = Callable[[ToolUse], Flow[ToolReply]]


class SumeTool(RawInputTool):
    validator: Validator = pydantic.Field(exclude=True, repr=False)
    options: Options = pydantic.Field(exclude=True, repr=False)
    #: `None` for a free tool.
    paid: PaidTool | None = pydantic.Field(default=None, exclude=True, repr=False)

    @classmethod
    def of(cls, action: Action, options: Options, validator: Validator, **fields: Any) -> Self:
        def run(call: ToolCall, runtime: ToolRuntime[Any, Any]) -> object:
            return options.session.runner.run(ToolUse(call, runtime).run(action))

        async def arun(call: ToolCall, runtime: ToolRuntime[Any, Any]) -> object:
            return await options.session.async_runner.run(ToolUse(call, runtime).run(action))

        fields |= {"options": options, "validator": validator, "args_schema": validator.schema}
        return cls(func=run, coroutine=arun, **fields)

    def get_input_schema(self, config: RunnableConfig | None = None) -> type[pydantic.BaseModel]:
        model: type[pydantic.BaseModel] = self.validator.model
        return model


def paid_tools(tools: Iterable[BaseTool]) -> dict[str, PaidTool]:
    return {tool.name: tool.paid for tool in tools if isinstance(tool, SumeTool) and tool.paid}


def generate(tool: PaidTool, use: ToolUse, fetching: Options | None = None) -> Flow[ToolReply]:
    """Buy what the call asks for, unless it has been bought, and wait if the tool waits."""
    try:
        take, handle = yield from _choose_and_buy(step_of(use.context, tool), use)
    except Question as doubt:
        fields = question(doubt.args, can_fetch=use.can_fetch, asked=use.context.questions)
        use.announce("sume_undecided", {"id": None, **fields})
        return ToolReply(json.dumps(fields, ensure_ascii=False), is_error=True)

    turn, known = use.context.branch.turn, use.context.branch.records.get(take.key)
    is_repeat = bool(known and known.get("turn") == turn and known["status"] != PENDING)
    made_from = take.entry["arguments"] if take.entry["reused"] else None
    receipt = ("id", "idempotency_key", "idempotency_hit", "status_url")
    use.announce("sume_receipt", {name: getattr(handle, name) for name in receipt})
    if made_from is not None:
        use.announce("sume_reused", {"id": handle.id, "made_from": made_from})

    options, history = fetching or tool.options, {"is_repeat": is_repeat, "made_from": made_from}
    if options.parks or not (options.waits or fetching):
        reply = describe(make_record(handle, PENDING if options.parks else SUBMITTED), history)
    else:
        reply = yield from follow(
            take.terms.session, handle, options.timeout, use.announce, history
        )
    assert reply.record
    reply.record.update({"key": take.key, "take": take.entry["take"], "turn": turn})
    if made_from is not None:
        reply.record["reused"] = True
    if known and known.get("turn") != turn:
        reply.record["delivery"] = known.get("delivery", 1) + 1
    return _left_to_wait(reply, options, use, history)


def get_result(options: Options, validator: Validator, scope: str, use: ToolUse) -> Flow[ToolReply]:
    """Fetch a generation by its id. `scope` is "workspace" or "business_id"."""
    context, wanted = use.context, validator.read(use.call["args"])["id"]
    shown = context.shown_purchase(context.calls[use.position])
    if shown and shown["tool"] in context.tools:  # The call answers a question.
        return (yield from generate(context.tools[shown["tool"]], use, options))
    session, records = options.session_for(context.scope), context.branch.records.values()
    known = next((record for record in records if record["id"].lower() == wanted.lower()), None)
    handle = to_handle(known) if known else JobHandle(id=wanted)
    # The reply is the same for a missing job and for someone else's, so it reveals nothing.
    no_such_job = f"Sume has no job {wanted!r:.80}. Use an id that a tool gave."
    if scope == "business_id":
        business_id, job_id = context.business_id(session.business_id), handle.id
        claim = yield from session.use_ledger(lambda ledger: ledger.find_by_job(job_id))
        if claim and claim.business_id == business_id and (known or _is_ours(claim, session)):
            handle = from_claim(claim)
        elif claim or not known:
            return ToolReply(no_such_job, is_error=True)
    try:
        timeout = 0 if options.parks else options.timeout
        reply = yield from follow(session, handle, timeout, use.announce, {})
    except (BadRequestError, InputError, NotFoundError):
        if known:
            raise
        return ToolReply(no_such_job, is_error=True)
    if known and "take" in known and reply.record:
        reply.record.update({"take": known["take"], "turn": context.branch.turn})
    return _left_to_wait(reply, options, use, {})


def follow(
    session: Session,
    handle: JobHandle,
    timeout: float,
    announce: Announce,
    history: Mapping[str, Any],
) -> Flow[ToolReply]:
    """Poll for up to `timeout` seconds, and describe the outcome. With 0, poll once."""
    try:
        result = yield from wait(
            session, handle, timeout, lambda progress: announce("sume_progress", asdict(progress))
        )
    except WaitTimeoutError:
        return describe(make_record(handle, PENDING), history)
    except JobFailedError as error:
        handle.idempotency_key = error.idempotency_key
        return describe(make_record(handle, error.status), history, error)
    handle.idempotency_key = result.idempotency_key
    return describe(make_record(handle, result.status, result), history, result)


def _left_to_wait(
    reply: ToolReply, options: Options, use: ToolUse, history: Mapping[str, Any]
) -> ToolReply:
    """If the graph must park, note in the record what the wait node needs for the final reply."""
    if options.parks and reply.record and reply.record["status"] == PENDING:
        note = {"version": AWAITED_VERSION, "deadline": time.time() + options.timeout}
        reply.record["wait"] = {**note, **history, "call": use.call["id"]}
    return reply


def _choose_and_buy(step: Step, use: ToolUse) -> Flow[tuple[Take, JobHandle]]:
    def is_approved(take: Take) -> bool:
        never_asks = take.terms.approve_above_micros is None
        return never_asks or is_yes(use.approver.answers.get(take.key))

    # A take is reserved only once it is approved. If another worker has bought something for the
    # same request meanwhile, the next pass gives another take.
    while True:
        take = yield from step.choose(use.position, is_approved)
        try:
            with report_recoverable_errors():
                if price := (yield from _price(take, use)):
                    yield from use.approver.require(use.position, take, price)
                elif take.is_new:  # It was bought before the lists knew of it.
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


def _price(take: Take, use: ToolUse) -> Flow[Price | None]:
    """Give the price, or `None` if it is paid for. Over the cap, tell the model what fits."""
    # The approval step has just found that it has no claim, so skip that lookup.
    has_no_claim = take.is_new and take.key in use.approver.answers
    try:
        return (yield from price_if_new(take, has_no_claim=has_no_claim))
    except SpendCapError as error:
        tool, session, *_ = take.terms
        yield from session.report("refused", take.intent.claim, error)
        if error.estimate_usd is None:
            raise
        advice = yield from describe_price_refusal(session, take.intent, error, tool.validator)
        raise Refusal(advice) from error


def _fetch_if_ours(take: Take) -> Flow[JobHandle | None]:
    """The client takes other budgets for another payer, but the customer's ids may be the same."""
    session, keys = take.terms.session, take.intent.keys
    claims = yield from session.use_ledger(lambda ledger: ledger.find_many(keys))
    if claims and all(_is_ours(claim, session) for claim in claims.values()):
        return (yield from buy(session, take.intent._replace(budgets=())))
    return None


def _is_ours(claim: Claim, session: Session) -> bool:
    ours = payer_of((budget.name for budget in session.budgets), session.tags)
    theirs = payer_of(map(budget_name, claim.budget_periods), claim.tags)
    return ids_of(theirs) <= ids_of(ours) and not is_another_payer(ours, theirs)
