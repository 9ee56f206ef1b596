-- Files and bytes by whole years since they were modified. A doubtful date has no age.
SELECT
    CASE WHEN modified BETWEEN '1970-01-02' AND started + INTERVAL 1 DAY
            AND NOT (modified > '1979-12-31' AND modified < '1980-01-02')
        THEN greatest(date_sub('year', modified, started), 0)
    END AS years,
    count(*) AS files,
    coalesce(sum(size), 0) AS bytes
FROM (SELECT modified::TIMESTAMP AS modified, size FROM files),
    (SELECT started::TIMESTAMP AS started FROM this_run)
GROUP BY ALL
ORDER BY years NULLS LAST
