-- What the source's options left out of the newest run. A folder stands for all below it.
SELECT source_path, kind, size, modified
FROM left_out
WHERE run_id = (SELECT run_id FROM this_run)
ORDER BY source_path
