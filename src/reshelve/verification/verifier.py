"""Verification of a job's output, and optionally its source, against the history."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from itertools import chain

import polars as pl

from reshelve import plugins
from reshelve.connector import BATCH_NAME_PREFIX, Output, Source
from reshelve.console.progress import Progress
from reshelve.engine.model.directories import FILE_NAME, PARENT
from reshelve.engine.state import ledger_lookup
from reshelve.engine.state.inventory import Inventory
from reshelve.engine.state.output_state import OutputListing, list_output
from reshelve.errors import Refused
from reshelve.execution.pool import WorkerPool
from reshelve.history import run_records, snapshots
from reshelve.history.ledger import Ledger
from reshelve.history.run_records import RunRecord
from reshelve.history.store import JobState, Store
from reshelve.query.run import Run
from reshelve.runtime.context import ERROR, Context, Reader
from reshelve.schema import (
    CTIME,
    FILE,
    INODE,
    IS_DIRECTORY,
    IS_METADATA_ONLY,
    IS_SUBFILE,
    METADATA,
    MTIME,
    NO_INODE,
    ROW,
    SUFFIX,
    get_message,
    get_sidecar_path,
)
from reshelve.stage import PRIOR_DELIVERY
from reshelve.storage.spelling import location_of
from reshelve.storage.urls import is_url
from reshelve.table import Table
from reshelve.tasks.verify_files import HashVerifier
from reshelve.verification.result import (
    ITEM_SCHEMA,
    Verification,
    build_verification,
    write_manifest,
)

# A file that is already absent and that the run did not plan is not reported as missing.
_IS_EXPECTED = pl.col("_present") | pl.col("_is_required")
_PARTS = ("file", "sidecar", "source")
_INPUT_COLUMNS = ("_content", "_sidecar_name", "_sidecar", "_source", "_source_hash")


def verify_run(
    store: Store,
    run: str | None,
    with_source: bool,
    manifest: str | os.PathLike[str] | None,
    workers: int | None,
    progress: bool,
) -> Verification:
    record = _find_last_run(store, run)
    verification = _verify_output(store, record, with_source, manifest, workers, progress)
    for secondary_run in verification.run.beside:
        secondary_result = _verify_output(
            store, _find_last_run(store, secondary_run.id), False, None, workers, progress
        )
        verification.counts["record"] = dict(
            Counter(verification.counts.get("record"))
            + Counter(secondary_result.counts.get("sidecar"))
        )
        secondary_problems = secondary_result.problems.with_columns(
            path=secondary_run.record.output + pl.col("path")
        )
        verification.problems = pl.concat([verification.problems, secondary_problems])
    return verification


def _verify_output(
    store: Store,
    record: RunRecord,
    with_source: bool,
    manifest: str | os.PathLike[str] | None,
    workers: int | None,
    progress: bool,
) -> Verification:
    job = store.load_job(record.job_key)
    if job is None:
        raise Refused(f"run {record.run_id} ended before it wrote anything; run the job again")
    output: Output = plugins.build_plugin("output", job.connectors["output"])
    source: Source = plugins.build_plugin("source", job.connectors["source"]).for_comparing()
    if with_source:
        source.check()
    if is_url(output.location()):
        output.check()
    with ExitStack() as stack:
        stack.enter_context(
            store.hold_lock(job.key, f'the job "{job.name}" is running; wait for it to end')
        )
        context = Context(
            output.storage(),
            datetime.fromisoformat(record.started),
            scratch=stack.enter_context(store.open_scratch(job.key)),
            workers=WorkerPool(workers),
            progress=Progress(progress),
            excluded_directory=location_of(store.directory),
        )
        stack.callback(context.workers.close)
        ledger = Ledger(store, job.key)
        sidecar_suffix = output.layout.sidecar_suffix
        ledger.recover_entries(context.storage, output.location(), sidecar_suffix, save=False)
        columns = ["target", "kind", "size", "content_hash", "_sidecar_hash", "_present"]
        columns += [FILE_NAME, SUFFIX, "run_id"]
        entries = ledger.load_entries(context.scratch, columns)
        for reverse_job in (
            ledger_lookup.find_reverse_jobs(store, job) if output.layout.content_only else ()
        ):
            # In a two-way sync, a file must match the entry of the job that copied it last.
            combined_entries = entries.append(
                Ledger(store, reverse_job.key).load_entries(context.scratch, columns)
            )
            entries = combined_entries.across(
                ["target"], lambda partition: partition.sort("run_id").unique("target", keep="last")
            )
        rows = _load_run_rows(store, record, context)
        if output.layout.records_only:
            rows = rows.with_columns(output.owner_of(pl.col("target")))
        entries = entries.with_membership_flag("_is_required", rows, ["target"])
        contents = list_output(output, context)
        items = Table.of([ITEM_SCHEMA.to_frame()], context.scratch)
        other_job_entries = ledger_lookup.find_other_job_deliveries(store, job, context)
        checks = chain(
            _check_output(
                entries,
                rows,
                contents,
                output,
                source if with_source else None,
                context,
                other_job_entries,
            ),
            _check_external_copies(rows, store, job, context),
            _check_source(rows, source, context) if with_source else (),
        )
        for results in checks:
            items = items.append(results.select(ITEM_SCHEMA))
        if manifest is not None:
            write_manifest(manifest, entries.filter(_IS_EXPECTED), output.layout)
        return build_verification(Run(store, record), items)


def _find_last_run(store: Store, name: str | None) -> RunRecord:
    """Return the last run of the job that `name` selects, since its output reflects all its
    runs.
    """
    selected_run = (
        run_records.find_run(store, name, require_output=True)
        if name
        else run_records.find_latest_run(store, require_output=True)
    )
    if selected_run is None or selected_run.dry_run or not selected_run.output:
        raise Refused(
            "there is no run that wrote an output to verify; `reshelve runs` lists the runs"
        )
    newest_first = (
        run_records.load_record(store, run_id)
        for run_id in reversed(run_records.list_run_ids(store))
    )
    job_runs = (
        record
        for record in newest_first
        if record
        and record.job_key == selected_run.job_key
        and not record.dry_run
        and record.layers
    )
    job = store.load_job(selected_run.job_key)
    return next(
        (record for record in job_runs if job and (job.unfinished or record.run_id == job.head)),
        selected_run,
    )


def _load_run_rows(store: Store, record: RunRecord, context: Context) -> Table:
    columns = ["id", "kind", "source_path", "size", MTIME, INODE, METADATA, "content_hash"]
    columns += ["outcome", "reason", "target", "delivered_as"]
    rows = snapshots.load_rows(store, record, columns, context.scratch)
    # The hash and size of content that a stage fetched do not describe the source file.
    if_source_content = pl.when(pl.col(INODE).ne_missing(NO_INODE))
    return rows.with_columns(
        pl.when(pl.col("outcome").is_in(["written", "unchanged"])).then("target"),
        if_source_content.then("content_hash"),
        if_source_content.then("size"),
    )


def _build_status_columns(part: str | pl.Expr, path: pl.Expr, error: pl.Expr) -> dict[str, pl.Expr]:
    """Return the item columns for `error`, which is "status:detail", or null if intact."""
    error_parts = error.fill_null("intact").str.splitn(":", 2).struct
    part_column = pl.lit(part) if isinstance(part, str) else part
    return {"status": error_parts[0], "part": part_column, "path": path, "detail": error_parts[1]}


def _check_output(
    entries: Table,
    rows: Table,
    contents: OutputListing,
    output: Output,
    source: Source | None,
    context: Context,
    other_job_entries: Table | None,
) -> Iterator[Table]:
    """Yield status tables that compare `entries` and `rows` with the output's `contents`."""
    sidecar_suffix, target = output.layout.sidecar_suffix, pl.col("target")
    files = contents.files.with_columns(target=pl.col(PARENT) + pl.col("name")).select(["target"])
    directories = pl.DataFrame(
        {"target": [directory[:-1] for directory in contents.directories if directory]},
        {"target": pl.String},
    )
    checked_entries = _check_hashes(entries.filter(_IS_EXPECTED), rows, output, source, context)

    def get_part_error(part: str) -> pl.Expr:
        error = pl.coalesce(f"_{part}_fault", "unreadable:" + get_message(pl.col(ERROR)))
        return (
            error.replace("missing", "consumed") if output.consumed and part != "source" else error
        )

    # A file reached through a link is not in the listing, and would not be imported.
    delivered_entries = checked_entries.filter(pl.col("_delivered")).with_membership_flag(
        "_folder", directories, ["target"]
    )
    delivered_entries = delivered_entries.with_membership_flag(
        "_listed", files.filter(~target.str.ends_with(sidecar_suffix)), ["target"]
    )
    absent_status = pl.lit("consumed" if output.consumed else "missing")
    left_over_status = pl.when(~pl.col("_is_required")).then(pl.lit("left_over"))
    directory_error = pl.when(IS_DIRECTORY).then(pl.when(~pl.col("_folder")).then(absent_status))
    entry_error = directory_error.otherwise(
        pl.coalesce(
            get_part_error("file"),
            pl.when(~pl.col("_listed") | pl.col("_content").is_null()).then(absent_status),
            left_over_status,
        )
    )
    yield delivered_entries.filter(~IS_METADATA_ONLY).with_columns(
        **_build_status_columns(
            pl.when(IS_DIRECTORY).then(pl.lit("folder")).otherwise(pl.lit("file")),
            target,
            entry_error,
        )
    )
    # A directory shared by several jobs has the sidecar of only one of them.
    sidecar_error = pl.when(
        pl.col("_sidecar").is_null() & ~(IS_DIRECTORY & (other_job_entries is not None))
    ).then(absent_status)
    yield delivered_entries.filter(output.layout.has_sidecar).with_columns(
        **_build_status_columns(
            "sidecar",
            get_sidecar_path(sidecar_suffix),
            pl.coalesce(get_part_error("sidecar"), sidecar_error),
        )
    )
    unrecorded_rows = rows.filter(target.is_not_null()).anti_join(entries, ["target"])
    yield unrecorded_rows.with_columns(
        **_build_status_columns(
            "file", target, pl.lit("missing:the ledger has no entry for the document")
        )
    )

    pending_rows = rows.filter(pl.col("outcome") == "pending")
    yield pending_rows.with_columns(
        **_build_status_columns(
            "file", pl.col("source_path"), pl.lit("missing:the run did not process the document")
        )
    )

    known_targets = entries.select(["target"])
    known_targets = (
        known_targets
        if other_job_entries is None
        else known_targets.append(other_job_entries.select(["target"]))
    )
    files_by_owner = files.with_columns(_file=target, target=output.owner_of(target))
    # Content that has appeared next to a metadata-only sidecar was not written by this job.
    metadata_only_entries = entries.filter(IS_METADATA_ONLY, ["target"])
    added_files = files_by_owner.filter(target == pl.col("_file")).with_membership_flag(
        "_is_metadata_only", metadata_only_entries, ["target"]
    )
    yield (
        files_by_owner.anti_join(known_targets, ["target"])
        .append(added_files.filter(pl.col("_is_metadata_only")))
        .with_columns(**_build_status_columns("file", pl.col("_file"), pl.lit("unexpected")))
    )
    unexpected_directories = Table.of([directories], context.scratch).anti_join(
        known_targets, ["target"]
    )
    run_pattern = r"(?:run-\d+/)?" if output.consumed else ""
    batch_pattern = (
        rf"(?:{BATCH_NAME_PREFIX}\d+(?:\.zip)?/)?" if output.layout.batch_size > 0 else ""
    )
    unexpected_directories = unexpected_directories.filter(
        ~(target + "/").str.contains(f"^{run_pattern}{batch_pattern}$")
    )
    yield unexpected_directories.with_columns(
        **_build_status_columns("folder", target, pl.lit("unexpected"))
    )
    unreadable_directories = pl.DataFrame(
        list(contents.errors.items()), {"target": pl.String, "why": pl.String}, orient="row"
    )
    yield Table.of(
        [
            unreadable_directories.select(
                **_build_status_columns("folder", target, "unreadable:" + pl.col("why"))
            )
        ],
        context.scratch,
    )

    if source is not None:
        yield checked_entries.filter(pl.col("_source").is_not_null()).with_columns(
            **_build_status_columns("source", pl.col("source_path"), get_part_error("source"))
        )


def _check_external_copies(
    rows: Table, store: Store, job: JobState, context: Context
) -> Iterator[Table]:
    """Yield the status of the copies in other jobs' outputs that skipped duplicates refer to."""
    referenced_copies = rows.select({PRIOR_DELIVERY: "delivered_as"}).filter(
        pl.col(PRIOR_DELIVERY).is_not_null()
    )
    referenced_copies = referenced_copies.across(
        [PRIOR_DELIVERY], lambda partition: partition.unique()
    )
    outputs = {
        other_job.output
        for other_job in store.list_jobs()
        if other_job.output and other_job.key != job.key
    }
    is_external = pl.any_horizontal(
        False,
        *(pl.col(PRIOR_DELIVERY).str.starts_with(output_location) for output_location in outputs),
    )
    referenced_copies = missing_copies = referenced_copies.filter(is_external)
    for other_job in store.list_jobs():
        if missing_copies.height and other_job.output and other_job.key != job.key:
            entries = ledger_lookup.read_job_deliveries(
                store, other_job, [], context
            ).with_membership_flag("_is_matched", missing_copies, [PRIOR_DELIVERY])
            missing_copies = missing_copies.anti_join(
                ledger_lookup.filter_verified_deliveries(
                    entries.filter(pl.col("_is_matched")), store, context
                ),
                [PRIOR_DELIVERY],
            )
    error = pl.when("_is_copy_missing").then(
        pl.lit("missing:a skipped duplicate depends on the file; run the job again")
    )
    yield referenced_copies.with_membership_flag(
        "_is_copy_missing", missing_copies, [PRIOR_DELIVERY]
    ).with_columns(**_build_status_columns("copy", pl.col(PRIOR_DELIVERY), error))


def _check_source(rows: Table, source: Source, context: Context) -> Iterator[Table]:
    """Yield the source differences that the hash comparison does not cover."""
    context = replace(context, storage=source.storage())
    current_rows = Inventory.from_crawl(source.crawl(context), source, context).documents
    recorded_columns = {
        "_outcome": "outcome",
        "_size": "size",
        "_date": MTIME,
        "_recorded_metadata": METADATA,
    }
    current_rows = current_rows.select(["id", "kind", "source_path", "size", MTIME, METADATA])
    current_rows = current_rows.join(rows.select({"id": "id", **recorded_columns}), ["id"])
    is_metadata_changed = pl.col("_outcome").is_not_null() & pl.col(METADATA).ne_missing(
        pl.col("_recorded_metadata")
    )
    yield current_rows.filter(is_metadata_changed).with_columns(
        **_build_status_columns(
            "source", pl.col("source_path"), pl.lit("changed:the metadata differs")
        )
    )
    current_rows = current_rows.filter(~IS_DIRECTORY)
    is_stat_changed = (pl.col("size") != pl.col("_size")) | (pl.col(MTIME) != pl.col("_date"))
    error = (
        pl.when(pl.col("_outcome").is_null())
        .then(pl.lit("unexpected:new since the run"))
        .when((pl.col("_outcome") == "skipped") & is_stat_changed)
        .then(pl.lit("changed"))
    )
    path = pl.col("source_path")
    unhashed_rows = current_rows.anti_join(_filter_hashed_sources(rows), ["id"]).filter(
        error.is_not_null()
    )
    yield unhashed_rows.with_columns(**_build_status_columns("source", path, error))
    metadata_only_rows = rows.filter(pl.col("target").is_not_null() & IS_METADATA_ONLY).anti_join(
        current_rows, ["id"]
    )
    yield metadata_only_rows.with_columns(
        **_build_status_columns("source", path, pl.lit("missing"))
    )
    failed_rows = rows.filter(pl.col("outcome") == "failed")
    yield failed_rows.with_columns(
        **_build_status_columns("file", path, "missing:the document failed: " + pl.col("reason"))
    )


def _filter_hashed_sources(rows: Table) -> Table:
    """The rows whose source is compared by hash."""
    is_delivered = pl.col("target").is_not_null() | pl.col("delivered_as").is_not_null()
    return rows.filter(is_delivered & pl.col("content_hash").is_not_null() & ~IS_SUBFILE)


def _check_hashes(
    entries: Table, rows: Table, output: Output, source: Source | None, context: Context
) -> Table:
    """Return `entries`, and skipped duplicates if `source` is set, with an error column per
    part.
    """
    items = entries.with_columns(
        _delivered=pl.lit(True),
        _content=pl.col("content_hash"),
        _sidecar_name=get_sidecar_path(
            output.layout.sidecar_suffix, pl.col(FILE_NAME) + pl.col(SUFFIX).fill_null("")
        ),
        _sidecar=pl.col("_sidecar_hash"),
    )
    sources = _filter_hashed_sources(rows).filter(pl.lit(source is not None))
    sources = sources.with_columns(
        _source=source.file_of() if source else pl.col("id"),
        _source_hash=pl.col("content_hash"),
    )
    items = items.join(
        sources.select(["target", "source_path", "_source", "_source_hash"]), ["target"]
    )
    copies = sources.filter(
        pl.col("delivered_as").is_not_null(), ["size", "source_path", "_source", "_source_hash"]
    )
    null_integer = pl.lit(None, pl.Int64)
    location = output.location() + pl.col("target").fill_null("")
    items = (
        items.append(copies)
        .with_row_index(ROW)
        .with_columns(
            *(null_integer.alias(name) for name in (MTIME, CTIME, INODE)),
            location.alias(FILE),
            id=location,
        )
    )
    check = HashVerifier(source.storage() if source else context.storage)
    result_schema = {f"_{part}_fault": pl.String() for part in _PARTS}
    return items.join(
        context.read_documents(
            items,
            Reader("verify", result_schema, check, _INPUT_COLUMNS, run_in_process=True),
            "verify",
        ),
        [ROW],
    )
