from datetime import UTC, datetime

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reshelve
from reshelve.expressions.functions import FUNCTIONS
from reshelve_stages import Filter, Set

pytestmark = pytest.mark.quick

ROW = pl.DataFrame(
    {
        "name": "Résumé 2.PDF",
        "path": "/a/b",
        "size": 1500,
        "modified": datetime(1999, 4, 20, 0, 1, 23, tzinfo=UTC),
        "Amount": "012.50",
        "doc.Flag": "Yes",
        "Nothing": pl.Series([None], dtype=pl.String),
        "Sly": "#{rd.path}' + '",
        "Tags": [["x", "y"]],
    }
)


def evaluate_expression(expression):
    return ROW.pipe(Set(field="result", expression=expression)).row(0, named=True)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("'#{RD.FileName}' + \"'s \" + #{field.amount}", "Résumé 2.PDF's 012.50"),
        ("'#{Sly}#{Nothing}|#{Tags}'", "#{rd.path}' + '|x,y"),
        ("1 + 2 * 3 - -4 % 3", 8),
        ("(1 + 2) * 3 / 2", 4.5),
        ("1 + 2 + 'x' + 1 + 2.0", "3x12"),
        ("#{Amount} + #{rd.filelength}", 1512.5),
        ("#{rd.filelength} > 1000 && !(1 == 2) || false", True),
        ("'10' < '9' && 10 > 9 && '#{Amount}' == 12.5", True),
        ("#{doc.Flag} && #{doc.Flag} == true", True),
        ("'#{rd.modifieddate}'", "1999-04-20T00:01:23.000Z"),
        ("#{rd.modifieddate} < '1999-04-20T02:01:24+02:00' && now() > '2020-01-01'", True),
        ("isblank(#{Nothing}, 7) + 1", 8),
        ("isblank('#{Nothing}', 'none') + isblank(' ')", "nonetrue"),
        ("isblank(#{Nothing}) || #{Nothing} > 5", True),
        ("if(#{rd.filelength} > 1, 'big', #{Nothing})", "big"),
        ("formatDate(toDate('n/a', '2001-02-03 04:05'), 'yy M d H m')", "01 2 3 4 5"),
        (
            "formatDate('#{rd.modifieddate}', 'dd kk') + formatDate(#{modified}, ' dd', '-05:00')",
            "20 24 19",
        ),
        ("extension('#{rd.filename}') + extension('.profile')", "PDF"),
        ("segment('#{rd.path}', 0) + segment('#{rd.path}', -1) + segment('/a', 5)", "ab"),
        (r"matches('a1', '\p{Alpha}\d') && !matches('a1b', '\w\d')", True),
        (r"regexExtract('x 1234567890 123456789', '(?<!\d)\d{9}(?!\d)')", "123456789"),
        (r"regexExtract('a-b', '(\w)-(\w)', 2) + regexExtract('a', 'z')", "b"),
        ("#{version.totalVersions} + ':' + #{version.isLatest} + '#{job.lastrundate}'", "1:true"),
        ("charAt('#{rd.filename}', 1) + substring('test.pdf', 5) + substring('abc', 1, 1)", "épdf"),
        (
            "concat(indexOf('#{rd.filename}', 'é', 2), indexOf('ab', 'z'), indexOf('ab', '', 9))",
            "5-12",
        ),
        (
            "concat(lastIndexOf('abcabcabc', 'abc', 5), lastIndexOf('aaa', 'aa'), lastIndexOf('a', 'a', -1))",
            "31-1",
        ),
        (
            "concat(compareTo('test.pdf', 'test.xml'), compareTo('ab', 'a'), compareToIgnoreCase('É', 'é'))",
            "-810",
        ),
        (
            "startsWith('test.pdf', 'pdf', 5) && endsWith('a.b', '.b') && equalsIgnoreCase('É', 'é')",
            True,
        ),
        ("equals('a', 'A') || length('#{rd.filename}') != 12", False),
        (
            "replace('a.b', '.', '$1') + toUpperCase('ß') + toLowerCase('Q') + trim(' x\t')",
            "a$1bSSqx",
        ),
        (
            "concat(round(-2.5), rint(2.5), ceil(2.2), floor(-0.5), abs(-3), max(1, 2.5), pow(2, 5))",
            "-223-132.532",
        ),
        ("IEEEremainder(7, 2) + toDegrees(atan2(1, 1)) + sqrt(9) + log(exp(2))", 49),
    ],
)
def test_expression_returns_expected_value(expression, expected):
    row = evaluate_expression(expression)
    assert (row["result"], row.get("reason")) == (expected, None)


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("#{Nothing} > 5", "Nothing has no value"),
        ("#{rd.filename} * 2", 'rd.filename is "Résumé 2.PDF", which is not a number'),
        ("1 / (#{size} - 1500)", 'the result of "/" is NaN or infinite'),
        ("9223372036854775807 + #{size}", 'integer overflow in "+"'),
        ("substring('#{rd.path}', 2, 9)", 'index out of range for the string "/a/b"'),
        ("formatDate('#{Amount}', 'y')", 'Amount is "012.50", which is not an ISO 8601 date'),
        ("toDate('2021-02-30')", 'the value is "2021-02-30", which is not an ISO 8601 date'),
    ],
)
def test_evaluation_error_fails_the_document(expression, reason):
    row = evaluate_expression(expression)
    assert (row["outcome"], row["stage"], row["reason"]) == ("failed", "set", reason)


@pytest.mark.parametrize(
    ("expression", "expected_message"),
    [
        ("'a' + 'b", "column 7 ('b): unterminated string literal"),
        ("'/' + '#{Amont}'", 'column 8 (#{Amont}\'): no field "Amont"; did you mean "Amount"?'),
        ("#{size} = 1", "column 9 (= 1): to compare, write =="),
        (
            "1 +\n  lenght('a')",
            'line 2, column 3 (lenght(\'a\')): no function "lenght"; did you mean "length"?',
        ),
        ("(1 + 2", "column 7: unexpected end of expression"),
        ("Finance", "write a string as 'Finance'"),
        ("substring('a')", "takes 2 to 3 arguments, not 1"),
        ("random(6)", "plans must be deterministic"),
        ("matches('a', '#{name}')", "must be a constant"),
        ("now() + 1", "column 7 (+ 1): a date is not a number"),
        ("!" * 500 + "true", "60 nesting levels"),
    ],
)
def test_compile_error_reports_its_position(expression, expected_message):
    with pytest.raises(reshelve.Refused) as error:
        evaluate_expression(expression)
    assert expected_message in str(error.value)


def test_deep_nesting_compiles_in_linear_time():
    assert (
        evaluate_expression("substring(" * 50 + "'" + "x" * 60 + "'" + ", 1)" * 50)["result"]
        == "x" * 10
    )


def test_null_in_a_filter_condition_fails_the_document():
    frame = pl.DataFrame({"name": list("abc"), "n": [1, None, 9]}).pipe(Filter(keep="#{n} > 5"))
    assert frame["outcome"].to_list() == ["skipped", "failed", None]


ATOMS = st.sampled_from(
    [
        "0",
        "-1",
        "2.5",
        "1e308",
        "9223372036854775807",
        "true",
        "''",
        "'a'",
        "'é('",
        "'yyyy'",
        "'2020-01-01'",
        "now()",
    ]
    + [template.format(name) for name in ROW.columns for template in ("#{{{}}}", "'#{{{}}}'")]
)
FUNCTION_NAMES = st.sampled_from([*FUNCTIONS, "if", "isblank", "toDate"])
OPERATORS = st.sampled_from(["+", "+", "-", "*", "/", "%", "==", "<", "&&", "||"])
WELL_FORMED = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds("({} {} {})".format, inner, OPERATORS, inner)
        | st.builds("{}({})".format, st.sampled_from("!-"), inner)
        | st.builds(
            "{}({})".format, FUNCTION_NAMES, st.lists(inner, min_size=1, max_size=3).map(", ".join)
        )
    ),
    max_leaves=6,
)
MALFORMED = st.lists(
    ATOMS | FUNCTION_NAMES | OPERATORS | st.text("()'\"#{}, \n\\", max_size=2) | st.text(max_size=2)
).map("".join)


@settings(max_examples=settings().max_examples * 80)
@given(WELL_FORMED | WELL_FORMED | MALFORMED)
def test_arbitrary_input_returns_a_value_or_a_descriptive_error(expression):
    try:
        row = evaluate_expression(expression)
    except reshelve.Refused as error:
        assert "column" in str(error) or "a date is not" in str(error)  # noqa: PT017
    else:
        assert row["result"] is not None or row["reason"]
