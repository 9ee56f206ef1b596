"""Batched outputs, as directories and as zip archives."""

import shutil
import signal
import subprocess
import time
import zipfile

import pytest

import reshelve
from fixtures.support import (
    BFS,
    PMONKS,
    SKIP_DUPLICATES,
    SUFFIX,
    TINY_LIMITS,
    build_cli_command,
    build_sidecar_xml,
    get_column_by_path,
    read_file_tree,
    require_program,
)
from reshelve.storage.zip import ZipStorage

FILES = {"a/1": "1", "a/2": "2", "a/b/3": "3", "c/4": "4", "5": "5", "empty": None}


@pytest.fixture(params=[False, True], ids=["directories", "zips"])
def batch_options(request):
    return {"batch_size": 2, "zip": request.param}


def read_unpacked_files(directory):
    """Return the files in `directory` by path, with each zip replaced by its members."""
    files = read_file_tree(directory)
    for name in [name for name in files if name.endswith(".zip")]:
        with zipfile.ZipFile(directory / name) as archive:
            members = (entry for entry in archive.infolist() if not entry.is_dir())
            files |= {f"{name[:-4]}/{entry.filename}": archive.read(entry) for entry in members}
        del files[name]
    return files


def read_document_texts(directory):
    return {
        name: data.decode()
        for name, data in read_unpacked_files(directory).items()
        if SUFFIX not in name
    }


def test_each_batch_includes_its_parent_directories(share, batch_options):
    plan = share.put(FILES).run(output=batch_options, dry_run=True)
    run = share.run(output=batch_options, sizes=TINY_LIMITS)
    assert get_column_by_path(plan, "target", None) == get_column_by_path(run, "target", None)
    assert read_document_texts(share.out) == {
        "batch-00001/5": "5",
        "batch-00002/a/1": "1",
        "batch-00002/a/2": "2",
        "batch-00003/a/b/3": "3",
        "batch-00003/c/4": "4",
    }
    assert {f"batch-0000{n}{SUFFIX}" for n in ("1/empty", "2/a", "3/a")} <= read_unpacked_files(
        share.out
    ).keys()
    assert len(list(share.out.iterdir())) == 3
    assert share.verify(source=True).ok
    assert reshelve.check(share.out).problems.rows() == []
    assert set(share.run(output=batch_options).record.outcomes) == {"unchanged"}


def test_batches_round_trip_to_a_single_tree(share, batch_options):
    share.put(
        {
            **FILES,
            "a/1.v1": "0",
            "a" + SUFFIX: build_sidecar_xml(cm_name=".a"),
            "m" + SUFFIX: build_sidecar_xml(),
        }
    )
    share.put(
        {"a" + SUFFIX + ".v1": build_sidecar_xml(cm_title="old"), "batch-00001.zip": "a document"}
    )
    unbatched_output, round_trip_output = share.folder / "whole", share.folder / "back"
    share.run(source=BFS, output={**PMONKS, "path": unbatched_output})
    share.run(source=BFS, output={**PMONKS, **batch_options})
    assert share.run(
        source={**BFS, "path": share.out},
        output={**PMONKS, "path": round_trip_output},
        sizes=TINY_LIMITS,
    ).ok
    assert read_file_tree(round_trip_output) == read_file_tree(unbatched_output)
    assert share.verify(source=True).ok
    assert share.run(
        source={**BFS, "path": unbatched_output}, output={**PMONKS, "path": share.folder / "x"}
    ).ok
    assert read_file_tree(share.folder / "x") == read_file_tree(unbatched_output)


def test_delta_updates_existing_batches_and_adds_new_documents_to_new_ones(share, batch_options):
    share.put(FILES).run(output=batch_options)
    initial_texts, initial_files = read_document_texts(share.out), read_file_tree(share.out)
    (share.source / "a/2").unlink()
    run = share.put({"a/1": "edited", "a/0": "new", "a/B": "clash"}).run(output=batch_options)
    assert read_document_texts(share.out) == initial_texts | {
        "batch-00002/a/1": "edited",
        "batch-00004/a/0": "new",
        "batch-00004/a/B (2)": "clash",
    }
    assert all(
        read_file_tree(share.out)[n] == data for n, data in initial_files.items() if "00001" in n
    )
    assert run.record.changes == {"added": 2, "changed": 1, "removed": 1}
    shutil.rmtree(share.source / "c")
    (share.source / "a/b/3").unlink()
    share.put({"a/b": None}).run(output=batch_options, prune=True)
    assert sorted(read_document_texts(share.out).values()) == ["5", "clash", "edited", "new"]
    assert not [name for name in read_unpacked_files(share.out) if "00003" in name]
    assert share.verify(source=True).problems.rows() == []


def test_missing_batch_fails_verification_and_is_rewritten(share, batch_options):
    share.put(FILES).run(output=batch_options)
    expected_files = read_unpacked_files(share.out)
    batch_path = share.out / ("batch-00002.zip" if batch_options["zip"] else "batch-00002")
    batch_path.unlink() if batch_options["zip"] else shutil.rmtree(batch_path)
    assert set(share.verify().problems["status"]) == {"missing"}
    assert share.run(output=batch_options).ok
    assert read_unpacked_files(share.out) == expected_files


def test_consumed_output_batches_contain_only_changes(share, batch_options):
    consumed = {**batch_options, "consumed": True}
    share.put(FILES).run(output=consumed)
    shutil.rmtree(share.out / "run-0001")
    share.put({"a/b/3": "edited", "c/6": "6"}).run(output=consumed)
    assert read_document_texts(share.out) == {
        "run-0002/batch-00003/a/b/3": "edited",
        "run-0002/batch-00004/c/6": "6",
    }
    assert "run-0002/batch-00003/a" + SUFFIX in read_unpacked_files(share.out)
    assert share.verify().ok
    assert set(share.run(output=consumed).record.outcomes) == {"unchanged"}


def test_killed_run_leaves_only_complete_zips_and_resumes(share, batch_options):
    share.put({f"{n % 7}/{n}": str(n) * 50 for n in range(6000)})
    options = f"batch_size = 100\nzip = {str(batch_options['zip']).lower()}"
    with subprocess.Popen(
        build_cli_command("run", share.job_file(output=f'path = "out"\n{options}'))
    ) as process:
        while process.poll() is None and not list(share.out.glob("batch-*")):
            time.sleep(0.002)
        process.send_signal(signal.SIGKILL)
    for path in share.out.glob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None
            assert sum(name[-1].isdigit() for name in archive.namelist()) == 100
    assert reshelve.Job.load(share.folder / "job.toml").run().ok
    assert share.verify().ok
    share.run(output={**batch_options, "batch_size": 100, "path": share.folder / "unbroken"})
    assert read_unpacked_files(share.out) == read_unpacked_files(share.folder / "unbroken")


def test_foreign_or_corrupt_zip_is_not_modified(share):
    zip_options = {"batch_size": 2, "zip": True}
    share.put({"a": "1", "b": "2", "c": "3", "d": "4", "e": "1"}).out.mkdir()
    with zipfile.ZipFile(share.out / "batch-00001.zip", "w") as archive:
        archive.writestr("theirs", "x")
    (share.out / "batch-00002.zip").write_text("not a zip")
    before = read_file_tree(share.out)
    run = share.run(SKIP_DUPLICATES, output=zip_options)
    assert get_column_by_path(run) == {**dict.fromkeys("abcd", "failed"), "e": "written"}
    assert before.items() < read_file_tree(share.out).items()


def test_verify_detects_modified_zip_member_and_manifest_matches_unpacked_zips(share):
    share.put({"a": "content", "b": "2"}).run(output={"batch_size": 9, "zip": True})
    path = share.out / "batch-00001.zip"
    assert share.verify(manifest=share.folder / "sums").ok
    shutil.unpack_archive(path, share.folder / "batch-00001")
    subprocess.run([require_program("sha256sum"), "-c", "sums"], cwd=share.folder, check=True)
    path.write_bytes(path.read_bytes().replace(b"content", b"CONTENT", 1))
    assert share.verify().problems.select("status", "path").rows() == [
        ("changed", "batch-00001.zip/a")
    ]


def test_zip_has_the_mode_of_its_most_restrictive_member(share):
    share.put({"a": "1", "b": "2", "c": "3"})
    zip_options = {"batch_size": 2, "zip": True}
    share.run(output=zip_options)
    (share.source / "b").chmod(0o600)
    share.run(output=zip_options)
    assert [path.stat().st_mode & 0o777 for path in sorted(share.out.iterdir())] == [0o600, 0o644]


def test_zip64_is_used_for_large_members_and_offsets(share, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1000)
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 3)
    share.put({"a": "x" * 5000, "b": "y"}).run(output={"batch_size": 9, "zip": True})
    path = share.out / "batch-00001.zip"
    assert b"PK\x06\x06" in path.read_bytes()
    assert b"".join(ZipStorage(".*zip").read(f"{path}/a")) == b"x" * 5000
    jar_listing = subprocess.run(
        [require_program("jar"), "tf", path], capture_output=True, check=True
    )
    assert len(jar_listing.stdout.splitlines()) == 4


def test_incompatible_layout_options_are_refused(share):
    with pytest.raises(reshelve.Refused, match="zip requires batch_size"):
        share.job(output={"zip": True})
    share.put(FILES).run()
    for output_options in (
        {"batch_size": 2},
        {"profile": "3sixty", "format": "properties"},
        {"profile": "windows"},
    ):
        with pytest.raises(reshelve.Refused, match="choose a new output directory"):
            share.run(output=output_options)
    assert share.run(output=PMONKS).ok
