-- Files and bytes by extension, most bytes first.
-- $limit INTEGER = NULL: How many rows to give.
SELECT extension, count(*) AS files, coalesce(sum(size), 0) AS bytes
FROM files
GROUP BY ALL
ORDER BY bytes DESC, extension
LIMIT $limit
