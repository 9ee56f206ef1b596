-- The time that each step of the run took, and the rate at which that got through the whole source.
SELECT step, seconds, round(100 * seconds / nullif(sum(seconds) OVER (), 0), 1) AS percent,
    round(files / nullif(seconds, 0))::BIGINT AS files_per_second,
    round(bytes / nullif(seconds, 0) / 1e6, 1) AS mb_per_second
FROM steps JOIN this_run USING (run_id)
ORDER BY place
