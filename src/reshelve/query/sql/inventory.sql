-- One run's rows, with the usual fields as columns, which are far quicker than the map.
SELECT *,
    parse_dirpath(source_path, 'forward_slash') AS folder,
    parse_filename(source_path, 'forward_slash') AS file_name,
    CASE WHEN contains(file_name[2:], '.') THEN lower(split_part(file_name, '.', -1)) ELSE '' END AS extension
FROM ($documents)
