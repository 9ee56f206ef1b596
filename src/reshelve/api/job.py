"""`Job`: a source, stages, mappings and optional outputs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reshelve.connector import Output, Source
from reshelve.engine import validation
from reshelve.engine.run import run_job
from reshelve.engine.state.run_state import JobSpec, Settings
from reshelve.errors import ErrorCode, Failure, Refused
from reshelve.expressions.mapping import Mapping
from reshelve.history.store import Store
from reshelve.jobfile import reader
from reshelve.options.base import use_base_directory
from reshelve.query.run import Run
from reshelve.runtime.context import BatchLimits
from reshelve.stage import Stage

PathLike = str | os.PathLike[str]
Spec = dict[str, Any]


@dataclass(init=False)
class Job:
    """Each component is an object or a job file table. `source` and `output` also accept a path."""

    name: str
    source: Source
    stages: list[Stage]
    mappings: list[Mapping]
    output: Output | None
    #: Additional outputs. Each is written by a separate run, just before the main run.
    beside: list[Output]
    max_errors: int | None

    def __init__(
        self,
        source: Source | Spec | PathLike | list[PathLike],
        output: Output | Spec | PathLike | Sequence[Output | Spec] | None = None,
        *,
        stages: Sequence[Stage | Spec] = (),
        mappings: Sequence[Mapping | Spec] = (),
        name: str = "job",
        max_errors: int | None = None,
    ) -> None:
        if not isinstance(source, Source | dict):
            source = {"type": "filesystem", "path": source}
        if isinstance(output, str | os.PathLike):
            output = {"type": "bfs", "path": output}
        tables = {"name": name, "source": source, "stage": stages, "mapping": mappings}
        self._load_tables({**tables, "output": output, "max_errors": max_errors})

    def _load_tables(self, tables: Spec) -> None:
        self.name, self.max_errors, self.source, self.stages, self.mappings, outputs = (
            reader.build_job_components(tables)
        )
        outputs.sort(key=lambda output: output.layout.records_only)
        self.output, self.beside = next(iter(outputs), None), outputs[1:]

    @classmethod
    def load(cls, file: PathLike) -> Job:
        """Read a TOML job file. The job's name defaults to that of the file."""
        path, job = Path(file), cls.__new__(cls)
        try:
            with use_base_directory(path.absolute().parent):
                job._load_tables({"name": path.stem, **reader.read_job_file(path)})
        except Refused as error:
            raise error.with_origin(str(path)) from None
        return job

    def save(self, file: PathLike, *, overwrite: bool = False) -> None:
        """Write this job to `file` as TOML that `load` can read.

        Raises `Refused` for a value that is not serializable or is secret, such as a Polars
        expression or a password, and if `file` exists with different content and `overwrite` is
        false.
        """
        from reshelve.jobfile.writer import save_job_file

        outputs = [self.output, *self.beside] if self.output else []
        components = (self.name, self.max_errors, self.source, self.stages, self.mappings, outputs)
        save_job_file(reader.JobComponents(*components), Path(file), overwrite)

    @classmethod
    def run_chain(cls, files: Sequence[PathLike], **options: Any) -> Iterator[Run]:
        """Validate all job `files`, then run them in order, passing `options` to `run`."""
        jobs: list[Job | None] = []
        errors: list[Failure] = []
        for file in files:
            try:
                jobs.append(cls.load(file))
            except Refused as load_error:
                # A job's source may be an output that an earlier job has not written yet.
                output_locations = [job.output.location() for job in jobs if job and job.output]
                errors += (
                    error
                    for error in load_error.errors
                    if not _is_pending_output(error, output_locations)
                )
                jobs.append(None)
        if errors:
            raise Refused(*errors)
        job_names = [
            reader.read_job_file(Path(file)).get("name", Path(file).stem) for file in files
        ]
        for job, file in zip(jobs, files, strict=True):
            yield (job or cls.load(file)).run(chain=job_names, **options)

    def run(
        self,
        *,
        dry_run: bool = False,
        full: bool = False,
        retry_failed: bool = False,
        prune: bool = False,
        allow_vanished: bool = False,
        workers: int | None = None,
        history: PathLike | None = None,
        progress: bool = False,
        sizes: BatchLimits | None = None,
        chain: Sequence[str] = (),
        cluster: Any = None,
    ) -> Run:
        """Run the job. Raises `Refused` before any work, or `Stopped` if the run ends early.

        Failed documents raise nothing; check `Run.ok`. `chain` lists the names of the jobs that run
        in sequence, including this one; in a two-way sync, the earlier job wins conflicts.
        `cluster` is a Dask client or a scheduler address.
        """
        store = Store(history)
        outputs = [*self.beside, self.output] if self.output else []
        source_errors = validation.check_connector("source", self.source)
        errors: list[str | Failure] = []
        for output in (self.output, *outputs[:-1]):
            errors += validation.validate_locations(self.source, output, source_errors)
            errors += validation.validate_history_location(self.source, output, store.directory)
        if workers is not None and workers < 1:
            errors.append(f"workers = {workers}: should be at least 1")
        if workers is not None and cluster is not None:
            errors.append("--workers cannot be combined with --cluster; omit --workers")
        if full and retry_failed:
            errors.append("--full and --retry-failed are mutually exclusive; choose one")
        if prune and retry_failed:
            errors.append("--prune requires a full crawl; omit --retry-failed")
        if prune and (not outputs or any(output.consumed for output in outputs)):
            errors.append("--prune requires an output that is not consumed; omit --prune")
        if any(stage.syncs for stage in self.stages):
            is_single_filesystem_output = len(outputs) == 1 and outputs[0].layout.content_only
            if (
                not is_single_filesystem_output
                or outputs[0].consumed
                or len(self.source.locations()) > 1
            ):
                errors.append(
                    "two_way_sync requires one source directory and one filesystem output"
                )
            if prune:
                errors.append("two_way_sync does not propagate deletions; omit --prune")
        if errors:
            raise Refused(*dict.fromkeys(errors))
        settings = Settings(
            dry_run,
            full,
            retry_failed,
            prune,
            allow_vanished,
            workers,
            progress,
            sizes or BatchLimits(),
            chain,
            cluster,
        )
        specs = [self._build_spec(output, outputs) for output in outputs]
        return run_job(specs or [self._build_spec(None, [])], store, settings)

    def _build_spec(self, output: Output | None, outputs: Sequence[Output]) -> JobSpec:
        other_outputs = [other for other in outputs if other is not output]
        parts = (self.name, self.source, self.stages, self.mappings)
        return JobSpec(*parts, output, other_outputs, self.max_errors)


def _is_pending_output(error: Failure, output_locations: Sequence[str]) -> bool:
    """Return whether `error` is about a missing source directory in one of `output_locations`."""
    is_missing = error.code == ErrorCode.DIRECTORY_NOT_FOUND
    return is_missing and (error.location or "").startswith(tuple(output_locations))
