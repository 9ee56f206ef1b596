-- Each duplicate, with its original and its delivered copy.
SELECT copy.source_path, copy.size, coalesce(original.source_path, copy.baseParentID) AS original,
    copy.outcome, copy.delivered_as
FROM inventory AS copy
LEFT JOIN (SELECT hash(id) AS item, source_path FROM inventory WHERE isDuplicate IS NOT NULL) AS original
    ON item = hash(copy.baseParentID)
WHERE copy.baseParentID IS NOT NULL
ORDER BY copy.size DESC, original, copy.source_path
