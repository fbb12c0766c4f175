"""
Decides what each call of a model's message gets: an earlier purchase, a question or a new take.

Nothing is bought while an earlier purchase that this branch has not received might answer the
call. `_Pair` finds the purchase's row in `TABLE`, and `compare` the call's column. No I/O.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import IntEnum, auto
from functools import lru_cache
from typing import Any, NamedTuple

from ..ledger.records import Claim
from .records import BUDGET, PENDING, SUBMITTED, Entry, Generation, digest


class Relation(IntEnum):
    """What an earlier purchase is to this branch. If its entries disagree, the first one counts."""

    #: This branch has it, a neighbour holds it, it is another customer's, or it failed for free.
    TAKEN = auto()
    #: It was submitted in this turn, and has not ended.
    RUNNING = auto()
    #: It was made for this request, from the same input.
    SAME = auto()
    #: It was made for this request, but the instructions, the data or the history have changed.
    CHANGED = auto()
    #: An earlier turn received it.
    DELIVERED = auto()
    #: An earlier turn paid for it, and never received it.
    LOST = auto()
    #: It was made for the same words and input, but no id shows that it was this conversation.
    ELSEWHERE = auto()
    #: It may be for this request, but nothing shows that.
    UNPROVEN = auto()
    UNRELATED = auto()


#: How a call's arguments compare with a purchase's.
IDENTICAL, REWORDED, SIMILAR, DIFFERENT = range(4)
REUSE, ASK, BUY = "reuse", "ask", "buy"

TABLE = {
    Relation.SAME: (REUSE, REUSE, ASK, ASK),
    Relation.CHANGED: (REUSE, ASK, ASK, ASK),
    Relation.LOST: (REUSE, ASK, ASK, ASK),
    Relation.RUNNING: (REUSE, ASK, ASK, BUY),
    Relation.ELSEWHERE: (REUSE, REUSE, BUY, BUY),
    Relation.UNPROVEN: (REUSE, BUY, BUY, BUY),
}

#: Two prompts are similar if they share this much of all their words.
_OVERLAP = 1 / 3
#: The user's own words usually name the subject, so each counts this much more.
_USER_WORD_BONUS = 3
_MAX_SHOWN = 5
#: A graph's steps from a run's last task to the next run's first.
STEPS_BETWEEN_RUNS = 3
#: Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]+")
_FILLER_WORDS = {"a", "an", "and", "at", "for", "in", "it", "of", "on", "the", "to", "with"}
PROMPTS = ("prompt", "instruction")


class Wish(NamedTuple):
    """A valid call of a paid tool."""

    #: The entry that it gets if it is bought as take 0.
    entry: Entry
    key_of: Callable[[int], str]
    wants_another: bool = False


class Branch(NamedTuple):
    """What this branch of the conversation has seen before the current step."""

    records: Mapping[str | None, Generation]
    turn: str
    #: The lowest take that is sure to be unused. It is above 0 only if the host lost records.
    first_take: int = 0
    #: The step at which this run of the outermost graph began.
    first_step: int = 0
    #: `False` for a resume or a replay.
    is_new_input: bool = True
    #: The holders in this run that have not raised an error.
    holders: Collection[str] = ()
    #: As in `Entry.callers`: the calls that have a result in this turn, and earlier calls that
    #: never got one.
    answered: frozenset[str] = frozenset()
    unanswered: frozenset[str] = frozenset()
    #: The `Request.names` and `Request.words` of earlier turns, and of those that were cut short.
    earlier: frozenset[str] = frozenset()
    unfinished: frozenset[str] = frozenset()
    #: By id, the purchases in the question that the model has just been asked.
    shown: Mapping[str, Mapping[str, Any]] = {}
    #: How many of its calls got a question.
    asked: int = 0
    #: What the user wrote, and a subagent's brief.
    text: str = ""


class Known(NamedTuple):
    """What the ledger knows."""

    entries: Sequence[Entry] = ()
    claims: Mapping[str, Claim] = {}
    #: Keys that another call has reserved, whether or not they have a claim yet.
    reserved: Collection[str] = ()
    #: For each wording: the take after the highest that has been listed, and the lower ones that
    #: have not. Other requests have the rest.
    takes: Mapping[str, tuple[int, list[int]]] = {}


class Plan(NamedTuple):
    #: By position, the call's entry, or the purchases that the model must be asked about. There
    #: are none for a call that answers a question which another call has answered.
    outcomes: dict[int, Entry | list[Entry]]
    #: The keys that are paid for, or may be.
    bought: set[str]
    relations: dict[str, Relation]


def decide(wishes: Mapping[int, Wish], known: Known, branch: Branch) -> Plan:
    """Match all the calls of one message at once, so that no two get the same purchase."""
    live = {key for key, claim in known.claims.items() if _is_live(claim)}
    bought = live | {e["key"] for e in known.entries if e["key"] in branch.records}
    real = bought | set(known.reserved)
    filled = {entry["slot"] for entry in known.entries if entry["key"] in real}
    # An entry that was never bought is void once another call has filled its slot.
    entries = [e for e in known.entries if e["key"] in real or e["slot"] not in filled]
    relations = _relations(wishes, entries, known.claims, branch)
    got = _got_before(wishes, entries, known.claims, branch)
    held = {entry["key"] for entry in got.values()}
    pool: dict[str, Entry] = {}
    for entry in entries:
        if relations[entry["key"]] in TABLE and entry["key"] not in held:
            pool.setdefault(entry["key"], entry)
    # A replay that has no request id prefers the first answer to those of a Regenerate.
    request_ids = [*dict.fromkeys(entry["request"]["id"] for entry in pool.values())]

    # The best pairs choose first: every reuse before any question, and real purchases first.
    pairs, ours = [], {wish.entry["holder"] for wish in wishes.values()}
    for position, key in itertools.product(wishes.keys() - got.keys(), pool):
        column, overlap = compare(wishes[position].entry, pool[key], branch.text)
        action = _action(wishes[position], key, relations[key], column, known.claims, branch)
        # A call is not asked about what another call of its message is buying.
        holder = pool[key]["holder"]
        is_siblings = holder in ours and holder != wishes[position].entry["holder"]
        if action == REUSE or (action == ASK and not is_siblings):
            is_reuse = action == REUSE and (key in real or column == IDENTICAL)
            fit = request_ids.index(pool[key]["request"]["id"]), column, relations[key], -overlap
            pairs.append((not is_reuse, key not in real, fit, position, key))
    doubts, slots = defaultdict(list), {}
    for is_doubt, is_unbought, _, position, key in sorted(pairs):
        if position in got or position in slots or key not in pool:
            continue
        if not is_doubt:
            got[position] = _holding(wishes[position], pool.pop(key), reused=key in real)
        elif not is_unbought:
            doubts[position].append(pool[key])
        elif position not in doubts and relations[key] not in (Relation.RUNNING, Relation.LOST):
            # Another worker may be about to buy it. The two calls race for one slot.
            slots[position] = pool.pop(key)["slot"]

    outcomes: dict[int, Entry | list[Entry]] = {**got}
    used = {entry["key"] for entry in (*known.entries, *got.values())} | real
    for position in _second_answers(wishes, got, known.claims, branch):
        doubts[position] = []
    for position, wish in wishes.items():
        if position in doubts:
            outcomes[position] = doubts[position][:_MAX_SHOWN]
        elif position not in got:
            take = _unused_take(wish, known, branch, used)
            used.add(key := wish.key_of(take))
            slot = slots.get(position, wish.entry["slot"])
            while slot in filled:
                slot = digest(slot)
            seen = [each for each in pool if _is_shown(each, known.claims, branch)]
            new = wish.entry | {"key": key, "take": take, "slot": slot}
            outcomes[position] = new | {"declined": seen} if wish.wants_another else new
    relations = {key: relation for key, relation in relations.items() if key in real}
    return Plan(outcomes, bought | {key for key in used if key in branch.records}, relations)


class _Pair:
    """An earlier entry and a call. `relation` asks whom the purchase was for, nearest first."""

    def __init__(self, theirs: Entry, mine: Entry, claim: Claim | None, branch: Branch) -> None:
        self.theirs, self.mine, self.claim, self.branch = theirs, mine, claim, branch
        self.old, self.new = old, new = theirs["request"], mine["request"]
        self.record = branch.records.get(theirs["key"])
        self.has_ended = bool(
            claim and (claim.job_status or (claim.job_id and not theirs["waits"]))
        )
        self.is_same_thread = new["thread"] is not None and old["thread"] == new["thread"]
        is_earlier_run = old["step"] + STEPS_BETWEEN_RUNS <= branch.first_step
        self.is_past = bool(self.record) or (self.is_same_thread and is_earlier_run)
        # A replay from a checkpoint often has no request id, so a call without one fits any.
        self.fits_id = new["id"] in (None, old["id"])

    def relation(self) -> Relation:
        is_anothers = is_another_payer(self.old["payer"], self.new["payer"])
        if is_anothers or _is_neighbour(self.theirs, self.mine) or _is_refunded(self.claim):
            return Relation.TAKEN
        return (
            self._this_turn() or self._this_request() or self._earlier_turn() or self._elsewhere()
        )

    def _this_turn(self) -> Relation | None:
        """This turn has its record, or another call in this turn has got it."""
        theirs, record, branch = self.theirs, self.record, self.branch
        if record and record.get("turn") == branch.turn:
            return Relation.RUNNING if record["status"] in (PENDING, SUBMITTED) else Relation.TAKEN
        if theirs["holder"] in branch.holders or branch.answered.intersection(theirs["callers"]):
            return Relation.TAKEN if self.has_ended or record else Relation.RUNNING
        return None

    def _this_request(self) -> Relation | None:
        """An id proves that it is the same request, or else the words are the same."""
        old, new = self.old, self.new
        has_same_id = new["id"] is not None and self.fits_id
        has_other_text = len({old["text"], new["text"]} - {None}) == 2
        # Other text under one request id may be a time stamp. In a fork, it is a person's edit.
        is_edited = has_other_text and not self.branch.is_new_input
        has_same_message = not {*old["names"], *old["aliases"]}.isdisjoint(new["names"])
        is_proven = has_same_message or (has_same_id and not is_edited)
        if not (is_proven or self.is_past) and ids_of(old["payer"]) != ids_of(new["payer"]):
            return Relation.UNRELATED  # Only one of the two names its customer.
        has_same_words = old["words"] == new["words"] and not self.is_past
        if not (self.fits_id and (is_proven or has_same_words)):
            return None
        if self.theirs["input"] is None:
            return Relation.UNPROVEN
        is_changed = (
            self.theirs["input"] != self.mine["input"]
            or (has_same_id and has_other_text and not is_edited)
            # A request that is sent again as a new message always has a longer history.
            or (old["history"] != new["history"] and old["names"][0] == new["names"][0])
        )
        if is_proven or self.is_same_thread:
            return Relation.CHANGED if is_changed else Relation.SAME
        return Relation.UNPROVEN if is_changed else Relation.ELSEWHERE

    def _earlier_turn(self) -> Relation | None:
        """An earlier turn of this branch paid for it. It is lost unless the user has seen it."""
        old, record, branch = self.old, self.record, self.branch
        # A retry shares its words with its first attempt, so they cannot name it.
        names = {old["names"][0], *old["aliases"], *([] if old["names"][1:] else [old["words"]])}
        if not (self.is_past or names & branch.earlier):
            return None
        if names & branch.unfinished and not (record and record["status"] == "failed"):
            is_lost = True  # The user never saw even a result that the model received.
        elif record is None:
            is_lost = not self.has_ended or bool(branch.unanswered & {*self.theirs["callers"]})
        elif record["status"] == SUBMITTED and not (self.claim and self.claim.job_status):
            is_lost = old["text"] == self.new["text"]  # It is an impatient resend.
        else:
            is_lost = record["status"] == PENDING
        return Relation.LOST if is_lost else Relation.DELIVERED

    def _elsewhere(self) -> Relation:
        """It is from another branch or thread, or its turn has been rolled back."""
        if self.has_ended:  # A Regenerate must not get what its own turn has recovered before.
            return Relation.DELIVERED if self.theirs["reused"] else Relation.UNRELATED
        if not self.fits_id:
            return Relation.UNRELATED
        return Relation.LOST if self.is_same_thread else Relation.UNPROVEN


def compare(mine: Entry, theirs: Entry, text: str) -> tuple[int, float]:
    """Return the column of `TABLE`, and the share of their words that the prompts both have."""
    if mine["tool"] != theirs["tool"]:
        return DIFFERENT, 0
    if mine["arguments"] == theirs["arguments"]:
        return IDENTICAL, 1
    both = mine["arguments"], theirs["arguments"]
    one, other = (_words(" ".join(str(each.get(name, "")) for name in PROMPTS)) for each in both)
    asked = _words(text)
    common, total = (len(w) + _USER_WORD_BONUS * len(w & asked) for w in (one & other, one | other))
    overlap = common / total if total else 1
    if overlap < _OVERLAP:
        return DIFFERENT, overlap
    # A model adds words of style. The user's words, the numbers and the other fields are the order.
    fields = [{k: v for k, v in each.items() if k not in PROMPTS} for each in both]
    differs = any(word.isdigit() or word in asked for word in one ^ other)
    return (SIMILAR if differs or fields[0] != fields[1] else REWORDED), overlap


def public_id(key: str, claims: Mapping[str, Claim], branch: Branch) -> str:
    """Return the id under which the model sees a purchase. An open claim has no job yet."""
    claim, record = claims.get(key), branch.records.get(key)
    return (claim and claim.job_id) or (record and record["id"]) or f"purchase_{digest(key)}"


def _relations(
    wishes: Mapping[int, Wish],
    entries: Sequence[Entry],
    claims: Mapping[str, Claim],
    branch: Branch,
) -> dict[str, Relation]:
    mine = max((wish.entry for wish in wishes.values()), key=lambda e: e["input"] is not None)
    ours = {wish.entry["holder"] for wish in wishes.values()}
    branch = branch._replace(holders={*branch.holders} - ours)
    names = {*mine["request"]["names"]}
    # The model's no holds for later turns. In its own turn, another call may still want it.
    declined = {
        k for e in entries if names.isdisjoint(e["request"]["names"]) for k in e["declined"]
    }
    relations: dict[str, Relation] = {}
    for entry in entries:
        key = entry["key"]
        if entry["holder"] in ours:  # A call of this very message is no neighbour.
            entry = entry | {"path": mine["path"]}
        relation = _Pair(entry, mine, claims.get(key), branch).relation()
        if relation == Relation.LOST and key in declined:
            relation = Relation.DELIVERED
        elif relation == Relation.DELIVERED and _is_shown(key, claims, branch):
            relation = Relation.LOST  # The model has asked the user, who has now answered.
        relations[key] = min(relation, relations.get(key, relation))
    return relations


def _got_before(
    wishes: Mapping[int, Wish],
    entries: Sequence[Entry],
    claims: Mapping[str, Claim],
    branch: Branch,
) -> dict[int, Entry]:
    """Find the calls that have run before, and those that repeat an earlier call of their turn."""
    own = {
        (e["holder"], e["wording"]): e for e in entries if not _is_refunded(claims.get(e["key"]))
    }
    listed = {entry["key"] for entry in entries}
    received = {
        key: record["take"]
        for key, record in branch.records.items()
        if "take" in record
        and (record["turn"] == branch.turn or (record["status"] == PENDING and key not in listed))
    }
    got, twins = {}, defaultdict(list)
    for position, wish in wishes.items():
        if entry := own.get((wish.entry["holder"], wish.entry["wording"])):
            got[position] = entry
        elif not wish.wants_another:
            twins[wish.entry["wording"]].append(position)
    held = {entry["key"] for entry in got.values()}
    for wording, positions in twins.items() if received else ():
        wish = wishes[positions[0]]
        results = {e["key"]: e for e in entries if e["wording"] == wording and e["key"] in received}
        for take in sorted(set(received.values())):
            if (key := wish.key_of(take)) in received:
                results.setdefault(key, wish.entry | {"key": key, "take": take})
        latest = [results[key] for key in received if key in results and key not in held]
        for position, entry in zip(positions, latest[-len(positions) :], strict=False):
            got[position] = _holding(wishes[position], entry, reused=entry["reused"])
    return got


def _action(
    wish: Wish, key: str, row: Relation, column: int, claims: Mapping[str, Claim], branch: Branch
) -> str:
    if wish.entry["input"] is None:  # A person wrote the call, so it is not a rewording.
        row = Relation.UNPROVEN
    action = TABLE[row][column]
    # `another_take` buys only once the model has seen what it would leave unused. To repeat the
    # arguments that it was shown is to take that purchase, whatever else the call says.
    record = branch.records.get(key)
    is_declined = column != IDENTICAL and _is_shown(key, claims, branch)
    has_seen = is_declined or (record and record.get("turn") == branch.turn)
    return BUY if wish.wants_another and (has_seen or (branch.shown and action == ASK)) else action


def _second_answers(
    wishes: Mapping[int, Wish],
    got: Mapping[int, Entry],
    claims: Mapping[str, Claim],
    branch: Branch,
) -> list[int]:
    """A weak model answers one question twice, and would pay for what it has just taken."""
    yeses = {position for position, entry in got.items() if _is_shown(entry["key"], claims, branch)}
    # A call that an earlier plan let through still counts, so that planning again allows no more.
    noes = [p for p in wishes.keys() - yeses if not (p in got and got[p]["reused"])]
    noes.sort(key=lambda p: (p not in got, not wishes[p].wants_another, p))
    return [p for p in noes[max(branch.asked - len(yeses), 0) :] if p not in got] if yeses else []


def _holding(wish: Wish, purchase: Entry, *, reused: bool) -> Entry:
    """Return the entry that says that the call has got this purchase."""
    entry = wish.entry | {"key": purchase["key"], "take": purchase["take"], "reused": reused}
    return entry | {"slot": purchase["slot"], "arguments": purchase["arguments"]}


def _unused_take(wish: Wish, known: Known, branch: Branch, used: Collection[str]) -> int:
    """A replay rolls the branch's records back, so even an empty ledger gives it the same take."""
    following, skipped = known.takes.get(wish.entry["wording"], (0, []))
    takes = itertools.chain(skipped, itertools.count(max(following, branch.first_take)))
    keys = ((take, wish.key_of(take)) for take in takes if take >= branch.first_take)
    return next(take for take, key in keys if key not in used and key not in branch.records)


def _is_neighbour(theirs: Entry, mine: Entry) -> bool:
    """Whether their paths part at a task or a call. A later step or a fork parts earlier."""
    pairs = zip(theirs["path"], mine["path"], strict=False)
    return next((not one.startswith("@") for one, other in pairs if one != other), False)


def is_another_payer(one: Collection[str], other: Collection[str]) -> bool:
    """A call with fewer names may be the same payer's, as a replay without its config is."""
    if ids_of(one) and ids_of(one) == ids_of(other):
        return False  # A budget's name can change, for example with the month.
    return bool({*one} - {*other} and {*other} - {*one})


def ids_of(payer: Collection[str]) -> set[str]:
    return {name for name in payer if not name.startswith(BUDGET)}


def _is_shown(key: str, claims: Mapping[str, Claim], branch: Branch) -> bool:
    ids = f"purchase_{digest(key)}", public_id(key, claims, branch).lower()
    return any(each in branch.shown for each in ids)


def _is_refunded(claim: Claim | None) -> bool:
    return (
        claim is not None and claim.job_status in ("failed", "canceled") and claim.cost_micros == 0
    )


def _is_live(claim: Claim) -> bool:
    return claim.state != "refused" and not _is_refunded(claim)


@lru_cache(256)
def _words(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(text.casefold())) - _FILLER_WORDS
