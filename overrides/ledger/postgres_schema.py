"""The SQL that only PostgreSQL needs. The function is part of the stored format."""

from .sql import OLD_TABLE

# One call is one whole commit, so no lock is ever held while a message crosses the network. It
# returns "done", "conflict", or the totals of the limited accounts if one of them has no room.
# Advisory locks cover rows that do not exist yet. Taking them in order rules out deadlocks.
COMMIT_FUNCTION = """
CREATE OR REPLACE FUNCTION sume_ledger_commit(change jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    item record;
    totals jsonb := '{}';
    is_full boolean := false;
BEGIN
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
        IF (SELECT record FROM sume_ledger WHERE name = item.key) IS DISTINCT FROM item.value THEN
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
            ON CONFLICT (name) DO UPDATE SET record = excluded.record;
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
COPY_RIGHTS = f"""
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

#: The schema of the ledger on the search path, else the schema where it would be created.
HOME_SCHEMA = """
    coalesce(
        (SELECT schemaname FROM pg_tables
         WHERE tablename = 'sume_ledger_version' AND schemaname = ANY (current_schemas(false))
         ORDER BY array_position(current_schemas(false), schemaname) LIMIT 1),
        current_schema()
    )
"""

# The default search path starts with a schema named after the role. So two roles with the same
# settings can find two ledgers, although nobody chose that.
OTHER_ROLES_LEDGERS = f"""
    SELECT schemaname FROM pg_tables
    WHERE tablename = 'sume_ledger_version' AND schemaname <> {HOME_SCHEMA}
    AND strpos(current_setting('search_path'), '$user') > 0
    AND ({HOME_SCHEMA} = current_user OR schemaname IN (SELECT rolname FROM pg_roles))
    ORDER BY 1
"""
