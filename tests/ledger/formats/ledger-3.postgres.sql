CREATE FUNCTION sume_ledger_commit(change jsonb) RETURNS jsonb
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    AS $$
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
END $$;
CREATE TABLE sume_ledger (
    name text NOT NULL COLLATE "C",
    content text NOT NULL
);
CREATE TABLE sume_ledger_index (
    index_id bigint NOT NULL,
    entry text NOT NULL COLLATE "C"
);
CREATE TABLE sume_ledger_totals (
    name text NOT NULL COLLATE "C",
    reserved_micros bigint NOT NULL,
    settled_micros bigint NOT NULL
);
CREATE TABLE sume_ledger_version (
    version integer NOT NULL
);
INSERT INTO sume_ledger VALUES ('76ef515206fa6265a2d0e07b/scope/', '{}');
INSERT INTO sume_ledger VALUES ('76ef515206fa6265a2d0e07b/claim/order-42:6e5d6bbd72716ad6b6f61a32358a379e10e5e3b3c48c1fd612360bc45cfcda4e', '{"key": "order-42:6e5d6bbd72716ad6b6f61a32358a379e10e5e3b3c48c1fd612360bc45cfcda4e", "sent_key": "order-42:6e5d6bbd72716ad6b6f61a32358a379e10e5e3b3c48c1fd612360bc45cfcda4e", "digest": "6e5d6bbd72716ad6b6f61a32358a379e10e5e3b3c48c1fd612360bc45cfcda4e", "route": "POST /v1/agent/completions", "business_id": "order-42", "take": "0", "fingerprint": "c6956c81654f0022f67938760ad315d6", "state": "accepted", "created_at": 1798698445.797509, "hold_micros": 2000000, "cost_micros": null, "senders": {}, "unknown_since": null, "job_id": "run_00000000-0000-4000-8000-000000000003", "job_status": null, "reply": "{\"data\":{\"id\":\"run_00000000-0000-4000-8000-000000000003\",\"status_url\":\"https://api.example.test/v1/agent/runs/run_00000000-0000-4000-8000-000000000003\"}}", "model": null, "tags": {"tenant": "acme"}, "settled_at": null, "budget_periods": ["month/2026-12-01T00:00:00+09:00/tenant:\uc8fc\ubb38", "all/everyone"], "details": {}, "dead_keys": 0}');
INSERT INTO sume_ledger VALUES ('76ef515206fa6265a2d0e07b/adopted/acef2877f297c6cafc247652c45d47f5e61abffda59cf48e27dc7540857b7b47', '{}');
INSERT INTO sume_ledger VALUES ('76ef515206fa6265a2d0e07b/pruned/sume:4a8056b49b0f4c4a7529b9da8ca163824e42a025ad60aa60cc9d119451dd3619', '{"job_status": "completed", "details": {}, "budget_periods": [], "tags": {}, "version": 1}');
INSERT INTO sume_ledger VALUES ('76ef515206fa6265a2d0e07b/account/order-42', '{"business_id": "order-42", "budget_micros": 7000000}');
INSERT INTO sume_ledger VALUES ('76ef515206fa6265a2d0e07b/upload/a58220be955b5cffb0b125970e6199ec3f209d6bf9e0453a387b4d7d2ee8275b', '{"created_at": 1798698445.77679, "version": 2, "urls": {".png": "https://media.fake-bb74d6fa370f.test/assets/asset_fake0000000000000000000000000001/cup.png", "image/png": "https://media.fake-bb74d6fa370f.test/assets/asset_fake0000000000000000000000000001/cup.png"}}');
INSERT INTO sume_ledger VALUES ('76ef515206fa6265a2d0e07b/claim/order-42:04adcb9148fe697347567ed849d42ae1e9fdfeea99cbc76f3264a44f7d8a6f46', '{"key": "order-42:04adcb9148fe697347567ed849d42ae1e9fdfeea99cbc76f3264a44f7d8a6f46", "sent_key": "order-42:04adcb9148fe697347567ed849d42ae1e9fdfeea99cbc76f3264a44f7d8a6f46", "digest": "04adcb9148fe697347567ed849d42ae1e9fdfeea99cbc76f3264a44f7d8a6f46", "route": "POST /v1/video-router/generate", "business_id": "order-42", "take": "0", "fingerprint": "c6956c81654f0022f67938760ad315d6", "state": "accepted", "created_at": 1798698445.782814, "hold_micros": 800000, "cost_micros": 800000, "senders": {}, "unknown_since": null, "job_id": "job_00000000-0000-4000-8000-000000000002", "job_status": "completed", "reply": "{\"data\":{\"request_id\":\"job_00000000-0000-4000-8000-000000000002\",\"job\":{\"id\":\"job_00000000-0000-4000-8000-000000000002\",\"type\":\"video_generation\",\"status\":\"queued\",\"model\":\"kling-4\",\"idempotency_key\":\"order-42:04adcb9148fe697347567ed849d42ae1e9fdfeea99cbc76f3264a44f7d8a6f46\",\"communication_mode\":\"async\",\"created_at\":\"2026-12-31T06:27:25.786Z\",\"updated_at\":\"2026-12-31T06:27:25.786Z\",\"started_at\":null,\"completed_at\":null,\"canceled_at\":null,\"auth_source\":\"api_key\",\"result\":null,\"error\":null,\"usage_summary\":null,\"webhook_delivery\":null,\"input\":{\"model\":\"kling-4\",\"prompt\":\"A cup\"}},\"status_url\":\"https://api.example.test/v1/jobs/job_00000000-0000-4000-8000-000000000002/status\",\"result_url\":\"https://api.example.test/v1/jobs/job_00000000-0000-4000-8000-000000000002/result\",\"events_url\":\"https://api.example.test/v1/jobs/job_00000000-0000-4000-8000-000000000002/events\",\"cancel_url\":\"https://api.example.test/v1/jobs/job_00000000-0000-4000-8000-000000000002/cancel\",\"cancelable\":true,\"next_action\":\"poll_status\",\"next_poll_after_seconds\":0,\"recommended_poll_interval_seconds\":0,\"retry_after_seconds\":null,\"result_ready\":false,\"terminal\":false,\"usage\":{\"credits\":50,\"usd\":\"0.80\"},\"sync\":null,\"idempotency_hit\":false,\"generation_limits\":{\"tier\":\"fake\",\"plan_id\":\"fake\",\"limit_source\":\"plan\",\"concurrency_limit\":1000,\"queued_jobs_limit\":100000,\"accepted_generation_jobs_limit\":101000,\"active_generation_jobs\":1,\"queued_generation_jobs\":0,\"accepted_generation_jobs\":1,\"queue_capacity_remaining\":100999,\"wave_size_hint\":100999}}}", "model": "kling-4", "tags": {"tenant": "acme"}, "settled_at": 1798698445.794055, "budget_periods": ["month/2026-12-01T00:00:00+09:00/tenant:\uc8fc\ubb38", "all/everyone"], "details": {}, "dead_keys": 0}');
INSERT INTO sume_ledger VALUES ('76ef515206fa6265a2d0e07b/claim/order-42:9a9c6d8ef8d478b0534c5423cf8951532ca1b1bc582dd7ae3e18d8f008b47b2e', '{"key": "order-42:9a9c6d8ef8d478b0534c5423cf8951532ca1b1bc582dd7ae3e18d8f008b47b2e", "sent_key": "order-42:9a9c6d8ef8d478b0534c5423cf8951532ca1b1bc582dd7ae3e18d8f008b47b2e", "digest": "9a9c6d8ef8d478b0534c5423cf8951532ca1b1bc582dd7ae3e18d8f008b47b2e", "route": "POST /v1/agent/completions", "business_id": "order-42", "take": "1", "fingerprint": "c6956c81654f0022f67938760ad315d6", "state": "open", "created_at": 1798698445.804805, "hold_micros": 2000000, "cost_micros": null, "senders": {}, "unknown_since": 1798698445.804805, "job_id": null, "job_status": null, "reply": null, "model": null, "tags": {"tenant": "acme"}, "settled_at": null, "budget_periods": ["month/2026-12-01T00:00:00+09:00/tenant:\uc8fc\ubb38", "all/everyone"], "details": {}, "dead_keys": 0}');
INSERT INTO sume_ledger VALUES ('76ef515206fa6265a2d0e07b/claim/order-42:8b512138954b6f9fa490440499b049e0a50617a78123da7c8a12b243bbce8e59', '{"key": "order-42:8b512138954b6f9fa490440499b049e0a50617a78123da7c8a12b243bbce8e59", "sent_key": "order-42:8b512138954b6f9fa490440499b049e0a50617a78123da7c8a12b243bbce8e59", "digest": "8b512138954b6f9fa490440499b049e0a50617a78123da7c8a12b243bbce8e59", "route": "POST /v1/agent/completions", "business_id": "order-42", "take": "2", "fingerprint": "c6956c81654f0022f67938760ad315d6", "state": "refused", "created_at": 1798698445.810534, "hold_micros": 2000000, "cost_micros": null, "senders": {}, "unknown_since": null, "job_id": null, "job_status": null, "reply": null, "model": null, "tags": {"tenant": "acme"}, "settled_at": null, "budget_periods": ["month/2026-12-01T00:00:00+09:00/tenant:\uc8fc\ubb38", "all/everyone"], "details": {}, "dead_keys": 0}');
INSERT INTO sume_ledger VALUES ('76ef515206fa6265a2d0e07b/document/refusals/dc45158345560109b97e3d22bbf32fcd7bb78f616607e62f8731c6784c019794', '{"kind": "refusals", "name": "order-42:8b512138954b6f9fa490440499b049e0a50617a78123da7c8a12b243bbce8e59", "value": "{\"version\": 1, \"claim_keys\": [\"order-42:8b512138954b6f9fa490440499b049e0a50617a78123da7c8a12b243bbce8e59\"]}", "claim_keys": ["order-42:8b512138954b6f9fa490440499b049e0a50617a78123da7c8a12b243bbce8e59"], "updated_at": 1798698445.820553}');
INSERT INTO sume_ledger VALUES ('76ef515206fa6265a2d0e07b/document/sample/ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb', '{"kind": "sample", "name": "a", "value": "{\"version\": 1}", "claim_keys": null, "updated_at": 1798698445.827018}');
INSERT INTO sume_ledger_index VALUES (-4511752964310856834, '000000000000000076ef515206fa6265a2d0e07b/scope/');
INSERT INTO sume_ledger_index VALUES (-8862709314132905451, '000000000000000076ef515206fa6265a2d0e07b/account/order-42');
INSERT INTO sume_ledger_index VALUES (-1283670294863676921, '179869844578281476ef515206fa6265a2d0e07b/claim/order-42:04adcb9148fe697347567ed849d42ae1e9fdfeea99cbc76f3264a44f7d8a6f46');
INSERT INTO sume_ledger_index VALUES (-5205123058079537947, '179869844578281476ef515206fa6265a2d0e07b/claim/order-42:04adcb9148fe697347567ed849d42ae1e9fdfeea99cbc76f3264a44f7d8a6f46');
INSERT INTO sume_ledger_index VALUES (7891896702215577401, '179869844578281476ef515206fa6265a2d0e07b/claim/order-42:04adcb9148fe697347567ed849d42ae1e9fdfeea99cbc76f3264a44f7d8a6f46');
INSERT INTO sume_ledger_index VALUES (7674697235323929877, '179869844578281476ef515206fa6265a2d0e07b/claim/order-42:04adcb9148fe697347567ed849d42ae1e9fdfeea99cbc76f3264a44f7d8a6f46');
INSERT INTO sume_ledger_index VALUES (7959214499303479645, '179869844579750976ef515206fa6265a2d0e07b/claim/order-42:6e5d6bbd72716ad6b6f61a32358a379e10e5e3b3c48c1fd612360bc45cfcda4e');
INSERT INTO sume_ledger_index VALUES (-5205123058079537947, '179869844579750976ef515206fa6265a2d0e07b/claim/order-42:6e5d6bbd72716ad6b6f61a32358a379e10e5e3b3c48c1fd612360bc45cfcda4e');
INSERT INTO sume_ledger_index VALUES (-5204622900245698695, '179869844579750976ef515206fa6265a2d0e07b/claim/order-42:6e5d6bbd72716ad6b6f61a32358a379e10e5e3b3c48c1fd612360bc45cfcda4e');
INSERT INTO sume_ledger_index VALUES (-1283670294863676921, '179869844579750976ef515206fa6265a2d0e07b/claim/order-42:6e5d6bbd72716ad6b6f61a32358a379e10e5e3b3c48c1fd612360bc45cfcda4e');
INSERT INTO sume_ledger_index VALUES (8052848857154748689, '179869844579750976ef515206fa6265a2d0e07b/claim/order-42:6e5d6bbd72716ad6b6f61a32358a379e10e5e3b3c48c1fd612360bc45cfcda4e');
INSERT INTO sume_ledger_index VALUES (7891896702215577401, '179869844579750976ef515206fa6265a2d0e07b/claim/order-42:6e5d6bbd72716ad6b6f61a32358a379e10e5e3b3c48c1fd612360bc45cfcda4e');
INSERT INTO sume_ledger_index VALUES (3928489310910344623, '179869844579750976ef515206fa6265a2d0e07b/claim/order-42:6e5d6bbd72716ad6b6f61a32358a379e10e5e3b3c48c1fd612360bc45cfcda4e');
INSERT INTO sume_ledger_index VALUES (-5862280080258408616, '179869844579750976ef515206fa6265a2d0e07b/claim/order-42:6e5d6bbd72716ad6b6f61a32358a379e10e5e3b3c48c1fd612360bc45cfcda4e');
INSERT INTO sume_ledger_index VALUES (-1283670294863676921, '179869844580480576ef515206fa6265a2d0e07b/claim/order-42:9a9c6d8ef8d478b0534c5423cf8951532ca1b1bc582dd7ae3e18d8f008b47b2e');
INSERT INTO sume_ledger_index VALUES (8052848857154748689, '179869844580480576ef515206fa6265a2d0e07b/claim/order-42:9a9c6d8ef8d478b0534c5423cf8951532ca1b1bc582dd7ae3e18d8f008b47b2e');
INSERT INTO sume_ledger_index VALUES (7891896702215577401, '179869844580480576ef515206fa6265a2d0e07b/claim/order-42:9a9c6d8ef8d478b0534c5423cf8951532ca1b1bc582dd7ae3e18d8f008b47b2e');
INSERT INTO sume_ledger_index VALUES (-5204622900245698695, '179869844580480576ef515206fa6265a2d0e07b/claim/order-42:9a9c6d8ef8d478b0534c5423cf8951532ca1b1bc582dd7ae3e18d8f008b47b2e');
INSERT INTO sume_ledger_index VALUES (4395974531838101712, '179869844580480576ef515206fa6265a2d0e07b/claim/order-42:9a9c6d8ef8d478b0534c5423cf8951532ca1b1bc582dd7ae3e18d8f008b47b2e');
INSERT INTO sume_ledger_index VALUES (3928489310910344623, '179869844580480576ef515206fa6265a2d0e07b/claim/order-42:9a9c6d8ef8d478b0534c5423cf8951532ca1b1bc582dd7ae3e18d8f008b47b2e');
INSERT INTO sume_ledger_index VALUES (7959214499303479645, '179869844580480576ef515206fa6265a2d0e07b/claim/order-42:9a9c6d8ef8d478b0534c5423cf8951532ca1b1bc582dd7ae3e18d8f008b47b2e');
INSERT INTO sume_ledger_index VALUES (-5205123058079537947, '179869844580480576ef515206fa6265a2d0e07b/claim/order-42:9a9c6d8ef8d478b0534c5423cf8951532ca1b1bc582dd7ae3e18d8f008b47b2e');
INSERT INTO sume_ledger_index VALUES (-1283670294863676921, '179869844581053476ef515206fa6265a2d0e07b/claim/order-42:8b512138954b6f9fa490440499b049e0a50617a78123da7c8a12b243bbce8e59');
INSERT INTO sume_ledger_index VALUES (7891896702215577401, '179869844581053476ef515206fa6265a2d0e07b/claim/order-42:8b512138954b6f9fa490440499b049e0a50617a78123da7c8a12b243bbce8e59');
INSERT INTO sume_ledger_index VALUES (-5205123058079537947, '179869844581053476ef515206fa6265a2d0e07b/claim/order-42:8b512138954b6f9fa490440499b049e0a50617a78123da7c8a12b243bbce8e59');
INSERT INTO sume_ledger_index VALUES (-376155175765291980, '179869844581053476ef515206fa6265a2d0e07b/claim/order-42:8b512138954b6f9fa490440499b049e0a50617a78123da7c8a12b243bbce8e59');
INSERT INTO sume_ledger_index VALUES (5095628245845071048, '000000000000000076ef515206fa6265a2d0e07b/document/refusals/dc45158345560109b97e3d22bbf32fcd7bb78f616607e62f8731c6784c019794');
INSERT INTO sume_ledger_index VALUES (-1317764094043590185, '000000000000000076ef515206fa6265a2d0e07b/document/refusals/dc45158345560109b97e3d22bbf32fcd7bb78f616607e62f8731c6784c019794');
INSERT INTO sume_ledger_index VALUES (871026068241524177, '000000000000000076ef515206fa6265a2d0e07b/document/sample/ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb');
INSERT INTO sume_ledger_totals VALUES ('76ef515206fa6265a2d0e07b/account/order-42', 4000000, 800000);
INSERT INTO sume_ledger_totals VALUES ('76ef515206fa6265a2d0e07b/budget/all/everyone', 4000000, 800000);
INSERT INTO sume_ledger_totals VALUES ('76ef515206fa6265a2d0e07b/budget/month/2026-12-01T00:00:00+09:00/tenant:00c8fc00bb38', 4000000, 800000);
INSERT INTO sume_ledger_version VALUES (3);
ALTER TABLE ONLY sume_ledger_index
    ADD CONSTRAINT sume_ledger_index_pkey PRIMARY KEY (index_id, entry);
ALTER TABLE ONLY sume_ledger
    ADD CONSTRAINT sume_ledger_pkey PRIMARY KEY (name);
ALTER TABLE ONLY sume_ledger_totals
    ADD CONSTRAINT sume_ledger_totals_pkey PRIMARY KEY (name);
