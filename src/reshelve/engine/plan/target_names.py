"""Assigns all targets: valid, unique, and stable across runs."""

from dataclasses import replace

import polars as pl

from reshelve.connector import TITLE, Layout, Output
from reshelve.engine.model import version_series
from reshelve.engine.model.directories import FILE_NAME, PARENT, resolve_parent_targets
from reshelve.engine.plan.batches import BATCH, assign_batches
from reshelve.engine.state.output_state import (
    PREVIOUS_COLUMNS,
    TARGET_WITHOUT_RUN_PREFIX,
    OutputListing,
    OutputState,
)
from reshelve.engine.state.run_state import RunContext
from reshelve.paths import unique_names
from reshelve.schema import IS_DIRECTORY, IS_VERSION, SERIES, SUFFIX, build_full_path
from reshelve.table import Table

ITEM_INDEX = "_item"
#: True if a file or directory exists at the target or at its sidecar's path.
TARGET_EXISTS = "_occupied"
#: True if the item reuses the ledger entry of its name in a different letter case.
INHERITS_ENTRY = "_inherits"
_VERSION_SUFFIX_LENGTH = len(".v9999.999")
_IS_NEW = pl.col("_was_entry").is_null()


def assign_targets(
    items: Table, output: Output, output_state: OutputState, context: RunContext
) -> Table:
    """Add `TITLE`, `FILE_NAME`, `PARENT`, `target` and `TARGET_EXISTS` to `items`."""
    items, layout, versions = items.with_row_index(ITEM_INDEX), output.layout, None
    if SERIES in items.schema:
        versions, items = items.filter(IS_VERSION), items.filter(~IS_VERSION)
        shortened_rule = replace(
            layout.file_names, limit=layout.file_names.limit - _VERSION_SUFFIX_LENGTH
        )
        layout = replace(layout, file_names=shortened_rule)
    items = _match_entries(items, output_state)
    items = _match_case_renames(items, output_state, context.crawled, output)
    items = items.select(
        {
            **{column_name: column_name for column_name in items.schema},
            TITLE: "_was_title",
            FILE_NAME: "_was_file_name",
        }
    )
    new_items = items.filter(_IS_NEW, [ITEM_INDEX, "id", "kind", "path", "name"])
    reserved_names = _find_reserved_names(items, new_items, output_state)
    while True:
        named_items = items
        if new_items.height:
            assigned_names = new_items.across(
                ["path"], lambda new, old: _assign_unique_names(new, old, layout), reserved_names
            )
            named_items = items.update_from(assigned_names, [ITEM_INDEX])
        named_items = named_items.with_columns(_is_new_item=_IS_NEW)
        if versions is not None and versions.height:
            named_items = named_items.append(
                version_series.name_versions(versions, named_items, output)
            )
            named_items = named_items.with_columns(pl.col(INHERITS_ENTRY).fill_null(False))
        named_items = _add_targets(named_items, layout, output_state, context)
        has_new_target = pl.col("target").ne_missing(pl.col("_was_target"))
        columns = [ITEM_INDEX, "path", PARENT, TITLE, FILE_NAME, SUFFIX, "_is_new_item"]
        collisions = _find_collisions(
            named_items.filter(has_new_target, columns), output_state.listing, output
        )
        # A foreign file whose name differs only in case would hide this one from the importer.
        case_collisions = collisions.filter(
            pl.col("_has_collision") & pl.col("_is_new_item"), ["path", TITLE, FILE_NAME]
        )
        if not case_collisions.height:
            _warn_numbered_names(named_items, new_items, context)
            was_present = pl.col("_was_has_content") | pl.col("_was_has_sidecar")
            named_items = named_items.join(
                collisions.select([ITEM_INDEX, TARGET_EXISTS]), [ITEM_INDEX]
            )
            return named_items.with_columns(
                pl.coalesce(TARGET_EXISTS, was_present & ~has_new_target, False)
            )
        reserved_names = reserved_names.append(case_collisions)


def _add_targets(
    named_items: Table, layout: Layout, output_state: OutputState, context: RunContext
) -> Table:
    """Add `PARENT` and `target` to `named_items`."""
    is_batched = layout.batch_size > 0
    named_items = named_items.join(
        resolve_parent_targets(named_items, "" if is_batched else context.target_prefix), ["path"]
    )
    if is_batched:
        named_items = assign_batches(named_items, layout, context).with_row_index(ITEM_INDEX)
        named_items = named_items.with_columns(
            (context.target_prefix + pl.col(BATCH) + pl.col(PARENT)).alias(PARENT)
        )
    named_items = named_items.with_columns(
        target=pl.concat_str(PARENT, FILE_NAME, SUFFIX, ignore_nulls=True)
    )
    # These match by target only: versions are renumbered, and a directory is in many batches.
    matches_by_target = IS_DIRECTORY & is_batched
    if SERIES in named_items.schema:
        matches_by_target |= version_series.IN_SERIES
    if not output_state.entries.height or not named_items.count(matches_by_target):
        return named_items
    target_key = TARGET_WITHOUT_RUN_PREFIX if context.output.consumed else pl.col("target")
    entries = output_state.entries.with_columns(_target_key=target_key).select(
        {"_target_key": "_target_key"} | PREVIOUS_COLUMNS
    )
    matched_items = (
        named_items.filter(matches_by_target)
        .with_columns(_target_key=target_key)
        .join(entries, ["_target_key"])
    )
    return named_items.filter(~matches_by_target).append(matched_items.drop("_target_key"))


def _match_entries(items: Table, output_state: OutputState) -> Table:
    """Join each of `items` with its ledger entry for the same path and name, if any.

    For most items that is their latest entry, which they already have.
    """
    if not output_state.entries.height:
        return items
    comparisons = (pl.col(name) == pl.col(f"_was_{name}") for name in ("kind", "path", "name"))
    is_matched = pl.all_horizontal(comparisons).fill_null(False)
    # A directory matches by path only, since several source directories may merge into it.
    owner = pl.when(IS_DIRECTORY).then(pl.lit("")).otherwise("id")
    keys = ["_owner", "path", "name"]
    unmatched_items = (
        items.filter(~is_matched)
        .with_columns(_owner=owner, _had_entry=~_IS_NEW)
        .drop(*PREVIOUS_COLUMNS)
    )
    if not unmatched_items.height:
        return items
    entries = output_state.entries.with_membership_flag(
        "_is_candidate", unmatched_items, ["name"]
    ).filter(pl.col("_is_candidate") & ~IS_VERSION)
    unmatched_items = unmatched_items.join(
        entries.with_columns(_owner=owner).select(
            {column_name: column_name for column_name in keys} | PREVIOUS_COLUMNS
        ),
        keys,
    )
    rematched_items = unmatched_items.filter(pl.col("_had_entry") | ~_IS_NEW, items.schema)
    return items.anti_join(rematched_items, [ITEM_INDEX]).append(rematched_items)


def _match_case_renames(
    items: Table, output_state: OutputState, crawled: Table, output: Output
) -> Table:
    """Give each item that was renamed only in letter case its old entry and its new title."""
    items = items.with_columns(pl.lit(False).alias(INHERITS_ENTRY))
    if not output_state.entries.height or not items.count(_IS_NEW):
        return items
    claimed_entries = items.select({"_entry": "_was_entry"})
    unclaimed_entries = (
        output_state.entries.anti_join(claimed_entries, ["_entry"])
        .anti_join(crawled, ["id"])
        .filter(~IS_VERSION)
    )
    if not unclaimed_entries.height:
        return items
    folded_key = unique_names.fold_name(
        pl.concat_str("kind", "id", "path", "name", separator="\0")
    ).alias("_normalized_key")
    unclaimed_entries = unclaimed_entries.with_columns(folded_key).select(
        {"_normalized_key": "_normalized_key"} | PREVIOUS_COLUMNS
    )
    successors = items.filter(_IS_NEW).drop(*PREVIOUS_COLUMNS).with_columns(folded_key)
    successors = successors.across(
        ["_normalized_key"],
        lambda partition: partition.sort("id").unique("_normalized_key", keep="first"),
    )
    successors = successors.join(unclaimed_entries, ["_normalized_key"]).filter(
        ~_IS_NEW, items.schema
    )

    # A name is unique only within its directory, so the successor must be in the same one.
    while successors.height:
        directories = successors.filter(IS_DIRECTORY).with_columns(
            path=build_full_path(), _was_path=build_full_path("_was_path", "_was_name")
        )
        flagged_successors = successors.with_membership_flag(
            "_has_moved_parent", directories, ["path", "_was_path"]
        )
        valid = flagged_successors.filter(
            pl.col("_has_moved_parent") | (pl.col("path") == pl.col("_was_path")), items.schema
        )
        if valid.height == successors.height:
            break
        successors = valid

    def update_titles(frame: pl.DataFrame) -> pl.DataFrame:
        valid_title, old_title = (
            unique_names.sanitize_names(frame["name"], output.layout.titles),
            frame["_was_title"],
        )
        title = (
            pl.when(unique_names.fold_names(valid_title) == unique_names.fold_names(old_title))
            .then(valid_title)
            .otherwise(old_title)
        )
        return frame.select(pl.lit(True).alias(INHERITS_ENTRY), _was_title=title)

    return items.anti_join(successors, [ITEM_INDEX]).append(
        successors.update(update_titles, ["name", "_was_title"])
    )


def _warn_numbered_names(named_items: Table, new_items: Table, context: RunContext) -> None:
    if new_items.height:
        is_numbered = pl.col(TITLE).str.contains(" (", literal=True) & (
            pl.col(TITLE) != pl.col("name")
        )
        numbered_items = named_items.filter(pl.col("_is_new_item") & is_numbered, ["target"])
        if numbered_items.height:
            example = min(frame["target"].sort()[0] for frame in numbered_items.iter_frames())
            context.warn(
                f"names that collided and were numbered: {numbered_items.height:,}, "
                f"such as {example}"
            )


def _find_reserved_names(items: Table, new_items: Table, output_state: OutputState) -> Table:
    """Return the names that planned items and existing files use in the paths of `new_items`."""
    columns = ["path", TITLE, FILE_NAME]
    if not new_items.height or not output_state.entries.height:
        return output_state.entries.filter(pl.lit(False), columns)
    # A version reserves its file name, but not its title, which is historical.
    existing_entries = output_state.entries.filter(
        output_state.may_exist, [*columns, "kind", "target"]
    )
    if existing_entries.count(IS_VERSION):
        # A run may have been killed after writing a document's versions but before the document.
        series_ids = output_state.ledger.load_entries(
            existing_entries.scratch, ["target", "series_id"]
        )
        existing_entries = existing_entries.join(series_ids, ["target"]).with_columns(
            id=pl.when(IS_VERSION).then("series_id")
        )
        existing_entries = existing_entries.anti_join(new_items, ["id", "path"])
    existing_entries = existing_entries.with_columns(
        pl.when(IS_VERSION).then(FILE_NAME).otherwise(TITLE).alias(TITLE)
    )
    used_names = existing_entries.append(
        items.filter(~_IS_NEW & ~pl.col("_was_has_content"), columns)
    )
    return used_names.with_membership_flag("_is_candidate", new_items, ["path"]).filter(
        pl.col("_is_candidate"), columns
    )


def _assign_unique_names(
    new_items: pl.DataFrame, reserved_names: pl.DataFrame, layout: Layout
) -> pl.DataFrame:
    """Return a valid, unique `TITLE` and `FILE_NAME` for each of `new_items`."""
    assigned_names = {}
    requested_names = new_items["name"]
    for column, rule in ((TITLE, layout.titles), (FILE_NAME, layout.file_names)):
        valid_names = unique_names.sanitize_names(requested_names, rule)
        candidates = new_items.select(
            "path",
            name=valid_names,
            is_folder=IS_DIRECTORY,
            # Priority: names that needed no repair, then directories, whose names many paths share.
            tie=pl.struct(
                a=valid_names != requested_names, b=~IS_DIRECTORY, c=pl.col("name"), d=pl.col("id")
            ),
        )
        requested_names = assigned_names[column] = unique_names.assign_unique_names(
            candidates, reserved_names.select("path", name=column), rule
        )
    return pl.DataFrame({ITEM_INDEX: new_items[ITEM_INDEX], **assigned_names})


def _find_collisions(incoming: Table, listing: OutputListing, output: Output) -> Table:
    """Return `incoming` items in existing directories, with `TARGET_EXISTS`, `_has_collision`."""
    existing_directories = pl.DataFrame({PARENT: list(listing.directories)}, {PARENT: pl.String})
    incoming = incoming.with_membership_flag(
        "_is_candidate", existing_directories, [PARENT]
    ).filter(pl.col("_is_candidate"))
    if not incoming.height:
        return incoming.with_columns(
            pl.lit(False).alias(TARGET_EXISTS), _has_collision=pl.lit(False)
        )
    path_parts = pl.col(PARENT).str.extract_groups(r"(?s)^(.*/|)([^/]+)/$").struct
    subdirectories = existing_directories.select(
        path_parts.field("1").alias(PARENT), name=path_parts.field("2")
    ).drop_nulls()
    sibling_files = listing.files.with_membership_flag("_is_candidate", incoming, [PARENT]).filter(
        pl.col("_is_candidate"), [PARENT, "name"]
    )

    def compare_names(items: pl.DataFrame, existing_names: pl.DataFrame) -> pl.DataFrame:
        owners = existing_names.select(output.owner_of(pl.col("name"))).to_series()
        file_names = items[FILE_NAME] + items[SUFFIX].fill_null("")
        exact_names = existing_names.select(
            PARENT, pl.lit(True).alias(TARGET_EXISTS), _own=owners
        ).unique()
        folded_names = existing_names.select(
            PARENT, _key=unique_names.fold_names(owners), _has_same_key=True
        ).unique()
        return (
            items.with_columns(_own=file_names, _key=unique_names.fold_names(file_names))
            .join(exact_names, on=[PARENT, "_own"], how="left")
            .join(folded_names, on=[PARENT, "_key"], how="left")
            .with_columns(
                pl.col(TARGET_EXISTS).is_not_null(),
                _has_collision=pl.col("_has_same_key") & pl.col(TARGET_EXISTS).is_null(),
            )
        )

    return incoming.across([PARENT], compare_names, sibling_files.append(subdirectories))
