"""Preparing an output for a run."""

from reshelve.engine.state.ledger_lookup import find_jobs_sharing_output
from reshelve.engine.state.run_state import RunContext


def recover_output(context: RunContext) -> None:
    """Reconcile the ledger and delete staging files after an interrupted run."""
    output = context.output
    storage, save = output.storage(), not context.dry_run
    context.ledger.recover_entries(
        storage, output.location(), output.layout.sidecar_suffix, save=save
    )
    if save:
        storage.discard(context.staging_directory)


def warn_shared_output(context: RunContext) -> None:
    """In a job's first run, warn about each other job that has written to the same output."""
    if context.previous_run is None:
        for other_job in find_jobs_sharing_output(context.store, context.state):
            context.warn(
                f'the job "{other_job.name}" from {", ".join(other_job.source)} has written '
                "to this output too; the current job is separate, and replaces and prunes "
                "only its own files"
            )
