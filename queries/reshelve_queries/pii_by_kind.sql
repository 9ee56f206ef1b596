-- Files with personal data by its kind, and then the files that were not checked, by reason.
SELECT 'found' AS status, kind, count(*) AS files, coalesce(sum(size), 0) AS bytes
FROM (SELECT unnest(piiKinds) AS kind, size FROM files WHERE hasPii)
GROUP BY ALL
UNION ALL
SELECT 'unchecked', coalesce(cause_of(why), 'no stage looked at it'), sum(files), coalesce(sum(bytes), 0)
FROM (
    SELECT piiReason AS why, count(*) AS files, sum(size) AS bytes
    FROM files
    WHERE piiStatus IS NULL OR piiStatus = 'unchecked'
    GROUP BY ALL
)
GROUP BY ALL
ORDER BY status, files DESC, kind
