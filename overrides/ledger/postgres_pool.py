"""psycopg's pool, made to keep a deadline, to report connection errors and to survive a fork."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout

from .deadline import time_left
from .forks import ForkAware

#: The most connections that one client opens. They are opened only while callers wait for one.
MAX_CONNECTIONS = 20
DRIVER_ERRORS = (psycopg.Error, OSError)

_NAME = "sume-ledger"
_DEFAULTS = {"connect_timeout": 10, "tcp_user_timeout": 30_000, "keepalives_idle": 10}

# The pool logs its failures as warnings. Ours reach the caller as a LedgerError instead.
logging.getLogger("psycopg.pool").addFilter(lambda record: _NAME not in record.getMessage())


class Connection(psycopg.Connection[Any]):
    @classmethod
    def connect(cls, conninfo: str = "", **options: Any) -> Self:
        errors = options.pop("errors")
        try:
            return super().connect(conninfo, **options)
        except Exception as error:
            errors[:] = [str(error)]
            raise

    def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
        """
        psycopg waits here for every reply. Check our deadline, because a frozen server cannot
        enforce its own timeout.
        """
        return super().wait(_until_deadline(gen), 0.02)


def _until_deadline(steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    ready = None
    while True:
        try:
            waiting_for = steps.send(ready)
        except StopIteration as stop:
            return stop.value
        time_left()
        ready = yield waiting_for


class _Pool(ConnectionPool[Connection]):
    def __init__(self, url: str) -> None:
        #: Why the last attempt to connect failed. The pool itself would report only a timeout.
        self.errors: list[str] = []
        self.has_given_up = False
        self._pid = os.getpid()
        settings = {**_DEFAULTS, **conninfo_to_dict(url), "client_encoding": "UTF8"}
        # Binding values on the client lets one message hold several statements, and prepares
        # nothing on the server, so it works behind PgBouncer too.
        options = {"autocommit": True, "cursor_factory": psycopg.ClientCursor}
        super().__init__(
            connection_class=Connection,
            kwargs={**settings, **options, "prepare_threshold": None, "errors": self.errors},
            min_size=0,
            max_size=MAX_CONNECTIONS,
            name=_NAME,
            num_workers=1,
            reconnect_timeout=0,
            open=True,
        )

    def reconnect_failed(self) -> None:
        """
        If the pool has no connections, fail the waiting callers now instead of at their timeout.
        """
        if not self.get_stats()["pool_size"]:
            self.has_given_up = True
            # This is the pool's own thread, which cannot close it.
            threading.Thread(target=self.discard, daemon=True).start()

    def discard(self) -> None:
        if self._pid == os.getpid():  # in a child, this would end the parent's sessions
            with suppress(RuntimeError):  # the garbage collector ran on the pool's own thread
                self.close(timeout=0)


class Connections(ForkAware):
    """Lends connections. After an error the pool is replaced, since the server may have moved."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._lock = threading.Lock()
        self._pool: _Pool | None = None
        self._discard: Callable[[], object] = lambda: None
        super().__init__()

    @contextmanager
    def borrow(self) -> Iterator[Connection]:
        pool, connection = self._take()
        try:
            yield connection
        except BaseException:
            pool.discard()
            raise
        finally:
            pool.putconn(connection)

    def close(self) -> None:
        self._discard()

    def _take(self) -> tuple[_Pool, Connection]:
        while True:
            with self._lock:
                if self._pool is None or self._pool.closed:
                    self._discard()
                    self._pool = _Pool(self._url)
                    # Also run at exit, where an open pool would wait seconds for its threads.
                    self._discard = weakref.finalize(self, self._pool.discard)
                pool = self._pool
            try:
                return pool, pool.getconn(time_left())
            except PoolTimeout:
                pool.discard()
                raise
            except PoolClosed:
                if pool.has_given_up:
                    raise psycopg.OperationalError(*pool.errors) from None

    def _after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._lock, self._pool, self._discard = threading.Lock(), None, lambda: None
