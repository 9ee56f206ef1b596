SELECT part.run_id, part.job, change, id, source_path, moved_to, size, left_in_output,
    coalesce(pruned, false) AS pruned, detail
FROM $changes AS stored JOIN $parts AS part ON part.file = stored.filename
