-- What each run's stages found in some documents.
SELECT run_id, id, fields['baseParentID'][1] AS duplicate_of,
    nullif(array_to_string(list_sort([
        entry.key FOR entry IN map_entries(fields)
        IF entry.value = ['true'] AND regexp_matches(entry.key, '^(is|has)[A-Z]')
    ]), ', '), '') AS flags
FROM documents
WHERE list_contains($ids, id)
