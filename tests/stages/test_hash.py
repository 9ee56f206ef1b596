import hashlib

import pytest

from fixtures.faults import build_faulty_job, count_fault_calls
from fixtures.support import get_column_by_path, hash_bytes

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("algorithm", "field_name"), [("MD5", "md5"), ("SHA-1", "sha1"), ("sha256", "sha256")]
)
def test_digest_field_is_added_and_content_hash_is_sha256(share, algorithm, field_name):
    files = {"empty": b"", "large": b"0123456789" * 100_000}
    run = share.put(files).tag({"type": "hash", "algorithm": algorithm})
    assert get_column_by_path(run, field_name) == {
        path: hashlib.new(field_name, data).hexdigest() for path, data in files.items()
    }
    assert get_column_by_path(run, "content_hash") == {
        path: hash_bytes(data) for path, data in files.items()
    }


def test_successes_are_cached_and_errors_are_not(share):
    share.put({"good": "1", "bad": "2"})
    first = build_faulty_job(
        share, "source", "read", "bad", "EACCES", {"type": "hash"}, output=False
    ).run()
    assert get_column_by_path(first) == {"good": "scanned", "bad": "failed"}
    assert get_column_by_path(first, "stage")["bad"] == "hash"
    second = build_faulty_job(
        share, "source", "read", "", "wait", {"type": "hash"}, output=False
    ).run()
    assert second.ok
    assert count_fault_calls(share) == 1
