import io
import struct
import zipfile
from collections import Counter

import pytest

from fixtures.support import build_zip_bytes
from reshelve.content import ExtractionOptions, Limits
from reshelve.redaction import RedactionError, RedactionState, document, zip_names, zips
from reshelve.redaction.terms import Term, TermMatcher

pytestmark = pytest.mark.quick

TERMS = TermMatcher(Term(text, "name") for text in ("Ann Lee", "Bo Park", "山田"))


def redact_bytes(data):
    return document.redact_document(data, TERMS, ExtractionOptions())[0]


def read_members(data, **options):
    with zipfile.ZipFile(io.BytesIO(data), **options) as archive:
        return [(info.filename, archive.read(info)) for info in archive.infolist()]


def build_single_member_zip(comment=b"", **attributes):
    info = zipfile.ZipInfo("a.txt", (2020, 1, 2, 3, 4, 6))
    for name, value in attributes.items():
        setattr(info, name, value)
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        info.comment = archive.comment = comment
        archive.writestr(info, "Nobody")
    return file.getvalue()


def test_zip_without_terms_is_returned_unchanged():
    for data in (
        build_zip_bytes({"a/": "", "a/é.txt": "Nobody"}),
        build_single_member_zip(b"Hello"),
    ):
        assert redact_bytes(data) is data


def test_nested_and_duplicate_members_are_redacted():
    data = build_zip_bytes(
        [("a", "by Ann Lee"), ("a", "to Bo Park"), ("b", build_zip_bytes({"c": "Ann Lee too"}))]
    )
    first, second, (_, inner) = read_members(copy := redact_bytes(data))
    assert (first, second) == (("a", b"by ***"), ("a", b"to ***"))
    assert read_members(inner) == [("c", b"*** too")]
    assert redact_bytes(data) == copy


def test_member_names_are_redacted_and_stay_unique():
    expected_names = {
        "Ann Lee/": "███/",
        "Ann Lee/x.txt": "███/x.txt",
        "Bo Park/x.txt": "███ (2)/x.txt",
        "ann_lee.txt": "███ (2).txt",
        "███.txt": "███.txt",
    }
    copy = redact_bytes(build_zip_bytes(dict.fromkeys(expected_names, "")))
    assert [name for name, _ in read_members(copy)] == list(expected_names.values())


def test_name_in_unknown_code_page_is_redacted_in_that_code_page():
    data = build_zip_bytes({"12345678.txt": "Nobody"}).replace(
        b"12345678", "山田契約".encode("cp932")
    )
    assert read_members(redact_bytes(data), metadata_encoding="cp932") == [
        ("###契約.txt", b"Nobody")
    ]


def test_comments_are_redacted_and_timestamps_and_permissions_preserved():
    archive = zipfile.ZipFile(
        io.BytesIO(redact_bytes(build_single_member_zip(b"by Ann Lee", external_attr=1 << 24)))
    )
    info = archive.getinfo("a.txt")
    assert (archive.comment, info.comment) == (b"by ***", b"by ***")
    assert (info.date_time, info.external_attr) == ((2020, 1, 2, 3, 4, 6), 1 << 24)


def build_zip_with_deleted_member():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("old.txt"), "Ann Lee")
        archive.writestr(zipfile.ZipInfo("a.txt"), "Nobody")
        del archive.filelist[0]
    return file.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        build_single_member_zip(extra=struct.pack("<HH", 0x6375, 7) + b"Ann Lee"),
        build_single_member_zip() + b"Ann Lee",
        build_zip_with_deleted_member(),
    ],
    ids=["extra field", "after the end", "deleted member"],
)
def test_data_outside_members_is_removed(data):
    copy = redact_bytes(data)
    assert (read_members(copy), b"Ann Lee" in copy) == ([("a.txt", b"Nobody")], False)


def test_encrypted_member_raises_redaction_error():
    data = bytearray(build_single_member_zip())
    data[data.index(b"PK\1\2") + 8] |= 1
    with pytest.raises(RedactionError, match="password"):
        zips.edit_zip(bytes(data), RedactionState(TERMS, ExtractionOptions(), bytes))


@pytest.mark.parametrize("limits", [Limits(members=1), Limits(expansion=2, allowance=1000)])
def test_member_and_expansion_limits_are_enforced(limits):
    data = build_zip_bytes({"a": "x" * 100_000, "b": "y"})
    with pytest.raises(RedactionError, match="limit"):
        zips.edit_zip(data, RedactionState(TERMS, ExtractionOptions(limits=limits), bytes))


def test_many_colliding_names_are_numbered_in_one_pass():
    attempt_counts = Counter()
    used_paths = {"x (3).txt"}
    for _ in range(20_000):
        used_paths.add(zip_names._find_unused_path("x.txt", used_paths, attempt_counts))
    assert used_paths == {"x.txt", *(f"x ({n}).txt" for n in range(2, 20_002))}
