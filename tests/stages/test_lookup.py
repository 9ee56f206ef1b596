import polars as pl
import pytest

import reshelve
from fixtures.support import build_assign_stage, get_column_by_path
from reshelve_stages import Lookup, OverridePath, Set

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore:lookup")]


def apply_lookup(customers, **options):
    return (
        pl.DataFrame({"name": "f", "Customer": customers})
        .pipe(Lookup(field="Customer", **options))["Customer"]
        .to_list()
    )


def test_keys_are_text_and_match_whole_values():
    assert apply_lookup(["0042", "42", "41230", "123", None], values="0042=A\n42=B\n123=C") == [
        "A",
        "B",
        "41230",
        "C",
        None,
    ]
    assert apply_lookup([123456], values={"123456": "Example Ltd"}) == ["Example Ltd"]
    assert apply_lookup([["a", "z"]], values="a=1;b=2", delimiter=";") == [["1", "z"]]


def test_partial_match_replaces_substring_once():
    pairs = {"12": "short", "123": "long", "long": "again"}
    assert apply_lookup(["41230 12", "x"], values=pairs, exact=False) == ["4long0 short", "x"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"values": "7=a\n7=a\n7=b"}, 'the key "7" maps to "a" in pair 1 and "b" in pair 3'),
        ({"values": "1=a,2=b"}, "set delimiter"),
        ({"values": "1 a"}, "not of the form key=value"),
        ({"values": "=a"}, "no key"),
        ({}, "either values or file"),
    ],
)
def test_invalid_table_is_refused(options, expected_message):
    with pytest.raises(reshelve.Refused, match=expected_message):
        apply_lookup(["7"], **options)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("id,name\n007,Bond\n", {}),
        ("007;Bond\n", {}),
        ("007,Bond\n", {"exact": False}),
        ("Customers\n\nNote,No.,Name\nx,007,Bond\n", {"key_column": "no.", "value_column": "NAME"}),
    ],
)
def test_file_is_read_with_or_without_header(tmp_path, text, options):
    (tmp_path / "t.csv").write_text(text)
    assert apply_lookup(["007", "7"], file=tmp_path / "t.csv", **options) == ["Bond", "7"]


def test_ambiguous_header_row_is_refused(tmp_path):
    (tmp_path / "t.csv").write_text("Ltd,Limited\n")
    with pytest.raises(reshelve.Refused, match="set header = true or false"):
        apply_lookup(["A Ltd"], file=tmp_path / "t.csv", exact=False)
    assert apply_lookup(["A Ltd"], file=tmp_path / "t.csv", exact=False, header=False) == [
        "A Limited"
    ]


def test_results_reach_later_stages_and_unmatched_keys_are_reported(share):
    run = share.put({"1": "x", "2": "x"}).run(
        Set(field="Customer", expression="'#{rd.filename}'"),
        Lookup(field="#{customer}", values={"1": "Example"}),
        OverridePath(pattern="'/#{Customer}'"),
    )
    assert set(share.delivered()) == {"Example/1", "2/2"}
    assert run.warnings == ['lookup: documents whose customer matches no key: 1, such as "2"']
    assert get_column_by_path(run, "unmatched.customer") == {"1": None, "2": "2"}


def test_null_list_item_does_not_hide_unmatched_value(share):
    stages = build_assign_stage(tags=pl.lit(["a", None, "z"])), Lookup(field="tags", values="a=b")
    run = share.put({"f": "1"}).tag(*stages)
    assert get_column_by_path(run, "unmatched.tags") == {"f": "z"}
