"""Runs a job's stages and mappings on the inventory, to produce the input of the planner."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import polars as pl

from reshelve.connector import Output, Sidecars
from reshelve.engine.model import version_series
from reshelve.engine.transform.apply_stage import (
    apply_action,
    apply_stage,
    get_stage_action,
    get_stage_labels,
)
from reshelve.engine.transform.duplicate_fallback import (
    DELIVERED,
    DELIVERED_COPY_ROW,
    DuplicateFallback,
)
from reshelve.engine.transform.mappings import Mapper
from reshelve.errors import ErrorCode, Stopped
from reshelve.expressions.mapping import Mapping
from reshelve.runtime.context import Context
from reshelve.schema import (
    IS_UNDECIDED,
    PRIVATE,
    PROTECTED,
    PUBLIC,
    ROW,
    UNWRITTEN,
    set_outcome,
)
from reshelve.stage import FINDING, GROUP, PRIOR_DELIVERY, RANK, Stage
from reshelve.table import Table


@dataclass
class PipelineResult:
    documents: Table
    #: Columns that depend only on the current time.
    time_dependent_columns: set[str]
    sidecars: Sidecars | None


def add_missing_columns(table: Table) -> Table:
    """Add `ROW` to `table`, and as nulls any missing column that stages require."""
    required_columns = {
        **PUBLIC,
        **PRIVATE,
        DELIVERED: pl.Boolean(),
        DELIVERED_COPY_ROW: pl.UInt32(),
    }
    return table.with_nulls(required_columns).with_row_index(ROW)


@dataclass
class StagePipeline:
    stages: Sequence[Stage]
    mappings: Sequence[Mapping]
    output: Output | None
    context: Context
    #: `time_step` wraps each stage, given its label. `on_table` receives each resulting table.
    time_step: Callable[[str], AbstractContextManager[None]] = lambda label: nullcontext()
    on_table: Callable[[Table], None] = lambda table: None

    def apply(
        self, inventory: Table, undelivered: Table | None = None, copy_count: int = 1
    ) -> PipelineResult:
        """Run all stages and mappings. `undelivered` has the `reason` of each failed write."""
        fallbacks: list[DuplicateFallback] = []
        table = self._run_stages(inventory, 0, fallbacks)
        while True:
            result = self._apply_mappings_and_output(table, undelivered)
            released_fallback = next(
                (fallback for fallback in fallbacks if fallback.release_groups(result.documents)),
                None,
            )
            if released_fallback is None:
                break
            del fallbacks[fallbacks.index(released_fallback) + 1 :]
            table = self._run_stages(
                released_fallback.skip_duplicates(), released_fallback.stage_index + 1, fallbacks
            )
        for fallback in fallbacks:
            result.documents = fallback.finalize_groups(result.documents, copy_count)
        return result

    def _run_stages(
        self, table: Table, start_index: int, fallbacks: list[DuplicateFallback]
    ) -> Table:
        """Run the stages from `start_index`, appending any provisional skips to `fallbacks`."""
        labels, table = (
            get_stage_labels(self.stages),
            version_series.propagate_series_outcomes(table),
        )
        for index in range(start_index, len(self.stages)):
            stage, label = self.stages[index], labels[index]
            with self.time_step(label):
                keep_flagged = any(earlier.flag == stage.flag for earlier in self.stages[:index])
                try:
                    run_stage = partial(
                        apply_stage,
                        stage=stage,
                        label=label,
                        context=self.context,
                        keep_flagged=keep_flagged,
                    )
                    table = Mapper(self.mappings, self.context).run_with_mapped_fields(
                        table, run_stage
                    )
                except pl.exceptions.PolarsError as error:
                    raise Stopped(
                        f"{label}: {str(error).splitlines()[0]}", ErrorCode.STAGE_ERROR
                    ) from error
                table = version_series.filter_series_findings(table, stage)
                stops_job = get_stage_action(stage) == "fail_job" and FINDING in table.schema
                findings = table.filter(pl.col(FINDING).is_not_null()) if stops_job else None
                if GROUP in table.schema and get_stage_action(stage) == "skip":
                    fallbacks.append(DuplicateFallback(stage, label, index, table))
                    table = fallbacks[-1].skip_duplicates()
                else:
                    table = apply_action(table, stage, label).drop(GROUP, RANK, PRIOR_DELIVERY)
                table = version_series.propagate_series_outcomes(table)
            if findings and findings.height:
                path, reason = (
                    next(findings.iter_frames(["source_path", FINDING])).sort("source_path").row(0)
                )
                count_text = f"{findings.height:,} document{'s' if findings.height > 1 else ''}"
                # Record the table. The rule takes precedence over max_errors as the stop reason.
                with suppress(Stopped):
                    self.on_table(table)
                raise Stopped(
                    f"{label} stopped the job because of {count_text}, such as {path}: {reason}",
                    ErrorCode.STOPPED_BY_RULE,
                )
            self.on_table(table)
        return table

    def _warn_ambiguous_values(self, table: Table) -> None:
        ambiguous_rows = table.filter(
            pl.col("_ambiguity_warning").is_not_null(), ["source_path", "_ambiguity_warning"]
        )
        if ambiguous_rows.height:
            path, reason = min(
                frame.sort("source_path").row(0) for frame in ambiguous_rows.iter_frames()
            )
            warning_key = "documents with an ambiguous value"
            self.context.warn(
                f"{warning_key}: {ambiguous_rows.height:,}, such as {path}: {reason}", warning_key
            )

    def _apply_mappings_and_output(self, table: Table, undelivered: Table | None) -> PipelineResult:
        """Apply the mappings, `Output.prepare`, sidecar checks and `undelivered` failures."""
        with self.time_step("mappings"):
            table, targets = Mapper(self.mappings, self.context).apply_mappings(table)
        sidecars = None
        if self.output is not None:
            if UNWRITTEN in table.schema and not self.output.layout.records_only:
                is_kept_in_container = pl.col(UNWRITTEN) & pl.col(PROTECTED).ne_missing(True)
                container_reason = pl.when(is_kept_in_container).then(
                    pl.lit("the subfile remains in its container")
                )
                table = table.with_columns(
                    *set_outcome("skipped", "plan", container_reason, ErrorCode.KEPT_IN_CONTAINER)
                )
            with self.time_step("prepare") if self.output.alters_content else nullcontext():
                table = self.output.prepare(table, targets, self.context)
            sidecars = self.output.sidecars(table.schema, targets, self.context.source_properties)
            for warning in sidecars.warnings:
                self.context.warn(warning)
            table = table.with_columns(_output_error=sidecars.fault)
            if table.count(pl.col("_output_error").is_not_null()):
                # Combine the reasons, so that one dry run reports all of a document's errors.
                combined_reason = pl.concat_str(
                    "reason", "_output_error", separator="; ", ignore_nulls=True
                )
                reason = (
                    pl.when(pl.col("stage") == "mapping").then(combined_reason).otherwise("reason")
                )
                table = table.with_columns(reason=reason)
                table = table.with_columns(
                    *set_outcome(
                        "failed", "output", pl.col("_output_error"), ErrorCode.INVALID_METADATA
                    )
                )
            if sidecars.ambiguity_warning is not None:
                self._warn_ambiguous_values(
                    table.with_columns(
                        _ambiguity_warning=pl.when(IS_UNDECIDED).then(sidecars.ambiguity_warning)
                    )
                )
        if undelivered is not None:
            table = table.join(
                undelivered.select({ROW: ROW, "_output_error": "reason", "_code": "reason_code"}),
                [ROW],
            )
            failure_columns = set_outcome(
                "failed", "write", pl.col("_output_error"), pl.col("_code")
            )
            table = table.with_columns(*failure_columns).drop("_code")
        table = version_series.propagate_series_outcomes(table)
        self.on_table(table)
        return PipelineResult(
            table.drop("_output_error"), set(self.context.time_dependent_columns), sidecars
        )
