"""
Every change to a claim. Each method is one atomic step that is safe to repeat.

    (none), refused --claim-----> open
    open            --end_send--> refused, if no send had an effect
    open            --accept----> accepted
    (none), refused --accept----> accepted, for a late receipt or an adopted job
    accepted        --settle----> accepted, with its cost
    open, accepted  --abandon---> refused, on an operator's word
    refused, ended  --prune-----> (none)

Which of these a call may take is decided in `paid/rules.py`.
"""

import hashlib
import itertools
import os
import socket
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from .budgets import Budget, budget_account
from .documents import LedgerDocuments
from .records import (
    Claim,
    PrunedClaim,
    Records,
    business_account,
    changed,
    claim_from,
    has_own_key,
    key_step,
    record_of,
    tenant_of,
    witness_of,
)
from .store import Document, T, Transaction, accounts_of

#: How many seconds to wait for another worker's send. A submit can take ten.
MAX_WAIT_FOR_SENDER = 12.0

_HOST = socket.gethostname()
# It starts at random, because containers can share a host name and a process id.
_sender_numbers = itertools.count(int.from_bytes(os.urandom(8)))


class Changed(NamedTuple):
    claim: Claim
    #: This step made the change, so it is this process that reports it.
    is_first: bool


class LedgerStateMachine(LedgerDocuments):
    """Reads and changes the records of one scope."""

    #: Whether the store is known to list this scope. Its first write adds it to the list.
    is_listed = False
    #: False while the client's API key may still turn out to belong to another key's scope.
    is_scope_known = False

    def look_up(self, keys: Sequence[str]) -> Records:
        names = self._record_names(keys)
        return self.store.update(names, lambda transaction: self._records(transaction, keys))

    def claim(
        self,
        keys: Sequence[str],
        business_id: str | None,
        budgets: Sequence[Budget],
        sender: str,
        decide: Callable[[Records], tuple[T, Claim | None]],
    ) -> T:
        """
        Let `decide` see the records of one call's keys. If it returns a claim, store that with
        `sender` as one of its senders, and reserve its money in all its budgets. If one has no
        room, raise `BudgetFullError` and store nothing.
        """
        result: T

        def change(transaction: Transaction) -> T:
            nonlocal result
            records = self._records(transaction, keys)
            if any(sender in claim.senders for claim in records.claims.values()):
                return result  # the commit took effect, and only its answer was lost
            result, claim = decide(records)
            if claim is None:
                return result
            claim.senders = {**claim.senders, sender: records.now}
            self._save(transaction, records.claims.get(claim.key), claim)
            accounts = [budget_account(self.scope, budget, claim.created_at) for budget in budgets]
            if claim.business_id:
                stored, default = transaction.found, self.budget_micros
                accounts.insert(0, business_account(self.scope, claim.business_id, stored, default))
            for account in accounts:
                if account.limit_micros is not None and account.name in transaction.additions:
                    transaction.limits[account.name] = account
            return result

        return self._update(self._record_names(keys), change, business_id, expires=True)

    def end_send(self, claim: Claim, sender: str, *, had_no_effect: bool) -> Claim:
        """Record a send that brought no receipt."""

        def change(transaction: Transaction, found: Claim | None) -> Claim:
            if found is None or sender not in found.senders:
                return found or claim
            senders = dict(found.senders)
            began = senders.pop(sender)
            since = found.unknown_since
            if not had_no_effect:
                since = min(began, since or began)
            left = changed(found, senders=senders, unknown_since=since)
            if left.open_since is None:
                left.state = "refused"
            return self._save(transaction, found, left)

        return self._change(claim, change)

    def accept(self, claim: Claim, job_id: str, reply: str, *, is_adopted: bool = False) -> Changed:
        """
        Record a receipt, even past a budget's limit, and even if the claim was closed or pruned.
        A claim that names a job already, or is another request's, stays as it is.

        A job `is_adopted` if the claim's key did not buy it. Then another claim may have it too.
        """
        is_known_job = is_adopted and self.find_by_job(job_id) is not None
        # The index cannot stop two workers that adopt one job at once. This record can.
        counted = self._counted_name(job_id)

        def change(transaction: Transaction, found: Claim | None) -> Changed:
            held = found if found and found.state != "refused" else claim
            if held.job_id or held.digest != claim.digest or (held.is_nameless and not job_id):
                return Changed(held, False)
            accepted = changed(held, state="accepted", senders={}, unknown_since=None)
            accepted.sent_key, accepted.job_id, accepted.reply = claim.sent_key, job_id, reply
            if is_known_job or counted in transaction.found:  # it is in the totals already
                accepted.hold_micros = accepted.cost_micros = 0
                accepted.settled_at = transaction.now
            elif is_adopted:
                transaction.written[counted] = {"key": claim.key}
            return Changed(self._save(transaction, found, accepted), True)

        return self._change(claim, change, counted)

    def abandon(self, claim: Claim) -> Claim:
        """Record that an operator says nothing was bought, unless the claim has changed since."""

        def change(transaction: Transaction, found: Claim | None) -> Claim:
            if found != claim or is_being_sent(claim, transaction.now):
                return found or claim
            refused = changed(claim, state="refused", senders={}, unknown_since=None, reply=None)
            refused.job_id = refused.job_status = refused.cost_micros = refused.settled_at = None
            if claim.job_id and not has_own_key(claim):  # Sume would answer with the lost job
                refused.dead_keys = key_step(claim) + 1
            return self._save(transaction, found, refused)

        return self._change(claim, change)

    def settle(self, key: str, job_id: str, status: str, cost_micros: int | None) -> Claim | None:
        """
        Record how a job ended and, once Sume knows it, what it cost. Return the claim if this step
        recorded its cost.
        """

        def change(transaction: Transaction) -> Changed | None:
            found = self._claims(transaction, [key]).get(key)
            if found is None or found.job_id != job_id:
                return None
            ended = changed(found, job_status=(found.is_settled and found.job_status) or status)
            if not found.is_settled and cost_micros is not None:
                ended.cost_micros, ended.settled_at = cost_micros, transaction.now
            if ended != found:
                self._save(transaction, found, ended)
            return Changed(ended, ended.is_settled and not found.is_settled)

        result = self.store.update(self._claim_names([key]), change)
        if result and result.is_first:
            return result.claim
        if result and (paying := self._paying_claim(result.claim)):
            return self.settle(paying.key, job_id, status, cost_micros)
        return None

    def may_prune(self, claim: Claim) -> bool:
        """Whether nothing that it bought can still be running."""
        if claim.state == "open" or self._paying_claim(claim):
            return False
        return claim.is_settled or claim.is_nameless or claim.job_status is not None

    def prune(self, claims: Sequence[Claim]) -> list[Claim]:
        """Delete the claims that have not changed, and return them. Their money stays counted."""
        named = {self._claim_name(claim.key): claim for claim in claims}
        left_behind = {name: self._left_behind(claim) for name, claim in named.items()}

        def change(transaction: Transaction) -> list[Claim]:
            pruned = []
            for name, claim in named.items():
                if name in transaction.found and claim_from(transaction.found[name]) == claim:
                    pruned.append(claim)
                    transaction.written |= {name: None, **left_behind[name]}
                    if not claim.is_settled:  # the cost will never be known; count the reservation
                        spent = changed(claim, cost_micros=claim.hold_micros)
                        self._recount(transaction, claim, spent)
            if bought := [claim for claim in pruned if claim.job_id]:
                # A new API key needs one job to recognise this scope by, even if no claim is left.
                record = transaction.found.get(scope, {})
                transaction.written[scope] = {**record, "witness": witness_of(bought[-1])}
            return pruned

        scope = f"{self.scope}/scope/"
        names = list({scope, *named, *itertools.chain(*left_behind.values())})
        return self.store.update(names, change) if named else []

    def set_budget(self, business_id: str, micros: int | None) -> None:
        name = f"{self.scope}/account/{business_id}"

        def change(transaction: Transaction) -> None:
            record = transaction.found.get(name, {"business_id": business_id})
            transaction.written[name] = {**record, "budget_micros": micros}

        self._update([name], change)

    def update_upload(self, digest: str, change: Callable[[Document | None], Document]) -> Document:
        """Atomically merge the result of `change` into an upload's record. It may run again."""
        name = f"{self.scope}/upload/{digest}"

        def run(transaction: Transaction) -> Document:
            old = transaction.found.get(name)
            record = {"created_at": transaction.now, **(old or {}), **change(old)}
            transaction.written[name] = record
            return record

        return self._update([name], run)

    def _update(
        self,
        names: list[str],
        change: Callable[[Transaction], T],
        business_id: str | None = None,
        *,
        expires: bool = False,
    ) -> T:
        """Run `change`. If it writes, make sure that the scope and the business id are listed."""
        listings: dict[str, Document] = {}
        if not self.is_listed:
            listings[f"{self.scope}/scope/"] = {}
        if business_id:
            listings[f"{self.scope}/account/{business_id}"] = {"business_id": business_id}

        def run(transaction: Transaction) -> T:
            result = change(transaction)
            self.is_listed |= f"{self.scope}/scope/" in transaction.found
            if transaction.written:
                for name in listings.keys() - transaction.found.keys():
                    transaction.written[name] = listings[name]
            return result

        return self.store.update([*names, *listings], run, expires=expires)

    def _change(
        self, claim: Claim, change: Callable[[Transaction, Claim | None], T], *other_names: str
    ) -> T:
        name = f"{self.scope}/claim/{claim.key}"

        def run(transaction: Transaction) -> T:
            record = transaction.found.get(name)
            return change(transaction, claim_from(record) if record else None)

        return self._update([name, *other_names], run, claim.business_id)

    def _save(self, transaction: Transaction, old: Claim | None, new: Claim) -> Claim:
        self.is_scope_known = True
        # A receipt or a resend seldom changes the money. Then it needs no room in a budget.
        if not old or old.is_settled or new.is_settled or old.hold_micros != new.hold_micros:
            self._recount(transaction, old, new)
        transaction.written[f"{self.scope}/claim/{new.key}"] = record_of(new)
        return new

    def _recount(self, transaction: Transaction, old: Claim | None, new: Claim) -> None:
        """Take the old state of a claim out of its totals, and put the new state in."""
        for sign, claim in (-1, old), (1, new):
            if claim is not None:
                reserved, cost = claim.reserved_micros, claim.cost_micros or 0
                for account in accounts_of(self.scope, claim.business_id, claim.budget_periods):
                    transaction.add(account, sign * reserved, sign * cost)

    def _record_names(self, keys: Iterable[str]) -> list[str]:
        return [f"{self.scope}/{kind}/{key}" for key in keys for kind in ("claim", "pruned")]

    def _records(self, transaction: Transaction, keys: Iterable[str]) -> Records:
        claims, pruned, now = {}, {}, transaction.now
        for key in keys:
            if record := transaction.found.get(f"{self.scope}/claim/{key}"):
                claims[key] = claim_from(record)
            if record := transaction.found.get(f"{self.scope}/pruned/{key}"):
                pruned[key] = PrunedClaim(*(record[name] for name in PrunedClaim._fields))
        being_sent = frozenset(key for key in claims if is_being_sent(claims[key], now))
        return Records(now, claims, pruned, being_sent)

    def _counted_name(self, job_id: str) -> str:
        """Name the record which says that an adopted or pruned job is in the totals already."""
        digest = hashlib.sha256(job_id.encode(errors="surrogatepass")).hexdigest()
        return f"{self.scope}/adopted/{digest}"

    def _left_behind(self, claim: Claim) -> dict[str, Document]:
        """Return the records that keep a replay of a pruned claim's job from doing harm."""
        if claim.state != "accepted":
            return {}
        tenant = tenant_of(claim.tags)
        tags = {} if tenant is None else {"tenant": tenant}
        pruned = PrunedClaim(claim.job_status, claim.details, claim.budget_periods, tags)
        counted: dict[str, Document] = (
            {self._counted_name(claim.job_id): {}} if claim.job_id else {}
        )
        return {f"{self.scope}/pruned/{claim.key}": pruned._asdict(), **counted}

    def _paying_claim(self, claim: Claim) -> Claim | None:
        """If `claim` is a job's second, free claim, return the one that still holds its money."""
        if not (claim.job_id and claim.hold_micros == claim.cost_micros == 0):
            return None
        return next((c for c in self.claims_of_job(claim.job_id) if not c.is_settled), None)


def new_sender() -> str:
    """Name one send, so that other workers can tell whether its process is alive."""
    return f"{_HOST} {os.getpid()} {next(_sender_numbers):x}"


def is_being_sent(claim: Claim, now: float) -> bool:
    """
    Guess whether a worker is still sending. A wrong guess costs only time, because a resend uses
    the same idempotency key.
    """
    # The age is negative if the clock was set back.
    recent = (name for name, at in claim.senders.items() if abs(now - at) < MAX_WAIT_FOR_SENDER)
    return any(map(_may_be_alive, recent))


def _may_be_alive(sender: str) -> bool:
    host, pid, _ = sender.rsplit(" ", 2)
    if host == _HOST and os.name == "posix":
        try:
            os.kill(int(pid), 0)
        except OSError as error:
            return not isinstance(error, ProcessLookupError)
    return True
