from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import pytest

import reshelve
from fixtures.database_servers import PASSWORD
from fixtures.support import (
    SKIP_DUPLICATES,
    TINY_LIMITS,
    build_zip_bytes,
    get_column_by_path,
    hash_bytes,
    read_file_tree,
    run_cli,
)
from reshelve.databases.session import Session
from reshelve_stages import Sql

TITLE_QUERY = "SELECT title FROM docs WHERE ref = '#{rd.filename}'"
CONTENT_QUERY = "SELECT called, body FROM scans WHERE ref = '#{rd.filename}'"


def apply_sql_stage(db, query, names, **options):
    frame = pl.DataFrame({"name": names, "size": range(len(names))})
    return frame.pipe(Sql(**db.build_options(query, **options)))


def get_refusal_message(share, *stages):
    with pytest.raises(reshelve.Refused) as exc_info:
        share.job(*stages)
    return str(exc_info.value)


def create_docs_table(db):
    rows = [("a.txt", "Costs", 1), ("b.txt", "Plan", 2), ("b.txt", None, 3)]
    db.create_table("docs", "ref VARCHAR(40), title VARCHAR(40), n INTEGER", *rows)


def test_columns_are_available_to_stages_and_sidecars_and_changes_are_detected(share, db):
    create_docs_table(db)
    share.put({"a.txt": "1", "c.txt": "2"})
    stages = (
        db.build_stage(TITLE_QUERY),
        {"type": "set", "field": "t", "expression": "'#{docs.title}'"},
    )
    options = {"mappings": [{"source": "docs.title", "target": "cm:title"}], "sizes": TINY_LIMITS}
    assert get_column_by_path(share.run(*stages, dry_run=True, **options), "t")["a.txt"] == "Costs"
    run = share.run(*stages, **options)
    assert get_column_by_path(run, "docs.title") == {"a.txt": "Costs", "c.txt": None}
    assert share.sidecar("a.txt")["cm:title"] == "Costs"
    db.run("UPDATE docs SET title = 'Prices' WHERE n = 1")
    assert get_column_by_path(share.run(*stages, **options)) == {
        "a.txt": "written",
        "c.txt": "unchanged",
    }


def test_multiple_rows_become_aligned_lists(db):
    create_docs_table(db)
    query = "SELECT n, title FROM docs WHERE ref = #{name} ORDER BY n DESC; -- newest first"
    result = apply_sql_stage(db, query, ["a.txt", "b.txt", "c.txt"])
    assert result["docs.n"].to_list() == [[1], [3, 2], None]
    assert result["docs.title"].to_list() == [["Costs"], [None, "Plan"], None]
    assert apply_sql_stage(db, query, ["a.txt"], multiple=True)["docs.n"].to_list() == [[1]]
    single = apply_sql_stage(db, query, ["a.txt", "b.txt"], multiple=False)
    assert single["docs.n"][0] == 1
    assert single["reason"].to_list() == [
        None,
        "the query returned 2 rows for the document, and multiple is false",
    ]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT n FROM keyed WHERE ref = '#{name}' ORDER BY n DESC",
        "SELECT n FROM keyed WHERE '#{name}' = ref ORDER BY n % 3, n LIMIT 2",
        "SELECT count(*) AS n FROM keyed WHERE ref LIKE '%#{name}%' AND ref NOT LIKE 'z%'",
        "SELECT max(n) AS n FROM keyed WHERE ref >= '#{name}' GROUP BY ref ORDER BY 1 DESC",
        "WITH k AS (SELECT * FROM keyed) SELECT n FROM k WHERE ref = 'o''#{name}' ORDER BY n",
        "SELECT n FROM keyed WHERE n = '0#{size}' OR n = #{size} * #{size} * 20000 ORDER BY -n",
        "(SELECT n FROM keyed WHERE '#{name}' IS NOT NULL /* #{none} ' */ ORDER BY n DESC)",
    ],
)
def test_batched_query_matches_per_document_query(db, query):
    refs = ["a", "A", "a ", "á", "ab", "o'a", "a", "10%", "a"]
    column_type = "TEXT COLLATE NOCASE" if db.kind == "sqlite" else "VARCHAR(9)"
    db.create_table("keyed", f"ref {column_type}, n INTEGER", *zip(refs, range(9), strict=True))
    names = ["a", "A", "a ", "á", "b", "%", "a", "x' OR 'a' = 'a"]
    result = apply_sql_stage(db, query, names, table="t", multiple=True)
    for size, (name, actual) in enumerate(result.select("name", "t.n").rows()):
        single_query = query.replace("#{name}", name.replace("'", "''")).replace(
            "#{size}", str(size)
        )
        single_query = single_query[1:-1] if single_query.startswith("(") else single_query
        assert (actual or []) == [n for (n,) in db.run(single_query)], name


def test_documents_are_batched_into_few_statements(mariadb):
    mariadb.create_table(
        "many", "ref VARCHAR(9) PRIMARY KEY, n INT", *((str(n), n) for n in range(900))
    )
    count_query = "SHOW GLOBAL STATUS LIKE 'Com_select'"
    initial_count = int(mariadb.run(count_query)[0][1])
    names = [str(n % 1000) for n in range(3000)]
    result = apply_sql_stage(mariadb, "SELECT n FROM many WHERE ref = '#{name}'", names)
    assert result["many.n"].to_list() == [int(n) if int(n) < 900 else None for n in names]
    assert int(mariadb.run(count_query)[0][1]) - initial_count < 20


def test_query_without_parameters_is_broadcast_or_joined_by_key(db):
    create_docs_table(db)
    broadcast_result = apply_sql_stage(db, "SELECT max(n) AS top FROM docs", ["a.txt", "x"])
    assert broadcast_result["docs.top"].to_list() == [3, 3]
    query, key = "SELECT * FROM docs ORDER BY n", {"key": "#{rd.filename}", "key_column": "REF"}
    result = apply_sql_stage(db, query, ["b.txt", "A.TXT", "a.txt"], **key)
    assert result["docs.n"].to_list() == [[2, 3], None, [1]]


def test_large_cross_join_without_key_is_refused(sqlite):
    sqlite.create_table("docs", "n INT", *((n,) for n in range(5000)))
    with pytest.raises(reshelve.Refused, match="every document would be joined to all 5,000 rows"):
        apply_sql_stage(sqlite, "SELECT n FROM docs", ["a"] * 5000)


def test_columns_keep_their_types(share, db):
    aware_type = {"postgresql": "TIMESTAMPTZ", "mariadb": "TIMESTAMP(6)", "sqlite": "TIMESTAMP"}[
        db.kind
    ]
    naive_type = "TIMESTAMP" if db.kind == "postgresql" else "DATETIME(6)"
    boolean_type = "BIT" if db.kind == "mariadb" else "BOOLEAN"
    db.create_table(
        "kinds",
        f"code TEXT, big BIGINT, share DOUBLE PRECISION, cost DECIMAL(9, 2), ok {boolean_type}, "
        f"born DATE, seen {naive_type}, sent {aware_type}, empty INT",
    )
    timestamp = "2020-01-02 08:34:05.123456"
    db.run(
        f"INSERT INTO kinds VALUES ('0042', {2**53 + 1}, 0.1, 12.50, TRUE, '1965-03-04', "
        f"'{timestamp}', '{timestamp}{'+05:30' if db.kind != 'mariadb' else ''}', NULL)"
    )
    run = share.put({"a.txt": "1"}).run(
        db.build_stage("SELECT * FROM kinds WHERE born < DATE('2000-01-01') AND #{size} = 1"),
        output={"include_unmapped": True},
        mappings=[{"source": "kinds.cost", "target": "ex:cost"}],
    )
    row = run.documents.select(pl.selectors.starts_with("kinds.")).row(0)
    expected = ("0042", 2**53 + 1, 0.1, 12.5 if db.kind == "sqlite" else Decimal("12.50"), True)
    expected += (date(1965, 3, 4), datetime.fromisoformat(timestamp))
    expected += (datetime(2020, 1, 2, 3, 4, 5, 123456, UTC), None)
    assert [(v, type(v)) for v in row] == [(v, type(v)) for v in expected]
    assert float(share.sidecar("a.txt")["ex:cost"]) == 12.5
    assert share.sql("SELECT fields['kinds.born'] FROM latest") == [(["1965-03-04"],)]


def test_values_invalid_for_column_type_are_kept(sqlite, postgresql, mariadb):
    sqlite.create_table("odd", "n INTEGER", (1,), ("n/a",))
    result = apply_sql_stage(sqlite, "SELECT n, '007' AS code FROM odd", ["a"])
    assert result.select("odd.n", "odd.code").row(0) == (["1", "n/a"], ["007", "007"])
    query = "SELECT 'infinity'::date AS d, 1.0 / 3 AS third, ARRAY[1, 2] AS a, '{}'::json AS j"
    result = apply_sql_stage(postgresql, query, ["a"], table="t")
    assert result.row(0)[2:] == ("infinity", "0.33333333333333333333", "{1,2}", "{}")
    mariadb.create_table("odd", "d DATE, n BIGINT UNSIGNED", ("0000-00-00", 2**64 - 1))
    assert apply_sql_stage(mariadb, "SELECT * FROM odd", ["a"]).row(0)[2:] == (None, str(2**64 - 1))


def test_parameters_work_in_typed_literals_and_functions(server):
    query = "SELECT DATE '#{name}' AS d, concat('<', '#{name}', '>') AS c, '#{name}' AS n"
    result = apply_sql_stage(server, query, ["2020-01-02", "1999-12-31"], table="t")
    assert result.row(1)[2:] == (date(1999, 12, 31), "<1999-12-31>", "1999-12-31")


def test_field_names_are_prefixed_with_their_table(db):
    create_docs_table(db)
    db.create_table("people", "id INT, who TEXT", (1, "Pat"))
    query = "SELECT d.title, p.*, d.n + 1 AS more FROM docs AS d JOIN people p ON p.id = d.n"
    result = apply_sql_stage(db, query, ["a"])
    assert result.columns[2:] == ["docs.title", "people.id", "people.who", "docs.more"]


def test_rejected_parameter_value_fails_only_its_document(share, postgresql):
    create_docs_table(postgresql)
    share.put(dict.fromkeys(["1", "2", "3", "x", "9"], "1"))
    run = share.run(postgresql.build_stage("SELECT ref FROM docs WHERE n = '#{rd.filename}'"))
    assert sorted(share.delivered()) == ["1", "2", "3", "9"]
    assert get_column_by_path(run, "docs.ref")["3"] == "b.txt"
    assert 'invalid input syntax for type integer: "x"' in get_column_by_path(run, "reason")["x"]


def test_rows_fetched_before_error_are_not_duplicated(sqlite):
    sqlite.create_table("texts", "ref TEXT, body TEXT", *[("a", "1")] * 2500, ("b", "not json"))
    result = apply_sql_stage(
        sqlite, "SELECT json(body) AS j FROM texts WHERE ref = #{name}", ["a", "b"]
    )
    assert result["texts.j"].list.len().to_list() == [2500, None]
    assert "malformed JSON" in result["reason"][1]


@pytest.mark.parametrize(
    ("query", "options", "expected_message"),
    [
        ("SELECT titel FROM docs", {}, "titel"),
        ("SELECT title FROM docs WHERE ref = '#{filenam}'", {}, 'no field "filenam"'),
        ("SELECT title, ref AS title FROM docs", {}, "title"),
        ("SELECT 1 AS one", {}, "set table"),
        ("SELECT * FROM docs", {"key": "name", "key_column": "reff"}, 'did you mean "ref"'),
        ("DELETE FROM docs", {}, "one SELECT"),
        ("SELECT 1; DELETE FROM docs", {}, "one SELECT"),
        ("SELECT * INTO copied FROM docs", {}, "INTO"),
        ("WITH d AS (SELECT 1) DELETE FROM docs RETURNING n", {}, "database error"),
        ("SELECT title FROM docs WHERE ref = 'a", {}, "is unmatched"),
        (TITLE_QUERY, {"driver": "oracle.jdbc.driver.OracleDriver"}, "is not a driver for"),
    ],
)
def test_invalid_query_is_refused_before_run(share, db, query, options, expected_message):
    create_docs_table(db)
    assert expected_message in get_refusal_message(share, db.build_stage(query, **options))
    assert db.run("SELECT count(*) FROM docs") == [(3,)]


def test_misspelt_query_field_is_refused(share, sqlite):
    create_docs_table(sqlite)
    later_stage = {"type": "filter", "keep": "'#{docs.titel}' == 'x'"}
    assert 'did you mean "docs.title"' in get_refusal_message(
        share, sqlite.build_stage(TITLE_QUERY), later_stage
    )


def test_select_with_side_effect_is_refused(server):
    server.run("CREATE SEQUENCE IF NOT EXISTS tickets")
    nextval_call = "nextval('tickets')" if server.kind == "postgresql" else "nextval(tickets)"
    with pytest.raises(reshelve.Refused, match=r"(?i)read.only transaction"):
        apply_sql_stage(server, f"SELECT {nextval_call} AS n", ["a"], table="t")
    assert server.run(f"SELECT {nextval_call}") == [(1,)]


def test_sqlite_path_is_relative_to_job_file_and_never_created(share, sqlite):
    text = f'[[stage]]\ntype = "sql"\nurl = "jdbc:sqlite:meta data.db"\nquery = "{TITLE_QUERY}"'
    file = share.put({"a.txt": "1"}).job_file(text)
    with pytest.raises(reshelve.Refused, match="file not found"):
        reshelve.Job.load(file)
    assert not sqlite.path.exists()
    create_docs_table(sqlite)
    before = sqlite.path.read_bytes()
    assert get_column_by_path(reshelve.Job.load(file).run(), "docs.title") == {"a.txt": "Costs"}
    assert sqlite.path.read_bytes() == before


def test_wrong_password_is_refused_and_masked(share, server):
    text = f'[[stage]]\ntype = "sql"\nquery = "{TITLE_QUERY}"\n'
    text += f'url = "{server.url}?user=reader&password=wr0ng@one"'
    cli_result = run_cli("run", share.job_file(text))
    assert cli_result.status == 2
    assert "cannot connect" in cli_result.err
    assert "wr0ng" not in cli_result.err + cli_result.out


def test_url_password_can_contain_special_characters(server):
    url = server.url.removeprefix("jdbc:").replace("://", "://reader:${DB_PASSWORD}@")
    stage = Sql(url=url, query="SELECT 1 AS n", table="t")
    assert pl.DataFrame({"name": ["a"]}).pipe(stage)["t.n"].item() == 1


def test_server_without_tls_is_refused_if_url_requires_tls(share, server):
    tls_query = "?ssl=true" if server.kind == "postgresql" else "?useSSL=true"
    assert "SSL" in get_refusal_message(
        share, server.build_stage(TITLE_QUERY, url=server.url + tls_query)
    )


def test_server_shutdown_stops_run_and_rerun_completes(share, server, monkeypatch, caplog):
    create_docs_table(server)
    share.put({f"{letter}.txt": "1" for letter in "acdefg"})
    job, rows, calls = share.job(server.build_stage(TITLE_QUERY)), Session.iter_row_batches, []

    def stop_server_on_second_call(*arguments):
        calls.append(len(calls) == 1 and server.stop())
        return rows(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Session, "iter_row_batches", stop_server_on_second_call)
        try:
            with pytest.raises(reshelve.Stopped, match="stopped responding") as stopped:
                job.run(sizes=TINY_LIMITS)
        finally:
            server.start()
    assert stopped.value.run.balanced
    assert not share.out.exists()
    assert job.run().count("written") == 6
    recorded_texts = [
        str(stopped.value).encode(),
        caplog.text.encode(),
        *read_file_tree(share.history).values(),
    ]
    assert not any(PASSWORD[:6].encode() in text for text in recorded_texts)


@pytest.mark.filterwarnings("error")
def test_connection_loss_during_fetch_is_not_treated_as_end_of_rows(server, monkeypatch):
    server.create_table("wide", "body TEXT", *[("x" * 1000,)] * 300)
    rows = Session.iter_row_batches
    session_id_queries = {
        "postgresql": "SELECT pid FROM pg_stat_activity WHERE usename = 'reader'",
        "mariadb": "SELECT id FROM information_schema.processlist WHERE user = 'reader'",
    }
    kill_statement = (
        "KILL {}" if server.kind == "mariadb" else "SELECT pg_terminate_backend({}, 5000)"
    )

    def disconnect_after_first_batch(*arguments):
        result = rows(*arguments)
        yield next(result)
        server.run(kill_statement.format(max(server.run(session_id_queries[server.kind]))[0]))
        yield from result

    monkeypatch.setattr(Session, "iter_row_batches", disconnect_after_first_batch)
    with pytest.raises(reshelve.Refused, match="stopped responding"):
        apply_sql_stage(server, "SELECT a.body FROM wide a, wide b", ["a"])


def create_scans_stage(db, *rows):
    db.create_table("scans", "ref VARCHAR(9), called VARCHAR(20), body BLOB", *rows)
    return db.build_stage(CONTENT_QUERY, id_field="called")


def test_binary_column_becomes_content(share, db):
    stage = create_scans_stage(
        db, ("a", "one.pdf", b"\0first"), ("b", "two.pdf", b"\0first"), ("c", "x", None)
    )
    share.put({"a": "1", "b": "22", "c": "own"})
    stages = stage, SKIP_DUPLICATES, {"type": "hash", "algorithm": "md5"}
    run = share.run(*stages, sizes=TINY_LIMITS)
    assert share.delivered() == {"one.pdf": b"\0first", "c": b"own"}
    assert get_column_by_path(run) == {"a": "written", "b": "skipped", "c": "written"}
    assert get_column_by_path(run, "content_hash")["a"] == hash_bytes(b"\0first")
    assert get_column_by_path(run, "mime_type")["a"] == "application/pdf"
    assert run.record.found["bytes"] == 15
    assert share.run(*stages).count("written") == 0
    assert share.verify(source=True).ok
    db.run("UPDATE scans SET body = ? WHERE ref = 'a'", (b"\0other",))
    assert get_column_by_path(share.run(*stages)) == {
        "a": "written",
        "b": "written",
        "c": "unchanged",
    }
    assert share.delivered() == {"one.pdf": b"\0other", "two.pdf": b"\0first", "c": b"own"}
    assert share.verify(source=True).ok
    assert not any(b"\0other" in data for data in read_file_tree(share.history).values())


def test_later_stages_read_fetched_content(share, sqlite):
    stages = (
        create_scans_stage(sqlite, ("a", "a.zip", build_zip_bytes({"in.txt": "old"}))),
        {"type": "subfiles"},
    )
    share.put({"a": ""}).run(*stages)
    sqlite.run("UPDATE scans SET body = ?", (build_zip_bytes({"in.txt": "new"}),))
    share.run(*stages)
    assert share.delivered()["a.zip_files/in.txt"] == b"new"


def test_document_with_two_content_rows_fails(share, sqlite):
    stage = create_scans_stage(sqlite, ("a", "1", b"1"), ("a", "2", b"2"), ("b", "../up", b""))
    run = share.put({"a": "1", "b": "2"}).run(stage)
    assert (
        get_column_by_path(run, "reason")["a"]
        == "the query returned 2 binary values for the document; at most one is allowed"
    )
    assert list(share.delivered().values()) == [b""]


@pytest.mark.parametrize(
    "earlier_stage", ["duplicates", "extract_text", "hash", "pii", "redaction_terms", "subfiles"]
)
def test_replacing_content_read_by_earlier_stage_is_refused(share, sqlite, earlier_stage):
    assert "move sql before that stage" in get_refusal_message(
        share, {"type": earlier_stage}, create_scans_stage(sqlite)
    )


def test_ambiguous_binary_column_is_refused(share, sqlite):
    sqlite.create_table("scans", "called TEXT, guid BLOB, body BLOB", ("a.pdf", b"\xab", b"1"))
    assert "as id_field" in get_refusal_message(share, sqlite.build_stage("SELECT guid FROM scans"))
    stage = sqlite.build_stage("SELECT * FROM scans", id_field="called")
    assert "as content_column" in get_refusal_message(share, stage)
    run = share.put({"a": ""}).run(stage | {"content_column": "body"})
    assert (get_column_by_path(run, "scans.guid"), share.delivered()) == (
        {"a": "ab"},
        {"a.pdf": b"1"},
    )


def test_query_parameters_can_use_content_hash_and_mapped_fields(share, sqlite):
    sqlite.create_table("known", "hash TEXT, ref TEXT", (hash_bytes(b"1"), "A"))
    stage = sqlite.build_stage(
        "SELECT ref FROM known WHERE hash = #{content_hash} AND ref = #{ex:r}"
    )
    mappings = [{"expression": "'A'", "target": "ex:r"}]
    run = share.put({"a": "1", "b": "2"}).tag(stage, mappings=mappings)
    assert get_column_by_path(run, "known.ref") == {"a": "A", "b": None}


@pytest.mark.parametrize("date_text", ["12-03-04", "12-03-04 05:06:07", "12-03-04 05:06:07+01"])
def test_date_with_two_digit_year_stays_text(sqlite, date_text):
    sqlite.create_table("docs", "day DATE", (date_text,))
    assert apply_sql_stage(sqlite, "SELECT day FROM docs", ["a"])["docs.day"].to_list() == [
        date_text
    ]


@pytest.mark.parametrize("columns", ["title", "title AS heading", "title, body"])
def test_text_in_untyped_column_is_a_field_not_content(share, sqlite, columns):
    sqlite.create_table("scans", "title, body BLOB", ("Minutes", b"scan"))
    options = {"id_field": "title"} if "body" in columns else {}
    run = share.put({"a": "original"}).run(
        sqlite.build_stage(f"SELECT {columns} FROM scans", **options)
    )
    assert run.documents.select("^scans[.](title|heading)$").item() == "Minutes"
    assert list(share.delivered().values()) == [b"scan" if options else b"original"]


def test_bytes_in_untyped_column_require_content_column(share, sqlite):
    sqlite.create_table("scans", "called, body", ("a.pdf", b"1"))
    stage = sqlite.build_stage("SELECT * FROM scans", id_field="called")
    with pytest.raises(reshelve.Stopped, match="is binary; set content_column"):
        share.put({"a": ""}).run(stage)
    share.run(stage | {"content_column": "body"})
    assert share.delivered() == {"a.pdf": b"1"}
