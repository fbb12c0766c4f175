"""What a store does: it keeps JSON documents by name, and changes a few of them atomically."""

from __future__ import annotations

import abc
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

from ..errors import LedgerError

#: The format of the tables and of the documents in them.
VERSION = 1
#: How many seconds a store waits for a lock or a server.
TIMEOUT = 30

T = TypeVar("T")
Connection = TypeVar("Connection")
Document: TypeAlias = dict[str, Any]


class Row(NamedTuple):
    document: Document
    #: Rows with one tag can be found together, without a scan.
    tag: str | None = None


class Rows:
    """What a change sees: the store's clock and the documents it named. `None` deletes one."""

    def __init__(self, now: float, found: dict[str, Document]) -> None:
        self.now = now
        self.found = found
        self.written: dict[str, Row | None] = {}


class Store(abc.ABC, Generic[Connection]):
    """One lazy connection, shared by threads and never carried across a `fork`."""

    #: Whether its work must be kept off an event loop.
    blocks: ClassVar[bool] = True
    #: What the driver raises.
    faults: ClassVar[tuple[type[Exception], ...]] = ()
    remedy: ClassVar[str] = "Check that the server is up and that the URL is right."

    def __init__(self, label: str, secrets: Sequence[str] = ()) -> None:
        #: The URL, less its credentials.
        self.label = label
        self.timeout: float = TIMEOUT
        self._secrets = secrets
        self._lock = threading.RLock()
        self._connection: Connection | None = None
        with _registry_lock:
            _stores.add(self)

    def update(self, names: Sequence[str], change: Callable[[Rows], T]) -> T:
        """
        Run `change` with nobody else changing `names`, and make what it wrote durable.

        It may be run more than once, even after it took effect. Name a claim before its account,
        for locks are taken in this order.
        """
        return self._use(lambda connection: self._update(connection, names, change))

    def get(self, name: str) -> Document | None:
        return self._use(lambda connection: self._get(connection, name))

    def tagged(self, tag: str) -> list[Document]:
        return self._use(lambda connection: self._tagged(connection, tag))

    def scan(self, prefix: str) -> list[Document]:
        return self._use(lambda connection: self._scan(connection, prefix))

    def weaknesses(self) -> list[str]:
        """Say how the store, as it is set up, could lose a record."""
        return self._use(self._weaknesses)

    def close(self) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
            if connection is not None:
                with suppress(*self.faults):
                    self._disconnect(connection)

    def _use(self, work: Callable[[Connection], T]) -> T:
        with self._lock:
            if self._connection is not None:
                try:
                    return work(self._connection)
                except self.faults:
                    self.close()  # the server may have restarted since it was last used
            try:
                self._connection = self._connect()
                self._check_version(self._prepare(self._connection))
                return work(self._connection)
            except self.faults as fault:
                self.close()
                reason = " ".join(str(fault).split())
            except BaseException:
                self.close()  # the next use must check the version again
                raise
        for secret in self._secrets:
            reason = reason.replace(secret, "***")
        # Raised out here, so that the driver's error, which may quote the URL, is not attached.
        raise LedgerError(f"The ledger {self.label} cannot be used: {reason}. {self.remedy}")

    def _check_version(self, version: int) -> None:
        if version > VERSION:
            raise LedgerError(
                f"The ledger {self.label} has format {version}, and this release reads up to "
                f"{VERSION}. Upgrade sume-typed-client."
            )

    @abc.abstractmethod
    def _connect(self) -> Connection: ...

    @abc.abstractmethod
    def _prepare(self, connection: Connection) -> int:
        """Create the schema if there is none, safely beside other workers. Return its version."""

    @abc.abstractmethod
    def _disconnect(self, connection: Connection) -> None: ...

    @abc.abstractmethod
    def _update(
        self, connection: Connection, names: Sequence[str], change: Callable[[Rows], T]
    ) -> T: ...

    @abc.abstractmethod
    def _get(self, connection: Connection, name: str) -> Document | None: ...

    @abc.abstractmethod
    def _tagged(self, connection: Connection, tag: str) -> list[Document]: ...

    @abc.abstractmethod
    def _scan(self, connection: Connection, prefix: str) -> list[Document]: ...

    @abc.abstractmethod
    def _weaknesses(self, connection: Connection) -> list[str]: ...


# A child must not inherit a connection. With a server, two processes would talk on one socket.
# With SQLite, the child would believe that it holds its parent's file locks, even on a new
# connection. So every store is closed, and held shut, for the moment of the fork.
_stores: weakref.WeakSet[Store[Any]] = weakref.WeakSet()
_registry_lock = threading.RLock()
_held: list[Store[Any]] = []


def _before_fork() -> None:
    _registry_lock.acquire()
    for store in list(_stores):
        store._lock.acquire()
        _held.append(store)
        store.close()


def _after_fork() -> None:
    while _held:
        _held.pop()._lock.release()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
