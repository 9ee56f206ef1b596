-- Who may use each item at its source: a row for each entry of its permissions.
WITH items AS (
    SELECT source_path, kind, coalesce(target, delivered_as) AS target,
        owner, "group", mode,
        coalesce(inventory.acl, []) AS explicit, coalesce(inheritedAcl, []) AS handed_down,
        ['---', '--x', '-w-', '-wx', 'r--', 'r-x', 'rw-', 'rwx'] AS digits
    FROM inventory
    WHERE kind IN ('file', 'version', 'subfile', 'folder') AND coalesce(
        regexp_full_match(inventory.mode, '[0-7]{4}'),
        inventory.acl IS NOT NULL OR inheritedAcl IS NOT NULL
    )
),
entries AS (
    SELECT *, false AS inherited, unnest(explicit || [
        'user::' || digits[mode[2]::INT + 1],
        -- Where there is a list, the mode's middle digit is its mask, and the list has the group.
        CASE WHEN NOT list_bool_or([starts_with(e, 'group::') FOR e IN explicit || handed_down || ['']])
            THEN 'group::' || digits[mode[3]::INT + 1] END,
        'other::' || digits[mode[4]::INT + 1]
    ]) AS entry
    FROM items
    UNION ALL
    SELECT *, true, unnest(handed_down) FROM items
),
parts AS (
    SELECT *, regexp_extract(
        entry,
        '^(default:(?:(files|folders):)?)?(deny:)?(\w+):(.*):([-rwxdpo]+)$',
        ['scope', 'only_for', 'deny', 'tag', 'name', 'rights']
    ) AS part
    FROM entries
    WHERE entry IS NOT NULL
)
SELECT source_path, kind, target, owner, "group", mode, part.tag AS principal_type,
    CASE
        WHEN part.name <> '' THEN part.name
        WHEN part.scope = '' AND part.tag = 'user' THEN owner
        WHEN part.scope = '' AND part.tag = 'group' THEN "group"
    END AS principal,
    part.rights AS rights, inherited, part.scope <> '' AS for_new_items,
    nullif(part.only_for, '') AS only_for, part.deny <> '' AS denies
FROM parts
ORDER BY source_path, for_new_items, inherited, denies DESC, principal_type DESC, principal
