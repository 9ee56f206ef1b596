-- What failed or was rejected for its content, by cause, commonest first.
WITH found AS (
    SELECT source_path, kind, outcome, stage,
        CASE WHEN outcome = 'failed' THEN reason
            ELSE coalesce(
                CASE WHEN outcome = 'skipped' THEN badContentReason END,
                CASE WHEN textStatus = 'failed' THEN textReason END,
                subfilesReason
            )
        END AS reason,
        reason_code
    FROM inventory
    WHERE outcome = 'failed' OR textStatus = 'failed' OR subfilesStatus <> 'complete'
        OR (outcome = 'skipped' AND reason = badContentReason)
),
caused AS (SELECT *, cause_of(reason) AS cause FROM found)
SELECT cause, count(*) OVER (PARTITION BY stage, cause) AS documents,
    source_path, kind, outcome, stage, reason, reason_code
FROM caused
ORDER BY documents DESC, stage, cause, source_path
