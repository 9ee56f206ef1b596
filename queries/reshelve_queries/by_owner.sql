-- Files and bytes by owner, most bytes first.
-- $limit INTEGER = NULL: How many rows to give.
SELECT owner, count(*) AS files, coalesce(sum(size), 0) AS bytes, max(modified) AS last_modified
FROM files
GROUP BY ALL
ORDER BY bytes DESC, owner
LIMIT $limit
