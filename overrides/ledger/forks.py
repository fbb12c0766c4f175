"""Tells every store about a `fork`, because a child must not use its parent's connections."""

from __future__ import annotations

import os
import threading
import weakref


class ForkAware:
    def __init__(self) -> None:
        with _lock:
            _instances.add(self)

    def _before_fork(self) -> None:
        """Get ready for a fork. It must not wait for a server or for another process."""

    def _after_fork(self, *, in_child: bool) -> None:
        """Undo `_before_fork`. In the child, the other threads are gone."""


_instances: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_lock = threading.RLock()
_prepared: list[ForkAware] = []


def _before_fork() -> None:
    _lock.acquire()
    for instance in list(_instances):
        instance._before_fork()
        _prepared.append(instance)


def _after_fork(*, in_child: bool) -> None:
    while _prepared:
        _prepared.pop()._after_fork(in_child=in_child)
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(in_child=False),
        after_in_child=lambda: _after_fork(in_child=True),
    )
