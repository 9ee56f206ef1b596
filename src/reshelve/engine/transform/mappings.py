"""Applies a job's mappings.

Mappings are evaluated after the last stage. If a stage reads a mapping's target, that mapping is
evaluated just before the stage, which may then change the value.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import polars as pl

from reshelve.engine.transform.apply_stage import evaluate_columns
from reshelve.errors import Failure, Refused
from reshelve.expressions.mapping import Mapping
from reshelve.expressions.scope import Scope
from reshelve.runtime.context import ERROR, Context
from reshelve.schema import (
    FAILURE,
    IS_UNDECIDED,
    TIME,
    build_failure,
    get_code,
    get_message,
    is_document,
    set_failure,
)
from reshelve.table import Table
from reshelve.table.fields import (
    UnknownFieldError,
    cast_to_text,
    get_column_name,
    get_formatted_flag_column,
    get_original_value_column,
    resolve_field,
    to_comparison_key,
)

_MAPPING_ERRORS = "_mapping_errors"
_TARGET_BY_KIND = {"type": "type", "aspect": "aspects"}


@dataclass
class Mapper:
    #: None represents a mapping that failed validation.
    mappings: Sequence[Mapping | None]
    context: Context

    def run_with_mapped_fields[Result](
        self, table: Table, operation: Callable[[Table], Result], call_stack: tuple[int, ...] = ()
    ) -> Result:
        """Call `operation` on `table`, first evaluating any mapping whose target it reads."""
        while True:
            try:
                return operation(table)
            except UnknownFieldError as error:
                required_mappings = {
                    index: candidate
                    for index, candidate in enumerate(self.mappings)
                    if candidate
                    and candidate.kind == "field"
                    and candidate.target.lower() == error.field.lower()
                }
                if not required_mappings or any(
                    required_index in call_stack or f"_raw{required_index}" in table.schema
                    for required_index in required_mappings
                ):
                    raise
                table = self._evaluate_mapping_early(table, required_mappings, call_stack)

    def _evaluate_mapping_early(
        self, table: Table, required_mappings: dict[int, Mapping], call_stack: tuple[int, ...]
    ) -> Table:
        """Set the target of `required_mappings` to the first non-null of their values."""
        first_index = min(required_mappings)
        if (
            len(
                {
                    (
                        candidate.target,
                        candidate.type,
                        candidate.multiple,
                        candidate.separator,
                        candidate.format,
                    )
                    for candidate in required_mappings.values()
                }
            )
            > 1
        ):
            raise Refused(
                f'the mappings to "{required_mappings[first_index].target}" differ in type; '
                "use the same type"
            )
        for index in required_mappings:
            table = self._evaluate_raw_value(table, index, call_stack)
        raw_columns = [f"_raw{index}" for index in required_mappings]
        has_one_type = len({table.schema[raw_column] for raw_column in raw_columns}) == 1
        value = pl.coalesce(
            raw_column
            if has_one_type
            else to_comparison_key(pl.col(raw_column), table.schema[raw_column])
            for raw_column in raw_columns
        )
        evaluated_flags = (pl.lit(True).alias(f"_evaluated{index}") for index in required_mappings)
        return _apply_mapping_errors(
            table.with_columns(value.alias(self._get_target_column(first_index)), *evaluated_flags)
        )

    def _get_target_column(self, index: int) -> str:
        mapping = self.mappings[index]
        assert mapping is not None
        return get_column_name(mapping.target)

    def _evaluate_raw_value(
        self, table: Table, index: int, call_stack: tuple[int, ...] = ()
    ) -> Table:
        """Evaluate the mapping `index` into the column `_raw{index}`, without type conversion."""
        mapping, raw_column = self.mappings[index], f"_raw{index}"
        assert mapping is not None
        build_value = (
            mapping.compile_raw_value if mapping.kind == "field" else mapping.compile_applicability
        )
        try:
            table = self.run_with_mapped_fields(
                table,
                lambda current: self._set_column(current, raw_column, build_value),
                (*call_stack, index),
            )
        except Refused as refusal:
            raise refusal.with_origin(f"mapping {index + 1}") from None
        is_only_mapping = (
            sum(
                candidate is not None and candidate.target == mapping.target
                for candidate in self.mappings
            )
            == 1
        )
        if raw_column in self.context.time_dependent_columns and is_only_mapping:
            self.context.time_dependent_columns.add(self._get_target_column(index))
        return table

    def _set_column(
        self, table: Table, column: str, build_value: Callable[[Scope], pl.Expr]
    ) -> Table:
        """Set `column`, accumulating errors so that one run reports all of a document's errors."""
        table = evaluate_columns(
            table.drop(column),
            IS_UNDECIDED & is_document(table.schema),
            lambda scope: {column: build_value(scope)},
            "mapping",
            self.context,
        )
        if ERROR in table.schema and table.count(pl.col(ERROR).is_not_null()):
            failures = pl.col(_MAPPING_ERRORS), pl.col(ERROR)
            joined_messages = pl.concat_str(
                map(get_message, failures), separator="; ", ignore_nulls=True
            )
            merged_failure = build_failure(
                get_code(pl.coalesce(failures)),
                pl.when(joined_messages != "").then(joined_messages),
            )
            table = table.with_nulls({_MAPPING_ERRORS: FAILURE}).with_columns(
                merged_failure.alias(_MAPPING_ERRORS)
            )
        return table.drop(ERROR)

    def apply_mappings(self, table: Table) -> tuple[Table, dict[str, str]]:
        """Return `table` with every mapping applied, and the column of each target."""
        errors: list[Failure] = []
        results: dict[str, list[tuple[Mapping, str]]] = {}
        for index, mapping in enumerate(self.mappings):
            if mapping is None:
                continue
            candidates = results.setdefault(_TARGET_BY_KIND.get(mapping.kind, mapping.target), [])
            try:
                if any(
                    candidate.kind == mapping.kind == "field" and candidate.when is None
                    for candidate, _ in candidates
                ):
                    raise Refused(
                        f'mapping {index + 1}: "{mapping.target}" is mapped twice; remove one'
                    )
                if f"_evaluated{index}" in table.schema and any(
                    candidate.kind == "field" for candidate, _ in candidates
                ):
                    continue
                table = self._evaluate_final_value(table, index, mapping)
                candidates.append((mapping, f"_raw{index}"))
            except Refused as refusal:
                errors += refusal.errors
        if errors:
            raise Refused(*dict.fromkeys(errors))
        targets = {target: get_column_name(target) for target in results}
        merged_values = {
            targets[target_name]: _merge_results(target_name, candidates, table.schema)
            for target_name, candidates in results.items()
        }
        if get_original_value_column("cm:name") in table.schema:
            # A stage that changes this source property renames the document.
            field = to_comparison_key(pl.col("cm:name"), table.schema["cm:name"])
            renamed = pl.when(field.ne_missing(pl.col(get_original_value_column("cm:name")))).then(
                field
            )
            table = table.with_columns(name=pl.coalesce(renamed, "name"))
        if name := targets.pop("cm:name", None):
            # Target naming determines the final name, which must be valid and unique.
            mapped_name = merged_values.pop(name).cast(pl.String)
            merged_values["name"] = pl.when(mapped_name != "").then(mapped_name).otherwise("name")
        replaced_columns = (targets[key] for key in targets.keys() & self.context.source_properties)
        table = table.select(
            {column_name: column_name for column_name in table.schema}
            | {
                get_original_value_column(column_name): column_name
                for column_name in replaced_columns
            }
        )
        table = _apply_mapping_errors(
            table.with_columns(**merged_values) if merged_values else table
        )
        return table.drop(
            *(
                column_name
                for column_name in table.schema
                if column_name.startswith(("_raw", "_evaluated"))
            )
        ), targets

    def _evaluate_final_value(self, table: Table, index: int, mapping: Mapping) -> Table:
        """Set `_raw{index}` to the value of `mapping`, converted to its type."""
        raw_column, column = f"_raw{index}", self._get_target_column(index)
        if f"_evaluated{index}" in table.schema:
            table = table.select(
                {**{column_name: column_name for column_name in table.schema}, raw_column: column}
            )
        else:
            table = self._evaluate_raw_value(table, index)
            if mapping.kind != "field":
                return table
            column = resolve_field(mapping.source, table.schema) if mapping.source else ""
        formatted_flag = get_formatted_flag_column(column)

        def convert_value(scope: Scope) -> pl.Expr:
            if formatted_flag not in scope.schema or not mapping.is_date:
                return mapping.convert_column(scope, "_value")
            # Dates that a stage has converted to a custom format keep that format.
            with scope.restrict_rows(pl.col(formatted_flag).is_null()):
                dtype = pl.List(TIME) if mapping.multiple else TIME
                default_text = cast_to_text(
                    mapping.convert_column(scope, "_value").cast(dtype), dtype
                )
            return pl.when(pl.col(formatted_flag)).then("_value").otherwise(default_text)

        table = table.select(
            {**{column_name: column_name for column_name in table.schema}, "_value": raw_column}
        )
        try:
            return self._set_column(table, raw_column, convert_value).drop("_value")
        except Refused as refusal:
            raise refusal.with_origin(f"mapping {index + 1}") from None


def _merge_results(
    target: str, candidates: list[tuple[Mapping, str]], schema: pl.Schema
) -> pl.Expr:
    """Return the first non-null value of `candidates`, or for aspects their union."""
    values = [
        pl.col(raw_column)
        if candidate.kind == "field"
        else pl.when(raw_column).then(pl.lit(candidate.target))
        for candidate, raw_column in candidates
    ]
    if target != "aspects":
        if (
            len(
                {
                    schema[raw_column] if candidate.kind == "field" else pl.String
                    for candidate, raw_column in candidates
                }
            )
            > 1
        ):
            raise Refused(f'the mappings to "{target}" return different types; use the same type')
        return pl.coalesce(values)
    lists = (
        (
            value
            if isinstance(schema[raw_column], pl.List)
            else value.cast(pl.String).str.split(",")
        ).fill_null([])
        for value, (_, raw_column) in zip(values, candidates, strict=True)
    )
    aspects = pl.concat_list(lists).list.eval(pl.element().str.strip_chars())
    aspects = aspects.list.filter(pl.element() != "").list.unique(maintain_order=True)
    return pl.when(aspects.list.len() > 0).then(aspects)


def _apply_mapping_errors(table: Table) -> Table:
    if _MAPPING_ERRORS not in table.schema:
        return table
    return table.with_columns(*set_failure("mapping", pl.col(_MAPPING_ERRORS))).drop(
        _MAPPING_ERRORS
    )
