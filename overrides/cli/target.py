"""Makes the client and opens the ledger that a command works on."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from ..errors import InputError, LedgerError
from ..ledger.sqlite import SqliteStore
from ..ledger.store import VERSION, Store
from ..ledger.urls import open_store
from ..runtime.call import dig
from ..transport.settings import setting

if TYPE_CHECKING:
    from sume_client import Sume

#: A placeholder, since a client needs a key even if it sends nothing.
NO_KEY = "none"
_TIMEOUT = 20


def api_key(needed: str) -> str:
    """
    Return the API key, or raise an error that says why it is `needed`. The key has no command-line
    option, because `ps` would show it.
    """
    key = setting(None, "api_key", "SUME_API_KEY")
    if key is None:
        raise InputError(f"SUME_API_KEY is not set, and {needed}.")
    return key


def records_key(arguments: Namespace) -> str:
    """Return the API key. With a namespace, the records can be found without one."""
    if namespace(arguments) is not None:
        return setting(None, "api_key", "SUME_API_KEY") or NO_KEY
    return api_key("records are stored by API key. Set it, or pass the program's --namespace")


def namespace(arguments: Namespace) -> str | None:
    return setting(arguments.namespace, "--namespace", "SUME_NAMESPACE")


def connect(arguments: Namespace, key: str, **options: Any) -> Sume:
    from sume_client import Sume

    settings = {name: getattr(arguments, name) for name in ("base_url", "ledger", "namespace")}
    return Sume(
        api_key=key,
        **{"timeout": _TIMEOUT, **settings, **options},
    )


def store(arguments: Namespace) -> Store:
    """Return the store that a client would use, unopened."""
    return open_store(setting(arguments.ledger, "--ledger", "SUME_LEDGER_URL"))


def missing_file(store: Store) -> str | None:
    """Return the path of a SQLite ledger if there is no file, or the file is another database."""
    return store.path if isinstance(store, SqliteStore) and not store.stored_version() else None


@contextmanager
def leaving_ledger_as_it_is(sume: Sume, *, may_upgrade: bool = False) -> Iterator[None]:
    """
    Keep a command from creating the ledger, or from upgrading it, which would stop the workers
    of the previous release. If there is no ledger, the client reads an empty stand-in.
    """
    ledger = sume._session.ledger
    with closing(ledger.store) as found:
        version = found.stored_version()
        if version is None:
            ledger.store = open_store("memory://")
        elif version < VERSION and not may_upgrade:
            raise LedgerError(f"This command changes nothing. {needs_upgrade(found, version)}")
        yield


def needs_upgrade(store: Store, version: int) -> str:
    return (
        f"The ledger {store.label} has format {version}, and must be upgraded to format {VERSION} "
        "before this release can read it. The first paid call upgrades it, and so does "
        "`sume-client ledger reconcile`. Workers of earlier releases cannot use it after that."
    )


def list_jobs(sume: Sume, limit: int = 1) -> list[Any] | None:
    """The newest jobs, if the reply has a list. Any kind of key may ask, so this tests a key."""
    jobs = dig(sume.request("GET", "/v1/jobs", params={"limit": limit}), "data", "jobs")
    return jobs if isinstance(jobs, list) else None
