"""Reaches into a ledger's storage, as another release or an administrator would."""

import sqlite3
from contextlib import closing, contextmanager

import psycopg
import redis


def run_sql(url, statement, *values):
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
    else:
        connection = psycopg.connect(url, autocommit=True, client_encoding="UTF8")
        statement = statement.replace("?", "%s")
    with closing(connection):
        cursor = connection.execute(statement, *[values] * bool(values))
        return cursor.fetchall() if cursor.description else []


def run_redis(url, *command):
    with redis.Redis.from_url(url, decode_responses=True) as server:
        return server.execute_command(*command)


@contextmanager
def redis_settings(url, **settings):
    """Change the server's settings for a while. One connection is kept, in case it gets full."""
    with redis.Redis.from_url(url, decode_responses=True) as server:
        settings = {name.replace("_", "-"): value for name, value in settings.items()}
        before = {name: server.config_get(name)[name] for name in settings}
        try:
            for name, value in settings.items():
                server.config_set(name, value)
            yield server
        finally:
            for name, value in before.items():
                server.config_set(name, value)


def redis_user(url, *rules):
    """Return the URL for a new user who may do everything, but for these ACL rules."""
    name = f"user{url.rpartition('/')[2]}"
    run_redis(url, "ACL SETUSER", name, "on", ">hunter2", "~*", "+@all", *rules)
    return url.replace("//", f"//{name}:hunter2@")


def stored_version(url):
    if url.startswith("redis"):
        return int(run_redis(url, "GET", "sume:version"))
    return run_sql(url, "SELECT version FROM sume_ledger_version")[0][0]


def records(url):
    """Return the text of every record, by name."""
    if not url.startswith("redis"):
        return dict(run_sql(url, "SELECT name, content FROM sume_ledger"))
    keys = run_redis(url, "KEYS", "sume:row:*")
    return {key.removeprefix("sume:row:"): run_redis(url, "GET", key) for key in keys}


def overwrite(url, name, text):
    if url.startswith("redis"):
        run_redis(url, "SET", f"sume:row:{name}", text)
    else:
        run_sql(url, "UPDATE sume_ledger SET content = ? WHERE name = ?", text, name)
