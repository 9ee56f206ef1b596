-- A folder, cut to so many levels.
CREATE MACRO top_of(folder, depth) AS '/' || coalesce(array_to_string(string_split(folder, '/')[:depth], '/'), '');

-- A reason, without the names and values that are particular to one document.
CREATE MACRO cause_of(reason) AS regexp_replace(
    regexp_replace(reason, '^(it goes with|its sidecar) .*?(: | cannot be read)', '\1 …\2'),
    '"[^"]*"|\b\d[\d,.]*\b', '…', 'g'
);
