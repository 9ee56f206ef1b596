-- Source names and paths that Alfresco, SharePoint or Windows would refuse or misread.
-- $longest_path INTEGER = 260: The most characters in a path.
-- $limit INTEGER = NULL: How many rows to give.
WITH seen AS MATERIALIZED (
    SELECT row_key,
        hash(lower(CASE WHEN strlen(source_path) = length(source_path) THEN source_path ELSE nfc_normalize(source_path) END)) AS spot,
        strlen(source_path) > least(231, $longest_path) OR regexp_matches(
            file_name, '(?i)["*:<>?\\|\x00-\x1f\x7f\x{fffd}]|^[. ]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)|\.v[\d.]+$|\.properties\.xml$'
        ) AS is_odd
    FROM inventory
    WHERE kind IN ('file', 'folder')
),
suspects AS (
    SELECT row_key FROM seen
    WHERE is_odd OR spot IN (SELECT spot FROM seen GROUP BY spot HAVING count(*) > 1)
),
items AS (
    SELECT source_path, kind, file_name AS name,
        count(*) OVER (PARTITION BY folder, lower(nfc_normalize(file_name))) > 1 AS has_rival
    FROM inventory SEMI JOIN suspects USING (row_key)
),
tested AS (
    SELECT source_path, kind, unnest([
        CASE WHEN regexp_matches(name, '["*:<>?\\|\x00-\x1f\x7f]') THEN 'it holds a character that is not allowed' END,
        CASE WHEN regexp_matches(name, '^ |[. ]$') THEN 'it starts with a space, or ends with a space or a dot' END,
        CASE WHEN name LIKE '.%' THEN 'it starts with a dot, so importers pass over it' END,
        CASE WHEN regexp_matches(name, '(?i)^(con|prn|aux|nul|com\d|lpt\d)(\.|$)') THEN 'Windows reserves the name' END,
        CASE WHEN regexp_matches(name, '(?i)\.(v\d+(\.\d+)?|metadata\.properties\.xml)$') THEN 'it looks like a version or a sidecar' END,
        CASE WHEN contains(name, chr(65533)) THEN 'it is not valid Unicode' END,
        CASE WHEN strlen(name) > 231 THEN 'the name is too long for its sidecar' END,
        CASE WHEN length(source_path) > $longest_path THEN 'the path is too long' END,
        CASE WHEN has_rival THEN 'it differs from a neighbour only in case or accents' END
    ]) AS problem
    FROM items
)
SELECT problem, count(*) OVER (PARTITION BY problem) AS items, source_path, kind
FROM tested
WHERE problem IS NOT NULL
ORDER BY items DESC, problem, source_path
LIMIT $limit
