"""From a ledger URL to its store. This reads no disk and no network: the first use does."""

import os
import re
from urllib.parse import unquote

from ..errors import InputError
from .store import Store, missing_driver

_HOST = re.compile(r"(\[[^\]]*\]|[\w.%-]*)(:\d*)?")

# Only known "+" suffixes are accepted, because others may ask for encryption or another kind of
# server. SQLAlchemy's URLs name a Python driver there, which we ignore.
_SCHEMES = {
    "memory": r"memory",
    "sqlite": r"sqlite(\+(pysqlite|aiosqlite))?",
    "postgresql": r"postgres(ql)?(\+(psycopg\w*|asyncpg|aiopg|pg8000|pygresql))?",
    "redis": r"redis",
    "rediss": r"rediss|rediss?\+(ssl|tls)",
    "unix": r"unix|redis\+(unix|socket)",
}


def open_store(url: str | None, timeout: float = 30) -> Store:
    if url is None:
        import platformdirs

        folder = platformdirs.user_state_dir("sume-typed-client", appauthor=False)
        url = "sqlite:///" + os.path.join(folder, "ledger.db")
    given, separator, rest = url.partition("://")
    schemes = (name for name, form in _SCHEMES.items() if re.fullmatch(form, given.lower()))
    match scheme := next(schemes, "") if separator else "":
        case "memory":
            from .memory import MemoryStore

            return MemoryStore(timeout)
        case "sqlite":
            from .sqlite import SqliteStore

            return SqliteStore(_sqlite_path(rest), timeout)
        case "postgresql":
            from importlib.util import find_spec

            from .postgres import PostgresStore

            if not find_spec("psycopg"):
                raise missing_driver("postgres")
            return PostgresStore(*_read_server_url(scheme, rest), timeout)
        case "redis" | "rediss" | "unix":
            try:
                from .redis import RedisStore
            except ImportError as error:
                raise missing_driver("redis") from error
            return RedisStore(*_read_server_url(scheme, rest), timeout)
    raise InputError(
        "The ledger must be a URL: sqlite:///ledger.db, postgresql://host/database, redis://host, "
        "rediss://host for Redis with TLS, unix:///path for a Redis socket, or memory://."
    )


def _sqlite_path(rest: str) -> str:
    if not rest.startswith("/") or rest in ("/", "/:memory:") or re.search(r"[?\x00]", rest):
        raise InputError(
            "A SQLite ledger is sqlite:///relative/path.db or sqlite:////absolute/path.db, with "
            "no options. For one that is not kept, use memory://."
        )
    return rest[1:]


def _read_server_url(scheme: str, rest: str) -> tuple[str, str, list[str]]:
    """Return the URL for the driver, a form of it that may be shown, and the passwords in it."""
    before_options, *options = re.split(r"(?=\?\w+=)", rest, maxsplit=1)
    query = "".join(options).replace("@", "%40")
    credentials, _, address = before_options.rpartition("@")
    if re.search(r"[/?#@\s]", credentials):
        # A driver would split it elsewhere, and quote a piece of the password as the host.
        raise InputError(
            "The ledger URL's user or password holds a space or one of / ? # @. Percent-encode it."
        )
    place = address.partition("?")[0]
    hosts, _, database = place.partition("/")
    # The messages quote nothing, because what is out of place may be a password.
    if scheme == "unix" and (hosts or not database):
        raise InputError("The URL of a Redis socket must look like unix:///run/redis.sock?db=0.")
    if not all(map(_HOST.fullmatch, hosts.split(","))) or re.search(r"[=&;]", database):
        raise InputError(
            f"The ledger URL must look like {scheme}://user:password@host:port/name. "
            "Percent-encode any of / ? # @ in the password."
        )
    passwords = [credentials.partition(":")[2], *re.findall(r"(?i)password=([^&]*)", query)]
    secrets = [form for password in passwords for form in (password, unquote(password)) if form]
    return f"{scheme}://{before_options}{query}", f"{scheme}://{place}", secrets
