-- By top folder: the files with personal data, the clean ones, and those not checked in full.
-- $depth INTEGER = 1: How many levels of folders to tell apart.
-- $limit INTEGER = NULL: How many rows to give.
WITH folders AS (
    SELECT folder, count(*) AS files, count(*) FILTER (hasPii) AS with_pii,
        count(*) FILTER (piiStatus = 'clean') AS clean,
        count(*) FILTER (piiStatus IS NULL OR piiStatus = 'unchecked') AS unchecked,
        list(DISTINCT piiKinds) FILTER (hasPii) AS kinds
    FROM files
    GROUP BY folder
)
SELECT top_of(folder, $depth) AS folder, sum(files) AS files, sum(with_pii) AS with_pii,
    sum(clean) AS clean, sum(unchecked) AS unchecked,
    array_to_string(list_sort(list_distinct(flatten(list(flatten(kinds))))), ', ') AS kinds
FROM folders
GROUP BY 1
ORDER BY 3 DESC, 5 DESC, 1
LIMIT $limit
