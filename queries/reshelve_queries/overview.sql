-- Items and bytes, by outcome and kind.
SELECT outcome, kind, count(*) AS items, coalesce(sum(size), 0) AS bytes
FROM inventory
GROUP BY ALL
ORDER BY ALL
