-- Documents that end up beside, or replaced by a duplicate in, a place that other people may read.
--
-- An item's gate says who may read it, if not everybody may. Its gates are its own and those of the
-- folders above it at the source. An importer gives a document the permissions of its folder.
WITH RECURSIVE placed AS NOT MATERIALIZED (
    SELECT *, coalesce(top_folder, folder) AS home,
        hash(kind = 'folder', mode, owner, "group", acl, inheritedAcl) AS rights
    FROM inventory
    LEFT JOIN (SELECT id AS top, folder AS top_folder FROM inventory WHERE subfilesStatus IS NOT NULL)
        ON top = DREROOTPARENTREFERENCE
    WHERE kind = 'folder'
        OR (kind IN ('file', 'version', 'subfile') AND coalesce(target, delivered_as) IS NOT NULL)
),
-- Few items differ in their permissions, so each sort is judged once.
given AS (
    SELECT rights, owner, "group", CASE WHEN is_folder THEN 1 ELSE 4 END AS needed,
        CASE WHEN regexp_full_match(digits, '[0-7]{4}') THEN digits END AS mode,
        [
            e FOR e IN coalesce(explicit, []) || coalesce(inheritedAcl, [])
            IF NOT starts_with(e, 'default:')
        ] AS acl
    FROM (
        SELECT DISTINCT rights, kind = 'folder' AS is_folder, mode AS digits, owner, "group",
            acl AS explicit, inheritedAcl
        FROM placed
    )
),
judged AS (
    SELECT *, mode[4]::INT & needed > 0 AS is_public,
        CASE WHEN len(acl) > 0 THEN acl
            ELSE ['group::' || CASE WHEN mode[3]::INT & needed > 0 THEN 'r-x' ELSE '---' END]
        END AS entries,
        -- With a public item, the entries that matter are those that keep somebody out.
        list_sort([
            regexp_replace(e[:-5], '^group:$', 'group:' || replace("group", '\', '\\')) FOR e IN entries
            IF contains(e[-3:], CASE WHEN needed = 1 THEN 'x' ELSE 'r' END) <> is_public
        ]) AS named
    FROM given
),
-- A Windows list has no mode beside it. It names who may read, and who may not all the same.
listed AS (
    SELECT *,
        list_sort(list_distinct([e[:-8] FOR e IN acl IF e[-7:-6] = ':r' AND NOT starts_with(e, 'deny:')])) AS allowed,
        list_sort(list_distinct([e[6:-8] FOR e IN acl IF e[-7:-6] = ':r' AND starts_with(e, 'deny:')])) AS denied
    FROM judged
),
sorts AS (
    SELECT rights,
        CASE
            WHEN mode IS NULL AND len(acl) > 0 THEN list_filter([
                CASE
                    WHEN len(allowed) = 0 THEN 'user:' || owner
                    WHEN NOT list_contains(allowed, 'other:') THEN array_to_string(allowed, ', ')
                END,
                CASE WHEN len(denied) > 0 THEN 'all but ' || array_to_string(denied, ', ') END
            ], lambda gate: gate IS NOT NULL)
            WHEN mode IS NULL OR (is_public AND len(named) = 0) THEN []
            WHEN is_public THEN ['all but ' || array_to_string(named, ', ')]
            WHEN len(named) = 0 THEN ['user:' || owner]
            ELSE [array_to_string(named, ', ')]
        END AS gate
    FROM listed
),
items AS NOT MATERIALIZED (
    SELECT kind, source_path, path, name, target, delivered_as, home, owner, gate
    FROM placed JOIN sorts USING (rights)
),
folders AS (SELECT * FROM items WHERE kind = 'folder'),
gated (home, gates) AS (
    SELECT DISTINCT home, []::VARCHAR[] FROM items WHERE home NOT IN (SELECT source_path FROM folders)
    UNION ALL
    SELECT source_path, list_sort(list_distinct(gates || gate)) FROM folders JOIN gated USING (home)
),
documents_here AS NOT MATERIALIZED (
    SELECT items.*, gates AS around, list_sort(list_distinct(gates || gate)) AS own
    FROM items JOIN gated USING (home)
    WHERE kind <> 'folder'
),
arrived AS NOT MATERIALIZED (SELECT * FROM documents_here WHERE target IS NOT NULL),
delivered_folders AS (
    SELECT rtrim(path, '/') || '/' || name || '/' AS path, source_path, gates
    FROM folders JOIN gated ON gated.home = source_path
    WHERE target IS NOT NULL
    UNION ALL SELECT '/', '', []
),
-- For each target folder: where its documents came from, and the nearest folder that has a source.
steps AS (
    SELECT path, unnest([array_to_string(parts[:n], '/') || '/' FOR n IN range(1, len(parts) + 1)]) AS above
    FROM (SELECT DISTINCT path, string_split(rtrim(path, '/'), '/') AS parts FROM arrived)
),
places AS (
    SELECT path, around AS gates, min(home) AS source FROM arrived GROUP BY ALL
    UNION ALL
    SELECT steps.path, gates, source_path
    FROM steps JOIN delivered_folders ON delivered_folders.path = above
    QUALIFY length(above) = max(length(above)) OVER (PARTITION BY steps.path)
),
found AS (
    (
        SELECT DISTINCT ON (arrived.source_path)
            source_path, target, 'placed with' AS how, '/' || source AS other, own, gates AS theirs
        FROM arrived JOIN places USING (path)
        -- Each of its gates must be there too, or one that lets only some of the same people in.
        WHERE len(own) > 0 AND NOT list_bool_and([
            list_bool_or([
                theirs = mine OR (
                    NOT starts_with(mine, 'all but ')
                    AND list_has_all(string_split(mine, ', ') || ['user:' || owner], string_split(theirs, ', '))
                )
                FOR theirs IN gates || ['everybody']
            ])
            FOR mine IN own
        ])
        ORDER BY arrived.source_path, len(gates), source
    )
    UNION ALL
    SELECT copy.source_path, copy.delivered_as, 'replaced by', '/' || kept.source_path, copy.own, kept.own
    FROM documents_here AS copy LEFT JOIN arrived AS kept ON kept.target = copy.delivered_as
    -- Of a copy that an earlier run or another job delivered, the permissions are not known.
    WHERE copy.delivered_as IS NOT NULL AND copy.own <> coalesce(kept.own, [])
)
SELECT source_path, target, how, other,
    coalesce(nullif(array_to_string(own, ' and '), ''), 'everybody') AS readers,
    CASE WHEN theirs IS NOT NULL
        THEN coalesce(nullif(array_to_string(theirs, ' and '), ''), 'everybody')
    END AS readers_there
FROM found
ORDER BY source_path
