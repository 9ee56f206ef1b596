-- The redaction log: how many places each delivered document lost, by code.
SELECT target, source_path, code, coalesce((counts ->> code)::BIGINT, 0) AS places, notes
FROM (
    SELECT target, source_path, redactionCounts::JSON AS counts, redactionNotes AS notes
    FROM inventory
    WHERE target IS NOT NULL AND counts IS NOT NULL
)
LEFT JOIN unnest(json_keys(counts)) AS codes (code) ON true
ORDER BY target, code
