"""From a ledger URL to its store. Nothing connects until it is first used."""

from __future__ import annotations

import os
import re
from typing import Any
from urllib.parse import unquote

from ..errors import InputError
from .store import Store

_HOST = re.compile(r"(\[[^\]]*\]|[\w.%-]*)(:\d*)?")


def open_store(url: str | None, timeout: float = 30) -> Store[Any]:
    store = _open(url)
    store.timeout = timeout
    return store


def _open(url: str | None) -> Store[Any]:
    if url is None:
        import platformdirs

        folder = platformdirs.user_state_dir("sume-typed-client", appauthor=False)
        url = "sqlite:///" + os.path.join(folder, "ledger.db")
    scheme, separator, rest = url.partition("://")
    # SQLAlchemy's URLs name a driver too: postgresql+psycopg://.
    match scheme := (scheme.lower().partition("+")[0] if separator else ""):
        case "memory":
            from .memory import MemoryStore

            return MemoryStore()
        case "sqlite":
            from .sqlite import SqliteStore

            return SqliteStore(_sqlite_path(rest))
        case "postgres" | "postgresql":
            try:
                from .postgres import PostgresStore
            except ImportError as error:
                raise _needs("postgres") from error
            return PostgresStore(*_server("postgresql", rest))
        case "redis" | "rediss":
            try:
                from .redis import RedisStore
            except ImportError as error:
                raise _needs("redis") from error
            return RedisStore(*_server(scheme, rest))
    raise InputError(
        "The ledger must be a URL: sqlite:///ledger.db, postgresql://host/database, redis://host "
        "or memory://."
    )


def _sqlite_path(rest: str) -> str:
    if not rest.startswith("/") or rest in ("/", "/:memory:") or "?" in rest:
        raise InputError(
            "A SQLite ledger is sqlite:///relative/path.db or sqlite:////absolute/path.db, with "
            "no options. For one that is not kept, use memory://."
        )
    return rest[1:]


def _server(scheme: str, rest: str) -> tuple[str, str, list[str]]:
    """Return the URL, a form of it that may be shown, and the passwords in it."""
    credentials, _, address = rest.rpartition("@")
    if re.search(r"[/?#@\s]", credentials):
        # A driver would split it elsewhere, and quote a piece of the password as the host.
        raise InputError(
            "The ledger URL's user or password holds a space or one of / ? # @. Percent-encode it."
        )
    place = address.partition("?")[0]
    hosts, _, database = place.partition("/")
    if not all(map(_HOST.fullmatch, hosts.split(","))) or re.search(r"[=&;]", database):
        # What is out of place may be a password, so it is not quoted.
        raise InputError(f"The ledger URL must look like {scheme}://user:password@host:port/name.")
    passwords = [credentials.partition(":")[2], *re.findall(r"(?i)password=([^&]*)", address)]
    secrets = [form for password in passwords for form in (password, unquote(password)) if form]
    return f"{scheme}://{rest}", f"{scheme}://{place}", secrets


def _needs(extra: str) -> InputError:
    return InputError(f"This ledger needs a driver. Install sume-typed-client[{extra}].")
