"""A store for many machines, on one Redis server."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from . import redis_scripts as scripts
from .deadline import start_deadline, time_left
from .redis_scripts import INDEX, OLD_WORKERS_KEY, RECORD, TOTALS, UPGRADE_KEY, VERSION_KEY
from .store import NoRoomError, OldRecord, Store, Stored, Totals, Transaction
from .upgrade import BATCH, convert

_DURABLE = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}
_AMOUNTS = "reserved_micros", "settled_micros"


class _KeepsDeadline:
    """Makes a redis-py connection wait only for the time that its operation has left."""

    _sock: Any

    def send_packed_command(self, *args: Any, **options: Any) -> None:
        if self._sock:
            self._sock.settimeout(time_left())
        super().send_packed_command(*args, **options)  # type: ignore[misc]


class RedisStore(Store):
    driver_errors = (redis.RedisError, OSError)

    def __init__(self, url: str, label: str, secrets: Sequence[str], timeout: float) -> None:
        self._url = url
        self._client: Any = None
        super().__init__(label, timeout, secrets)

    @property
    def _redis(self) -> Any:
        """Typed `Any`, since redis-py types each reply as a value or something to await."""
        client = self._client = self._client or self._connect()
        return client

    def _connect(self) -> redis.Redis:
        try:
            pool = redis.ConnectionPool.from_url(
                self._url,
                decode_responses=True,
                protocol=2,
                max_connections=2**31,  # one for each thread that is using the ledger
                socket_connect_timeout=min(self.timeout, 10),
                socket_timeout=min(self.timeout, 86_400),
                retry=Retry(NoBackoff(), 0),
            )
            pool.connection_class = type("Connection", (_KeepsDeadline, pool.connection_class), {})
            pool.connection_class(**pool.connection_kwargs)  # checks the options, not the server
        except (TypeError, ValueError) as error:
            raise redis.RedisError(error) from None
        return redis.Redis(connection_pool=pool)

    def _disconnect(self) -> None:
        client, self._client = self._client, None
        if client:
            client.connection_pool.disconnect(inuse_connections=False)

    def _after_fork(self, *, in_child: bool) -> None:
        super()._after_fork(in_child=in_child)
        if in_child:
            self._client = None

    def _read(self, names: Sequence[str]) -> tuple[float, dict[str, Stored]]:
        while True:
            now, texts, old = self._read_either_format(names)
            if not old:
                return now, dict(zip(names, texts, strict=True))
            self._upgrade(old)

    def _read_either_format(self, names: Sequence[str]) -> tuple[float, list[Any], list[OldRecord]]:
        keys = [RECORD + name for name in names]
        (seconds, micros), texts, old = self._redis.eval(scripts.READ, len(keys), *keys)
        return int(seconds) + int(micros) / 1e6, texts, [OldRecord(names[i], texts[i]) for i in old]

    def _commit(self, transaction: Transaction, *more: list[str]) -> bool:
        commands = [
            ["HINCRBY", TOTALS + account, field, str(micros)]
            for account, added in transaction.changed_totals().items()
            for field, micros in zip(_AMOUNTS, added, strict=True)
        ]
        for name, text in transaction.records_as_json().items():
            commands.append(["SET", RECORD + name, text] if text else ["DEL", RECORD + name])
        removed_entries, added_entries = transaction.index_changes()
        commands += [["ZREM", f"{INDEX}{index}", entry] for index, entry in removed_entries]
        commands += [["ZADD", f"{INDEX}{index}", "0", entry] for index, entry in added_entries]
        limits = transaction.limits_before_additions()
        change = {  # Lua has `false` where Redis has no value
            "expected": {RECORD + n: text or False for n, text in transaction.expected.items()},
            "expires_at": transaction.expires_at or False,
            "limits": [(TOTALS + account, most) for account, most in limits.items()],
            "commands": [*commands, *more],
        }
        outcome = self._redis.eval(scripts.COMMIT, 0, json.dumps(change))
        if isinstance(outcome, list):
            raise NoRoomError(dict(zip(limits, map(_totals, outcome), strict=True)))
        return bool(outcome == "done")

    def _read_totals(self, accounts: Sequence[str]) -> dict[str, Totals]:
        pipeline = self._redis.pipeline(transaction=False)
        for account in accounts:
            pipeline.hmget(TOTALS + account, _AMOUNTS)
        return dict(zip(accounts, map(_totals, pipeline.execute()), strict=True))

    def _read_page(
        self, index: int, size: int, after: str, before: str
    ) -> Sequence[tuple[str, Stored]]:
        rows = self._redis.eval(scripts.PAGE, 1, f"{INDEX}{index}", f"({after}", f"({before}", size)
        return [(entry, text) for entry, text in rows]

    def _count(self, index: int) -> int:
        return int(self._redis.zcard(f"{INDEX}{index}"))

    def _read_version(self) -> int | None:
        version = int(self._redis.get(VERSION_KEY) or 0) or None
        self._refuse_newer(version)
        return version

    def _set_up(self) -> Iterator[None]:
        self._disconnect()  # after an error, the address may lead to a new primary
        version, upgrade = self._redis.eval(scripts.SET_UP, 0)
        self._refuse_newer(version)
        if upgrade == "running":
            yield from self._upgrade_all()
            self._redis.set(UPGRADE_KEY, "done")

    def index_old_format(self, *, thorough: bool) -> None:
        def work() -> None:
            if self._redis.exists(UPGRADE_KEY if thorough else OLD_WORKERS_KEY):
                for _ in self._upgrade_all():
                    start_deadline(self.timeout)

        self._run(work)

    def _upgrade_all(self) -> Iterator[None]:
        for old in self._read_old("*"):
            while old:
                self._upgrade(old)
                old = self._read_either_format([record.name for record in old])[2]
            yield

    def _upgrade(self, old: list[OldRecord]) -> None:
        """Try to convert these records. If an old worker changes one first, nothing is written."""
        transaction = Transaction()
        convert(old, transaction)
        # A claim's account is converted with it, so that no old worker trusts stale totals.
        accounts = {
            f"{name.partition('/')[0]}/account/{record['business_id']}"
            for name, record in transaction.written.items()
            if record and record.get("business_id")
        }
        more = self._read_either_format(list(accounts - transaction.written.keys()))[2]
        convert(more, transaction)
        transaction.expected = dict([*old, *more])
        old_indexes = [["UNLINK", f"sume:tag:{account}"] for account in accounts]
        self._commit(transaction, ["SET", OLD_WORKERS_KEY, "1", "EX", "86400"], *old_indexes)

    def _read_old(self, scope: str) -> Iterator[list[OldRecord]]:
        cursor = None
        while cursor != 0:
            cursor, keys = self._redis.scan(cursor or 0, f"{RECORD}{scope}/*", BATCH * 2, "hash")
            names = list({key.removeprefix(RECORD) for key in keys})
            yield self._read_either_format(names)[2] if names else []

    def _write_and_undo(self, name: str, text: str) -> str | None:
        found: str | None = self._redis.eval(scripts.REHEARSE, 1, RECORD + name, text)
        return found

    def _describe_location(self) -> str:
        database = self._redis.connection_pool.connection_kwargs.get("db", 0)
        return f"the keys sume:* of database {database}"

    def _find_weaknesses(self) -> list[str]:
        try:
            actual = {name: self._redis.config_get(name).get(name) for name in _DURABLE}
        except redis.ResponseError:
            wanted = ", ".join(f"{name} {value}" for name, value in _DURABLE.items())
            return [f"The server does not show its settings. Make sure of: {wanted}."]
        return [
            f"{name} is {actual[name]}, so records can be lost. Set it to {value}."
            for name, value in _DURABLE.items()
            if actual[name] != value
        ]


def _totals(amounts: Sequence[str | None]) -> Totals:
    return Totals(*(int(micros or 0) for micros in amounts))
