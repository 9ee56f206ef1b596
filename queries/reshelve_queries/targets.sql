-- Where each item went, or why it did not.
SELECT source_path, outcome, coalesce(target, delivered_as) AS target, reason, reason_code
FROM inventory
WHERE kind <> 'folder'
ORDER BY source_path
