"""Validates a job before it runs, and reports all errors together."""

import os
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import combinations
from pathlib import Path

import polars as pl

from reshelve.connector import TITLE, Output, Source
from reshelve.engine.transform.apply_stage import apply_stage, get_stage_action, get_stage_labels
from reshelve.engine.transform.mappings import Mapper
from reshelve.engine.transform.pipeline import add_missing_columns
from reshelve.errors import ErrorCode, Failure, Refused
from reshelve.expressions.mapping import Mapping
from reshelve.runtime.context import Context
from reshelve.schema import PUBLIC
from reshelve.stage import FINDING, GROUP, PRIOR_DELIVERY, RANK, Stage
from reshelve.storage import urls
from reshelve.storage.spelling import encode_path, location_of
from reshelve.table import Table

_RESERVED_LABELS = ("crawl", "mapping", "output", "plan", "redact", "write")


def validate_job(
    source: Source | None,
    stages: Sequence[Stage | None],
    mappings: Sequence[Mapping | None],
    output: Output | None,
) -> tuple[Failure, ...]:
    """Return all errors in a job. Checks that depend on an invalid (None) part are skipped."""
    source_errors = check_connector("source", source)
    fields = None if source is None or source_errors else source.fields()
    return Refused(
        *validate_locations(source, output, source_errors),
        *_validate_stage_sequence(stages),
        *validate_on_empty_table(fields, stages, mappings, output),
    ).errors


def check_connector(role: str, connector: Source | Output | None) -> tuple[Failure, ...]:
    """Return the errors of `connector.check`, each prefixed with `role`."""
    try:
        if connector is not None:
            connector.check()
    except Refused as refusal:
        return refusal.with_origin(role).errors
    return ()


def validate_locations(
    source: Source | None, output: Output | None, source_errors: Sequence[Failure]
) -> list[str | Failure]:
    """Return `source_errors`, the errors of `output`, and any overlap of their locations."""
    errors: list[str | Failure] = [*source_errors, *check_connector("output", output)]
    if source is not None and output is not None:
        if not errors and (source_file := source.file_below(output.location())):
            errors.append(
                f"output: the directory contains the source file {source_file}; "
                "choose another directory"
            )
        for location in source.locations():
            if relation := _describe_overlap(output.location(), location):
                errors.append(
                    f"output: {output.location()} {relation} the source {location}; "
                    "choose a directory that does not overlap it"
                )
    return errors


def validate_output_overlap(outputs: Sequence[Output]) -> list[str]:
    """Return an error message for each pair of `outputs` whose locations overlap."""
    return [
        f"output: {first_output.location()} {relation} another output; use separate directories"
        for first_output, second_output in combinations(outputs, 2)
        if (relation := _describe_overlap(first_output.location(), second_output.location()))
    ]


def validate_history_location(source: Source, output: Output | None, history: Path) -> list[str]:
    """Return an error message for each overlap of `history` with `source` or `output`."""
    location = location_of(history)
    errors = [
        f"source: {root} is part of the history; choose another --history"
        for root in source.locations()
        if _is_within(root, location)
    ]
    if output is not None and (relation := _describe_overlap(output.location(), location)):
        errors.append(
            f"output: {output.location()} {relation} the history; choose separate directories"
        )
    return errors


def _describe_overlap(location: str, other: str) -> str | None:
    """Return how `location` relates to `other`, as a verb phrase, or None if disjoint."""
    is_inside, contains = _is_within(location, other), _is_within(other, location)
    return (
        "is"
        if is_inside and contains
        else "is inside"
        if is_inside
        else "contains"
        if contains
        else None
    )


def _is_within(inner: str, outer: str) -> bool:
    if inner.startswith(outer):
        return True
    if urls.is_url(inner) or urls.is_url(outer):
        return urls.is_within(inner, outer)
    # A directory can have two paths, through a bind mount or a case-insensitive file system.
    path = Path(os.fsdecode(encode_path(inner)))
    for directory in (path, *path.parents):
        try:
            if os.path.samefile(directory, encode_path(outer)):
                return True
        except OSError:
            continue
    return False


def _validate_stage_sequence(stages: Sequence[Stage | None]) -> list[str]:
    """Return error messages for reserved stage names and for invalid stage order."""
    errors, first_skipping_stage = [], None
    for number, stage in enumerate(stages, 1):
        if stage is None:
            continue
        stage_description = f"stage {number} ({get_stage_labels([stage])[0]})"
        if stage.name in _RESERVED_LABELS:
            errors.append(
                f'{stage_description}: the name "{stage.name}" is reserved; choose another'
            )
        if stage.precedes_skips and first_skipping_stage:
            errors.append(
                f"{stage_description}: comes after {first_skipping_stage}, which skips documents; "
                "move it before that stage"
            )
        if get_stage_action(stage) == "skip":
            first_skipping_stage = first_skipping_stage or stage_description
    return errors


def validate_on_empty_table(
    fields: pl.Schema | None,
    stages: Sequence[Stage | None],
    mappings: Sequence[Mapping | None],
    output: Output | None,
    source_properties: Collection[str] = (),
) -> list[Failure]:
    """Run `stages`, `mappings` and `output` on a table with no rows, and return the errors."""
    context = Context(
        mappings=[mapping for mapping in mappings if mapping],
        source_properties=set(source_properties),
    )
    mapper = Mapper(mappings, context)
    table = add_missing_columns(
        Table.of([pl.Schema({**PUBLIC, **(fields or {})}).to_frame()], context.scratch)
    )
    errors: list[Failure] = []
    # After an invalid source or stage, an unknown field may be one that it would have added.
    is_schema_complete = fields is not None

    def try_operation(message_prefix: str, operation: Callable[[Table], Table]) -> Table:
        nonlocal is_schema_complete
        try:
            return operation(table)
        except Refused as refusal:
            failures = refusal.errors
        except pl.exceptions.PolarsError as error:
            failures = Refused(*str(error).splitlines()[:1]).errors
        errors.extend(
            failure.with_prefix(message_prefix)
            for failure in failures
            if is_schema_complete or failure.code != ErrorCode.UNKNOWN_FIELD
        )
        is_schema_complete = False
        return table

    def apply_mappings(table: Table) -> Table:
        table, targets = mapper.apply_mappings(table)
        if output is not None:
            table = output.prepare(table, targets, context)
            output.sidecars(
                pl.Schema({**table.schema, TITLE: pl.String()}), targets, source_properties
            )
        return table

    for number, stage in enumerate(stages, 1):
        if stage is None:
            is_schema_complete = False
            continue
        label = get_stage_labels([stage])[0]
        run_stage = partial(apply_stage, stage=stage, label=label, context=context)
        table = try_operation(
            f"stage {number} ({label}): ",
            partial(mapper.run_with_mapped_fields, operation=run_stage),
        )
        table = table.drop(FINDING, GROUP, RANK, PRIOR_DELIVERY)
    try_operation("", apply_mappings)
    return errors
