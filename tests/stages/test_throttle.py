import time
from itertools import pairwise

import pytest

import reshelve
from fixtures.support import TINY_LIMITS, build_zip_bytes, get_column_by_path
from reshelve.storage.local import LocalStorage
from reshelve_connectors.filesystem.source import Filesystem


def test_pause_spaces_writes_regardless_of_worker_count(share, monkeypatch):
    share.put({f"{n}.txt": "x" for n in range(4)}).put({"quick.log": "x"})
    pause = {"type": "pause", "seconds": 0.2, "when": "endsWith('#{name}', '.txt')"}
    assert share.run(pause, workers=4, sizes=TINY_LIMITS).ok
    write_times = sorted(path.stat().st_ctime for path in share.out.glob("*.txt"))
    assert len(write_times) == 4
    assert min(current - previous for previous, current in pairwise(write_times)) >= 0.19
    monkeypatch.setattr(time, "sleep", None)
    assert share.run(pause).ok
    assert share.put({"new.txt": "x"}).run(pause, dry_run=True).ok


class SlowStorage(LocalStorage):
    def read(self, location, expect=None, limit=None):
        time.sleep(5 if location.endswith("slow") else 0)
        return super().read(location, expect, limit)


class SlowSource(Filesystem):
    def storage(self):
        return SlowStorage()


def test_buffer_fails_slow_or_oversized_documents_and_leaves_no_files(share):
    (buffer_directory := share.folder / "buffer").mkdir()
    files = {
        "slow": "x",
        "large": "x" * 1001,
        "a.zip": build_zip_bytes({"in": "words"}),
        "b": "y" * 1000,
    }
    buffer = {"type": "buffer", "timeout": 1, "folder": buffer_directory, "space": 2000}
    job = reshelve.Job(SlowSource(path=share.put(files).source), share.out, stages=[buffer])
    reasons = get_column_by_path(job.run(history=share.history, workers=2), "reason")
    assert reasons.pop("slow") == "cannot buffer the file within 1 s; increase timeout"
    assert reasons.pop("large").startswith("the size exceeds the per-worker buffer capacity")
    assert (set(reasons.values()), list(buffer_directory.iterdir())) == ({None}, [])


@pytest.mark.parametrize("order", [1, -1])
def test_buffer_works_with_subfiles_and_workers(share, order):
    share.put({"a.zip": build_zip_bytes({"in": "words"})})
    assert share.run(*[{"type": "buffer"}, {"type": "subfiles"}][::order], sizes=TINY_LIMITS).ok
    assert share.delivered()["a.zip_files/in"] == b"words"
