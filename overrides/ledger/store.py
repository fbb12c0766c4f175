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
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar

from ..errors import InputError, LedgerError

if TYPE_CHECKING:
    from .records import Account

T = TypeVar("T")

#: The format of the tables, the Redis keys and the records.
VERSION = 3
#: How many characters of an index entry are its time.
TIME_DIGITS = 16
#: It sorts after every index entry.
END = "~"
#: What reading a damaged record raises.
DAMAGE = ValueError, TypeError, KeyError, AttributeError

Document: TypeAlias = dict[str, Any]
#: A record as its store keeps it: JSON text, or the document itself in memory.
Stored: TypeAlias = Any
#: An index id and an entry.
Listing: TypeAlias = tuple[int, str]
#: How a store could lose a record ("failed"), or what is in doubt ("warning"), and the remedy.
Weakness: TypeAlias = tuple[Literal["failed", "warning"], str]

#: When the ledger operation that this thread is running must end.
_deadline: ContextVar[float] = ContextVar("ledger deadline")


def start_deadline(seconds: float) -> None:
    _deadline.set(time.monotonic() + seconds)


def time_left() -> float:
    """Return the seconds that are left, or raise `TimeoutError` if there are none."""
    left = _deadline.get() - time.monotonic()
    if left <= 0:
        raise TimeoutError
    return min(left, 86_400)  # locks, sockets and PostgreSQL all refuse very long waits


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


def listings(name: str, record: Document | None) -> set[Listing]:
    """Return where the indexes list a record. No index lists a kind that is not named here."""
    if record is None or "unreadable" in record:
        return set()
    scope, kind, _ = name.split("/", 2)
    created_at = 0
    indexes: set[tuple[str, ...]] = set()
    if kind == "claim":
        created_at, indexes = record["created_at"], _claim_indexes(scope, record)
    elif kind == "account":
        indexes.add(("accounts",))
    elif kind == "scope":
        scope, indexes = "", {("scopes",)}
    elif kind == "document":
        indexes.add(("documents", record["kind"]))
        if record["claim_keys"] is not None:
            indexes.add(("documents of claims",))
    entry = time_prefix(created_at) + name
    return {(index_id(scope, *words), entry) for words in indexes}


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


class Totals(NamedTuple):
    """The money in one account, in millionths of a dollar."""

    reserved: int = 0
    settled: int = 0


class BudgetFullError(Exception):
    """A commit would have passed an account's limit, so it wrote nothing."""

    def __init__(self, account: Account, totals: Totals, needed_micros: int) -> None:
        self.account = account.name
        self.spend = account.spend(totals)
        self.needed_micros = needed_micros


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
        #: The accounts, by name, whose limits must hold after the additions.
        self.limits: dict[str, Account] = {}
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
        return {
            name: (account.limit_micros or 0) - sum(self.additions[name])
            for name, account in self.limits.items()
        }

    def check_limits(self, stored: Mapping[str, Totals]) -> None:
        for name, most in self.limits_before_additions().items():
            if sum(totals := stored.get(name, Totals())) > most:
                raise BudgetFullError(self.limits[name], totals, sum(self.additions[name]))

    def records_as_json(self) -> dict[str, str | None]:
        """Return `written` as ASCII text, which every database encoding can hold."""
        return {
            name: None if new is None else json.dumps(new) for name, new in self.written.items()
        }

    def index_changes(self, but_for: Collection[str] = ()) -> tuple[set[Listing], set[Listing]]:
        """Return the index entries to remove and to add."""
        names = [name for name in self.written if name not in but_for]
        old = {each for name in names for each in listings(name, self.found.get(name))}
        new = {each for name in names for each in listings(name, self.written[name])}
        return old - new, new - old

    def changed_totals(self) -> dict[str, Totals]:
        return {account: added for account, added in self.additions.items() if any(added)}


class Listed(NamedTuple):
    """A record that was found through an index."""

    entry: str
    record: Document

    @property
    def name(self) -> str:
        return self.entry[TIME_DIGITS:]


def missing_driver(extra: str) -> InputError:
    return InputError(f"This ledger needs a driver. Install sume-typed-client[{extra}].")


class Store(abc.ABC):
    """Threads can share it. It connects, and creates or upgrades the ledger, on first use."""

    #: Whether its work must be kept off an event loop.
    blocks: ClassVar[bool] = True
    #: What the driver raises, and `OSError`, which includes a missed deadline.
    driver_errors: tuple[type[Exception], ...] = ()
    #: What to check after an error from the driver.
    remedy: ClassVar[str]

    def __init__(self, label: str, timeout: float, secrets: Sequence[str] = ()) -> None:
        #: The URL without its credentials.
        self.label = label
        #: How many seconds one operation may take.
        self.timeout = timeout
        self._secrets = secrets
        self._is_ready = False
        self._setup_lock = threading.Lock()
        with _stores_lock:
            _stores.add(self)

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

    def page(
        self, index: int, size: int, after: str = "", before: str = END, newest_first: bool = False
    ) -> list[Listed]:
        """Return the first `size` records of an index between two entries, from either end."""
        rows = self._run(lambda: self._read_page(index, size, after, before, newest_first))
        return [Listed(entry, self._decode(entry[TIME_DIGITS:], row)) for entry, row in rows]

    def pages(self, index: int, size: int, newest_first: bool = False) -> Iterator[list[Listed]]:
        """Yield a whole index. No lock or connection is held between pages."""
        after, before = "", END
        while True:
            yield (rows := self.page(index, size, after, before, newest_first))
            if len(rows) < size:
                return
            after, before = (after, rows[-1].entry) if newest_first else (rows[-1].entry, before)

    def count(self, index: int) -> int:
        return self._run(lambda: self._count(index))

    def stored_version(self) -> int | None:
        """Return the ledger's format, or `None` if there is no ledger. It changes nothing."""
        return self._run(self._read_version, set_up=False)

    def check_writing(self) -> str:
        """Test that records can be written, and leave nothing behind. Say where the ledger is."""
        if self.stored_version() != VERSION:
            self._run(self._rehearse, set_up=False)
        else:
            name, record = f"doctor/account/{os.urandom(8).hex()}", {"written_at": time.time()}
            self.update([name], lambda transaction: transaction.written.update({name: record}))
            found = self.get([name]).get(name)
            self.totals([name])
            self.update([name], lambda transaction: transaction.written.update({name: None}))
            if found != record:
                raise self._refusal(
                    "it did not return a record that was just written to it. Make sure that the "
                    "URL leads to one primary server."
                )
        return self._run(self._describe_location, set_up=False)

    def weaknesses(self) -> list[Weakness]:
        """Say how the store, as it is set up, could lose a record."""
        return self._run(self._find_weaknesses, set_up=False)

    def close(self) -> None:
        """Close the connections. The next use opens new ones."""
        self._is_ready = False
        self._disconnect()

    def _run(self, work: Callable[[], T], *, set_up: bool = True) -> T:
        """Run `work` within the timeout. It gets a second try, in case the server restarted."""
        start_deadline(self.timeout)
        for _ in range(2):
            try:
                if set_up and not self._is_ready:
                    self._make_ready()
                return work()
            except self.driver_errors as error:
                self._is_ready = False
                reason, retryable = " ".join(str(error).split()).rstrip("."), self._is_outage(error)
            if time.monotonic() >= _deadline.get():
                late = f"it did not answer within the ledger_timeout of {self.timeout:g} s"
                reason, retryable = f"{late} ({reason})" if reason else late, True
                break
        for secret in self._secrets:
            reason = reason.replace(secret, "***")
        # Raised outside `except`, so that the driver's error, which may quote the URL, is not kept.
        raise self._refusal(f"{reason}. {self.remedy}", retryable=retryable)

    def _refusal(self, reason: str, *, retryable: bool = False) -> LedgerError:
        return LedgerError(f"The ledger {self.label} cannot be used: {reason}", retryable=retryable)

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
            raise self._refusal(
                f"it has format {version}, and this release reads up to {VERSION}. Upgrade "
                "sume-typed-client."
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

    def _before_fork(self) -> None:  # noqa: B027
        """Get ready for a fork. It must not wait for a server or for another process."""

    def _after_fork(self, *, in_child: bool) -> None:
        """Undo `_before_fork`. In the child, the other threads are gone."""
        if in_child:
            self._setup_lock = threading.Lock()

    @abc.abstractmethod
    def _read(self, names: Sequence[str]) -> tuple[float, dict[str, Stored]]:
        """Return the store's clock and the records that exist."""

    @abc.abstractmethod
    def _commit(self, transaction: Transaction) -> bool:
        """Write all of it, or return `False` after a conflict, or raise `BudgetFullError`."""

    @abc.abstractmethod
    def _read_totals(self, accounts: Sequence[str]) -> dict[str, Totals]: ...

    @abc.abstractmethod
    def _read_page(
        self, index: int, size: int, after: str, before: str, newest_first: bool
    ) -> Sequence[tuple[str, Stored]]: ...

    @abc.abstractmethod
    def _count(self, index: int) -> int: ...

    @abc.abstractmethod
    def _describe_location(self) -> str: ...

    @abc.abstractmethod
    def _find_weaknesses(self) -> list[Weakness]: ...

    # Only a store that outlives its process needs the rest.

    def _set_up(self) -> Iterator[None]:
        """Create or upgrade the ledger, safely beside other workers. Yield after each step."""
        return iter(())

    def _read_version(self) -> int | None:
        return VERSION

    def _rehearse(self) -> None:  # noqa: B027
        """Test that a missing or old ledger could be set up and written, and change nothing."""

    def _is_outage(self, error: Exception) -> bool:
        """Whether the error may end with nobody acting: the store is unreachable or slow."""
        return isinstance(error, TimeoutError)

    def _disconnect(self) -> None:  # noqa: B027
        pass


# Every store is told about a `fork`, because a child must not use its parent's connections.
_stores: weakref.WeakSet[Store] = weakref.WeakSet()
_stores_lock = threading.RLock()
_forking: list[Store] = []


def _before_fork() -> None:
    _stores_lock.acquire()
    for store in list(_stores):
        store._before_fork()
        _forking.append(store)


def _after_fork(*, in_child: bool) -> None:
    while _forking:
        _forking.pop()._after_fork(in_child=in_child)
    _stores_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(in_child=False),
        after_in_child=lambda: _after_fork(in_child=True),
    )
