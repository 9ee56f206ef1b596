import polars as pl
import pytest

import reshelve
from fixtures.support import build_assign_stage, get_column_by_path, get_flagged_paths
from reshelve_stages import Trivial

pytestmark = pytest.mark.quick

FILES = {
    "empty.txt": 0,
    "small.TMP": 5,
    "mid.pdf": 1000,
    "big.exe": 2001,
    "a.tar.gz": 1500,
    "tmp": 50,
    "p.png": 9,
}


@pytest.fixture
def frame(share):
    return reshelve.scan(share.put({f"d.tmp/{n}": b"x" * size for n, size in FILES.items()}).source)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"below": 1}, {"empty.txt"}),
        ({"below": 5}, {"empty.txt"}),
        ({"above": "2 KB"}, {"big.exe"}),
        ({"above": "2 KiB"}, set()),
        ({"below": "6 bytes", "above": "1.5kb"}, {"empty.txt", "small.TMP", "big.exe"}),
        ({"extensions": "tmp, .EXE,*.tar.gz"}, {"small.TMP", "big.exe", "a.tar.gz"}),
        ({"extensions": ["tmp", "exe"], "below": 10}, {"small.TMP"}),
        ({"extensions": ["exe"], "below": 1, "match": "any"}, {"big.exe", "empty.txt"}),
        ({"doc_types": ["application/PDF", "image/*"]}, {"mid.pdf", "p.png"}),
        ({"names": ["TMP", "m?d.*"]}, {"tmp", "mid.pdf"}),
    ],
)
def test_filters_flag_matching_documents(frame, options, expected):
    tagged = frame.pipe(Trivial(**options))
    assert get_flagged_paths(tagged, "isTrivial") == {f"d.tmp/{name}" for name in expected}
    assert get_column_by_path(tagged, "isTrivial", "folder") == {"d.tmp": None}
    assert tagged.columns == frame.columns


def test_criteria_are_added_as_fields(frame):
    row = frame.pipe(Trivial(below=3, above="10 MB", extensions=["a", ".b"], doc_types="x/y")).row(
        1, named=True
    )
    assert (row["ignoreSizeBelow"], row["ignoreSizeAbove"]) == (3, 10_000_000)
    assert (row["ignoreExtensions"], row["ignoreDocTypes"]) == ("a,b", "x/y")


def test_object_type_takes_precedence_over_mime_type(share):
    stages = build_assign_stage(object_type="ex:memo"), Trivial(doc_types="ex:memo")
    assert get_flagged_paths(share.put({"a.pdf": "x"}).tag(*stages), "isTrivial") == {"a.pdf"}


def test_null_value_matches_no_filter():
    frame = pl.DataFrame({"name": ["a", "b"], "size": [None, 0]})
    tagged = frame.pipe(Trivial(below=1, action="skip"))
    assert tagged["outcome"].to_list() == [None, "skipped"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({}, "no filter is set"),
        ({"extensions": []}, "no filter is set"),
        ({"below": "1,5 MB"}, "should be a number of bytes"),
        ({"below": "ten"}, "should be a number of bytes"),
        ({"below": True}, "should be a number of bytes"),
        ({"below": 10, "above": 5}, "every size would match"),
    ],
)
def test_invalid_options_are_refused(options, expected_message):
    with pytest.raises(reshelve.Refused, match=expected_message):
        Trivial(**options)
