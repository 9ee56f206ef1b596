"""The stage that applies a legal hold."""

from functools import cached_property
from typing import ClassVar

import polars as pl
from pydantic import model_validator

from reshelve.errors import Refused
from reshelve.options import LocalPath
from reshelve.options.base import Globs
from reshelve.options.text_file import read_lines
from reshelve.paths import globs
from reshelve.paths.unique_names import fold_names
from reshelve.schema import PROTECTED
from reshelve.stage import ROW, Context, WholeSetStage
from reshelve.table import Table


class Protect(WholeSetStage):
    """Adds isProtected. No later stage skips a protected document, or any of its versions.

    With `when` alone, every document that meets it is protected.
    """

    #: Paths, absolute or relative to the source, and patterns. A directory includes its subtree.
    paths: Globs = []
    #: A text file with one such path or pattern on each line.
    file: LocalPath | None = None

    precedes_skips: ClassVar[bool] = True

    @model_validator(mode="after")
    def _validate_options(self) -> Protect:
        if not self.paths and self.file is None and self.when is None:
            raise ValueError("no documents are selected; set paths, file or when")
        return self

    @cached_property
    def _entries(self) -> list[str]:
        lines = []
        if self.file is not None:
            try:
                lines = read_lines(self.file)
            except Refused as error:
                raise error.with_origin(f"file {self.file}") from None
        return list(
            dict.fromkeys(
                globs.normalize_pattern(entry) or "**" for entry in [*self.paths, *lines] if entry
            )
        )

    def needs(self, schema: pl.Schema) -> list[str]:
        return ["id", "source_path", PROTECTED]

    def decide(self, documents: Table, context: Context) -> Table:
        if self._entries:
            matcher = _HoldMatcher(self._entries)
            documents = documents.update(matcher.match_documents, ["id", "source_path"])
            if documents.height and (unmatched_entries := matcher.get_unmatched_entries()):
                suffix = (
                    f" or {len(unmatched_entries) - 1:,} more entries"
                    if len(unmatched_entries) > 1
                    else ""
                )
                context.warn(f'protect: no document matches "{unmatched_entries[0]}"{suffix}')
        else:
            documents = documents.with_columns(_held=pl.lit(True))
        is_protected = pl.col("_held") | pl.col(PROTECTED).fill_null(False)
        output = documents.with_columns(is_protected.alias(PROTECTED), isProtected=is_protected)
        return output.select([ROW, PROTECTED, "isProtected"])


class _HoldMatcher:
    """Matches paths against `entries`, and records which entries have matched."""

    def __init__(self, entries: list[str]) -> None:
        self._entries = entries
        keys = fold_names(pl.Series(entries))
        # One multi-pattern search matches all literal paths. NUL anchors an entry to the start of a
        # path; a bare name is not anchored.
        self._search_strings = [
            f"\0/{key.lstrip('/')}/" if "/" in key else f"/{key}/" for key in keys
        ]
        self._glob_patterns = {
            search_string: key
            for search_string, key in zip(self._search_strings, keys, strict=True)
            if globs.is_glob(key)
        }
        self._matched_strings: set[str] = set()

    def match_documents(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `_held`: whether an entry matches the `source_path` or `id` of each row."""
        is_protected = self._match_with_versions(
            fold_names(frame["source_path"]), self._search_strings
        )
        # A bare name must not match the ancestor directories of the source.
        if anchored_strings := [
            search_string
            for search_string in self._search_strings
            if search_string.startswith("\0")
        ]:
            is_protected |= self._match_with_versions(
                fold_names(frame["id"]).str.strip_chars_start("/"), anchored_strings
            )
        return is_protected.to_frame("_held")

    def _match_with_versions(self, paths: pl.Series, search_strings: list[str]) -> pl.Series:
        # An entry for a document's name also matches its version files.
        unversioned_paths = paths.str.replace(r"\.v[0-9]+(?:\.[0-9]+)?$", "")
        is_protected = self._match_paths(paths, search_strings)
        return (
            is_protected
            if unversioned_paths.equals(paths)
            else is_protected | self._match_paths(unversioned_paths, search_strings)
        )

    def _match_paths(self, paths: pl.Series, search_strings: list[str]) -> pl.Series:
        matches = ("\0/" + paths + "/").str.extract_many(search_strings, overlapping=True)
        self._matched_strings.update(matches.explode().drop_nulls().unique())
        is_protected = matches.list.len() > 0
        for search_string in self._glob_patterns.keys() & search_strings:
            matches_glob = paths.str.contains(globs.to_regex([self._glob_patterns[search_string]]))
            if matches_glob.any():
                self._matched_strings.add(search_string)
                is_protected |= matches_glob
        return is_protected

    def get_unmatched_entries(self) -> list[str]:
        pairs = zip(self._entries, self._search_strings, strict=True)
        return [
            entry for entry, search_string in pairs if search_string not in self._matched_strings
        ]
