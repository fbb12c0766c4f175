"""A paid method on the host's terms, and what a model's call of it would buy. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from langchain_core.messages import ToolCall

from ..client.paid_method import PaidMethod
from ..errors import InputError, SpendCapError
from ..money import to_micros
from ..paid.prepare import Intent, prepare, read_cap
from ..runtime.call import CAP_FIELD, Call, PaidOptions, Usd
from ..transport.settings import read_name
from .arguments import ANOTHER_TAKE, field_names, is_hosts, parameters
from .branch import Branch
from .replies import Refusal, brief
from .takes import name_take, number_takes
from .validation import Validator

Cap: TypeAlias = Usd | Callable[[Any], Usd]


class Order(NamedTuple):
    intent: Intent
    take: int
    #: The method's arguments, as they were tidied.
    arguments: dict[str, Any]


class Offer:
    def __init__(
        self,
        method: PaidMethod,
        name: str,
        *,
        cap: Cap,
        approve_above_usd: Usd | None,
        allow_unpriced: bool,
        fixed: Mapping[str, Any],
    ) -> None:
        if not callable(cap):
            read_cap(cap)
        self.approve_above_micros = to_micros(approve_above_usd)
        if approve_above_usd is not None and self.approve_above_micros is None:
            raise InputError(
                f"approve_above_usd must be dollars from 0, or None, not {approve_above_usd!r}."
            )
        if not isinstance(allow_unpriced, bool):
            raise InputError(f"allow_unpriced must be True or False, not {allow_unpriced!r}.")
        if strays := sorted(fixed.keys() - {*field_names(method.name), "extra_body"}):
            raise InputError(f"fixed takes fields of {method.name}, and not {', '.join(strays)}.")
        self.name = name
        self.session = method.session
        self.validator = Validator(parameters(method.name, fixed))
        self._method = method
        self._cap = cap
        self._allow_unpriced = allow_unpriced
        self._fixed = dict(fixed)

    def order(self, branch: Branch, call: ToolCall) -> Order:
        """Raises `Refusal` for a fault of the model's, and a `SumeError` for one of the host's."""
        arguments, wants_another = self._read(call)
        if wants_another and branch.state is None:
            raise Refusal(f"{ANOTHER_TAKE} needs the graph's state: run the tool in a ToolNode.")
        request, terms = self._capture(branch, arguments)

        @cache
        def intent_of(number: int) -> Intent:
            take = read_name(name_take(number, branch.label), "sume_take")
            try:
                return prepare(self.session, request, terms._replace(take=take))
            except (InputError, SpendCapError) as error:  # the terms are checked, so it is the body
                raise Refusal(brief(error)) from error

        twins, place = self._twins(branch, call)
        twins[place] = wants_another
        records = branch.records_before_step
        take = number_takes(twins, lambda n: intent_of(n).key, records, branch.turn)[place]
        return Order(intent_of(take), take, {**arguments, **self._fixed})

    def _read(self, call: ToolCall) -> tuple[dict[str, Any], bool]:
        arguments = self.validator.read(call["args"])
        wants_another = arguments.pop(ANOTHER_TAKE, False)
        # Where a body is one argument, its fields lie a level below the schema's trimming.
        body = arguments.get("body")
        if hosts := [name for name in body if is_hosts(name)] if isinstance(body, dict) else []:
            raise Refusal(f"Leave out {', '.join(hosts)}: only the host can set that.")
        return arguments, wants_another

    def _capture(self, branch: Branch, arguments: dict[str, Any]) -> tuple[Call, PaidOptions]:
        if branch.state is None and "langgraph_node" in branch.config.get("metadata", {}):
            raise InputError(
                f"{self.name} was invoked by a node of your own, so it cannot see the business id "
                "or the takes in the state. Run it in a SumeToolNode, or call the client instead."
            )
        if branch.business_id is None:
            raise (Refusal if branch.state is None else InputError)(
                f"{self.name} needs a business id, which keeps one order apart from another. Run "
                "the graph with a thread_id, or declare and set business_id in its state."
            )
        cap = self._cap(branch.state) if callable(self._cap) else self._cap
        read_cap(cap)
        terms = {
            CAP_FIELD: cap,
            "business_id": branch.business_id,
            "allow_unpriced": self._allow_unpriced,
        }
        return self._method.build({**arguments, **self._fixed, **terms})

    def _twins(self, branch: Branch, call: ToolCall) -> tuple[list[bool], int]:
        """Return `another_take` for each such call in the message, and the place of this one."""
        read = {}
        for other in branch.calls:
            try:
                if other["name"] == self.name:
                    read[other["id"]] = self._read(other)
            except Refusal:
                continue
        if call["id"] not in read:
            return [False], 0
        # As the model wrote it, since a wrapper that edits this call edits its twins too.
        written = read[call["id"]][0]
        twins = {id_: another for id_, (arguments, another) in read.items() if arguments == written}
        return list(twins.values()), list(twins).index(call["id"])
