-- Items that were added, removed or edited since an earlier run, or that ended otherwise.
-- $since VARCHAR = NULL: That run's id. By default, the job's last complete run before this one.
WITH unlike AS MATERIALIZED (
    -- Most rows are stored once for both runs, and so need no comparing.
    SELECT row_key FROM (
        SELECT row_key FROM inventory UNION ALL SELECT row_key FROM earlier_inventory
    ) GROUP BY row_key HAVING count(*) = 1
),
earlier AS (
    SELECT id, source_path, size, modified, outcome, target
    FROM earlier_inventory SEMI JOIN unlike USING (row_key) WHERE kind <> 'folder'
),
later AS (
    SELECT id, source_path, size, modified, outcome, target
    FROM inventory SEMI JOIN unlike USING (row_key) WHERE kind <> 'folder'
)
SELECT
    CASE
        WHEN earlier.outcome IS NULL THEN 'added'
        WHEN later.outcome IS NULL THEN 'removed'
        WHEN (earlier.size, earlier.modified) IS DISTINCT FROM (later.size, later.modified) THEN 'edited'
        WHEN earlier.outcome <> later.outcome AND later.outcome <> 'unchanged' THEN 'other outcome'
        WHEN earlier.outcome IN ('failed', 'skipped') AND later.outcome = 'unchanged' THEN 'other outcome'
        WHEN earlier.target <> later.target THEN 'other target'
    END AS change,
    coalesce(later.source_path, earlier.source_path) AS source_path,
    earlier.size AS size_before, later.size, earlier.outcome AS outcome_before, later.outcome
FROM earlier FULL JOIN later USING (id)
WHERE change IS NOT NULL
ORDER BY 1, 2
