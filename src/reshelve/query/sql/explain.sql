-- Every run's word on the documents that are, or once were, at one of the given paths.
WITH spellings AS (
    SELECT id, source_path AS path FROM documents
    UNION ALL SELECT id, id FROM documents
    UNION ALL SELECT id, target FROM documents
    UNION ALL SELECT id, unnest([source_path, id, left_in_output]) FROM run_changes
    UNION ALL SELECT id, unnest([source_path, id, target, output || '/' || target]) FROM delivered
),
alike AS (
    SELECT DISTINCT id, list_contains($paths, path) AS exact
    FROM spellings
    WHERE id IS NOT NULL AND list_contains($folded, lower(nfc_normalize(path)))
),
found AS (SELECT DISTINCT id FROM alike WHERE exact OR NOT (SELECT bool_or(exact) FROM alike)),
seen AS (SELECT * EXCLUDE (fields) FROM documents SEMI JOIN found USING (id)),
changed AS (
    SELECT
        run_id,
        id,
        any_value(source_path) AS source_path,
        string_agg(DISTINCT change, ', ' ORDER BY change) AS change,
        any_value(moved_to) AS moved_to,
        any_value(left_in_output) FILTER (NOT pruned) AS left_in_output,
        any_value(left_in_output) FILTER (pruned) AS pruned
    FROM run_changes SEMI JOIN found USING (id)
    GROUP BY run_id, id
),
told AS (
    SELECT
        run_id, id, coalesce(seen.source_path, changed.source_path) AS source_path,
        outcome, stage, reason, reason_code, target, delivered_as, size, content_hash,
        change, moved_to, left_in_output, pruned,
        (
            SELECT min(source_path) FROM run_changes AS move
            WHERE move.run_id = seen.run_id AND move.moved_to = seen.source_path
        ) AS moved_from
    FROM seen FULL JOIN changed USING (run_id, id)
)
SELECT runs.job, runs.started, runs.dry_run, runs.output, told.*
FROM told JOIN runs USING (run_id)
UNION ALL BY NAME
-- The ledger outlives runs that have been purged.
SELECT job, run_id, output, id, source_path, 'written' AS outcome, target, size, content_hash
FROM delivered SEMI JOIN found USING (id) ANTI JOIN runs USING (run_id)
ORDER BY id, run_id
