"""A store for many machines, on one Redis server."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from .store import TIMEOUT, VERSION, Document, Rows, Store, T

#: redis-py types each reply as "the value, or something to await for it".
Connection: TypeAlias = Any

_ROW = "sume:row:"
_TAG = "sume:tag:"
_DURABLE = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}


class RedisStore(Store[Connection]):
    faults = (redis.RedisError, json.JSONDecodeError)

    def __init__(self, url: str, label: str, secrets: Sequence[str]) -> None:
        super().__init__(label, secrets)
        self._url = url

    def _connect(self) -> Connection:
        try:
            connection = redis.Redis.from_url(
                self._url,
                decode_responses=True,
                socket_connect_timeout=10,
                socket_timeout=TIMEOUT,
                retry=Retry(NoBackoff(), 0),
            )
            connection.ping()
        except (TypeError, ValueError) as error:  # how it refuses a URL, or an option in one
            raise redis.RedisError(error) from None
        return connection

    def _prepare(self, connection: Connection) -> int:
        connection.set("sume:version", VERSION, nx=True)
        return int(connection.get("sume:version"))

    def _disconnect(self, connection: Connection) -> None:
        connection.close()

    def _update(
        self, connection: Connection, names: Sequence[str], change: Callable[[Rows], T]
    ) -> T:
        deadline = time.monotonic() + TIMEOUT
        while True:
            try:
                with connection.pipeline() as pipeline:
                    return _transact(pipeline, names, change)
            except redis.WatchError:  # another worker came first
                if time.monotonic() > deadline:
                    raise

    def _get(self, connection: Connection, name: str) -> Document | None:
        document = connection.hget(_ROW + name, "document")
        return json.loads(document) if document else None

    def _tagged(self, connection: Connection, tag: str) -> list[Document]:
        return _documents(connection, connection.smembers(_TAG + tag))

    def _scan(self, connection: Connection, prefix: str) -> list[Document]:
        return _documents(connection, set(connection.scan_iter(f"{_ROW}{prefix}*", count=1000)))

    def _weaknesses(self, connection: Connection) -> list[str]:
        try:
            actual = {name: connection.config_get(name).get(name) for name in _DURABLE}
        except redis.ResponseError:
            wanted = ", ".join(f"{name} {value}" for name, value in _DURABLE.items())
            return [f"The server does not show its settings. Make sure of: {wanted}."]
        return [
            f"{name} is {actual[name]}, so records can be lost. Set it to {value}."
            for name, value in _DURABLE.items()
            if actual[name] != value
        ]


def _transact(pipeline: Any, names: Sequence[str], change: Callable[[Rows], T]) -> T:
    pipeline.watch(*(_ROW + name for name in names))
    stored = {name: pipeline.hgetall(_ROW + name) for name in names}
    seconds, microseconds = pipeline.time()
    found = {name: json.loads(fields["document"]) for name, fields in stored.items() if fields}
    rows = Rows(seconds + microseconds / 1e6, found)
    result = change(rows)
    # Even with nothing to write, EXEC shows that the reads were of one moment.
    pipeline.multi()
    for name, row in rows.written.items():
        key = _ROW + name
        if tag := stored[name].get("tag"):
            pipeline.srem(_TAG + tag, key)
        if row is None:
            pipeline.delete(key)
            continue
        pipeline.hset(key, mapping={"document": json.dumps(row.document), "tag": row.tag or ""})
        if row.tag:
            pipeline.sadd(_TAG + row.tag, key)
    pipeline.execute()
    return result


def _documents(connection: Connection, keys: Iterable[str]) -> list[Document]:
    with connection.pipeline(transaction=False) as pipeline:
        for key in keys:
            pipeline.hget(key, "document")
        return [json.loads(document) for document in pipeline.execute() if document]
