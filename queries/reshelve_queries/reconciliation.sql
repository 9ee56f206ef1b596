-- The files that the crawl found, what became of them, and the difference, which should be zero.
WITH ended AS (
    SELECT outcome, stage, count(*) AS files, coalesce(sum(size), 0) AS bytes FROM files GROUP BY ALL
)
SELECT line, stage, files, bytes FROM (
    SELECT 1 AS place, 'found' AS line, NULL AS stage, files, bytes FROM this_run
    UNION ALL
    SELECT 2, outcome, stage, files, bytes FROM ended
    UNION ALL
    SELECT 3, 'difference', NULL,
        files - (SELECT coalesce(sum(files), 0) FROM ended),
        bytes - (SELECT coalesce(sum(bytes), 0) FROM ended)
    FROM this_run
)
ORDER BY place, line DESC, stage
