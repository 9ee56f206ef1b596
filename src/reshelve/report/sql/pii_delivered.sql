-- Of the files that are delivered or planned: those with personal data, and those not checked.
SELECT count(*) FILTER (hasPii) AS found,
    count(*) FILTER (piiStatus IS NULL OR piiStatus = 'unchecked') AS unchecked
FROM files
WHERE outcome IN ('written', 'unchanged', 'planned')
