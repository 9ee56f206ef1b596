-- The rows of a review. With a depth, a document counts in each folder above it down to that
-- depth, and only one that is in no folder has a row of its own.
WITH marked AS (
    SELECT id, source_path, size, modified, owner,
        string_split(source_path, '/') AS names,
        isDuplicate,
        isNearDuplicate AS is_near,
        isObsolete,
        isTrivial,
        hasPii,
        piiStatus = 'unchecked' AS is_unchecked,
        isProtected,
        outcome
    FROM inventory
    WHERE kind = 'file'
),
counted AS (
    SELECT *, level > 0 AS is_folder,
        CASE WHEN level > 0 THEN array_to_string(names[:level], '/') ELSE source_path END AS place
    FROM (
        SELECT *, unnest(
            CASE WHEN $depth > 0 AND len(names) > 1
                THEN generate_series(1, least($depth, len(names) - 1)) ELSE [0] END
        ) AS level
        FROM marked
    )
),
totals AS (
    SELECT place, is_folder,
        min(id) AS id,
        arg_min(source_path, id) AS source_path,
        count(*) AS documents,
        sum(size) AS size,
        max(modified)::TIMESTAMP AS modified,
        CASE WHEN min(owner) = max(owner) THEN min(owner) WHEN count(owner) > 0 THEN 'several' END AS owner,
        count(*) FILTER (isDuplicate) AS "flag duplicate",
        count(*) FILTER (is_near) AS "flag near-duplicate",
        count(*) FILTER (isObsolete) AS "flag obsolete",
        count(*) FILTER (isTrivial) AS "flag trivial",
        count(*) FILTER (hasPii) AS "flag with personal data",
        count(*) FILTER (is_unchecked) AS "flag not checked for personal data",
        count(*) FILTER (isProtected) AS "flag on legal hold",
        count(*) FILTER (outcome = 'skipped') AS "flag skipped by a rule",
        count(*) FILTER (outcome = 'failed') AS "flag failed"
    FROM counted
    GROUP BY place, is_folder, CASE WHEN NOT is_folder THEN id END
)
SELECT *,
    CASE WHEN $split AND (is_folder OR contains(place, '/')) THEN split_part(place, '/', 1) ELSE '' END AS top,
    $review || '-' || md5($salt || is_folder || CASE WHEN is_folder THEN place ELSE id END)[:20] AS row_id
FROM (SELECT *, greatest(*COLUMNS('^flag ')) AS most_flags FROM totals)
WHERE NOT $flagged OR most_flags > 0
