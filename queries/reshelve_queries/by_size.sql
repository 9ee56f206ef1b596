-- Files and bytes by size, in steps of ten. Each step has the sizes from its own up to the next.
SELECT CASE WHEN size > 0 THEN (10 ** (length(size::VARCHAR) - 1))::BIGINT ELSE size END AS from_bytes,
    count(*) AS files, coalesce(sum(size), 0) AS bytes
FROM files
GROUP BY ALL
ORDER BY from_bytes NULLS LAST
