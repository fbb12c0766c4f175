"""A paid method with its options, as a tool. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from ..client.checks import method_fields
from ..client.paid_method import PaidMethod
from ..errors import InputError, SpendCapError
from ..ledger.budgets import Budget, read_budgets, read_tags
from ..ledger.records import tenant_of
from ..money import to_micros
from ..paid.prepare import Intent, prepare, read_cap
from ..runtime.call import CAP_FIELD, Usd
from ..session import Session
from ..transport.settings import read_name, read_seconds
from .messages import Refusal, short_message
from .records import BUDGET, digest
from .schema import ANOTHER_TAKE, is_application_only_field, read_models, tool_schema
from .validation import Validator

#: The tag in which a claim keeps `Scope.customer`.
CUSTOMER_TAG = "sume_customer"
#: The most that one call may cost: dollars, or a function of the state that returns dollars.
Cap: TypeAlias = Usd | Callable[[Any], Usd]


def read_choice(given: object, name: str, choices: Collection[str]) -> str:
    choice = given.strip().lower() if isinstance(given, str) else ""
    if choice not in choices:
        raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {given!r:.80}.")
    return choice


def read_fixed(fixed: object) -> dict[str, Any]:
    if not isinstance(fixed, Mapping | None):
        raise InputError(f"fixed must be a dict of field names and values, not {fixed!r:.80}.")
    return dict(fixed or {})


def fixable_fields(method: str) -> set[str]:
    return {*method_fields(method), "extra_body"}


class Options:
    """What the tools of one `sume_tools` share. The public `sume_tool` describes each argument."""

    def __init__(
        self,
        session: Session,
        cap: Cap,
        wait: bool | Literal["interrupt"],
        wait_timeout: float,
        approve_above_usd: Usd | None,
        on_reword: str,
        models: Iterable[str] | None,
        budgets: Iterable[Budget] | Callable[[Any], Iterable[Budget]] | None,
        tags: Mapping[str, str] | Callable[[Any], Mapping[str, str]] | None,
    ) -> None:
        self.session, self.cap = session, cap
        if not callable(cap):
            read_cap(cap)
        self.waits, self.parks = wait is not False, str(wait).strip().lower() == "interrupt"
        if not (self.parks or isinstance(wait, bool)):
            raise InputError(
                f'wait must be True, False or "interrupt", not {wait!r}. Give seconds as '
                "wait_timeout."
            )
        self.timeout = read_seconds(wait_timeout, "wait_timeout", zero=True) if self.waits else 0
        self.approve_above_micros = to_micros(approve_above_usd)
        if approve_above_usd is not None and self.approve_above_micros is None:
            raise InputError(
                f"approve_above_usd must be 0 or more dollars, or None, not {approve_above_usd!r}."
            )
        self.reuses = read_choice(on_reword, "on_reword", ("reuse", "buy")) == "reuse"
        self.models = read_models(models)
        self.budgets = budgets if callable(budgets) else read_budgets(budgets)
        self.tags = tags if callable(tags) else read_tags(tags)

    def session_for(self, scope: Scope) -> Session:
        """Add up the budgets and tags, from the outermost graph's to these."""
        session = self.session
        for each, state in (*scope.parents, (self, scope.state)):
            budgets = each.budgets(state) if callable(each.budgets) else each.budgets
            tags = each.tags(state) if callable(each.tags) else each.tags
            session = session.with_options(budgets=each.session.budgets, tags=each.session.tags)
            session = session.with_options(budgets=budgets, tags=tags)
        customer = {CUSTOMER_TAG: " ".join(scope.customer)} if scope.customer else None
        return session.with_options(tags=customer)

    def approval_threshold(self, parents: Iterable[tuple[Options, Any]]) -> int | None:
        """A subagent is held to the lowest threshold of the graphs around it."""
        thresholds = (each.approve_above_micros for each, _ in (*parents, (self, None)))
        return min((micros for micros in thresholds if micros is not None), default=None)


class Scope(NamedTuple):
    """Where a tool runs."""

    #: Passed to options that are functions. `None` outside an agent.
    state: Any
    #: The options and the state of each graph around this one that has Sume's tools.
    parents: Sequence[tuple[Options, Any]]
    #: Digests of the user's and the tenant's ids.
    customer: Sequence[str]
    #: With a new label, the same request is bought again.
    label: str | None


def payer_of(budget_names: Iterable[str], tags: Mapping[str, str]) -> list[str]:
    """Return what `Request.payer` holds for a session or a claim."""
    ids = [digest("tenant", name) for name in [tenant_of(tags)] if name]
    ids += tags.get(CUSTOMER_TAG, "").split()
    return sorted({*ids, *(BUDGET + digest(name) for name in budget_names)})


class PaidTool:
    def __init__(
        self, method: PaidMethod, name: str, options: Options, fixed: object, allow_unpriced: bool
    ) -> None:
        self.method, self.name, self.options = method, name, options
        self.fixed, self.allow_unpriced = read_fixed(fixed), allow_unpriced
        if not isinstance(allow_unpriced, bool):
            raise InputError(f"allow_unpriced must be True or False, not {allow_unpriced!r}.")
        if unknown := sorted(map(str, self.fixed.keys() - fixable_fields(method.name))):
            raise InputError(f"{method.name} has no field {', '.join(unknown)}. Correct fixed=.")
        self.validator = Validator(tool_schema(method.name, self.fixed, options.models))

    def read(self, given: object) -> tuple[dict[str, Any], bool]:
        """Return a call's cleaned arguments, and its `another_take`. Raises `Refusal`."""
        arguments = self.validator.read(given)
        wants_another = arguments.pop(ANOTHER_TAKE, False)
        # If the whole body is one argument, the schema cannot hide the fields inside it.
        body = arguments.get("body")
        names = body if isinstance(body, dict) else ()
        if hidden := [name for name in names if is_application_only_field(name)]:
            raise Refusal(f"Leave out {', '.join(hidden)}: only the application can set that.")
        return arguments, wants_another

    def terms(self, scope: Scope, business_id: str) -> Terms:
        options = self.options
        cap = options.cap(scope.state) if callable(options.cap) else options.cap
        read_cap(cap)
        session, lowest = options.session_for(scope), options.approval_threshold(scope.parents)
        return Terms(self, session, lowest, cap, business_id, scope.label)


class Terms(NamedTuple):
    """A tool's options in one step, now that those that depend on the state are known."""

    tool: PaidTool
    session: Session
    approve_above_micros: int | None
    cap: Usd
    business_id: str
    label: str | None

    def intent(self, arguments: dict[str, Any], take: int) -> Intent:
        """Raises `Refusal` for the model's mistake, and a `SumeError` for the application's."""
        tool, ours = self.tool, {CAP_FIELD: self.cap, "business_id": self.business_id}
        ours["allow_unpriced"] = tool.allow_unpriced
        call, options = tool.method.build(arguments | tool.fixed | ours)
        # The name is hashed into the key, so it is a stored format.
        name = read_name(take if self.label is None else f"{self.label}#{take}", "sume_take")
        try:
            return prepare(self.session, call, options._replace(take=name))
        except (InputError, SpendCapError) as error:  # The options are checked, so it is the body.
            raise Refusal(short_message(error)) from error
