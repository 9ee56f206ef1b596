"""Redacts terms from names, directory paths and the fields that are written to sidecars."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from functools import lru_cache
from typing import Any

import polars as pl

from reshelve.expressions.conversion import normalize_path_expr
from reshelve.paths.media_types import get_media_type
from reshelve.redaction import term_lists
from reshelve.redaction.terms import Term, TermMatcher, replace_spans
from reshelve.runtime.context import Context
from reshelve.schema import IS_UNDECIDED, ROW, build_full_path, get_parent_path, is_document
from reshelve.storage import text_store
from reshelve.table import Table, text_columns
from reshelve_connectors.redact.term_propagation import HAS_TERMS, TERM_LIST, store_terms

#: A separator that no term can match across.
_TEXT_SEPARATOR = "\n|\n"
_DATE_FORMATS = (
    *("{0:%Y-%m-%d}", "{0:%d/%m/%Y}", "{0:%m/%d/%Y}", "{0:%d.%m.%Y}"),
    *("{0.day}/{0.month}/{0.year}", "{0.month}/{0.day}/{0.year}"),
    *("{0.day} {0:%B %Y}", "{0:%B} {0.day}, {0.year}"),
)
_RENAMES_STATE, _DIRECTORY_TERM_LIST = "redacted folders", "_folders_list"
_TERM_SOURCES_STATE = "terms of redacted folders"
_TERM_SOURCES_SCHEMA = pl.Schema(
    dict.fromkeys(("id", "folder", "text", "code"), pl.String())
    | dict.fromkeys(("case_sensitive", "whole_word"), pl.Boolean())
)


def redact_metadata(table: Table, columns: Sequence[str], context: Context) -> Table:
    """Return `table` with terms redacted from its names, paths and `columns`.

    A directory is redacted with the terms of all its descendants, in the output or the source.
    """
    is_directory = ~is_document(table.schema)
    table = table.with_columns(path=normalize_path_expr(pl.col("path").fill_null("")))
    directory_rows = table.filter(
        is_directory & IS_UNDECIDED, [ROW, "path", "name", "source_path", *columns]
    )
    directories = directory_rows.collect().with_columns(
        _to=build_full_path(), _from="/" + pl.col("source_path")
    )
    term_sources, path_terms = _find_directory_terms(
        table.filter(pl.col(HAS_TERMS)), directories, columns
    )
    terms_by_directory: defaultdict[str, set[Term]] = defaultdict(set)
    for directory, term in _merge_saved_term_sources(term_sources, table, context):
        terms_by_directory[directory].add(term)
        if (directory, term) not in term_sources:
            path_terms.add(term)
    if path_terms:
        context.add_mask({"terms": store_terms(path_terms, context)})
    list_files = (
        store_terms(terms, context)
        if (terms := terms_by_directory[target_path] | terms_by_directory[source_path])
        else None
        for target_path, source_path in directories["_to", "_from"].iter_rows()
    )
    directory_lists = directories.select(ROW, pl.Series(TERM_LIST, list_files, pl.String))
    redacted_table = table.update_from(directory_lists, [ROW]).with_columns(
        pl.when(IS_UNDECIDED & (is_directory | pl.col(HAS_TERMS))).then(TERM_LIST)
    )
    redacted_table = redacted_table.update(
        lambda frame: _build_directory_lists(frame, terms_by_directory, context),
        ["path", "source_path"],
    )
    # A field may contain the path of any other document.
    path_matcher = TermMatcher(path_terms)
    for list_column in (TERM_LIST, _DIRECTORY_TERM_LIST):
        redacted_table = redacted_table.update(_redact_names, ["name", list_column])
        if columns:
            redacted_table = redacted_table.update(
                lambda frame: _redact_values(frame, path_matcher, context), [*columns, list_column]
            )

    renamer = _DirectoryRenamer(terms_by_directory, context)
    parent_paths = (
        frame["path"].unique() for frame in table.filter(IS_UNDECIDED, ["path"]).iter_frames()
    )
    renames = renamer.assign_paths(
        pl.concat([*parent_paths, directories["_to"].rename("path")]).unique()
    )
    renamed_directories = directories.select(
        ROW, name=pl.col("_to").replace(renames).str.extract("[^/]*$", 0)
    )
    redacted_table = redacted_table.update_from(renamed_directories, [ROW]).drop(
        _DIRECTORY_TERM_LIST
    )
    return redacted_table.with_columns(path=pl.col("path").replace(renames))


def _build_directory_lists(
    frame: pl.DataFrame, terms_by_directory: dict[str, set[Term]], context: Context
) -> pl.DataFrame:
    """Return each item's list of its directories' terms, which apply to its name and fields too."""
    parent_paths = frame.with_columns(
        get_parent_path("/" + pl.col("source_path")).alias("source_path")
    )
    rows = []
    for pair in parent_paths.unique().iter_rows():
        terms = {
            term
            for path in pair
            for ancestor in _iter_ancestors(path)
            for term in terms_by_directory.get(ancestor, ())
        }
        rows.append((*pair, store_terms(terms, context) if terms else None))
    lists_by_path = pl.DataFrame(
        rows, {**parent_paths.schema, _DIRECTORY_TERM_LIST: pl.String}, orient="row"
    )
    return parent_paths.join(
        lists_by_path, parent_paths.columns, "left", maintain_order="left"
    ).select(_DIRECTORY_TERM_LIST)


def _iter_ancestors(path: str) -> Iterator[str]:
    """Yield the directory `path` and its ancestors, except the root."""
    while path not in ("", "/"):
        yield path
        path = path[: max(path.rfind("/"), 0)]


def _find_directory_terms(
    documents: Table, directories: pl.DataFrame, columns: Sequence[str]
) -> tuple[dict[tuple[str, Term], str], set[Term]]:
    """Find the terms of `documents` in the names and `columns` of their `directories`.

    Return the ID of a contributing document for each (directory, term), and the terms that occur in
    any source path.
    """
    field_texts: dict[str, list[str]] = defaultdict(list)
    for new_path, old_path, *values in directories.select("_to", "_from", *columns).iter_rows():
        for path in (new_path, old_path):
            field_texts[path] += (text for value in values for text in _to_strings(value))

    @lru_cache(1_000)
    def get_searchable_text(path: str) -> str:
        return _TEXT_SEPARATOR.join([path.rpartition("/")[2], *field_texts.get(path, ())])

    term_sources: dict[tuple[str, Term], str] = {}
    source_path_terms: set[Term] = set()
    for frame in documents.iter_frames(["id", "path", "source_path", TERM_LIST]):
        for document_id, path, source_path, list_file in frame.sort(TERM_LIST).iter_rows():
            terms = term_lists.load_matcher(list_file)
            source_path_terms.update(term for *_, term in terms.find_matches(source_path))
            for directory in {
                *_iter_ancestors(path),
                *_iter_ancestors("/" + source_path.rpartition("/")[0]),
            }:
                for *_, term in terms.find_matches(get_searchable_text(directory)):
                    term_sources[directory, term] = min(
                        term_sources.get((directory, term), document_id), document_id
                    )
    return term_sources, source_path_terms


def _merge_saved_term_sources(
    term_sources: dict[tuple[str, Term], str], table: Table, context: Context
) -> dict[tuple[str, Term], str]:
    """Merge `term_sources` with those of earlier runs, and save the result.

    A term stays redacted after its source document is deleted or has no term list.
    """
    if saved_state := context.load_state(_TERM_SOURCES_STATE):
        documents_with_lists = table.filter(pl.col(TERM_LIST).is_not_null(), ["id"])
        rows = (
            saved_state.anti_join(documents_with_lists, ["id"])
            .collect(list(_TERM_SOURCES_SCHEMA))
            .iter_rows()
        )
        term_sources = {
            (directory, Term(*term)): document_id for document_id, directory, *term in rows
        } | term_sources
    state = [
        (document_id, directory, *term) for (directory, term), document_id in term_sources.items()
    ]
    frame = pl.DataFrame(state, _TERM_SOURCES_SCHEMA, orient="row")
    context.save_state(_TERM_SOURCES_STATE, Table.of([frame], context.scratch))
    return term_sources


class _DirectoryRenamer:
    """Redacts directory names. Colliding names get numbers that are stable across runs."""

    def __init__(self, terms_by_directory: dict[str, set[Term]], context: Context) -> None:
        self._terms_by_directory, self._context = terms_by_directory, context
        saved_state = context.load_state(_RENAMES_STATE)
        self._assigned_paths: dict[str, str] = (
            dict(saved_state.collect().rows()) if saved_state else {}
        )

    def assign_paths(self, paths: pl.Series) -> dict[str, str]:
        """Return the new path of each directory in or above `paths` that is renamed."""
        all_paths = sorted({directory for path in paths for directory in _iter_ancestors(path)})
        names = {path: path.rpartition("/")[2] for path in all_paths}
        redacted_names = {
            path: name
            for path in all_paths
            if (
                name := TermMatcher(self._terms_by_directory.get(path, ())).redact_text(names[path])
            )
            != names[path]
        }
        used_paths = {
            *(path.lower() for path in all_paths),
            *(p.lower() for p in self._assigned_paths.values()),
        }
        collision_counts: dict[str, int] = defaultdict(int)
        for path, name in redacted_names.items():
            base_path = f"{path.rpartition('/')[0]}/{name}"
            if (self._assigned_paths.get(path, "") + " (").startswith(base_path + " ("):
                continue
            candidate = base_path
            while candidate.lower() in used_paths:
                collision_counts[base_path] += 1
                candidate = f"{base_path} ({collision_counts[base_path] + 1})"
            used_paths.add(candidate.lower())
            self._assigned_paths[path] = candidate
        state = pl.DataFrame(
            list(self._assigned_paths.items()), dict.fromkeys("ab", pl.String), orient="row"
        )
        self._context.save_state(_RENAMES_STATE, Table.of([state], self._context.scratch))
        renames: dict[str, str] = {}
        for path in all_paths:
            parent = path.rpartition("/")[0]
            name = (
                self._assigned_paths[path].rpartition("/")[2]
                if path in redacted_names
                else names[path]
            )
            if (new_path := f"{renames.get(parent, parent)}/{name}") != path:
                renames[path] = new_path
        return renames


def _redact_names(frame: pl.DataFrame) -> pl.DataFrame:
    """Return the redacted `name` column. An extension with a known media type is kept."""
    has_known_type = get_media_type(pl.col("name")).is_not_null()
    extension = (
        pl.when(has_known_type).then(pl.col("name").str.extract(r"\.[^.]*$", 0)).fill_null("")
    )

    def redact_name(name: str, list_file: str | None, extension: str) -> str:
        if list_file is None:
            return name
        stem = name.removesuffix(extension)
        return (
            replace_spans(
                stem,
                [
                    span
                    for span in term_lists.load_matcher(list_file).find_spans(name)
                    if span.start < len(stem)
                ],
            )
            + extension
        )

    rows = frame.with_columns(_end=extension).iter_rows()
    return pl.Series("name", [redact_name(*row) for row in rows], pl.String).to_frame()


def _to_strings(value: Any) -> list[str]:
    if isinstance(value, list):
        return [text for item in value for text in _to_strings(item)]
    if isinstance(value, date):
        return [date_format.format(value) for date_format in _DATE_FORMATS]
    return [] if value is None else [str(value)]


def _redact_values(
    frame: pl.DataFrame, path_matcher: TermMatcher, context: Context
) -> pl.DataFrame:
    """Redact the columns of `frame` with the term lists in its last column.

    Terms in strings are replaced by a marker. A number or date that contains a term becomes null.
    """
    *columns, list_files = frame.get_columns()
    is_stored, no_terms = [column.dtype == text_columns.TEXT for column in columns], TermMatcher(())

    def redact_value(value: Any, terms: TermMatcher, is_text: bool = False) -> Any:
        if isinstance(value, str):
            return terms.redact_text(path_matcher.redact_text(value) if "/" in value else value)
        if isinstance(value, list):
            return [
                item for original in value if (item := redact_value(original, terms)) is not None
            ]
        if is_text:
            text = terms.redact_text(text_store.load_text(*value.values()))
            stored = text_store.store_text(text, context.text_directory, context.spill_directory)
            return dict(zip(text_columns.REFERENCE_SCHEMA, stored, strict=True))
        return None if any(map(terms.find_spans, _to_strings(value))) else value

    values = [column.to_list() for column in columns]
    # Iterate by row, so that a long term list is compiled once for all of a document's fields.
    for row, list_file in enumerate(list_files):
        for cells, is_text in (
            zip(values, is_stored, strict=True) if list_file or path_matcher else ()
        ):
            if cells[row] is not None and (list_file or not is_text):
                cells[row] = redact_value(
                    cells[row],
                    term_lists.load_matcher(list_file) if list_file else no_terms,
                    is_text,
                )
    return pl.DataFrame(
        [
            pl.Series(original.name, cells, original.dtype)
            for original, cells in zip(columns, values, strict=True)
        ]
    )
