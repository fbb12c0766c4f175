"""
The connections of a store on a server.

The drivers' own pools cannot do this job. They keep idle connections for minutes or for ever, they
cannot leave room for other programs, and redis-py's fails a caller when the server is full.
"""

import abc
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Generic, TypeVar

from .store import Store, start_deadline, time_left

C = TypeVar("C")

#: The most connections that one client opens. They are opened only while callers wait for one.
MAX_CONNECTIONS = 20
#: After this many seconds without use, a connection is given back to the server.
MAX_IDLE = 10.0
#: How many seconds pass between a refused connection and the next attempt.
PAUSE = 1.0


class ServerStore(Store, Generic[C]):
    """
    Callers take turns at the connections. One thread opens and closes them, so a caller never
    waits past its deadline. That thread ends when there are no connections and no callers.
    """

    def __init__(self, url: str, label: str, secrets: Sequence[str], timeout: float) -> None:
        self._url = url
        self._start_empty()
        super().__init__(label, timeout, secrets)

    def _start_empty(self) -> None:
        self._changed = threading.Condition()
        #: Each idle connection and when it was last used, oldest first.
        self._idle: deque[tuple[C, float]] = deque()
        self._waiting: deque[Future[C]] = deque()
        self._size = 0
        self._keeper: threading.Thread | None = None
        self._is_closing = False
        self._last_refusal = ""

    @abc.abstractmethod
    def _connect(self, *, is_extra: bool) -> C:
        """Open a connection. It `is_extra` if the client has one already."""

    @abc.abstractmethod
    def _close(self, connection: C) -> None: ...

    @abc.abstractmethod
    def _is_full(self, error: Exception) -> bool:
        """Whether the server refused a connection because it has too many."""

    @contextmanager
    def _borrow(self) -> Iterator[C]:
        connection = self._take()
        try:
            yield connection
        except BaseException:
            with self._changed:  # the server may have restarted or moved, so the idle ones go too
                self._idle.append((connection, 0))
                self._close_idle(0)
            raise
        self._give(connection)

    def _take(self) -> C:
        turn: Future[C] = Future()
        with self._changed:
            self._is_closing = False
            if self._idle:
                return self._idle.pop()[0]  # the newest, so that spare ones grow old
            if not (self._keeper and self._keeper.is_alive()):
                self._keeper = threading.Thread(target=self._keep, name="sume-ledger", daemon=True)
                self._keeper.start()
            self._waiting.append(turn)
            self._changed.notify()
        try:
            return turn.result(time_left())
        except BaseException as error:
            with self._changed:
                if not turn.done():
                    self._waiting.remove(turn)
                elif not turn.exception():
                    self._give(turn.result())
            if isinstance(error, TimeoutError):
                raise TimeoutError(self._last_refusal) from None
            raise

    def _give(self, connection: C) -> None:
        with self._changed:
            if self._waiting:
                self._waiting.popleft().set_result(connection)
            else:
                self._idle.append((connection, time.monotonic()))
                if self._is_closing:
                    self._close_idle(0)

    def _close_idle(self, seconds: float) -> None:
        while self._idle and time.monotonic() - self._idle[0][1] >= seconds:
            self._size -= 1
            self._close(self._idle.popleft()[0])
            self._changed.notify()

    def _keep(self) -> None:
        next_attempt = 0.0
        while self._wait_for_demand(next_attempt):
            is_extra = self._size > 0
            # A pooler may hold back an extra connection until we close another, so do not wait.
            start_deadline(2 * PAUSE if is_extra else self.timeout)
            try:
                connection = self._connect(is_extra=is_extra)
            except Exception as error:
                if is_extra or self._is_full(error):
                    next_attempt, self._last_refusal = time.monotonic() + PAUSE, str(error)
                    continue
                with self._changed:
                    while self._waiting:
                        self._waiting.popleft().set_exception(error)
            else:
                with self._changed:
                    self._size, self._last_refusal = self._size + 1, ""
                    self._give(connection)

    def _wait_for_demand(self, next_attempt: float) -> bool:
        """Close idle connections until a caller needs a new one, or nothing is left to keep."""
        with self._changed:
            while self._size or self._waiting:
                may_open = self._size < MAX_CONNECTIONS and time.monotonic() >= next_attempt
                if self._waiting and may_open:
                    return True
                self._changed.wait(PAUSE / 2)
                self._close_idle(MAX_IDLE)
            self._keeper = None
            return False

    def _disconnect(self) -> None:
        with self._changed:
            self._is_closing, keeper = True, self._keeper
            self._close_idle(0)
            self._changed.notify()
        if keeper:
            keeper.join(2 * PAUSE)  # at once, unless a caller or the keeper waits for the server

    def _after_fork(self, *, in_child: bool) -> None:
        super()._after_fork(in_child=in_child)
        if in_child:
            self._start_empty()  # closing the connections would end the parent's sessions
