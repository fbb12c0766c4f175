"""What every store does: it keeps JSON records, totals and indexes, and changes them atomically."""

import abc
import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple, TypeVar

from ..errors import InputError, LedgerError
from .deadline import is_out_of_time, start_deadline, time_left
from .forks import ForkAware
from .layout import END, TIME_DIGITS, VERSION, Document
from .transaction import Stored, Totals, Transaction

T = TypeVar("T")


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
