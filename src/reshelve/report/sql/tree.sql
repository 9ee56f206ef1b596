-- The largest folders, each with all that lies below it. A parent comes before its children.
WITH own AS (SELECT string_split(folder, '/') AS steps, * FROM (@by_folder) WHERE folder <> '/'),
trees AS (
    SELECT array_to_string(steps[:level], '/') AS folder,
        array_to_string(steps[:level - 1], '/') AS parent, level,
        sum(files) AS files, sum(bytes) AS bytes, sum(rot_files) AS rot_files,
        sum(rot_bytes) AS rot_bytes, sum(pii_files) AS pii_files, max(last_modified) AS last_modified
    FROM own, unnest(range(2, len(steps) + 1)) AS levels (level)
    GROUP BY 1, 2, 3
),
largest AS (
    FROM trees
    QUALIFY row_number() OVER (PARTITION BY parent ORDER BY bytes DESC, folder) <= 100
    ORDER BY level > 2, bytes DESC, level, folder
    LIMIT 2000
)
-- Masking may make two folders look alike, so `key` keeps them apart.
SELECT folder AS key, * EXCLUDE (level) FROM largest ORDER BY level, bytes DESC, folder
