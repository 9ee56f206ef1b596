import re
from xml.etree import ElementTree

import polars as pl
import pytest

import reshelve
from fixtures.support import (
    SKIP_DUPLICATES,
    build_assign_stage,
    build_zip_bytes,
    get_column_by_path,
    read_file_tree,
    run_cli,
)
from reshelve.table import text_columns

EXTRACT_TEXT = {"type": "extract_text"}


@pytest.fixture(params=["idx", "xml"])
def kind(request):
    return request.param


def read_record(path):
    """Return the fields of the record file at `path`, each as a list of values."""
    record_fields = {}
    if path.suffix == ".xml":
        (document,) = ElementTree.parse(path).getroot()
        pairs = [(element.tag, element.text or "") for element in document]
    else:
        commands = re.findall(r"(?ms)^#(DRE\w+) ?\n?(.*?)\n?(?=^#DRE|\Z)", path.read_text())
        assert [name for name, _ in commands].count("DREENDDOC") == 1
        pairs = [
            re.fullmatch(r'(.*?)="(.*)"', v).groups() if n == "DREFIELD" else (n, v)
            for n, v in commands
        ]
    for name, value in pairs:
        record_fields.setdefault(name, []).append(value)
    return record_fields


def test_record_has_text_fields_and_parent_references(share, kind):
    share.put({"d/a.zip": build_zip_bytes({"n.txt": "inner words"})}, date=(2020, 1, 2))
    stages = (
        {"type": "subfiles", "write": False},
        EXTRACT_TEXT,
        build_assign_stage(**{"ex:tags": pl.lit(["x", "y"])}),
    )
    run = share.run(*stages, output={"type": kind, "database": "Finance"})
    assert set(read_file_tree(share.out)) == {f"d/a.zip.{kind}", f"d/a.zip_files/n.txt.{kind}"}
    assert get_column_by_path(run, "target") == {"d/a.zip": f"d/a.zip.{kind}"}
    outer, inner = (read_record(share.out / name) for name in sorted(read_file_tree(share.out)))
    assert outer["DREREFERENCE"] == inner["DREPARENTREFERENCE"] == inner["DREROOTPARENTREFERENCE"]
    assert (outer["DRECHILDCOUNT"], outer["DREDATE"], outer["DREDBNAME"]) == (
        ["1"],
        ["2020/01/02"],
        ["Finance"],
    )
    assert (inner["DRECONTENT"][0].strip(), inner["DRETITLE"]) == ("inner words", ["n.txt"])
    assert (inner["ex_tags"], inner["FileSize"]) == (["x", "y"], ["11"])


def test_record_syntax_in_text_is_escaped(share, kind):
    special_text = 'a\n#DREENDDOC\r#DREREFERENCE x\n #dreField y="1"\n</DRECONTENT>]]> & \x0b🎉 end'
    share.put({"#DREENDDOC\n<a>": special_text})
    fields = build_assign_stage(**{"1 <bad name>": special_text + "\0", "DREREFERENCE": "other"})
    share.run(EXTRACT_TEXT, fields, output={"type": kind})
    (record,) = map(read_record, share.out.iterdir())
    assert len(record["DREREFERENCE"]) == 1
    for name in ("DRECONTENT", "_1__bad_name_"):
        assert re.sub(r"[\s\0]", "", record[name][0]) == re.sub(r"\s", "", special_text)


def test_job_writes_index_outputs_and_binary_output(share):
    share.put({"a": "same", "b": "same"})
    stages = '[[stage]]\ntype = "duplicates"\naction = "skip"\nscope = "enterprise"\n'
    stages += '[[stage]]\ntype = "extract_text"\n'
    outputs = "".join(
        f'[[output]]\ntype = "{kind}"\npath = "{kind}"\n' for kind in ("idx", "bfs", "xml")
    )
    (job := share.folder / "job.toml").write_text(
        f'[source]\ntype = "filesystem"\npath = "share"\n{stages}{outputs}'
    )
    for outcome in ("written", "unchanged"):
        summary = run_cli("run", job, "--json").json
        assert [run["outcomes"][outcome]["files"] for run in (summary, *summary["beside"])] == [
            1,
            1,
            1,
        ]
    assert share.sql("SELECT target FROM latest WHERE name = 'a'") == [("a",)]
    assert share.verify().counts["record"] == {"intact": 2}
    (share.folder / "idx/a.idx").unlink()
    assert share.verify().problems["path"].to_list() == [str(share.folder / "idx/a.idx")]


def test_overlapping_output_directories_are_refused(share):
    outputs = [{"type": "bfs", "path": share.out}, {"type": "idx", "path": share.out / "index"}]
    with pytest.raises(reshelve.Refused, match="another output"):
        reshelve.Job(share.source, outputs, stages=[SKIP_DUPLICATES])


@pytest.mark.parametrize("text_stages", [[], [EXTRACT_TEXT]])
def test_redaction_terms_are_never_written_as_content(share, kind, text_stages):
    terms = {"type": "redaction_terms", "codes": "EMAIL", "terms": ["Bluebird"]}
    run = share.put({"a": "plain words"}).run(terms, *text_stages, output={"type": kind})
    assert "Bluebird" not in (share.out / f"a.{kind}").read_text()
    (content,) = read_record(share.out / f"a.{kind}")["DRECONTENT"]
    assert content.strip() == ("plain words" if text_stages else "")
    assert any("no stage extracts text" in warning for warning in run.warnings) == (not text_stages)


@pytest.mark.parametrize("target", ["DRETITLE", "Body"])
def test_mapped_text_is_written_as_text(share, kind, target):
    mappings = [{"source": "content", "target": target}]
    share.put({"a": "plain words"}).run(EXTRACT_TEXT, mappings=mappings, output={"type": kind})
    assert [text.strip() for text in read_record(share.out / f"a.{kind}")[target]] == [
        "plain words"
    ]


def test_length_limit_applies_to_fields_but_not_content(share, kind, monkeypatch):
    monkeypatch.setattr(text_columns, "MAX_TEXT_BYTES", 20)
    share.put({"long": "many words " * 5, "short": "few words"})
    mappings = [{"source": "content", "target": "Body"}]
    run = share.run(EXTRACT_TEXT, mappings=mappings, output={"type": kind})
    assert get_column_by_path(run) == {"long": "failed", "short": "written"}
    assert get_column_by_path(run, "reason")["long"].startswith("Body exceeds")
    assert share.run(EXTRACT_TEXT, output={"type": kind}).ok


def test_mapping_overrides_built_in_value(share, kind):
    targets = ("DreTitle", "DRECONTENT", "FileName")
    mappings = [{"source": "tags", "target": target} for target in targets]
    share.put({"a": "1"}).run(
        build_assign_stage(tags=pl.lit(["x", "y"])), mappings=mappings, output={"type": kind}
    )
    record = read_record(share.out / f"a.{kind}")
    assert [record[name] for name in ("DRETITLE", "DRECONTENT", "FileName")] == [
        ["x y"],
        ["x y"],
        ["x", "y"],
    ]
