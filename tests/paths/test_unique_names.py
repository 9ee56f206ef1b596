import re
import unicodedata

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reshelve.paths import unique_names
from reshelve.storage.spelling import decode_path, encode_path
from reshelve_connectors.bfs.profiles import PROFILES, XML_SUFFIX

pytestmark = pytest.mark.quick

TITLE_RULE = PROFILES["alfresco"].build_title_rule()
FILE_NAME_RULE = PROFILES["alfresco"].build_file_name_rule(XML_SUFFIX)
NAME_FRAGMENTS = [
    "a",
    "A",
    "é",
    "e\u0301",
    "ß",
    "SS",
    ".",
    " ",
    ":",
    " (2)",
    ".v1",
    ".txt",
    "𠮷" * 60,
    "x" * 225,
    ".metadata.properties.xml",
    "\n",
]
NAME_STRATEGY = st.lists(st.sampled_from(NAME_FRAGMENTS), max_size=4).map("".join)


def assign_names(requested, reserved=()):
    names = pl.Series(requested, dtype=pl.String)
    sanitized = unique_names.sanitize_names(
        unique_names.sanitize_names(names, TITLE_RULE), FILE_NAME_RULE
    )
    rows = pl.DataFrame({"name": sanitized, "tie": names}).with_columns(
        path=pl.lit("/"), is_folder=False
    )
    reserved_rows = pl.DataFrame({"name": list(reserved)}, {"name": pl.String}).with_columns(
        path=pl.lit("/")
    )
    return unique_names.assign_unique_names(rows, reserved_rows, FILE_NAME_RULE).to_list()


@settings(max_examples=200)
@given(st.lists(NAME_STRATEGY, unique=True, max_size=12), st.randoms())
def test_names_are_valid_unique_and_stable_after_interruption(requested, random):
    assigned = assign_names(requested)
    for name in assigned:
        assert 0 < len(name.encode()) <= 231
        assert not re.search(
            r'(?i)["*:<>?/\\|\n]|^\.|[. ]$|\.v\d+$|\.metadata\.properties\.xml$', name
        )
    assert len({unicodedata.normalize("NFC", name).casefold() for name in assigned}) == len(
        requested
    )
    delivered = {
        name: target
        for name, target in zip(requested, assigned, strict=True)
        if random.random() < 0.5
    }
    remaining = [name for name in requested if name not in delivered]
    random.shuffle(remaining)
    assert {
        **delivered,
        **dict(zip(remaining, assign_names(remaining, delivered.values()), strict=True)),
    } == dict(zip(requested, assigned, strict=True))


def test_new_name_gets_next_number_after_many_collisions():
    existing_names = ["a.txt", *(f"a ({n}).txt" for n in range(2, 50_000))]
    assert assign_names(["A.txt"], existing_names) == ["A (50000).txt"]


@settings(max_examples=300)
@given(
    st.lists(
        st.sampled_from([b"\xe9", b"E9", b"EF", "\ufffd".encode(), b"\xef\xbf", b"a", "é".encode()])
    ).map(b"".join)
)
def test_path_bytes_round_trip_through_valid_text(raw):
    assert encode_path(decode_path(raw).encode("utf-8").decode()) == raw


def test_fast_case_folding_matches_full_folding():
    letters = pl.Series([f"A{chr(code)}a{chr(code)}" for code in range(1, 0xD800)])
    assert unique_names.fold_names(letters).equals(
        pl.select(unique_names.fold_name(pl.lit(letters))).to_series()
    )
