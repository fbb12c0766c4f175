"""The three durable stores. A run starts its own, because it crashes and freezes them."""

import sqlite3
import tempfile
import time
from contextlib import closing, contextmanager, suppress

from tests.support.servers import Postgres, Redis


class SqliteStore:
    @contextmanager
    def running(self):
        with tempfile.TemporaryDirectory(prefix="sume-") as folder:
            self._path = f"{folder}/ledger.db"
            self.url = f"sqlite:///{self._path}"
            yield self

    def crash(self, pool):
        pool.kill_all()  # SQLite has no server. It runs inside the workers.

    def freeze(self, seconds):
        with closing(sqlite3.connect(self._path, timeout=60)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            time.sleep(seconds)


class _ServerStore:
    @contextmanager
    def running(self):
        with self.server_class() as self._server:
            self.url = self._server.url()
            yield self

    def crash(self, pool):
        self._server.restart()


class PostgresStore(_ServerStore):
    server_class = Postgres

    def freeze(self, seconds):
        import psycopg

        tables = (
            "SELECT string_agg(tablename, ',') FROM pg_tables WHERE schemaname = current_schema"
        )
        while True:  # A worker may lock the tables in another order.
            with suppress(psycopg.errors.DeadlockDetected), psycopg.connect(self.url) as connection:
                connection.execute(f"LOCK TABLE {connection.execute(tables).fetchone()[0]}")
                return time.sleep(seconds)


class RedisStore(_ServerStore):
    server_class = Redis

    def freeze(self, seconds):
        import redis

        with redis.Redis.from_url(self.url) as connection:
            connection.client_pause(int(seconds * 1000))


STORES = {"sqlite": SqliteStore, "postgres": PostgresStore, "redis": RedisStore}
