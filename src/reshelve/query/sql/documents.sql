-- Each run's rows: those of its layers, less those that a later layer drops, with the writer's
-- progress laid over the plan of a run that has not finished.
WITH dropped AS (
    SELECT part.run, stored._serial
    FROM $drops AS stored JOIN $parts AS part ON part.file = stored.filename
),
progress AS (
    SELECT part.run_id, stored.id, stored.outcome, stored.stage, stored.reason, stored.reason_code,
        stored.content_hash
    FROM $progress AS stored JOIN $parts AS part ON part.file = stored.filename
    WHERE $has_progress
)
SELECT
    part.run_id,
    part.job,
    stored.id,
    stored.parent_id,
    stored.kind,
    stored.source_path,
    stored.path,
    stored.name,
    stored.size,
    stored.created,
    stored.modified,
    stored.mime_type,
    stored.object_type,
    stored.version_id,
    stored.series_id,
    coalesce(progress.content_hash, stored.content_hash) AS content_hash,
    CASE
        WHEN progress.outcome IS NOT NULL THEN progress.outcome
        WHEN stored.outcome = 'written' AND part.inherited THEN 'unchanged'
        ELSE stored.outcome
    END AS outcome,
    coalesce(progress.stage, stored.stage) AS stage,
    coalesce(progress.reason, stored.reason) AS reason,
    CASE WHEN progress.outcome IS DISTINCT FROM 'failed' THEN stored.target END AS target,
    stored.delivered_as,
    map_from_entries(
        list_filter(
            [$fields]::STRUCT(key VARCHAR, value VARCHAR[])[],
            lambda entry: entry.value IS NOT NULL
        )
    ) AS fields,
    CASE WHEN coalesce(progress.reason, stored.reason) IS NOT NULL
        THEN coalesce(progress.reason_code, stored.reason_code, 'unspecified')
    END AS reason_code$more
FROM $rows AS stored
JOIN $parts AS part ON part.file = stored.filename
ANTI JOIN dropped ON dropped.run = part.run AND dropped._serial = stored._serial
LEFT JOIN progress ON progress.run_id = part.run_id AND progress.id = stored.id
