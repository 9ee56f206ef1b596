-- How much of the files' text was read, by extension.
-- $limit INTEGER = NULL: How many rows to give.
SELECT extension, coalesce(textStatus, 'not tried') AS status, count(*) AS files,
    coalesce(sum(size), 0) AS bytes, count(*) FILTER (hasUnreadPictures) AS with_unread_pictures
FROM files
GROUP BY ALL
ORDER BY files DESC, extension, status
LIMIT $limit
