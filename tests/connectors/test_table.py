import polars as pl
import pytest
import xlsxwriter

import reshelve
from fixtures.support import TINY_LIMITS, get_column_by_path

VALID_CSV = 'File,Customer,Title\nshare/a.txt,0042,"Costs, 2009"\nshare/d/é.txt,7,\n'
ROWS = [
    ["File", "Customer", "Title"],
    ["share/a.txt", "0042", "Costs, 2009"],
    ["share/d/é.txt", 7, None],
]


def run_table_job(share, content, name="list.csv", **options):
    if content is not None:
        (share.folder / name).write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
    job = reshelve.Job(
        {"type": "table", "path": share.folder / name, **options},
        share.out,
        mappings=[{"source": "customer", "target": "ex:c"}],
    )
    return job.run(sizes=TINY_LIMITS)


@pytest.fixture(autouse=True)
def _source_files(share):
    share.put({"a.txt": "1", "d/é.txt": "2"})


def assert_table_delivered(share, result):
    assert share.delivered() == {"share/a.txt": b"1", "share/d/é.txt": b"2"}
    assert [share.sidecar(name)["ex:c"] for name in sorted(share.delivered())] == ["0042", "7"]
    assert list(get_column_by_path(result, "Title").values()) == ["Costs, 2009", None]


@pytest.mark.parametrize(
    "content",
    [
        VALID_CSV,
        VALID_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        "File\tCustomer\tTitle\nshare\\a.txt\t0042\tCosts, 2009\nshare\\d\\é.txt\t7\n".encode(
            "utf-16"
        ),
        "sep=;\nFile;Customer;Title\nshare/a.txt;0042;Costs, 2009\n;;\n./share/d/é.txt;7;\n",
        "Export of 3 May,,\nBy: finance, ledger\n\n"
        + VALID_CSV.replace("\nshare/d", "\n\nshare/d")
        + ",,\n\n",
        VALID_CSV.replace("File,Customer", " FILE , customer "),
        VALID_CSV.replace("share/d/é", "Share/D/E\u0301"),
    ],
)
def test_csv_dialects_and_encodings_are_read(share, content):
    assert_table_delivered(share, run_table_job(share, content))
    assert share.verify(source=True).ok


def test_xlsx_and_parquet_tables_are_read(share):
    with xlsxwriter.Workbook(share.folder / "list.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        workbook.add_worksheet("empty")
        sheet.write(0, 1, "A title")
        for row_index, row in enumerate(ROWS, 2):
            sheet.write_row(row_index, 1, row)
    assert_table_delivered(share, run_table_job(share, None, "list.xlsx"))
    pl.read_csv(VALID_CSV.encode(), infer_schema=False).write_parquet(share.folder / "list.parquet")
    assert_table_delivered(share, run_table_job(share, None, "list.parquet"))


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (VALID_CSV.encode("cp1252"), "line 3 is not UTF-8"),
        (VALID_CSV.encode("utf-16")[:-1], "is not UTF-16"),
        (VALID_CSV.replace('"', ""), 'row 2 has "2009" in a column with no header'),
        (VALID_CSV.replace('2009"', "2009"), "row 2 is not valid CSV"),
        (VALID_CSV.replace("Title", "customer"), "two columns are named"),
        (VALID_CSV.replace("File", "Where"), "set file_column"),
        ("A note\n" * 50 + VALID_CSV, "cannot detect the file path .* the first 50 non-empty rows"),
        ("A note,here\n" * 50 + VALID_CSV, "no header; .* the first 50 non-empty rows"),
        (VALID_CSV.replace("share/a", "out/a"), "contains the source file"),
        ("", "the file is empty"),
    ],
)
def test_invalid_table_is_refused_with_cause(share, content, expected_message):
    with pytest.raises(reshelve.Refused, match=expected_message):
        run_table_job(share, content)


def test_every_row_has_an_outcome(share):
    rows = ["a.txt,1", "a.txt,2", "gone.txt,3", "no/x,4", ",5", "../list.csv,6", "d,7"]
    result = run_table_job(share, "path,Customer\n" + "\n".join(rows), root=share.source)
    outcomes = dict(result.documents.select("Customer", "outcome").rows())
    assert outcomes == {"1": "written", "2": "written", **dict.fromkeys("34567", "failed")}
    assert [share.sidecar(name)["ex:c"] for name in ("a.txt", "a (2).txt")] == ["1", "2"]
    assert share.verify(source=True).counts["source"] == {"intact": 2}


def test_numbers_keep_their_value(share):
    with xlsxwriter.Workbook(share.folder / "list.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for row_index, row in enumerate([ROWS[0], [ROWS[1][0], 1.23e-10], [ROWS[2][0], 0.1 + 0.2]]):
            sheet.write_row(row_index, 0, row)
    assert list(
        get_column_by_path(run_table_job(share, None, "list.xlsx"), "Customer").values()
    ) == [
        "1.23e-10",
        "0.3",
    ]
    pl.DataFrame(
        {"File": [ROWS[1][0], ROWS[2][0]], "Customer": [42.0, float("nan")]}
    ).write_parquet(share.folder / "list.parquet")
    share.out = share.folder / "second"
    run_table_job(share, None, "list.parquet")
    assert [share.sidecar(name).get("ex:c") for name in sorted(share.delivered())] == ["42", None]


def test_column_can_set_name_and_retry_reads_corrected_table(share):
    def build_job(rows):
        (share.folder / "list.csv").write_text("file,Name\n" + rows)
        rename_stage = {"type": "set", "field": "name", "expression": "'#{Name}'"}
        return reshelve.Job(
            {"type": "table", "path": share.folder / "list.csv"}, share.out, stages=[rename_stage]
        )

    assert build_job("share/a.txt,one\n../x,two").run().count("failed") == 1
    assert build_job("share/a.txt,one\nshare/d/é.txt,two").run(retry_failed=True).ok
    assert set(share.delivered()) == {"share/one", "share/d/two"}
