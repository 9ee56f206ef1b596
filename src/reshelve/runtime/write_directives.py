"""Columns that stages set to control the writer. They are null by default."""

import polars as pl

#: The delay in seconds before the document is committed.
DELAY_SECONDS = "_pause"
#: The hash of an existing target file that may be replaced although this job did not write it.
REPLACEABLE_HASH = "_replaces"
#: The path to which that existing file is renamed first, if it is to be kept.
BACKUP_TARGET = "_backup_target"
WRITE_DIRECTIVE_SCHEMA = pl.Schema(
    {DELAY_SECONDS: pl.Float64(), REPLACEABLE_HASH: pl.String(), BACKUP_TARGET: pl.String()}
)

#: Matches any path in a job's staging directory.
STAGING_PATH_PATTERN = r"^\.reshelve-[0-9a-f]{16}(/|$)"
