"""Creating redacted copies, and reading them through the storage interface.

A copy is created and verified before planning, and cached in the spill directory if there is free
space. An uncached copy is recreated at write time, and must have the verified hash.
"""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from reshelve.content import ExtractionOptions
from reshelve.errors import DocumentError, ErrorCode
from reshelve.execution.resource_limits import ResourceLimits
from reshelve.redaction import RedactionError, RedactionState, term_lists
from reshelve.storage import Storage
from reshelve.storage.local import LocalStorage
from reshelve.storage.spelling import location_of

#: Separates the copy's hash, the term list's path, whether the document has its own terms, and the
#: original's location.
COPY_SEPARATOR = "\0\0"
_MIN_FREE_BYTES = 5_000_000_000


@dataclass(frozen=True)
class Redactor:
    """Returns the reason for withholding a document, or both hashes, counts by code, and notes."""

    settings: ExtractionOptions
    limits: ResourceLimits
    cache_copies: bool

    def __call__(
        self,
        storage: Storage,
        location: str,
        expect: Sequence[int] | None,
        terms_path: str,
        has_own_terms: bool,
    ) -> tuple[Any, ...]:
        data = b"".join(storage.read(location, expect))
        try:
            redacted_data, state = self.create_copy(data, location, terms_path, has_own_terms)
        except RedactionError as error:
            return str(error), None, None, None, None
        original_hash, redacted_hash = (
            hashlib.sha256(content).hexdigest() for content in (data, redacted_data)
        )
        spill_directory = self.limits.directory
        if (
            self.cache_copies
            and original_hash != redacted_hash
            and shutil.disk_usage(spill_directory).free > _MIN_FREE_BYTES
        ):
            with tempfile.NamedTemporaryFile(dir=spill_directory, delete=False) as cache_file:
                cache_file.write(redacted_data)
            os.replace(cache_file.name, os.path.join(spill_directory, redacted_hash))
        notes = [
            f"{note}: {note_count}"
            for note, note_count in sorted(state.notes.items())
            if note_count
        ]
        return (
            None,
            original_hash,
            redacted_hash,
            json.dumps(state.counts, sort_keys=True),
            "; ".join(notes) or None,
        )

    def create_copy(
        self, data: bytes, location: str, terms_path: str, has_own_terms: bool
    ) -> tuple[bytes, RedactionState]:
        from reshelve.redaction.document import redact_document

        with self.limits.enforce(location, len(data)):
            return redact_document(
                data,
                term_lists.load_matcher(terms_path),
                self.settings,
                allow_clean_unsupported=not has_own_terms,
            )


@dataclass(frozen=True)
class RedactedCopyStorage:
    """The subset of `Storage` through which the writer reads redacted copies."""

    source: Storage
    redactor: Redactor

    def read(
        self, location: str, expect: Sequence[int] | None = None, limit: int | None = None
    ) -> Iterator[bytes]:
        if COPY_SEPARATOR not in location:
            yield from self.source.read(location, expect, limit)
            return
        digest, terms_path, has_own_terms, original = location.split(COPY_SEPARATOR, 3)
        cache_location = location_of(self.redactor.limits.directory) + digest
        if limit == 0 or LocalStorage().stamp(cache_location):
            # Check that the original is unchanged.
            yield from self.source.read(original, expect, 0)
            yield from LocalStorage().read(cache_location, None, limit) if limit != 0 else ()
            return
        data = b"".join(self.source.read(original, expect))
        redacted_data, _ = self.redactor.create_copy(
            data, original, terms_path, has_own_terms == "true"
        )
        if hashlib.sha256(redacted_data).hexdigest() != digest:
            raise DocumentError(
                "the redacted copy differs from the verified one; run the job with --full",
                ErrorCode.SOURCE_CHANGED,
            )
        yield redacted_data[:limit]
