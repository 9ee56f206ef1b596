"""The stage that renames documents whose paths collide."""

from collections.abc import Callable
from typing import Literal

import polars as pl

from reshelve.errors import Refused
from reshelve.expressions import Expression, ExpressionOption, conversion
from reshelve.paths.unique_names import fold_names
from reshelve.runtime.context import ERROR
from reshelve.schema import (
    FAILURE,
    IS_VERSION,
)
from reshelve.stage import ROW, Context, Scope, WholeSetStage
from reshelve.table import Table
from reshelve.table.spill import SpillStore

_PATTERN_VARIABLES = pl.Schema({"counter": pl.Int64, "stem": pl.String, "suffix": pl.String})
_COLLISION_KEY = ["_folder", "_key"]
_MAX_ATTEMPTS = 24


class RenameDuplicates(WholeSetStage):
    """Renames each document whose directory and name, ignoring case, equal another's.

    The first by source path keeps the name, and numbers stay the same in later runs.
    """

    #: An expression. It has `counter`, from 1, and the name as `stem` and `suffix` (".pdf").
    pattern: ExpressionOption = Expression("'#{stem} (#{counter})#{suffix}'")
    #: Compare within this run, also with what this job has delivered, or with what any job has.
    scope: Literal["run", "job", "enterprise"] = "run"

    def _compile_pattern(
        self, schema: pl.Schema, context: Context
    ) -> tuple[Scope, dict[str, pl.Expr]]:
        scope = Scope(pl.Schema({**schema, **_PATTERN_VARIABLES}), context)
        return scope, {
            "_new": conversion.convert_for_column(
                scope, "name", self.pattern.compile_value(scope, "pattern")
            )
        }

    def needs(self, schema: pl.Schema) -> list[str]:
        scope, expressions = self._compile_pattern(schema, Context())
        if "counter" not in scope.get_input_columns(expressions):
            raise Refused("pattern: must contain #{counter}, to generate distinct names")
        return [
            "id",
            "kind",
            "source_path",
            "path",
            "name",
            *(scope.get_input_columns(expressions) - set(_PATTERN_VARIABLES)),
        ]

    def decide(self, documents: Table, context: Context) -> Table:
        scope, expressions = self._compile_pattern(documents.schema, context)
        state_key = self.model_dump_json(include={"name", "pattern", "scope"})
        if any(mapping.target == "cm:name" for mapping in context.mappings):
            context.warn("rename_duplicates ignores the mapping to cm:name; use override_name")
        keyed_documents = _add_collision_keys(documents.filter(~IS_VERSION))
        previous_state = context.load_state(state_key)
        keyed_documents = (
            keyed_documents.with_nulls({"counter": pl.Int64()})
            if previous_state is None
            else keyed_documents.join(previous_state, ["id", *_COLLISION_KEY])
        )
        deliveries = (
            None if self.scope == "run" else context.find_deliveries(self.scope, ["path", "name"])
        )
        reserved_names = keyed_documents.filter(pl.lit(False), _COLLISION_KEY)
        if deliveries is not None:
            deliveries = _add_collision_keys(
                deliveries.anti_join(documents, ["id"]).filter(~IS_VERSION)
            )
            candidates = deliveries.with_membership_flag(
                "_is_candidate", keyed_documents, ["_folder"]
            ).filter(pl.col("_is_candidate"))
            reserved_names = context.filter_verified_deliveries(candidates).select(_COLLISION_KEY)

        def apply_pattern(rows: pl.DataFrame) -> pl.DataFrame:
            renamed_rows = scope.apply(Table.of([rows], SpillStore()), expressions).with_nulls(
                {ERROR: FAILURE}
            )
            return renamed_rows.collect()

        # Process only the directories that have collisions, or had them in the previous run.
        directory_hash = pl.col("_folder").hash(1).alias("_directory_hash")
        hashed_documents = keyed_documents.with_columns(directory_hash)
        collisions = hashed_documents.select(["_directory_hash", "_key"]).filter_duplicate_keys(
            pl.col("_key").hash(2) + pl.col("_directory_hash")
        )
        collisions = collisions.append(reserved_names.with_columns(directory_hash))
        collisions = collisions.append(
            hashed_documents.filter(pl.col("counter") > 0, ["_directory_hash"])
        )
        candidates = keyed_documents
        if collisions.height < keyed_documents.height:
            candidates = hashed_documents.with_membership_flag(
                "_is_candidate", collisions, ["_directory_hash"]
            ).filter(pl.col("_is_candidate"), keyed_documents.schema)
        renamed_documents = candidates.across(
            ["_folder"],
            lambda partition, reserved_partition: _rename_collisions(
                partition, reserved_partition, apply_pattern
            ),
            reserved_names,
        )
        counters = keyed_documents.select([ROW, "id", *_COLLISION_KEY]).join(
            renamed_documents.select([ROW, "counter"]), [ROW]
        )
        context.save_state(
            state_key, counters.with_columns(pl.col("counter").fill_null(0)).drop(ROW)
        )
        return documents.select([ROW, "name"]).update_from(
            renamed_documents.select({ROW: ROW, "name": "_new", ERROR: ERROR}), [ROW]
        )


def _add_collision_keys(table: Table) -> Table:
    """Add the case-folded directory and name of each row, as `_COLLISION_KEY`."""

    def compute_keys(frame: pl.DataFrame) -> pl.DataFrame:
        run_ids = frame["path"].rle_id()
        directories = fold_names(frame["path"].filter(run_ids.is_first_distinct()))
        return pl.DataFrame({"_folder": directories[run_ids], "_key": fold_names(frame["name"])})

    return table.update(compute_keys, ["path", "name"])


def _rename_collisions(
    partition: pl.DataFrame,
    reserved_names: pl.DataFrame,
    apply_pattern: Callable[[pl.DataFrame], pl.DataFrame],
) -> pl.DataFrame:
    """Return the rows of `partition` that need a new name, avoiding `reserved_names`.

    On input, `counter` is each row's number in the previous run.
    """
    key_hashes = pl.concat([partition.select(_COLLISION_KEY), reserved_names]).hash_rows()
    counter = pl.col("counter")
    collisions = partition.filter(
        key_hashes.is_duplicated()[: partition.height] | (counter > 0).fill_null(False)
    )
    collisions = collisions.join(
        reserved_names.unique().with_columns(_is_reserved=True), on=_COLLISION_KEY, how="left"
    )
    collisions = collisions.with_columns(_group=pl.struct(_COLLISION_KEY).rank("dense")).sort(
        "_group", "source_path", "id"
    )
    is_new = counter.is_null()
    last_counter = pl.coalesce(
        counter.max().over("_group"), pl.col("_is_reserved").cast(pl.Int64) - 1, -1
    )
    name = pl.col("name")
    suffix = name.str.extract(r"(?s).\.[^.]+$", 0).str.slice(1).fill_null("")
    pending_rows = (
        collisions.with_columns(
            counter=counter.fill_null(last_counter + is_new.cum_sum().over("_group")),
            _fixed=~is_new,
        )
        .filter(counter > 0)
        .with_columns(suffix=suffix)
        .with_columns(stem=name.str.head(name.str.len_chars() - pl.col("suffix").str.len_chars()))
    )
    used_hashes, results = key_hashes, []
    for attempt in range(_MAX_ATTEMPTS):
        renamed_rows = apply_pattern(pending_rows)
        new_hashes = renamed_rows.select(
            "_folder", _key=fold_names(renamed_rows["_new"])
        ).hash_rows()
        is_available = new_hashes.is_first_distinct() & ~new_hashes.is_in(used_hashes.implode())
        # The engine's namer resolves any collision that the pattern cannot.
        is_resolved = (
            is_available
            | renamed_rows["_fixed"]
            | renamed_rows[ERROR].is_not_null()
            | (attempt == _MAX_ATTEMPTS - 1)
        )
        results.append(renamed_rows.filter(is_resolved).select(ROW, "counter", "_new", ERROR))
        used_hashes = pl.concat([used_hashes, new_hashes.filter(is_resolved)])
        pending_rows = pending_rows.filter(~is_resolved)
        if pending_rows.is_empty():
            break
        pending_rows = pending_rows.with_columns(
            counter + pl.len().over("_group") * 2 ** max(attempt - 4, 0)
        )
    return pl.concat(results)
