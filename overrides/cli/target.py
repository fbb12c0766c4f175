"""Which Sume and which records a command is about."""

from __future__ import annotations

import os
import sqlite3
from argparse import Namespace
from contextlib import closing
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from ..ledger.store import Store
from ..ledger.urls import open_store
from ..transport.settings import setting

if TYPE_CHECKING:
    from sume_client import Sume

#: A client wants a key even where it sends nothing.
NO_KEY = "none"
_TIMEOUT = 20


def api_key(needed: str) -> str:
    """Return the key, or say why it is `needed`. It is no option, which `ps` would show."""
    key = setting(None, "api_key", "SUME_API_KEY")
    if key is None:
        raise InputError(f"SUME_API_KEY is not set, and {needed}.")
    return key


def records_key(arguments: Namespace) -> str:
    """Return a key that is enough to find the records, though perhaps not to send anything."""
    if arguments.namespace is not None:
        return NO_KEY
    return api_key("records are filed under the key. Set it, or pass the program's --namespace")


def connect(arguments: Namespace, key: str, **options: Any) -> Sume:
    from sume_client import Sume

    settings = {name: getattr(arguments, name) for name in ("base_url", "ledger", "namespace")}
    return Sume(api_key=key, **{"timeout": _TIMEOUT, **settings, **options})


def store(arguments: Namespace) -> Store[Any]:
    """Return the store that a client would use, unopened."""
    return open_store(setting(arguments.ledger, "--ledger", "SUME_LEDGER_URL"))


def missing_ledger(store: Store[Any]) -> str | None:
    """Return the path of a SQLite ledger that opening would create, in a new file or another's."""
    path = store.label.removeprefix("sqlite:///")
    if path == store.label:
        return None
    if not os.path.exists(path):
        return path
    try:
        with closing(sqlite3.connect(path)) as file:
            return None if file.execute("PRAGMA table_info(sume_ledger)").fetchall() else path
    except sqlite3.Error:
        return None  # the store will say what is wrong with it


def list_one_job(sume: Sume) -> Any:
    """The one request that every kind of key may make, so it tells whether a key is good."""
    return sume.request("GET", "/v1/jobs", params={"limit": 1})
