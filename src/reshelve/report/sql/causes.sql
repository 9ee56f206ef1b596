-- Each cause of failure, with one document as its example.
SELECT outcome = 'failed' AS failed, count(*) AS items,
    arg_min(reason, source_path) AS reason, min(source_path) AS example
FROM (@errors)
GROUP BY failed, stage, cause
ORDER BY failed DESC, items DESC, example
LIMIT 50
