"""A store for many machines, on one Redis server. Each operation is one atomic Lua script."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from . import upgrade
from .pool import ServerStore
from .store import TIME_DIGITS, VERSION, Stored, Totals, Transaction, Weakness, time_left

RECORD = "sume:row:"
TOTALS = "sume:totals:"
INDEX = "sume:index:"
VERSION_KEY = "sume:version"
#: It exists until every record has been upgraded.
UPGRADING_KEY = "sume:upgrading"
#: The starts of the keys that only earlier formats had.
_OLD_KEYS = "sume:tag:", "sume:old-workers", "sume:upgrade"
_AMOUNTS = "reserved_micros", "settled_micros"
#: The settings that only `CONFIG` shows, their safe values, and how bad another value is.
_DURABLE: list[tuple[Literal["failed", "warning"], str, str]] = [
    ("failed", "appendfsync", "always"),
    ("warning", "no-appendfsync-on-rewrite", "no"),
]

#: Returns the format that it found, and whether an upgrade is unfinished.
_SET_UP = f"""
local version = tonumber(redis.call('GET', '{VERSION_KEY}') or 0)
if version < {VERSION} then
    if version > 0 then redis.call('SET', '{UPGRADING_KEY}', 'yes') end
    redis.call('SET', '{VERSION_KEY}', {VERSION})
end
return {{version, redis.call('GET', '{UPGRADING_KEY}')}}
"""

#: Runs one command on each key. Returns the clock and the replies.
_READ = """
local replies = {}
for i, key in ipairs(KEYS) do replies[i] = redis.call(ARGV[1], key, unpack(ARGV, 2)) end
return {redis.call('TIME'), replies}
"""

# Format 1 kept a record in a hash. `GET` fails on one, because its money is not in the totals.
_READ_FORMAT_1 = """
local old = {}
for _, key in ipairs(KEYS) do
    local text = redis.pcall('HGET', key, 'document')
    if type(text) == 'string' then old[#old + 1] = {key, text} end
end
return old
"""

_PAGE = f"""
local rows = {{}}
for i, entry in ipairs(redis.call(ARGV[1], KEYS[1], ARGV[2], ARGV[3], 'LIMIT', 0, ARGV[4])) do
    rows[i] = {{entry, redis.call('GET', '{RECORD}' .. string.sub(entry, {TIME_DIGITS + 1}))}}
end
return rows
"""

#: Returns "done", "conflict", or the totals of the limited accounts if one has no room.
_COMMIT = f"""
local change = cjson.decode(ARGV[1])
if tonumber(redis.call('GET', '{VERSION_KEY}') or 0) > {VERSION} then
    return redis.error_reply('ERR a newer release has upgraded the ledger')
end
local clock = redis.call('TIME')
if change.expires_at and clock[1] + clock[2] / 1e6 > change.expires_at then return 'conflict' end
for key, text in pairs(change.expected) do
    local stored = redis.pcall('GET', key)
    if type(stored) == 'table' then stored = redis.call('HGET', key, 'document') end
    if stored ~= text then return 'conflict' end
end
local totals, is_full = {{}}, false
for i, limit in ipairs(change.limits) do
    totals[i] = redis.call('HMGET', limit[1], 'reserved_micros', 'settled_micros')
    is_full = is_full or (totals[i][1] or 0) + (totals[i][2] or 0) > limit[2]
end
if is_full then return totals end
for _, command in ipairs(change.commands) do redis.call(unpack(command)) end
return 'done'
"""

# Redis does not undo a script that fails. So a commit starts with a form of each command that
# changes nothing, and fails there if the ACL forbids one. `HINCRBY` has no such form, so it is the
# first real write.
_TRIALS = [
    ["SET", RECORD, "", "XX"],
    ["ZADD", INDEX, "XX", "0", ""],
    ["ZREM", INDEX, ""],
    ["DEL", RECORD],
]


class RedisStore(ServerStore[Any]):
    driver_errors = (redis.RedisError, OSError)
    remedy = (
        "Check that the server is up and that the URL is right. WRONGTYPE means that a worker of "
        f"format 1 wrote after the upgrade: stop it, then run SET {UPGRADING_KEY} yes."
    )

    def _connect(self, *, is_extra: bool) -> Any:
        try:
            settings = redis.ConnectionPool.from_url(
                self._url,
                decode_responses=True,
                protocol=2,
                socket_connect_timeout=min(self.timeout, 10),
                socket_timeout=min(self.timeout, 86_400),
                retry=Retry(NoBackoff(), 0),
            )
            connection: Any = settings.connection_class(**settings.connection_kwargs)
            connection.connect()
        except (TypeError, ValueError) as error:  # how it refuses a URL, or an option in one
            raise redis.RedisError(error) from None
        return connection

    def _close(self, connection: Any) -> None:
        connection.disconnect()

    def _is_full(self, error: Exception) -> bool:
        # A full server sends its reason and hangs up, so the client may see only a failed write.
        return "max number of clients" in str(error) or "writing to socket" in str(error)

    def _is_outage(self, error: Exception) -> bool:
        if isinstance(error, redis.AuthenticationError) or "CERTIFICATE" in str(error):
            return False
        is_lost = isinstance(error, redis.ConnectionError | redis.TimeoutError | OSError)
        return is_lost or str(error).startswith("BUSY")

    def _call(self, *command: object) -> Any:
        with self._borrow() as connection:
            connection.send_command(*command)
            while not connection.can_read(time_left()):
                pass
            return connection.read_response()

    def _eval(self, script: str, keys: Sequence[str], *arguments: object) -> Any:
        return self._call("EVAL", script, len(keys), *keys, *arguments)

    def _read(self, names: Sequence[str]) -> tuple[float, dict[str, Stored]]:
        (seconds, micros), texts = self._eval(_READ, [RECORD + name for name in names], "GET")
        return int(seconds) + int(micros) / 1e6, dict(zip(names, texts, strict=True))

    def _commit(self, transaction: Transaction, *, is_upgrade: bool = False) -> bool:
        # At `maxmemory`, Redis lets a script go on if its first write is one that frees memory.
        commands = _TRIALS[::-1] if None in transaction.written.values() else _TRIALS[:]
        for account, added in transaction.changed_totals().items():
            amounts = zip(_AMOUNTS, map(str, added), strict=True)
            commands += [["HINCRBY", TOTALS + account, *amount] for amount in amounts]
        for name, text in transaction.records_as_json().items():
            commands.append(["SET", RECORD + name, text] if text else ["DEL", RECORD + name])
        removed_entries, added_entries = transaction.index_changes()
        commands += [["ZREM", f"{INDEX}{index}", entry] for index, entry in removed_entries]
        commands += [["ZADD", f"{INDEX}{index}", "0", entry] for index, entry in added_entries]
        # Lua has `false` where Redis has no value.
        expected = {RECORD + name: text or False for name, text in transaction.expected.items()}
        limits = transaction.limits_before_additions()
        change = {
            "expected": {**expected, UPGRADING_KEY: "yes"} if is_upgrade else expected,
            "expires_at": transaction.expires_at or False,
            "limits": [(TOTALS + account, most) for account, most in limits.items()],
            "commands": commands,
        }
        outcome = self._eval(_COMMIT, [], json.dumps(change))
        if isinstance(outcome, list):
            transaction.check_limits(dict(zip(limits, map(_totals, outcome), strict=True)))
        return bool(outcome == "done")

    def _read_totals(self, accounts: Sequence[str]) -> dict[str, Totals]:
        _, rows = self._eval(_READ, [TOTALS + account for account in accounts], "HMGET", *_AMOUNTS)
        return dict(zip(accounts, map(_totals, rows), strict=True))

    def _read_page(
        self, index: int, size: int, after: str, before: str, newest_first: bool
    ) -> Sequence[tuple[str, Stored]]:
        span = "ZRANGEBYLEX", f"({after}", f"({before}"
        if newest_first:
            span = "ZREVRANGEBYLEX", f"({before}", f"({after}"
        return [
            (entry, text) for entry, text in self._eval(_PAGE, [f"{INDEX}{index}"], *span, size)
        ]

    def _count(self, index: int) -> int:
        return int(self._call("ZCARD", f"{INDEX}{index}"))

    def _read_version(self) -> int | None:
        self._check_server()
        version = int(self._call("GET", VERSION_KEY) or 0) or None
        self._refuse_newer(version)
        return version

    def _check_server(self) -> dict[str, str]:
        """Refuse a server that may drop records. `INFO` shows that where `CONFIG` is forbidden."""
        try:
            lines = self._call("INFO").splitlines()
        except redis.ResponseError as error:
            if "info" not in str(error).lower():
                raise
            raise self._refusal(
                "it forbids INFO, so the client cannot make sure that it never evicts a record. "
                "Allow INFO: in an ACL, add +info."
            ) from None
        info = dict(line.split(":", 1) for line in lines if ":" in line)
        if info.get("cluster_enabled") == "1":
            raise self._refusal("it is a cluster, which cannot commit atomically. Use one server.")
        policy = info.get("maxmemory_policy", "")
        if policy.startswith("allkeys") and info.get("maxmemory") != "0":
            raise self._refusal(
                f"its maxmemory-policy is {policy}, so it may evict a claim, and that call would "
                "be bought again. Set the policy to noeviction, or use another server."
            )
        return info

    def _set_up(self) -> Iterator[None]:
        self._check_server()
        version, is_upgrading = self._eval(_SET_UP, [])
        self._refuse_newer(version)
        cursor = "0"
        while is_upgrading:
            cursor, keys = self._call("SCAN", cursor, "MATCH", "sume:*", "COUNT", upgrade.BATCH)
            records = [key for key in keys if key.startswith(RECORD)]
            while is_upgrading and not self._upgrade(records):
                is_upgrading = self._call("GET", UPGRADING_KEY)  # another worker may have finished
            finished = [key for key in keys if key.startswith(_OLD_KEYS)]
            if cursor == "0":
                finished.append(UPGRADING_KEY)
                is_upgrading = False
            if finished:
                self._call("DEL", *finished)
            yield

    def _upgrade(self, keys: list[str]) -> bool:
        old = {key.removeprefix(RECORD): text for key, text in self._eval(_READ_FORMAT_1, keys)}
        transaction = upgrade.convert((key.removeprefix(RECORD) for key in keys), old)
        transaction.expected.update(old)
        return self._commit(transaction, is_upgrade=True)

    def _rehearse(self) -> None:
        self._commit(Transaction())

    def _describe_location(self) -> str:
        settings = redis.ConnectionPool.from_url(self._url).connection_kwargs
        return f"the keys sume:* of database {settings.get('db', 0)}"

    def _find_weaknesses(self) -> list[Weakness]:
        info = self._check_server()
        found: list[Weakness] = []
        if info.get("aof_enabled") != "1":
            found.append(("failed", "appendonly is no, so a crash loses records. Set it to yes."))
        if (policy := info.get("maxmemory_policy", "unknown")).startswith(("allkeys", "unknown")):
            found.append(("warning", f"maxmemory-policy is {policy}. Set it to noeviction."))
        for status, name, wanted in _DURABLE:
            try:
                actual = self._call("CONFIG", "GET", name)[1]
            except (redis.ResponseError, IndexError):
                detail = f"{name} could not be checked with CONFIG. Make sure that it is {wanted}."
                found.append(("warning", detail))
            else:
                if actual != wanted:
                    detail = f"{name} is {actual}, so records can be lost. Set it to {wanted}."
                    found.append((status, detail))
        return found


def _totals(amounts: Sequence[str | None]) -> Totals:
    return Totals(*(int(micros or 0) for micros in amounts))
