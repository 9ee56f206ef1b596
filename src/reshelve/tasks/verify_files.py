"""Comparing files with their hashes in the history."""

from collections.abc import Sequence
from dataclasses import dataclass

from reshelve.errors import DocumentError, format_error
from reshelve.storage import Storage
from reshelve.storage.retry import call_with_retry
from reshelve.tasks.read_content import compute_sha256


@dataclass(frozen=True)
class HashVerifier:
    """Hashes a delivered file, its sidecar and its source. Returns each one's problem, or None."""

    source: Storage

    def __call__(
        self,
        output: Storage,
        target: str,
        expect: Sequence[int] | None,
        content_hash: str | None,
        sidecar: str,
        sidecar_hash: str | None,
        source: str | None,
        source_hash: str | None,
    ) -> tuple[str | None, str | None, str | None]:
        return (
            content_hash and _find_problem(output, target, content_hash),
            sidecar_hash
            and _find_problem(output, target[: target.rfind("/") + 1] + sidecar, sidecar_hash),
            source and source_hash and _find_problem(self.source, source, source_hash),
        )


def _find_problem(storage: Storage, location: str, expected_hash: str) -> str | None:
    """Return None if `location` has `expected_hash`, or else "status" or "status:detail"."""
    try:
        return (
            None
            if call_with_retry(compute_sha256, storage, location) == expected_hash
            else "changed"
        )
    except FileNotFoundError, NotADirectoryError:
        return "missing"
    except DocumentError as error:
        return f"changed:{error}"
    except OSError as error:
        return f"unreadable:{format_error(error)}"
