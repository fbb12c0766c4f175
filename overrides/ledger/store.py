"""
What every store does: it keeps JSON records, totals and indexes, and changes them atomically.

A record's name is `scope/kind/rest`, where the scope stands for one base URL and one namespace. An
index is a sorted list of entries. An entry is a time in microseconds followed by a record's name.
The names and the indexes are a stored format.
"""

from __future__ import annotations

import abc
import hashlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

from ..errors import InputError, LedgerError
from .deadline import is_out_of_time, start_deadline, time_left
from .forks import ForkAware

T = TypeVar("T")

#: The format of the tables, the Redis keys and the records.
VERSION = 2
#: How many characters of an index entry are its time.
TIME_DIGITS = 16
#: It sorts after every index entry.
END = "~"

Document: TypeAlias = dict[str, Any]


def scope_of(base_url: str, namespace: str) -> str:
    return hashlib.sha256(f"{base_url}\n{namespace}".encode()).hexdigest()[:24]


def accounts_of(scope: str, business_id: str | None, budget_periods: list[str]) -> list[str]:
    """Name the totals that a claim counts in: its business id's first, then its budgets'."""
    accounts = [f"{scope}/budget/{period}" for period in budget_periods]
    return [f"{scope}/account/{business_id}", *accounts] if business_id else accounts


def index_id(scope: str, *words: str) -> int:
    """Return the short id of an index. Two could share an id, so readers check what they find."""
    text = "\n".join([scope, *words]).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), signed=True)


def time_prefix(seconds: float) -> str:
    """Return the start of the index entries for this time."""
    return f"{min(max(int(seconds * 1e6), 0), 10**TIME_DIGITS - 1):0{TIME_DIGITS}}"


def index_changes(
    name: str, old: Document | None, new: Document | None
) -> tuple[list[tuple[int, str]], list[tuple[int, str]]]:
    """Return the (index id, entry) pairs to remove and to add when a record changes."""
    scope, kind, _ = name.split("/", 2)
    old_entry, old_indexes = _listing(scope, kind, name, old)
    new_entry, new_indexes = _listing(scope, kind, name, new)
    unchanged = old_indexes & new_indexes if old_entry == new_entry else set()
    return (
        [(index_id(scope, *words), old_entry) for words in old_indexes - unchanged],
        [(index_id(scope, *words), new_entry) for words in new_indexes - unchanged],
    )


def _listing(
    scope: str, kind: str, name: str, record: Document | None
) -> tuple[str, set[tuple[str, ...]]]:
    if record is None or "unreadable" in record:
        return "", set()
    if kind == "claim":
        return time_prefix(record["created_at"]) + name, _claim_indexes(scope, record)
    indexes: set[tuple[str, ...]] = set()
    if kind == "account":
        indexes.add(("accounts",))
    elif kind == "document":
        indexes.add(("documents", record["kind"]))
        if record["claim_keys"] is not None:
            indexes.add(("documents of claims",))
    return time_prefix(0) + name, indexes


def _claim_indexes(scope: str, claim: Document) -> set[tuple[str, ...]]:
    indexes: set[tuple[str, ...]] = {("claims",)}
    indexes.update(("tag", name, value) for name, value in claim.get("tags", {}).items())
    if claim["state"] != "accepted":  # nearly all are accepted; those use the "claims" index
        indexes.add(("state", claim["state"]))
    if claim["job_id"]:
        indexes.add(("job", claim["job_id"]))
    if claim["business_id"]:
        indexes.add(("business id", claim["business_id"]))
    if claim["state"] != "refused" and claim["cost_micros"] is None:
        accounts = accounts_of(scope, claim["business_id"], claim.get("budget_periods", []))
        indexes.update([("unsettled",), *(("unsettled", account) for account in accounts)])
    return indexes


#: A record as its store keeps it: JSON text, or the document itself in memory.
Stored: TypeAlias = Any


class Totals(NamedTuple):
    """The money in one account, in millionths of a dollar."""

    reserved: int = 0
    settled: int = 0

    def has_room(self, micros: int, limit: int | None) -> bool:
        return limit is None or self.reserved + self.settled + micros <= limit


class NoRoomError(Exception):
    """A commit would have passed a limit, so it wrote nothing."""

    def __init__(self, totals: Mapping[str, Totals]) -> None:
        #: The totals of the accounts that have limits, as the commit found them.
        self.totals = totals


class Transaction:
    """
    A change that commits only if every record that it read is unchanged.

    Totals are never read and written back. The store adds to them and checks their limits inside
    the commit, so calls that share a budget do not make each other retry.
    """

    def __init__(self, fetch: Callable[[Transaction, Sequence[str]], object] | None = None) -> None:
        #: The store's clock, at the first read.
        self.now = 0.0
        #: Each record that was read, as it was stored, or `None` if there was none.
        self.expected: dict[str, Stored | None] = {}
        self.found: dict[str, Document] = {}
        #: Records to write. `None` deletes one. Each must have been read first.
        self.written: dict[str, Document | None] = {}
        self.additions: dict[str, Totals] = {}
        #: For some accounts, the most that they may hold after the additions.
        self.limits: dict[str, int] = {}
        #: A time on the store's clock after which it must not commit.
        self.expires_at: float | None = None
        self._fetch = fetch

    def read(self, names: Iterable[str]) -> None:
        """Read more records into `found`. It costs a round trip."""
        unread = [name for name in names if name not in self.expected]
        if unread and self._fetch:
            self._fetch(self, unread)

    def add(self, account: str, reserved: int, settled: int) -> None:
        so_far = self.additions.get(account, (0, 0))
        self.additions[account] = Totals(so_far[0] + reserved, so_far[1] + settled)

    def limits_before_additions(self) -> dict[str, int]:
        """Return the most that each limited account may hold now, if the additions are to fit."""
        return {name: limit - sum(self.additions[name]) for name, limit in self.limits.items()}

    def check_limits(self, stored: Mapping[str, Totals]) -> None:
        totals = {account: stored.get(account, Totals()) for account in self.limits}
        if any(sum(totals[name]) > most for name, most in self.limits_before_additions().items()):
            raise NoRoomError(totals)

    def records_as_json(self) -> dict[str, str | None]:
        """Return `written` as ASCII text, which every database encoding can hold."""
        return {
            name: None if new is None else json.dumps(new) for name, new in self.written.items()
        }

    def index_changes(self) -> tuple[list[tuple[int, str]], list[tuple[int, str]]]:
        """Return the index entries to remove and to add."""
        removed, added = [], []
        for name, new in self.written.items():
            changes = index_changes(name, self.found.get(name), new)
            removed += changes[0]
            added += changes[1]
        return removed, added

    def changed_totals(self) -> dict[str, Totals]:
        return {account: added for account, added in self.additions.items() if any(added)}


class Listed(NamedTuple):
    """A record that was found through an index."""

    entry: str
    record: Document

    @property
    def name(self) -> str:
        return self.entry[TIME_DIGITS:]


class OldRecord(NamedTuple):
    """A record of format 1."""

    name: str
    text: str


def missing_driver(extra: str) -> InputError:
    return InputError(f"This ledger needs a driver. Install sume-typed-client[{extra}].")


class Store(ForkAware, abc.ABC):
    """Threads can share it. It connects, and creates or upgrades the ledger, on first use."""

    #: Whether its work must be kept off an event loop.
    blocks: ClassVar[bool] = True
    #: What the driver raises, and `OSError`, which includes a missed deadline.
    driver_errors: tuple[type[Exception], ...] = ()
    remedy: ClassVar[str] = "Check that the server is up and that the URL is right."

    def __init__(self, label: str, timeout: float, secrets: Sequence[str] = ()) -> None:
        #: The URL without its credentials.
        self.label = label
        #: How many seconds one operation may take.
        self.timeout = timeout
        self._secrets = secrets
        self._is_ready = False
        self._setup_lock = threading.Lock()
        super().__init__()

    def update(
        self, names: Sequence[str], change: Callable[[Transaction], T], *, expires: bool = False
    ) -> T:
        """
        Read `names`, run `change`, and commit what it wrote: two round trips, or one if it only
        reads. `change` runs again after a conflict, and may run again after it took effect.

        With `expires`, the server rejects a commit that it runs after the caller's timeout, for
        example because the server was frozen.
        """

        def work() -> T:
            while True:
                transaction = Transaction(self._fetch)
                transaction.now = self._fetch(transaction, names)
                result = change(transaction)
                if not transaction.written:
                    return result
                if expires and self.blocks:
                    transaction.expires_at = transaction.now + time_left()
                if self._commit(transaction):
                    return result

        return self._run(work)

    def get(self, names: Sequence[str]) -> dict[str, Document]:
        return self.update(names, lambda transaction: transaction.found)

    def totals(self, accounts: Sequence[str]) -> dict[str, Totals]:
        found = self._run(lambda: self._read_totals(accounts)) if accounts else {}
        return {account: found.get(account, Totals()) for account in accounts}

    def page(self, index: int, size: int, after: str = "", before: str = END) -> list[Listed]:
        """Return the first `size` records of an index that lie between two entries."""
        rows = self._run(lambda: self._read_page(index, size, after, before))
        return [Listed(entry, self._decode(entry[TIME_DIGITS:], row)) for entry, row in rows]

    def count(self, index: int) -> int:
        return self._run(lambda: self._count(index))

    def index_old_format(self, *, thorough: bool) -> None:
        """Index what workers of the previous release have written since the upgrade."""

    def stored_version(self) -> int | None:
        """Return the ledger's format, or `None` if there is no ledger. It changes nothing."""
        return self._run(self._read_version, set_up=False)

    def old_records(self, scope: str) -> Iterator[list[OldRecord]]:
        """Read one scope of a format 1 ledger, in batches, without upgrading it."""
        batches = self._read_old(scope)
        while (batch := self._run(lambda: next(batches, None), set_up=False, tries=1)) is not None:
            yield batch

    def check_writing(self) -> str:
        """Write a record and read it back, leaving nothing behind. Say where the ledger is."""
        name, record = f"doctor/account/{os.urandom(8).hex()}", {"written_at": time.time()}
        if (self.stored_version() or 0) < VERSION:
            text = self._run(lambda: self._write_and_undo(name, json.dumps(record)), set_up=False)
            found = text and json.loads(text)
        else:
            self.update([name], lambda transaction: transaction.written.update({name: record}))
            found = self.get([name]).get(name)
            self.totals([name])
            self.update([name], lambda transaction: transaction.written.update({name: None}))
        if found != record:
            raise LedgerError(
                f"The ledger {self.label} did not return a record that was just written to it. "
                "Make sure that the URL leads to one primary server."
            )
        return self._run(self._describe_location, set_up=False)

    def weaknesses(self) -> list[str]:
        """Say how the store, as it is set up, could lose a record."""
        return self._run(self._find_weaknesses, set_up=False)

    def close(self) -> None:
        """Close the connections. The next use opens new ones."""
        self._is_ready = False
        self._disconnect()

    def _run(self, work: Callable[[], T], *, set_up: bool = True, tries: int = 2) -> T:
        """Run `work` within the timeout. It gets a second try, in case the server restarted."""
        start_deadline(self.timeout)
        for _ in range(tries):
            try:
                if set_up and not self._is_ready:
                    self._make_ready()
                return work()
            except self.driver_errors as error:
                self._is_ready = False
                reason = " ".join(str(error).split()).rstrip(".")
            if is_out_of_time():
                reason = f"it did not answer within the ledger_timeout of {self.timeout:g} s"
                break
        for secret in self._secrets:
            reason = reason.replace(secret, "***")
        # Raised outside `except`, so that the driver's error, which may quote the URL, is not kept.
        raise LedgerError(f"The ledger {self.label} cannot be used: {reason}. {self.remedy}")

    def _make_ready(self) -> None:
        lock = self._setup_lock
        if not lock.acquire(timeout=time_left()):
            raise TimeoutError
        try:
            if not self._is_ready:
                for _ in self._set_up():
                    time.sleep(0.001)  # lets a waiting fork or thread take its turn
                    start_deadline(self.timeout)  # a long upgrade is fine while it makes progress
                self._is_ready = True
        finally:
            lock.release()

    def _refuse_newer(self, version: int | None) -> None:
        if version is not None and version > VERSION:
            raise LedgerError(
                f"The ledger {self.label} has format {version}, and this release reads up to "
                f"{VERSION}. Upgrade sume-typed-client."
            )

    def _fetch(self, transaction: Transaction, names: Sequence[str]) -> float:
        now, rows = self._read(names)
        for name in names:
            row = transaction.expected[name] = rows.get(name)
            if row is not None:
                transaction.found[name] = self._decode(name, row)
        return now

    def _decode(self, name: str, row: Stored) -> Document:
        try:
            record = json.loads(row)
        except (TypeError, ValueError):
            record = None
        if not isinstance(record, dict) or "unreadable" in record:
            raise LedgerError(f"The record {name} in {self.label} is damaged. Restore it.")
        return record

    def _after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._setup_lock = threading.Lock()

    @abc.abstractmethod
    def _read(self, names: Sequence[str]) -> tuple[float, dict[str, Stored]]:
        """Return the store's clock and the records that exist."""

    @abc.abstractmethod
    def _commit(self, transaction: Transaction) -> bool:
        """Write all of it, or return `False` after a conflict, or raise `NoRoomError`."""

    @abc.abstractmethod
    def _read_totals(self, accounts: Sequence[str]) -> dict[str, Totals]: ...

    @abc.abstractmethod
    def _read_page(
        self, index: int, size: int, after: str, before: str
    ) -> Sequence[tuple[str, Stored]]: ...

    @abc.abstractmethod
    def _count(self, index: int) -> int: ...

    @abc.abstractmethod
    def _describe_location(self) -> str: ...

    @abc.abstractmethod
    def _find_weaknesses(self) -> list[str]: ...

    # Only a store that outlives its process needs the rest.

    def _set_up(self) -> Iterator[None]:
        """Create or upgrade the ledger, safely beside other workers. Yield after each step."""
        return iter(())

    def _read_version(self) -> int | None:
        return VERSION

    def _read_old(self, scope: str) -> Iterator[list[OldRecord]]:
        return iter(())

    def _write_and_undo(self, name: str, text: str) -> str | None:
        """
        Test a write and a read on a ledger that is missing or in an old format, then undo them.
        """
        return None

    def _disconnect(self) -> None:
        pass
