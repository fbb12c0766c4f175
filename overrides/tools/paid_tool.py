"""A paid method with its options (`PaidTool`), and what each call would buy (`Order`). No I/O."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, Literal, NamedTuple, TypeAlias

from ..client.paid_method import PaidMethod
from ..errors import InputError, SpendCapError
from ..ledger.budgets import Budget, read_budgets, read_tags
from ..money import to_micros
from ..paid.prepare import Intent, prepare, read_cap
from ..runtime.call import CAP_FIELD, Usd
from ..transport.settings import read_name, read_seconds
from .host import Context
from .messages import Refusal, short_message
from .repeats import number_takes, take_name, unused_takes
from .schema import ANOTHER_TAKE, field_names, is_application_only_field, read_models, tool_schema
from .validation import InvalidArguments, Validator

#: The most that one call may cost: dollars, or a function of the state that returns dollars.
Cap: TypeAlias = Usd | Callable[[Any], Usd]


class Waiting(NamedTuple):
    """The `wait` and `wait_timeout` options."""

    mode: bool | Literal["interrupt"]
    #: How long the tool itself polls, or `None` if it returns at once.
    timeout: float | None
    #: With "interrupt", how long the host waits after the tool has returned.
    host_timeout: float | None = None


def read_waiting(wait: object, wait_timeout: float) -> Waiting:
    if wait is True:
        return Waiting(True, read_seconds(wait_timeout, "wait_timeout", zero=True))
    if wait is False:
        return Waiting(False, None)
    if isinstance(wait, str) and wait.strip().lower() == "interrupt":
        return Waiting("interrupt", None, read_seconds(wait_timeout, "wait_timeout", zero=True))
    raise InputError(
        f'wait must be True, False or "interrupt", not {wait!r}. Seconds go in wait_timeout.'
    )


def read_choice(given: object, name: str, choices: Collection[str]) -> str:
    choice = given.strip().lower() if isinstance(given, str) else ""
    if choice not in choices:
        raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {given!r:.80}.")
    return choice


def read_reuse(on_reword: object) -> bool:
    return read_choice(on_reword, "on_reword", ("reuse", "buy")) == "reuse"


def read_fixed(fixed: object) -> dict[str, Any]:
    if not isinstance(fixed, Mapping | None):
        raise InputError(f"fixed must be a dict of field names and values, not {fixed!r:.80}.")
    return dict(fixed or {})


def fixable_fields(method: str) -> set[str]:
    return {*field_names(method), "extra_body"}


def read_arguments(validator: Validator, arguments: object) -> dict[str, Any]:
    try:
        return validator.read(arguments)
    except InvalidArguments as error:
        raise Refusal(str(error)) from None


class PaidTool:
    def __init__(
        self,
        method: PaidMethod,
        name: str,
        *,
        cap: Cap,
        waiting: Waiting,
        approve_above_usd: Usd | None,
        allow_unpriced: bool,
        on_reword: str,
        fixed: Mapping[str, Any] | None,
        models: Iterable[str] | None,
        budgets: Iterable[Budget] | Callable[[Any], Iterable[Budget]] | None,
        tags: Mapping[str, str] | Callable[[Any], Mapping[str, str]] | None,
    ) -> None:
        if not callable(cap):
            read_cap(cap)
        self.approve_above_micros = to_micros(approve_above_usd)
        if approve_above_usd is not None and self.approve_above_micros is None:
            raise InputError(
                f"approve_above_usd must be 0 or more dollars, or None, not {approve_above_usd!r}."
            )
        if not isinstance(allow_unpriced, bool):
            raise InputError(f"allow_unpriced must be True or False, not {allow_unpriced!r}.")
        self.fixed = read_fixed(fixed)
        if unknown := sorted(map(str, self.fixed.keys() - fixable_fields(method.name))):
            raise InputError(f"{method.name} has no field {', '.join(unknown)}. Correct fixed=.")
        self.name = name
        self.method = method
        self.session = method.session
        self.validator = Validator(tool_schema(method.name, self.fixed, read_models(models)))
        self.cap = cap
        self.waiting = waiting
        self.allow_unpriced = allow_unpriced
        self.reuses = read_reuse(on_reword)
        self.budgets = budgets if callable(budgets) else read_budgets(budgets)
        self.tags = tags if callable(tags) else read_tags(tags)

    def read(self, given: object) -> tuple[dict[str, Any], bool]:
        """Return a call's cleaned arguments, and its `another_take`. Raises `Refusal`."""
        arguments = read_arguments(self.validator, given)
        wants_another = arguments.pop(ANOTHER_TAKE, False)
        # If the whole body is one argument, the schema cannot hide the fields inside it.
        body = arguments.get("body")
        names = body if isinstance(body, dict) else ()
        if hidden := [name for name in names if is_application_only_field(name)]:
            raise Refusal(f"Leave out {', '.join(hidden)}: only the application can set that.")
        return arguments, wants_another


class Order(NamedTuple):
    """One take of one request, ready to be bought."""

    intent: Intent
    take: int
    #: The cleaned arguments, without the fixed ones.
    arguments: dict[str, Any]
    wants_another: bool = False

    @property
    def key(self) -> str:
        return self.intent.key


class OrderMaker:
    """Turns the calls of one tool in one step into orders."""

    def __init__(self, tool: PaidTool, context: Context) -> None:
        self.tool = tool
        self.context = context
        self._options = {
            "business_id": context.business_id,
            CAP_FIELD: _for_state(tool.cap, context),
            "allow_unpriced": tool.allow_unpriced,
        }
        read_cap(self._options[CAP_FIELD])
        budgets, tags = _for_state(tool.budgets, context), _for_state(tool.tags, context)
        self.session = tool.session.with_options(budgets=budgets, tags=tags)

    def order(self, arguments: dict[str, Any], take: int) -> Order:
        """Raises `Refusal` for the model's mistake, and a `SumeError` for the application's."""
        call, options = self.tool.method.build({**arguments, **self.tool.fixed, **self._options})
        name = read_name(take_name(take, self.context.label), "sume_take")
        try:
            intent = prepare(self.session, call, options._replace(take=name))
        except (InputError, SpendCapError) as error:  # The options are checked, so it is the body.
            raise Refusal(short_message(error)) from error
        earlier = intent.claim_with_all_fields
        if earlier and any(record["key"] == earlier.key for record in self.context.history.records):
            # The branch received this take before `ignore_in_key` was turned on.
            intent = intent._replace(claim=earlier, claim_with_all_fields=None)
        return Order(intent, take, arguments)

    def orders(self, skip: Collection[str] = ()) -> dict[int, Order | Refusal]:
        """Return what each call would buy as it is worded, by position. No key is in `skip`."""
        calls = dict(enumerate(self.context.calls))
        written = {}
        for position, call in calls.items():
            if call.written.name == self.tool.name:
                with suppress(Refusal):
                    written[position] = self.tool.read(call.written.arguments)

        orders: dict[int, Order | Refusal] = {}
        taken: set[str] = set()
        # Edited calls choose last, because a call in another task may not know about the edit.
        for position in sorted(calls, key=lambda p: calls[p].executed != calls[p].written):
            if calls[position].executed.name == self.tool.name:
                try:
                    orders[position] = order = self._order_at(position, written, skip, taken)
                    taken.add(order.key)
                except Refusal as refusal:
                    orders[position] = refusal
        return dict(sorted(orders.items()))

    def _order_at(
        self,
        position: int,
        written: Mapping[int, tuple[dict[str, Any], bool]],
        skip: Collection[str],
        taken: Collection[str],
    ) -> Order:
        arguments, wants_another = self.tool.read(self.context.calls[position].executed.arguments)
        if wants_another and self.context.state is None:
            raise Refusal(f"{ANOTHER_TAKE} needs the graph's state: run the tool in a ToolNode.")
        order_of = cache(partial(self.order, arguments))

        def key_of(take: int) -> str:
            return order_of(take).key

        # Compare the calls as written: a wrapper that edits one of them edits its copies too.
        mine = written[position][0] if position in written else None
        identical = {p: another for p, (other, another) in written.items() if other == mine}
        identical[position] = wants_another
        takes = number_takes(list(identical.values()), key_of, self.context.history, skip)
        take = takes[list(identical).index(position)]
        if key_of(take) in taken:  # An edit made it the same as another call.
            take = next(unused_takes(key_of, self.context.history, {*skip, *taken}))
        return order_of(take)._replace(wants_another=wants_another)


def _for_state(option: object, context: Context) -> Any:
    return option(context.state) if callable(option) else option
