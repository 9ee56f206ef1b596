"""The JSON record of each run."""

from dataclasses import asdict, dataclass, field
from pathlib import PurePath
from typing import Any, Literal

from reshelve.errors import ErrorCode, Refused
from reshelve.history import atomic_files
from reshelve.history.store import Store

OUTCOMES = ("written", "unchanged", "planned", "scanned", "skipped", "failed", "pending")
RunStatus = Literal["running", "complete", "stopped", "interrupted"]
Counts = dict[str, int]


@dataclass
class RunRecord:
    #: Sorts by the time at which the run started.
    run_id: str
    job: str
    job_key: str
    source: list[str]
    output: str | None
    dry_run: bool
    version: str
    started: str
    finished: str | None = None
    status: RunStatus = "running"
    #: The reason that the run did not complete.
    message: str | None = None
    reason_code: str | None = None
    warnings: list[str] = field(default_factory=list)
    #: IDs of the runs that wrote the job's other outputs.
    beside: list[str] = field(default_factory=list)
    #: The options of each PII scan, which reports use for masking.
    masks: list[dict[str, Any]] = field(default_factory=list)

    #: Counts of files, folders, sub-files, other items and bytes: in total, and by outcome.
    found: Counts = field(default_factory=dict)
    outcomes: dict[str, Counts] = field(default_factory=dict)
    left_out: int = 0
    #: File and byte counts for each flag, such as isDuplicate.
    flags: dict[str, Counts] = field(default_factory=dict)
    changes: Counts = field(default_factory=dict)
    #: Duration of each step.
    seconds: dict[str, float] = field(default_factory=dict)

    #: The layers that store the run's rows; see `snapshots`.
    layers: list[str] = field(default_factory=list)
    stored_rows: int = 0
    fields: list[str] = field(default_factory=list)
    clock: dict[str, str] = field(default_factory=dict)
    #: Whether the rows are a plan, to be read together with the run's progress files.
    provisional: bool = False


def save_record(store: Store, record: RunRecord) -> None:
    atomic_files.write_json(store.get_run_directory(record.run_id) / "run.json", asdict(record))


def load_record(store: Store, run_id: str) -> RunRecord | None:
    """Return the record of `run_id`, or None. A running run with no lock is "interrupted"."""
    path = store.get_run_directory(run_id) / "run.json"
    data = atomic_files.read_json(path)
    if data and data["status"] == "running" and not store.is_locked(run_id):
        # Read again: the run may have finished between the first read and the lock check.
        data = atomic_files.read_json(path)
        if data["status"] == "running":
            data |= {"status": "interrupted", "message": "the process was killed"}
            data["reason_code"] = ErrorCode.KILLED.value
    if data and data["message"]:
        data.setdefault("reason_code", ErrorCode.UNSPECIFIED.value)
    return data and RunRecord(**data)


def list_run_ids(store: Store) -> list[str]:
    return sorted(directory.name for directory in store.directory.glob("runs/*"))


def list_runs(store: Store) -> list[RunRecord]:
    """Return all run records, oldest first."""
    return [record for run_id in list_run_ids(store) if (record := load_record(store, run_id))]


def find_latest_run(store: Store, *, require_output: bool = False) -> RunRecord | None:
    """Return the latest run, or None. `require_output` excludes scans and dry runs."""
    for run_id in reversed(list_run_ids(store)):
        record = load_record(store, run_id)
        if record and (not require_output or (record.output and not record.dry_run)):
            return record
    return None


def find_run(store: Store, name: str, *, require_output: bool = False) -> RunRecord:
    """Return the run whose ID starts with `name`, or else the latest run of the job `name`."""
    matching_ids = [run_id for run_id in list_run_ids(store) if run_id.startswith(name)]
    if len(matching_ids) == 1 and (record := load_record(store, matching_ids[0])):
        return record
    for record in reversed(list_runs(store)):
        if record.job in (name, PurePath(name).stem) and (
            not require_output or (record.output and not record.dry_run)
        ):
            return record
    message = f"{len(matching_ids)} runs start with" if matching_ids else "no run or job is named"
    raise Refused(f'{message} "{name}"; `reshelve runs` lists them')
