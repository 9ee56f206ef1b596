"""The stage that tags documents that contain personal data."""

import json
from typing import ClassVar

import polars as pl
from pydantic import model_validator

from reshelve.errors import ErrorCode
from reshelve.options.base import NonEmptyStr, StringList
from reshelve.pii import registry
from reshelve.pii.scan_task import FindingAggregator
from reshelve.stage import FINDING, ROW, Context, Rule
from reshelve.table import Table, fields
from reshelve_stages.pii_base import UNCHECKED_REASON, PiiDetectionStage, get_timeout_reason

FLAG, STATUS, REASON, KINDS = "hasPii", "piiStatus", "piiReason", "piiKinds"


class Pii(Rule, PiiDetectionStage):
    """Adds hasPii, piiStatus (found, clean or unchecked), piiReason, piiKinds and the counts.

    The action applies to unchecked documents too.
    """

    #: Detect only these kinds, overriding `countries`. If empty, detect only `patterns`.
    kinds: StringList | None = None
    #: Also detect the names of people, places and organisations, with `model`.
    names: bool = False
    #: Kinds that are counted, but do not set hasPii.
    count_only: StringList = list(registry.IMPERSONAL_KINDS)
    #: The field that stores the map of counts.
    field: NonEmptyStr = "pii"
    #: Instead of the map, add a field for each kind, such as `pii.phonenumber`.
    split: bool = False
    #: The prefix of those fields' names.
    prefix: str = "pii"

    flag: ClassVar[str | None] = FLAG
    is_blocking_filter: ClassVar[bool] = True
    finding_code: ClassVar[str] = ErrorCode.PII_NOT_CLEAN

    @model_validator(mode="after")
    def _validate_options(self) -> Pii:
        if not self._get_personal_kinds():
            raise ValueError("no selected kind can set hasPii; set kinds or patterns")
        return self

    def _get_kinds(self) -> list[str]:
        explicit_kinds = [registry.resolve_kind(kind, "kinds") for kind in self.kinds or ()]
        return [
            *(self._get_default_kinds() if self.kinds is None else explicit_kinds),
            *(registry.NAMED_ENTITY_CODES if self.names else ()),
        ]

    def _get_personal_kinds(self) -> list[str]:
        """Return the scanned kinds that set hasPii: those not in `count_only`."""
        all_kinds = self.scanner.all_kinds
        count_only_kinds = [
            registry.resolve_kind(kind, "count_only", all_kinds) for kind in self.count_only
        ]
        return [kind for kind in all_kinds if kind not in count_only_kinds]

    def needs(self, schema: pl.Schema) -> list[str]:
        return [*super().needs(schema), *(name for name in (STATUS, REASON) if name in schema)]

    def decide(self, documents: Table, context: Context) -> Table:
        kinds = self.scanner.all_kinds
        count_columns = {kind: f"_count{index}" for index, kind in enumerate(kinds)}
        result_schema = dict.fromkeys(count_columns.values(), pl.UInt32())
        results = self._scan_texts(
            documents, FindingAggregator(self.scanner), result_schema, context
        )
        kind = pl.col("kind")
        count_expressions = {
            f"{count_columns[kind_name]}+": (kind == kind_name).sum() for kind_name in kinds
        }
        field_counts = (
            frame.group_by(ROW).agg(**count_expressions, _timeout_reason=get_timeout_reason(kind))
            for frame in self._scan_fields(documents, context)
        )
        # A scan of fields only must keep the reason that an earlier stage left the text unchecked.
        keeps_previous_reason = (
            REASON in documents.schema and not self._get_scan_targets(documents.schema)[0]
        )
        results = (
            documents.with_columns(
                _before=pl.col(REASON) if keeps_previous_reason else pl.lit(None, pl.String)
            )
            .select([ROW, "_before"])
            .join(results, [ROW])
            .join(Table.of(field_counts, context.scratch), [ROW])
            .with_columns(
                pl.coalesce(UNCHECKED_REASON, "_timeout_reason", "_before").alias(UNCHECKED_REASON),
                *(
                    pl.sum_horizontal(count_column, f"{count_column}+")
                    .replace(0, None)
                    .alias(count_column)
                    for count_column in count_columns.values()
                ),
            )
        )
        output_columns = self._build_status_columns(count_columns) | self._build_count_columns(
            count_columns
        )
        if unchecked_count := results.count(pl.col(UNCHECKED_REASON).is_not_null()):
            message_prefix = "documents not checked for personal data"
            context.warn(
                f"{message_prefix}: {unchecked_count:,}; see their piiReason", message_prefix
            )
        return results.with_columns(**output_columns).select([ROW, "content_hash", *output_columns])

    def _build_status_columns(self, count_columns: dict[str, str]) -> dict[str, pl.Expr]:
        """Return the flag, status, reason, kinds and finding, from each kind's count column."""
        detected_kinds = (
            pl.when(pl.col(count_columns[kind]) > 0).then(pl.lit(kind))
            for kind in self._get_personal_kinds()
        )
        joined_kinds = pl.concat_str(detected_kinds, separator="\0", ignore_nulls=True)
        has_pii, is_complete = joined_kinds != "", pl.col(UNCHECKED_REASON).is_null()
        status = pl.when(has_pii).then(pl.lit("found")).otherwise(pl.lit("clean"))
        pii_finding = pl.when(has_pii).then(
            "the document contains personal data: " + joined_kinds.str.replace_all("\0", ", ")
        )
        return {
            FLAG: pl.when(has_pii | is_complete).then(has_pii),
            STATUS: pl.when(is_complete).then(status).otherwise(pl.lit("unchecked")),
            REASON: pl.col(UNCHECKED_REASON),
            KINDS: pl.when(has_pii).then(joined_kinds.str.split("\0")),
            FINDING: pii_finding.otherwise(
                "the document could not be checked for personal data: " + pl.col(UNCHECKED_REASON)
            ),
        }

    def _build_count_columns(self, count_columns: dict[str, str]) -> dict[str, pl.Expr]:
        """Return the counts as one JSON field or, with `split`, as one field per kind."""
        if self.split:
            prefix = self.prefix.strip() or "pii"
            field_prefix = prefix if prefix.endswith((".", ":", "_")) else prefix + "."
            return {
                fields.get_column_name(field_prefix + kind.lower().replace(" ", "")): pl.col(
                    column
                ).cast(pl.Int64)
                for kind, column in count_columns.items()
            }
        entries = (
            json.dumps(kind, ensure_ascii=False) + ": " + pl.col(count_column).cast(pl.String)
            for kind, count_column in count_columns.items()
        )
        json_members = pl.concat_str(entries, separator=", ", ignore_nulls=True)
        column = fields.validate_new_field(self.field, (FLAG, STATUS, REASON, KINDS), "pii")
        return {
            column: pl.when((json_members != "") | pl.col(UNCHECKED_REASON).is_null()).then(
                "{" + json_members + "}"
            )
        }
