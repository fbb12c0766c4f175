"""
Runs `decision.decide` against the ledger, once for all the calls of a model's message.

The ledger keeps lists of entries. A step reads them all in one round trip, and adds to each:

    message, request   the entries of one request, under each of its names. They are never cut
    words              the latest entries for the same words at the same point of a conversation
    conversation       what a thread paid for and may not have received
    wording            the takes of one call that are in use, and the latest one's entry
    slot               the entry that won the right to buy
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

from ..ledger.documents import DocumentUpdate, check_version
from ..ledger.state_machine import LedgerStateMachine
from ..paid.prepare import Intent, unsigned
from ..tools.attachments import NotUploaded, with_urls
from ..tools.decision import PROMPTS, TABLE, Known, Plan, Relation, Wish, decide, public_id
from ..tools.messages import ANSWERED, GET_RESULT, TAKEN, Question, Refusal
from ..tools.paid_tool import PaidTool, Terms, payer_of
from ..tools.records import Entry, Request, digest
from ..tools.schema import ANOTHER_TAKE
from ..transport.flow import Flow
from . import format_1
from .context import GraphContext, StepCall

KIND = "purchases"
VERSION = 2

#: A list keeps each purchase's first entry and its latest ones, up to this many in all.
_MAX_HOLDERS = 8
#: How many entries of other requests a shared list keeps.
_MAX_OTHERS = 8


class Take(NamedTuple):
    """The purchase that a call gets: an earlier one, or a new one."""

    terms: Terms
    intent: Intent
    entry: Entry
    #: Whether it is known to be paid for. Then it needs no price or approval.
    is_bought: bool
    #: Whether the lists have just shown that no call has tried to buy it.
    is_new: bool

    @property
    def key(self) -> str:
        return self.entry["key"]


def step_of(context: GraphContext, tool: PaidTool) -> Step:
    """Return the step that `tool` shares with the tools of the same ledger and business id."""

    def account(tool: PaidTool) -> tuple[int, str]:
        session = tool.options.session
        return id(session.ledger), context.business_id(session.business_id)

    if (ours := account(tool)) not in context.steps:
        tools = [each for each in (*context.tools.values(), tool) if account(each) == ours]
        terms = {each.name: each.terms(context.scope, ours[1]) for each in tools}
        context.steps.setdefault(ours, Step(context, terms, ours[1]))
    step: Step = context.steps[ours]
    return step


class Step:
    """The paid calls of one message. The first to run plans for all, so the work is linear."""

    def __init__(self, context: GraphContext, terms: Mapping[str, Terms], business_id: str) -> None:
        self._context, self.terms, self._business_id = context, terms, business_id
        sessions = [each.session for each in terms.values()]
        payer = {name for s in sessions for name in payer_of((b.name for b in s.budgets), s.tags)}
        self._request = context.request | {"payer": sorted(payer)}
        self._session = sessions[0]
        reuses = any(each.tool.options.reuses for each in terms.values())
        # A subagent, or a run with no checkpointer, has no records of earlier requests' takes.
        lacks_records = context.place.has_neighbours or self._request["id"] is not None
        self._uses_lists = (reuses or lacks_records) and context.state is not None
        self._lock = threading.Lock()
        #: Entries hold no URL's signature. These are the arguments as they are sent, by digest.
        self._signed: dict[str, dict[str, Any]] = {}
        #: The calls that `_outcomes` was made for. It is empty when a new plan is needed.
        self._planned: list[StepCall] = []
        self._outcomes: dict[int, Take | Refusal] = {}
        #: By slot, the entries that are known to have won one.
        self._winners: dict[str, Entry] = {}
        self._foreign: set[str] = set()

    def preview(self) -> Flow[dict[int, Take | Refusal]]:
        """Give what each call would get, by position."""
        if not self._planned:
            # A neighbour must not choose the same key while a person is asked about it.
            yield from self._plan(None, writes=self._context.place.has_neighbours)
        return self._outcomes

    def choose(self, position: int, is_allowed: Callable[[Take], bool]) -> Flow[Take]:
        """Give the call's take, or raise `Refusal`. If `is_allowed`, it may be reserved as well."""
        if not self._is_planned(position):
            yield from self._plan(position, is_allowed)
        if isinstance(outcome := self._outcomes[position], Refusal):
            raise outcome
        self._outcomes[position] = outcome._replace(is_new=False)
        return outcome

    def reserve(self, take: Take) -> Flow[bool]:
        """Win the take's slot. If another worker has won it, the call must choose again."""
        slot = take.entry["slot"]
        winner = self._winners.get(slot)
        if self._uses_lists and not (winner and winner["key"] == take.key):
            change = partial(_fill, entry=take.entry)
            self._winners[slot] = yield from self._session.use_ledger(
                lambda ledger: ledger.update_documents(KIND, [slot], change)
            )
            if self._winners[slot]["key"] != take.key:
                self._planned = []
                return False
        return True

    def release(self, take: Take) -> Flow[None]:
        """Free the slot of a take that was certainly not bought, so that nobody buys its words."""
        slot, key = take.entry["slot"], take.key

        def change(update: DocumentUpdate) -> None:
            if [entry["key"] for entry in _entries(update, slot)] == [key]:
                update.written[slot] = None

        if self._winners.pop(slot, None):
            yield from self._session.try_record(
                lambda ledger: ledger.update_documents(KIND, [slot], change),
                f"that {key} was not bought",
            )

    def give_up(self, take: Take) -> None:
        """Note that the take's key is another customer's, so that the call gets the next one."""
        self._foreign.add(take.key)
        self._planned = []

    def upload_again(self, take: Take) -> bool:
        """Sume cannot read a file of the take. Return whether one of ours can be uploaded again."""
        arguments = str(take.entry["arguments"])
        renewed = [each for each in self._context.attachments if each.expire_if_in(arguments)]
        if renewed:
            self._planned = []
        return bool(renewed)

    def _is_planned(self, position: int) -> bool:
        return self._planned[position : position + 1] == [self._context.calls[position]]

    def _plan(
        self,
        position: int | None,
        is_allowed: Callable[[Take], bool] = bool,
        *,
        writes: bool = True,
    ) -> Flow[None]:
        def work(ledger: LedgerStateMachine) -> None:
            with self._lock:
                if position is not None and self._is_planned(position):
                    return  # Another call has planned while this one waited.
                # If a call gives up its take meanwhile, it replaces this list, and plans again.
                planning: list[StepCall] = []
                self._planned = planning
                calls = list(self._context.calls)
                wishes, outcomes = self._read(calls)
                if wishes:
                    outcomes |= self._decide(ledger, wishes, position, is_allowed, writes)
                self._outcomes = outcomes
                planning += calls if writes else []

        while True:
            try:
                return (yield from self._session.use_ledger(work))
            except NotUploaded as missing:
                yield from missing.args[0].upload(self._session)

    def _read(self, calls: Sequence[StepCall]) -> tuple[dict[int, Wish], dict[int, Take | Refusal]]:
        wishes: dict[int, Wish] = {}
        refusals: dict[int, Take | Refusal] = {}
        # Edited calls choose last, because a call in another task may not know about the edit.
        for position, call in sorted(enumerate(calls), key=lambda pair: pair[1].input is None):
            # To take a purchase by its id is to repeat its arguments.
            if shown := self._context.shown_purchase(call):
                call = call._replace(name=shown["tool"], arguments=shown["arguments"])
            try:
                if call.name in self.terms:
                    wishes[position] = self._wish(call)
            except Refusal as refusal:
                refusals[position] = refusal
        return wishes, refusals

    def _wish(self, call: StepCall) -> Wish:
        tool = self.terms[call.name].tool
        arguments, wants_another = tool.read(call.arguments)
        signed = with_urls(arguments, self._context.attachments)
        arguments = {k: v if k in PROMPTS else unsigned(v) for k, v in signed.items()}
        self._signed[digest(arguments)] = signed
        if wants_another and self._context.state is None:
            raise Refusal(f"{ANOTHER_TAKE} needs the graph's state: run the tool in a ToolNode.")
        key_of = cache(partial(self._key, call.name, arguments))
        entry = Entry(
            key=key_of(0),
            take=0,
            tool=call.name,
            arguments=arguments,
            wording=key_of(0),
            slot=digest(call.holder, key_of(0)),
            request=self._request,
            input=call.input if tool.options.reuses else None,
            holder=call.holder,
            path=self._context.place.path,
            callers=call.callers,
            waits=tool.options.waits,
            reused=False,
            declined=[],
        )
        return Wish(entry, key_of, wants_another)

    def _intents(self, tool: str, arguments: dict[str, Any], take: int) -> Iterator[Intent]:
        """Yield the call's intent, and then the one that format 1 would have made."""
        terms, signed = self.terms[tool], self._signed.get(digest(arguments), arguments)
        yield terms.intent(signed, take)
        yield format_1.older_terms(self._context, terms).intent(signed, take)

    def _key(self, tool: str, arguments: dict[str, Any], take: int) -> str:
        """The branch may have received the take under a key that was made in another way."""
        intent = next(self._intents(tool, arguments, take))
        return next((key for key in intent.keys if key in self._context.branch.records), intent.key)

    def _intent_of(self, entry: Entry) -> Intent | None:
        """`None` if it can no longer be had, because a run's cap or a fixed field has changed."""
        with suppress(Refusal):
            arguments, _ = self.terms[entry["tool"]].tool.read(entry["arguments"])
            intents = self._intents(entry["tool"], arguments, entry["take"])
            return next((intent for intent in intents if entry["key"] in intent.keys), None)
        return None

    def _decide(
        self,
        ledger: LedgerStateMachine,
        wishes: Mapping[int, Wish],
        position: int | None,
        is_allowed: Callable[[Take], bool],
        writes: bool,
    ) -> dict[int, Take | Refusal]:
        branch, winners = self._context.branch_now(), list(self._winners.values())
        reserved = {entry["key"] for entry in winners} | self._foreign
        if not self._uses_lists:
            earlier = [take.entry for take in self._outcomes.values() if isinstance(take, Take)]
            kept = [entry for entry in earlier if entry["key"] not in reserved]
            known = Known(kept, reserved=reserved)
            return self._outcomes_of(decide(wishes, known, branch), known)
        lists = _Lists(
            self._business_id, self._context.scope.label, self._request, wishes, self._foreign
        )
        older = format_1.list_names(self._context, self.terms)
        slot = [wish.entry["slot"] for each, wish in wishes.items() if each == position]

        def change(update: DocumentUpdate) -> tuple[dict[int, Take | Refusal], list[Entry]]:
            found = [*self._older_entries(update, older, wishes), *lists.entries(update), *winners]
            entries = [e for e in found if e["tool"] not in self.terms or self._intent_of(e)]
            records = {e["key"]: branch.records.get(e["key"]) for e in entries}
            received = {key for key, r in records.items() if r and r["status"] == "completed"}
            claims = update.claims(records.keys() - received)
            known = Known(entries, claims, reserved, lists.takes(update))
            plan = decide(wishes, known, branch)
            outcomes = self._outcomes_of(plan, known)
            if writes:
                added = [take.entry for take in outcomes.values() if isinstance(take, Take)]
                lists.add(update, added, plan.relations)
            # To reserve the planning call's own slot here saves it two round trips.
            own = outcomes.get(-1 if position is None else position)
            if isinstance(own, Take) and not own.is_bought and [own.entry["slot"]] == slot:
                return outcomes, [_fill(update, own.entry)] if is_allowed(own) else []
            return outcomes, []

        outcomes, won = ledger.update_documents(KIND, [*lists.names, *older, *slot], change)
        self._winners |= {entry["slot"]: entry for entry in won}
        return outcomes

    def _older_entries(
        self, update: DocumentUpdate, names: Collection[str], wishes: Mapping[int, Wish]
    ) -> Iterator[Entry]:
        mine = max((wish.entry for wish in wishes.values()), key=lambda e: e["input"] is not None)
        lists = {name: update.found[name] for name in update.found.keys() & names}
        yield from format_1.entries(self._context, lists, self.terms, mine)
        # Before there were lists, only the key found a subagent's purchase.
        for entry, *_ in () if self._context.place.is_new_input else wishes.values():
            own, older = self._intents(entry["tool"], entry["arguments"], 0)
            for key in update.claims({*older.keys} - {*own.keys}):
                yield format_1.unheld(entry, key) | {"input": None}

    def _outcomes_of(self, plan: Plan, known: Known) -> dict[int, Take | Refusal]:
        outcomes: dict[int, Take | Refusal] = {}
        for position, got in plan.outcomes.items():
            if isinstance(got, list):
                shown = [
                    {
                        "id": public_id(e["key"], known.claims, self._context.branch),
                        "tool": e["tool"],
                        "arguments": e["arguments"],
                    }
                    for e in got
                ]
                outcomes[position] = Question(*shown) if shown else Refusal(ANSWERED)
            elif self._context.calls[position].name == GET_RESULT and not (
                got["reused"] or got["key"] in plan.bought
            ):
                outcomes[position] = Refusal(TAKEN)  # A free tool never buys.
            else:
                intent = self._intent_of(got)
                assert intent
                claim = known.claims.get(got["key"])
                is_bought = got["key"] in plan.bought and not (claim and claim.state == "open")
                is_new = self._uses_lists and not (got["reused"] or got["key"] in plan.bought)
                outcomes[position] = Take(self.terms[got["tool"]], intent, got, is_bought, is_new)
        return outcomes


class _Lists:
    """The lists that one step reads and writes."""

    def __init__(
        self,
        business_id: str,
        label: str | None,
        request: Request,
        wishes: Mapping[int, Wish],
        dropped: Collection[str],
    ) -> None:
        name = partial(digest, business_id, label)
        self._own = [name("message", each) for each in request["names"] + request["aliases"]]
        self._own += [name("request", request["id"])] if request["id"] else []
        self._words = name("words", request["words"])
        self._conversation = name("conversation", request["thread"])
        self._wordings = list(dict.fromkeys(wish.entry["wording"] for wish in wishes.values()))
        self._dropped = dropped
        self.names = [*self._own, self._words, self._conversation, *self._wordings]

    def entries(self, update: DocumentUpdate) -> list[Entry]:
        found: dict[tuple[str, str], Entry] = {}
        for entry in (entry for name in self.names for entry in self._read(update, name)):
            found.setdefault((entry["key"], entry["holder"]), entry)
        return list(found.values())

    def takes(self, update: DocumentUpdate) -> dict[str, tuple[int, list[int]]]:
        found = {name: update.found[name] for name in self._wordings if name in update.found}
        return {name: (stored["next"], stored["skipped"]) for name, stored in found.items()}

    def add(
        self, update: DocumentUpdate, added: list[Entry], relations: Mapping[str, Relation]
    ) -> None:
        if not added:
            return
        for name in self._own:
            _write(update, name, _merged([*self._read(update, name), *added]))
        names = {*added[0]["request"]["names"]}
        for name in self._words, self._conversation:
            kept, others = [], []
            for entry in self._read(update, name):
                relation = relations.get(entry["key"], Relation.UNRELATED)
                if relation in TABLE or names.intersection(entry["request"]["names"]):
                    kept.append(entry)
                elif relation != Relation.DELIVERED:
                    others.append(entry)
            _write(update, name, _merged([*others[-_MAX_OTHERS:], *kept, *added]))
        takes = self.takes(update)
        for entry in sorted(added, key=lambda entry: entry["take"]):
            name, take = entry["wording"], entry["take"]
            following, skipped = takes.get(name, (0, []))
            if not entry["reused"] and (take >= following or take in skipped):
                skipped = [each for each in (*skipped, *range(following, take)) if each != take]
                takes[name] = max(following, take + 1), skipped
                # This list never learns who got it later, so it must not show a turn as cut short.
                request = entry["request"] | {"names": [""], "aliases": [], "words": ""}
                latest = entry | {"request": request, "callers": []}
                _write(update, name, [latest], next=takes[name][0], skipped=skipped)

    def _read(self, update: DocumentUpdate, name: str) -> list[Entry]:
        return [entry for entry in _entries(update, name) if entry["key"] not in self._dropped]


def _fill(update: DocumentUpdate, entry: Entry) -> Entry:
    """Put the entry in its slot, unless another call's is there. Return the one that has it."""
    for winner in _entries(update, entry["slot"]):
        if winner["holder"] != entry["holder"]:
            return winner
    _write(update, entry["slot"], [entry])
    return entry


def _merged(entries: Iterable[Entry]) -> list[Entry]:
    unique = list({(entry["key"], entry["holder"]): entry for entry in entries}.values())
    total, seen = Counter(entry["key"] for entry in unique), Counter[str]()
    kept = []
    for entry in unique:
        seen[key := entry["key"]] += 1
        if seen[key] == 1 or total[key] - seen[key] < _MAX_HOLDERS - 1:
            kept.append(entry)
    return kept


def _entries(update: DocumentUpdate, name: str) -> list[Entry]:
    stored = update.found.get(name, {"version": VERSION, "entries": []})
    check_version(stored, VERSION, "a purchase list")
    entries: list[Entry] = stored["entries"]
    return entries


def _write(update: DocumentUpdate, name: str, entries: list[Entry], **more: object) -> None:
    if entries != _entries(update, name):
        keys = sorted({entry["key"] for entry in entries})  # `prune` deletes it after these claims.
        update.written[name] = {"version": VERSION, "claim_keys": keys, "entries": entries, **more}
