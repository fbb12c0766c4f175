"""
Lets a reworded tool call reuse what was bought earlier for the same model input.

A real model words its call differently on each replay, which changes the key. So the ledger keeps
a purchase list for each model input, and a call looks there before it buys. See docs/replays.md.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from ..ledger.documents import DocumentUpdate, check_version
from ..ledger.records import Claim
from ..transport.flow import Flow
from .host import ModelInput
from .matching import Purchase, digest, match
from .messages import CALL_AGAIN, Refusal
from .paid_tool import Order, OrderMaker

KIND = "purchases"
VERSION = 1

#: These limit the size of a list, and the work for a request that is delivered again.
_MAX_ALIASES = 32
_MAX_OLDER_LISTS = 50


class Choice(NamedTuple):
    """The order that a call gets: its own, or an earlier purchase that it reuses."""

    order: Order
    #: What the call would buy as it is worded.
    as_worded: Order
    #: The purchase list's name and the request's digest, to store in the call's record. Set only if
    #: reuse is on for the call.
    list_name: str | None = None
    request: str | None = None
    #: Whether the ledger is known to hold a claim for it, so that it needs no price or approval.
    is_claimed: bool = False
    #: `False` if the list was only read. The call must reserve its choice before it buys.
    is_reserved: bool = True

    @property
    def is_reused(self) -> bool:
        return self.order.key != self.as_worded.key


Choices = dict[int, Choice | Refusal]


def preview(maker: OrderMaker) -> Flow[Choices]:
    """Give what each call of the tool would get, by position. Nothing is written."""
    return reserve(maker, None, lambda key: False)


def reserve(
    maker: OrderMaker, position: int | None, is_allowed: Callable[[str], bool]
) -> Flow[Choices]:
    """Like `preview`, but also store the choice for `position` if `is_allowed` accepts its key."""
    context, orders = maker.context, maker.orders()
    calls = [p for p, order in orders.items() if isinstance(order, Order) and position in (p, None)]
    can_reuse = maker.tool.reuses and any(context.calls[p].is_from_model for p in calls)
    if context.model_input is None or not can_reuse:
        return _as_worded(orders)
    lists = _PurchaseLists(maker, context.model_input, orders)

    def change(update: DocumentUpdate) -> Choices:
        return lists.choose(update, position, is_allowed)

    return (
        yield from maker.session.use_ledger(
            lambda ledger: ledger.update_documents(KIND, lists.names, change)
        )
    )


def release(maker: OrderMaker, choice: Choice) -> Flow[None]:
    """Remove a purchase that was reserved and not made, so that no later call is matched to it."""
    name, key = choice.list_name, choice.order.key
    if name is None or choice.is_claimed or not choice.is_reserved:
        return

    def change(update: DocumentUpdate) -> None:
        if not _is_live(update.claims([key]).get(key)):
            _write(update, name, [p for p in _read(update, name) if p["key"] != key])

    yield from maker.session.try_record(
        lambda ledger: ledger.update_documents(KIND, [name], change), f"that {key} was not bought"
    )


class _PurchaseLists:
    """The purchase list for one model input, and older lists whose purchases may be reused."""

    def __init__(
        self, maker: OrderMaker, model_input: ModelInput, orders: Mapping[int, Order | Refusal]
    ) -> None:
        self._maker, self._input, self._orders = maker, model_input, orders
        context = maker.context
        records, turn, first_take = context.history
        scope = (context.business_id, context.label)
        self._received = {record["key"] for record in records if record.get("turn") == turn}

        self._request = None
        if model_input.request_id:
            self._request = digest(scope, model_input.request_id, model_input.prompt)
        elif model_input.message_id:
            self._request = digest(scope, model_input.message_id, model_input.context)
        same_request = [r for r in records if self._request and r.get("request") == self._request]

        # A new turn can have the same words as a replay. The keys that earlier requests received
        # are what distinguishes the two.
        earlier = {r["key"] for r in records} - self._received - {r["key"] for r in same_request}
        situation = (scope, maker.tool.name, sorted(filter(None, earlier)), first_take)
        self._name = digest(situation, model_input.context)
        self._after_errors = [digest(situation, failed) for failed in model_input.failed_contexts]
        # A message that is sent again with its old id replaces the original in the history. So we
        # cannot see which request was repeated, and must consider them all.
        delivered = records if model_input.repeats_conversation else same_request
        older = dict.fromkeys(r["purchase_list"] for r in delivered if "purchase_list" in r)
        self._older = list(older)[-_MAX_OLDER_LISTS:]
        self.names = list(dict.fromkeys([self._name, *self._older, *self._after_errors]))

    def choose(
        self, update: DocumentUpdate, position: int | None, is_allowed: Callable[[str], bool]
    ) -> Choices:
        """Match all the message's calls at once. Each call runs this and gets the same pairs."""
        stored = {name: _read(update, name) for name in self.names}
        everything = [purchase for purchases in stored.values() for purchase in purchases]
        # A new request id buys again, even if the model happens to use the same words.
        others = {p["key"] for p in everything if p["reserved"] and not self._is_this_request(p)}
        others -= self._received
        orders = self._maker.orders(skip=others) if others else self._orders
        valid = {p: order for p, order in orders.items() if isinstance(order, Order)}
        own = {p: order for p, order in valid.items() if self._maker.context.calls[p].is_from_model}

        keys = {*(purchase["key"] for purchase in everything), *(o.key for o in own.values())}
        claims = update.claims(keys) if everything else {}
        claimed = {key for key, claim in claims.items() if _is_live(claim)}
        usable = self._usable(stored, claims)
        for edited in valid.keys() - own.keys():
            usable.pop(valid[edited].key, None)
        matches = match(
            own,
            [purchase for purchase, _ in usable.values()],
            received=self._received,
            claimed=claimed,
            user_text=self._input.user_text,
        )

        chosen = dict(own)
        for p, purchase in matches.items():
            if purchase and (purchase["reserved"] or purchase["key"] in claimed):
                chosen[p] = usable[purchase["key"]][1]
        # Similarity is a guess. After a guess, let the model look at the results before we buy.
        if any(
            order.arguments != own[p].arguments and order.key not in self._received
            for p, order in chosen.items()
        ):
            chosen = {p: order for p, order in chosen.items() if p in matches}

        key = chosen[position].key if position in chosen else None
        writes = position is not None and (key is None or key in claimed or is_allowed(key))
        if writes:
            purchases = {purchase["key"]: purchase for purchase in stored[self._name]}
            for p, order in chosen.items():
                is_reserved = p == position or order.key in claimed or order.key != own[p].key
                self._add(purchases, order, own[p], matches.get(p), is_reserved=is_reserved)
            _write(update, self._name, list(purchases.values()))

        choices = _as_worded(orders) | {p: Refusal(CALL_AGAIN) for p in own}
        for p, order in chosen.items():
            choices[p] = Choice(
                order, own[p], self._name, self._request, order.key in claimed, writes
            )
        return choices

    def _usable(
        self, stored: Mapping[str, list[Purchase]], claims: Mapping[str, Claim]
    ) -> dict[str, tuple[Purchase, Order]]:
        """Return the purchases that a call may get, each with the order that fetches it."""
        usable = {}
        for name, purchases in stored.items():
            for purchase in purchases:
                key, claim = purchase["key"], claims.get(purchase["key"])
                if key in usable or not self._may_use(name, purchase, claim):
                    continue
                with suppress(Refusal):
                    arguments, _ = self._maker.tool.read(purchase["arguments"])
                    order = self._maker.order(arguments, purchase["take"])
                    # The key differs if a run's cap, the label or a fixed field has changed.
                    if order.key == key:
                        aliases = purchase["aliases"] if name == self._name else []
                        usable[key] = (purchase | {"aliases": aliases}, order)
        return usable

    def _may_use(self, list_name: str, purchase: Purchase, claim: Claim | None) -> bool:
        if not self._is_this_request(purchase) or (claim and claim.state == "refused"):
            return False
        if list_name == self._name:
            return True  # If it has no claim, another worker is about to make one.
        if claim is None:
            return False
        if list_name in self._older:
            return True
        # A tool raised, and a wrapper told the model to try again. That must not buy again.
        waits = self._maker.tool.waiting.timeout is not None
        return claim.state == "open" or (waits and claim.job_status is None)

    def _is_this_request(self, purchase: Purchase) -> bool:
        """A replay from a checkpoint often has no request id, so a call without one fits any."""
        return self._input.request_id in (None, purchase["request_id"])

    def _add(
        self,
        purchases: dict[str, Purchase],
        order: Order,
        own: Order,
        matched: Purchase | None,
        *,
        is_reserved: bool,
    ) -> None:
        if matched and matched["key"] != order.key:  # It is another call's placeholder.
            if not is_reserved:
                return
            del purchases[matched["key"]]
            matched = None
        purchase = matched or Purchase(
            key=order.key,
            take=order.take,
            arguments=order.arguments,
            request_id=self._input.request_id,
            aliases=[],
            reserved=False,
        )
        aliases = purchase["aliases"]
        if order.key != own.key and digest(own.key) not in aliases:
            aliases = [*aliases, digest(own.key)][-_MAX_ALIASES:]
        reserved = purchase["reserved"] or is_reserved
        purchases[order.key] = purchase | {"aliases": aliases, "reserved": reserved}


def _as_worded(orders: Mapping[int, Order | Refusal]) -> Choices:
    return {p: Choice(o, o) if isinstance(o, Order) else o for p, o in orders.items()}


def _is_live(claim: Claim | None) -> bool:
    return claim is not None and claim.state != "refused"


def _read(update: DocumentUpdate, name: str) -> list[Purchase]:
    document = update.found.get(name, {"version": VERSION, "purchases": []})
    check_version(document, VERSION, "a purchase list")
    purchases: list[Purchase] = document["purchases"]
    return purchases


def _write(update: DocumentUpdate, name: str, purchases: list[Purchase]) -> None:
    if purchases != _read(update, name):
        keys = [purchase["key"] for purchase in purchases]
        document = {"version": VERSION, "claim_keys": keys, "purchases": purchases}
        update.written[name] = document if purchases else None
