-- What the run found changed, and what is in the output that it would not deliver.
SELECT change, source_path, moved_to, left_in_output, pruned, detail
FROM run_changes
WHERE run_id = (SELECT run_id FROM this_run)
ORDER BY change, source_path, left_in_output
