import pytest

import reshelve
from fixtures.database_servers import PASSWORD
from fixtures.support import TINY_LIMITS, get_column_by_path, read_file_tree

ROWS_QUERY = "SELECT called, title, body FROM stored ORDER BY n"


def build_job(share, db, query=ROWS_QUERY, **options):
    mappings = [{"source": "stored.title", "target": "cm:title"}]
    source = {"type": "table", **db.build_options(query, **options)}
    return reshelve.Job(source, share.out, mappings=mappings)


def create_stored_table(db, *rows):
    db.create_table("stored", "n INT, called VARCHAR(20), title VARCHAR(20), body BLOB", *rows)


def test_each_row_with_content_is_a_document(share, db, monkeypatch):
    create_stored_table(
        db, (1, "a.pdf", "A", b"\0a"), (2, "a.pdf", "B", b"b"), (3, "c/d", "C", b"")
    )
    job = build_job(share, db, id_field="called")
    run = job.run(sizes=TINY_LIMITS)
    assert run.ok
    assert sorted(share.delivered().values()) == [b"", b"\0a", b"b"]
    assert share.sidecar("a.pdf")["cm:title"] == "A"
    assert share.verify(source=True).ok
    assert job.run().count("written") == 0

    db.run("UPDATE stored SET body = ? WHERE n = 1", (b"\0z",))
    db.run("DELETE FROM stored WHERE n = 3")
    problems = share.verify(source=True).problems.select("status", "path").unique().rows()
    assert sorted(problems) == [("changed", "a.pdf"), ("missing", "c/d")]
    assert job.run().count("written") == 1
    assert share.delivered()["a.pdf"] == b"\0z"
    assert sorted(share.changes()) == [("changed", "a.pdf"), ("removed", "c/d")]

    monkeypatch.delenv("DB_PASSWORD")
    assert share.verify().ok
    assert not any(b"s3cr" in data for data in read_file_tree(share.history).values())


def test_row_without_name_or_content_fails(share, sqlite):
    create_stored_table(sqlite, (1, "a", "", b"1"), (2, None, "", b"2"), (3, "c", "", None))
    job = build_job(share, sqlite, id_field="called")
    run = job.run()
    assert run.balanced
    assert get_column_by_path(run, "reason") == {
        "a": None,
        "c": "row 3: the content column is null",
        "row 2": "row 2: stored.called is blank",
    }
    sqlite.run("UPDATE stored SET body = ? WHERE n = 3", (b"3",))
    job.run(retry_failed=True)
    assert share.delivered() == {"a": b"1", "c": b"3"}


def test_rows_can_reference_files(share, db):
    share.put({"d/a.txt": "1", "unlisted": "2"})
    create_stored_table(db, (1, "d\\a.txt", "A", None), (2, "../job.toml", "B", None))
    query = "SELECT called AS file, title FROM stored ORDER BY n"
    job = build_job(share, db, query, root=share.source)
    assert job.run().count("failed") == 1
    assert share.delivered() == {"d/a.txt": b"1"}
    assert share.sidecar("d/a.txt")["cm:title"] == "A"
    db.run("DELETE FROM stored")
    with pytest.raises(reshelve.Stopped, match="the source is empty"):
        job.run()


def test_literal_password_is_not_stored_in_history(share, postgresql):
    create_stored_table(postgresql, (1, "a", "A", b"1"))
    build_job(share, postgresql, id_field="called", password=PASSWORD).run()
    assert not any(b"s3cr" in data for data in read_file_tree(share.history).values())
    with pytest.raises(reshelve.Refused, match="the history stores no password"):
        share.verify(source=True)


@pytest.mark.parametrize(
    ("query", "options", "expected_message"),
    [
        (ROWS_QUERY, {}, "as id_field"),
        (ROWS_QUERY, {"id_field": "called", "root": "/"}, "remove root"),
        (ROWS_QUERY, {"path": "list.csv"}, "url cannot be used with path"),
        (ROWS_QUERY, {"id_field": "called", "password": "${UNSET}"}, "UNSET is not set"),
        ("SELECT called AS file, title FROM stored", {}, "set root"),
        ("SELECT called AS file, title FROM stored", {"root": "/"}, "is inside the source"),
        ("SELECT * FROM stored WHERE n = #{size}", {}, "not supported in a source"),
    ],
)
def test_invalid_source_options_are_refused(share, sqlite, query, options, expected_message):
    create_stored_table(sqlite)
    with pytest.raises(reshelve.Refused, match=expected_message):
        build_job(share, sqlite, query, **options)
