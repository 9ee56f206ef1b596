import os

import polars as pl
import pytest

import reshelve
from fixtures.support import get_column_by_path, hash_bytes, run_cli, stat_tree
from reshelve.stage import DocumentStage, Reader
from reshelve_stages import Hash, Trivial

pytestmark = pytest.mark.quick

JOB = """name = "café"

[source]
type = "filesystem"
path = "share"

[[stage]]
type = "trivial"
below = "2 B"
action = "skip"

[output]
type = "bfs"
path = "out"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_job_file_accepts_editor_encodings_and_line_endings(share, encoding, line_end):
    (share.folder / "j.toml").write_bytes(JOB.replace("\n", line_end).encode(encoding))
    run = reshelve.Job.load(share.put({"a": "1", "b": "22"}).folder / "j.toml").run()
    assert (run.record.job, set(share.delivered())) == ("café", {"b"})


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ('"share"', '"shar"', "shar does not exist; check the path"),
        ('"share"', '"share/a"', "is not a directory"),
        ('"share"', '"ftp://127.0.0.1/share"', "unsupported URL scheme"),
        ('"share"', '"C:\\Users\\x"', "single quotes"),
        ('"share"', '"C:\\temp"', "single quotes"),
        ('"share"', "“share”", "straight quotes"),
        ('"share"', "7", "path = 7: should be a path"),
        ('"out"', '"share/out"', "is inside the source"),
        ('"out"', '"."', "contains the source"),
        ('"out"', '"alias/out"', "is inside the source"),
        ('"out"', '"j.toml/out"', "is not a directory"),
        ('"out"', '"history/out"', "is inside the history"),
        ("below", "belwo", 'stage 1 (trivial): unknown key "belwo"; did you mean "below"?'),
        ("[output]", "[outpt]", 'did you mean "output"?'),
        ("[source]", "[[source]]", "write its keys under [source]"),
        ('"trivial"', '"trivia"', 'did you mean "trivial"?'),
        ('type = "bfs"', "", 'output: the key "type" is missing'),
        ('"skip"', '"drop"', "should be 'audit', 'skip', 'fail' or 'fail_job'"),
        ('"2 B"', "[2]", "below = [2]: should be a number of bytes"),
    ],
)
def test_invalid_job_is_refused_with_cause_and_writes_nothing(share, old, new, expected_message):
    share.put({"a": "1"})
    (share.folder / "alias").symlink_to(share.source)
    (share.folder / "j.toml").write_text(JOB.replace(old, new))
    before = stat_tree(share.folder)
    with pytest.raises(reshelve.Refused) as error_info:
        reshelve.Job.load(share.folder / "j.toml").run()
    assert expected_message in str(error_info.value)
    assert stat_tree(share.folder) == before


def test_all_validation_errors_are_reported(share):
    tables = """
        [[stage]]
        type = "duplicates"
        compare = "ownr"
        [[stage]]
        type = "obsolete"
        feild = "created"
        [[mapping]]
        source = "size"
    """
    result = run_cli(
        "run", share.job_file(tables, output='path = "share/out"', top="max_errors = -1")
    )
    assert (result.status, result.out) == (2, "")
    assert len(result.err.splitlines()) == 6
    assert 'job.toml: stage 1 (duplicates): no field "ownr"; did you mean "owner"?' in result.err


def test_misencoded_or_missing_job_file_is_reported(share):
    (share.folder / "j.toml").write_bytes(JOB.encode("cp1252"))
    assert "line 1 is not UTF-8" in run_cli("run", share.folder / "j.toml").err
    assert (
        "none.toml: cannot read the file: no such file"
        in run_cli("run", share.folder / "none.toml").err
    )


def test_unwritable_output_or_history_is_refused(share):
    read_only_directory = share.put({"a": "1"}).folder / "locked"
    read_only_directory.mkdir(0o555)
    for extra_arguments in (
        [read_only_directory / "out"],
        [share.out, "--history", read_only_directory / "history"],
    ):
        result = run_cli("migrate", share.source, *extra_arguments, unprivileged=True)
        assert (result.status, str(read_only_directory) in result.err) == (2, True)
    assert not share.out.exists()


def test_job_accepts_paths_and_stage_objects(share, monkeypatch):
    monkeypatch.chdir(share.put({"a": "1", "b": "2", "c": "3"}).folder)
    stages = [Trivial(below=9, action="skip", when=pl.col("name") == name) for name in "ab"]
    job = reshelve.Job("share", "out", stages=[*stages, Hash(name="digest")])
    os.chdir("/")
    run = job.run()
    assert get_column_by_path(run, "stage") == {"a": "trivial", "b": "trivial 2", "c": None}
    assert {path for path, digest in get_column_by_path(run, "sha256").items() if digest} == {"c"}
    assert "1 written, 2 skipped" in repr(run)


def test_document_stage_can_be_piped_on_frame(share):
    frame = reshelve.scan(share.put({"a": "1"}).source).pipe(Hash(algorithm="md5"))
    assert frame["md5"].to_list() == ["c4ca4238a0b923820dcc509a6f75849b"]


def test_mapped_content_hash_is_written_to_sidecar(share):
    share.put({"a": "1"}).run(mappings=[{"source": "content_hash", "target": "ex:hash"}])
    assert share.sidecar("a")["ex:hash"] == hash_bytes(b"1")


def test_repeated_stage_type_merges_flags(share):
    run = share.put({"a": "", "b.tmp": "1", "c": "1"}).tag(
        Trivial(below=1), Trivial(extensions="tmp")
    )
    assert get_column_by_path(run, "isTrivial") == {"a": True, "b.tmp": True, "c": False}
    assert get_column_by_path(run, "ignoreSizeBelow")["a"] == 1


def test_mappings_invalid_for_alfresco_warn_or_are_refused(share):
    run = share.put({"a": "1"}).run(mappings=[{"source": "size", "target": "length"}])
    assert 'Alfresco has no property "length", and will drop' in run.warnings[0]
    with pytest.raises(reshelve.Refused, match="does not return a date"):
        share.job(mappings=[{"source": "size", "target": "cm:modified"}])


def test_invalid_plugin_result_fails_only_its_document(share):
    def read_page_count(storage, location, expected_stat):
        if location.endswith("exit"):
            raise SystemExit(1)
        return {"none": None, "text": ("n/a",), "good": (7,)}[location.rpartition("/")[2]]

    class PageCountStage(DocumentStage):
        def reader(self, schema):
            return Reader("pages", {"pages": pl.Int64()}, read_page_count)

    run = share.put(dict.fromkeys(["exit", "none", "text", "good"], "x")).tag(PageCountStage())
    assert (get_column_by_path(run, "pages")["good"], run.count("failed")) == (7, 3)


def test_path_expands_leading_environment_variable(share, monkeypatch):
    monkeypatch.setenv("ROOT", str(share.folder))
    assert share.job(output={"path": "${ROOT}/new"}).output.location() == f"{share.folder}/new/"
    with pytest.raises(reshelve.Refused, match="UNSET is not set"):
        share.job(output={"path": "${UNSET}/new"})
