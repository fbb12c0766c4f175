"""A store for many machines, on PostgreSQL."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Generator, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from .pool import ServerStore
from .sql import OLD_TABLE, Query, SqlStore
from .store import VERSION, Stored, T, Totals, Transaction, Weakness, missing_driver, time_left

if TYPE_CHECKING:
    from psycopg import Connection

_DEFAULTS = {"connect_timeout": 10, "tcp_user_timeout": 30_000, "keepalives_idle": 10}
# An error from connecting has no SQLSTATE, so only its text says what kind it is.
_IS_FULL = "too many c|connection slots|no more connections"
_IS_SET_UP_WRONGLY = "authenticat|password|not exist|no such [ud]|permi|pg_hba|certificate|support"
#: The SQLSTATEs of a lost connection, a conflict, a wait that took too long, and a shutdown.
_OUTAGES = ("08", "25P03", "40", "53300", "55P03", "57")

# These settings last for one transaction, so they also work behind a connection pooler. A stricter
# isolation level would read from a snapshot taken before we got the locks. A commit must reach the
# disk whatever the server's default is, and a frozen worker must lose its locks.
_SETTINGS = """
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SELECT set_config('lock_timeout', ?, true),
           set_config('idle_in_transaction_session_timeout', ?, true),
           set_config('synchronous_commit',
                      replace(current_setting('synchronous_commit'), 'off', 'on'), true);
"""
_SET_SEARCH_PATH = "SELECT set_config('search_path', ?, true);"
_READ = """
    SELECT extract(epoch FROM clock_timestamp()), name, content
    FROM (SELECT) AS always LEFT JOIN sume_ledger ON name = ANY (?::text[])
"""
_IS_CROWDED = """
    SELECT sum(numbackends) > 0.75 * current_setting('max_connections')::int FROM pg_stat_database
"""

# One call is one whole commit, so no lock is ever held while a message crosses the network. It
# returns "done", "conflict", or the totals of the limited accounts if one of them has no room.
# Advisory locks cover rows that do not exist yet. Taking them in order rules out deadlocks.
_COMMIT_FUNCTION = """
CREATE OR REPLACE FUNCTION sume_ledger_commit(change jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    item record;
    totals jsonb := '{}';
    is_full boolean := false;
BEGIN
    IF change->>'format' IS DISTINCT FROM '3' THEN
        RAISE 'another release has upgraded the ledger';
    END IF;
    FOR item IN
        SELECT hashtextextended(key, 0) AS id
        FROM jsonb_each((change->'expected') || (change->'additions') || (change->'limits'))
        ORDER BY 1
    LOOP
        PERFORM pg_advisory_xact_lock(item.id);
    END LOOP;

    IF extract(epoch FROM clock_timestamp()) > (change->>'expires_at')::numeric THEN
        RETURN '"conflict"';
    END IF;
    FOR item IN SELECT * FROM jsonb_each_text(change->'expected') LOOP
        IF (SELECT content FROM sume_ledger WHERE name = item.key) IS DISTINCT FROM item.value THEN
            RETURN '"conflict"';
        END IF;
    END LOOP;
    FOR item IN
        SELECT key, value::numeric AS most, coalesce(reserved_micros, 0) AS reserved,
               coalesce(settled_micros, 0) AS settled
        FROM jsonb_each_text(change->'limits')
        LEFT JOIN LATERAL (SELECT * FROM sume_ledger_totals WHERE name = key LIMIT 1) t ON true
    LOOP
        totals := totals || jsonb_build_object(item.key, ARRAY[item.reserved, item.settled]);
        is_full := is_full OR item.reserved + item.settled > item.most;
    END LOOP;
    IF is_full THEN
        RETURN totals;
    END IF;

    INSERT INTO sume_ledger_totals AS t
    SELECT key, (value->>0)::bigint, (value->>1)::bigint FROM jsonb_each(change->'additions')
    ON CONFLICT (name) DO UPDATE SET reserved_micros = t.reserved_micros + excluded.reserved_micros,
                                     settled_micros = t.settled_micros + excluded.settled_micros;
    FOR item IN SELECT * FROM jsonb_each_text(change->'written') LOOP
        IF item.value IS NULL THEN
            DELETE FROM sume_ledger WHERE name = item.key;
        ELSE
            INSERT INTO sume_ledger VALUES (item.key, item.value)
            ON CONFLICT (name) DO UPDATE SET content = excluded.content;
        END IF;
    END LOOP;
    FOR item IN SELECT value FROM jsonb_array_elements(change->'removed') LOOP
        DELETE FROM sume_ledger_index
        WHERE index_id = (item.value->>0)::bigint AND entry = item.value->>1;
    END LOOP;
    INSERT INTO sume_ledger_index
    SELECT (value->>0)::bigint, value->>1 FROM jsonb_array_elements(change->'added')
    ON CONFLICT DO NOTHING;
    RETURN '"done"';
END $$ SET enable_seqscan = off
"""

# Roles that could use the old table can use the new ones, and the owner stays the same. Totals
# are read and written wherever records are, so the same rights are enough.
_COPY_RIGHTS = f"""
DO $$
DECLARE
    old pg_class := (SELECT c FROM pg_class c WHERE oid = '{OLD_TABLE}'::regclass);
    new_table text;
    item record;
BEGIN
    FOREACH new_table IN ARRAY ARRAY['sume_ledger', 'sume_ledger_totals', 'sume_ledger_index'] LOOP
        EXECUTE format('ALTER TABLE %I OWNER TO %s', new_table, old.relowner::regrole);
        FOR item IN SELECT * FROM aclexplode(old.relacl) LOOP
            EXECUTE format(
                'GRANT %s ON %I TO %s', item.privilege_type, new_table,
                CASE item.grantee WHEN 0 THEN 'PUBLIC' ELSE item.grantee::regrole::text END
            );
        END LOOP;
        -- Every change of state removes index entries, which format 1 did without DELETE.
        FOR item IN
            SELECT * FROM aclexplode(old.relacl)
            WHERE new_table = 'sume_ledger_index' AND privilege_type = 'UPDATE' AND grantee <> 0
        LOOP
            EXECUTE format('GRANT DELETE ON %I TO %s', new_table, item.grantee::regrole);
        END LOOP;
    END LOOP;
END $$
"""

#: The schema of the first ledger on the search path.
_LEDGER_SCHEMA = """(
    SELECT schemaname FROM pg_tables
    WHERE tablename = 'sume_ledger_version' AND schemaname = ANY (current_schemas(false))
    ORDER BY array_position(current_schemas(false), schemaname) LIMIT 1
)"""
#: The same, or else the schema where a ledger would be created.
_HOME_SCHEMA = f"coalesce({_LEDGER_SCHEMA}, current_schema())"

# The default search path starts with a schema named after the role. So two roles with the same
# settings can find two ledgers, although nobody chose that.
_OTHER_ROLES_LEDGERS = f"""
    SELECT schemaname FROM pg_tables
    WHERE tablename = 'sume_ledger_version' AND schemaname <> {_HOME_SCHEMA}
    AND strpos(current_setting('search_path'), '$user') > 0
    AND ({_HOME_SCHEMA} = current_user OR schemaname IN (SELECT rolname FROM pg_roles))
    ORDER BY 1
"""


class PostgresStore(ServerStore["Connection[Any]"], SqlStore):
    name_type = 'TEXT COLLATE "C"'
    remedy = (
        "Check that the server is up, that the URL is right, and that the role may write the "
        "sume_ledger tables. To upgrade them from an earlier release, it must own them."
    )
    _search_path: str | None = None

    def _run(self, work: Callable[[], T], *, set_up: bool = True) -> T:
        # Importing psycopg reads many files, so it waits for the first use, which is never on an
        # event loop. It does not count against the timeout.
        try:
            import psycopg
        except ImportError as error:
            raise missing_driver("postgres") from error
        self.driver_errors = (psycopg.Error, OSError)
        return super()._run(work, set_up=set_up)

    def _connect(self, *, is_extra: bool) -> Connection[Any]:
        import psycopg

        settings: dict[str, Any] = {**_DEFAULTS, **psycopg.conninfo.conninfo_to_dict(self._url)}
        # Binding values on the client lets one message hold several statements, and prepares
        # nothing on the server, so it works behind PgBouncer too.
        settings.update(autocommit=True, cursor_factory=psycopg.ClientCursor)
        settings.update(prepare_threshold=None, client_encoding="UTF8")
        connection = _connection_class().connect(**settings)
        try:
            if self._search_path is None:
                self._fix_search_path(connection)
            if is_extra and _execute(connection, None, _IS_CROWDED) == [(True,)]:
                raise ConnectionError("the rest of its connections are left to other programs")
        except BaseException:
            connection.close()
            raise
        return connection

    def _fix_search_path(self, connection: Connection[Any]) -> None:
        """
        Choose the search path once, and set it in every transaction. A pooler may drop the URL's
        options, or lend us a session whose path another program has changed.
        """
        import psycopg

        query = partial(_execute, connection)
        [(path, reached)] = query(None, f"SELECT current_setting('search_path'), {_LEDGER_SCHEMA}")
        for asked in re.findall(r"(?i)search[_-]path=((?:\\.|\S)*)", connection.info.options):
            path = re.sub(r"\\(.)", r"\1", asked)
        if reached and query(path, f"SELECT {_LEDGER_SCHEMA}") != [(reached,)]:
            raise psycopg.ProgrammingError(
                f"a pooler drops the URL's search_path, {path}, so some workers may have used "
                f"the ledger in the schema {reached}. With two ledgers a call can be bought twice. "
                f"Name {reached} in every worker's URL, or, if that ledger is another program's, "
                "set this role's own search_path with ALTER ROLE."
            )
        self._search_path = path

    def _close(self, connection: Connection[Any]) -> None:
        connection.close()

    def _is_full(self, error: Exception) -> bool:
        return bool(re.search(_IS_FULL, str(error)))

    def _is_outage(self, error: Exception) -> bool:
        import psycopg

        if state := getattr(error, "sqlstate", None):
            return bool(state.startswith(_OUTAGES))
        is_lost = isinstance(error, psycopg.OperationalError | OSError)
        return is_lost and not re.search(_IS_SET_UP_WRONGLY, str(error))

    def _query(self, statement: str, /, *values: object, writes: bool = False) -> list[Any]:
        with self._borrow() as connection:
            return _execute(connection, self._search_path, statement, *values, writes=writes)

    def _transact(self, work: Callable[[Query], T], *, keep: bool = True) -> T:
        with self._borrow() as connection:
            lock = "BEGIN; SELECT pg_advisory_xact_lock(hashtextextended('schema', 0))"
            _execute(connection, self._search_path, lock, writes=True)
            query = partial(_execute, connection, None)
            result = work(query)  # after an error the connection is closed, which rolls back
            query("COMMIT" if keep else "ROLLBACK")
            return result

    def _tables(self, query: Query) -> set[str]:
        # Not `to_regclass`, whose cache may be older than the lock.
        rows = query(f"SELECT tablename FROM pg_tables WHERE schemaname = {_LEDGER_SCHEMA}")
        return {name for (name,) in rows}

    def _change_tables(self, query: Query, version: int | None) -> None:
        if version is None:
            self._refuse_second_ledger(query)
        else:  # beside the old tables, even if another schema comes first on the path
            query(f"SELECT set_config('search_path', quote_ident({_HOME_SCHEMA}), true)")
        query(_COMMIT_FUNCTION)
        super()._change_tables(query, version)
        if version == 1:
            query(_COPY_RIGHTS)

    def _refuse_second_ledger(self, query: Query) -> None:
        if others := query(_OTHER_ROLES_LEDGERS):
            [(other,), *_] = others
            raise self._refusal(
                f"its database has a ledger in the schema {other}, but this role's search path "
                "leads to another schema. With two ledgers a call can be bought twice. Name one "
                f"schema in every worker's URL, as in ?options=-csearch_path%3D{other}, and grant "
                "each role the use of its tables."
            )

    def _has_wrong_totals(self, query: Query) -> bool:
        # With this encoding, format 1 never found the records that it had written.
        return query("SHOW server_encoding") == [("SQL_ASCII",)]

    def _read(self, names: Sequence[str]) -> tuple[float, dict[str, Stored]]:
        rows = self._query(_READ, [_to_ascii(name) for name in names])
        return float(rows[0][0]), {name: text for _, name, text in rows}

    def _commit(self, transaction: Transaction) -> bool:
        return self._write(partial(self._query, writes=True), transaction)

    def _write(self, query: Query, transaction: Transaction) -> bool:
        removed, added = transaction.index_changes()
        by_name: dict[str, dict[str, Any]] = {
            "expected": transaction.expected,
            "written": transaction.records_as_json(),
            "additions": transaction.changed_totals(),
            "limits": transaction.limits_before_additions(),
        }
        change = {
            **{part: {_to_ascii(n): v for n, v in by_name[part].items()} for part in by_name},
            "removed": [(index, _to_ascii(entry)) for index, entry in removed],
            "added": [(index, _to_ascii(entry)) for index, entry in added],
            "format": VERSION,
            "expires_at": transaction.expires_at,
        }
        [(outcome,)] = query("SELECT sume_ledger_commit(?)", json.dumps(change))
        if isinstance(outcome, dict):
            transaction.check_limits({_from_ascii(n): Totals(*row) for n, row in outcome.items()})
        return bool(outcome == "done")

    def _describe_location(self) -> str:
        self._refuse_second_ledger(self._query)
        [(name,)] = self._query(f"SELECT {_HOME_SCHEMA}")
        return f"the table {name}.sume_ledger"

    def _find_weaknesses(self) -> list[Weakness]:
        if self._query("SHOW fsync") == [("on",)]:
            return []
        return [("failed", "fsync is off, so a power cut loses records. Turn it on.")]


@cache
def _connection_class() -> type[Connection[Any]]:
    import psycopg

    class KeepsDeadline(psycopg.Connection[Any]):
        def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
            """psycopg waits here for every reply. A frozen server cannot enforce a timeout."""
            return super().wait(_until_deadline(gen), 0.02)

    return KeepsDeadline


def _until_deadline(steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    ready = None
    while True:
        try:
            waiting_for = steps.send(ready)
        except StopIteration as stop:
            return stop.value
        time_left()
        ready = yield waiting_for


def _execute(
    connection: Connection[Any],
    search_path: str | None,
    statement: str,
    /,
    *values: object,
    writes: bool = False,
) -> list[Any]:
    """Send statements in one message, which is one transaction. Return the rows of the last."""
    bound = [_to_ascii(value) if isinstance(value, str) else value for value in values]
    if search_path is not None:
        statement, bound = _SET_SEARCH_PATH + statement, [search_path, *bound]
    if writes:
        milliseconds = str(int(time_left() * 1000) + 1)
        statement, bound = _SETTINGS + statement, [milliseconds, milliseconds, *bound]
    cursor = connection.execute(statement.replace("?", "%s").encode(), bound or None)
    while cursor.nextset():
        pass
    rows = cursor.fetchall() if cursor.description else []
    return [tuple(_from_ascii(v) if isinstance(v, str) else v for v in row) for row in rows]


def _to_ascii(name: str) -> str:
    """Escape what the database's encoding may not hold. Escaped names keep their order."""
    return re.sub(r"[^ -~]", lambda match: f"\x7f{ord(match[0]):06x}", name)


def _from_ascii(name: str) -> str:
    return re.sub(r"\x7f([0-9a-f]{6})", lambda match: chr(int(match[1], 16)), name)
