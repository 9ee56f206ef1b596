"""Stages that run a user's script for each document."""

import itertools
import os
import tempfile
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from typing import Annotated, ClassVar, Self

import polars as pl
from pydantic import Field, PrivateAttr, model_validator

from reshelve.errors import ErrorCode, Refused
from reshelve.options import LocalPath
from reshelve.options.base import Size, StringList
from reshelve.options.text_file import read_text
from reshelve.schema import TIME
from reshelve.stage import ROW, Action, Context, Rule, WholeSetStage
from reshelve.table import Table, fields, text_columns
from reshelve_stages.scripts import document_api, literals, serialization
from reshelve_stages.scripts.document_api import ERROR_KEY, FIXED_COLUMNS, Program, ScriptError
from reshelve_stages.scripts.serialization import REPLY_SCHEMA, STRING_LIST
from reshelve_stages.scripts.task import Batch, Engine, format_failure_reason, run_batch
from reshelve_stages.scripts.watchdog import read_crash_report

_LIST_WRITE_OPERATIONS = ("append", "replaceAll")
_MAX_SCRIPT_BYTES = 10_000_000
#: Batches are larger than for file copies: a script is faster, and each task starts an engine.
_BATCH_SIZE_FACTOR = 5


class _ScriptStage(Rule, WholeSetStage):
    #: The script itself.
    script: str | None = None
    #: A file that holds the script.
    file: LocalPath | None = None
    #: Fields that the script adds under computed names. Each holds a list.
    fields: StringList = []
    #: The timeout for one document, in seconds.
    timeout: Annotated[float, Field(gt=0, le=10**6)] = 5
    #: The memory limit for one document.
    memory: Annotated[Size, Field(ge=4_000_000)] = 256_000_000
    #: What happens to a document that the script rejects.
    action: Action = "skip"

    _source: str = PrivateAttr("")
    _time_dependent_fields: tuple[str, ...] = PrivateAttr(())

    finding_code: ClassVar[str] = ErrorCode.SCRIPT_REJECTED

    @abstractmethod
    def _get_engine_class(self) -> type[Engine]: ...

    @property
    def time_dependent_fields(self) -> tuple[str, ...]:  # type: ignore[override]
        """The new fields that contained only the run's id or time in the last call of `decide`."""
        return self._time_dependent_fields

    @model_validator(mode="after")
    def _validate_script(self) -> Self:
        if (self.script is None) == (self.file is None):
            raise ValueError("set either script or file")
        try:
            source = read_text(self.file, _MAX_SCRIPT_BYTES) if self.file else self.script or ""
            if not source.strip() or "\0" in source:
                raise Refused(
                    "the script contains a NUL character"
                    if source.strip()
                    else "the script is empty"
                )
            # Remove a `#!` line: it is valid only at offset 0, where the engines insert a prefix.
            self._source = (
                source[len(source.partition("\n")[0]) :] if source[:2] == "#!" else source
            )
            if errors := self._get_engine_class().find_static_errors(self._source):
                raise Refused(*errors)
        except Refused as error:
            raise error.with_origin(self.file.name if self.file else "script") from None
        return self

    def needs(self, schema: pl.Schema) -> list[str]:
        return [
            *FIXED_COLUMNS,
            *(
                column
                for column in fields.get_field_columns(schema).values()
                if serialization.is_serializable(schema[column])
            ),
        ]

    def decide(self, documents: Table, context: Context) -> Table:
        code, input_schema = self._get_engine_class().strip_comments(self._source), documents.schema
        _require_mapped_fields(code, input_schema, context)
        declared_columns = self._find_declared_columns(code, input_schema)
        documents = documents.with_nulls(declared_columns)
        if widened_columns := [
            name for name, dtype in declared_columns.items() if documents.schema[name] != dtype
        ]:
            documents = documents.with_columns(
                *(
                    serialization.to_string_list(name, input_schema[name])
                    for name in widened_columns
                )
            )
        program, columns = self._build_program(code, documents.schema, context)
        with tempfile.TemporaryDirectory(dir=context.spill_directory) as report_directory:
            replies = self._iter_replies(documents, program, columns, report_directory, context)
            reply_table = Table.of(
                itertools.chain([REPLY_SCHEMA.to_frame()], replies), context.scratch
            )
        # A new field that contains only the run's id or time must not mark a document as changed.
        run_values = [
            context.run_label,
            pl.select(fields.cast_to_text(pl.lit(context.now), TIME)).item(),
        ]
        other_replies = reply_table.filter(~pl.col("value").is_in(run_values), ["key"])
        varying_columns = {
            columns.get(key)
            for frame in other_replies.iter_frames()
            for key in frame["key"].unique()
        }
        self._time_dependent_fields = tuple(
            name
            for name in declared_columns
            if name not in input_schema and name not in varying_columns
        )
        return serialization.apply_replies(
            documents, reply_table, columns, list(declared_columns), context
        )

    def _find_declared_columns(self, code: str, schema: pl.Schema) -> dict[str, pl.DataType]:
        """Return the columns that `code` adds or widens to lists, determined statically."""
        column_by_field, declared_columns = (
            fields.get_field_columns(schema),
            dict[str, pl.DataType](),
        )
        list_fields = [
            *map(fields.unwrap_field_name, self.fields),
            *literals.find_field_names(code, _LIST_WRITE_OPERATIONS),
        ]
        for name in (*list_fields, *literals.find_field_names(code, ["replace"])):
            matches = [
                column for field, column in column_by_field.items() if field.lower() == name.lower()
            ]
            column = column_by_field.setdefault(
                name, matches[0] if len(matches) == 1 else fields.get_column_name(name)
            )
            dtype = schema.get(column)
            if dtype == text_columns.TEXT:
                raise Refused(
                    f'"{name}" {document_api.ERROR_MESSAGES["readOnly"]}; use another field'
                )
            if dtype in (None, pl.Null) or (name in list_fields and not isinstance(dtype, pl.List)):
                declared_columns.setdefault(
                    column, STRING_LIST if name in list_fields else pl.String()
                )
        return declared_columns

    def _build_program(
        self, code: str, schema: pl.Schema, context: Context
    ) -> tuple[Program, dict[str, str]]:
        """Return the `Program`, and the column for each key of a document's JSON."""
        content_column = context.text_column or "content"
        if content_column not in schema and literals.has_method_call(code, "getContent"):
            raise Refused("getContent has no text to read; add an earlier extract_text stage")
        columns, script_fields = {column: column for column in FIXED_COLUMNS}, []
        for index, (name, column) in enumerate(sorted(fields.get_field_columns(schema).items())):
            columns[key := f"f{index}"], dtype = column, schema[column]
            is_inline_text = (
                context.texts_inline and column == content_column and dtype == pl.String
            )
            if dtype == text_columns.TEXT or is_inline_text:
                script_fields.append(document_api.Field(name, key, "text"))
            else:
                script_fields.append(
                    document_api.Field(name, key, "many" if dtype == pl.List else "one")
                )
        program = Program(
            self._source,
            tuple(script_fields),
            content_column.removeprefix("field."),
            context.job_name,
            context.run_label,
            pl.Series([context.now]).dt.epoch("ms").item(),
            self.timeout,
            self.memory,
        )
        return program, columns

    def _iter_replies(
        self,
        documents: Table,
        program: Program,
        columns: dict[str, str],
        report_directory: str,
        context: Context,
    ) -> Iterator[pl.DataFrame]:
        """Run `program` on `documents` in worker processes, and yield frames of `REPLY_SCHEMA`.

        A document that crashes its worker fails, and the rest of its batch is retried.
        """
        if not documents.height:
            return
        batches = (
            batch
            for frame in documents.iter_frames()
            for text_slice in text_columns.slice_by_text_size(frame)
            for batch in text_slice.iter_slices(context.sizes.task_files * _BATCH_SIZE_FACTOR)
        )
        retry_queue: deque[pl.DataFrame] = deque()
        crash_rows: list[tuple[int, str, str]] = []
        task_ids = itertools.count()

        def get_next_task() -> tuple[Batch, tuple[pl.DataFrame, str]] | None:
            batch = retry_queue.popleft() if retry_queue else next(batches, None)
            if batch is None:
                return None
            report_path = os.path.join(report_directory, str(next(task_ids)))
            return Batch(
                self._get_engine_class(),
                program,
                *serialization.serialize_batch(batch, program, columns),
                report_path,
            ), (
                batch,
                report_path,
            )

        def handle_crash(task: tuple[pl.DataFrame, str]) -> None:
            batch, (index, timed_out) = task[0], read_crash_report(task[1])
            reason = (
                format_failure_reason(ScriptError("time"), program)
                if timed_out
                else "the script crashed the worker process"
            )
            crash_rows.append((batch[ROW][index], ERROR_KEY, reason))
            retry_queue.extend(
                remainder for remainder in (batch[:index], batch[index + 1 :]) if remainder.height
            )

        results = context.workers.run(
            run_batch, get_next_task, needs_process=True, on_crash=handle_crash
        )
        with context.progress.track_step(
            self.name or type(self).__name__.lower(), documents.height
        ) as step:
            for (batch, _), (indexes, keys, values) in results:
                step.advance(batch.height)
                yield pl.DataFrame(
                    {ROW: batch[ROW].gather(indexes), "key": keys, "value": values}, REPLY_SCHEMA
                )
        yield pl.DataFrame(crash_rows, REPLY_SCHEMA, orient="row")


class Javascript(_ScriptStage):
    """Runs JavaScript with each document as `rd`. Setting `result` to false skips the document."""

    def _get_engine_class(self) -> type[Engine]:
        from reshelve_stages.scripts.javascript import JavascriptEngine

        return JavascriptEngine


class Lua(_ScriptStage):
    """Calls a Lua script's `handler` with each document. Returning false skips the document."""

    def _get_engine_class(self) -> type[Engine]:
        from reshelve_stages.scripts.lua import LuaEngine

        return LuaEngine


def _require_mapped_fields(code: str, schema: pl.Schema, context: Context) -> None:
    """Look up each calculated mapping target that `code` reads.

    A failed lookup makes the engine evaluate that mapping before this stage.
    """
    written_fields = {
        name.lower()
        for name in literals.find_field_names(code, ["replace", *_LIST_WRITE_OPERATIONS])
    }
    calculated_fields = {
        mapping.target.lower() for mapping in context.mappings if mapping.expression is not None
    }
    for name in literals.find_field_names(code, ["first", "all", "has", "count"]):
        if name.lower() in calculated_fields - written_fields:
            fields.resolve_field(f"field.{name}", schema)
