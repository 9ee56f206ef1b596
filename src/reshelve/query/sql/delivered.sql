-- The newest entry for each target of each job, where that says the file is there.
SELECT job, output, run_id, id, kind, source_path, target, size, modified, content_hash,
    _sidecar_hash AS sidecar_hash, _adopted AS adopted, consumed
FROM (
    SELECT stored.*, part.job, part.output, part.consumed
    FROM $entries AS stored JOIN $parts AS part ON part.file = stored.filename
    QUALIFY part.position = max(part.position) OVER (PARTITION BY part.job_key, stored.target)
)
WHERE _present
