"""Names each send of a claim, and tells whether its worker is still worth waiting for."""

from __future__ import annotations

import itertools
import os
import socket

#: How many seconds to wait for another worker's send. A submit can take ten.
MAX_WAIT_FOR_SENDER = 12.0

_HOST = socket.gethostname()
# It starts at random, because containers can share a host name and a process id.
_numbers = itertools.count(int.from_bytes(os.urandom(8)))


def new_sender() -> str:
    return f"{_HOST} {os.getpid()} {next(_numbers):x}"


def is_working(sender: str, age: float) -> bool:
    """
    Guess whether the worker is still sending. A wrong guess costs only time, because a resend uses
    the same idempotency key.
    """
    if not -MAX_WAIT_FOR_SENDER < age < MAX_WAIT_FOR_SENDER:  # negative if the clock was set back
        return False
    host, pid, _ = sender.rsplit(" ", 2)
    if host == _HOST and os.name == "posix":
        try:
            os.kill(int(pid), 0)
        except OSError as error:
            return not isinstance(error, ProcessLookupError)
    return True
