-- Each problem with names, and with no problem: the items that have any, each counted once.
SELECT problem, count(DISTINCT hash(source_path)) AS items, min(source_path) AS example
FROM (@name_problems)
GROUP BY ROLLUP (problem)
ORDER BY problem IS NOT NULL, items DESC, problem
