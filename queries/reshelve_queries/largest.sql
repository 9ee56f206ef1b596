-- The largest files.
-- $limit INTEGER = 100: How many rows to give.
SELECT source_path, size, modified, owner, outcome
FROM files
WHERE size IS NOT NULL
ORDER BY size DESC, source_path
LIMIT $limit
